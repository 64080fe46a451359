//! What an operation implements, and what passes between operations in each direction.

use candle_core::{DType, Result, Tensor, bail};
use girandole_kernels::{Buffer, COMPOSED, Kernels, Rows, Sum};
use girandole_runtime::{Context, Deferred, Gradient, Saved};

use super::Norm;

/// An operation, written once for all devices: it calls kernels, and says what to save.
pub trait Passes {
    /// The output, and the backward pass.
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)>;

    fn is_trainable(&self) -> bool {
        false
    }

    /// A norm can do the additions of a residual connection that starts at it.
    fn as_norm(&self) -> Option<&Norm> {
        None
    }
}

/// Turns the output's gradient into the input's. Of the activations, it holds only [`Saved`] ones.
pub type Backward = Box<dyn FnOnce(HiddenGradient, &Deferred) -> Result<HiddenGradient> + Send>;

/// What all the operations on one tensor share.
pub struct Call<'a> {
    pub context: &'a Context<'a>,
    pub kernels: &'static dyn Kernels,
    pub rows: Rows,
}

impl<'a> Call<'a> {
    /// For values of `dtype`, where `tokens` are the dimensions before the width.
    pub fn new(tokens: &[usize], dtype: DType, composed: bool, context: &'a Context) -> Result<Self> {
        let Some((&rows, within_row)) = tokens.split_first() else {
            bail!("a layer takes rows of vectors, but got one vector or less");
        };
        let length: usize = within_row.iter().product();
        // Only the composed kernels take an empty tensor.
        let composed = composed || rows * length == 0;
        let unpadded = context.unpadded_rows().filter(|unpadded| unpadded.tokens() == rows * length).cloned();
        let rows = unpadded.unwrap_or_else(|| Rows::new((0..rows).map(|row| (context.row(row), length))));
        Ok(Self { context, kernels: if composed { COMPOSED } else { context.kernels(dtype) }, rows })
    }

    /// For a tensor whose last dimension is the width.
    pub fn on(input: &Tensor, composed: bool, context: &'a Context) -> Result<Self> {
        match input.dims().split_last() {
            Some((&width, tokens)) if width > 0 => Self::new(tokens, input.dtype(), composed, context),
            _ => bail!("a layer takes rows of vectors, but got the shape {:?}", input.dims()),
        }
    }

    /// Where a token is, for an error message.
    pub fn describe_token(&self, token: usize) -> String {
        let (row, position) = self.rows.locate(token);
        format!("at position {position} of row {row} of the batch")
    }
}

/// Activations between operations: a row for each token.
pub struct Hidden {
    values: Buffer,
    /// The other term of a residual sum, which is left undone in case a norm follows.
    addend: Option<Buffer>,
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
    pub fn new(values: Buffer, origin: Origin) -> Self {
        Self { values, addend: None, origin }
    }

    pub fn sum(values: Buffer, addend: Buffer) -> Self {
        Self { values, addend: Some(addend), origin: Origin::Unsaved }
    }

    pub fn width(&self) -> usize {
        self.values.width()
    }

    pub fn expect_width(&self, width: usize, layer: &str) -> Result<()> {
        if self.width() != width {
            bail!("{layer} takes vectors of width {width}, but got {}", self.width());
        }
        Ok(())
    }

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

/// Calls `change` with the parameter's sum, if it is being trained.
pub fn with_sum<T>(gradient: Option<&Gradient>, change: impl FnOnce(Option<&mut Sum>) -> Result<T>) -> Result<T> {
    match gradient {
        Some(gradient) => gradient.update(|sum| change(Some(sum))),
        None => change(None),
    }
}

/// Gradients are found by a parameter's identity, so a view or a function of one would silently get none.
pub fn refuse_derived<'a>(weights: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
    match weights.into_iter().find(|weight| weight.track_op() && !weight.is_variable()) {
        Some(weight) => bail!("the weight {weight:?} is computed from a parameter: give it as the VarBuilder gave it"),
        None => Ok(()),
    }
}
