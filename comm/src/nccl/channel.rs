//! A *channel* is an NCCL communicator with a CUDA stream of its own. One communicator runs its operations in order,
//! whatever the streams, so each link and each group gets a channel, and their operations overlap.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream, sys::CUevent_flags};

use super::pool::Pool;
use super::raw::{self, Call, Comm};
use super::{GpuMessage, poll};
use crate::endpoint::{Endpoint, SendGuard};
use crate::error::TryingTo;
use crate::header::Header;
use crate::message::Route;
use crate::monitor::{ActiveWait, WaitGuard};
use crate::{Group, Message, Result};

/// The ranks that a channel connects.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Members {
    /// The sender and the receiver.
    Link(usize, usize),
    Group(Group),
}

impl Members {
    /// In the order of their positions in the communicator.
    pub fn ranks(&self) -> Vec<usize> {
        match self {
            Self::Link(from, to) => vec![*from, *to],
            Self::Group(group) => group.ranks().to_vec(),
        }
    }
}

/// A send that has not started.
pub(super) struct Outgoing {
    pub header: Message,
    pub gpu_message: GpuMessage,
    pub send_guard: SendGuard,
}

/// An operation that the GPU has not finished. It owns the tensors until then.
struct Operation<'a> {
    /// The event after which the input tensors are computed. It is cleared once the GPU has passed it; until then a
    /// timeout blames this rank's GPU, not the peer.
    ready: Option<Arc<CudaEvent>>,
    /// Missing until NCCL has put the operation on the stream.
    done: Option<Arc<CudaEvent>>,
    since: Instant,
    wait_guard: WaitGuard<'a>,
    _tensors: Message,
    _send_guard: Option<SendGuard>,
}

pub(super) struct Channel<'a> {
    endpoint: &'a Endpoint,
    pub comm: Comm,
    stream: Arc<CudaStream>,
    peer: Option<usize>,
    /// The text after "waited for" in a report.
    what: String,
    in_flight: VecDeque<Operation<'a>>,
    /// Each starts once nothing is in flight and its tensors are computed.
    outgoing: VecDeque<Outgoing>,
    /// The first one's wait for its tensors.
    computing: Option<WaitGuard<'a>>,
}

impl<'a> Channel<'a> {
    pub fn new(endpoint: &'a Endpoint, members: &Members, comm: Comm, stream: Arc<CudaStream>) -> Self {
        let (peer, what) = match *members {
            Members::Link(from, to) if from == endpoint.monitor.rank => {
                (Some(to), format!("an NCCL transfer to rank {to}"))
            }
            Members::Link(from, _) => (Some(from), format!("an NCCL transfer from rank {from}")),
            Members::Group(ref group) => (None, format!("an NCCL collective of ranks {:?}", group.ranks())),
        };
        let (in_flight, outgoing, computing) = Default::default();
        Self { endpoint, comm, stream, peer, what, in_flight, outgoing, computing }
    }

    /// Waits until NCCL has acted on the last call.
    pub fn wait_until_ready(&self) -> Result<()> {
        poll(&self.endpoint.monitor, self.peer, &self.what, || self.comm.is_ready())
    }

    fn record_wait(&self, since: Instant, is_ready: bool) -> WaitGuard<'a> {
        let (peer, what) = match is_ready {
            true => (self.peer, self.what.clone()),
            false => (Some(self.endpoint.monitor.rank), format!("its GPU to reach {}", self.what)),
        };
        self.endpoint.monitor.record_wait(ActiveWait { since, peer, what, in_background: true })
    }

    pub fn allocate(&self, header: Header, pool: &Pool) -> Result<Message> {
        header.into_message(|meta| pool.allocate(meta, &self.stream, self.peer.is_some()))
    }

    pub fn queue(&mut self, send: Outgoing) {
        self.outgoing.push_back(send);
    }

    /// Whether, at the last check, a send waited for nothing but the rank's own GPU.
    pub fn waits_for_tensors(&self) -> bool {
        self.computing.is_some()
    }

    /// With nothing in flight.
    fn start_next_send(&mut self) -> Result<()> {
        let Some((next, peer)) = self.outgoing.front().zip(self.peer) else { return Ok(()) };
        let computing = self.computing.take();
        if !next.gpu_message.done.try_is_complete().trying_to("wait for the GPU")? {
            let computing = computing.unwrap_or_else(|| self.record_wait(Instant::now(), false));
            return self.computing.insert(computing).check_deadline();
        }
        let Outgoing { header, gpu_message, send_guard } = self.outgoing.pop_front().expect("it was just seen");
        self.endpoint.send(Route::transfers(peer), 0, header)?;
        self.issue(Call::Send(1), gpu_message.message, None, Some(send_guard)).map(drop)
    }

    /// Applies `call` to each tensor of `message`, after the event `ready`.
    pub fn issue(
        &mut self,
        call: Call<'_>,
        message: Message,
        ready: Option<Arc<CudaEvent>>,
        send_guard: Option<SendGuard>,
    ) -> Result<GpuMessage> {
        if let Some(ready) = &ready {
            self.stream.wait(ready).trying_to("order two streams")?;
        }
        let (mut held, since) = (message.clone(), Instant::now());
        if let Call::AllReduce(input) = call {
            held.tensors.push(Some(input.clone()));
        }
        let wait_guard = self.record_wait(since, ready.is_none());
        self.in_flight.push_back(Operation {
            ready,
            done: None,
            since,
            wait_guard,
            _tensors: held,
            _send_guard: send_guard,
        });
        let mut tensors = message.tensors.iter().flatten();
        raw::group(|| tensors.try_for_each(|tensor| self.comm.enqueue(call, tensor, &self.stream)))?;
        // NCCL puts the operation on the stream asynchronously. An event recorded before that would complete too soon.
        self.wait_until_ready()?;
        let done = Arc::new(self.stream.record_event(None).trying_to("record an event")?);
        self.in_flight.iter_mut().rev().take(1).for_each(|operation| operation.done = Some(done.clone()));
        Ok(GpuMessage { message, done })
    }

    /// An event that tells the time, after all operations so far.
    pub fn mark(&self) -> Result<Arc<CudaEvent>> {
        Ok(self.stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT)).trying_to("record an event")?.into())
    }

    /// Frees the operations that are done, starts a send that can start, and fails the job on an error or a missed deadline.
    pub fn check_progress(&mut self) -> Result<()> {
        let passed = |event: &Option<Arc<CudaEvent>>| {
            event.as_ref().map_or(Ok(false), |event| event.try_is_complete().trying_to("wait for the GPU"))
        };
        while let Some(operation) = self.in_flight.front() {
            let is_done = passed(&operation.done)?;
            self.comm.is_ready()?;
            if !is_done {
                if passed(&operation.ready)? {
                    let wait_guard = self.record_wait(operation.since, true);
                    (self.in_flight[0].ready, self.in_flight[0].wait_guard) = (None, wait_guard);
                }
                return self.in_flight[0].wait_guard.check_deadline();
            }
            self.in_flight.pop_front();
        }
        self.start_next_send()
    }

    pub fn is_busy(&self) -> bool {
        !(self.in_flight.is_empty() && self.outgoing.is_empty())
    }

    /// Aborts the channels. The tensors in flight are freed on `compute`, once the aborted operations have ended.
    pub fn abort_all(channels: impl Iterator<Item = Self>, compute: &CudaStream) {
        let mut aborted = Vec::new();
        // In one NCCL group, since separate aborts can each wait for a peer that is aborting another communicator.
        let _ = raw::group(|| {
            for channel in channels {
                channel.comm.abort();
                aborted.push((channel.stream, channel.in_flight));
            }
            Ok(())
        });
        for (stream, _in_flight) in aborted {
            let _ = compute.join(&stream);
        }
    }
}
