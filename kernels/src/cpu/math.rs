//! Arithmetic on slices, written so that the compiler vectorises it.

use std::f32::consts::{LN_2, LOG2_E};

use super::Element;

/// Accumulators in a reduction: one AVX-512 register, or two of AVX2.
pub(super) const LANES: usize = 16;

/// The rows of `width` elements in one parallel task. It does not depend on the thread count, so results do not.
pub(super) fn rows_per_task(width: usize) -> usize {
    ((1 << 15) / width.max(1)).max(1)
}

/// `2^x` to about one part in 10⁷, with no branch or call. It gives 0 below -90, which keeps slow subnormal numbers
/// out of later products.
#[inline(always)]
pub(super) fn exp2(x: f32) -> f32 {
    // Adding this rounds to a whole number, and leaves that number in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    let bounded = if x > 90.0 { 90.0 } else { x };
    let rounded = bounded + ROUNDER;
    let rest = bounded - (rounded - ROUNDER);
    let mut series = const { taylor_coefficient(6) };
    for coefficient in const { [taylor_coefficient(5), taylor_coefficient(4), taylor_coefficient(3)] } {
        series = series.mul_add(rest, coefficient);
    }
    series = series.mul_add(rest, const { taylor_coefficient(2) }).mul_add(rest, LN_2).mul_add(rest, 1.0);
    let power = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -90.0 { 0.0 } else { series * power }
}

/// Of `2^x` at zero.
const fn taylor_coefficient(order: u32) -> f32 {
    if order == 0 { 1.0 } else { taylor_coefficient(order - 1) * LN_2 / order as f32 }
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp2(x * -LOG2_E))
}

/// The value and the slope.
#[inline(always)]
pub(super) fn silu(x: f32) -> (f32, f32) {
    let open = sigmoid(x);
    (x * open, (x * open).mul_add(1.0 - open, open))
}

#[inline(always)]
pub(super) fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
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
    // `black_box` keeps the loop above at full SIMD width.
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
pub(super) fn sum(values: &[f32]) -> f32 {
    reduce(values, values, 0.0, |x, _| x, |x, y| x + y)
}

#[inline(always)]
pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    reduce(a, b, 0.0, |x, y| x * y, |x, y| x + y)
}

#[inline(always)]
pub(super) fn largest(values: &[f32]) -> f32 {
    reduce(values, values, f32::NEG_INFINITY, |x, _| x, larger)
}

/// `to += from`, as far as both go.
#[inline(always)]
pub(super) fn add<T: Element, U: Element>(to: &mut [T], from: &[U]) {
    for (to, from) in to.iter_mut().zip(from) {
        *to = T::narrow(to.widen() + from.widen());
    }
}

/// `to += factor * from`, as far as both go.
#[inline(always)]
pub(super) fn add_scaled(to: &mut [f32], factor: f32, from: &[f32]) {
    for (to, from) in to.iter_mut().zip(from) {
        *to = factor.mul_add(*from, *to);
    }
}

/// Replaces the elements at each place of three slices, as far as the first goes. Within a loop over rows, a plain loop would
/// not be vectorised: the compiler takes the slices of all rows together, and finds that they overlap.
#[inline(always)]
pub(super) fn change_together<T: Element>([a, b, c]: [&mut [T]; 3], change: impl Fn([f32; 3]) -> [f32; 3]) {
    let whole = a.len() / LANES * LANES;
    for ((a, b), c) in a.as_chunks_mut::<LANES>().0.iter_mut().zip(b.as_chunks_mut().0).zip(c.as_chunks_mut().0) {
        let (mut xs, mut ys, mut zs): (_, [T; LANES], [T; LANES]) = (*a, *b, *c);
        for lane in 0..LANES {
            let [x, y, z] = change([xs[lane].widen(), ys[lane].widen(), zs[lane].widen()]);
            (xs[lane], ys[lane], zs[lane]) = (T::narrow(x), T::narrow(y), T::narrow(z));
        }
        (*a, *b, *c) = (xs, ys, zs);
    }
    for at in whole..a.len() {
        let [x, y, z] = change([a[at].widen(), b[at].widen(), c[at].widen()]);
        (a[at], b[at], c[at]) = (T::narrow(x), T::narrow(y), T::narrow(z));
    }
}

/// `to = from`, as far as both go.
#[inline(always)]
pub(super) fn convert<T: Element, U: Element>(to: &mut [T], from: &[U]) {
    let count = to.len().min(from.len());
    let ((to_blocks, to_rest), (blocks, rest)) =
        (to[..count].as_chunks_mut::<LANES>(), from[..count].as_chunks::<LANES>());
    for (to, from) in to_blocks.iter_mut().zip(blocks) {
        // Adding zero keeps the compiler from calling `memcpy`, which costs more than these short copies.
        let mut block = *to;
        for lane in 0..LANES {
            block[lane] = T::narrow(from[lane].widen() + 0.0);
        }
        *to = block;
    }
    for (to, from) in to_rest.iter_mut().zip(rest) {
        *to = T::narrow(from.widen() + 0.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp2_is_accurate_and_keeps_nan() {
        for x in (-9000..9000).map(|x| x as f32 / 100.0) {
            assert!((f64::from(exp2(x)) / f64::from(x).exp2() - 1.0).abs() < 4e-7, "{x}");
        }
        assert_eq!([exp2(f32::NEG_INFINITY), exp2(-1e30), exp2(0.0)], [0.0, 0.0, 1.0]);
        assert!(exp2(f32::NAN).is_nan());
    }
}
