//! The gradient of one parameter, while it is being added up.

use candle_core::{Result, Tensor};

/// A running sum, which kernels change in place.
#[derive(Debug)]
pub struct Sum {
    /// A tensor with the sum's shape, dtype and device.
    pub like: Tensor,
    /// `None` until something is added. It is contiguous, and nothing else reads it.
    pub value: Option<Tensor>,
}

impl Sum {
    /// An empty sum of this dtype on this device, for a matrix of another shape. It launches nothing.
    pub fn of_shape(&self, rows: usize, width: usize) -> Result<Self> {
        Ok(Self { like: self.like.narrow(0, 0, 1)?.narrow(1, 0, 1)?.broadcast_as((rows, width))?, value: None })
    }

    /// Adds a tensor with as many elements.
    pub fn add(&mut self, term: &Tensor) -> Result<()> {
        let term = term.detach().to_dtype(self.like.dtype())?.reshape(self.like.shape())?;
        self.value = Some((self.or_zeros()? + term)?);
        Ok(())
    }

    /// The sum, which starts at zero.
    pub fn or_zeros(&mut self) -> Result<&Tensor> {
        let value = self.value.take().map_or_else(|| self.like.zeros_like(), Ok)?;
        Ok(self.value.insert(value))
    }
}
