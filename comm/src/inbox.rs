//! Matches messages to receives by peer and tag, first in, first out. All backends use it.
//!
//! A message that arrives before its receive is posted waits in the *stash*.

use std::collections::{HashMap, VecDeque};

use crossbeam_channel::Sender;
use parking_lot::Mutex;

use crate::Result;
use crate::header::Header;
use crate::message::{Route, Traffic};
use crate::monitor::Monitor;

pub(crate) struct Inbox<T> {
    /// The most bytes that one route may hold for receives that are not posted yet.
    stash_limit: usize,
    /// Whether transfers stay on their link until a receive is posted there, as they do under NCCL.
    unbuffered: bool,
    routes: Mutex<HashMap<Route, Queues<T>>>,
}

struct Queues<T> {
    /// Each waiting receive's tag and slot.
    posted: VecDeque<(u64, Sender<T>)>,
    /// Each early message's tag, its size in bytes, and the message.
    stash: VecDeque<(u64, usize, T)>,
    stashed_bytes: usize,
}

impl<T> Inbox<T> {
    pub fn new(stash_limit: usize, unbuffered: bool) -> Self {
        Self { stash_limit, unbuffered, routes: Mutex::default() }
    }

    fn with<R>(&self, route: Route, work: impl FnOnce(&mut Queues<T>) -> R) -> R {
        let empty = || Queues { posted: VecDeque::new(), stash: VecDeque::new(), stashed_bytes: 0 };
        work(self.routes.lock().entry(route).or_insert_with(empty))
    }

    /// Asks for the next message with this tag to be put in `slot`.
    pub fn post(&self, route: Route, tag: u64, slot: Sender<T>) {
        self.with(route, |queues| {
            let early = queues.stash.iter().position(|(stashed, ..)| *stashed == tag);
            match early.and_then(|index| queues.stash.remove(index)) {
                Some((_, bytes, message)) => {
                    queues.stashed_bytes -= bytes;
                    let _ = slot.send(message);
                }
                None => queues.posted.push_back((tag, slot)),
            }
        });
    }

    /// Whether a receive on this route still lacks its message.
    #[cfg(feature = "cuda")]
    pub fn expects(&self, route: Route) -> bool {
        self.with(route, |queues| !queues.posted.is_empty())
    }

    /// Whether the message at the head of a link may be taken off it now.
    ///
    /// When the stash is full, the message stays on the link and its sender waits. But if a posted receive needs a
    /// later message of that link, it could never get it, so the job fails.
    pub fn admits(&self, monitor: &Monitor, route: Route, header: &Header) -> Result<bool> {
        let (expecting, wanted, fits) = self.with(route, |queues| {
            let wanted = queues.posted.iter().any(|(tag, _)| *tag == header.tag);
            (!queues.posted.is_empty(), wanted, queues.stashed_bytes + header.footprint() <= self.stash_limit)
        });
        if !expecting {
            return Ok(fits && !(self.unbuffered && route.traffic == Traffic::Transfers));
        }
        if !wanted && !fits {
            return Err(monitor.abort(&format!(
                "it waits for a message from rank {} that lies behind more than {} bytes with other tags; \
                 receive in the order of sending, or raise the stash limit",
                route.peer, self.stash_limit
            )));
        }
        Ok(true)
    }

    /// Hands an admitted message to its receive, or stashes it. A receive whose handle was dropped discards it.
    pub fn deliver(&self, route: Route, tag: u64, footprint: usize, message: T) {
        self.with(route, |queues| {
            let waiting = queues.posted.iter().position(|(posted, _)| *posted == tag);
            match waiting.and_then(|index| queues.posted.remove(index)) {
                Some((_, slot)) => drop(slot.send(message)),
                None => {
                    queues.stashed_bytes += footprint;
                    queues.stash.push_back((tag, footprint, message));
                }
            }
        });
    }
}
