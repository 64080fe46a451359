//! Sends and receives tagged messages in CPU memory, over threads or TCP.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, bounded};

use crate::header::Header;
use crate::inbox::Inbox;
use crate::message::Route;
use crate::monitor::Monitor;
use crate::{Message, Result};

/// Moves messages in order along directed links, into the inbox at the far end. It does not match tags.
pub(crate) trait CpuBackend: Send + Sync {
    /// Does the slow part of setting up a link from this rank, if it is not done yet.
    fn open(&self, _route: Route) -> Result<()> {
        Ok(())
    }

    /// Starts a send without blocking.
    fn send(&self, route: Route, header: Header, message: Message) -> Result<SendCompletion>;

    /// Called after a receive is posted, since the inbox may now admit a message that it had no room for.
    fn on_receive_posted(&self, _route: Route) -> Result<()> {
        Ok(())
    }

    /// Waits up to `max_wait` for `slot` to fill. A backend may read from the link on the calling thread meanwhile.
    fn try_receive(&self, _route: Route, slot: &Receiver<Message>, max_wait: Duration) -> Result<Option<Message>> {
        Ok(recv_within(slot, max_wait))
    }

    /// Whether the receiver of a tensor gets the sender's own memory.
    fn shares_memory(&self) -> bool {
        false
    }
}

/// Waits up to `max_wait` for a value.
pub(crate) fn recv_within<T>(slot: &Receiver<T>, max_wait: Duration) -> Option<T> {
    if max_wait.is_zero() {
        return slot.try_recv().ok();
    }
    // The channel disconnects only when the job fails, which the caller's next check finds. Until then, yield.
    slot.recv_timeout(max_wait)
        .inspect_err(|error| {
            if error.is_disconnected() {
                std::thread::yield_now()
            }
        })
        .ok()
}

/// Held by the backend during a send. Dropping it marks the send's [`SendCompletion`] as done.
pub(crate) type SendGuard = crossbeam_channel::Sender<std::convert::Infallible>;

/// Tells whether a send is done.
pub(crate) struct SendCompletion(Option<Receiver<std::convert::Infallible>>);

impl SendCompletion {
    pub const DONE: Self = Self(None);

    pub fn pending() -> (SendGuard, Self) {
        let (send_guard, completion) = bounded(1);
        (send_guard, Self(Some(completion)))
    }

    pub fn is_done(&self, max_wait: Duration) -> bool {
        match &self.0 {
            None => true,
            Some(completion) if max_wait.is_zero() => completion.try_recv().is_err_and(|error| error.is_disconnected()),
            Some(completion) => completion.recv_timeout(max_wait) == Err(RecvTimeoutError::Disconnected),
        }
    }

    pub fn wait(&self, monitor: &Monitor, peer: usize, what: impl FnOnce() -> String) -> Result<()> {
        let what = || format!("rank {peer} to receive {}", what());
        monitor.wait(Some(peer), what, |max_wait| Ok(self.is_done(max_wait).then_some(())))?;
        monitor.check()
    }
}

/// A receive that is registered with the inbox. Its message will arrive in `slot`.
pub(crate) struct PostedReceive {
    route: Route,
    slot: Receiver<Message>,
}

/// One rank's inbox, and the backend that sends its messages.
pub(crate) struct Endpoint {
    pub monitor: Arc<Monitor>,
    pub inbox: Arc<Inbox<Message>>,
    pub backend: Box<dyn CpuBackend>,
}

impl Endpoint {
    pub fn send(&self, route: Route, tag: u64, message: Message) -> Result<SendCompletion> {
        self.backend.send(route, Header::of(tag, &message)?, message)
    }

    pub fn post(&self, route: Route, tag: u64) -> Result<PostedReceive> {
        let (slot_sender, slot) = bounded(1);
        self.inbox.post(route, tag, slot_sender);
        self.backend.on_receive_posted(route)?;
        Ok(PostedReceive { route, slot })
    }

    pub fn try_receive(&self, posted: &PostedReceive, max_wait: Duration) -> Result<Option<Message>> {
        self.backend.try_receive(posted.route, &posted.slot, max_wait)
    }

    pub fn wait(&self, posted: &PostedReceive, what: impl FnOnce() -> String) -> Result<Message> {
        let peer = posted.route.peer;
        let what = || format!("{} from rank {peer}", what());
        self.monitor.wait(Some(peer), what, |max_wait| self.try_receive(posted, max_wait))
    }
}
