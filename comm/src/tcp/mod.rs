//! The wire between processes, and their control plane.
//!
//! ```text
//! rendezvous   every rank dials rank 0, and learns where the others listen
//! control      those connections stay, as a star: heartbeats, alarms, and the verdict
//! links        a sender dials its receiver directly, one connection per direction and lane
//! ```

mod control;
mod door;
mod inbound;
mod outbound;
mod rendezvous;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use parking_lot::Mutex;

pub(crate) use door::{Door, Hello, Purpose, random_token, read_note, reserve_port, write_note};
pub(crate) use rendezvous::Venue;

use crate::header::Header;
use crate::host::{Host, Sent, Wire};
use crate::inbox::Inbox;
use crate::job::{Job, TICK};
use crate::message::Route;
use crate::report::Alarm;
use crate::{Message, Result, Transport};
use inbound::Inbound;
use outbound::Outbound;

struct Tcp {
    job: Arc<Job>,
    token: String,
    addresses: Vec<SocketAddr>,
    inbound: Arc<Inbound>,
    outbound: Mutex<HashMap<Route, Arc<Outbound>>>,
    _door: Door,
}

/// Meets the other ranks, and starts the control plane, which takes this rank's `alarms` from then on.
pub(crate) fn join(job: &Arc<Job>, venue: &Venue, transport: Transport, alarms: Receiver<Alarm>) -> Result<Host> {
    let inbox = Arc::new(Inbox::new(job.settings.stash_limit, false));
    let inbound = Arc::new(Inbound::new(job.clone(), inbox.clone()));
    let open_door = |address| {
        let inbound = inbound.clone();
        Door::open(address, &venue.token, move |hello, stream| {
            if let Purpose::Link(lane) = hello.purpose {
                inbound.serve(Route { peer: hello.rank, lane }, stream);
            }
        })
    };
    let meeting = rendezvous::meet(job, venue, transport, open_door)?;
    control::start(job, meeting.controls, alarms)?;
    let (token, addresses) = (venue.token.clone(), meeting.addresses);
    let tcp = Tcp { job: job.clone(), token, addresses, inbound, outbound: Mutex::default(), _door: meeting.door };
    Ok(Host { job: job.clone(), inbox, wire: Box::new(tcp) })
}

impl Tcp {
    /// Dials on first use. The peer answers on a thread of its own, so two ranks that dial each other cannot deadlock.
    fn link(&self, route: Route) -> Result<Arc<Outbound>> {
        let mut links = self.outbound.lock();
        if let Some(link) = links.get(&route) {
            return Ok(link.clone());
        }
        let (job, address) = (&self.job, self.addresses[route.peer]);
        let dial = || -> std::io::Result<_> {
            let stream = TcpStream::connect_timeout(&address, rendezvous::patience(job))?;
            stream.set_nodelay(true)?;
            write_note(&stream, &Hello::new(&self.token, job.rank, Purpose::Link(route.lane)))?;
            stream.set_nonblocking(true)?;
            Ok(stream)
        };
        let unreachable =
            |error| job.blame(route.peer, &format!("rank {} cannot reach it at {address}: {error}", job.rank));
        let link = Outbound::start(job, route.peer, dial().map_err(unreachable)?)?;
        Ok(links.entry(route).or_insert(Arc::new(link)).clone())
    }
}

impl Wire for Tcp {
    fn open(&self, route: Route) -> Result<()> {
        self.link(route).map(drop)
    }

    fn send(&self, route: Route, header: Header, message: Message) -> Result<Sent> {
        self.link(route)?.send(&header, message)
    }

    fn collect(&self, route: Route, slot: &Receiver<Message>, patience: Duration) -> Result<Option<Message>> {
        self.inbound.collect(route, slot, patience)
    }
}

/// Whether a non-blocking call only has to be made again.
fn is_transient(error: &std::io::Error) -> bool {
    matches!(error.kind(), std::io::ErrorKind::WouldBlock | std::io::ErrorKind::Interrupted)
}

fn broken(job: &Job, peer: usize, reason: impl std::fmt::Display) -> crate::Error {
    // As a job ends, a peer may leave a moment before this rank does, and cut a message that nobody asked for.
    let start = Instant::now();
    while job.status().finished && job.check().is_ok() && start.elapsed() < Duration::from_secs(1) {
        std::thread::sleep(TICK);
    }
    job.blame(peer, &format!("its connection with rank {} broke ({reason}), so its process has likely ended", job.rank))
}
