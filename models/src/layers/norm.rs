//! Layer normalisation and its root-mean-square variant. candle's own cut the graph.

use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};
use girandole_kernels::{self as kernels, Backend, Buffer, COMPOSED, Kernels, NormExtras};
use girandole_runtime::operation::{
    Backward, Call, Fork, Hidden, HiddenGradient, Join, Kept, Operation, OperationCost, Origin, Sizes, Vectors,
};
use girandole_runtime::{Deferred, Gradient, Saved, Slicing};

use super::weights::with_sum;

/// Normalises each vector, then scales it by a learned `weight`.
pub struct Norm {
    weight: Tensor,
    /// Layer norm has a bias and subtracts the mean. RMS norm does neither.
    bias: Option<Tensor>,
    /// Added to the weight.
    offset: f64,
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
        Self::offset_rms(width, 0.0, epsilon, vb)
    }

    /// RMS norm that scales by `offset + weight`, as Gemma's does with an offset of 1.
    pub fn offset_rms(width: usize, offset: f64, epsilon: f64, vb: VarBuilder) -> Result<Self> {
        Ok(Self { weight: vb.get_with_hints(width, "weight", Init::Const(1.0 - offset))?, bias: None, offset, epsilon })
    }

    /// The output, and what the backward pass needs, which includes the input.
    fn normalise(&self, input: Hidden, call: &Call) -> Result<(Hidden, NormBackward)> {
        input.expect_width(self.weight.elem_count(), "a norm")?;
        let (input, addend) = input.into_terms();
        // Only the composed kernels take weights of another dtype.
        let kernels = if input.dtype() == self.weight.dtype() { call.kernels } else { COMPOSED };
        let bias = self.bias.as_ref().map(Buffer::of).transpose()?;
        let norm =
            kernels::Norm { weight: Buffer::of(&self.weight)?, bias, offset: self.offset, epsilon: self.epsilon };
        let (input, output) = kernels.norm(input, addend.as_ref(), &norm)?;
        let backward = NormBackward {
            kernels,
            norm,
            input: call.context.save(input),
            weight_sum: call.context.gradient(&self.weight),
            bias_sum: self.bias.as_ref().and_then(|bias| call.context.gradient(bias)),
        };
        Ok((Hidden::new(output, Origin::Rebuilt), backward))
    }
}

struct NormBackward {
    kernels: &'static dyn Kernels,
    norm: kernels::Norm,
    input: Saved,
    weight_sum: Option<Gradient>,
    bias_sum: Option<Gradient>,
}

impl NormBackward {
    /// The input's gradient, plus `addend`. The norm's own weight gradients are cheap, and putting them off would hold
    /// two more buffers.
    fn run(self, gradient: HiddenGradient, addend: Option<&Buffer>, deferred: &Deferred) -> Result<HiddenGradient> {
        let HiddenGradient { values, waiting } = gradient;
        let (input_gradient, output) = with_sum(self.weight_sum.as_ref(), |weight_sum| {
            with_sum(self.bias_sum.as_ref(), |bias_sum| {
                let extras = NormExtras { addend, weight_sum, bias_sum, rebuild: waiting.is_some() };
                self.kernels.norm_backward(self.input.buffer(), values, &self.norm, extras)
            })
        })?;
        drop(self);
        waiting.zip(output).map_or(Ok(()), |(waiting, output)| waiting(deferred.save(output), deferred))?;
        Ok(input_gradient.into())
    }
}

impl Operation for Norm {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        let (output, backward) = self.normalise(input, call)?;
        Ok((output, Box::new(|gradient, deferred| backward.run(gradient, None, deferred))))
    }

    fn cost(&self, input: Vectors, sizes: &Sizes) -> OperationCost {
        let (width, backend) = (self.weight.elem_count(), sizes.target.backend);
        let sums = if self.bias.is_some() && backend == Backend::Cuda { 2.0 } else { 1.0 };
        OperationCost {
            saved: Vectors { width, ..input }.to_save(sizes),
            forward_workspace: sizes.vectors(width),
            backward_workspace: sums * backend.norm_workspace(sizes.microbatch.tokens * width as f64),
            rebuilding_workspace: sizes.vectors(width),
            ..OperationCost::of(Vectors { width, kept: Kept::Rebuilt })
        }
    }

    fn is_trainable(&self) -> bool {
        self.weight.is_variable() || self.bias.as_ref().is_some_and(Tensor::is_variable)
    }

    fn as_fork(&self) -> Option<&dyn Fork> {
        Some(self)
    }

    fn slicing(&self) -> Slicing {
        Slicing::PerToken
    }
}

impl Fork for Norm {
    fn fork(&self, input: Hidden, call: &Call) -> Result<(Hidden, Buffer, Join)> {
        let (output, backward) = self.normalise(input, call)?;
        let skipped = backward.input.buffer().clone();
        Ok((output, skipped, Box::new(|gradient, skipped, deferred| backward.run(gradient, Some(skipped), deferred))))
    }
}
