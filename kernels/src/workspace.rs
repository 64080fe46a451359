//! The memory that each backend needs beside its operands and results, known without the device.

use candle_core::DType;

use crate::delta::CHUNK;
use crate::{Attention, DeltaHeads};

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

/// cuBLAS has its fast kernels for matrices whose rows all start at a multiple of this many elements.
pub(crate) const ALIGNMENT: usize = 8;

impl Attention {
    /// The widest head of the flash kernels that a GPU runs for it, if there are any.
    pub(crate) fn flash_width(&self, dtype: DType) -> Option<usize> {
        let is_served = dtype == DType::BF16 && self.head_width <= 256 && self.head_width.is_multiple_of(8);
        is_served.then(|| self.head_width.next_power_of_two().max(64))
    }

    /// How many blocks of flash attention's backward pass share a tile of keys. Few tiles would leave multiprocessors
    /// idle, the more so as the first has the most work. The count is the same on every card, and so are the sums.
    pub(crate) fn key_parts(&self, dtype: DType, tokens: usize, longest: usize) -> usize {
        /// Three for each multiprocessor of a large card.
        const WANTED_BLOCKS: usize = 384;
        const TILE_ELEMENTS: usize = 8192;
        /// Fewer are not worth a block.
        const LEAST_QUERIES: usize = 512;
        let Some(width) = self.flash_width(dtype) else { return 1 };
        let blocks = (tokens * self.key_heads * width).div_ceil(TILE_ELEMENTS).max(1);
        WANTED_BLOCKS.div_ceil(blocks).min(self.group() * longest.div_ceil(LEAST_QUERIES)).clamp(1, 8)
    }
}

impl DeltaHeads {
    /// The tokens of a chunk in a GPU's kernels, unless its keys are too wide for them.
    pub(crate) fn gpu_chunk(&self, dtype: DType) -> Option<usize> {
        (self.key_width <= 128).then_some(if dtype == DType::BF16 { CHUNK } else { CHUNK / 2 })
    }
}

impl Backend {
    /// Whether the factors of a layer's adapters are [stacked](crate::Kernels::stack). On a GPU their products are so small
    /// that launches and passes over memory take the time, and not the zeros that a stack adds.
    pub fn stacks_adapters(self) -> bool {
        self == Self::Cuda
    }

    /// The room that a row of this width gets in a stack, or as logits.
    pub fn padded(self, width: usize) -> usize {
        if self == Self::Cuda { width.next_multiple_of(ALIGNMENT) } else { width }
    }

    /// How many rows of logits to compute at a time, out of `rows`: enough for the products to run at full speed. On
    /// a GPU each block also reads and writes the head's whole gradient, so blocks are larger.
    pub fn logit_rows(self, rows: usize, row_bytes: usize) -> usize {
        let most_rows = (if self == Self::Cuda { 1 << 30 } else { 96 << 20 } / row_bytes).max(1);
        rows.div_ceil(rows.div_ceil(most_rows).max(1)).max(1)
    }

    /// The bytes that attention's forward and backward passes need, for `tokens` in rows of at most `longest`. A `slice`
    /// among them has its first position and its length.
    pub fn attention_workspace(
        self,
        attention: &Attention,
        dtype: DType,
        [tokens, longest]: [f64; 2],
        [start, slice]: [f64; 2],
    ) -> [f64; 2] {
        let (heads, earlier) = (attention.heads as f64, attention.reach(start as usize) as f64);
        let keys = longest.max(earlier + slice);
        match self {
            // Each head's results, and the vectors of the head at work.
            Self::Cpu => {
                let vector = WIDE * attention.head_width.next_multiple_of(16) as f64;
                let results = [heads * tokens, heads * (3.0 * tokens + 2.0 * earlier)];
                [results[0] + longest + 2.0 * keys, results[1] + 3.0 * longest + 2.0 * keys].map(|count| vector * count)
            }
            Self::Cuda => {
                let parts = attention.key_parts(dtype, tokens as usize, longest as usize);
                let in_parts = if parts > 1 && slice < tokens { parts * attention.keys_and_values() } else { 0 };
                [0.0, WIDE * (heads + in_parts as f64) * tokens]
            }
            Self::Composed => {
                let scores = WIDE * heads * keys * longest.min(crate::composed::QUERY_BLOCK as f64);
                let row = WIDE * keys.max(start + slice) * (attention.inputs() + 3 * attention.outputs()) as f64;
                [(if attention.mask.is_some() { 8.0 } else { 4.0 }) * scores + row; 2]
            }
        }
    }

    /// The bytes of the states that the delta rule keeps for `tokens` in `rows`, and what its forward and backward passes
    /// need beside those and their results.
    pub fn delta_memory(self, shape: &DeltaHeads, dtype: DType, [tokens, rows]: [f64; 2]) -> [f64; 3] {
        let (given, dtype) = (dtype, shape.gpu_dtype(dtype));
        let widened = if given == dtype { 0.0 } else { WIDE * (shape.inputs() + shape.outputs()) as f64 * tokens };
        let (state, heads, element) = (shape.state() as f64, shape.heads as f64, dtype.size_in_bytes() as f64);
        let of_keys = WIDE * 2.0 * heads * shape.key_width as f64 * tokens;
        let Some(chunk) = shape.gpu_chunk(dtype).filter(|_| self == Self::Cuda).map(|chunk| chunk as f64) else {
            // A row's last chunk is half full, on average.
            let (states, results) =
                (WIDE * state * (tokens / CHUNK as f64 + rows / 2.0), WIDE * shape.outputs() as f64);
            let graph = if self == Self::Cpu { 0.0 } else { 8.0 * WIDE * state * tokens.min(CHUNK as f64) };
            return [states, results * tokens, results * tokens + of_keys + graph];
        };
        let chunks = (tokens / chunk).floor() + rows;
        let (states, solved) = (element * state * chunks, element * 2.0 * chunk * chunk * heads * chunks);
        [states, solved + WIDE * state + widened, solved + WIDE * state + states + of_keys + 2.0 * widened]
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
