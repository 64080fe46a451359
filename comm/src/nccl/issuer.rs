//! The one thread of a rank that calls NCCL. It is also the watchdog, so an abort never meets another call.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use candle_core::{CudaDevice, DType, Device, Tensor};
use crossbeam_channel::{Receiver, Sender};

use super::channel::{Channel, Ends};
use super::device::explain;
use super::raw::{self, Call, Comm};
use super::{POLL, Parcel, poll, unwrap};
use crate::collectives::Round;
use crate::error::{Attempt, require};
use crate::header::Header;
use crate::host::{Host, Sending, take};
use crate::inbox::Inbox;
use crate::job::TICK;
use crate::message::Route;
use crate::{Error, Group, Message, Result};

/// How long the last sends get to end once every rank has finished. A send that outlasts it was never received.
const LAST_SENDS: Duration = Duration::from_secs(1);

pub(super) enum Order {
    /// The same list on all ranks.
    Connect(Vec<Ends>, Sender<()>),
    Send {
        peer: usize,
        parcel: Parcel,
        sending: Sending,
    },
    Receive {
        peer: usize,
        tag: u64,
        slot: Sender<Parcel>,
    },
    Collective {
        group: Group,
        collective: Collective,
        slot: Sender<Parcel>,
    },
    Close(Sender<()>),
}

pub(super) enum Collective {
    Sum(Parcel),
    /// A broadcast from this rank.
    Give(Parcel),
    /// A broadcast from that rank.
    Take(usize, Header),
}

pub(super) struct Issuer<'a> {
    host: &'a Host,
    device: CudaDevice,
    max_ctas: usize,
    closing: Arc<AtomicBool>,
    inbox: Inbox<Parcel>,
    channels: BTreeMap<Ends, Channel<'a>>,
}

impl<'a> Issuer<'a> {
    pub fn new(host: &'a Host, device: CudaDevice, max_ctas: usize, closing: Arc<AtomicBool>) -> Self {
        let inbox = Inbox::new(host.job.settings.stash_limit, true);
        Self { host, device, max_ctas, closing, inbox, channels: BTreeMap::new() }
    }

    pub fn run(mut self, orders: &Receiver<Order>) {
        if let Err(error) = self.serve(orders) {
            // The job fails first, so that nobody trusts what the streams do once they are let go.
            self.host.job.abort(&explain(error));
        }
        self.abort();
    }

    fn abort(&mut self) {
        Channel::abort_all(std::mem::take(&mut self.channels).into_values(), &self.device.cuda_stream());
    }

    fn serve(&mut self, orders: &Receiver<Order>) -> Result<()> {
        // NCCL takes its device from the thread, not from the stream.
        self.device.cuda_stream().context().bind_to_thread().to("bind the GPU")?;
        loop {
            match take(orders, self.patrol()?) {
                None => {}
                Some(Order::Connect(new, reply)) => drop(reply.send(self.connect(&new)?)),
                Some(Order::Send { peer, parcel, sending }) => {
                    let channel = find(&mut self.channels, Ends::Link(self.host.job.rank, peer))?;
                    channel.issue(Call::Send(1), parcel.message, Some(parcel.done), Some(sending))?;
                }
                Some(Order::Receive { peer, tag, slot }) => {
                    self.inbox.post(Route::transfers(peer), tag, slot);
                    self.receive(peer)?;
                }
                Some(Order::Collective { group, collective, slot }) => {
                    drop(slot.send(self.collective(group, collective)?))
                }
                Some(Order::Close(reply)) => {
                    let _ = reply.send(self.close()?);
                    return Ok(());
                }
            }
        }
    }

    /// Returns how soon the next round is due.
    fn patrol(&mut self) -> Result<Duration> {
        self.host.job.check()?;
        self.channels.values_mut().try_for_each(Channel::patrol)?;
        Ok(if self.is_busy() { 4 * POLL } else { TICK })
    }

    fn is_busy(&self) -> bool {
        self.channels.values().any(Channel::is_busy)
    }

    fn all_gather(&self, name: &str, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        Round::new(self.host, &Group::world(self.host.job.settings.world_size), name).all_gather(bytes)
    }

    /// Creating a channel, and its first use, both wait for the peers. So all ranks do both here, in one order.
    fn connect(&mut self, new: &[Ends]) -> Result<()> {
        let rank = self.host.job.rank;
        let led = new.iter().filter(|ends| ends.ranks()[0] == rank);
        let ids = led.map(|_| raw::unique_id()).collect::<Result<Vec<_>>>()?;
        let ids = self.all_gather("the NCCL ids", ids.as_flattened())?;
        let mut ids: Vec<_> = ids.iter().map(|ids| ids.as_chunks().0.iter()).collect();
        for ends in new {
            let ranks = ends.ranks();
            let id = ids[ranks[0]].next().ok_or("one is missing").to("exchange NCCL ids")?;
            if let Some(position) = ranks.iter().position(|&member| member == rank) {
                self.open(ends, id, position)?;
            }
        }
        let host = self.host;
        poll(&host.job, None, "NCCL to warm up", || self.patrol().map(|_| !self.is_warming(new)))
    }

    fn is_warming(&self, new: &[Ends]) -> bool {
        new.iter().filter_map(|ends| self.channels.get(ends)).any(Channel::is_busy)
    }

    fn open(&mut self, ends: &Ends, id: &[u8; raw::ID_BYTES], position: usize) -> Result<()> {
        let (compute, is_link) = (self.device.cuda_stream(), matches!(ends, Ends::Link(..)));
        let stream = compute.context().new_stream().to("create a stream")?;
        let comm = Comm::start(id, ends.ranks().len(), position, is_link.then_some(self.max_ctas))?;
        let channel = self.channels.entry(ends.clone()).or_insert(Channel::new(&self.host.job, ends, comm, stream));
        channel.settle()?;
        let (theirs, ours) = (channel.comm.ordinal()?, compute.context().ordinal());
        require!(theirs == ours, "NCCL took GPU {theirs} for a rank that is bound to GPU {ours}");

        let header = Header::of(0, &Message::of(Tensor::zeros(1, DType::U8, &Device::Cpu)?))?;
        let byte = channel.allocate(header, &self.device)?;
        let term = byte.clone().into_only()?;
        let call = match position {
            _ if !is_link => Call::Sum(&term),
            0 => Call::Send(1),
            _ => Call::Receive(0),
        };
        channel.issue(call, byte, None, None).map(drop)
    }

    /// Takes messages off a link, in the order of their headers, until every receive on it has one. Whoever waits for
    /// the receive has the deadline.
    fn receive(&mut self, peer: usize) -> Result<()> {
        let (route, host) = (Route::transfers(peer), self.host);
        while self.inbox.expects(route) {
            let posted = host.post(route, 0)?;
            let header = loop {
                if let Some(message) = host.collect(&posted, self.patrol()?)? {
                    break unwrap(message)?;
                }
                if self.closing.load(Ordering::Relaxed) {
                    return Ok(());
                }
            };
            // With a receive posted, a message is either admitted or an error.
            self.inbox.admits(&host.job, route, &header)?;
            let (tag, footprint) = (header.tag, header.footprint());
            let channel = find(&mut self.channels, Ends::Link(peer, host.job.rank))?;
            let parcel = channel.issue(Call::Receive(0), channel.allocate(header, &self.device)?, None, None)?;
            self.inbox.deliver(route, tag, footprint, parcel);
        }
        Ok(())
    }

    fn collective(&mut self, group: Group, collective: Collective) -> Result<Parcel> {
        let broadcast_from = |root| Call::Broadcast(group.position(root).unwrap_or(0));
        let channel = find(&mut self.channels, Ends::Group(group.clone()))?;
        match collective {
            Collective::Sum(Parcel { message: term, done }) => {
                let sum = channel.allocate(Header::of(0, &term)?, &self.device)?;
                channel.issue(Call::Sum(&term.into_only()?), sum, Some(done), None)
            }
            Collective::Give(parcel) => {
                channel.issue(broadcast_from(self.host.job.rank), parcel.message, Some(parcel.done), None)
            }
            Collective::Take(root, header) => {
                channel.issue(broadcast_from(root), channel.allocate(header, &self.device)?, None, None)
            }
        }
    }

    /// Finalizing waits for every operation, so if any rank has one that cannot end, all ranks abort instead.
    fn close(&mut self) -> Result<()> {
        let (start, patience) = (Instant::now(), LAST_SENDS.min(self.host.job.settings.timeout / 4));
        while self.is_busy() && start.elapsed() < patience {
            std::thread::sleep(POLL);
            self.patrol()?;
        }
        if self.all_gather("the end of NCCL", &[self.is_busy().into()])?.concat().contains(&1) {
            self.abort();
            return Ok(());
        }
        raw::group(|| self.channels.values().try_for_each(|channel| channel.comm.finalize()))?;
        self.channels.values().try_for_each(Channel::settle)?;
        while let Some((_, channel)) = self.channels.pop_first() {
            channel.comm.destroy()?;
        }
        Ok(())
    }
}

fn find<'b, 'a>(channels: &'b mut BTreeMap<Ends, Channel<'a>>, ends: Ends) -> Result<&'b mut Channel<'a>> {
    channels.get_mut(&ends).ok_or_else(|| Error::Invalid(format!("ranks {:?} are not connected", ends.ranks())))
}
