//! Transfers under way, and points in time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::endpoint::{Endpoint, PostedReceive, SendCompletion};
use crate::{Message, Result};

/// Which transfer a handle stands for, in reports.
pub(crate) struct Label {
    pub peer: usize,
    pub tag: u64,
    pub what: Option<String>,
}

impl Label {
    fn text(self) -> String {
        self.what.unwrap_or_else(|| format!("the message with tag {}", self.tag))
    }
}

/// A send under way. Dropping the handle does not cancel it.
pub struct SendHandle {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) label: Label,
    pub(crate) completion: SendCompletion,
}

impl SendHandle {
    /// Names the message in reports, as in "the gradient of microbatch 3".
    #[must_use]
    pub fn describe(mut self, what: String) -> Self {
        self.label.what = Some(what);
        self
    }

    /// Whether the send is over, so that [`SendHandle::wait`] would return at once.
    pub fn is_done(&self) -> bool {
        self.completion.is_done(Duration::ZERO)
    }

    /// Waits until the message has left, which may take until its receive is posted.
    pub fn wait(self) -> Result<()> {
        self.completion.wait(&self.endpoint.monitor, self.label.peer, || self.label.text())
    }
}

pub(crate) enum ReceiveSource {
    Cpu(PostedReceive),
    #[cfg(feature = "cuda")]
    Gpu(crate::nccl::PendingMessage),
}

/// A posted receive. If the handle is dropped, its message is discarded.
#[must_use]
pub struct RecvHandle {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) label: Label,
    pub(crate) source: ReceiveSource,
}

impl RecvHandle {
    /// Names the message in reports, as in "the gradient of microbatch 3".
    pub fn describe(mut self, what: String) -> Self {
        self.label.what = Some(what);
        self
    }

    /// Waits for the message. On CUDA the host waits until the sender has computed it, and the device's stream until
    /// it has arrived.
    pub fn wait(self) -> Result<Message> {
        match self.source {
            ReceiveSource::Cpu(posted) => self.endpoint.wait(&posted, || self.label.text()),
            #[cfg(feature = "cuda")]
            ReceiveSource::Gpu(pending) => {
                let peer = self.label.peer;
                pending.wait(&self.endpoint.monitor, Some(peer), || format!("{} from rank {peer}", self.label.text()))
            }
        }
    }
}

/// A point on a device's timeline: a reading of the clock on the CPU, an event on CUDA.
#[derive(Clone, Debug)]
pub struct Mark(pub(crate) Timestamp);

#[derive(Clone, Debug)]
pub(crate) enum Timestamp {
    Host(Instant),
    #[cfg(feature = "cuda")]
    Device(Arc<crate::nccl::CudaEvent>),
}

impl Mark {
    /// The time from `earlier` to this mark. The device must have passed both, as it has after
    /// [`Communicator::synchronize`](crate::Communicator::synchronize).
    pub fn seconds_since(&self, earlier: &Mark) -> Result<f64> {
        match (&earlier.0, &self.0) {
            (Timestamp::Host(start), Timestamp::Host(end)) if start <= end => Ok((*end - *start).as_secs_f64()),
            (Timestamp::Host(start), Timestamp::Host(end)) => Ok(-(*start - *end).as_secs_f64()),
            #[cfg(feature = "cuda")]
            (Timestamp::Device(start), Timestamp::Device(end)) => crate::nccl::seconds_between(start, end),
            #[cfg(feature = "cuda")]
            _ => Err(crate::Error::Invalid("the two marks are of different devices".into())),
        }
    }
}
