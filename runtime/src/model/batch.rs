//! The rows of a step.

use std::ops::Range;

use candle_core::{Result, bail};

use super::{Activations, join};
use crate::error::within;

/// The rows of one step. Every rank is given the same batch, and takes only what it needs from it.
///
/// Tensors are made per microbatch, so each microbatch can have its own padding. They may be on any device.
pub trait Batch {
    /// The number of rows.
    fn rows(&self) -> usize;
    /// The first layer's input for these rows.
    fn inputs(&self, rows: Range<usize>) -> Result<Activations>;
    /// What the loss compares the output of these rows with.
    fn labels(&self, rows: Range<usize>) -> Result<Activations>;

    /// What a row takes to compute, in any unit. If every row has a cost, `Microbatches::Auto` groups them into
    /// microbatches of equal cost, whatever their order. Layers then find a row by [`Context::row`](crate::Context::row).
    fn row_cost(&self, _row: usize) -> Option<f64> {
        None
    }

    /// The second dimension of all of a row's tensors when it is taken alone. If every row has a length, a model that
    /// [takes unpadded rows](crate::Model::unpadded_row_cost) gets them end to end.
    fn row_length(&self, _row: usize) -> Option<usize> {
        None
    }

    /// [`inputs`](Self::inputs) for rows that were grouped by cost, which ascend but need not be neighbours. By default
    /// the rows' own tensors are joined along their first dimension, so override this if they need padding.
    fn inputs_at(&self, rows: &[usize]) -> Result<Activations> {
        join_rows(rows, |row| self.inputs(row), "inputs_at")
    }

    /// The same for [`labels`](Self::labels).
    fn labels_at(&self, rows: &[usize]) -> Result<Activations> {
        join_rows(rows, |row| self.labels(row), "labels_at")
    }

    /// Neighbouring rows that give the same number stay in one microbatch, in their order, so that layers and the loss
    /// may compare them: the two answers of a preference pair, say. Sizes of microbatches then count groups.
    fn group(&self, row: usize) -> usize {
        row
    }

    /// Where a row has two continuations of one start, which is then computed once. It needs a [length](Self::row_length),
    /// and a model that [takes forks](crate::Model::takes_forks).
    fn fork(&self, _row: usize) -> Option<Fork> {
        None
    }

    /// In generation, the position at which its one row goes on from the last prediction. That row has a
    /// [length](Self::row_length), and only its last position's output is wanted. See
    /// [`Pipeline::takes_slices`](crate::Pipeline::takes_slices).
    fn earlier_positions(&self, _row: usize) -> Option<usize> {
        None
    }
}

/// A row's tokens are a shared start, a first branch, and a second. That one takes the positions after the start again,
/// and does not see the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fork {
    /// The tokens of the start.
    pub shared: usize,
    /// The index in the row of the second branch's first token. Each branch has at least one.
    pub second: usize,
}

/// The rows of each group.
pub(crate) fn groups(batch: &dyn Batch) -> Vec<Range<usize>> {
    let rows: Vec<_> = (0..batch.rows()).collect();
    rows.chunk_by(|&a, &b| batch.group(a) == batch.group(b)).map(|group| group[0]..group[0] + group.len()).collect()
}

fn join_rows(rows: &[usize], of: impl Fn(Range<usize>) -> Result<Activations>, method: &str) -> Result<Activations> {
    let parts = rows.iter().map(|&row| of(row..row + 1)).collect::<Result<Vec<_>>>()?;
    join(&parts).map_err(|cause| within(format_args!("rows of other shapes need a Batch::{method} that pads"), cause))
}

/// A batch of tensors whose first dimension is the rows.
#[derive(Clone, Debug)]
pub struct TensorBatch {
    inputs: Activations,
    labels: Activations,
    rows: usize,
}

impl TensorBatch {
    /// `inputs` and `labels` are each a tensor or a `Vec` of them. For prediction, `labels` may be empty.
    pub fn new(inputs: impl Into<Activations>, labels: impl Into<Activations>) -> Result<Self> {
        let (inputs, labels) = (inputs.into(), labels.into());
        let Some(&rows) = inputs.first().and_then(|first| first.dims().first()) else {
            bail!("a batch needs an input whose first dimension is the rows");
        };
        if let Some(odd) = inputs.iter().chain(labels.iter()).find(|tensor| tensor.dims().first() != Some(&rows)) {
            bail!("the batch has {rows} rows, but one of its tensors has the shape {:?}", odd.dims());
        }
        Ok(Self { inputs, labels, rows })
    }
}

impl Batch for TensorBatch {
    fn rows(&self) -> usize {
        self.rows
    }

    fn inputs(&self, rows: Range<usize>) -> Result<Activations> {
        self.inputs.map(|tensor| tensor.narrow(0, rows.start, rows.len()))
    }

    fn labels(&self, rows: Range<usize>) -> Result<Activations> {
        self.labels.map(|tensor| tensor.narrow(0, rows.start, rows.len()))
    }
}
