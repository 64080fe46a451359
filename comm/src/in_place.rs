//! Collectives that overwrite their tensors, and run beside the rank's own work.

use std::sync::Arc;
use std::time::Instant;

use candle_core::Tensor;
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};

use crate::collectives::CpuCollective;
use crate::endpoint::{Endpoint, recv_within};
use crate::handle::Timestamp;
use crate::monitor::{Monitor, wait_in_background};
use crate::{Group, Mark, Message, Result};

/// The most bytes that are summed or sent at a time in CPU memory, where each bucket is copied a few times.
const BUCKET_BYTES: usize = 1 << 20;

/// What to do with the members' tensors.
#[derive(Clone, Copy, Debug)]
pub enum InPlace {
    /// Each gets the sum of all, with the same bits everywhere.
    Sum,
    /// Each gets the values of this rank's.
    Broadcast(usize),
}

/// A collective under way. Its tensors must not be used until [`wait`](Self::wait) has returned.
#[must_use]
pub struct CollectiveHandle {
    pub(crate) monitor: Arc<Monitor>,
    pub(crate) group: Group,
    pub(crate) start: Mark,
    pub(crate) end: End,
}

pub(crate) enum End {
    Cpu(Receiver<Instant>),
    #[cfg(feature = "cuda")]
    Gpu(crate::nccl::PendingMessage),
}

impl CollectiveHandle {
    /// Returns its start and its end. On CUDA only the device's stream waits for the end.
    pub fn wait(self) -> Result<[Mark; 2]> {
        let what = || format!("a collective of ranks {:?}", self.group.ranks());
        let end = match self.end {
            End::Cpu(end) => {
                Timestamp::Host(self.monitor.wait(None, what, |max_wait| Ok(recv_within(&end, max_wait)))?)
            }
            #[cfg(feature = "cuda")]
            End::Gpu(pending) => Timestamp::Device(pending.wait_for_event(&self.monitor, what)?),
        };
        Ok([self.start, Mark(end)])
    }
}

/// Flat views of the tensors, in order, as lists of one dtype and at most [`BUCKET_BYTES`].
fn buckets(tensors: &[Tensor]) -> Result<Vec<Vec<Tensor>>> {
    let (mut buckets, mut room): (Vec<Vec<Tensor>>, usize) = (Vec::new(), 0);
    for tensor in tensors {
        let (flat, mut start) = (tensor.detach().flatten_all()?, 0);
        while start < flat.elem_count() {
            if room == 0 || buckets[buckets.len() - 1][0].dtype() != flat.dtype() {
                buckets.push(Vec::new());
                room = BUCKET_BYTES / flat.dtype().size_in_bytes();
            }
            let count = room.min(flat.elem_count() - start);
            buckets.last_mut().expect("one is open").push(flat.narrow(0, start, count)?);
            (start, room) = (start + count, room - count);
        }
    }
    Ok(buckets)
}

struct Job {
    collective: InPlace,
    buckets: Vec<Vec<Tensor>>,
    group: Group,
    end: Sender<Instant>,
}

/// The thread that runs a CPU rank's collectives, one after another. It ends when this is dropped.
pub(crate) struct CollectiveThread(Sender<Job>);

impl CollectiveThread {
    pub fn start(endpoint: &Arc<Endpoint>) -> Result<Self> {
        let ((sender, jobs), own) = (unbounded::<Job>(), endpoint.clone());
        endpoint.monitor.spawn("collectives", move || {
            wait_in_background();
            if let Err(error) = jobs.iter().try_for_each(|job| job.run(&own)) {
                own.monitor.abort(&error.to_string());
            }
        })?;
        Ok(Self(sender))
    }

    /// If the thread has stopped, a wait for the end finds the job's failure.
    pub fn queue(&self, collective: InPlace, tensors: &[Tensor], group: Group) -> Result<End> {
        let (end, ended) = bounded(1);
        let _ = self.0.send(Job { collective, buckets: buckets(tensors)?, group, end });
        Ok(End::Cpu(ended))
    }
}

impl Job {
    fn run(self, endpoint: &Endpoint) -> Result<()> {
        for views in self.buckets {
            let result = match self.collective {
                InPlace::Sum => CpuCollective::new(endpoint, &self.group, "a sum of gradients")
                    .all_reduce(&Tensor::cat(&views, 0)?)?,
                InPlace::Broadcast(root) => {
                    let own = (root == endpoint.monitor.rank).then(|| Tensor::cat(&views, 0)).transpose()?;
                    let (collective, is_root) =
                        (CpuCollective::new(endpoint, &self.group, "a share of weights"), own.is_some());
                    let message = collective.broadcast(own.map(Message::of), root)?;
                    if is_root {
                        continue;
                    }
                    message.into_tensor()?
                }
            };
            let mut start = 0;
            for view in views {
                view.slice_set(&result.narrow(0, start, view.elem_count())?, 0, 0)?;
                start += view.elem_count();
            }
        }
        let _ = self.end.send(Instant::now());
        Ok(())
    }
}
