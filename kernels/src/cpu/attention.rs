//! Attention over a microbatch. A task is one query head of one row.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use candle_core::Result;
use rayon::prelude::*;

use super::attention_head::{Head, Vectors};
use super::element::{change_in_place, from_vec, read, read_wide, write};
use super::math::{add, convert, rows_per_task};
use super::memory::unset;
use super::simd::vectorized;
use super::{Element, Matrix, change_rows, decode};
use crate::{Attended, Attention, Buffer, Cache, Rows, Sum};

/// Calls `work` on each head of each row, with the row's tokens. The results are in that order.
fn for_each_head<T: Element, R: Send>(
    input: &Buffer,
    attention: &Attention,
    rows: &Rows,
    cached: Option<&Buffer>,
    work: impl Fn(&Head, Range<usize>) -> R + Sync,
) -> Result<Vec<R>> {
    let Attention { heads, key_heads, head_width, mask, .. } = *attention;
    let (input, cached, spans) = (read::<T>(input)?, cached.map(read::<T>).transpose()?, Vec::from_iter(rows.spans()));
    let (input, channels) = (Matrix::new(&input, attention.inputs()), mask.map(|mask| mask.channels(rows.end())));
    let run = |task: usize| {
        let ((place, tokens), index) = (spans[task / heads].clone(), task % heads);
        let own = input.rows(tokens.clone());
        let (start, seen, keys_and_values) = match cached.as_ref().filter(|_| task < heads) {
            Some(all) => {
                let seen = attention.seen_by(rows.first_positions());
                (rows.first_positions().start, seen.clone(), Matrix::new(all, attention.keys_and_values()).rows(seen))
            }
            None => (0, 0..tokens.len(), own.columns(attention.outputs()..attention.inputs())),
        };
        let key_head = index / attention.group();
        let [queries, keys, values] =
            [(own, index), (keys_and_values, key_head), (keys_and_values, key_heads + key_head)]
                .map(|(all, head)| Vectors::copy_of(all.columns(head * head_width..(head + 1) * head_width)));
        let channels = channels.as_ref().map_or(&[][..], |all| &all[seen.clone()]);
        let (earlier, length) = (start - seen.start, tokens.len());
        work(&Head { attention, place, index, start, earlier, length, queries, keys, values, channels }, tokens)
    };
    Ok((0..spans.len() * heads).into_par_iter().with_max_len(1).map(run).collect())
}

/// A buffer whose rows `fill` writes whole, given the results of the token's row and the token's position.
pub(super) fn assemble<T: Element, R: Sync>(
    results: &[R],
    rows: &Rows,
    width: usize,
    fill: impl Fn(&mut [T], &[R], usize) + Sync,
) -> Buffer {
    let (mut values, task) = (unset::<T>(rows.tokens() * width), rows_per_task(width));
    let (mut rest, heads) = (&mut values[..], results.len() / rows.count());
    for ((_, tokens), results) in rows.spans().zip(results.chunks(heads)) {
        let own = rest.split_off_mut(..tokens.len() * width).expect("the rows add up to the tokens");
        own.par_chunks_mut(task * width).enumerate().for_each(|(index, vectors)| {
            vectorized!(for (position, vector) in (index * task..).zip(vectors.chunks_exact_mut(width)) {
                fill(vector, results, position);
            });
        });
    }
    from_vec(values, rows.tokens(), width)
}

/// Puts the first row's keys and values into the cache, and returns all that it holds.
fn store<T: Element>(input: &Buffer, attention: &Attention, rows: &Rows, cache: &mut Cache) -> Result<Buffer> {
    let (input, Range { start, end }, width) = (read::<T>(input)?, rows.first_positions(), attention.keys_and_values());
    change_in_place(&cache.keys_and_values, |all: &mut [T]| {
        let pairs = all[start * width..end * width].chunks_exact_mut(width).zip(input.chunks_exact(attention.inputs()));
        pairs.for_each(|(to, token)| to.copy_from_slice(&token[attention.outputs()..]));
    })?;
    Buffer::of(&cache.keys_and_values)
}

pub(super) fn forward<T: Element>(
    input: &Buffer,
    attention: &Attention,
    rows: &Rows,
    cache: Option<&mut Cache>,
) -> Result<Attended> {
    let cached = cache.map(|cache| store::<T>(input, attention, rows, cache)).transpose()?;
    if let Some(all) = cached.as_ref().filter(|_| rows.tokens() == 1 && attention.mask.is_none()) {
        let all = read::<T>(all)?;
        let so_far = Matrix::new(&all, attention.keys_and_values()).rows(0..rows.first_positions().end);
        return Ok(decode::attention(&read::<T>(input)?, so_far, attention));
    }
    let results = for_each_head::<T, _>(input, attention, rows, cached.as_ref(), |head, _| head.forward())?;
    let output = assemble::<T, _>(
        &results,
        rows,
        attention.outputs(),
        #[inline(always)]
        |vector, heads, position| {
            for (to, (output, _)) in vector.chunks_exact_mut(attention.head_width).zip(heads) {
                convert(to, output.row(position));
            }
        },
    );
    let log_sums = assemble(&results, rows, attention.heads, |vector: &mut [f32], heads, position| {
        vector.iter_mut().zip(heads).for_each(|(to, (_, log_sums))| *to = log_sums[position]);
    });
    Ok(Attended { output, log_sums })
}

pub(super) fn backward<T: Element>(
    input: &Buffer,
    attended: &Attended,
    gradient: &Buffer,
    attention: &Attention,
    rows: &Rows,
    cache: Option<&mut Cache>,
) -> Result<Buffer> {
    let Attention { heads, key_heads, head_width: width, .. } = *attention;
    let (output, gradient, log_sums) = (read::<T>(&attended.output)?, read::<T>(gradient)?, read(&attended.log_sums)?);
    let [output, gradient] = [&output, &gradient].map(|values| Matrix::new(values, attention.outputs()));
    let log_sums = Matrix::new(&log_sums, heads);
    let cached = cache.as_ref().map(|cache| Buffer::of(&cache.keys_and_values)).transpose()?;
    let results = for_each_head::<T, _>(input, attention, rows, cached.as_ref(), |head, tokens| {
        let columns = head.index * width..(head.index + 1) * width;
        let own = |matrix: Matrix<T>| Vectors::copy_of(matrix.rows(tokens.clone()).columns(columns.clone()));
        head.backward(&own(output), &own(gradient), log_sums.rows(tokens.clone()).columns(head.index..head.index + 1))
    })?;
    let mut found = assemble::<T, _>(
        &results,
        rows,
        attention.inputs(),
        #[inline(always)]
        |vector, results, position| {
            vector[attention.outputs()..].fill(T::narrow(0.0));
            for (index, [d_queries, d_keys, d_values]) in results.iter().enumerate() {
                let key_head = heads + index / attention.group();
                convert(&mut vector[index * width..], d_queries.row(position));
                add(&mut vector[key_head * width..], d_keys.row(position));
                add(&mut vector[(key_head + key_heads) * width..], d_values.row(position));
            }
        },
    );
    if let Some(cache) = cache {
        change_in_place(&cache.gradients()?, |sums: &mut [f32]| {
            add_to_cache(sums, &results[..heads], attention, rows);
            let (stored, Range { start, end }) = (attention.keys_and_values(), rows.first_positions());
            let tokens = write::<T>(&mut found)?.chunks_exact_mut(attention.inputs());
            let pairs = tokens.zip(sums[start * stored..end * stored].chunks_exact(stored));
            vectorized!(for (token, sum) in pairs {
                convert(&mut token[attention.outputs()..], sum);
            });
            Ok::<_, candle_core::Error>(())
        })??;
    }
    Ok(found)
}

/// Adds what each head of a slice has found for the keys and values that it saw.
fn add_to_cache(sums: &mut [f32], heads: &[[Vectors; 3]], attention: &Attention, rows: &Rows) {
    let (seen, stored) = (attention.seen_by(rows.first_positions()), attention.keys_and_values());
    let (sums, task) = (&mut sums[seen.start * stored..seen.end * stored], rows_per_task(stored));
    sums.par_chunks_mut(task * stored).enumerate().for_each(|(piece, sums)| {
        vectorized!(for (key, sum) in (piece * task..).zip(sums.chunks_exact_mut(stored)) {
            for (index, [_, d_keys, d_values]) in heads.iter().enumerate() {
                let column = index / attention.group() * attention.head_width;
                add(&mut sum[column..], d_keys.row(key));
                add(&mut sum[stored / 2 + column..], d_values.row(key));
            }
        });
    });
}

pub(super) fn add_sinks<T: Element>(Attended { output, mut log_sums }: Attended, sinks: &Buffer) -> Result<Attended> {
    let (sinks, mut kept) = (read_wide::<T>(sinks)?, Vec::with_capacity(log_sums.count()));
    for (log_sum, sink) in write::<f32>(&mut log_sums)?.iter_mut().zip(sinks.iter().cycle()) {
        let (before, sink) = (*log_sum, sink * LOG2_E);
        *log_sum = before.max(sink) + (-(before - sink).abs()).exp2().ln_1p() * LOG2_E;
        kept.push((before - *log_sum).exp2());
    }
    let width = output.width() / sinks.len();
    let output = change_rows::<T>(
        output,
        #[inline(always)]
        |token, heads| {
            for (head, kept) in heads.chunks_exact_mut(width).zip(&kept[token * sinks.len()..]) {
                head.iter_mut().for_each(|value| *value = T::narrow(value.widen() * kept));
            }
        },
    )?;
    Ok(Attended { output, log_sums })
}

pub(super) fn add_sinks_gradient<T: Element>(
    attended: &Attended,
    gradient: &Buffer,
    sinks: &Buffer,
    sum: &mut Sum,
) -> Result<()> {
    let (sinks, width) = (read_wide::<T>(sinks)?, gradient.width() / sinks.width());
    let (output, gradient, log_sums) =
        (read::<T>(&attended.output)?, read::<T>(gradient)?, read::<f32>(&attended.log_sums)?);
    let heads = output.chunks_exact(width).zip(gradient.chunks_exact(width)).zip(log_sums.iter());
    change_in_place::<f32, _>(sum.or_zeros()?, |sum| {
        for (head, ((output, gradient), log_sum)) in (0..sinks.len()).cycle().zip(heads) {
            let mean: f32 = output.iter().zip(gradient).map(|(y, dy)| y.widen() * dy.widen()).sum();
            sum[head] -= (sinks[head] * LOG2_E - log_sum).exp2() * mean;
        }
    })
}
