//! The non-linearities. Each saves its input, and rebuilds its output for the weight gradient that follows it.

use candle_core::{Result, bail};
use girandole_kernels::Activation;
use girandole_runtime::operation::{Backward, Call, Hidden, Origin, Passes};

/// GELU in its tanh approximation, which transformers calls `gelu_new`.
pub struct Gelu;

impl Passes for Gelu {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        Activate(Activation::Gelu).forward(input, call)
    }
}

/// `silu(gate) * up`, where each input vector is `gate` and then `up`. It halves the width.
pub struct SwiGlu;

impl Passes for SwiGlu {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        Activate(Activation::SwiGlu).forward(input, call)
    }
}

pub(crate) struct Activate(pub Activation);

impl Passes for Activate {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        let (activation, kernels) = (self.0, call.kernels);
        if activation == Activation::SwiGlu && input.width() % 2 == 1 {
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
}
