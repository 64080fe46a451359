//! Tagged messages in host memory, over any wire.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, bounded};

use crate::header::Header;
use crate::inbox::Inbox;
use crate::job::Job;
use crate::message::Route;
use crate::{Message, Result};

/// Moves messages in order along directed links, into the inbox at the far end. It knows nothing of tags.
pub(crate) trait Wire: Send + Sync {
    /// Does the slow part of setting up a link from this rank, if it is not done yet.
    fn open(&self, _route: Route) -> Result<()> {
        Ok(())
    }

    /// Starts a send without blocking.
    fn send(&self, route: Route, header: Header, message: Message) -> Result<Sent>;

    /// A receive was posted, so a message that was held back may move now.
    fn posted(&self, _route: Route) -> Result<()> {
        Ok(())
    }

    /// Waits up to `patience` for `slot` to fill. A wire may put the waiting thread to work.
    fn collect(&self, _route: Route, slot: &Receiver<Message>, patience: Duration) -> Result<Option<Message>> {
        Ok(take(slot, patience))
    }

    /// Whether the receiver of a tensor gets the sender's own memory.
    fn shares_memory(&self) -> bool {
        false
    }
}

/// Waits up to `patience` for a value.
pub(crate) fn take<T>(slot: &Receiver<T>, patience: Duration) -> Option<T> {
    if patience.is_zero() {
        return slot.try_recv().ok();
    }
    // A sender vanishes only as the job fails, which the caller is about to learn.
    slot.recv_timeout(patience)
        .inspect_err(|error| {
            if error.is_disconnected() {
                std::thread::yield_now()
            }
        })
        .ok()
}

/// Held by whoever carries out a send, and dropped when the send is over.
pub(crate) type Sending = crossbeam_channel::Sender<std::convert::Infallible>;

/// Tells whether a send is over.
pub(crate) struct Sent(Option<Receiver<std::convert::Infallible>>);

impl Sent {
    pub const ALREADY: Self = Self(None);

    pub fn later() -> (Sending, Self) {
        let (sending, sent) = bounded(1);
        (sending, Self(Some(sent)))
    }

    pub fn is_over(&self, patience: Duration) -> bool {
        match &self.0 {
            None => true,
            Some(sent) if patience.is_zero() => sent.try_recv().is_err_and(|error| error.is_disconnected()),
            Some(sent) => sent.recv_timeout(patience) == Err(RecvTimeoutError::Disconnected),
        }
    }

    pub fn wait(&self, job: &Job, peer: usize, what: impl FnOnce() -> String) -> Result<()> {
        let what = || format!("rank {peer} to receive {}", what());
        job.wait(Some(peer), what, |patience| Ok(self.is_over(patience).then_some(())))?;
        job.check()
    }
}

/// A posted receive.
pub(crate) struct Posted {
    route: Route,
    slot: Receiver<Message>,
}

pub(crate) struct Host {
    pub job: Arc<Job>,
    pub inbox: Arc<Inbox<Message>>,
    pub wire: Box<dyn Wire>,
}

impl Host {
    pub fn send(&self, route: Route, tag: u64, message: Message) -> Result<Sent> {
        self.wire.send(route, Header::of(tag, &message)?, message)
    }

    pub fn post(&self, route: Route, tag: u64) -> Result<Posted> {
        let (fill, slot) = bounded(1);
        self.inbox.post(route, tag, fill);
        self.wire.posted(route)?;
        Ok(Posted { route, slot })
    }

    pub fn collect(&self, posted: &Posted, patience: Duration) -> Result<Option<Message>> {
        self.wire.collect(posted.route, &posted.slot, patience)
    }

    pub fn wait(&self, posted: &Posted, what: impl FnOnce() -> String) -> Result<Message> {
        let peer = posted.route.peer;
        self.job.wait(Some(peer), || format!("{} from rank {peer}", what()), |patience| self.collect(posted, patience))
    }
}
