//! Weight gradients that wait for the schedule.

use std::sync::Arc;

use candle_core::Result;
use girandole_kernels::Buffer;
use parking_lot::Mutex;

use crate::autograd::{Saved, SavedBytes};

type Job = Box<dyn FnOnce() -> Result<()> + Send>;

/// The weight gradients of one microbatch on one stage. See [`Context::attach`](crate::Context::attach).
#[derive(Clone)]
pub struct Deferred {
    /// `None` while jobs run at once.
    jobs: Arc<Mutex<Option<Vec<Job>>>>,
    saved_bytes: SavedBytes,
}

impl Deferred {
    pub(crate) fn new(saved_bytes: SavedBytes) -> Self {
        Self { jobs: Arc::default(), saved_bytes }
    }

    /// Runs `job` when the schedule asks for the weight gradient: at once in a full backward pass, later in a split
    /// one. It should hold only detached tensors, or the whole graph lives as long as it does.
    pub fn push(&self, job: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        if let Some(jobs) = self.jobs.lock().as_mut() {
            jobs.push(Box::new(job));
            return Ok(());
        }
        job()
    }

    /// Keeps a buffer for a job, and counts its bytes.
    pub fn save(&self, buffer: Buffer) -> Saved {
        self.saved_bytes.save(buffer)
    }

    /// From now on, jobs wait for [`run`](Self::run).
    pub(crate) fn hold(&self) {
        *self.jobs.lock() = Some(Vec::new());
    }

    pub(crate) fn run(self) -> Result<()> {
        let jobs = self.jobs.lock().take();
        jobs.into_iter().flatten().try_for_each(|job| job())
    }
}
