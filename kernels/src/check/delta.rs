//! The kernels of DeltaNet.

use candle_core::{DType, Result, Tensor};

use super::runner::Runner;
use crate::{Buffer, DeltaHeads, DeltaRule};

impl Runner<'_> {
    pub fn delta_net(&mut self, shape: &DeltaHeads) -> Result<()> {
        self.convolution(shape)?;
        // Keys are about 1 long, as in a model. Some heads forget within a token, and others remember a whole row.
        let (all, keys) = (self.on_host((self.tokens, shape.inputs()), DType::F32)?, shape.keys());
        let short = (all.narrow(1, keys, keys)? * (0.75 / shape.key_width as f64).sqrt())?.clamp(-0.7, 0.7)?;
        let parts = [all.narrow(1, 0, keys)?, short, all.narrow(1, 2 * keys, shape.inputs() - 2 * keys)?];
        let log_rates = Tensor::from_iter([-5f32, 1.0, -2.0].into_iter().cycle().take(shape.heads), all.device())?;
        let moved = |tensor: Tensor| Buffer::of(&tensor.to_dtype(self.dtype)?.contiguous()?.to_device(self.device)?);
        let (x, log_rates) = (moved(Tensor::cat(&parts, 1)?)?, moved(log_rates)?);
        let rule = DeltaRule { shape: *shape, log_rates, biases: self.buffer(1, shape.heads)? };

        let (is_slice, state) =
            (!self.key.bits().is_multiple_of(4), (shape.heads * shape.key_width, shape.value_width));
        let mut given = || is_slice.then(|| Buffer::of(&self.tensor(state, DType::F32)?)).transpose();
        let (first, of_last, dy) = (given()?, given()?, self.buffer(self.tokens, shape.outputs())?);
        let found = self.kernels.delta_rule(&x, &rule, &self.rows, first.as_ref())?;
        [&found.output, &found.last].into_iter().try_for_each(|result| self.keep("the delta rule", result))?;
        let found = self.kernels.delta_rule_backward(&x, &found.states, &dy, &rule, &self.rows, of_last.as_ref())?;
        let all = found.input.to_tensor()?;
        let vectors =
            [(0, keys), (keys, keys), (2 * keys, shape.outputs())].map(|(at, width)| all.narrow(1, at, width));
        for result in vectors.into_iter().chain([found.first.to_tensor()]) {
            self.keep_tensor("the delta rule's gradient", &result?)?;
        }
        // The gradients of `a` and of the rates are that of `g` times factors that span several orders of magnitude.
        let wide = |tensor: Tensor| tensor.to_dtype(DType::F32);
        let gates =
            |all: &Tensor, which: usize| wide(all.narrow(1, shape.vectors() + which * shape.heads, shape.heads)?);
        let powers = gates(&x.to_tensor()?, 1)?.broadcast_add(&wide(rule.biases.to_tensor()?)?)?.exp()?;
        let rates = wide(rule.log_rates.to_tensor()?)?.exp()?;
        let (slope, g) =
            ((&powers / (&powers + 1.0)?)?.broadcast_mul(&rates)?, (powers + 1.0)?.log()?.broadcast_mul(&rates)?);
        for result in [gates(&all, 0)?, (gates(&all, 1)? / slope)?, (wide(found.log_rates.to_tensor()?)? / g)?] {
            self.keep_tensor("the gradient of the delta rule's gates", &result.t()?)?;
        }
        Ok(())
    }

    fn convolution(&mut self, shape: &DeltaHeads) -> Result<()> {
        let taps = [4, 4, 3, 1][self.key.bits() as usize % 4];
        let (weight, mut sum) = (self.buffer(shape.vectors(), taps)?, self.sum((shape.vectors(), taps), taps == 4)?);
        let (x, dy) = (self.buffer(self.tokens, shape.inputs())?, self.buffer(self.tokens, shape.inputs())?);
        self.keep("a convolution", &self.kernels.convolve(&x, &weight, &self.rows)?)?;
        self.keep(
            "a convolution's gradient",
            &self.kernels.convolve_backward(&x, dy, &weight, &self.rows, Some(&mut sum))?,
        )?;
        self.keep_tensor("a convolution's weight gradient", sum.or_zeros()?)
    }
}
