//! Attention of a row's next tokens over its cached keys and values, which are read where they are.

use std::f32::consts::LOG2_E;

use candle_core::Result;
use rayon::prelude::*;

use super::element::{from_vec, read, write};
use super::math::{convert, dot, exp2, largest, rows_per_task, sum, vectorized};
use super::{Element, Matrix};
use crate::{Attention, Buffer, Rows};

/// One head's output, from all the keys and values that its query sees.
#[inline(always)]
fn attend<T: Element>(output: &mut [T], query: &[T], [keys, values]: [Matrix<T>; 2], scale: f32) {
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
}

pub(super) fn attention<T: Element>(
    input: &Buffer,
    attention: &Attention,
    rows: &Rows,
    mut cache: Buffer,
    earlier: usize,
) -> Result<(Buffer, Buffer)> {
    let (values, tokens, width, cached) = (read::<T>(input)?, input.rows(), attention.head_width, cache.width());
    let (vectors, stored) = (Matrix::new(&values, input.width()), write::<T>(&mut cache)?);
    for (token, row) in stored[earlier * cached..].chunks_exact_mut(cached).take(tokens).enumerate() {
        row.copy_from_slice(&vectors.row(token)[attention.outputs()..]);
    }
    if earlier == 0 {
        return Ok((super::attention::forward::<T>(input, attention, rows)?.output, cache));
    }
    let (stored, mut output) = (Matrix::new(stored, cached), T::zeros(tokens * attention.outputs()));
    let heads = output.par_chunks_mut(width).enumerate().with_min_len(rows_per_task(earlier * width));
    heads.for_each(|(index, output)| {
        let (token, head) = (index / attention.heads, index % attention.heads);
        let end = earlier + token + 1;
        let seen = stored.rows(end - attention.reach(end)..end);
        let firsts = [0, cached / 2].map(|first| first + head / attention.group() * width);
        let (query, scale) = (&vectors.row(token)[head * width..][..width], attention.scale() as f32 * LOG2_E);
        vectorized!(attend(output, query, firsts.map(|first| seen.columns(first..first + width)), scale));
    });
    Ok((from_vec(output, tokens, attention.outputs()), cache))
}
