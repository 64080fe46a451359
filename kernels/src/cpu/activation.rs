//! GELU, and the gated non-linearities.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E, SQRT_2};

use candle_core::Result;
use rayon::prelude::*;

use super::Element;
use super::element::{from_vec, read, write};
use super::math::{change_together, exp2, rows_per_task, sigmoid, silu};
use super::memory::unset;
use super::simd::vectorized;
use crate::{Activation, Buffer};

/// The value and the slope.
#[inline(always)]
fn gelu(x: f32) -> (f32, f32) {
    // (1 + tanh u) / 2 is sigmoid(2u), and 2u is LINEAR * x + CUBIC * x³.
    const LINEAR: f32 = FRAC_2_SQRT_PI * SQRT_2;
    const CUBIC: f32 = LINEAR * 0.044715;
    let square = x * x;
    let gate = sigmoid(x * square.mul_add(CUBIC, LINEAR));
    let value = x * gate;
    (value, (value * (1.0 - gate)).mul_add(square.mul_add(3.0 * CUBIC, LINEAR), gate))
}

/// The value and the slope, by formula 7.1.26 of Abramowitz and Stegun, which gives erf to 1.5e-7.
#[inline(always)]
fn exact_gelu(x: f32) -> (f32, f32) {
    let (t, bell) = (1.0 / x.abs().mul_add(0.327_591_1 * FRAC_1_SQRT_2, 1.0), exp2(x * x * (-0.5 * LOG2_E)));
    let mut series = 1.061_405_4f32;
    for coefficient in [-1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0] {
        series = series.mul_add(t, coefficient);
    }
    let tail = 0.5 * series * bell;
    let gate = if x < 0.0 { tail } else { 1.0 - tail };
    (x * gate, gate + x * bell * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2))
}

/// The value of a clamped SwiGLU, and its slopes along `gate` and `up`.
#[inline(always)]
fn clamped(gate: f32, up: f32, alpha: f32, limit: f32) -> [f32; 3] {
    let (is_gate_cut, is_up_cut) = (gate > limit, up.abs() > limit);
    let (scaled, slope) = silu(alpha * if is_gate_cut { limit } else { gate });
    let (value, factor) = (scaled / alpha, 1.0 + if is_up_cut { limit.copysign(up) } else { up });
    [value * factor, if is_gate_cut { 0.0 } else { slope * factor }, if is_up_cut { 0.0 } else { value }]
}

#[inline(always)]
fn gelu_or_silu<const GELU: bool>(x: f32) -> (f32, f32) {
    if GELU { gelu(x) } else { silu(x) }
}

/// Of rows that are `gate` and then `up`.
#[inline(always)]
fn gated<T: Element, const GELU: bool>(xs: &[T], ys: &mut [T], width: usize) {
    for (x, y) in xs.chunks_exact(2 * width).zip(ys.chunks_exact_mut(width)) {
        for ((gate, up), y) in x.iter().zip(&x[width..]).zip(y) {
            *y = T::narrow(gelu_or_silu::<GELU>(gate.widen()).0 * up.widen());
        }
    }
}

#[inline(always)]
fn gated_backward<T: Element, const GELU: bool>(xs: &mut [T], dys: &mut [T], width: usize) {
    for (x, dy) in xs.chunks_exact_mut(2 * width).zip(dys.chunks_exact_mut(width)) {
        let (gates, ups) = x.split_at_mut(width);
        change_together(
            [gates, ups, dy],
            #[inline(always)]
            |[gate, up, given]| {
                let (value, slope) = gelu_or_silu::<GELU>(gate);
                [given * up * slope, given * value, value * up]
            },
        );
    }
}

pub(super) fn forward<T: Element>(input: &Buffer, activation: Activation) -> Result<Buffer> {
    let (inputs, width) = (input.width(), activation.outputs(input.width()));
    let (mut output, task) = (unset::<T>(input.rows() * width), rows_per_task(inputs));
    read::<T>(input)?.par_chunks(task * inputs).zip(output.par_chunks_mut(task * width)).for_each(|(xs, ys)| {
        vectorized!(match activation {
            Activation::Gelu => {
                for (x, y) in xs.iter().zip(ys) {
                    *y = T::narrow(gelu(x.widen()).0);
                }
            }
            Activation::ExactGelu => {
                for (x, y) in xs.iter().zip(ys) {
                    *y = T::narrow(exact_gelu(x.widen()).0);
                }
            }
            Activation::SwiGlu => gated::<T, false>(xs, ys, width),
            Activation::GeGlu => gated::<T, true>(xs, ys, width),
            Activation::ClampedSwiGlu { alpha, limit } => {
                for ([gate, up], y) in xs.as_chunks().0.iter().zip(ys) {
                    *y = T::narrow(clamped(gate.widen(), up.widen(), alpha, limit)[0]);
                }
            }
        });
    });
    Ok(from_vec(output, input.rows(), width))
}

/// The input's gradient takes the place of the input, and the output that of its gradient.
pub(super) fn backward<T: Element>(
    mut input: Buffer,
    mut gradient: Buffer,
    activation: Activation,
) -> Result<(Buffer, Buffer)> {
    let (inputs, width, task) = (input.width(), gradient.width(), rows_per_task(input.width()));
    let (xs, dys) = (write::<T>(&mut input)?, write::<T>(&mut gradient)?);
    xs.par_chunks_mut(task * inputs).zip(dys.par_chunks_mut(task * width)).for_each(|(xs, dys)| {
        vectorized!(match activation {
            Activation::Gelu => {
                for (x, dy) in xs.iter_mut().zip(dys) {
                    let (value, slope) = gelu(x.widen());
                    (*x, *dy) = (T::narrow(slope * dy.widen()), T::narrow(value));
                }
            }
            Activation::ExactGelu => {
                for (x, dy) in xs.iter_mut().zip(dys) {
                    let (value, slope) = exact_gelu(x.widen());
                    (*x, *dy) = (T::narrow(slope * dy.widen()), T::narrow(value));
                }
            }
            Activation::SwiGlu => gated_backward::<T, false>(xs, dys, width),
            Activation::GeGlu => gated_backward::<T, true>(xs, dys, width),
            Activation::ClampedSwiGlu { alpha, limit } => {
                for ([gate, up], dy) in xs.as_chunks_mut().0.iter_mut().zip(dys) {
                    let ([value, of_gate, of_up], given) =
                        (clamped(gate.widen(), up.widen(), alpha, limit), dy.widen());
                    (*gate, *up, *dy) = (T::narrow(given * of_gate), T::narrow(given * of_up), T::narrow(value));
                }
            }
        });
    });
    Ok((input, gradient))
}
