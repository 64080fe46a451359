//! What passes between layers.

use candle_core::{Result, Tensor, bail};

/// The tensors that pass from one layer to the next, of any number, shape and dtype.
///
/// It reads as a slice of tensors. Make one with `into` from a `Tensor` or a `Vec` of them, or with `collect`.
#[derive(Clone, Debug, Default)]
pub struct Activations(Vec<Tensor>);

impl Activations {
    /// The only tensor, or an error if there is not exactly one.
    pub fn single(&self) -> Result<&Tensor> {
        match self.0.as_slice() {
            [tensor] => Ok(tensor),
            all => bail!("expected one tensor, but got {}", all.len()),
        }
    }

    pub(crate) fn map(&self, f: impl FnMut(&Tensor) -> Result<Tensor>) -> Result<Self> {
        self.iter().map(f).collect()
    }
}

impl std::ops::Deref for Activations {
    type Target = [Tensor];

    fn deref(&self) -> &[Tensor] {
        &self.0
    }
}

impl From<Tensor> for Activations {
    fn from(tensor: Tensor) -> Self {
        Self(vec![tensor])
    }
}

impl From<Vec<Tensor>> for Activations {
    fn from(tensors: Vec<Tensor>) -> Self {
        Self(tensors)
    }
}

impl FromIterator<Tensor> for Activations {
    fn from_iter<I: IntoIterator<Item = Tensor>>(tensors: I) -> Self {
        Self(tensors.into_iter().collect())
    }
}
