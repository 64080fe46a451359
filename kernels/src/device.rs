//! Choosing a device's backend, and getting tensors to it.

use candle_core::{DType, Device, Result, Shape, Tensor};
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

/// A tensor on a [prepared](prepare) GPU, whose bytes `read` writes straight into pinned memory, a piece at a time and
/// in order. It waits for the device. On another device, and for a dtype that is no float, it is `None`.
#[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
pub fn upload_pieces(
    shape: &Shape,
    dtype: DType,
    device: &Device,
    read: &mut dyn FnMut(&mut [u8]) -> Result<()>,
) -> Result<Option<Tensor>> {
    match (device, dtype) {
        #[cfg(feature = "cuda")]
        (Device::Cuda(gpu), DType::F32 | DType::BF16 | DType::F16) if cuda::is_open(gpu) => {
            let storage = cuda::upload_pieces(gpu, dtype, shape.elem_count(), read)?;
            Ok(Some(Tensor::from_storage(storage, shape, candle_core::op::BackpropOp::none(), false)))
        }
        _ => Ok(None),
    }
}

/// The name and the seconds of each kernel and product that `work` launches on this thread, by the GPU's own clock. On
/// another device, one entry has the time of all.
pub fn time_launches(device: &Device, work: impl FnOnce() -> Result<()>) -> Result<Vec<(String, f64)>> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(_) => cuda::time_launches(work),
        _ => {
            let start = std::time::Instant::now();
            work().map(|()| vec![("all".into(), start.elapsed().as_secs_f64())])
        }
    }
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
