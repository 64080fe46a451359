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

    /// Takes the keys and values of attention's `input`, from the position `start` on.
    pub fn store(&mut self, input: &Tensor, start: usize) -> Result<()> {
        let width = self.keys_and_values.dim(1)?;
        let own = input.narrow(1, input.dim(1)? - width, width)?.contiguous()?;
        self.keys_and_values.slice_set(&own, 0, start)
    }

    /// One with room for `positions`, which has the first `shared` of these.
    pub fn branch(&self, shared: usize, positions: usize) -> Result<Self> {
        let like = &self.keys_and_values;
        let keys_and_values = Tensor::zeros((positions, like.dim(1)?), like.dtype(), like.device())?;
        if shared > 0 {
            keys_and_values.slice_set(&like.narrow(0, 0, shared)?, 0, 0)?;
        }
        Ok(Self { keys_and_values, gradients: None })
    }

    /// Takes back a [`branch`](Self::branch), with what it has given to the gradients of the `shared` positions. None of
    /// these may have gone back yet.
    pub fn merge(&mut self, mut branch: Self, shared: usize) -> Result<()> {
        if shared == 0 {
            return Ok(());
        }
        self.gradients()?.slice_set(&branch.gradients()?.narrow(0, 0, shared)?, 0, 0)
    }

    /// The sums of the gradients that slices have given to the keys and values.
    pub(crate) fn gradients(&mut self) -> Result<Tensor> {
        let like = &self.keys_and_values;
        let dtype = if like.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let sums = self.gradients.take().map_or_else(|| Tensor::zeros(like.shape(), dtype, like.device()), Ok)?;
        Ok(self.gradients.insert(sums).clone())
    }
}
