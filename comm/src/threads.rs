//! The wire between threads of one process: a channel per link, which carries tensor handles and copies nothing.

use std::collections::HashMap;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender, unbounded};
use parking_lot::Mutex;

use crate::header::Header;
use crate::host::{Host, Sending, Sent, Wire};
use crate::inbox::Inbox;
use crate::job::Job;
use crate::message::Route;
use crate::{Message, Result};

type Parcel = (Header, Message, Sending);

struct Link {
    entrance: Sender<Parcel>,
    exit: Receiver<Parcel>,
    /// The parcel that the inbox has no room for yet. Its lock keeps deliveries in order.
    head: Mutex<Option<Parcel>>,
}

/// One rank, as its peers reach it.
pub(crate) struct Doorway {
    job: Arc<Job>,
    inbox: Arc<Inbox<Message>>,
    links: Mutex<HashMap<Route, Arc<Link>>>,
}

impl Doorway {
    pub fn new(job: &Arc<Job>, unbuffered: bool) -> Self {
        let inbox = Arc::new(Inbox::new(job.settings.stash_limit, unbuffered));
        Self { job: job.clone(), inbox, links: Mutex::default() }
    }

    fn link(&self, route: Route) -> Arc<Link> {
        let new = || {
            let (entrance, exit) = unbounded();
            Arc::new(Link { entrance, exit, head: Mutex::default() })
        };
        self.links.lock().entry(route).or_insert_with(new).clone()
    }

    /// Delivers what the inbox admits. Both ends call this, so no thread is needed in between.
    fn drain(&self, route: Route, link: &Link) -> Result<()> {
        let mut head = link.head.lock();
        while let Some(parcel) = head.take().or_else(|| link.exit.try_recv().ok()) {
            if !self.inbox.admits(&self.job, route, &parcel.0)? {
                *head = Some(parcel);
                break;
            }
            let (header, message, _sending) = parcel;
            self.inbox.deliver(route, header.tag, header.footprint(), message);
        }
        Ok(())
    }
}

struct Threads {
    rank: usize,
    doorways: Arc<[Doorway]>,
}

pub(crate) fn join(rank: usize, doorways: Arc<[Doorway]>) -> Host {
    let Doorway { job, inbox, .. } = &doorways[rank];
    Host { job: job.clone(), inbox: inbox.clone(), wire: Box::new(Threads { rank, doorways }) }
}

impl Wire for Threads {
    fn send(&self, route: Route, header: Header, message: Message) -> Result<Sent> {
        let (doorway, from_here) = (&self.doorways[route.peer], Route { peer: self.rank, ..route });
        let link = doorway.link(from_here);
        let (sending, sent) = Sent::later();
        let _ = link.entrance.send((header, message, sending));
        doorway.drain(from_here, &link)?;
        Ok(sent)
    }

    fn posted(&self, route: Route) -> Result<()> {
        let doorway = &self.doorways[self.rank];
        doorway.drain(route, &doorway.link(route))
    }

    fn shares_memory(&self) -> bool {
        true
    }
}
