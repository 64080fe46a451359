//! Choosing a device's backend, and getting tensors to it.

use candle_core::{DType, Device, Result, Tensor};
use half::bf16;

use crate::cpu::Cpu;
#[cfg(feature = "cuda")]
use crate::cuda;
use crate::{COMPOSED, Kernels};

/// Gets a GPU's kernels ready. That can wait for the device, so call it before any transfer is posted.
pub fn prepare(device: &Device) -> Result<()> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(gpu) => cuda::open(gpu),
        _ => Ok(()),
    }
}

/// The fastest backend for buffers of this dtype on this device, once it is [prepared](prepare).
// Inlining it would compile every kernel again in the caller's crate, which may not be optimised.
#[inline(never)]
pub fn fastest(device: &Device, dtype: DType) -> &'static dyn Kernels {
    match (device, dtype) {
        (Device::Cpu, DType::F32) => &Cpu::<f32>::KERNELS,
        (Device::Cpu, DType::BF16) => &Cpu::<bf16>::KERNELS,
        #[cfg(feature = "cuda")]
        (Device::Cuda(gpu), DType::F32 | DType::BF16) if cuda::is_open(gpu) => &cuda::Cuda,
        _ => COMPOSED,
    }
}

/// The tensor on `device`. On a prepared GPU, the host does not wait for tokens, labels and other small tensors.
pub fn upload(tensor: &Tensor, device: &Device) -> Result<Tensor> {
    if tensor.device().same_device(device) {
        return Ok(tensor.clone());
    }
    #[cfg(feature = "cuda")]
    if let (Device::Cpu, Device::Cuda(gpu), 1..=0x4_0000) = (tensor.device(), device, tensor.elem_count()) {
        let storage = match tensor.dtype() {
            DType::U32 => Some(cuda::upload(gpu, &tensor.flatten_all()?.to_vec1::<u32>()?)?),
            DType::I64 => Some(cuda::upload(gpu, &tensor.flatten_all()?.to_vec1::<i64>()?)?),
            DType::F32 => Some(cuda::upload(gpu, &tensor.flatten_all()?.to_vec1::<f32>()?)?),
            _ => None,
        };
        if let Some(storage) = storage {
            return Ok(Tensor::from_storage(storage, tensor.shape(), candle_core::op::BackpropOp::none(), false));
        }
    }
    // candle would copy all the storage behind a view: for a microbatch, the whole batch.
    tensor.force_contiguous()?.to_device(device)
}

/// Tells that the device has done all its work, so that the memory of earlier uploads can be used again.
pub fn note_idle(device: &Device) {
    #[cfg(feature = "cuda")]
    if let Device::Cuda(gpu) = device {
        cuda::reset(gpu);
    }
    #[cfg(not(feature = "cuda"))]
    let _ = device;
}
