//! The backend for threads of one process: a queue per link, which carries tensor handles and copies nothing.

use std::collections::HashMap;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender, unbounded};
use parking_lot::Mutex;

use crate::endpoint::{CpuBackend, Endpoint, SendCompletion, SendGuard};
use crate::header::Header;
use crate::inbox::Inbox;
use crate::message::Route;
use crate::monitor::Monitor;
use crate::{Message, Result};

/// A message that was sent, and is not in the receiver's inbox yet.
struct Queued {
    header: Header,
    message: Message,
    _send_guard: SendGuard,
}

struct Link {
    sender: Sender<Queued>,
    receiver: Receiver<Queued>,
    /// The message that the inbox has no room for yet. Its lock keeps deliveries in order.
    head: Mutex<Option<Queued>>,
}

/// The links into one rank, and the inbox that they deliver to.
pub(crate) struct IncomingLinks {
    monitor: Arc<Monitor>,
    inbox: Arc<Inbox<Message>>,
    links: Mutex<HashMap<Route, Arc<Link>>>,
}

impl IncomingLinks {
    pub fn new(monitor: &Arc<Monitor>, unbuffered: bool) -> Self {
        let inbox = Arc::new(Inbox::new(monitor.settings.stash_limit, unbuffered));
        Self { monitor: monitor.clone(), inbox, links: Mutex::default() }
    }

    fn link(&self, route: Route) -> Arc<Link> {
        let new = || {
            let (sender, receiver) = unbounded();
            Arc::new(Link { sender, receiver, head: Mutex::default() })
        };
        self.links.lock().entry(route).or_insert_with(new).clone()
    }

    /// Delivers what the inbox admits. Both ends call this, so no thread is needed in between.
    fn drain(&self, route: Route, link: &Link) -> Result<()> {
        let mut head = link.head.lock();
        while let Some(queued) = head.take().or_else(|| link.receiver.try_recv().ok()) {
            if !self.inbox.admits(&self.monitor, route, &queued.header)? {
                *head = Some(queued);
                break;
            }
            let Queued { header, message, _send_guard } = queued;
            self.inbox.deliver(route, header.tag, header.footprint(), message);
        }
        Ok(())
    }
}

struct Threads {
    rank: usize,
    /// Indexed by the receiving rank.
    incoming: Arc<[IncomingLinks]>,
}

pub(crate) fn join(rank: usize, incoming: Arc<[IncomingLinks]>) -> Endpoint {
    let IncomingLinks { monitor, inbox, .. } = &incoming[rank];
    Endpoint { monitor: monitor.clone(), inbox: inbox.clone(), backend: Box::new(Threads { rank, incoming }) }
}

impl CpuBackend for Threads {
    fn send(&self, route: Route, header: Header, message: Message) -> Result<SendCompletion> {
        let (incoming, from_here) = (&self.incoming[route.peer], Route { peer: self.rank, ..route });
        let link = incoming.link(from_here);
        let (send_guard, completion) = SendCompletion::pending();
        let _ = link.sender.send(Queued { header, message, _send_guard: send_guard });
        incoming.drain(from_here, &link)?;
        Ok(completion)
    }

    fn on_receive_posted(&self, route: Route) -> Result<()> {
        let incoming = &self.incoming[self.rank];
        incoming.drain(route, &incoming.link(route))
    }

    fn shares_memory(&self) -> bool {
        true
    }
}
