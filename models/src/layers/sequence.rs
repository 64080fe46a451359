//! A chain of operations that is one node of candle's graph.

use candle_core::{Device, Result, Tensor};
use girandole_runtime::{Activations, Context, Layer};

use super::Operation;
use super::forms::{Forms, Hidden, Pullback, can_fuse, extent, on_cpu, with_width};
use crate::kernels::{add, copy, in_parallel, vectorized, with_values};

/// Operations run one after another, on a tensor of `[rows, .., width]`. It is a `Layer`, and can be nested.
///
/// Fused, the whole chain is one node of candle's graph, and its operations reuse each other's buffers.
#[derive(Default)]
#[must_use]
pub struct Sequence {
    operations: Vec<Box<dyn Forms>>,
    residual: bool,
    composed: bool,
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
    pub fn then(mut self, operation: impl Operation) -> Self {
        self.operations.push(Box::new(operation));
        self
    }

    /// Runs the composed forms even where the fused ones could run, as a GPU would. Set it on the outermost chain.
    pub fn force_composed(self, composed: bool) -> Self {
        Self { composed, ..self }
    }

    /// Runs the chain.
    pub fn apply(&self, input: &Tensor, context: &Context) -> Result<Tensor> {
        let (rows, length, width) = extent(input)?;
        if self.composed || !can_fuse(input) {
            return self.composed(input, context);
        }
        let values = with_values(input, copy)?;
        let (output, pullback) = self.fused(Hidden { values, rows, length, width }, context)?;
        let input_shape = input.shape().clone();
        let output = on_cpu(output.values, with_width(input, output.width));
        context.attach(input, output, self.is_trainable(), move |gradient, deferred| {
            let gradient = pullback(with_values(gradient, copy)?, deferred)?;
            Tensor::from_vec(gradient, input_shape, &Device::Cpu).map(Some)
        })
    }
}

impl Layer for Sequence {
    fn run(&self, input: Activations, context: &Context) -> Result<Activations> {
        Ok(self.apply(input.single()?, context)?.into())
    }
}

fn add_skip(values: &mut [f32], skip: &[f32]) {
    in_parallel(values, skip, |values, skip| vectorized!(add(values, skip)));
}

impl Forms for Sequence {
    fn fused(&self, mut hidden: Hidden, context: &Context) -> Result<(Hidden, Pullback)> {
        let skip = self.residual.then(|| Hidden { values: copy(&hidden.values), ..hidden });
        let mut pullbacks = Vec::with_capacity(self.operations.len());
        for operation in &self.operations {
            let pullback;
            (hidden, pullback) = operation.fused(hidden, context)?;
            pullbacks.push(pullback);
        }
        if let Some(skip) = skip {
            hidden.expect_width(skip.width, "a residual connection")?;
            add_skip(&mut hidden.values, &skip.values);
        }
        let residual = self.residual;
        let pullback: Pullback = Box::new(move |gradient, deferred| {
            let skip = residual.then(|| copy(&gradient));
            let mut gradient = pullbacks.into_iter().try_rfold(gradient, |gradient, pull| pull(gradient, deferred))?;
            if let Some(skip) = skip {
                add_skip(&mut gradient, &skip);
            }
            Ok(gradient)
        });
        Ok((hidden, pullback))
    }

    fn composed(&self, input: &Tensor, context: &Context) -> Result<Tensor> {
        let output = self.operations.iter().try_fold(input.clone(), |x, operation| operation.composed(&x, context))?;
        if self.residual { output + input } else { Ok(output) }
    }

    fn is_trainable(&self) -> bool {
        self.operations.iter().any(|operation| operation.is_trainable())
    }
}
