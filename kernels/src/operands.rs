//! The weights and settings that kernels take.

use std::ops::Range;

use candle_core::Tensor;

use crate::{Buffer, Mask, Sum};

/// `x Wᵀ + b`: one of the maps of a linear layer.
#[derive(Clone, Debug)]
pub struct Affine {
    /// `[outputs, inputs]`, or the other way round.
    pub weight: Buffer,
    /// Whether the weight is `[inputs, outputs]`.
    pub inputs_first: bool,
    /// One row.
    pub bias: Option<Buffer>,
    /// Its place in the layer's output, which follows that of the map before it.
    pub columns: Range<usize>,
}

impl Affine {
    /// A map with no bias.
    pub fn of_weight(weight: Buffer, inputs_first: bool, columns: Range<usize>) -> Self {
        Self { weight, inputs_first, bias: None, columns }
    }

    /// The width of its input.
    pub fn inputs(&self) -> usize {
        if self.inputs_first { self.weight.rows() } else { self.weight.width() }
    }
}

/// A matrix, and a place in it or in a larger one.
#[derive(Clone, Debug)]
pub struct Placed {
    /// The matrix.
    pub values: Buffer,
    /// The place's row.
    pub row: usize,
    /// The place's column.
    pub column: usize,
}

/// A matrix of zeros but for some blocks.
#[derive(Clone, Debug)]
pub struct Stack {
    /// Its rows.
    pub rows: usize,
    /// The elements in a row.
    pub width: usize,
    /// Each with the place of its first element. The first starts in row 0, and each other below the one before it.
    pub blocks: Vec<Placed>,
}

impl Stack {
    /// Each block, with the rows from its first to the next block's.
    pub(crate) fn bands(&self) -> impl Iterator<Item = (&Placed, usize)> {
        let ends = self.blocks.iter().skip(1).map(|next| next.row).chain([self.rows]);
        self.blocks.iter().zip(ends).map(|(block, end)| (block, end - block.row))
    }
}

/// Layer norm, which has a bias and subtracts the mean, or RMS norm, which does neither.
#[derive(Clone, Debug)]
pub struct Norm {
    /// One row.
    pub weight: Buffer,
    /// One row.
    pub bias: Option<Buffer>,
    /// Added to the weight, in f32.
    pub offset: f64,
    /// Added to the variance.
    pub epsilon: f64,
}

/// What a norm's backward pass does in the same pass over memory.
#[derive(Default)]
pub struct NormExtras<'a> {
    /// Added to the input's gradient: the gradient of a residual connection around the norm.
    pub addend: Option<&'a Buffer>,
    /// Where the weight's gradient goes.
    pub weight_sum: Option<&'a mut Sum>,
    /// Where the bias's gradient goes.
    pub bias_sum: Option<&'a mut Sum>,
    /// Whether to compute the output again.
    pub rebuild: bool,
}

/// RMS norm of each head in a run of columns. The other columns pass through.
#[derive(Clone, Debug)]
pub struct HeadNorm {
    /// One row, as wide as a head.
    pub weight: Buffer,
    /// Those of the heads.
    pub columns: Range<usize>,
    /// Added to the weight, in f32.
    pub offset: f64,
    /// Added to the mean square.
    pub epsilon: f64,
}

impl HeadNorm {
    pub(crate) fn heads(&self) -> usize {
        self.columns.len() / self.weight.width()
    }

    pub(crate) fn of_one_head(&self) -> Norm {
        Norm { weight: self.weight.clone(), bias: None, offset: self.offset, epsilon: self.epsilon }
    }
}

/// A non-linearity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// GELU in its tanh approximation.
    Gelu,
    /// GELU by the error function.
    ExactGelu,
    /// `silu(gate) * up`, where each row is `gate` and then `up`.
    SwiGlu,
    /// The same with [`Gelu`](Self::Gelu) for `silu`.
    GeGlu,
    /// `gate * sigmoid(alpha * gate) * (up + 1)`, where each row is pairs of `gate` and `up`.
    ClampedSwiGlu {
        /// The sigmoid's steepness.
        alpha: f32,
        /// `gate` is first cut to at most this, and `up` to within this of zero.
        limit: f32,
    },
}

impl Activation {
    /// The width of its output.
    pub fn outputs(self, inputs: usize) -> usize {
        if self.is_gated() { inputs / 2 } else { inputs }
    }

    /// Whether it takes two elements for each that it gives.
    pub fn is_gated(self) -> bool {
        !matches!(self, Self::Gelu | Self::ExactGelu)
    }
}

/// What a gate goes through before values are multiplied by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    /// Nothing.
    Plain,
    /// `sigmoid(gate)`.
    Sigmoid,
    /// `gate * sigmoid(gate)`.
    Silu,
}

/// Evenly spaced runs of a matrix's columns.
#[derive(Clone, Copy, Debug)]
pub struct Columns {
    /// Where the first starts.
    pub start: usize,
    /// The columns in each.
    pub run: usize,
    /// From the start of one to that of the next.
    pub stride: usize,
    /// The number of runs.
    pub count: usize,
}

impl Columns {
    /// The columns of all runs.
    pub fn width(&self) -> usize {
        self.run * self.count
    }

    /// All of `width` columns in their order, as runs, each with 0 if it is one of these and 1 if it lies between them.
    pub(crate) fn runs(&self, width: usize) -> Vec<(usize, Range<usize>)> {
        let edges = (0..self.count).map(|run| self.start + run * self.stride).flat_map(|at| [at, at + self.run]);
        let edges: Vec<_> = [0].into_iter().chain(edges).chain([width]).collect();
        let all = [1, 0].into_iter().cycle().zip(edges.windows(2).map(|pair| pair[0]..pair[1]));
        all.filter(|(_, run)| !run.is_empty()).collect()
    }
}

/// A rotation of the leading heads of each row. Element `i` of a head is paired with element `i + half`.
#[derive(Clone, Debug)]
pub struct Rotation {
    /// How many heads turn.
    pub heads: usize,
    /// The elements of a head.
    pub head_width: usize,
    /// For each position, the cosines and then the sines, in f32. As many of a head's first elements turn.
    pub table: Buffer,
    /// Whether they turn the other way.
    pub reverse: bool,
}

/// Attention over rows that hold the query heads, then the key heads, then the value heads.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    /// The query heads.
    pub heads: usize,
    /// Each key and value head serves an equal run of query heads.
    pub key_heads: usize,
    /// The elements of a head.
    pub head_width: usize,
    /// How many keys a query sees at most, its own included.
    pub window: Option<usize>,
    /// Dropout of the probabilities.
    pub mask: Option<Mask>,
}

impl Attention {
    /// The width of its input.
    pub fn inputs(&self) -> usize {
        (self.heads + 2 * self.key_heads) * self.head_width
    }

    /// The width of its output.
    pub fn outputs(&self) -> usize {
        self.heads * self.head_width
    }

    /// The width of a position's keys and values.
    pub fn keys_and_values(&self) -> usize {
        2 * self.key_heads * self.head_width
    }

    /// The query heads that share a key head.
    pub(crate) fn group(&self) -> usize {
        self.heads / self.key_heads
    }

    pub(crate) fn scale(&self) -> f64 {
        (self.head_width as f64).sqrt().recip()
    }

    /// The window, cut to the length of a row so that sums with it cannot overflow.
    pub(crate) fn reach(&self, length: usize) -> usize {
        self.window.map_or(length, |window| window.min(length))
    }

    /// The positions of the keys that any of these queries sees.
    pub(crate) fn seen_by(&self, queries: Range<usize>) -> Range<usize> {
        (queries.start + 1).saturating_sub(self.reach(queries.end)).min(queries.start)..queries.end
    }
}

/// What attention's forward pass gives, and its backward pass needs.
#[derive(Clone, Debug)]
pub struct Attended {
    /// A vector for each query head.
    pub output: Buffer,
    /// For each query head, the base-2 logarithm of its softmax's denominator, in at least f32.
    pub log_sums: Buffer,
}

/// One tensor's AdamW step. The tensors are contiguous and of one shape, and may be views.
pub struct AdamWUpdate<'a> {
    /// The master weight.
    pub weight: &'a Tensor,
    /// A bf16 copy of the weight, to keep up to date.
    pub bf16_copy: Option<&'a Tensor>,
    /// The sum of the gradients.
    pub gradient: Buffer,
    /// The first moment.
    pub first: &'a Tensor,
    /// The second moment.
    pub second: &'a Tensor,
    /// The numbers of this step.
    pub rule: AdamWRule,
}

/// `weight = keep * weight - rate * first / (sqrt(second) * unbias + epsilon)`, after the moments have moved.
#[derive(Clone, Copy, Debug)]
pub struct AdamWRule {
    /// What the sum of the gradients is multiplied by.
    pub scale: f64,
    /// The decay of the first moment.
    pub beta1: f64,
    /// The decay of the second moment.
    pub beta2: f64,
    /// What weight decay leaves of the weight.
    pub keep: f64,
    /// The learning rate, with the first moment's bias correction.
    pub rate: f64,
    /// The second moment's bias correction.
    pub unbias: f64,
    /// Added to the denominator.
    pub epsilon: f64,
}

impl AdamWRule {
    /// `scale`, `beta1`, `1 - beta1`, `beta2`, `1 - beta2`, `keep`, `rate`, `unbias` and `epsilon`.
    pub(crate) fn to_f32(self) -> [f32; 9] {
        let Self { scale, beta1, beta2, keep, rate, unbias, epsilon } = self;
        [scale, beta1, 1.0 - beta1, beta2, 1.0 - beta2, keep, rate, unbias, epsilon].map(|number| number as f32)
    }
}
