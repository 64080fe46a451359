//! The memory that each backend needs beside its operands and results, known without the device.

use crate::Attention;

/// Which kernels run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// Our loops.
    Cpu,
    /// Our CUDA kernels, and cuBLAS.
    Cuda,
    /// candle's operations.
    Composed,
}

/// The bytes of an f32.
const WIDE: f64 = 4.0;

impl Backend {
    /// How many rows of logits to compute at a time, out of `rows`: enough for the products to run at full speed. On
    /// a GPU each block also reads and writes the head's whole gradient, so blocks are larger.
    pub fn logit_rows(self, rows: usize, row_bytes: usize) -> usize {
        let most_rows = (if self == Self::Cuda { 1 << 30 } else { 96 << 20 } / row_bytes).max(1);
        rows.div_ceil(rows.div_ceil(most_rows).max(1)).max(1)
    }

    /// The bytes that attention's forward and backward passes need, for `tokens` in rows of at most `longest`.
    pub fn attention_workspace(self, attention: &Attention, tokens: f64, longest: f64) -> [f64; 2] {
        let heads = attention.heads as f64;
        match self {
            // Each head's results, and the vectors of the head at work.
            Self::Cpu => {
                let vector = WIDE * attention.head_width.next_multiple_of(16) as f64;
                [vector * (heads * tokens + 3.0 * longest), vector * (3.0 * heads * tokens + 5.0 * longest)]
            }
            Self::Cuda => [0.0, WIDE * heads * tokens],
            Self::Composed => {
                let scores = WIDE * heads * longest * longest.min(crate::composed::QUERY_BLOCK as f64);
                let row = WIDE * longest * (attention.inputs() + 3 * attention.outputs()) as f64;
                [(if attention.mask.is_some() { 8.0 } else { 4.0 }) * scores + row; 2]
            }
        }
    }

    /// The bytes that an element-wise kernel needs, if candle's operations keep `copies` of its `elements` at once.
    pub fn temporaries(self, copies: f64, elements: f64) -> f64 {
        if self == Self::Composed { WIDE * copies * elements } else { 0.0 }
    }

    /// The bytes of the partial sums of a norm's weight gradient, for an input of `elements`.
    pub fn norm_workspace(self, elements: f64) -> f64 {
        if self == Self::Cuda { WIDE * elements / 16.0 } else { self.temporaries(6.0, elements) }
    }

    /// The bytes that one thread keeps for products of matrices with at most this many rows and columns.
    pub fn product_scratch(self, is_narrow: bool, rows: f64, columns: f64) -> f64 {
        if self == Self::Cpu { WIDE * crate::cpu::scratch_elements(is_narrow, rows, columns) } else { 0.0 }
    }
}
