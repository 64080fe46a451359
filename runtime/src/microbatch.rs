//! The rows of one microbatch, and their tensors.

use std::ops::Range;

use candle_core::{Result, Tensor, bail};
use girandole_kernels::Rows;

use crate::{Activations, Batch, Model};

/// Some rows of a batch.
#[derive(Clone, Debug)]
pub(crate) struct Selection {
    /// They ascend, and there is at least one.
    rows: Vec<usize>,
    /// The rows of the step's earlier batches.
    earlier_rows: usize,
    unpadded: Option<Rows>,
    pub earlier_positions: Option<usize>,
}

/// The length of each row, if the batch tells them and the model takes its rows end to end.
pub(crate) fn unpadded_lengths(model: &dyn Model, batch: &dyn Batch) -> Option<Vec<usize>> {
    model.unpadded_row_cost(1)?;
    (0..batch.rows()).map(|row| batch.row_length(row)).collect()
}

impl Selection {
    /// With `lengths`, which are those of all the batch's rows, the rows lie end to end.
    pub fn new(rows: Vec<usize>, earlier_rows: usize, lengths: Option<&[usize]>) -> Self {
        let unpadded = lengths.map(|lengths| Rows::new(rows.iter().map(|&row| (earlier_rows + row, lengths[row]))));
        Self { rows, earlier_rows, unpadded, earlier_positions: None }
    }

    pub fn rows(&self) -> &[usize] {
        &self.rows
    }

    pub fn unpadded(&self) -> Option<&Rows> {
        self.unpadded.as_ref()
    }

    /// The place of row `index` in the step. A layer may have made more rows, which count on from the last.
    pub fn place(&self, index: usize) -> usize {
        let last = self.rows.len() - 1;
        self.earlier_rows + self.rows[index.min(last)] + index.saturating_sub(last)
    }

    pub fn inputs(&self, batch: &dyn Batch) -> Result<Activations> {
        self.fetch(|rows| batch.inputs(rows), || batch.inputs_at(&self.rows))
    }

    pub fn labels(&self, batch: &dyn Batch) -> Result<Activations> {
        self.fetch(|rows| batch.labels(rows), || batch.labels_at(&self.rows))
    }

    fn fetch(
        &self,
        of_range: impl Fn(Range<usize>) -> Result<Activations>,
        of_any: impl FnOnce() -> Result<Activations>,
    ) -> Result<Activations> {
        let span = self.rows[0]..self.rows[self.rows.len() - 1] + 1;
        let Some(unpadded) = &self.unpadded else {
            return if span.len() == self.rows.len() { of_range(span) } else { of_any() };
        };
        let of_row = |(&row, (_, tokens)): (&usize, (usize, Range<usize>))| {
            of_range(row..row + 1)?.map(|tensor| match tensor.dims() {
                [1, length, ..] if *length == tokens.len() => tensor.squeeze(0),
                dims => bail!("row {row} has the length {}, but one of its tensors is {dims:?}", tokens.len()),
            })
        };
        join(&self.rows.iter().zip(unpadded.spans()).map(of_row).collect::<Result<Vec<_>>>()?)
    }
}

/// Joins the parts' tensors along their first dimension.
pub(crate) fn join(parts: &[Activations]) -> Result<Activations> {
    let count = parts.first().map_or(0, |first| first.len());
    if let Some(odd) = parts.iter().find(|part| part.len() != count) {
        bail!("one row of the batch has {count} tensors, but another has {}", odd.len());
    }
    (0..count).map(|index| Tensor::cat(&parts.iter().map(|part| &part[index]).collect::<Vec<_>>(), 0)).collect()
}
