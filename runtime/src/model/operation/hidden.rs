//! What passes between operations, in each direction.

use candle_core::{Result, bail};
use girandole_kernels::Buffer;

use super::Call;
use crate::autograd::{Deferred, Saved};

/// Activations between operations: a row for each token.
pub struct Hidden {
    values: Buffer,
    /// The other term of a residual sum, which is left undone in case a norm follows.
    addend: Option<Buffer>,
    /// How a weight gradient can get them.
    pub origin: Origin,
}

/// How a weight gradient can get the activations that it needs.
#[derive(Clone)]
pub enum Origin {
    /// By saving them.
    Unsaved,
    /// The operation that made them has saved them already.
    Saved(Saved),
    /// The operation that made them makes them again in its backward pass. See [`HiddenGradient::waiting`].
    Rebuilt,
}

impl Hidden {
    /// From finished values.
    pub fn new(values: Buffer, origin: Origin) -> Self {
        Self { values, addend: None, origin }
    }

    /// A residual sum that is not yet added up.
    pub fn sum(values: Buffer, addend: Buffer) -> Self {
        Self { values, addend: Some(addend), origin: Origin::Unsaved }
    }

    /// The elements of each vector.
    pub fn width(&self) -> usize {
        self.values.width()
    }

    /// Refuses any other width, in the name of `layer`.
    pub fn expect_width(&self, width: usize, layer: &str) -> Result<()> {
        if self.width() != width {
            bail!("{layer} takes vectors of width {width}, but got {}", self.width());
        }
        Ok(())
    }

    /// The values, with any residual sum added up.
    pub fn into_values(self, call: &Call) -> Result<Buffer> {
        match self.addend {
            Some(addend) => call.kernels.add(self.values, &addend),
            None => Ok(self.values),
        }
    }

    /// The values are the sum of these.
    pub fn into_terms(self) -> (Buffer, Option<Buffer>) {
        (self.values, self.addend)
    }
}

/// The gradient of a [`Hidden`].
pub struct HiddenGradient {
    /// A row for each token.
    pub values: Buffer,
    /// A weight gradient that needs the activations, which the operation that gets this must rebuild.
    pub waiting: Option<WeightGradient>,
}

impl From<Buffer> for HiddenGradient {
    fn from(values: Buffer) -> Self {
        Self { values, waiting: None }
    }
}

/// Queues a weight gradient, given its operation's input.
pub type WeightGradient = Box<dyn FnOnce(Saved, &Deferred) -> Result<()>>;
