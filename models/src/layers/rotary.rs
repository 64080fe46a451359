//! Rotary position embedding. candle's fused one cuts the graph.

use std::cell::RefCell;
use std::sync::Arc;

use candle_core::{D, Result, Tensor, bail};
use girandole_runtime::Context;
use rayon::prelude::*;

use super::forms::{Forms, Hidden, Pullback, extent, widen};
use crate::kernels::vectorized;

/// Turns the leading heads of each vector by angles that grow with its position, and leaves the rest alone.
///
/// Element `i` of a head is paired with element `i + half`, as in transformers' Llama.
pub struct Rotary {
    heads: usize,
    frequencies: Vec<f32>,
    /// For each position so far, the cosines and then the sines.
    table: RefCell<Arc<Vec<f32>>>,
    on_device: RefCell<Option<Tensor>>,
}

impl Rotary {
    /// Turns `heads` heads, the queries and then the keys, each twice as wide as `frequencies` is long.
    pub fn new(heads: usize, frequencies: Vec<f32>) -> Result<Self> {
        if heads == 0 || frequencies.is_empty() {
            bail!("a rotary embedding needs at least one head and one frequency");
        }
        Ok(Self { heads, frequencies, table: RefCell::default(), on_device: RefCell::default() })
    }

    fn table(&self, length: usize, width: usize) -> Result<Arc<Vec<f32>>> {
        let head = 2 * self.frequencies.len();
        if width < self.heads * head {
            bail!("a rotary embedding of {} heads of {head} got vectors of width {width}", self.heads);
        }
        let mut table = self.table.borrow_mut();
        for position in table.len() / head..length {
            let angles = self.frequencies.iter().map(|frequency| position as f32 * frequency);
            Arc::make_mut(&mut table).extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)));
        }
        Ok(table.clone())
    }
}

impl Forms for Rotary {
    fn fused(&self, mut hidden: Hidden, _: &Context) -> Result<(Hidden, Pullback)> {
        let (heads, half, Hidden { length, width, .. }) = (self.heads, self.frequencies.len(), &hidden);
        let (length, width, table) = (*length, *width, self.table(*length, *width)?);
        let turn = move |mut values: Vec<f32>, direction: f32| {
            values.par_chunks_mut(length * width).for_each(|sequence| {
                vectorized!(
                    for (vector, angles) in sequence.chunks_exact_mut(width).zip(table.chunks_exact(2 * half)) {
                        let (cosines, sines) = angles.split_at(half);
                        for head in vector.chunks_exact_mut(2 * half).take(heads) {
                            let (firsts, seconds) = head.split_at_mut(half);
                            for (((x, y), cos), sin) in firsts.iter_mut().zip(seconds).zip(cosines).zip(sines) {
                                (*x, *y) = (*x * cos - *y * sin * direction, *y * cos + *x * sin * direction);
                            }
                        }
                    }
                );
            });
            values
        };
        hidden.values = turn(hidden.values, 1.0);
        Ok((hidden, Box::new(move |gradient, _| Ok(turn(gradient, -1.0)))))
    }

    fn composed(&self, input: &Tensor, _: &Context) -> Result<Tensor> {
        let (rows, length, width) = extent(input)?;
        let (half, table) = (self.frequencies.len(), self.table(length, width)?);
        let x = widen(input)?.reshape((rows, length, width))?;
        let angles = match self.on_device.take().filter(|angles| angles.elem_count() == table.len()) {
            Some(angles) => angles,
            None => Tensor::from_slice(&table, (table.len() / (2 * half), 1, 2 * half), input.device())?,
        };
        self.on_device.replace(Some(angles.clone()));
        let halves =
            |x: &Tensor| Ok::<_, candle_core::Error>((x.narrow(D::Minus1, 0, half)?, x.narrow(D::Minus1, half, half)?));
        let (cos, sin) = halves(&angles.narrow(0, 0, length)?.to_dtype(x.dtype())?)?;

        let turned = self.heads * 2 * half;
        let (first, second) = halves(&x.narrow(2, 0, turned)?.reshape((rows, length, self.heads, 2 * half))?)?;
        let new_first = (first.broadcast_mul(&cos)? - second.broadcast_mul(&sin)?)?;
        let new_second = (second.broadcast_mul(&cos)? + first.broadcast_mul(&sin)?)?;
        let mut parts = vec![Tensor::cat(&[new_first, new_second], 3)?.reshape((rows, length, turned))?];
        if turned < width {
            parts.push(x.narrow(2, turned, width - turned)?.contiguous()?);
        }
        Tensor::cat(&parts, 2)?.reshape(input.shape())?.to_dtype(input.dtype())
    }
}
