//! The non-linearities of GPT-2 and Llama. Each forward pass overwrites its input with the slopes, so the backward
//! pass only multiplies.

use candle_core::{D, Result, Tensor, bail};
use girandole_runtime::Context;
use rayon::prelude::*;

use super::forms::{Forms, Hidden, Pullback, widen};
use crate::kernels::{in_parallel, multiply, rows_per_task, sigmoid, vectorized};

/// GELU in its tanh approximation, which transformers calls `gelu_new`.
pub struct Gelu;

impl Forms for Gelu {
    fn fused(&self, input: Hidden, _: &Context) -> Result<(Hidden, Pullback)> {
        // (1 + tanh u) / 2 is sigmoid(2u), and 2u is LINEAR * x + CUBIC * x³.
        const LINEAR: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
        const CUBIC: f32 = LINEAR * 0.044715;
        let (mut output, mut slopes, task) = (input.zeros(input.width), input.values, rows_per_task(1));
        slopes.par_chunks_mut(task).zip(output.values.par_chunks_mut(task)).for_each(|(xs, ys)| {
            vectorized!(for (x, y) in xs.iter_mut().zip(ys) {
                let (value, square) = (*x, *x * *x);
                let gate = sigmoid(value * (LINEAR + CUBIC * square));
                *y = value * gate;
                *x = gate + value * gate * (1.0 - gate) * (LINEAR + 3.0 * CUBIC * square);
            });
        });
        let pullback: Pullback = Box::new(move |mut gradient, _| {
            in_parallel(&mut gradient, &slopes, |gradient, slopes| vectorized!(multiply(gradient, slopes)));
            Ok(gradient)
        });
        Ok((output, pullback))
    }

    fn composed(&self, input: &Tensor, _: &Context) -> Result<Tensor> {
        widen(input)?.gelu()?.to_dtype(input.dtype())
    }
}

/// `silu(gate) * up`, where each input vector is `gate` and then `up`. It halves the width.
pub struct SwiGlu;

fn half(width: usize) -> Result<usize> {
    if width % 2 == 1 {
        bail!("SwiGLU takes vectors of even width, but got {width}");
    }
    Ok(width / 2)
}

impl Forms for SwiGlu {
    fn fused(&self, input: Hidden, _: &Context) -> Result<(Hidden, Pullback)> {
        let width = half(input.width)?;
        let (mut output, mut slopes, task) = (input.zeros(width), input.values, rows_per_task(width) * width);
        slopes.par_chunks_mut(2 * task).zip(output.values.par_chunks_mut(task)).for_each(|(xs, ys)| {
            vectorized!(for (x, y) in xs.chunks_exact_mut(2 * width).zip(ys.chunks_exact_mut(width)) {
                let (gates, ups) = x.split_at_mut(width);
                for ((gate, up), y) in gates.iter_mut().zip(ups).zip(y) {
                    let open = sigmoid(*gate);
                    let silu = *gate * open;
                    (*y, *gate, *up) = (silu * *up, *up * (open + silu * (1.0 - open)), silu);
                }
            });
        });
        let pullback: Pullback = Box::new(move |gradient, _| {
            slopes.par_chunks_mut(2 * task).zip(gradient.par_chunks(task)).for_each(|(slopes, dys)| {
                vectorized!(for (slopes, dy) in slopes.chunks_exact_mut(2 * width).zip(dys.chunks_exact(width)) {
                    multiply(&mut slopes[..width], dy);
                    multiply(&mut slopes[width..], dy);
                });
            });
            Ok(slopes)
        });
        Ok((output, pullback))
    }

    fn composed(&self, input: &Tensor, _: &Context) -> Result<Tensor> {
        let (x, width) = (widen(input)?, half(input.dim(D::Minus1)?)?);
        (x.narrow(D::Minus1, 0, width)?.silu()? * x.narrow(D::Minus1, width, width)?)?.to_dtype(input.dtype())
    }
}
