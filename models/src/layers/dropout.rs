//! Dropout whose mask depends on the seed, the step, the layer, the row of the batch and the position, and on nothing
//! else: not on the microbatch, its padding or the device.

use candle_core::{DType, Result, Tensor, bail};
use girandole_runtime::{Context, Key};
use rayon::prelude::*;

use super::forms::{Forms, Hidden, Pullback, extent, widen};
use crate::kernels::{rows_per_task, vectorized};

/// Zeroes each element with a probability while training, and scales up the others.
#[derive(Clone, Copy)]
pub struct Dropout {
    probability: f64,
    name: Key,
}

impl Dropout {
    /// `name` tells apart the dropouts of one layer: two with the same name draw the same mask.
    pub fn new(probability: f64, name: &str) -> Result<Self> {
        if !(0.0..1.0).contains(&probability) {
            bail!("a dropout probability must be at least 0 and below 1, but it is {probability}");
        }
        Ok(Self { probability, name: Key::new(0).with_text(name) })
    }

    /// The mask for vectors of `width`, or `None` if nothing is to be dropped.
    pub(super) fn mask(&self, width: usize, context: &Context) -> Option<Mask> {
        (context.is_training() && self.probability > 0.0).then(|| {
            let key = context.key().with(self.name.bits());
            Mask {
                vectors: key.with(0),
                first_row: context.first_row(),
                channels: (0..width as u64).map(|channel| (key.with(1).with(channel).bits() >> 33) as u32).collect(),
                threshold: (self.probability * 2f64.powi(32)) as u32,
                scale: 1.0 / (1.0 - self.probability),
            }
        })
    }
}

/// An element is kept if `(factor * channel + offset) mod 2³²` reaches the threshold, where each vector has a random
/// factor and offset, and each channel a random number. This multiply-and-add hash makes any two elements all but
/// independent, and needs only operations that candle has on every device.
pub(super) struct Mask {
    vectors: Key,
    first_row: usize,
    channels: Vec<u32>,
    threshold: u32,
    scale: f64,
}

impl Mask {
    #[inline(always)]
    fn factor_and_offset(&self, row: usize, head: usize, position: usize) -> (u32, u32) {
        let bits = self.vectors.with((self.first_row + row) as u64).with(head as u64).with(position as u64).bits();
        ((bits >> 32) as u32 | 1, bits as u32)
    }

    /// Masks one vector, or the start of one.
    #[inline(always)]
    pub fn apply(&self, vector: &mut [f32], row: usize, head: usize, position: usize) {
        let (factor, offset) = self.factor_and_offset(row, head, position);
        let (threshold, scale) = (self.threshold, self.scale as f32);
        for (value, channel) in vector.iter_mut().zip(&self.channels) {
            *value *= if factor.wrapping_mul(*channel).wrapping_add(offset) >= threshold { scale } else { 0.0 };
        }
    }

    /// Masks a tensor that holds `[rows, heads, length, width]`, with a mask made on its device.
    pub fn apply_composed(&self, input: &Tensor, (rows, heads, length): (usize, usize, usize)) -> Result<Tensor> {
        let vectors = 0..rows * heads * length;
        let (factors, offsets): (Vec<u32>, Vec<u32>) =
            vectors.map(|i| self.factor_and_offset(i / length / heads, i / length % heads, i % length)).unzip();
        // Channels have 31 bits, so nothing overflows an i64, and the cast to u32 takes the remainder.
        let upload = |values: &[u32]| Tensor::from_iter(values.iter().map(|&x| i64::from(x)), input.device());
        let products = upload(&factors)?.unsqueeze(1)?.broadcast_mul(&upload(&self.channels)?)?;
        let hashes = products.broadcast_add(&upload(&offsets)?.unsqueeze(1)?)?.to_dtype(DType::U32)?;
        let x = widen(input)?;
        let mask = (hashes.ge(self.threshold)?.to_dtype(x.dtype())? * self.scale)?;
        (x * mask.reshape(input.shape())?)?.to_dtype(input.dtype())
    }

    fn apply_fused(&self, values: &mut [f32], length: usize) {
        let (width, task) = (self.channels.len(), rows_per_task(self.channels.len()));
        values.par_chunks_mut(task * width).enumerate().for_each(|(index, vectors)| {
            vectorized!(for (i, vector) in (index * task..).zip(vectors.chunks_exact_mut(width)) {
                self.apply(vector, i / length, 0, i % length);
            });
        });
    }
}

impl Forms for Dropout {
    fn fused(&self, mut hidden: Hidden, context: &Context) -> Result<(Hidden, Pullback)> {
        let (mask, length) = (self.mask(hidden.width, context), hidden.length);
        let apply = move |mut values: Vec<f32>| {
            mask.iter().for_each(|mask| mask.apply_fused(&mut values, length));
            values
        };
        hidden.values = apply(hidden.values);
        Ok((hidden, Box::new(move |gradient, _| Ok(apply(gradient)))))
    }

    fn composed(&self, input: &Tensor, context: &Context) -> Result<Tensor> {
        let (rows, length, width) = extent(input)?;
        self.mask(width, context).map_or(Ok(input.clone()), |mask| mask.apply_composed(input, (rows, 1, length)))
    }
}
