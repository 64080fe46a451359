//! The loops that touch every weight once a step.

use candle_core::{Device, Result, Tensor};
use half::bf16;
use rayon::prelude::*;

use super::element::{change_in_place, read};
use super::math::convert;
use super::simd::vectorized;
use crate::{AdamWUpdate, Buffer};

/// Elements in one parallel task. It is fixed so that sums do not depend on the thread count.
const TASK: usize = 1 << 15;

#[inline(always)]
fn step(weights: &mut [f32], firsts: &mut [f32], seconds: &mut [f32], sums: &[f32], rule: [f32; 9]) {
    let [scale, beta1, gain1, beta2, gain2, keep, rate, unbias, epsilon] = rule;
    for (((weight, first), second), sum) in weights.iter_mut().zip(firsts).zip(seconds).zip(sums) {
        let gradient = sum * scale;
        *first = beta1 * *first + gain1 * gradient;
        *second = beta2 * *second + gain2 * gradient * gradient;
        *weight = keep * *weight - rate * *first / (second.sqrt() * unbias + epsilon);
    }
}

pub(super) fn adamw(AdamWUpdate { weight, bf16_copy, gradient, first, second, rule }: &AdamWUpdate) -> Result<()> {
    let rule = rule.to_f32();
    let update = |(weights, firsts, seconds, sums): (&mut [f32], &mut [f32], &mut [f32], &[f32])| {
        vectorized!(step(weights, firsts, seconds, sums, rule));
    };
    let sums = read::<f32>(gradient)?;
    change_in_place(weight, |weights: &mut [f32]| {
        change_in_place(first, |firsts: &mut [f32]| {
            change_in_place(second, |seconds: &mut [f32]| {
                let (firsts, seconds) = (firsts.par_chunks_mut(TASK), seconds.par_chunks_mut(TASK));
                (weights.par_chunks_mut(TASK), firsts, seconds, sums.par_chunks(TASK)).into_par_iter().for_each(update);
            })
        })??;
        let Some(bf16_copy) = bf16_copy else { return Ok(()) };
        change_in_place(bf16_copy, |copies: &mut [bf16]| {
            copies
                .par_chunks_mut(TASK)
                .zip(weights.par_chunks(TASK))
                .for_each(|(to, from)| vectorized!(convert(to, from)));
        })
    })?
}

pub(super) fn sum_of_squares(tensors: &[Tensor]) -> Result<Tensor> {
    let of_task = |values: &[f32]| {
        vectorized!({
            let (blocks, rest) = values.as_chunks::<32>();
            let mut lanes = [0f64; 32];
            for block in blocks {
                lanes.iter_mut().zip(block).for_each(|(lane, &x)| *lane += f64::from(x) * f64::from(x));
            }
            lanes.iter().sum::<f64>() + rest.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>()
        })
    };
    let mut total = 0.0;
    for tensor in tensors {
        let sums: Vec<f64> = read::<f32>(&Buffer::of(tensor)?)?.par_chunks(TASK).map(of_task).collect();
        total += sums.iter().sum::<f64>();
    }
    Tensor::new(total, &Device::Cpu)
}
