//! What the planner must know of a model's memory and time.

use candle_core::DType;
use girandole_kernels::Backend;
use girandole_schedules::Profile;
use girandole_schedules::memory::LayerMemory;
use serde::{Deserialize, Serialize};

/// For Girandole's own models, which compute this from their configs. Any other model is measured.
pub trait Estimate {
    /// Each of the model's tensors, once.
    fn tensors(&self, target: Target) -> Vec<TensorUse>;

    /// Each layer's memory for one microbatch.
    fn memory(&self, size: MicrobatchSize, target: Target) -> Vec<LayerMemory>;

    /// Each layer's time for one microbatch, in any one unit.
    fn profile(&self, size: MicrobatchSize, target: Target) -> Profile;

    /// The bytes that kernels keep on a rank, once they have computed such a microbatch.
    fn scratch(&self, _size: MicrobatchSize, _target: Target) -> f64 {
        0.0
    }
}

/// Where and how a model runs.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Target {
    pub is_gpu: bool,
    pub dtype: DType,
    pub backend: Backend,
}

/// One named tensor.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct TensorUse {
    pub elements: usize,
    /// Of what layers compute with.
    pub element_bytes: usize,
    pub is_optimized: bool,
    /// The layers that ask for it, in ascending order.
    pub layers: Vec<usize>,
}

/// How large a microbatch is. For rows that have no length, it counts the elements of their first input.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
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
