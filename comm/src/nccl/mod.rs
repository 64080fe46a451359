//! Tensors between GPUs. NCCL has no tags and compares no sizes, so headers go ahead over TCP.
//!
//! This file runs on the caller's thread, and only queues requests. One other thread, in `thread.rs`, makes every NCCL
//! call, in the order of the queue. NCCL's kernels spin while they wait, each on a multiprocessor of its own, so a
//! transfer starts only once its tensors are computed:
//!
//! ```text
//! compute stream   produce, record `ready`                                             wait `done`, consume
//! NCCL thread                 poll `ready`, send header  ~~~>  allocate
//! link stream                               send         ~~~>  receive, record `done`
//! ```

mod channel;
mod device;
mod pool;
mod raw;
mod thread;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub(crate) use candle_core::cuda::cudarc::driver::CudaEvent;
use candle_core::cuda::cudarc::driver::{CudaStream, sys::CUevent_flags};
use candle_core::{CudaDevice, Device, Tensor};
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};

use crate::collectives::CpuCollective;
use crate::endpoint::{Endpoint, SendCompletion, recv_within};
use crate::error::{TryingTo, require};
use crate::header::{Header, TensorMeta};
use crate::monitor::Monitor;
use crate::{Group, InPlace, Message, Result};
use channel::{Members, Outgoing};
use pool::Pool;
use thread::{GpuCollective, NcclThread, Request};

/// How often a waiting thread polls the GPU.
const POLL_INTERVAL: Duration = Duration::from_micros(50);

/// A message on the GPU. Its tensors have their values once the event `done` has completed.
struct GpuMessage {
    message: Message,
    done: Arc<CudaEvent>,
}

/// The result of a receive or a collective that the NCCL thread has been asked for.
pub(crate) struct PendingMessage {
    slot: Receiver<GpuMessage>,
    compute: Arc<CudaStream>,
}

impl PendingMessage {
    /// Waits until the operation is issued, and has the compute stream wait until it is done.
    pub fn wait(self, monitor: &Monitor, peer: Option<usize>, what: impl FnOnce() -> String) -> Result<Message> {
        Ok(self.take(monitor, peer, what)?.message)
    }

    /// The same, for the event that marks its end.
    pub fn wait_for_event(self, monitor: &Monitor, what: impl FnOnce() -> String) -> Result<Arc<CudaEvent>> {
        Ok(self.take(monitor, None, what)?.done)
    }

    fn take(self, monitor: &Monitor, peer: Option<usize>, what: impl FnOnce() -> String) -> Result<GpuMessage> {
        let issued = monitor.wait(peer, what, |max_wait| Ok(recv_within(&self.slot, max_wait)))?;
        self.compute.wait(&issued.done).trying_to("order two streams")?;
        Ok(issued)
    }
}

pub(crate) struct Gpu {
    endpoint: Arc<Endpoint>,
    device: CudaDevice,
    requests: Sender<Request>,
    pool: Arc<Pool>,
    /// Tells the NCCL thread to give up on receives that were posted and never matched.
    closing: Arc<AtomicBool>,
}

impl Gpu {
    pub fn start(endpoint: &Arc<Endpoint>, local_rank: usize, max_ctas: usize) -> Result<Self> {
        let (requests, queue) = unbounded();
        let device = device::open(endpoint, local_rank)?;
        let (pool, closing) = (Arc::new(Pool::new(&device)?), Arc::<AtomicBool>::default());
        let gpu = Self { endpoint: endpoint.clone(), device, requests, pool: pool.clone(), closing: closing.clone() };
        let shared = endpoint.clone();
        endpoint
            .monitor
            .spawn_service("nccl", move || NcclThread::new(&shared, &pool, max_ctas, closing).run(&queue))?;
        // A link each way, or one group.
        if endpoint.monitor.settings.world_size > 1 {
            raw::keep_products_off(&gpu.device, 2 * max_ctas)?;
        }
        let world = Some(Group::world(endpoint.monitor.settings.world_size)).filter(|world| world.ranks().len() > 1);
        gpu.connect(&BTreeSet::new(), &world.into_iter().collect())?;
        Ok(gpu)
    }

    pub fn device(&self) -> Device {
        Device::Cuda(self.device.clone())
    }

    /// If the NCCL thread has stopped, the request is dropped, and a wait for it ends with the job's failure.
    fn request(&self, request: Request) {
        let _ = self.requests.send(request);
    }

    fn request_and_wait(&self, what: &str, request: impl FnOnce(Sender<()>) -> Request) -> Result<()> {
        let (reply, replied) = bounded(1);
        self.request(request(reply));
        self.endpoint.monitor.wait(None, || what.into(), |max_wait| Ok(recv_within(&replied, max_wait)))
    }

    fn request_message(&self, request: impl FnOnce(Sender<GpuMessage>) -> Request) -> PendingMessage {
        let (slot_sender, slot) = bounded(1);
        self.request(request(slot_sender));
        PendingMessage { slot, compute: self.device.cuda_stream() }
    }

    fn record_event(&self, flags: Option<CUevent_flags>) -> Result<CudaEvent> {
        self.device.cuda_stream().record_event(flags).trying_to("record an event")
    }

    /// Makes the tensors contiguous, and records the event after which they have their values.
    fn prepare_to_send(&self, message: Message) -> Result<GpuMessage> {
        Ok(GpuMessage { message: message.try_map(Tensor::contiguous)?, done: self.record_event(None)?.into() })
    }

    pub fn connect(&self, links: &BTreeSet<(usize, usize)>, groups: &BTreeSet<Group>) -> Result<()> {
        let links = links.iter().map(|&(from, to)| Members::Link(from, to));
        let new = links.chain(groups.iter().cloned().map(Members::Group)).collect();
        self.request_and_wait("NCCL to connect", |reply| Request::Connect(new, reply))
    }

    pub fn send(&self, peer: usize, header: &Header, message: Message) -> Result<SendCompletion> {
        let (gpu_message, (send_guard, completion)) = (self.prepare_to_send(message)?, SendCompletion::pending());
        self.request(Request::Send {
            peer,
            send: Outgoing { header: header_to_message(header)?, gpu_message, send_guard },
        });
        Ok(completion)
    }

    pub fn receive(&self, peer: usize, tag: u64) -> PendingMessage {
        self.request_message(|slot| Request::Receive { peer, tag, slot })
    }

    pub fn all_reduce(&self, on_cpu: CpuCollective, tensor: &Tensor, group: &Group) -> Result<Tensor> {
        on_cpu.check_shapes(&TensorMeta::of(tensor))?;
        self.collective(GpuCollective::AllReduce(self.prepare_to_send(Message::of(tensor.clone()))?), group)
    }

    pub fn broadcast(
        &self,
        on_cpu: CpuCollective,
        message: Option<Message>,
        root: usize,
        group: &Group,
    ) -> Result<Tensor> {
        let ours = message.as_ref().map(|message| header_to_message(&Header::of(0, message)?)).transpose()?;
        let header = message_to_header(on_cpu.broadcast(ours, root)?)?;
        let collective = match message {
            Some(message) => GpuCollective::BroadcastSend(self.prepare_to_send(message)?),
            None => GpuCollective::BroadcastReceive(root, header),
        };
        self.collective(collective, group)
    }

    pub fn start_in_place(&self, collective: InPlace, tensors: &[Tensor], group: &Group) -> Result<PendingMessage> {
        let tensors = Message::new(tensors.iter().map(|tensor| Some(tensor.detach())).collect());
        let collective = GpuCollective::InPlace(collective, self.prepare_to_send(tensors)?);
        Ok(self.request_message(|slot| Request::Collective { group: group.clone(), collective, slot }))
    }

    pub fn info(&self) -> Result<crate::GpuInfo> {
        let context = self.device.cuda_stream().context().clone();
        let (free, total) = context.mem_get_info().trying_to("ask for the size of the GPU's memory")?;
        let (uuid, name) = (context.uuid().trying_to("identify the GPU")?, context.name().trying_to("name the GPU")?);
        Ok(crate::GpuInfo {
            uuid: format!("{:?}", uuid.bytes),
            name,
            total_bytes: total as u64,
            free_bytes: free as u64,
        })
    }

    pub fn peak_memory(&self) -> Result<[u64; 2]> {
        self.pool.peaks()
    }

    fn collective(&self, collective: GpuCollective, group: &Group) -> Result<Tensor> {
        let pending = self.request_message(|slot| Request::Collective { group: group.clone(), collective, slot });
        let what = || format!("a collective of ranks {:?}", group.ranks());
        pending.wait(&self.endpoint.monitor, None, what)?.into_tensor()
    }

    pub fn synchronize(&self) -> Result<()> {
        let (monitor, event) = (&self.endpoint.monitor, self.record_event(None)?);
        poll(monitor, None, "its GPU", || event.try_is_complete().trying_to("wait for the GPU"))?;
        // An abort also completes the event, although the tensors never arrived.
        monitor.check()
    }

    pub fn mark(&self) -> Result<Arc<CudaEvent>> {
        Ok(self.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?.into())
    }

    pub fn shut_down(&self) -> Result<()> {
        self.closing.store(true, Ordering::Relaxed);
        self.request_and_wait("NCCL to shut down", Request::Close)
    }
}

/// Polls `is_done` until it is true, since a blocking call into CUDA or NCCL has no deadline.
fn poll(monitor: &Monitor, peer: Option<usize>, what: &str, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let attempt = |max_wait: Duration| {
        std::thread::sleep(max_wait.min(POLL_INTERVAL));
        Ok(is_done()?.then_some(()))
    };
    monitor.wait(peer, || what.into(), attempt)
}

/// A header as a message in CPU memory.
fn header_to_message(header: &Header) -> Result<Message> {
    let mut bytes = Vec::new();
    header.encode(&mut bytes);
    Ok(Message::of(Tensor::new(bytes, &Device::Cpu)?))
}

fn message_to_header(message: Message) -> Result<Header> {
    Header::decode(&message.into_tensor()?.to_vec1()?)
}

pub(crate) fn seconds_between(start: &CudaEvent, end: &CudaEvent) -> Result<f64> {
    let passed = |event: &CudaEvent| event.try_is_complete().trying_to("query an event");
    require!(passed(start)? && passed(end)?, "the GPU has not reached this mark yet; call `synchronize` first");
    Ok(f64::from(start.elapsed_ms(end).trying_to("time two events")?) / 1000.0)
}
