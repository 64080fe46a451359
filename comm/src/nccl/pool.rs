//! The memory that NCCL fills.
#![allow(unsafe_code)]

use std::ffi::c_int;

use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::sys::CUmemPool_attribute::{
    self, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH,
    CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, CU_MEMPOOL_ATTR_USED_MEM_HIGH,
};
use candle_core::cuda::cudarc::driver::{CudaStream, DriverError, result, sys};
use candle_core::op::BackpropOp;
use candle_core::{CudaDevice, CudaStorage, DType, Storage, Tensor};

use crate::Result;
use crate::bytes::{for_dtypes, unsendable};
use crate::error::TryingTo;
use crate::header::TensorMeta;

/// A pool of stream-ordered memory beside the device's own. That one may hand a link's stream memory that the rank's
/// work has yet to free, and make the stream wait for that work. This one never does.
pub(super) struct Pool {
    device: CudaDevice,
    handle: sys::CUmemoryPool,
    devices_own: sys::CUmemoryPool,
}

// SAFETY: the driver's calls on a pool may come from any thread.
unsafe impl Send for Pool {}
// SAFETY: and from several at once.
unsafe impl Sync for Pool {}

/// # Safety
/// The pool is open, and `T` is the attribute's type.
unsafe fn set<T>(pool: sys::CUmemoryPool, attribute: CUmemPool_attribute, mut value: T) -> Result<(), DriverError> {
    // SAFETY: the caller's promise.
    unsafe { result::mem_pool::set_attribute(pool, attribute, (&raw mut value).cast()) }
}

impl Pool {
    /// Also has both pools keep their freed memory. By default they give it back at each synchronisation, and every
    /// step has to map it all again.
    pub fn new(device: &CudaDevice) -> Result<Self> {
        let context = device.cuda_stream().context().clone();
        // SAFETY: the properties are plain numbers, for which zero is the default. A location is its type and then the
        // ordinal in every version of CUDA, though their bindings differ. Each attribute gets its own type.
        let create = || unsafe {
            context.bind_to_thread()?;
            let mut properties: sys::CUmemPoolProps = std::mem::zeroed();
            properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            let location = [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int, context.ordinal() as c_int];
            (&raw mut properties.location).cast::<[c_int; 2]>().write(location);
            let devices_own = result::device::get_mem_pool(context.cu_device())?;
            let pool = Self { device: device.clone(), handle: result::mem_pool::create(&properties)?, devices_own };
            set(pool.handle, CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0 as c_int)?;
            set(pool.handle, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX)?;
            set(devices_own, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX).map(|()| pool)
        };
        create().trying_to("set up the GPU's memory pools")
    }

    pub fn device(&self) -> &CudaDevice {
        &self.device
    }

    /// A tensor for NCCL to fill. It is allocated on `stream`, so that filling it need not queue behind the device's
    /// kernels, but belongs to the device's own stream, which must wait for `stream` before it uses or frees it.
    ///
    /// A collective's result comes from the device's own pool: it can be as large as a weight, and this one would keep
    /// that memory from the rank's work.
    pub fn allocate(&self, meta: &TensorMeta, stream: &CudaStream, is_for_link: bool) -> Result<Tensor> {
        let pool = if is_for_link { self.handle } else { self.devices_own };
        let (count, own_stream) = (meta.elements(), self.device.cuda_stream());
        let bytes = (count * meta.dtype.size_in_bytes()).max(1);
        // SAFETY: the pool and the stream are open.
        let address = unsafe { result::mem_pool::alloc_async(pool, bytes, stream.cu_stream()) };
        let address = address.trying_to(format_args!("allocate {meta} for NCCL to fill"))?;
        macro_rules! slice_of {
            ($($dtype:ident),*) => {
                match meta.dtype {
                    // SAFETY: nothing else owns these `count` elements, and NCCL writes each before anything reads it.
                    $(DType::$dtype => CudaStorageSlice::$dtype(unsafe { own_stream.upgrade_device_ptr(address, count) }),)*
                    _ => return Err(unsendable()),
                }
            };
        }
        let storage = Storage::Cuda(CudaStorage { slice: for_dtypes!(slice_of), device: self.device.clone() });
        Ok(Tensor::from_storage(storage, meta.dims.as_slice(), BackpropOp::none(), false))
    }

    /// The most bytes that both pools have lent to tensors, and that they have taken from the GPU.
    pub fn peaks(&self) -> Result<[u64; 2]> {
        let get = |pool, attribute| {
            let mut bytes = 0u64;
            // SAFETY: the pool is open, and both attributes are a u64.
            let outcome = unsafe { result::mem_pool::get_attribute(pool, attribute, (&raw mut bytes).cast()) };
            outcome.map(|()| bytes).trying_to("ask for the peak of the GPU's memory")
        };
        let both = |attribute| Ok::<_, crate::Error>(get(self.handle, attribute)? + get(self.devices_own, attribute)?);
        Ok([both(CU_MEMPOOL_ATTR_USED_MEM_HIGH)?, both(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)?])
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again. The driver keeps the pool until its last tensor is freed.
        let _ = unsafe { result::mem_pool::destroy(self.handle) };
    }
}
