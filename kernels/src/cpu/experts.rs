//! Grouped products. A task is one expert, whose vectors and matrix then stay in the cache.

use std::borrow::Cow;
use std::ops::Range;

use candle_core::Result;
use rayon::prelude::*;

use super::element::{from_vec, read, write};
use super::math::{add, convert, rows_per_task};
use super::memory::unset;
use super::simd::vectorized;
use super::{Element, Matrix, Mode, Output, add_products, product};
use crate::experts::indices;
use crate::{Buffer, Grouped, Routed, Routing, Sum};

/// The vectors of some slots, out of those of `input`.
fn of_slots<'a, T: Element>(input: Routed, all: &'a [T], tokens: &[u32], slots: Range<usize>) -> Cow<'a, [T]> {
    let width = input.values().width();
    let Routed::ByToken(_) = input else { return all[slots.start * width..slots.end * width].into() };
    let mut own = Vec::with_capacity(slots.len() * width);
    tokens[slots].iter().for_each(|&token| own.extend_from_slice(&all[token as usize * width..][..width]));
    own.into()
}

pub(super) fn multiply<T: Element>(
    onto: Option<Buffer>,
    input: Routed,
    map: &Grouped,
    routing: &Routing,
) -> Result<Buffer> {
    let (mode, size) = (if onto.is_some() { Mode::Add } else { Mode::Set }, map.inputs * map.outputs);
    let mut output =
        onto.unwrap_or_else(|| from_vec(unset::<T>(routing.count() * map.outputs), routing.count(), map.outputs));
    let (all, tokens, mut rest) = (read::<T>(input.values())?, indices(&routing.tokens)?, write::<T>(&mut output)?);
    let with_output = |(expert, slots): (usize, Range<usize>)| {
        Some((expert, rest.split_off_mut(..slots.len() * map.outputs).filter(|own| !own.is_empty())?, slots))
    };
    let tasks: Vec<_> = routing.groups()?.into_iter().enumerate().filter_map(with_output).collect();
    tasks.into_par_iter().with_max_len(1).try_for_each(|(expert, out, slots)| {
        let (x, elements) = (of_slots(input, &all, &tokens, slots), expert * size..(expert + 1) * size);
        let mut apply = |matrix: &[T]| {
            let stored = Matrix::new(matrix, map.width());
            let matrix = if map.inputs_first { stored } else { stored.t() };
            product(Output::new(out, map.outputs), Matrix::new(&x, map.inputs), matrix, mode);
        };
        match map.packed {
            Some(packed) => packed.part(&map.weight, elements).map(|matrix| apply(&matrix)),
            None => read::<T>(&map.weight).map(|all| apply(&all[elements])),
        }
    })?;
    Ok(output)
}

pub(super) fn add_gradient<T: Element>(left: Routed, right: Routed, routing: &Routing, sum: &mut Sum) -> Result<()> {
    let (lefts, rights, tokens) = (read::<T>(left.values())?, read::<T>(right.values())?, indices(&routing.tokens)?);
    let (height, width, groups) = (left.values().width(), right.values().width(), routing.groups()?);
    add_products(sum, |sums, mode| {
        sums.par_chunks_mut(height * width).zip(groups).with_max_len(1).for_each(|(sum, slots)| {
            if !slots.is_empty() {
                let (a, b) = (of_slots(left, &lefts, &tokens, slots.clone()), of_slots(right, &rights, &tokens, slots));
                product(Output::new(sum, width), Matrix::new(&a, height).t(), Matrix::new(&b, width), mode);
            } else if mode == Mode::Set {
                sum.fill(0.0);
            }
        });
    })
}

pub(super) fn collect<T: Element>(values: &Buffer, routing: &Routing) -> Result<Buffer> {
    let (width, chosen, slots) = (values.width(), routing.router.chosen, indices(&routing.slots)?);
    let (all, task, mut output) = (read::<T>(values)?, rows_per_task(width), unset::<T>(routing.slots.rows() * width));
    let all = Matrix::new(&all, width);
    output.par_chunks_mut(task * width).zip(slots.par_chunks(task * chosen)).for_each(|(outputs, slots)| {
        let mut total = vec![0f32; width];
        vectorized!(for (output, slots) in outputs.chunks_exact_mut(width).zip(slots.chunks_exact(chosen)) {
            convert(&mut total, all.row(slots[0] as usize));
            for &slot in &slots[1..] {
                add(&mut total, all.row(slot as usize));
            }
            convert(output, &total);
        });
    });
    Ok(from_vec(output, routing.slots.rows(), width))
}
