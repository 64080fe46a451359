//! The rows of one microbatch, and their tensors.

use std::collections::BTreeMap;
use std::ops::Range;

use candle_core::{Result, Tensor, bail};
use girandole_kernels::Rows;

use super::{Activations, Batch, Fork, Model, Slice};

/// The part of one row that a microbatch computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Span {
    /// The row's place among all the rows of the step.
    pub row: usize,
    /// The number of the row's [group](Batch::group).
    pub group: usize,
    /// Its first position in the row. Past a [fork](Batch::fork), that counts the tokens of both branches.
    pub start: usize,
    /// The number of its positions, if the rows lie [end to end](Model::unpadded_row_cost).
    pub length: Option<usize>,
}

/// The spans of one microbatch.
#[derive(Clone, Debug)]
pub(crate) struct MicrobatchRows {
    /// There is at least one.
    spans: Vec<Span>,
    /// The rows of the step's earlier batches.
    earlier_rows: usize,
    unpadded: Option<Rows>,
    /// The first span, if that is not its whole row.
    slice: Option<Slice>,
    /// By their rows' places.
    forks: BTreeMap<usize, Fork>,
}

/// The length of each row, if the batch tells them and the model takes its rows end to end.
pub(crate) fn unpadded_lengths(model: &dyn Model, batch: &dyn Batch) -> Option<Vec<usize>> {
    model.unpadded_row_cost(1)?;
    (0..batch.rows()).map(|row| batch.row_length(row)).collect()
}

impl MicrobatchRows {
    /// With `lengths`, which are those of all the batch's rows, they lie end to end. Otherwise `rows` ascend.
    pub fn new(
        batch: &dyn Batch,
        rows: impl IntoIterator<Item = usize>,
        earlier_rows: usize,
        lengths: Option<&[usize]>,
    ) -> Self {
        let span = |row| Span {
            row: earlier_rows + row,
            group: batch.group(row),
            start: batch.earlier_positions(row).unwrap_or(0),
            length: lengths.map(|lengths| lengths[row]),
        };
        let own = Self::of_spans(rows.into_iter().map(span).collect(), earlier_rows);
        let forks = own.rows().filter_map(|row| Some((earlier_rows + row, batch.fork(row)?))).collect();
        let first = own.spans[0].row - earlier_rows;
        let generated = batch.earlier_positions(first).and_then(|start| Some((start, batch.row_length(first)?)));
        Self { slice: generated.map(|(start, length)| Slice { start, length, row_length: None }), forks, ..own }
    }

    /// The same with only these positions of the first row. The rows lie end to end.
    pub fn sliced(mut self, positions: Range<usize>) -> Self {
        let slice = Slice { start: positions.start, length: positions.len(), row_length: self.spans[0].length };
        (self.spans[0].start, self.spans[0].length) = (slice.start, Some(slice.length));
        Self { slice: Some(slice), forks: self.forks, ..Self::of_spans(self.spans, self.earlier_rows) }
    }

    /// Some of its tokens, end to end, for a layer that takes each apart. Padded rows have `padded` positions each.
    pub fn tokens(&self, tokens: Range<usize>, padded: usize) -> Self {
        let own = self.spans.iter().scan(0, |end, span| {
            let first = std::mem::replace(end, *end + span.length.unwrap_or(padded));
            let kept = first.max(tokens.start)..tokens.end.min(*end);
            Some((!kept.is_empty()).then(|| Span {
                start: span.start + kept.start - first,
                length: Some(kept.len()),
                ..*span
            }))
        });
        Self { forks: self.forks.clone(), ..Self::of_spans(own.flatten().collect(), self.earlier_rows) }
    }

    /// Of a generated row.
    pub fn last_position(&self) -> Self {
        Self::of_spans(
            vec![Span { start: self.slice.map_or(0, |slice| slice.end() - 1), ..self.spans[0] }],
            self.earlier_rows,
        )
    }

    /// For no batch.
    pub fn starting_at(row: usize) -> Self {
        Self::of_spans(vec![Span { row, group: 0, start: 0, length: None }], row)
    }

    fn of_spans(spans: Vec<Span>, earlier_rows: usize) -> Self {
        let lengths: Option<Vec<_>> = spans.iter().map(|span| Some((span.row, span.length?))).collect();
        let unpadded = lengths.map(|lengths| Rows::after(spans[0].start, lengths));
        Self { unpadded, spans, earlier_rows, slice: None, forks: BTreeMap::new() }
    }

    /// Its spans at these places, with each list as a group of its own.
    pub fn select(&self, groups: &[&[usize]]) -> Self {
        let mut spans: Vec<Span> = Vec::new();
        for places in groups {
            let own = self.spans[places[0]].group;
            let group = own.wrapping_add(usize::from(spans.last().is_some_and(|last| last.group == own)));
            spans.extend(places.iter().map(|&place| Span { group, ..self.spans[place] }));
        }
        Self { forks: self.forks.clone(), ..Self::of_spans(spans, self.earlier_rows) }
    }

    pub fn fork(&self, span: &Span) -> Option<Fork> {
        self.forks.get(&span.row).copied()
    }

    /// Refuses a fork that would be computed as a plain row, or that is not within its row.
    pub fn check_forks(&self, model: &dyn Model, batch: &dyn Batch) -> Result<()> {
        for (row, span) in self.rows().zip(&self.spans) {
            let Some(Fork { shared, second }) = self.fork(span) else { continue };
            if !model.takes_forks() || span.length.is_none() {
                bail!(
                    "row {row} has two branches, as a preference pair does. That needs a model that takes forks, such as \
                     `Pairwise`, and cannot be predicted"
                );
            }
            if shared >= second || Some(second) >= batch.row_length(row) {
                bail!("row {row} forks at {shared} and {second}, which leaves a branch with no token");
            }
        }
        Ok(())
    }

    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    pub fn slice(&self) -> Option<Slice> {
        self.slice
    }

    /// Whether its one row goes on in the next prediction.
    pub fn is_generated(&self) -> bool {
        self.slice.is_some_and(|slice| slice.row_length.is_none())
    }

    /// Each span's row of the batch.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = usize> + Clone {
        self.spans.iter().map(|span| span.row - self.earlier_rows)
    }

    pub fn unpadded(&self) -> Option<&Rows> {
        self.unpadded.as_ref()
    }

    /// The place of row `index` in the step. A layer may have made more rows, which count on from the last.
    pub fn place(&self, index: usize) -> usize {
        let last = self.spans.len() - 1;
        self.spans[index.min(last)].row + index.saturating_sub(last)
    }

    pub fn inputs(&self, batch: &dyn Batch) -> Result<Activations> {
        self.fetch(|rows| batch.inputs(rows), |rows| batch.inputs_at(rows))
    }

    pub fn labels(&self, batch: &dyn Batch) -> Result<Activations> {
        self.fetch(|rows| batch.labels(rows), |rows| batch.labels_at(rows))
    }

    fn fetch(
        &self,
        of_range: impl Fn(Range<usize>) -> Result<Activations>,
        of_any: impl FnOnce(&[usize]) -> Result<Activations>,
    ) -> Result<Activations> {
        let rows: Vec<_> = self.rows().collect();
        let Some(unpadded) = &self.unpadded else {
            let are_neighbours = rows.windows(2).all(|pair| pair[0] + 1 == pair[1]);
            return if are_neighbours { of_range(rows[0]..rows[0] + rows.len()) } else { of_any(&rows) };
        };
        let of_row = |(index, (&row, (_, tokens))): (usize, (&usize, (usize, Range<usize>)))| {
            let slice = self.slice.filter(|_| index == 0).and_then(|slice| Some((slice.start, slice.row_length?)));
            let (start, whole) = slice.unwrap_or((0, tokens.len()));
            of_range(row..row + 1)?.map(|tensor| match tensor.dims() {
                [1, length, ..] if *length == whole => tensor.squeeze(0)?.narrow(0, start, tokens.len()),
                dims => bail!("row {row} has the length {whole}, but one of its tensors is {dims:?}"),
            })
        };
        join(&rows.iter().zip(unpadded.spans()).enumerate().map(of_row).collect::<Result<Vec<_>>>()?)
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
