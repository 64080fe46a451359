//! What a job can learn of its GPUs.

/// One rank's GPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuInfo {
    /// What tells it from all others.
    pub uuid: String,
    /// Its kind, as the driver names it.
    pub name: String,
    /// All its memory.
    pub total_bytes: u64,
    /// What no process holds of that.
    pub free_bytes: u64,
}

/// How many GPUs this process sees. It is 0 if CUDA does not start, or without the `cuda` feature.
///
/// CUDA starts threads, so call it only in a process that will run no rank itself.
pub fn visible_gpus() -> usize {
    #[cfg(feature = "cuda")]
    if let Ok(count) = candle_core::cuda::cudarc::driver::CudaContext::device_count() {
        return count as usize;
    }
    0
}
