//! Tensors between GPUs. NCCL has no tags and compares no sizes, so headers go ahead over TCP.
//!
//! This file runs on the caller's thread, and only queues orders. One other thread, the `issuer`, makes every NCCL
//! call, in the order of the queue. Events order the streams, and the host waits for none of them:
//!
//! ```text
//! compute stream   produce, record `ready`                                          wait `done`, consume
//! link stream                   wait `ready`, send  ~~~>  allocate, receive, record `done`
//! ```

mod channel;
mod device;
mod issuer;
mod raw;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub(crate) use candle_core::cuda::cudarc::driver::CudaEvent;
use candle_core::cuda::cudarc::driver::{CudaStream, sys::CUevent_flags};
use candle_core::{CudaDevice, Device, Tensor};
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use parking_lot::Mutex;

use crate::collectives::Round;
use crate::error::{Attempt, require};
use crate::handle::Moment;
use crate::header::{Header, Outline};
use crate::host::{Host, Sent, take};
use crate::job::Job;
use crate::message::Route;
use crate::{Error, Group, Message, Result};
use channel::Ends;
use issuer::{Collective, Issuer, Order};

/// How often a thread looks whether the GPU has got on.
const POLL: Duration = Duration::from_micros(50);

/// Tensors that are whole once their stream has passed `done`.
struct Parcel {
    message: Message,
    done: Arc<CudaEvent>,
}

/// A message that the issuer has been asked for.
pub(crate) struct Promise {
    parcel: Receiver<Parcel>,
    compute: Arc<CudaStream>,
}

impl Promise {
    /// Waits until the operation is issued, and has the compute stream wait until it is done.
    pub fn redeem(self, job: &Job, peer: Option<usize>, what: impl FnOnce() -> String) -> Result<Message> {
        let Parcel { message, done } = job.wait(peer, what, |patience| Ok(take(&self.parcel, patience)))?;
        self.compute.wait(&done).to("order two streams")?;
        Ok(message)
    }
}

pub(crate) struct Gpu {
    host: Arc<Host>,
    device: CudaDevice,
    /// Locked so that headers leave in the order of their sends.
    orders: Mutex<Sender<Order>>,
    /// Tells the issuer to give up on receives that were posted and never matched.
    closing: Arc<AtomicBool>,
}

impl Gpu {
    pub fn start(host: &Arc<Host>, local_rank: usize, max_ctas: usize) -> Result<Self> {
        let (orders, queue) = unbounded();
        let device = device::open(host, local_rank)?;
        let gpu = Self { host: host.clone(), device: device.clone(), orders: orders.into(), closing: Arc::default() };
        let (shared, closing) = (host.clone(), gpu.closing.clone());
        host.job.spawn_service("nccl", move || Issuer::new(&shared, device, max_ctas, closing).run(&queue))?;
        let world = Some(Group::world(host.job.settings.world_size)).filter(|world| world.ranks().len() > 1);
        gpu.connect(&BTreeSet::new(), &world.into_iter().collect())?;
        Ok(gpu)
    }

    pub fn device(&self) -> Device {
        Device::Cuda(self.device.clone())
    }

    /// An order that comes after the issuer has stopped is dropped, and whoever waits for it learns of the failure.
    fn order(&self, order: Order) {
        let _ = self.orders.lock().send(order);
    }

    fn order_and_wait(&self, what: &str, order: impl FnOnce(Sender<()>) -> Order) -> Result<()> {
        let (reply, replied) = bounded(1);
        self.order(order(reply));
        self.host.job.wait(None, || what.into(), |patience| Ok(take(&replied, patience)))
    }

    fn promise(&self, order: impl FnOnce(Sender<Parcel>) -> Order) -> Promise {
        let (slot, parcel) = bounded(1);
        self.order(order(slot));
        Promise { parcel, compute: self.device.cuda_stream() }
    }

    fn record(&self, flags: Option<CUevent_flags>) -> Result<CudaEvent> {
        self.device.cuda_stream().record_event(flags).to("record an event")
    }

    /// Makes the tensors contiguous, and marks the point at which they are whole.
    fn pack(&self, message: Message) -> Result<Parcel> {
        Ok(Parcel { message: message.try_map(Tensor::contiguous)?, done: self.record(None)?.into() })
    }

    pub fn connect(&self, links: &BTreeSet<(usize, usize)>, groups: &BTreeSet<Group>) -> Result<()> {
        let links = links.iter().map(|&(from, to)| Ends::Link(from, to));
        let new = links.chain(groups.iter().cloned().map(Ends::Group)).collect();
        self.order_and_wait("NCCL to connect", |reply| Order::Connect(new, reply))
    }

    pub fn send(&self, peer: usize, header: &Header, message: Message) -> Result<Sent> {
        let (parcel, (sending, sent)) = (self.pack(message)?, Sent::later());
        let orders = self.orders.lock();
        self.host.send(Route::transfers(peer), 0, wrap(header)?)?;
        let _ = orders.send(Order::Send { peer, parcel, sending });
        Ok(sent)
    }

    pub fn receive(&self, peer: usize, tag: u64) -> Promise {
        self.promise(|slot| Order::Receive { peer, tag, slot })
    }

    pub fn all_reduce(&self, round: Round, tensor: &Tensor, group: &Group) -> Result<Tensor> {
        round.compare(&Outline::of(tensor))?;
        self.collective(Collective::Sum(self.pack(Message::of(tensor.clone()))?), group)
    }

    pub fn broadcast(&self, round: Round, message: Option<Message>, root: usize, group: &Group) -> Result<Tensor> {
        let ours = message.as_ref().map(|message| wrap(&Header::of(0, message)?)).transpose()?;
        let header = unwrap(round.broadcast(ours, root)?)?;
        let collective = match message {
            Some(message) => Collective::Give(self.pack(message)?),
            None => Collective::Take(root, header),
        };
        self.collective(collective, group)
    }

    fn collective(&self, collective: Collective, group: &Group) -> Result<Tensor> {
        let promise = self.promise(|slot| Order::Collective { group: group.clone(), collective, slot });
        promise.redeem(&self.host.job, None, || format!("a collective of ranks {:?}", group.ranks()))?.into_only()
    }

    pub fn synchronize(&self) -> Result<()> {
        let (job, event) = (&self.host.job, self.record(None)?);
        poll(job, None, "its GPU", || event.try_is_complete().to("wait for the GPU"))?;
        // An abort lets the streams run on, over tensors that never came.
        job.check()
    }

    pub fn mark(&self) -> Result<Arc<CudaEvent>> {
        Ok(self.record(Some(CUevent_flags::CU_EVENT_DEFAULT))?.into())
    }

    pub fn shut_down(&self) -> Result<()> {
        self.closing.store(true, Ordering::Relaxed);
        self.order_and_wait("NCCL to shut down", Order::Close)
    }
}

/// Waits for something that can only be asked, since a blocking call into CUDA or NCCL has no deadline.
fn poll(job: &Job, peer: Option<usize>, what: &str, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let attempt = |patience: Duration| {
        std::thread::sleep(patience.min(POLL));
        Ok(is_done()?.then_some(()))
    };
    job.wait(peer, || what.into(), attempt)
}

/// A header as a message in host memory.
fn wrap(header: &Header) -> Result<Message> {
    let mut bytes = Vec::new();
    header.encode(&mut bytes);
    Ok(Message::of(Tensor::new(bytes, &Device::Cpu)?))
}

fn unwrap(message: Message) -> Result<Header> {
    Header::decode(&message.into_only()?.to_vec1()?)
}

pub(crate) fn seconds_between(start: &Moment, end: &Moment) -> Result<f64> {
    let (Moment::Device(start), Moment::Device(end)) = (start, end) else {
        return Err(Error::Invalid("the two marks are of different devices".into()));
    };
    let passed = |event: &CudaEvent| event.try_is_complete().to("query an event");
    require!(passed(start)? && passed(end)?, "the GPU has not reached this mark yet; call `synchronize` first");
    Ok(f64::from(start.elapsed_ms(end).to("time two events")?) / 1000.0)
}
