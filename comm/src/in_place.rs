//! Collectives that overwrite their tensors, and run beside the rank's own work.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use candle_core::Tensor;
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};

use crate::collectives::{CpuCollective, overwrite};
use crate::endpoint::{Endpoint, recv_within};
use crate::handle::Timestamp;
use crate::monitor::{Monitor, wait_in_background};
use crate::{Group, Mark, Message, Result};

/// The least and the most bytes that are summed or sent at a time in CPU memory.
const BUCKET_BYTES: [usize; 2] = [128 << 10, 512 << 10];

/// How many copies of a bucket a member holds at most, with what others send it ahead of their turn.
const COPIES: usize = 3;

/// What to do with the members' tensors.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum InPlace {
    /// Each gets the sum of all, with the same bits everywhere.
    Sum,
    /// Each gets the values of this rank's.
    Broadcast(usize),
    /// Each gets the sum of its own [shard](Self::shard) of each tensor, and the rest is undefined. A tensor that has no
    /// shards is summed whole.
    ReduceScatter,
    /// Each gets the others' shards. A tensor that has none is left as it is.
    AllGather,
}

impl InPlace {
    /// The elements, in row-major order, that the member at `position` answers for. Shards are equal runs of a multiple
    /// of 16, which keeps them aligned, and the last has the rest too. A tensor that is too small for that has none.
    pub fn shard(elements: usize, members: usize, position: usize) -> Option<Range<usize>> {
        let run = elements / (16 * members) * 16;
        (members > 1 && run > 0)
            .then(|| position * run..if position + 1 == members { elements } else { (position + 1) * run })
    }

    /// The most bytes that a collective takes in CPU memory, given those of its largest tensor and of all of them.
    pub fn cpu_workspace(largest: usize, total: usize) -> usize {
        COPIES * bucket_bytes(largest).min(total)
    }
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

/// Within the limits, a bucket's copies take as much as one more of the largest tensor.
fn bucket_bytes(largest: usize) -> usize {
    (largest / COPIES).clamp(BUCKET_BYTES[0], BUCKET_BYTES[1])
}

/// Flat views of the tensors, in order, as lists of one dtype and at most `bytes`.
fn buckets(tensors: &[Tensor], bytes: usize) -> Result<Vec<Vec<Tensor>>> {
    let (mut buckets, mut room): (Vec<Vec<Tensor>>, usize) = (Vec::new(), 0);
    for tensor in tensors {
        let (flat, mut start) = (tensor.detach().flatten_all()?, 0);
        while start < flat.elem_count() {
            if room == 0 || buckets[buckets.len() - 1][0].dtype() != flat.dtype() {
                buckets.push(Vec::new());
                room = bytes / flat.dtype().size_in_bytes();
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
    tensors: Vec<Tensor>,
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
        let _ = self.0.send(Job { collective, tensors: tensors.iter().map(Tensor::detach).collect(), group, end });
        Ok(End::Cpu(ended))
    }
}

impl Job {
    fn run(self, endpoint: &Endpoint) -> Result<()> {
        match self.collective {
            InPlace::Sum => self.sum(endpoint, &self.tensors)?,
            InPlace::Broadcast(root) => self.broadcast(endpoint, &self.tensors, root)?,
            InPlace::ReduceScatter => {
                let is_whole =
                    |tensor: &&Tensor| InPlace::shard(tensor.elem_count(), self.group.ranks().len(), 0).is_none();
                self.sum(endpoint, &self.tensors.iter().filter(is_whole).cloned().collect::<Vec<_>>())?;
                self.exchange_shards(endpoint)?;
            }
            InPlace::AllGather => self.exchange_shards(endpoint)?,
        }
        let _ = self.end.send(Instant::now());
        Ok(())
    }

    fn bucket_bytes(&self) -> usize {
        let sizes = self.tensors.iter().map(|tensor| tensor.elem_count() * tensor.dtype().size_in_bytes());
        bucket_bytes(sizes.max().unwrap_or(0))
    }

    fn sum(&self, endpoint: &Endpoint, tensors: &[Tensor]) -> Result<()> {
        buckets(tensors, self.bucket_bytes())?.iter().try_for_each(|views| {
            overwrite(views, &CpuCollective::new(endpoint, &self.group, SUM).all_reduce(Tensor::cat(views, 0)?)?)
        })
    }

    fn broadcast(&self, endpoint: &Endpoint, tensors: &[Tensor], root: usize) -> Result<()> {
        for views in buckets(tensors, self.bucket_bytes())? {
            let own = (root == endpoint.monitor.rank).then(|| Tensor::cat(&views, 0)).transpose()?;
            let message = CpuCollective::new(endpoint, &self.group, SHARE).broadcast(own.map(Message::of), root)?;
            if root != endpoint.monitor.rank {
                overwrite(&views, &message.into_tensor()?)?;
            }
        }
        Ok(())
    }

    /// A bucket of each member's shards at a time.
    fn exchange_shards(&self, endpoint: &Endpoint) -> Result<()> {
        let members = self.group.ranks().len();
        let buckets_of = |position| {
            let view = |tensor: &Tensor| {
                let shard = InPlace::shard(tensor.elem_count(), members, position)?;
                Some(tensor.flatten_all().and_then(|flat| flat.narrow(0, shard.start, shard.len())))
            };
            buckets(
                &self.tensors.iter().filter_map(view).collect::<Result<Vec<_>, _>>()?,
                (self.bucket_bytes() / members).max(64),
            )
        };
        let all = (0..members).map(buckets_of).collect::<Result<Vec<_>>>()?;
        for round in 0..all.iter().map(Vec::len).max().unwrap_or(0) {
            let views: Vec<_> = all.iter().map(|buckets| buckets.get(round).map(Vec::as_slice)).collect();
            match self.collective {
                InPlace::AllGather => CpuCollective::new(endpoint, &self.group, SHARE).gather_shards(&views)?,
                _ => CpuCollective::new(endpoint, &self.group, SUM).reduce_shards(&views)?,
            }
        }
        Ok(())
    }
}

/// What a report says that a rank waited for.
const SUM: &str = "a sum of gradients";
const SHARE: &str = "a share of weights";
