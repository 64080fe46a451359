//! Rows with a [fork](girandole_runtime::Batch::fork), as runs of tokens that follow each other.

use std::ops::Range;

use candle_core::{Result, Tensor};
use girandole_kernels::{Buffer, Rows};
use girandole_runtime::Fork;
use girandole_runtime::operation::Call;

/// Tokens of one branch of a row. The shared start counts as part of the first.
#[derive(Clone)]
pub(super) struct Run {
    /// The number of its span in the microbatch.
    pub span: usize,
    place: usize,
    /// In the microbatch.
    pub tokens: Range<usize>,
    /// In the row.
    pub indices: Range<usize>,
    /// A row with none has its end here.
    pub fork: Fork,
    pub row_length: usize,
}

impl Run {
    /// Those of a microbatch that has any fork. They also end where a row's start does, if `parts_start`.
    pub fn all(call: &Call, parts_start: bool) -> Option<Vec<Self>> {
        let (spans, sliced) = (call.context.spans(), call.context.slice().and_then(|slice| slice.row_length));
        spans.iter().find_map(|span| call.context.fork(span))?;
        let mut all = Vec::new();
        for (span, (own, (place, tokens))) in spans.iter().zip(call.rows.spans()).enumerate() {
            let (start, end) = (own.start, own.start + tokens.len());
            let row_length = sliced.filter(|_| span == 0).unwrap_or(end);
            let fork = call.context.fork(own).unwrap_or(Fork { shared: row_length, second: row_length });
            let edges =
                [start, if parts_start { fork.shared } else { 0 }, fork.second, end].map(|at| at.clamp(start, end));
            all.extend(edges.windows(2).filter(|ends| ends[0] < ends[1]).map(|ends| {
                let tokens = tokens.start + ends[0] - start..tokens.start + ends[1] - start;
                Self { span, place, tokens, indices: ends[0]..ends[1], fork, row_length }
            }));
        }
        Some(all)
    }

    pub fn is_second(&self) -> bool {
        self.indices.start >= self.fork.second
    }

    pub fn starts_second(&self) -> bool {
        self.indices.start == self.fork.second
    }

    /// That of a token of its branch, by its index in the row.
    pub fn position(&self, index: usize) -> usize {
        if self.is_second() { index - self.fork.second + self.fork.shared } else { index }
    }

    /// It alone, as kernels take it.
    pub fn rows(&self) -> Rows {
        Rows::after(self.position(self.indices.start), [(self.place, self.tokens.len())])
    }

    /// Its vectors, with no copy if `all` is [`sharable`].
    pub fn of(&self, all: &Buffer) -> Result<Buffer> {
        Buffer::of(&all.to_tensor()?.narrow(0, self.tokens.start, self.tokens.len())?)
    }
}

/// Each token's position, if the microbatch has any fork.
pub(super) fn positions(call: &Call) -> Option<Vec<u32>> {
    let runs = Run::all(call, false)?;
    Some(runs.iter().flat_map(|run| run.indices.clone().map(|index| run.position(index) as u32)).collect())
}

/// The microbatch's rows, but with each one that has a fork as two, of which either may be empty in a slice.
pub(super) fn branches(call: &Call) -> Rows {
    let fork_of =
        |index: usize| call.context.spans().get(index).and_then(|span| Some((span.start, call.context.fork(span)?)));
    Rows::new(call.rows.spans().enumerate().flat_map(|(index, (place, tokens))| {
        let first = fork_of(index).map(|(start, fork)| fork.second.saturating_sub(start).min(tokens.len()));
        first.into_iter().chain([tokens.len() - first.unwrap_or(0)]).map(move |length| (place, length))
    }))
}

pub(super) fn tensor(buffer: Buffer) -> Result<Tensor> {
    let shape = (buffer.rows(), buffer.width());
    buffer.into_tensor(shape)
}

pub(super) fn sharable(buffer: Buffer) -> Result<Buffer> {
    Buffer::of(&tensor(buffer)?)
}

/// The runs' vectors, end to end.
pub(super) fn joined(parts: impl IntoIterator<Item = Buffer>) -> Result<Buffer> {
    Buffer::of(&Tensor::cat(&parts.into_iter().map(tensor).collect::<Result<Vec<_>>>()?, 0)?)
}
