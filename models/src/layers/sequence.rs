//! A chain of operations that is one node of candle's graph.

use candle_core::{Result, Tensor};
use girandole_kernels::Buffer;
use girandole_runtime::operation::{
    Backward, Call, Fork, Hidden, Kept, Operation, OperationCost, Origin, Sizes, Vectors, apply, in_reverse,
};
use girandole_runtime::{Activations, Context, Layer, Slicing};

/// Operations run one after another, on a tensor of `[rows, .., width]`. It is a `Layer`, and can be nested.
///
/// The whole chain is one node of candle's graph, as are neighbouring layers of this type on one stage. Its operations
/// reuse each other's buffers.
#[derive(Default)]
#[must_use]
pub struct Sequence {
    operations: Vec<Box<dyn Operation>>,
    residual: bool,
}

impl Sequence {
    /// An empty chain.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty chain whose input is added to its output.
    pub fn residual() -> Self {
        Self { residual: true, ..Self::default() }
    }

    /// Appends an operation.
    pub fn then(mut self, operation: impl Operation + 'static) -> Self {
        self.operations.push(Box::new(operation));
        self
    }

    /// Runs the chain.
    pub fn apply(&self, input: &Tensor, context: &Context) -> Result<Tensor> {
        apply(self, input, context)
    }

    fn operations(&self) -> impl Iterator<Item = &dyn Operation> {
        self.operations.iter().map(|operation| &**operation)
    }

    fn forward_residual(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        let (kernels, skipped) = (call.kernels, input.into_values(call)?);
        let (output, backward) = chain(self.operations(), Hidden::new(skipped.clone(), Origin::Unsaved), call)?;
        let backward: Backward = Box::new(move |gradient, deferred| {
            let skipped = gradient.values.clone();
            Ok(kernels.add(backward(gradient, deferred)?.values, &skipped)?.into())
        });
        Ok((residual_sum(output, skipped, call)?, backward))
    }

    /// The norm adds up its input if that is a residual sum too, and adds the skipped gradient to its own.
    fn forward_residual_from(&self, norm: &dyn Fork, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        let (normalised, skipped, join) = norm.fork(input, call)?;
        let (output, backward) = chain(self.operations().skip(1), normalised, call)?;
        let backward: Backward = Box::new(move |gradient, deferred| {
            let skipped = gradient.values.clone();
            join(backward(gradient, deferred)?, &skipped, deferred)
        });
        Ok((residual_sum(output, skipped, call)?, backward))
    }
}

fn residual_sum(output: Hidden, skipped: Buffer, call: &Call) -> Result<Hidden> {
    output.expect_width(skipped.width(), "a residual connection")?;
    Ok(Hidden::sum(output.into_values(call)?, skipped))
}

/// Runs operations one after another.
pub(super) fn chain<'a>(
    operations: impl Iterator<Item = &'a dyn Operation>,
    mut hidden: Hidden,
    call: &Call,
) -> Result<(Hidden, Backward)> {
    let mut backwards = Vec::new();
    for operation in operations {
        let backward;
        (hidden, backward) = operation.forward(hidden, call)?;
        backwards.push(backward);
    }
    Ok((hidden, in_reverse(backwards)))
}

impl Layer for Sequence {
    fn run(&self, input: Activations, context: &Context) -> Result<Activations> {
        Ok(self.apply(input.single()?, context)?.into())
    }

    fn as_operation(&self) -> Option<&dyn Operation> {
        Some(self)
    }
}

impl Operation for Sequence {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        match self.operations.first().and_then(|first| first.as_fork()) {
            _ if !self.residual => chain(self.operations(), input, call),
            Some(norm) => self.forward_residual_from(norm, input, call),
            None => self.forward_residual(input, call),
        }
    }

    fn cost(&self, input: Vectors, sizes: &Sizes) -> OperationCost {
        if !self.residual {
            return OperationCost::of_chain(self.operations(), input, sizes);
        }
        // A norm saves the values that skip the branch. Otherwise they are held beside it.
        let has_fork = self.operations.first().is_some_and(|first| first.as_fork().is_some());
        let input = if input.kept == Kept::Rebuilt { Vectors::unsaved(input.width) } else { input };
        let branch = OperationCost::of_chain(self.operations(), input, sizes);
        OperationCost {
            output: Some(Vectors::unsaved(branch.output.unwrap_or(input).width)),
            forward_workspace: branch.forward_workspace + if has_fork { 0.0 } else { input.to_save(sizes) },
            needs_input: false,
            ..branch
        }
    }

    fn is_trainable(&self) -> bool {
        self.operations().any(|operation| operation.is_trainable())
    }

    fn slicing(&self) -> Slicing {
        self.operations().map(Operation::slicing).min().unwrap_or(Slicing::PerToken)
    }
}
