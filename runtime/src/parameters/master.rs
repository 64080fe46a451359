//! The values of a named tensor.

use candle_core::{Result, Tensor, Var};

/// candle makes a variable only by copying. A base weight is kept as it was given, since for a moment the copy would
/// take more memory than training its adapter does.
pub(crate) enum Master {
    Variable(Var),
    Constant(Tensor),
}

impl Master {
    pub fn copy_of(tensor: &Tensor) -> Result<Self> {
        Var::from_tensor(tensor).map(Self::Variable)
    }

    /// Of any tensor but a base weight.
    pub fn variable(&self) -> &Var {
        let Self::Variable(variable) = self else { unreachable!("a base weight is never changed") };
        variable
    }
}

impl std::ops::Deref for Master {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        match self {
            Self::Variable(variable) => variable.as_tensor(),
            Self::Constant(tensor) => tensor,
        }
    }
}
