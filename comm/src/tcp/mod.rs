//! The backend for processes, and their control plane.
//!
//! ```text
//! rendezvous   every rank connects to rank 0, and learns where the others listen
//! control      those connections stay open, for heartbeats, alarms and the job's failure
//! links        a sender connects to its receiver directly, once for transfers and once for collectives
//! ```

mod control;
mod inbound;
mod listener;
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

pub(crate) use listener::{Hello, Listener, Purpose, random_token, read_json, reserve_port, write_json};
pub(crate) use rendezvous::Rendezvous;

use crate::endpoint::{CpuBackend, Endpoint, SendCompletion};
use crate::header::Header;
use crate::inbox::Inbox;
use crate::message::Route;
use crate::monitor::{Monitor, TICK};
use crate::report::Alarm;
use crate::{Message, Result, Transport};
use inbound::Inbound;
use outbound::Outbound;

struct Tcp {
    monitor: Arc<Monitor>,
    token: String,
    addresses: Vec<SocketAddr>,
    inbound: Arc<Inbound>,
    outbound: Mutex<HashMap<Route, Arc<Outbound>>>,
    _listener: Listener,
}

/// Connects to the other ranks, and starts the control plane, which takes this rank's `alarms` from then on.
pub(crate) fn join(
    monitor: &Arc<Monitor>,
    rendezvous: &Rendezvous,
    transport: Transport,
    alarms: Receiver<Alarm>,
) -> Result<Endpoint> {
    let inbox = Arc::new(Inbox::new(monitor.settings.stash_limit, false));
    let inbound = Arc::new(Inbound::new(monitor.clone(), inbox.clone()));
    let open_listener = |address| {
        let inbound = inbound.clone();
        Listener::open(address, &rendezvous.token, move |hello, stream| {
            if let Purpose::Link(traffic) = hello.purpose {
                inbound.serve(Route { peer: hello.rank, traffic }, stream);
            }
        })
    };
    let connections = rendezvous::connect_ranks(monitor, rendezvous, transport, open_listener)?;
    control::start(monitor, connections.controls, alarms)?;
    let (token, addresses) = (rendezvous.token.clone(), connections.addresses);
    let tcp = Tcp {
        monitor: monitor.clone(),
        token,
        addresses,
        inbound,
        outbound: Mutex::default(),
        _listener: connections.listener,
    };
    Ok(Endpoint { monitor: monitor.clone(), inbox, backend: Box::new(tcp) })
}

impl Tcp {
    /// Connects on first use. The peer accepts on a thread of its own, so two ranks that connect to each other cannot
    /// deadlock.
    fn link(&self, route: Route) -> Result<Arc<Outbound>> {
        let mut links = self.outbound.lock();
        if let Some(link) = links.get(&route) {
            return Ok(link.clone());
        }
        let (monitor, address) = (&self.monitor, self.addresses[route.peer]);
        let connect = || -> std::io::Result<_> {
            let stream = TcpStream::connect_timeout(&address, rendezvous::startup_timeout(monitor))?;
            stream.set_nodelay(true)?;
            write_json(&stream, &Hello::new(&self.token, monitor.rank, Purpose::Link(route.traffic)))?;
            stream.set_nonblocking(true)?;
            Ok(stream)
        };
        let unreachable =
            |error| monitor.blame(route.peer, &format!("rank {} cannot reach it at {address}: {error}", monitor.rank));
        let link = Outbound::start(monitor, route.peer, connect().map_err(unreachable)?)?;
        Ok(links.entry(route).or_insert(Arc::new(link)).clone())
    }
}

impl CpuBackend for Tcp {
    fn open(&self, route: Route) -> Result<()> {
        self.link(route).map(drop)
    }

    fn send(&self, route: Route, header: Header, message: Message) -> Result<SendCompletion> {
        self.link(route)?.send(&header, message)
    }

    fn try_receive(&self, route: Route, slot: &Receiver<Message>, max_wait: Duration) -> Result<Option<Message>> {
        self.inbound.try_receive(route, slot, max_wait)
    }
}

/// Whether a non-blocking call only has to be made again.
fn is_transient(error: &std::io::Error) -> bool {
    matches!(error.kind(), std::io::ErrorKind::WouldBlock | std::io::ErrorKind::Interrupted)
}

/// Fails the job because a link's connection broke, with `peer` at fault.
fn connection_broke(monitor: &Monitor, peer: usize, reason: impl std::fmt::Display) -> crate::Error {
    // As a job ends, a peer may exit a moment before this rank does, in the middle of a message that no receive was
    // posted for. That is no failure, so give this rank time to end too.
    let start = Instant::now();
    while monitor.status().finished && monitor.check().is_ok() && start.elapsed() < Duration::from_secs(1) {
        std::thread::sleep(TICK);
    }
    let cause = format!("its connection with rank {} broke ({reason}), so its process has likely ended", monitor.rank);
    monitor.blame(peer, &cause)
}
