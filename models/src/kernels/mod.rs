//! Loops over f32 slices on the CPU. They know nothing of layers or gradients.

mod matmul;
#[allow(unsafe_code)]
mod tiles;

use candle_core::{CpuStorage, Result, Storage, Tensor, bail};
use rayon::prelude::*;

pub use self::matmul::{Matrix, add_product};

/// Accumulators in a reduction: one AVX-512 register, or two of AVX2.
const LANES: usize = 16;

/// Compiles `$body` for each instruction set, and runs the best one that this CPU has. What it calls must be
/// `#[inline(always)]` to share in that.
macro_rules! vectorized {
    ($body:expr) => {
        pulp::Arch::new().dispatch(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorized;

/// The rows of `width` elements in one parallel task. It does not depend on the thread count, so results do not.
pub fn rows_per_task(width: usize) -> usize {
    ((1 << 14) / width.max(1)).max(1)
}

// The next two write in parallel, which also leaves each part in the cache of the thread that will use it.

pub fn zeros(count: usize) -> Vec<f32> {
    rayon::iter::repeat_n(0.0, count).with_min_len(rows_per_task(1)).collect()
}

pub fn copy(values: &[f32]) -> Vec<f32> {
    values.par_iter().with_min_len(rows_per_task(1)).copied().collect()
}

/// Calls `f` on matching pieces of two slices.
pub fn in_parallel(to: &mut [f32], from: &[f32], f: impl Fn(&mut [f32], &[f32]) + Sync) {
    to.par_chunks_mut(rows_per_task(1)).zip(from.par_chunks(rows_per_task(1))).for_each(|(to, from)| f(to, from));
}

/// Calls `f` with a tensor's elements in row-major order.
pub fn with_values<T>(tensor: &Tensor, f: impl FnOnce(&[f32]) -> T) -> Result<T> {
    let tensor = tensor.contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(CpuStorage::F32(values)) = &*storage else {
        bail!("a fused layer needs f32 on the CPU, but got {:?} on {:?}", tensor.dtype(), tensor.device());
    };
    Ok(f(&values[layout.start_offset()..][..tensor.elem_count()]))
}

/// `e^x` to about one part in 10⁷, with no branch or call, so that loops over it vectorise. It gives 0 below -64,
/// which keeps slow subnormal numbers out of later products.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this rounds to a whole number, and leaves that number in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let bounded = x.clamp(-64.0, 64.0);
    let rounded = bounded * std::f32::consts::LOG2_E + ROUNDER;
    let power = rounded - ROUNDER;
    let r = bounded - power * LN_2_HIGH - power * LN_2_LOW;
    let series =
        1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0))))));
    let scale = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -64.0 { 0.0 } else { series * scale }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// Combines `term(a[i], b[i])` over all `i`, in independent lanes, since the compiler may not reorder a float sum.
#[inline(always)]
fn reduce(a: &[f32], b: &[f32], start: f32, term: impl Fn(f32, f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let ((a_blocks, a_rest), (b_blocks, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [start; LANES];
    for (a, b) in a_blocks.iter().zip(b_blocks) {
        for lane in 0..LANES {
            lanes[lane] = join(lanes[lane], term(a[lane], b[lane]));
        }
    }
    // Opaque, or the compiler shapes the loop above after the narrow steps below.
    let mut lanes = std::hint::black_box(lanes);
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = join(lanes[lane], lanes[lane + half]);
        }
    }
    let mut total = lanes[0];
    for (&a, &b) in a_rest.iter().zip(b_rest) {
        total = join(total, term(a, b));
    }
    total
}

#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    reduce(values, values, 0.0, |x, _| x, |x, y| x + y)
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    reduce(a, b, 0.0, |x, y| x * y, |x, y| x + y)
}

/// Replaces `values` by the softmax of `scale * values`. Returns `(shift, total)`: its denominator is `total * e^shift`.
#[inline(always)]
pub fn softmax(values: &mut [f32], scale: f32) -> (f32, f32) {
    let max = reduce(values, values, f32::NEG_INFINITY, |x, _| x, |x, y| if x > y { x } else { y });
    for value in values.iter_mut() {
        *value = exp((*value - max) * scale);
    }
    let total = sum(values);
    let inverse = total.recip();
    for value in values {
        *value *= inverse;
    }
    (max * scale, total)
}

/// `to += from`.
#[inline(always)]
pub fn add(to: &mut [f32], from: &[f32]) {
    for (to, from) in to.iter_mut().zip(from) {
        *to += from;
    }
}

/// `to *= from`.
#[inline(always)]
pub fn multiply(to: &mut [f32], from: &[f32]) {
    for (to, from) in to.iter_mut().zip(from) {
        *to *= from;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_and_keeps_nan() {
        for x in (-6400..6400).map(|x| x as f32 / 100.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 4e-7, "{x}");
        }
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
        assert!(exp(f32::NAN).is_nan());
    }
}
