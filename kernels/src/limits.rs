//! The largest tensor that candle can compute.

use candle_core::{Device, Result, bail};

/// candle's CUDA kernels count in 32 bits, and step past the end by up to the count again.
const MOST_ELEMENTS_ON_A_GPU: usize = 1 << 31;

/// Refuses a tensor of these dimensions if candle's kernels for the device cannot count its elements.
pub fn check_size(what: &str, dims: &[usize], device: &Device) -> Result<()> {
    let count = dims.iter().fold(1usize, |count, &size| count.saturating_mul(size));
    if device.is_cuda() && count > MOST_ELEMENTS_ON_A_GPU {
        bail!(
            "{what} would have the shape {dims:?}, with {count} elements, but candle's GPU kernels take at most \
             2^31 in a tensor. If it grows with the batch, use smaller microbatches or shorter rows"
        );
    }
    Ok(())
}
