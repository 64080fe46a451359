//! A communicator with a stream of its own. One communicator runs its operations in order, whatever the streams, so
//! only separate channels overlap.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use candle_core::CudaDevice;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream};

use super::raw::{self, Call, Comm};
use super::{Parcel, poll};
use crate::error::Attempt;
use crate::header::Header;
use crate::host::Sending;
use crate::job::{Job, Recorded, Waiting};
use crate::{Group, Message, Result};

/// Whom a channel joins.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Ends {
    /// From, and to.
    Link(usize, usize),
    Group(Group),
}

impl Ends {
    /// In the order of their positions in the communicator.
    pub fn ranks(&self) -> Vec<usize> {
        match self {
            Self::Link(from, to) => vec![*from, *to],
            Self::Group(group) => group.ranks().to_vec(),
        }
    }
}

/// An operation that the GPU has not finished. It owns the tensors until then.
struct Flight<'a> {
    /// When the tensors to send are whole. Forgotten once that is seen, and until then the peer is not to blame.
    ready: Option<Arc<CudaEvent>>,
    /// Missing until NCCL has put the operation on the stream.
    done: Option<Arc<CudaEvent>>,
    since: Instant,
    recorded: Recorded<'a>,
    _tensors: Message,
    _sending: Option<Sending>,
}

pub(super) struct Channel<'a> {
    job: &'a Job,
    pub comm: Comm,
    stream: Arc<CudaStream>,
    peer: Option<usize>,
    /// Completes "waited for".
    what: String,
    flights: VecDeque<Flight<'a>>,
}

impl<'a> Channel<'a> {
    pub fn new(job: &'a Job, ends: &Ends, comm: Comm, stream: Arc<CudaStream>) -> Self {
        let (peer, what) = match *ends {
            Ends::Link(from, to) if from == job.rank => (Some(to), format!("an NCCL transfer to rank {to}")),
            Ends::Link(from, _) => (Some(from), format!("an NCCL transfer from rank {from}")),
            Ends::Group(ref group) => (None, format!("an NCCL collective of ranks {:?}", group.ranks())),
        };
        Self { job, comm, stream, peer, what, flights: VecDeque::new() }
    }

    /// Waits until NCCL has acted on the last call.
    pub fn settle(&self) -> Result<()> {
        poll(self.job, self.peer, &self.what, || self.comm.is_ready())
    }

    fn record(&self, since: Instant, is_ready: bool) -> Recorded<'a> {
        let (peer, what) = match is_ready {
            true => (self.peer, self.what.clone()),
            false => (Some(self.job.rank), format!("its GPU to reach {}", self.what)),
        };
        self.job.record(Waiting { since, peer, what, in_background: true })
    }

    pub fn allocate(&self, header: Header, device: &CudaDevice) -> Result<Message> {
        header.into_message(|outline| raw::allocate(outline, &self.stream, device))
    }

    /// Applies `call` to each tensor of `message`, after the event `ready`.
    pub fn issue(
        &mut self,
        call: Call<'_>,
        message: Message,
        ready: Option<Arc<CudaEvent>>,
        sending: Option<Sending>,
    ) -> Result<Parcel> {
        if let Some(ready) = &ready {
            self.stream.wait(ready).to("order two streams")?;
        }
        let (mut held, since) = (message.clone(), Instant::now());
        if let Call::Sum(term) = call {
            held.tensors.push(Some(term.clone()));
        }
        let recorded = self.record(since, ready.is_none());
        self.flights.push_back(Flight { ready, done: None, since, recorded, _tensors: held, _sending: sending });
        let mut tensors = message.tensors.iter().flatten();
        raw::group(|| tensors.try_for_each(|tensor| self.comm.enqueue(call, tensor, &self.stream)))?;
        // Until the group has ended and settled, nothing is on the stream, and an event would mark nothing.
        self.settle()?;
        let done = Arc::new(self.stream.record_event(None).to("record an event")?);
        self.flights.iter_mut().rev().take(1).for_each(|flight| flight.done = Some(done.clone()));
        Ok(Parcel { message, done })
    }

    /// The watchdog's round: lets go of what is done, and fails the job on an error or a missed deadline.
    pub fn patrol(&mut self) -> Result<()> {
        let passed = |event: &Option<Arc<CudaEvent>>| {
            event.as_ref().map_or(Ok(false), |event| event.try_is_complete().to("wait for the GPU"))
        };
        while let Some(flight) = self.flights.front() {
            let landed = passed(&flight.done)?;
            self.comm.is_ready()?;
            if !landed {
                if passed(&flight.ready)? {
                    let recorded = self.record(flight.since, true);
                    (self.flights[0].ready, self.flights[0].recorded) = (None, recorded);
                }
                return self.flights[0].recorded.check_deadline();
            }
            self.flights.pop_front();
        }
        Ok(())
    }

    pub fn is_busy(&self) -> bool {
        !self.flights.is_empty()
    }

    /// Takes the channel apart. The tensors in flight are freed on `compute`, once the aborted operations have ended.
    pub fn abort_all(channels: impl Iterator<Item = Self>, compute: &CudaStream) {
        let mut wreckage = Vec::new();
        // One at a time, an abort can wait for a peer that is aborting another communicator.
        let _ = raw::group(|| {
            for channel in channels {
                channel.comm.abort();
                wreckage.push((channel.stream, channel.flights));
            }
            Ok(())
        });
        for (stream, _flights) in wreckage {
            let _ = compute.join(&stream);
        }
    }
}
