//! Layer norm and RMS norm. The backward pass finds each row's mean and spread again, which costs less than keeping them.

use candle_core::Result;
use rayon::prelude::*;

use super::Element;
use super::element::{change_in_place, from_vec, read, read_wide, write};
use super::math::{add, convert, dot, rows_per_task, sum};
use super::matrix::pieces;
use super::memory::unset;
use super::simd::vectorized;
use crate::{Buffer, HeadNorm, Norm, NormExtras, Sum};

/// The rows whose means and spreads are found in a loop of their own, where the waits of their sums overlap.
const TOGETHER: usize = 4;

struct Weights {
    weight: Vec<f32>,
    /// Zeros for RMS norm.
    bias: Vec<f32>,
    is_centred: bool,
    epsilon: f32,
    /// Of one element in a mean.
    share: f32,
}

impl Weights {
    fn read<T: Element>(norm: &Norm) -> Result<Self> {
        let weight: Vec<_> = read::<T>(&norm.weight)?.iter().map(|own| own.widen() + norm.offset as f32).collect();
        let bias = norm.bias.as_ref().map_or_else(|| Ok(vec![0.0; weight.len()]), read_wide::<T>)?;
        let share = (weight.len() as f32).recip();
        Ok(Self { weight, bias, is_centred: norm.bias.is_some(), epsilon: norm.epsilon as f32, share })
    }

    #[inline(always)]
    fn mean(&self, row: &[f32]) -> f32 {
        if self.is_centred { sum(row) * self.share } else { 0.0 }
    }

    /// Writes `input` with a mean square of 1, and returns what it was multiplied by.
    #[inline(always)]
    fn normalise<T: Element>(&self, input: &[T], normal: &mut [f32]) -> f32 {
        convert(normal, input);
        if self.is_centred {
            let mean = self.mean(normal);
            for x in normal.iter_mut() {
                *x -= mean;
            }
        }
        let scale = (dot(normal, normal) * self.share + self.epsilon).sqrt().recip();
        for x in normal {
            *x *= scale;
        }
        scale
    }

    #[inline(always)]
    fn scale_and_shift<T: Element>(&self, normal: &[f32], output: &mut [T]) {
        for (((y, x), weight), bias) in output.iter_mut().zip(normal).zip(&self.weight).zip(&self.bias) {
            *y = T::narrow(x * weight + bias);
        }
    }
}

pub(super) fn forward<T: Element>(input: &Buffer, norm: &Norm) -> Result<Buffer> {
    let (weights, width, values) = (Weights::read::<T>(norm)?, input.width(), read::<T>(input)?);
    let (mut output, task) = (unset::<T>(input.count()), rows_per_task(width) * width);
    values.par_chunks(task).zip(output.par_chunks_mut(task)).for_each(|(inputs, outputs)| {
        let mut normal = vec![0.0; width];
        vectorized!(for (x, y) in inputs.chunks_exact(width).zip(outputs.chunks_exact_mut(width)) {
            weights.normalise(x, &mut normal);
            weights.scale_and_shift(&normal, y);
        });
    });
    Ok(from_vec(output, input.rows(), width))
}

pub(super) fn backward<T: Element>(
    input: &Buffer,
    mut gradient: Buffer,
    norm: &Norm,
    extras: NormExtras,
) -> Result<(Buffer, Option<Buffer>)> {
    let (weights, width, values) = (Weights::read::<T>(norm)?, input.width(), read::<T>(input)?);
    let (addend, task) = (extras.addend.map(read::<T>).transpose()?, rows_per_task(width) * width);
    let (addend, mut output) = (addend.as_deref(), extras.rebuild.then(|| unset::<T>(input.count())));
    let mut outputs: Vec<_> = output.iter_mut().flat_map(|output| output.chunks_mut(task).map(Some)).collect();
    outputs.resize_with(input.count().div_ceil(task), || None);

    let tasks = (values.par_chunks(task), write::<T>(&mut gradient)?.par_chunks_mut(task), outputs).into_par_iter();
    let run = |index: usize, inputs: &[T], gradients: &mut [T], mut outputs: Option<&mut [T]>| {
        let (mut normals, mut scales) = (unset::<f32>(TOGETHER.min(inputs.len() / width) * width), [0.0; TOGETHER]);
        let [mut dy, mut d_weight, mut d_bias] = [(); 3].map(|()| vec![0.0; width]);
        vectorized!(for group in pieces(0..inputs.len(), TOGETHER * width) {
            let rows = inputs[group.clone()].chunks_exact(width).zip(normals.chunks_exact_mut(width));
            for ((x, normal), scale) in rows.zip(&mut scales) {
                *scale = weights.normalise(x, normal);
            }
            for ((start, normal), scale) in group.step_by(width).zip(normals.chunks_exact(width)).zip(scales) {
                let dx = &mut gradients[start..][..width];
                if let Some(outputs) = &mut outputs {
                    weights.scale_and_shift(normal, &mut outputs[start..]);
                }
                add(&mut d_bias, dx);
                for ((((dy, given), d_weight), x), weight) in
                    dy.iter_mut().zip(&*dx).zip(&mut d_weight).zip(normal).zip(&weights.weight)
                {
                    *d_weight += given.widen() * x;
                    *dy = given.widen() * weight;
                }
                let (mean, along) = (weights.mean(&dy), dot(&dy, normal) * weights.share);
                for (dy, x) in dy.iter_mut().zip(normal) {
                    *dy = (*dy - mean - x * along) * scale;
                }
                if let Some(addend) = addend {
                    add(&mut dy, &addend[index * task + start..]);
                }
                convert(dx, &dy);
            }
        });
        [d_weight, d_bias]
    };
    let parts: Vec<_> = tasks.enumerate().map(|(index, (x, dy, y))| run(index, x, dy, y)).collect();

    for (which, sum) in [extras.weight_sum, extras.bias_sum].into_iter().enumerate() {
        let Some(sum) = sum else { continue };
        change_in_place::<f32, _>(sum.or_zeros()?, |sum| parts.iter().for_each(|part| add(sum, &part[which])))?;
    }
    Ok((gradient, output.map(|output| from_vec(output, input.rows(), width))))
}

pub(super) fn heads_forward<T: Element>(mut values: Buffer, norm: &HeadNorm) -> Result<Buffer> {
    let (weights, width, stride) = (Weights::read::<T>(&norm.of_one_head())?, norm.weight.width(), values.width());
    write::<T>(&mut values)?.par_chunks_mut(rows_per_task(stride) * stride).for_each(|rows| {
        let mut normal = vec![0.0; width];
        vectorized!(for row in rows.chunks_exact_mut(stride) {
            for head in row[norm.columns.clone()].chunks_exact_mut(width) {
                weights.normalise(head, &mut normal);
                weights.scale_and_shift(&normal, head);
            }
        });
    });
    Ok(values)
}

pub(super) fn heads_backward<T: Element>(
    input: &Buffer,
    mut gradient: Buffer,
    norm: &HeadNorm,
    sum: Option<&mut Sum>,
) -> Result<Buffer> {
    let (weights, width, stride) = (Weights::read::<T>(&norm.of_one_head())?, norm.weight.width(), input.width());
    let (values, task) = (read::<T>(input)?, rows_per_task(stride) * stride);
    let run = |(inputs, gradients): (&[T], &mut [T])| {
        let [mut normal, mut dy, mut d_weight] = [(); 3].map(|()| vec![0.0; width]);
        vectorized!(for (xs, dxs) in inputs.chunks_exact(stride).zip(gradients.chunks_exact_mut(stride)) {
            let (xs, dxs) = (&xs[norm.columns.clone()], &mut dxs[norm.columns.clone()]);
            for (x, dx) in xs.chunks_exact(width).zip(dxs.chunks_exact_mut(width)) {
                let scale = weights.normalise(x, &mut normal);
                convert(&mut dy, dx);
                for (((dy, d_weight), x), weight) in dy.iter_mut().zip(&mut d_weight).zip(&normal).zip(&weights.weight)
                {
                    *d_weight += *dy * x;
                    *dy *= weight;
                }
                let along = dot(&dy, &normal) * weights.share;
                for ((dx, dy), x) in dx.iter_mut().zip(&dy).zip(&normal) {
                    *dx = T::narrow((dy - x * along) * scale);
                }
            }
        });
        d_weight
    };
    let parts: Vec<Vec<f32>> =
        values.par_chunks(task).zip(write::<T>(&mut gradient)?.par_chunks_mut(task)).map(run).collect();
    if let Some(sum) = sum {
        change_in_place::<f32, _>(sum.or_zeros()?, |sum| parts.iter().for_each(|part| add(sum, part)))?;
    }
    Ok(gradient)
}
