//! A rank's handle on the job. It checks each call, then passes it to the CPU backend or to NCCL.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_core::{DType, Device, Tensor};
use parking_lot::{Mutex, RwLock};

use crate::collectives::CpuCollective;
use crate::endpoint::Endpoint;
use crate::error::require;
use crate::handle::{Label, ReceiveSource, Timestamp};
use crate::header::Header;
use crate::in_place::CollectiveThread;
use crate::message::Route;
use crate::{CollectiveHandle, Error, GpuInfo, Group, InPlace, Mark, Message, RecvHandle, Result, SendHandle, os};

/// One rank's end of a job, bound to one device. Clones are handles on the same rank.
///
/// Every wait ends at the job's timeout, or as soon as any rank fails. All members of a group call its collectives in
/// the same order. Under NCCL a rank issues its transfers and collectives in the order of the calls, so the ranks'
/// orders must fit one global order. Only a send behind an unfinished one to the same peer lets later calls go first.
#[derive(Clone)]
pub struct Communicator(Arc<Inner>);

struct Inner {
    endpoint: Arc<Endpoint>,
    device: Device,
    world: Group,
    links: RwLock<BTreeSet<(usize, usize)>>,
    groups: RwLock<BTreeSet<Group>>,
    /// Started when it is first needed.
    collectives: Mutex<Option<CollectiveThread>>,
    #[cfg(feature = "cuda")]
    gpu: Option<crate::nccl::Gpu>,
}

/// Returns from the calling method with this result if the rank has a GPU.
macro_rules! on_gpu {
    ($communicator:ident, $gpu:ident => $result:expr) => {
        #[cfg(feature = "cuda")]
        if let Some($gpu) = &$communicator.0.gpu {
            return $result;
        }
    };
}

impl std::fmt::Debug for Communicator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Communicator(rank {} of {} on {:?})", self.rank(), self.world_size(), self.device().location())
    }
}

impl Inner {
    fn on_cpu(endpoint: Endpoint) -> Self {
        let world = Group::world(endpoint.monitor.settings.world_size);
        Self {
            endpoint: Arc::new(endpoint),
            device: Device::Cpu,
            links: RwLock::default(),
            groups: RwLock::new([world.clone()].into()),
            world,
            collectives: Mutex::default(),
            #[cfg(feature = "cuda")]
            gpu: None,
        }
    }
}

impl Communicator {
    pub(crate) fn on_cpu(endpoint: Endpoint) -> Self {
        Self(Arc::new(Inner::on_cpu(endpoint)))
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn on_gpu(endpoint: Endpoint, local_rank: usize, max_ctas: usize) -> Result<Self> {
        let inner = Inner::on_cpu(endpoint);
        let gpu = crate::nccl::Gpu::start(&inner.endpoint, local_rank, max_ctas)?;
        Ok(Self(Arc::new(Inner { device: gpu.device(), gpu: Some(gpu), ..inner })))
    }

    /// This rank, counted from 0.
    pub fn rank(&self) -> usize {
        self.0.endpoint.monitor.rank
    }

    /// The number of ranks in the job.
    pub fn world_size(&self) -> usize {
        self.0.world.ranks().len()
    }

    /// Where this rank's tensors live. Pass clones of it around; a second `Device` for the same GPU is another device.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The deadline of every wait.
    pub fn timeout(&self) -> Duration {
        self.0.endpoint.monitor.settings.timeout
    }

    /// Sets up directed links, each `(from, to)`, and groups, adding to those that exist. All ranks call this together,
    /// with the same links and groups. The world group always exists.
    pub fn connect(&self, links: &[(usize, usize)], groups: &[Group]) -> Result<()> {
        let _span = tracing::debug_span!("connect", rank = self.rank()).entered();
        let (mut links, mut groups) = (BTreeSet::from_iter(links.to_vec()), BTreeSet::from_iter(groups.to_vec()));
        let size = self.world_size();
        for &(from, to) in &links {
            require!(from != to && from.max(to) < size, "a link from {from} to {to} does not join two of {size} ranks");
        }
        for ranks in groups.iter().map(Group::ranks) {
            require!(ranks.last().is_some_and(|&last| last < size), "{ranks:?} is not a group of {size} ranks");
        }
        self.agree("set of links and groups", &format!("{links:?} {groups:?}"))?;
        links.retain(|link| !self.0.links.read().contains(link));
        groups.retain(|group| group.ranks().len() > 1 && !self.0.groups.read().contains(group));
        for &(_, to) in links.iter().filter(|(from, _)| *from == self.rank()) {
            self.0.endpoint.backend.open(Route::transfers(to))?;
        }
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &self.0.gpu {
            gpu.connect(&links, &groups)?;
        }
        self.0.links.write().append(&mut links);
        self.0.groups.write().append(&mut groups);
        Ok(())
    }

    /// Starts to send `message`, and never blocks.
    ///
    /// The tensors arrive detached, in any layout. They may be dropped at once. Do not change their memory in place
    /// afterwards, since between threads the receiver gets that very memory; a `Var` is safe, because it is copied.
    pub fn isend(&self, peer: usize, tag: u64, message: Message) -> Result<SendHandle> {
        self.check_link(self.rank(), peer)?;
        let header = Header::of(tag, &message)?;
        message.tensors.iter().flatten().try_for_each(|tensor| self.check_device(tensor))?;
        let message = message.try_map(|tensor| match tensor.is_variable() {
            true => tensor.detach().force_contiguous(),
            false => Ok(tensor.detach()),
        })?;
        let handle = |completion| SendHandle {
            endpoint: self.0.endpoint.clone(),
            label: Label { peer, tag, what: None },
            completion,
        };
        on_gpu!(self, gpu => gpu.send(peer, &header, message).map(handle));
        self.0.endpoint.backend.send(Route::transfers(peer), header, message).map(handle)
    }

    /// Posts a receive for the next message from `peer` with this tag, and never blocks.
    pub fn irecv(&self, peer: usize, tag: u64) -> Result<RecvHandle> {
        self.check_link(peer, self.rank())?;
        let label = Label { peer, tag, what: None };
        let handle = |source| RecvHandle { endpoint: self.0.endpoint.clone(), label, source };
        on_gpu!(self, gpu => Ok(handle(ReceiveSource::Gpu(gpu.receive(peer, tag)))));
        Ok(handle(ReceiveSource::Cpu(self.0.endpoint.post(Route::transfers(peer), tag)?)))
    }

    /// The sum of the members' tensors, as a new tensor with the same bits on all of them and in every run. On CUDA the
    /// host does not wait for the device.
    pub fn all_reduce(&self, tensor: &Tensor, group: &Group) -> Result<Tensor> {
        let _span = tracing::trace_span!("all_reduce", rank = self.rank()).entered();
        self.check_group(group)?;
        self.check_tensor(tensor)?;
        let dtype = tensor.dtype();
        require!(!matches!(dtype, DType::I16 | DType::F8E4M3), "an all-reduce cannot add {}", dtype.as_str());
        let tensor = tensor.detach();
        if group.ranks().len() == 1 {
            return Ok(tensor.force_contiguous()?);
        }
        let collective = CpuCollective::new(&self.0.endpoint, group, "an all-reduce");
        on_gpu!(self, gpu => gpu.all_reduce(collective, &tensor, group));
        collective.all_reduce(tensor)
    }

    /// The tensor of `root`, on every member. Only the root passes one; the others learn its dtype and shape.
    pub fn broadcast(&self, tensor: Option<&Tensor>, root: usize, group: &Group) -> Result<Tensor> {
        self.check_group(group)?;
        require!(group.contains(root), "the root of a broadcast, rank {root}, is not in {:?}", group.ranks());
        let tensor = tensor.filter(|_| self.rank() == root);
        require!(tensor.is_some() || self.rank() != root, "the root of a broadcast, rank {root}, must pass a tensor");
        tensor.map_or(Ok(()), |tensor| self.check_tensor(tensor))?;
        let message = tensor.map(|tensor| Message::of(tensor.detach()));
        let name = format!("the broadcast of rank {root}");
        let collective = CpuCollective::new(&self.0.endpoint, group, &name);
        #[cfg(feature = "cuda")]
        if let Some(gpu) = self.0.gpu.as_ref().filter(|_| group.ranks().len() > 1) {
            return gpu.broadcast(collective, message, root, group);
        }
        collective.broadcast(message, root)?.into_tensor()
    }

    /// Starts a collective on contiguous tensors, and never blocks. The group must have several members, whose tensors
    /// have the same dtypes and sizes. Nothing compares those.
    pub fn start_in_place(&self, collective: InPlace, tensors: &[Tensor], group: &Group) -> Result<CollectiveHandle> {
        self.check_group(group)?;
        tensors.iter().try_for_each(|tensor| self.check_device(tensor))?;
        require!(tensors.iter().all(Tensor::is_contiguous), "a collective in place needs contiguous tensors");
        let (monitor, start) = (self.0.endpoint.monitor.clone(), self.mark()?);
        let handle = |end| CollectiveHandle { monitor, group: group.clone(), start, end };
        on_gpu!(self, gpu => gpu.start_in_place(collective, tensors, group).map(crate::in_place::End::Gpu).map(handle));
        let mut thread = self.0.collectives.lock();
        let running = thread.take().map_or_else(|| CollectiveThread::start(&self.0.endpoint), Ok)?;
        thread.insert(running).queue(collective, tensors, group.clone()).map(handle)
    }

    /// The rank's GPU, if it has one.
    pub fn gpu(&self) -> Result<Option<GpuInfo>> {
        on_gpu!(self, gpu => gpu.info().map(Some));
        Ok(None)
    }

    /// The most bytes that tensors have taken at once on the rank's GPU, and the most that their pools have taken from
    /// it. The context, cuBLAS and NCCL come on top. On the CPU it is `None`.
    pub fn peak_gpu_memory(&self) -> Result<Option<[u64; 2]>> {
        on_gpu!(self, gpu => gpu.peak_memory().map(Some));
        Ok(None)
    }

    /// Every rank's bytes, in rank order. It never touches the device.
    pub fn all_gather_bytes(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.world_collective("an all-gather")?.all_gather(bytes)
    }

    /// Returns once every rank has called it, and its device has done the work queued before.
    pub fn barrier(&self) -> Result<()> {
        self.world_collective("a barrier")?.all_gather(&[])?;
        // NCCL drops a collective of no elements.
        on_gpu!(self, gpu => {
            self.all_reduce(&Tensor::zeros(1, DType::F32, self.device())?, &self.0.world)?;
            gpu.synchronize()
        });
        Ok(())
    }

    /// Fails the job unless all ranks pass the same value. The report names the field and a rank that differs.
    pub fn agree(&self, field: &str, value: &str) -> Result<()> {
        self.world_collective(&format!("the comparison of the {field}"))?.agree(field, value)
    }

    /// Waits until the device has done its queued work. Call it before reading from the device: a read has no deadline.
    pub fn synchronize(&self) -> Result<()> {
        on_gpu!(self, gpu => gpu.synchronize());
        self.check()
    }

    /// The point on the device's timeline after the work queued so far.
    pub fn mark(&self) -> Result<Mark> {
        on_gpu!(self, gpu => Ok(Mark(Timestamp::Device(gpu.mark()?))));
        Ok(Mark(Timestamp::Host(Instant::now())))
    }

    /// Sets what a failure report says this rank is doing, as in "the forward of microbatch 5 on stage 2".
    pub fn set_activity(&self, text: String) {
        self.0.endpoint.monitor.set_activity(text);
    }

    /// An error once the job has failed.
    pub fn check(&self) -> Result<()> {
        self.0.endpoint.monitor.check()
    }

    /// Fails the job on every rank, with this rank at fault. If it has failed already, the earlier failure is kept
    /// and returned.
    pub fn abort(&self, cause: &str) -> Error {
        self.0.endpoint.monitor.abort(cause)
    }

    /// Whether this process was asked to stop, under [`LaunchOptions::graceful_stop`](crate::LaunchOptions).
    /// Ranks see it at different moments, so they must agree on when to stop.
    pub fn stop_requested(&self) -> bool {
        self.0.endpoint.monitor.settings.graceful_stop && os::is_asked_to_stop()
    }

    /// Keeps this rank, and so its unfinished sends, alive until every rank is done.
    pub(crate) fn finish(&self) -> Result<()> {
        self.synchronize()?;
        self.0.endpoint.monitor.set_finished();
        self.world_collective("the end of the job")?.all_gather(&[])?;
        on_gpu!(self, gpu => gpu.shut_down());
        Ok(())
    }

    fn world_collective<'a>(&'a self, name: &'a str) -> Result<CpuCollective<'a>> {
        self.check()?;
        Ok(CpuCollective::new(&self.0.endpoint, &self.0.world, name))
    }

    fn check_link(&self, from: usize, to: usize) -> Result<()> {
        let connected = self.0.links.read().contains(&(from, to));
        require!(connected, "there is no link from rank {from} to rank {to}; name it in `connect` first");
        self.check()
    }

    fn check_group(&self, group: &Group) -> Result<()> {
        let (rank, ranks) = (self.rank(), group.ranks());
        require!(group.contains(rank), "rank {rank} called a collective of {ranks:?}, and is not one of them");
        let connected = ranks.len() == 1 || self.0.groups.read().contains(group);
        require!(connected, "there is no group {ranks:?}; name it in `connect` first");
        self.check()
    }

    fn check_device(&self, tensor: &Tensor) -> Result<()> {
        let (there, here) = (tensor.device(), self.device());
        require!(there.same_device(here), "a tensor is on {there:?}, but rank {} is bound to {here:?}", self.rank());
        Ok(())
    }

    fn check_tensor(&self, tensor: &Tensor) -> Result<()> {
        Header::of(0, &Message::of(tensor.clone()))?;
        self.check_device(tensor)
    }
}
