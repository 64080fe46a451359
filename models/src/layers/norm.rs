//! Layer normalisation and its root-mean-square variant. candle's own cut the graph.

use candle_core::{D, Result, Tensor};
use candle_nn::{Init, VarBuilder};
use girandole_runtime::Context;
use rayon::prelude::*;

use super::forms::{Forms, Hidden, Pullback, widen};
use crate::kernels::{add, dot, multiply, rows_per_task, sum, vectorized, with_values};

/// Normalises each vector, then scales it by a learned `weight`.
pub struct Norm {
    weight: Tensor,
    /// Layer norm has a bias and subtracts the mean. RMS norm does neither.
    bias: Option<Tensor>,
    epsilon: f64,
}

impl Norm {
    /// Layer norm, with a `weight` and a `bias`.
    pub fn layer(width: usize, epsilon: f64, vb: VarBuilder) -> Result<Self> {
        let bias = Some(vb.get_with_hints(width, "bias", Init::Const(0.0))?);
        Ok(Self { bias, ..Self::rms(width, epsilon, vb)? })
    }

    /// RMS norm, with a `weight`.
    pub fn rms(width: usize, epsilon: f64, vb: VarBuilder) -> Result<Self> {
        Ok(Self { weight: vb.get_with_hints(width, "weight", Init::Const(1.0))?, bias: None, epsilon })
    }
}

impl Forms for Norm {
    fn fused(&self, input: Hidden, context: &Context) -> Result<(Hidden, Pullback)> {
        input.expect_width(self.weight.elem_count(), "a norm")?;
        let (width, centred, epsilon) = (input.width, self.bias.is_some(), self.epsilon as f32);
        let (task, share) = (rows_per_task(width), 1.0 / width as f32);
        let weight = with_values(&self.weight, <[f32]>::to_vec)?;
        let bias = self.bias.as_ref().map_or(Ok(vec![0.0; width]), |bias| with_values(bias, <[f32]>::to_vec))?;
        let mut output = input.zeros(width);
        let mut scales = vec![0.0; input.rows * input.length];
        let mut normal = input.values;
        (normal.par_chunks_mut(task * width), output.values.par_chunks_mut(task * width), scales.par_chunks_mut(task))
            .into_par_iter()
            .for_each(|(xs, ys, scales)| {
                vectorized!(
                    for ((x, y), kept) in xs.chunks_exact_mut(width).zip(ys.chunks_exact_mut(width)).zip(scales) {
                        let mean = if centred { sum(x) * share } else { 0.0 };
                        for x in x.iter_mut() {
                            *x -= mean;
                        }
                        let scale = (dot(x, x) * share + epsilon).sqrt().recip();
                        for (((x, y), weight), bias) in x.iter_mut().zip(y).zip(&weight).zip(&bias) {
                            *x *= scale;
                            *y = *x * weight + bias;
                        }
                        *kept = scale;
                    }
                );
            });

        let weight_sum = context.gradient(&self.weight);
        let bias_sum = self.bias.as_ref().and_then(|bias| context.gradient(bias));
        let pullback: Pullback = Box::new(move |mut gradient, _| {
            // These two sums are cheap, and putting them off would hold two more buffers.
            if let Some(total) = weight_sum {
                total.add_in_place(|total| {
                    vectorized!(for (dy, x) in gradient.chunks_exact(width).zip(normal.chunks_exact(width)) {
                        for ((total, dy), x) in total.iter_mut().zip(dy).zip(x) {
                            *total += dy * x;
                        }
                    });
                })?;
            }
            if let Some(total) = bias_sum {
                total.add_in_place(|total| {
                    vectorized!(for dy in gradient.chunks_exact(width) {
                        add(total, dy);
                    });
                })?;
            }
            (gradient.par_chunks_mut(task * width), normal.par_chunks(task * width), scales.par_chunks(task))
                .into_par_iter()
                .for_each(|(dys, xs, scales)| {
                    vectorized!(for ((dy, x), &scale) in
                        dys.chunks_exact_mut(width).zip(xs.chunks_exact(width)).zip(scales)
                    {
                        multiply(dy, &weight);
                        let (mean, along) = (if centred { sum(dy) * share } else { 0.0 }, dot(dy, x) * share);
                        for (dy, x) in dy.iter_mut().zip(x) {
                            *dy = (*dy - mean - x * along) * scale;
                        }
                    });
                });
            Ok(gradient)
        });
        Ok((output, pullback))
    }

    fn composed(&self, input: &Tensor, _: &Context) -> Result<Tensor> {
        let mut x = widen(input)?;
        if self.bias.is_some() {
            x = x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?;
        }
        let spread = (x.sqr()?.mean_keepdim(D::Minus1)? + self.epsilon)?.sqrt()?;
        let mut y = x.broadcast_div(&spread)?.broadcast_mul(&widen(&self.weight)?)?;
        if let Some(bias) = &self.bias {
            y = y.broadcast_add(&widen(bias)?)?;
        }
        y.to_dtype(input.dtype())
    }

    fn is_trainable(&self) -> bool {
        self.weight.is_variable() || self.bias.as_ref().is_some_and(Tensor::is_variable)
    }
}
