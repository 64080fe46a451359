//! The non-linearities. Each saves its input, and rebuilds its output for the weight gradient that follows it.

use candle_core::{Result, bail};
use girandole_kernels::Activation;
use girandole_runtime::Slicing;
use girandole_runtime::operation::{Backward, Call, Hidden, Kept, Operation, OperationCost, Origin, Sizes, Vectors};

/// GELU in its tanh approximation, which transformers calls `gelu_new`.
pub struct Gelu;

impl Operation for Gelu {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        Activate(Activation::Gelu).forward(input, call)
    }

    fn cost(&self, input: Vectors, sizes: &Sizes) -> OperationCost {
        Activate(Activation::Gelu).cost(input, sizes)
    }

    fn slicing(&self) -> Slicing {
        Slicing::PerToken
    }
}

/// `silu(gate) * up`, where each input vector is `gate` and then `up`. It halves the width.
pub struct SwiGlu;

impl Operation for SwiGlu {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        Activate(Activation::SwiGlu).forward(input, call)
    }

    fn cost(&self, input: Vectors, sizes: &Sizes) -> OperationCost {
        Activate(Activation::SwiGlu).cost(input, sizes)
    }

    fn slicing(&self) -> Slicing {
        Slicing::PerToken
    }
}

pub(crate) struct Activate(pub Activation);

impl Operation for Activate {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        let (activation, kernels) = (self.0, call.kernels);
        if activation.is_gated() && input.width() % 2 == 1 {
            bail!("SwiGLU takes vectors of even width, but got {}", input.width());
        }
        let input = call.context.save(input.into_values(call)?);
        let output = kernels.activate(input.buffer(), activation)?;
        let backward: Backward = Box::new(move |gradient, deferred| {
            let (input_gradient, output) =
                kernels.activate_backward(input.into_buffer(), gradient.values, activation)?;
            gradient.waiting.map_or(Ok(()), |waiting| waiting(deferred.save(output), deferred))?;
            Ok(input_gradient.into())
        });
        Ok((Hidden::new(output, Origin::Rebuilt), backward))
    }

    fn cost(&self, input: Vectors, sizes: &Sizes) -> OperationCost {
        let width = self.0.outputs(input.width);
        let temporaries = |copies| sizes.target.backend.temporaries(copies, sizes.microbatch.tokens * width as f64);
        // The backward pass overwrites the input with its gradient, and the output's gradient with the output.
        OperationCost {
            saved: input.to_save(sizes),
            forward_workspace: sizes.vectors(width) + temporaries(3.0),
            backward_workspace: sizes.vectors(input.width) - input.to_save(sizes) + temporaries(11.0),
            ..OperationCost::of(Vectors { width, kept: Kept::Rebuilt })
        }
    }

    fn slicing(&self) -> Slicing {
        Slicing::PerToken
    }
}
