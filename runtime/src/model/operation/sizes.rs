//! What an operation is told when it is asked for its cost.

use std::collections::HashSet;

use candle_core::{DType, Tensor, TensorId};
use girandole_kernels::Backend;

/// Where and how a model runs.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Target {
    /// Whether the device is a GPU.
    pub is_gpu: bool,
    /// Of the weights that layers compute with.
    pub dtype: DType,
    /// Which kernels run. It knows their workspaces.
    pub backend: Backend,
}

/// How large a microbatch is. For rows that have no length, it counts the elements of their first input.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct MicrobatchSize {
    /// Padding included.
    pub tokens: f64,
    /// The sum of the squares of the rows' lengths.
    pub squares: f64,
    /// Its longest row.
    pub longest: f64,
}

impl MicrobatchSize {
    pub(crate) fn of(lengths: impl Iterator<Item = usize> + Clone, is_padded: bool) -> Self {
        let longest = lengths.clone().max().unwrap_or(0) as f64;
        let lengths = lengths.map(|length| if is_padded { longest } else { length as f64 });
        Self { tokens: lengths.clone().sum(), squares: lengths.map(|length| length * length).sum(), longest }
    }

    pub(crate) fn mean(all: &[Self]) -> Self {
        let mean = |part: fn(&Self) -> f64| all.iter().map(part).sum::<f64>() / all.len() as f64;
        Self {
            tokens: mean(|size| size.tokens),
            squares: mean(|size| size.squares),
            longest: mean(|size| size.longest),
        }
    }
}

/// One microbatch on one target.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Sizes<'a> {
    /// Its tokens.
    pub microbatch: MicrobatchSize,
    /// What runs it.
    pub target: Target,
    /// Whether the layer is to [run with the loss](crate::Layer::run_with_loss).
    pub has_loss: bool,
    /// As [`Context::is_plain_sum`](crate::Context::is_plain_sum) will be.
    pub is_plain_sum: bool,
    pub(crate) trained: &'a HashSet<TensorId>,
}

impl Sizes<'_> {
    /// Whether a tensor from the layer's `VarBuilder` will get gradients.
    pub fn is_trained(&self, weight: &Tensor) -> bool {
        self.trained.contains(&weight.id())
    }

    /// The bytes of this many elements.
    pub fn bytes(&self, elements: usize) -> f64 {
        elements as f64 * self.target.dtype.size_in_bytes() as f64
    }

    /// The bytes of a vector of this width for each token.
    pub fn vectors(&self, width: usize) -> f64 {
        self.microbatch.tokens * self.bytes(width)
    }

    /// The time of a product with a matrix of this many weights, in billions of operations.
    pub fn product_time(&self, weights: usize) -> f64 {
        // Each microbatch reads the weights and adds to their gradients, which takes about as long as this many tokens.
        let fixed_tokens = if self.target.is_gpu { 400.0 } else { 24.0 };
        2e-9 * weights as f64 * (self.microbatch.tokens + fixed_tokens)
    }
}
