//! Gates, and taking their columns out of a matrix.

use candle_core::Result;
use rayon::prelude::*;

use super::element::{from_vec, read, write};
use super::math::{change_together, convert, dot, rows_per_task, sigmoid};
use super::simd::vectorized;
use super::{Element, change_rows};
use crate::{Buffer, Columns, Gate};

pub(super) fn split<T: Element>(values: &Buffer, columns: &Columns) -> Result<[Buffer; 2]> {
    let (widths, runs) = ([columns.width(), values.width() - columns.width()], columns.runs(values.width()));
    let mut parts = widths.map(|width| Vec::with_capacity(values.rows() * width));
    for row in read::<T>(values)?.chunks_exact(values.width()) {
        runs.iter().for_each(|(part, run)| parts[*part].extend_from_slice(&row[run.clone()]));
    }
    Ok([0, 1].map(|part| from_vec(std::mem::take(&mut parts[part]), values.rows(), widths[part])))
}

pub(super) fn merge<T: Element>([picked, rest]: [&Buffer; 2], columns: &Columns) -> Result<Buffer> {
    let (rows, width, parts) = (rest.rows(), picked.width() + rest.width(), [read::<T>(picked)?, read::<T>(rest)?]);
    let (runs, mut left, mut all) = (columns.runs(width), [&*parts[0], &*parts[1]], Vec::with_capacity(rows * width));
    for (part, run) in (0..rows).flat_map(|_| &runs) {
        all.extend_from_slice(left[*part].split_off(..run.len()).expect("the runs add up to the parts"));
    }
    Ok(from_vec(all, rows, width))
}

/// The value and the slope.
#[inline(always)]
fn opening(x: f32, gate: Gate) -> (f32, f32) {
    // A `match` would keep the loops around it from being vectorised.
    let (open, is_silu) = (sigmoid(x), matches!(gate, Gate::Silu));
    let (value, own_slope) = if is_silu { (x * open, open) } else { (open, 0.0) };
    if matches!(gate, Gate::Plain) { (x, 1.0) } else { (value, value.mul_add(1.0 - open, own_slope)) }
}

pub(super) fn forward<T: Element>(values: Buffer, gates: &Buffer, gate: Gate) -> Result<Buffer> {
    let (count, gates) = (gates.width(), read::<T>(gates)?);
    let gates = &*gates;
    change_rows::<T>(
        values,
        #[inline(always)]
        |row, values| {
            let (count, gate) = (count, gate);
            if count == 1 {
                let open = opening(gates[row].widen(), gate).0;
                return values.iter_mut().for_each(|value| *value = T::narrow(value.widen() * open));
            }
            for (value, own) in values.iter_mut().zip(&gates[row * count..]) {
                *value = T::narrow(value.widen() * opening(own.widen(), gate).0);
            }
        },
    )
}

/// The values' gradient takes the place of the output's, the gates' that of the gates, and the output that of the values.
pub(super) fn backward<T: Element>(
    mut values: Buffer,
    mut gates: Buffer,
    mut gradient: Buffer,
    gate: Gate,
) -> Result<[Buffer; 3]> {
    let (width, count, task) = (values.width(), gates.width(), rows_per_task(values.width()));
    let [xs, dys] = [write::<T>(&mut values)?, write::<T>(&mut gradient)?].map(|all| all.par_chunks_mut(task * width));
    (xs, dys, write::<T>(&mut gates)?.par_chunks_mut(task * count)).into_par_iter().for_each(|(xs, dys, gates)| {
        if count > 1 {
            return vectorized!(change_together(
                [xs, dys, gates],
                #[inline(always)]
                move |[value, given, own]| {
                    let (open, slope) = opening(own, gate);
                    [value * open, given * open, given * value * slope]
                }
            ));
        }
        let [mut wide_x, mut wide_dy] = [(); 2].map(|()| vec![0f32; width]);
        vectorized!(for ((x, dy), own) in xs.chunks_exact_mut(width).zip(dys.chunks_exact_mut(width)).zip(gates) {
            convert(&mut wide_x, x);
            convert(&mut wide_dy, dy);
            let (open, slope) = opening(own.widen(), gate);
            *own = T::narrow(dot(&wide_x, &wide_dy) * slope);
            for (x, dy) in x.iter_mut().zip(dy) {
                (*x, *dy) = (T::narrow(x.widen() * open), T::narrow(dy.widen() * open));
            }
        });
    });
    Ok([gradient, gates, values])
}
