//! The one thread of a rank that calls NCCL. It also checks deadlines, so an abort never runs during another call.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use candle_core::{DType, Device, Tensor};
use crossbeam_channel::{Receiver, Sender};

use super::channel::{Channel, Members, Outgoing};
use super::device::explain;
use super::pool::Pool;
use super::raw::{self, Call, Comm};
use super::{GpuMessage, POLL_INTERVAL, message_to_header, poll};
use crate::collectives::CpuCollective;
use crate::endpoint::{Endpoint, recv_within};
use crate::error::{TryingTo, require};
use crate::header::Header;
use crate::inbox::Inbox;
use crate::message::Route;
use crate::monitor::TICK;
use crate::{Error, Group, InPlace, Message, Result};

/// How long the last sends get to end once every rank has finished. A send that outlasts it was never received.
const LAST_SENDS_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) enum Request {
    /// The same list on all ranks.
    Connect(Vec<Members>, Sender<()>),
    Send {
        peer: usize,
        send: Outgoing,
    },
    Receive {
        peer: usize,
        tag: u64,
        slot: Sender<GpuMessage>,
    },
    Collective {
        group: Group,
        collective: GpuCollective,
        slot: Sender<GpuMessage>,
    },
    Close(Sender<()>),
}

pub(super) enum GpuCollective {
    AllReduce(GpuMessage),
    BroadcastSend(GpuMessage),
    /// With the root's rank, and the header that it sent ahead.
    BroadcastReceive(usize, Header),
    InPlace(InPlace, GpuMessage),
}

pub(super) struct NcclThread<'a> {
    endpoint: &'a Endpoint,
    pool: &'a Pool,
    /// Of a link.
    max_ctas: usize,
    closing: Arc<AtomicBool>,
    inbox: Inbox<GpuMessage>,
    channels: BTreeMap<Members, Channel<'a>>,
}

impl<'a> NcclThread<'a> {
    pub fn new(endpoint: &'a Endpoint, pool: &'a Pool, max_ctas: usize, closing: Arc<AtomicBool>) -> Self {
        let inbox = Inbox::new(endpoint.monitor.settings.stash_limit, true);
        Self { endpoint, pool, max_ctas, closing, inbox, channels: BTreeMap::new() }
    }

    pub fn run(mut self, requests: &Receiver<Request>) {
        if let Err(error) = self.serve(requests) {
            // The job fails before the abort unblocks the streams, so that no caller uses the incomplete tensors.
            self.endpoint.monitor.abort(&explain(error));
        }
        self.abort();
    }

    fn abort(&mut self) {
        Channel::abort_all(std::mem::take(&mut self.channels).into_values(), &self.pool.device().cuda_stream());
    }

    fn serve(&mut self, requests: &Receiver<Request>) -> Result<()> {
        // NCCL takes its device from the thread, not from the stream.
        self.pool.device().cuda_stream().context().bind_to_thread().trying_to("bind the GPU")?;
        loop {
            match recv_within(requests, self.check_progress()?) {
                None => {}
                Some(Request::Connect(new, reply)) => drop(reply.send(self.connect(&new)?)),
                Some(Request::Send { peer, send }) => self.send(peer, send)?,
                Some(Request::Receive { peer, tag, slot }) => {
                    self.inbox.post(Route::transfers(peer), tag, slot);
                    self.receive(peer)?;
                }
                Some(Request::Collective { group, collective, slot }) => {
                    drop(slot.send(self.collective(group, collective)?))
                }
                Some(Request::Close(reply)) => {
                    let _ = reply.send(self.close()?);
                    return Ok(());
                }
            }
        }
    }

    /// Checks every channel. Returns how soon to check again.
    fn check_progress(&mut self) -> Result<Duration> {
        self.endpoint.monitor.check()?;
        self.channels.values_mut().try_for_each(Channel::check_progress)?;
        Ok(if self.is_busy() { 4 * POLL_INTERVAL } else { TICK })
    }

    fn is_busy(&self) -> bool {
        self.channels.values().any(Channel::is_busy)
    }

    fn all_gather(&self, name: &str, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        CpuCollective::new(self.endpoint, &Group::world(self.endpoint.monitor.settings.world_size), name)
            .all_gather(bytes)
    }

    /// Creating a channel, and its first use, both wait for the peers. So all ranks do both here, in one order.
    fn connect(&mut self, new: &[Members]) -> Result<()> {
        let rank = self.endpoint.monitor.rank;
        let led_by_this_rank = new.iter().filter(|members| members.ranks()[0] == rank);
        let ids = led_by_this_rank.map(|_| raw::unique_id()).collect::<Result<Vec<_>>>()?;
        let ids = self.all_gather("the NCCL ids", ids.as_flattened())?;
        let mut ids: Vec<_> = ids.iter().map(|ids| ids.as_chunks().0.iter()).collect();
        for members in new {
            let ranks = members.ranks();
            let id = ids[ranks[0]].next().ok_or("one is missing").trying_to("exchange NCCL ids")?;
            if let Some(position) = ranks.iter().position(|&member| member == rank) {
                self.open(members, id, position)?;
            }
        }
        let endpoint = self.endpoint;
        poll(&endpoint.monitor, None, "NCCL to warm up", || self.check_progress().map(|_| !self.is_warming_up(new)))
    }

    fn is_warming_up(&self, new: &[Members]) -> bool {
        new.iter().filter_map(|members| self.channels.get(members)).any(Channel::is_busy)
    }

    fn open(&mut self, members: &Members, id: &[u8; raw::ID_BYTES], position: usize) -> Result<()> {
        let (compute, is_link) = (self.pool.device().cuda_stream(), matches!(members, Members::Link(..)));
        let stream = compute.context().new_stream().trying_to("create a stream")?;
        let comm = Comm::start(id, members.ranks().len(), position, self.max_ctas * if is_link { 1 } else { 2 })?;
        let channel =
            self.channels.entry(members.clone()).or_insert(Channel::new(self.endpoint, members, comm, stream));
        channel.wait_until_ready()?;
        let (theirs, ours) = (channel.comm.ordinal()?, compute.context().ordinal());
        require!(theirs == ours, "NCCL took GPU {theirs} for a rank that is bound to GPU {ours}");

        let header = Header::of(0, &Message::of(Tensor::zeros(1, DType::U8, &Device::Cpu)?))?;
        let byte = channel.allocate(header, self.pool)?;
        let input = byte.clone().into_tensor()?;
        let call = match position {
            _ if !is_link => Call::AllReduce(&input),
            0 => Call::Send(1),
            _ => Call::Receive(0),
        };
        channel.issue(call, byte, None, None).map(drop)
    }

    /// Later requests wait until the send has started, which keeps their order. Only if an earlier send on the same link
    /// is still under way do they go ahead: NCCL would hold them all up until that one's receive is posted.
    fn send(&mut self, peer: usize, send: Outgoing) -> Result<()> {
        let link = Members::Link(self.endpoint.monitor.rank, peer);
        find(&mut self.channels, link.clone())?.queue(send);
        loop {
            self.check_progress()?;
            if !self.channels[&link].waits_for_tensors() {
                return Ok(());
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// Takes messages off a link, in the order of their headers, until every receive on it has one. It has no deadline
    /// of its own: the thread that waits for the receive has one.
    fn receive(&mut self, peer: usize) -> Result<()> {
        let (route, endpoint) = (Route::transfers(peer), self.endpoint);
        while self.inbox.expects(route) {
            let posted = endpoint.post(route, 0)?;
            let header = loop {
                if let Some(message) = endpoint.try_receive(&posted, self.check_progress()?)? {
                    break message_to_header(message)?;
                }
                if self.closing.load(Ordering::Relaxed) {
                    return Ok(());
                }
            };
            // With a receive posted, a message is either admitted or an error.
            self.inbox.admits(&endpoint.monitor, route, &header)?;
            let (tag, footprint) = (header.tag, header.footprint());
            let channel = find(&mut self.channels, Members::Link(peer, endpoint.monitor.rank))?;
            let gpu_message = channel.issue(Call::Receive(0), channel.allocate(header, self.pool)?, None, None)?;
            self.inbox.deliver(route, tag, footprint, gpu_message);
        }
        Ok(())
    }

    fn collective(&mut self, group: Group, collective: GpuCollective) -> Result<GpuMessage> {
        // So that a caller who has synchronized knows that earlier operations no longer hold their tensors.
        self.check_progress()?;
        let broadcast_from = |root| Call::Broadcast(group.position(root).unwrap_or(0));
        let channel = find(&mut self.channels, Members::Group(group.clone()))?;
        match collective {
            GpuCollective::AllReduce(GpuMessage { message: input, done }) => {
                let sum = channel.allocate(Header::of(0, &input)?, self.pool)?;
                channel.issue(Call::AllReduce(&input.into_tensor()?), sum, Some(done), None)
            }
            GpuCollective::BroadcastSend(GpuMessage { message, done }) => {
                channel.issue(broadcast_from(self.endpoint.monitor.rank), message, Some(done), None)
            }
            GpuCollective::BroadcastReceive(root, header) => {
                channel.issue(broadcast_from(root), channel.allocate(header, self.pool)?, None, None)
            }
            // One launch, however large. Each launch waits for the start of the one before it, on any communicator, so
            // a second would hold up the rank's transfers until the first had ended.
            GpuCollective::InPlace(collective, GpuMessage { message, done }) => {
                let (members, position) =
                    (group.ranks().len(), group.position(self.endpoint.monitor.rank).unwrap_or(0));
                let call = match collective {
                    InPlace::Sum => Call::Sum,
                    InPlace::Broadcast(root) => broadcast_from(root),
                    InPlace::ReduceScatter => Call::ReduceScatter { members, position },
                    InPlace::AllGather => Call::AllGather { members, position },
                };
                channel.issue(call, message, Some(done), None)?;
                Ok(GpuMessage { message: Message::default(), done: channel.mark()? })
            }
        }
    }

    /// Finalizing waits for every operation, so if any rank has one that cannot end, all ranks abort instead.
    fn close(&mut self) -> Result<()> {
        let (start, max_wait) = (Instant::now(), LAST_SENDS_TIMEOUT.min(self.endpoint.monitor.settings.timeout / 4));
        while self.is_busy() && start.elapsed() < max_wait {
            std::thread::sleep(POLL_INTERVAL);
            self.check_progress()?;
        }
        if self.all_gather("the end of NCCL", &[self.is_busy().into()])?.concat().contains(&1) {
            self.abort();
            return Ok(());
        }
        raw::group(|| self.channels.values().try_for_each(|channel| channel.comm.finalize()))?;
        self.channels.values().try_for_each(Channel::wait_until_ready)?;
        while let Some((_, channel)) = self.channels.pop_first() {
            channel.comm.destroy()?;
        }
        Ok(())
    }
}

fn find<'b, 'a>(channels: &'b mut BTreeMap<Members, Channel<'a>>, members: Members) -> Result<&'b mut Channel<'a>> {
    channels.get_mut(&members).ok_or_else(|| Error::Invalid(format!("ranks {:?} are not connected", members.ranks())))
}
