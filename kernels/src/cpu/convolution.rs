//! The short causal convolution of each column, with its SiLU.

use candle_core::Result;
use rayon::prelude::*;

use super::element::{change_in_place, from_vec, read, write};
use super::math::{add, convert, rows_per_task, silu};
use super::memory::unset;
use super::simd::vectorized;
use super::{Element, Matrix};
use crate::{Buffer, Rows, Sum};

/// For each distance from a token, the weights of all columns.
fn by_distance<T: Element>(weight: &Buffer) -> Result<Vec<Vec<f32>>> {
    let (taps, all) = (weight.width(), read::<T>(weight)?);
    Ok((0..taps).rev().map(|tap| all[tap..].iter().step_by(taps).map(|own| own.widen()).collect()).collect())
}

/// The sum of the vectors of `tokens`, each weighted by its distance, which is its place among them.
#[inline(always)]
fn weigh<T: Element>(sums: &mut [f32], weights: &[Vec<f32>], all: Matrix<T>, tokens: impl Iterator<Item = usize>) {
    sums.fill(0.0);
    for (weights, token) in weights.iter().zip(tokens) {
        for ((sum, weight), x) in sums.iter_mut().zip(weights).zip(all.row(token)) {
            *sum = weight.mul_add(x.widen(), *sum);
        }
    }
}

/// The convolution with its SiLU, or the transposed one with none.
fn convolve<T: Element, const TRANSPOSED: bool>(input: &Buffer, weight: &Buffer, rows: &Rows) -> Result<Buffer> {
    let (weights, all, width, channels) = (by_distance::<T>(weight)?, read::<T>(input)?, input.width(), weight.rows());
    let (all, task, mut output) = (Matrix::new(&all, width), rows_per_task(width), unset::<T>(input.count()));
    output.par_chunks_mut(task * width).enumerate().for_each(|(index, outputs)| {
        let mut sums = vec![0.0; channels];
        vectorized!(for (token, output) in (index * task..).zip(outputs.chunks_exact_mut(width)) {
            if TRANSPOSED {
                weigh(&mut sums, &weights, all, token..rows.around(token).end);
            } else {
                weigh(&mut sums, &weights, all, (rows.around(token).start..token + 1).rev());
            }
            for (y, &sum) in output.iter_mut().zip(&sums) {
                *y = T::narrow(if TRANSPOSED { sum } else { silu(sum).0 });
            }
            convert(&mut output[channels..], &all.row(token)[channels..]);
        });
    });
    Ok(from_vec(output, input.rows(), width))
}

pub(super) fn forward<T: Element>(input: &Buffer, weight: &Buffer, rows: &Rows) -> Result<Buffer> {
    convolve::<T, false>(input, weight, rows)
}

pub(super) fn backward<T: Element>(
    input: &Buffer,
    mut gradient: Buffer,
    weight: &Buffer,
    rows: &Rows,
    sum: Option<&mut Sum>,
) -> Result<Buffer> {
    let (weights, all, width, channels) = (by_distance::<T>(weight)?, read::<T>(input)?, input.width(), weight.rows());
    let (all, task) = (Matrix::new(&all, width), 8 * rows_per_task(width));
    let of_task = |(index, gradients): (usize, &mut [T])| {
        let (mut sums, mut of_weights) = (vec![0.0; channels], vec![0.0; weight.count()]);
        vectorized!(for (token, dy) in (index * task..).zip(gradients.chunks_exact_mut(width)) {
            let seen = (rows.around(token).start..token + 1).rev();
            weigh(&mut sums, &weights, all, seen.clone());
            for (sum, dy) in sums.iter_mut().zip(dy.iter()) {
                *sum = silu(*sum).1 * dy.widen();
            }
            convert(dy, &sums);
            for (of_weights, token) in of_weights.chunks_exact_mut(channels).zip(seen) {
                for ((total, slope), x) in of_weights.iter_mut().zip(&sums).zip(all.row(token)) {
                    *total = slope.mul_add(x.widen(), *total);
                }
            }
        });
        of_weights
    };
    let parts: Vec<Vec<f32>> =
        write::<T>(&mut gradient)?.par_chunks_mut(task * width).enumerate().map(of_task).collect();
    if let Some(sum) = sum {
        let (mut total, taps) = (vec![0f32; weight.count()], weight.width());
        parts.iter().for_each(|part| add(&mut total, part));
        change_in_place::<f32, _>(sum.or_zeros()?, |sum| {
            (0..sum.len()).for_each(|at| sum[at] += total[(taps - 1 - at % taps) * channels + at / taps]);
        })?;
    }
    convolve::<T, true>(&gradient, weight, rows)
}
