//! What an operation implements, and what passes between operations in each direction.
//!
//! It is for Girandole's own layers, and any version may change it.
#![allow(missing_docs)]

use candle_core::{DType, Result, Tensor, bail};
use girandole_kernels::{Buffer, COMPOSED, Kernels, Rows};

use crate::{Context, Deferred, Saved};

/// An operation, written once for all devices: it calls kernels, and says what to save.
pub trait Passes {
    /// The output, and the backward pass.
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)>;

    fn is_trainable(&self) -> bool {
        false
    }

    /// A norm can do the additions of a residual connection that starts at it.
    fn as_fork(&self) -> Option<&dyn Fork> {
        None
    }
}

/// The first operation of a residual branch.
pub trait Fork {
    /// The branch's input, the values that skip the branch, and the backward pass.
    fn fork(&self, input: Hidden, call: &Call) -> Result<(Hidden, Buffer, Join)>;
}

/// Turns the gradients of a branch's input and of the values that skipped it into that of their source.
pub type Join = Box<dyn FnOnce(HiddenGradient, &Buffer, &Deferred) -> Result<HiddenGradient> + Send>;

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

/// Runs backward passes from the last to the first.
pub fn in_reverse(backwards: Vec<Backward>) -> Backward {
    Box::new(move |gradient, deferred| {
        backwards.into_iter().try_rfold(gradient, |gradient, backward| backward(gradient, deferred))
    })
}

/// Operations on a tensor, of one layer or of several, as one node of candle's graph. Between two nodes candle would
/// add each gradient to zeros, and a residual sum could not be left to the next norm.
pub struct Node<'a> {
    input: &'a Tensor,
    values: Buffer,
    hidden: Hidden,
    /// From the first operation that a gradient must reach.
    backwards: Vec<Backward>,
    composed: bool,
}

impl<'a> Node<'a> {
    pub fn new(input: &'a Tensor, composed: bool) -> Result<Self> {
        let values = Buffer::of(input)?;
        Ok(Self {
            input,
            hidden: Hidden::new(values.clone(), Origin::Unsaved),
            values,
            backwards: Vec::new(),
            composed,
        })
    }

    /// Runs one more operation.
    pub fn then(mut self, operation: &dyn Passes, context: &Context) -> Result<Self> {
        let (output, backward) = operation.forward(self.hidden, &Call::on(self.input, self.composed, context)?)?;
        if context.is_training() && (self.input.track_op() || operation.is_trainable() || !self.backwards.is_empty()) {
            self.backwards.push(backward);
        }
        // The next operation cannot count on this one's backward pass.
        Ok(Self { hidden: Hidden { origin: Origin::Unsaved, ..output }, ..self })
    }

    /// The shape of the output so far.
    pub fn dims(&self) -> Vec<usize> {
        [&self.input.dims()[..self.input.rank() - 1], &[self.hidden.width()]].concat()
    }

    pub fn finish(self, context: &Context) -> Result<Tensor> {
        let (shape, Self { input, values, hidden, backwards, composed }) = (self.dims().into(), self);
        let output = hidden.into_values(&Call::on(input, composed, context)?)?;
        if output.is_same(&values) {
            return Ok(input.clone());
        }
        let (input_shape, has_weights) = (input.track_op().then(|| input.shape().clone()), !backwards.is_empty());
        context.attach(input, (output.into_storage()?, shape), has_weights, move |gradient, deferred| {
            let found = in_reverse(backwards)(Buffer::of(gradient)?.into(), deferred)?.values;
            input_shape.map(|shape| found.into_tensor(shape)).transpose()
        })
    }
}
