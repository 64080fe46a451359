//! The keys and values of a row that goes through attention in slices.

use candle_core::{DType, Result, Tensor};

use crate::{Attention, Buffer};

/// What attention keeps of one row, from its first slice on. Kernels change it in place.
pub struct Cache {
    /// For each position, the key heads and then the value heads.
    pub(crate) keys_and_values: Tensor,
    /// Of the same shape, in at least f32. It is made by the first backward pass.
    gradients: Option<Tensor>,
}

impl Cache {
    /// With room for this many positions, in the dtype and on the device of attention's `input`.
    pub fn new(positions: usize, attention: &Attention, input: &Buffer) -> Result<Self> {
        let shape = (positions, attention.keys_and_values());
        Ok(Self { keys_and_values: Tensor::zeros(shape, input.dtype(), &input.device())?, gradients: None })
    }

    /// The positions that it has room for.
    pub fn positions(&self) -> usize {
        self.keys_and_values.dims()[0]
    }

    /// Takes the keys and values of a smaller one.
    pub fn fill_from(&mut self, smaller: &Self) -> Result<()> {
        self.keys_and_values.slice_set(&smaller.keys_and_values, 0, 0)
    }

    /// The sums of the gradients that slices have given to the keys and values.
    pub(crate) fn gradients(&mut self) -> Result<Tensor> {
        let like = &self.keys_and_values;
        let dtype = if like.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let sums = self.gradients.take().map_or_else(|| Tensor::zeros(like.shape(), dtype, like.device()), Ok)?;
        Ok(self.gradients.insert(sums).clone())
    }
}
