//! Attention of a single token, as in generation. It would fill one lane of a tile, so it reads the cache where it is.

use std::f32::consts::LOG2_E;

use rayon::prelude::*;

use super::element::from_vec;
use super::math::{convert, dot, exp2, largest, rows_per_task, sum};
use super::simd::vectorized;
use super::{Element, Matrix};
use crate::{Attended, Attention};

/// One head's output, from all the keys and values that its query sees. Returns the logarithm of its denominator.
#[inline(always)]
fn attend<T: Element>(output: &mut [T], query: &[T], [keys, values]: [Matrix<T>; 2], scale: f32) -> f32 {
    let [mut own, mut other, mut total] = [(); 3].map(|()| vec![0f32; query.len()]);
    convert(&mut own, query);
    let mut powers = vec![0.0; keys.rows];
    for (position, score) in powers.iter_mut().enumerate() {
        convert(&mut other, keys.row(position));
        *score = dot(&own, &other) * scale;
    }
    let shift = largest(&powers);
    for power in &mut powers {
        *power = exp2(*power - shift);
    }
    let inverse = sum(&powers).recip();
    for (position, power) in powers.iter().enumerate() {
        for (total, value) in total.iter_mut().zip(values.row(position)) {
            *total += power * inverse * value.widen();
        }
    }
    convert(output, &total);
    shift - inverse.log2()
}

/// `cached` ends with the token's own keys and values.
pub(super) fn attention<T: Element>(token: &[T], cached: Matrix<T>, attention: &Attention) -> Attended {
    let (width, seen) = (attention.head_width, cached.rows(cached.rows - attention.reach(cached.rows)..cached.rows));
    let (mut output, mut log_sums) = (vec![T::narrow(0.0); attention.outputs()], vec![0f32; attention.heads]);
    let heads = output.par_chunks_mut(width).zip(&mut log_sums).enumerate();
    heads.with_min_len(rows_per_task(seen.rows * width)).for_each(|(head, (output, log_sum))| {
        let firsts = [0, cached.columns / 2].map(|first| first + head / attention.group() * width);
        let (query, scale) = (&token[head * width..][..width], attention.scale() as f32 * LOG2_E);
        vectorized!(*log_sum = attend(output, query, firsts.map(|first| seen.columns(first..first + width)), scale));
    });
    Attended { output: from_vec(output, 1, attention.outputs()), log_sums: from_vec(log_sums, 1, attention.heads) }
}
