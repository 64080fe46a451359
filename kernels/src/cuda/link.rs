//! The copy stream of offload, and the pinned memory that it fills.
//!
//! The device's own stream allocates and frees. Only the copy stream touches a pinned room, so one can be used again as
//! soon as its last copy is queued.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream};
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, CudaDevice, CudaStorage, InplaceOp1, Layout, Result, Storage, Tensor, bail};
use parking_lot::Mutex;

use super::driver::{self, HostBytes};
use crate::{Copying, HostLink, Room};

const ALIGNMENT: usize = 256;

/// What the links of one GPU share. Its memory stays pinned, for the process's later pipelines.
struct Shared {
    stream: Arc<CudaStream>,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    /// The size of each free pinned block, by its address.
    free: BTreeMap<usize, usize>,
    /// The bytes of the pageable rooms, now and at most.
    pageable: [usize; 2],
}

impl Memory {
    fn take(&mut self, bytes: usize) -> Option<usize> {
        let (&start, &size) = self.free.iter().find(|&(_, &size)| size >= bytes)?;
        self.free.remove(&start);
        self.free.extend((size > bytes).then_some((start + bytes, size - bytes)));
        Some(start)
    }

    fn give_back(&mut self, start: usize, bytes: usize) {
        let end = start + bytes + self.free.remove(&(start + bytes)).unwrap_or(0);
        let before = self.free.range(..start).next_back().filter(|&(first, size)| first + size == start);
        let start = before.map_or(start, |(&first, _)| first);
        self.free.insert(start, end - start);
    }
}

struct Block {
    shared: Arc<Shared>,
    bytes: Mutex<HostBytes>,
    size: usize,
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut memory = self.shared.memory.lock();
        match self.bytes.get_mut() {
            HostBytes::Pinned(start) => memory.give_back(*start, self.size),
            HostBytes::Pageable(_) => memory.pageable[0] -= self.size,
        }
    }
}

/// The point from which it counts, and each copy's name, start and end.
type Clock = (CudaEvent, Vec<(String, [CudaEvent; 2])>);

pub(crate) struct Link {
    device: CudaDevice,
    shared: Arc<Shared>,
    clock: Mutex<Option<Clock>>,
}

/// Gives a tensor new memory of this many elements.
struct Replace(usize);

impl InplaceOp1 for Replace {
    fn name(&self) -> &'static str {
        "offload"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> Result<()> {
        bail!("only a GPU's tensors are offloaded")
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, layout: &Layout) -> Result<()> {
        use candle_core::backend::BackendStorage;

        let is_whole = [0, layout.shape().elem_count()].contains(&driver::elements(storage)) && layout.is_contiguous();
        match driver::allocate(&storage.device, storage.dtype(), self.0)? {
            Storage::Cuda(new) if is_whole => *storage = new,
            _ => bail!("a view of another tensor cannot be offloaded"),
        }
        Ok(())
    }
}

impl Link {
    pub fn open(device: &CudaDevice) -> Result<Self> {
        static ALL: Mutex<Vec<Arc<Shared>>> = Mutex::new(Vec::new());
        let (context, mut all) = (device.cuda_stream().context().clone(), ALL.lock());
        let at = all.iter().position(|shared| shared.stream.context().cu_ctx() == context.cu_ctx());
        if at.is_none() {
            all.push(Arc::new(Shared { stream: context.new_stream().w()?, memory: Mutex::default() }));
        }
        Ok(Self { device: device.clone(), shared: all[at.unwrap_or(all.len() - 1)].clone(), clock: Mutex::default() })
    }

    fn pin(&self, bytes: usize) -> Result<()> {
        let start = driver::pin(&self.device, bytes)?.as_mut_ptr().expose_provenance();
        self.shared.memory.lock().give_back(start, bytes);
        Ok(())
    }

    fn copy(&self, what: &str, all: Vec<(Tensor, Room)>, to_host: bool) -> Result<Copying> {
        if all.is_empty() {
            return Ok(Copying(None));
        }
        let (own, stream, mut clock) = (self.device.cuda_stream(), &self.shared.stream, self.clock.lock());
        let mark = || stream.record_event(Some(CU_EVENT_DEFAULT)).w();
        stream.join(&own).w()?;
        let start = clock.as_ref().map(|_| mark()).transpose()?;
        let copied = all.iter().try_for_each(|(tensor, room)| {
            let ((storage, layout), size) = (tensor.storage_and_layout(), tensor.dtype().size_in_bytes());
            let (offset, bytes) = (layout.start_offset() * size, tensor.elem_count() * size);
            match room.downcast_ref::<Block>().filter(|block| block.size >= bytes && layout.is_contiguous()) {
                Some(block) => {
                    let device = driver::address(&storage)? + offset as u64;
                    driver::copy_with_host(stream, device, &mut block.bytes.lock(), bytes, to_host)
                }
                None => bail!("{tensor:?} does not fit its room on the host"),
            }
        });
        if let Some(((_, times), start)) = clock.as_mut().zip(start) {
            times.push((format!("{} {what}", if to_host { "store" } else { "fetch" }), [start, mark()?]));
        }
        let done = stream.record_event(None).w()?;
        let tensors: Vec<_> = all.into_iter().map(|(tensor, _)| tensor).collect();
        let copying = Copying(Some(Box::new(move || own.wait(&done).w().map(|()| drop(tensors)))));
        copied.map(|()| copying)
    }
}

impl HostLink for Link {
    fn room(&self, bytes: usize, may_pin: bool) -> Result<Room> {
        let size = bytes.next_multiple_of(ALIGNMENT);
        let take = || self.shared.memory.lock().take(size);
        let start = match take() {
            None if may_pin => self.pin(size).map(|()| take())?,
            start => start,
        };
        let pageable = || {
            let [now, most] = &mut self.shared.memory.lock().pageable;
            (*now, *most) = (*now + size, (*now + size).max(*most));
            HostBytes::Pageable(vec![0; size])
        };
        let bytes = Mutex::new(start.map_or_else(pageable, HostBytes::Pinned));
        Ok(Arc::new(Block { shared: self.shared.clone(), bytes, size }))
    }

    fn keep_free(&self, bytes: usize) -> Result<()> {
        let mut memory = self.shared.memory.lock();
        let lacking = bytes.saturating_sub(memory.free.values().sum()).max(std::mem::take(&mut memory.pageable[1]));
        drop(memory);
        if lacking > 0 { self.pin(lacking.next_multiple_of(ALIGNMENT)) } else { Ok(()) }
    }

    fn store(&self, what: &str, all: Vec<(Tensor, Room)>) -> Result<Copying> {
        self.copy(what, all, true)
    }

    fn fetch(&self, what: &str, all: Vec<(Tensor, Room)>) -> Result<Copying> {
        all.iter().try_for_each(|(tensor, _)| tensor.inplace_op1(&Replace(tensor.elem_count())))?;
        self.copy(what, all, false)
    }

    fn release(&self, tensor: &Tensor) -> Result<()> {
        tensor.inplace_op1(&Replace(0))
    }

    fn released_like(&self, tensor: &Tensor) -> Result<Tensor> {
        let storage = driver::allocate(&self.device, tensor.dtype(), 0)?;
        Ok(Tensor::from_storage(storage, tensor.shape(), BackpropOp::none(), false))
    }

    fn start_clock(&self) -> Result<()> {
        *self.clock.lock() = Some((self.device.cuda_stream().record_event(Some(CU_EVENT_DEFAULT)).w()?, Vec::new()));
        Ok(())
    }

    fn take_times(&self) -> Result<Vec<(String, [f64; 2])>> {
        let Some((origin, times)) = &mut *self.clock.lock() else { return Ok(Vec::new()) };
        let seconds = |event: &CudaEvent| origin.elapsed_ms(event).w().map(|time| f64::from(time) / 1e3);
        times.drain(..).map(|(name, [start, end])| Ok((name, [seconds(&start)?, seconds(&end)?]))).collect()
    }
}
