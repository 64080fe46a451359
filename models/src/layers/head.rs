//! A language model's last layer: a norm, the map to logits, and the loss.

use candle_core::{Result, Tensor};
use girandole_kernels::{Buffer, NONE};
use girandole_runtime::operation::{Backward, Call, Hidden, Origin, Passes};
use girandole_runtime::{Activations, Context, Layer, Loss};

use super::cross_entropy::{read_targets, scalar};
use super::sequence::{apply, chain};
use super::{Linear, Norm};

pub(crate) struct Head {
    pub norm: Norm,
    pub linear: Linear,
    pub composed: bool,
}

impl Head {
    /// The summed loss of the scored positions and, if a backward pass will follow, the gradient of `hidden`.
    ///
    /// Only one block of logits exists at a time. The runtime starts the backward pass from this sum with a gradient
    /// of 1, so each block's gradients are taken at once. The weight's is therefore never put off.
    fn score(&self, hidden: &Buffer, targets: &[u32], call: &Call) -> Result<(Tensor, Option<Buffer>)> {
        let (kernels, linear) = (call.kernels, self.linear.bind(hidden, call)?);
        let scored: Vec<u32> = (0..targets.len() as u32).filter(|&token| targets[token as usize] != NONE).collect();
        let block = kernels.backend().logit_rows(scored.len(), self.linear.outputs() * hidden.dtype().size_in_bytes());

        let (mut total, mut gradient) = (None::<Tensor>, None::<Buffer>);
        for tokens in scored.chunks(block) {
            let is_whole = tokens.len() == targets.len();
            let input = if is_whole { hidden.clone() } else { kernels.gather(hidden, tokens)? };
            let targets: Vec<u32> = tokens.iter().map(|&token| targets[token as usize]).collect();
            let (loss, slopes) = linear.cross_entropy(&input, &targets)?;
            total = Some(total.map_or(Ok(loss.clone()), |total| total + loss)?);
            if call.context.needs_gradients() {
                linear.add_weight_gradients(Some(&input), &slopes)?;
                let part = linear.input_gradient(&slopes)?;
                gradient = Some(match gradient {
                    _ if is_whole => part,
                    Some(gradient) => kernels.scatter(gradient, tokens, &part)?,
                    None => kernels.scatter(hidden.zeros_like()?, tokens, &part)?,
                });
            }
        }
        let zero = || Tensor::zeros((), candle_core::DType::F32, &hidden.device());
        Ok((total.map_or_else(zero, Ok)?, gradient))
    }
}

impl Passes for Head {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        chain([&self.norm as &dyn Passes, &self.linear].into_iter(), input, call)
    }

    fn is_trainable(&self) -> bool {
        self.norm.is_trainable() || self.linear.is_trainable()
    }
}

impl Layer for Head {
    fn run(&self, input: Activations, context: &Context) -> Result<Activations> {
        let mut input = input.single()?.clone();
        if context.earlier_positions().is_some() {
            input = input.narrow(1, input.dim(1)? - 1, 1)?;
        }
        Ok(apply(self, &input, self.composed, context)?.into())
    }

    fn run_with_loss(&self, input: Activations, labels: &Activations, context: &Context) -> Result<Loss> {
        let input = input.single()?;
        let (call, values) = (Call::on(input, self.composed, context)?, Buffer::of(input)?);
        let targets = read_targets(labels.single()?, input, self.linear.outputs(), &call)?;
        let (hidden, norm_backward) = self.norm.forward(Hidden::new(values.clone(), Origin::Unsaved), &call)?;
        let (sum, gradient) = self.score(&hidden.into_values(&call)?, &targets, &call)?;
        let (gradient, shape) = (gradient.map(|gradient| context.save(gradient)), input.shape().clone());
        let sum = context.attach(input, scalar(&sum)?, self.is_trainable(), move |_, deferred| {
            let gradient = gradient.map_or_else(|| values.zeros_like(), |saved| Ok(saved.into_buffer()))?;
            norm_backward(gradient.into(), deferred)?.values.into_tensor(shape).map(Some)
        })?;
        Loss::new(sum, targets.iter().filter(|&&target| target != NONE).count() as f64)
    }
}
