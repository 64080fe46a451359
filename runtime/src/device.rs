//! What a rank's device can hold, how tensors get there, and what to tell a user when a GPU refuses.

use candle_core::{DType, Device, DeviceLocation, Error, Result, Tensor};
use girandole_kernels::{COMPOSED, Kernels, check, check_size};
use parking_lot::Mutex;

pub(crate) fn kernels(device: &Device, dtype: DType, composed: bool) -> &'static dyn Kernels {
    if composed { COMPOSED } else { girandole_kernels::fastest(device, dtype) }
}

/// Refuses bf16 where there are no kernels for it. candle would say only that a symbol is not found.
fn check_dtype(dtype: DType, device: &Device) -> Result<()> {
    #[cfg(feature = "cuda")]
    if let (DType::BF16, Device::Cuda(gpu)) = (dtype, device) {
        use candle_core::bail;
        use candle_core::cuda::{WrapErr, kernels};

        let (major, minor) = gpu.cuda_stream().context().compute_capability().w()?;
        if major < 8 {
            bail!(
                "bf16 needs a GPU of compute capability 8.0 or later, but this one has {major}.{minor}: train in f32"
            );
        }
        if let Err(error) = gpu.get_or_load_func("affine_bf16", &kernels::AFFINE) {
            bail!("this build has no bf16 kernels: build it again with CUDA_COMPUTE_CAP={major}{minor} ({error})");
        }
    }
    #[cfg(not(feature = "cuda"))]
    let _ = (dtype, device);
    Ok(())
}

/// Whether the device is a GPU for which this build has bf16 kernels.
pub fn supports_bf16(device: &Device) -> bool {
    device.is_cuda() && check_dtype(DType::BF16, device).is_ok()
}

/// Gets a GPU's kernels ready, and tries them on a small input unless this process already has.
pub(crate) fn prepare(device: &Device, dtype: DType, composed: bool) -> Result<()> {
    static PASSED: Mutex<Vec<(DeviceLocation, DType)>> = Mutex::new(Vec::new());
    check_dtype(dtype, device)?;
    if composed || !device.is_cuda() {
        return Ok(());
    }
    let way_round = |cause: Error| {
        let advice = "To train without Girandole's kernels, add --composed, or call PipelineBuilder::force_composed";
        if is_out_of_memory(&cause.to_string()) { cause } else { Error::Msg(format!("{cause}. {advice}")) }
    };
    girandole_kernels::prepare(device).map_err(way_round)?;
    let dtype = if dtype == DType::BF16 { dtype } else { DType::F32 };
    if !PASSED.lock().contains(&(device.location(), dtype)) {
        check::compare(device, dtype, &check::Case::small()).map_err(way_round)?;
        PASSED.lock().push((device.location(), dtype));
    }
    Ok(())
}

pub(crate) fn upload(what: &str, tensor: &Tensor, device: &Device) -> Result<Tensor> {
    check_size(what, tensor.dims(), device)?;
    girandole_kernels::upload(tensor, device)
}

/// What a rank was allocating when it failed.
#[derive(Clone, Copy)]
pub(crate) enum Allocating {
    Activations,
    /// Weights, their gradients or the optimizer's state.
    Weights,
}

fn is_out_of_memory(cause: &str) -> bool {
    ["CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED"].iter().any(|name| cause.contains(name))
}

/// The cause of a failure, with what to try if it is one of CUDA's terse errors. They reach us only as text.
pub(crate) fn explain(cause: &impl ToString, allocating: Allocating) -> String {
    let cause = cause.to_string();
    let is_out_of_memory = is_out_of_memory(&cause);
    let advice = match allocating {
        Allocating::Activations if is_out_of_memory => {
            "its GPU is out of memory. Try more and smaller microbatches, recomputation, shorter rows, or more ranks"
        }
        Allocating::Weights if is_out_of_memory => {
            "its GPU is out of memory. Try more ranks, or a partition that gives this one fewer layers"
        }
        _ if cause.contains("CUDA_ERROR_ASSERT") => {
            "an earlier kernel got an index out of range, such as a token beyond a candle_nn::Embedding. Run the same \
             on the CPU, which names the index"
        }
        _ => return cause,
    };
    format!("{advice}. The error was: {cause}")
}
