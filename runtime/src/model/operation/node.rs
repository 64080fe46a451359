//! Operations as one node of candle's graph.

use candle_core::{Result, Tensor};
use girandole_kernels::Buffer;

use super::{Backward, Call, Hidden, Operation, Origin, in_reverse};
use crate::model::Context;

/// Runs an operation on a tensor of `[rows, .., width]`, as one node of candle's graph.
pub fn apply(operation: &dyn Operation, input: &Tensor, context: &Context) -> Result<Tensor> {
    Node::new(input)?.then(operation, context)?.finish(context)
}

/// Operations on a tensor, of one layer or of several, as one node of candle's graph. Between two nodes candle would
/// add each gradient to zeros, and a residual sum could not be left to the next norm.
pub(crate) struct Node<'a> {
    input: &'a Tensor,
    values: Buffer,
    hidden: Hidden,
    /// From the first operation that a gradient must reach.
    backwards: Vec<Backward>,
}

impl<'a> Node<'a> {
    pub fn new(input: &'a Tensor) -> Result<Self> {
        let values = Buffer::of(input)?;
        Ok(Self { input, hidden: Hidden::new(values.clone(), Origin::Unsaved), values, backwards: Vec::new() })
    }

    /// Runs one more operation.
    pub fn then(mut self, operation: &dyn Operation, context: &Context) -> Result<Self> {
        let (mut output, backward) = operation.forward(self.hidden, &Call::on(self.input, context)?)?;
        if context.is_training() && (self.input.track_op() || operation.is_trainable() || !self.backwards.is_empty()) {
            self.backwards.push(backward);
        }
        // The next operation cannot count on this one's backward pass.
        output.origin = Origin::Unsaved;
        Ok(Self { hidden: output, ..self })
    }

    /// Queues `job` as a weight gradient, when the backward pass reaches the operations so far.
    pub fn on_reaching(&mut self, job: impl FnOnce() -> Result<()> + Send + 'static) {
        if !self.backwards.is_empty() {
            self.backwards.push(Box::new(|gradient, deferred| deferred.push(job).map(|()| gradient)));
        }
    }

    /// The shape of the output so far.
    pub fn dims(&self) -> Vec<usize> {
        [&self.input.dims()[..self.input.rank() - 1], &[self.hidden.width()]].concat()
    }

    pub fn finish(self, context: &Context) -> Result<Tensor> {
        let (shape, Self { input, values, hidden, backwards }) = (self.dims().into(), self);
        let output = hidden.into_values(&Call::on(input, context)?)?;
        if output.is_same(&values) {
            return Ok(input.clone());
        }
        let (input_shape, has_weights) = (input.track_op().then(|| input.shape().clone()), !backwards.is_empty());
        context.attach(input, (output.into_storage()?, shape), has_weights, move |gradient, deferred| {
            let found = in_reverse(backwards)(Buffer::of(gradient)?.into(), deferred)?.values;
            input_shape.map(|shape| found.into_tensor(shape)).transpose()
        })
    }
}
