//! A GPU's tensors whose elements wait in the host's memory.
//!
//! Such a tensor is *released*: it keeps its identity, its shape and its views, but has no memory on the device. Copies
//! run in order on one stream of their own, and the host waits for none of them.

use std::any::Any;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};

/// Memory of the host, which goes back to its link with the last clone.
pub type Room = Arc<dyn Any + Send + Sync>;

/// The copies between one GPU and its host.
pub trait HostLink: Send + Sync {
    /// Room for this many bytes. If none that is pinned is free and it `may_pin` no more, it is pageable, and its copies
    /// hold up the host. Pinning can wait for the device, so no transfer may be posted then.
    fn room(&self, bytes: usize, may_pin: bool) -> Result<Room>;

    /// Pins memory until `bytes` are free, and as much again as pageable rooms have had to make up since the last call.
    fn keep_free(&self, bytes: usize) -> Result<()>;

    /// Starts to copy tensors to their rooms, after all the work that is queued.
    fn store(&self, what: &str, all: Vec<(Tensor, Room)>) -> Result<Copying>;

    /// Gives released tensors memory again, and starts to fill it from their rooms.
    fn fetch(&self, what: &str, all: Vec<(Tensor, Room)>) -> Result<Copying>;

    /// Frees the memory of a tensor that has its storage to itself and its views.
    fn release(&self, tensor: &Tensor) -> Result<()>;

    /// A new released tensor of the same shape and dtype.
    fn released_like(&self, tensor: &Tensor) -> Result<Tensor>;

    /// Times the copies from this point of the device's work on.
    fn start_clock(&self) -> Result<()>;

    /// The name, the start and the end of each copy since the last call. The device must have done them.
    fn take_times(&self) -> Result<Vec<(String, [f64; 2])>>;
}

/// That of a GPU. Other devices have none.
pub fn host_link(device: &Device) -> Result<Option<Arc<dyn HostLink>>> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(gpu) => Ok(Some(Arc::new(crate::cuda::Link::open(gpu)?))),
        _ => Ok(None),
    }
}

/// Whether a link can carry it.
pub fn can_offload(tensor: &Tensor) -> bool {
    let has_dtype =
        matches!(tensor.dtype(), DType::F32 | DType::BF16 | DType::F16 | DType::F64 | DType::U32 | DType::I64);
    has_dtype && tensor.device().is_cuda() && tensor.elem_count() > 0
}

/// Copies that are under way. They hold their tensors until the device's later work waits for them, which dropping this
/// brings about too.
#[must_use]
pub struct Copying(pub(crate) Option<Box<dyn FnOnce() -> Result<()>>>);

impl Copying {
    /// Has the device's later work wait for them.
    pub fn wait(mut self) -> Result<()> {
        self.0.take().map_or(Ok(()), |wait| wait())
    }
}

impl Drop for Copying {
    fn drop(&mut self) {
        let _ = self.0.take().map(|wait| wait());
    }
}

/// A tensor, and the room in which its elements wait while it is released.
#[derive(Clone)]
pub struct Parked {
    /// It is contiguous.
    pub tensor: Tensor,
    /// As large as it.
    pub room: Room,
    /// That of its device.
    pub link: Arc<dyn HostLink>,
}

impl Parked {
    /// Moves a tensor's elements to pinned memory, and releases it.
    pub fn new(link: &Arc<dyn HostLink>, tensor: &Tensor) -> Result<Self> {
        let room = link.room(tensor.elem_count() * tensor.dtype().size_in_bytes(), true)?;
        let parked = Self { tensor: tensor.clone(), room, link: link.clone() };
        link.store("a new tensor", vec![parked.pair()])?.wait()?;
        link.release(tensor).map(|()| parked)
    }

    /// As copies take it.
    pub fn pair(&self) -> (Tensor, Room) {
        (self.tensor.clone(), self.room.clone())
    }

    /// A new tensor on the device with the elements in its room. It stays released.
    pub fn read(&self) -> Result<Tensor> {
        let copy = self.link.released_like(&self.tensor)?;
        self.link.fetch("a tensor to read", vec![(copy.clone(), self.room.clone())])?.wait()?;
        Ok(copy)
    }
}
