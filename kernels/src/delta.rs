//! The gated delta rule of DeltaNet, a linear attention whose state is a matrix for each head.
//!
//! ```text
//! state = exp(g) state;  state += β k (v - kᵀ state)ᵀ;  output = qᵀ state
//! β = sigmoid(b);  g = -exp(log_rate) softplus(a + bias)
//! ```
//!
//! Backends take a chunk of tokens at a time, as matrix products. With `γ` the running sum of `g` in a chunk, `S` the
//! state before it, and `D[i, j] = exp(γ[i] - γ[j])` for `j <= i`:
//!
//! ```text
//! A = β (D ⊙ K Kᵀ) below the diagonal     R = V - exp(γ) K S      U = (I + A)⁻¹ β R
//! O = exp(γ) Q S + (D ⊙ Q Kᵀ) U           next S = exp(γ[last]) S + Kᵀ exp(γ[last] - γ) U
//! ```
//!
//! Only the state before each chunk is kept, from which the backward pass finds the rest again.

use std::ops::Range;

use candle_core::DType;

use crate::Buffer;

/// The tokens of a chunk, but for f32 on a GPU.
pub(crate) const CHUNK: usize = 64;

/// The heads of the delta rule. Its input has the query heads, the key heads, the value heads, and then each value
/// head's `b` and each one's `a`.
#[derive(Clone, Copy, Debug)]
pub struct DeltaHeads {
    /// The value heads, each of which has a state.
    pub heads: usize,
    /// Each query and key head serves an equal run of value heads.
    pub key_heads: usize,
    /// The elements of a query or a key.
    pub key_width: usize,
    /// The elements of a value.
    pub value_width: usize,
}

impl DeltaHeads {
    /// The width of all queries, or of all keys.
    pub fn keys(&self) -> usize {
        self.key_heads * self.key_width
    }

    /// What a GPU computes in. Tensor cores take rounded states and scores, and narrow heads have too few terms to even that out.
    pub(crate) fn gpu_dtype(&self, dtype: DType) -> DType {
        if self.key_width.min(self.value_width) < 96 { DType::F32 } else { dtype }
    }

    /// The width of its output.
    pub fn outputs(&self) -> usize {
        self.heads * self.value_width
    }

    /// The width of the queries, keys and values.
    pub fn vectors(&self) -> usize {
        2 * self.keys() + self.outputs()
    }

    /// The width of its input.
    pub fn inputs(&self) -> usize {
        self.vectors() + 2 * self.heads
    }

    /// The elements of all heads' states.
    pub fn state(&self) -> usize {
        self.outputs() * self.key_width
    }

    pub(crate) fn group(&self) -> usize {
        self.heads / self.key_heads
    }

    /// The columns of a value head's query, key and value.
    pub(crate) fn columns(&self, head: usize) -> [Range<usize>; 3] {
        let (query, value) = (head / self.group() * self.key_width, 2 * self.keys() + head * self.value_width);
        [(query, self.key_width), (self.keys() + query, self.key_width), (value, self.value_width)]
            .map(|(start, width)| start..start + width)
    }
}

/// The delta rule with its weights.
#[derive(Clone, Debug)]
pub struct DeltaRule {
    /// Its sizes.
    pub shape: DeltaHeads,
    /// One row, with the logarithm of each head's rate of decay.
    pub log_rates: Buffer,
    /// One row, which is added to `a`.
    pub biases: Buffer,
}

/// What the delta rule's forward pass gives.
pub struct Recurred {
    /// A vector for each value head.
    pub output: Buffer,
    /// The state before each chunk, in a form that is the backend's own.
    pub states: Buffer,
    /// The state after the first row: `[heads * key width, value width]`, in at least f32.
    pub last: Buffer,
}

/// What its backward pass gives.
pub struct DeltaGradients {
    /// Of the input. The sums of its last columns, those of `a`, are the gradient of the biases.
    pub input: Buffer,
    /// For each token, its term of the gradient of the rates' logarithms.
    pub log_rates: Buffer,
    /// Of the state before the first row.
    pub first: Buffer,
}
