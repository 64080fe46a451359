//! What an operation is told when it is asked for its cost.

use std::collections::HashSet;

use candle_core::{DType, Tensor, TensorId};
use girandole_kernels::Backend;

use crate::model::Slice;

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

impl Target {
    /// The time in which a link moves this many bytes, in billions of operations.
    pub(crate) fn transfer_time(self, bytes: f64) -> f64 {
        1e-9 * bytes * if self.is_gpu { 5000.0 } else { 20.0 }
    }

    /// What any transfer takes beyond that.
    pub(crate) fn latency(self) -> f64 {
        if self.is_gpu { 2.0 } else { 0.002 }
    }
}

/// How large a microbatch is. For rows that have no length, it counts the elements of their first input.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct MicrobatchSize {
    /// Padding included.
    pub tokens: f64,
    /// The sum of the squares of the rows' lengths. A slice adds what it adds to its row's square.
    pub squares: f64,
    /// Its rows, of which a slice is one.
    pub rows: f64,
    /// Its longest row or slice.
    pub longest: f64,
    /// The slice that it has, if any.
    pub slice: Option<Slice>,
    /// Whether any of its rows has a [fork](crate::Batch::fork).
    pub has_forks: bool,
}

impl MicrobatchSize {
    pub(crate) fn of(lengths: impl Iterator<Item = usize> + Clone, is_padded: bool) -> Self {
        let longest = lengths.clone().max().unwrap_or(0) as f64;
        let lengths = lengths.map(|length| if is_padded { longest } else { length as f64 });
        Self {
            tokens: lengths.clone().sum(),
            rows: lengths.clone().count() as f64,
            squares: lengths.map(|length| length * length).sum(),
            longest,
            ..Self::default()
        }
    }

    /// The same, where its first length is that of `slice`.
    pub(crate) fn with_slice(self, slice: Option<Slice>) -> Self {
        let with_earlier = slice.map_or(0.0, |slice| 2.0 * slice.start as f64 * slice.length as f64);
        Self { squares: self.squares + with_earlier, slice, ..self }
    }

    /// The same with this many times the tokens in each row.
    pub(crate) fn scaled(self, factor: f64) -> Self {
        let Self { tokens, squares, longest, .. } = self;
        Self { tokens: tokens * factor, squares: squares * factor * factor, longest: longest * factor, ..self }
    }

    pub(crate) fn mean(all: &[Self]) -> Self {
        let mean = |part: fn(&Self) -> f64| all.iter().map(part).sum::<f64>() / all.len() as f64;
        Self {
            tokens: mean(|size| size.tokens),
            squares: mean(|size| size.squares),
            rows: mean(|size| size.rows),
            longest: mean(|size| size.longest),
            slice: None,
            has_forks: all.iter().any(|size| size.has_forks),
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

    /// The time in which this many weights are decoded from 4 bits.
    pub fn decoding_time(&self, weights: usize) -> f64 {
        1e-9 * weights as f64 * if self.target.is_gpu { 400.0 } else { 40.0 }
    }

    /// The time of a product with a matrix of this many weights, in billions of operations.
    pub fn product_time(&self, weights: usize) -> f64 {
        self.sparse_product_time(weights, 1.0)
    }

    /// The same if each token meets only this share of the weights, as among experts.
    pub fn sparse_product_time(&self, weights: usize, share: f64) -> f64 {
        // Each microbatch reads the weights and adds to their gradients, which takes about as long as this many tokens.
        let fixed_tokens = if self.target.is_gpu { 400.0 } else { 24.0 };
        2e-9 * weights as f64 * (share * self.microbatch.tokens + fixed_tokens)
    }
}
