//! Documents as the tensors of a step.

use std::ops::Range;

use candle_core::{Device, Tensor};
use girandole_runtime::{Activations, Batch, Fork, Key};

use crate::IGNORED;

/// Tokens that attend to each other and, if they differ, their labels: one for each token, not yet shifted.
#[derive(Clone, Debug)]
pub(super) struct Document {
    pub tokens: Vec<u32>,
    pub labels: Option<Vec<i32>>,
}

impl Document {
    /// The positions that have a next token. A row with none has one position of padding.
    pub fn inputs(&self) -> usize {
        self.tokens.len().max(2) - 1
    }

    pub fn label(&self, at: usize) -> i64 {
        self.labels.as_ref().map_or(self.tokens[at].into(), |labels| labels[at].into())
    }

    pub fn mixed_into(&self, key: Key) -> Key {
        let label = |at: usize| if at == 0 { 0 } else { self.label(at) as u64 };
        let pairs = self.tokens.iter().enumerate().map(|(at, &token)| label(at) << 32 | u64::from(token));
        pairs.fold(key.with(self.tokens.len() as u64), Key::with)
    }

    /// The tokens that both start with.
    pub fn common_start(&self, other: &Self) -> usize {
        self.tokens.iter().zip(&other.tokens).take_while(|(own, other)| own == other).count()
    }

    /// The positions of the tokens that are scored.
    pub fn scored(&self) -> impl Iterator<Item = usize> {
        (1..self.tokens.len()).filter(|&at| self.label(at) != IGNORED)
    }
}

/// Rows of tokens. Each document of a packed row is a row of its own here, and has no padding in a
/// `LanguageModel`. For other models, each microbatch is padded to its own longest row.
///
/// A preference pair is one row with a [fork](Batch::fork), but its two answers count apart in [`tokens`](Self::tokens)
/// and [`is_scored`](Self::is_scored), each with the prompt.
#[derive(Clone, Debug)]
pub struct TokenBatch {
    documents: Vec<Document>,
    /// One for every two documents, if those are pairs.
    forks: Vec<Fork>,
}

/// The inputs before any whose label is scored are shared, as far as they are the same.
fn fork(pair: &[Document]) -> Fork {
    let unscored = pair.iter().map(|answer| answer.scored().next().unwrap_or(answer.inputs()) - 1);
    Fork { shared: unscored.fold(pair[0].common_start(&pair[1]), usize::min), second: pair[0].inputs() }
}

impl TokenBatch {
    pub(super) fn new(documents: Vec<Document>, are_pairs: bool) -> Self {
        Self { forks: if are_pairs { documents.chunks(2).map(fork).collect() } else { Vec::new() }, documents }
    }

    /// A hash of each preference pair's tokens and labels. Checkpoints hold these, so they must never change.
    pub fn pair_hashes(&self) -> impl Iterator<Item = u64> {
        let pairs = self.documents.chunks(2).take(self.forks.len());
        pairs.map(|pair| pair[1].mixed_into(pair[0].mixed_into(Key::new(0))).bits())
    }

    /// How many tokens go through the model, scored or not.
    pub fn input_tokens(&self) -> usize {
        let all: usize = self.tokens().map(|row| row.len().saturating_sub(1)).sum();
        all - self.forks.iter().map(|fork| fork.shared).sum::<usize>()
    }

    /// The document and the position of each input of a row.
    fn cells(&self, row: usize) -> impl Iterator<Item = (&Document, usize)> {
        let (first, second) = match self.forks.get(row) {
            Some(fork) => (2 * row, Some((2 * row + 1, fork.shared))),
            None => (row, None),
        };
        let parts = [(first, 0)].into_iter().chain(second).map(|(index, start)| (&self.documents[index], start));
        parts.flat_map(|(document, start)| (start..document.inputs()).map(move |at| (document, at)))
    }

    /// The tokens of each row.
    pub fn tokens(&self) -> impl Iterator<Item = &[u32]> {
        self.documents.iter().map(|row| row.tokens.as_slice())
    }

    /// How many tokens its loss scores.
    pub fn scored_tokens(&self) -> usize {
        self.documents.iter().map(|row| row.scored().count()).sum()
    }

    /// For each token of a row, whether it is scored.
    pub fn is_scored(&self, row: usize) -> impl Iterator<Item = bool> {
        let row = &self.documents[row];
        (0..row.tokens.len()).map(|at| at > 0 && row.label(at) != IGNORED)
    }

    /// A value for each row and each position that has a next token, and `padding` after those.
    fn table<T: candle_core::WithDType>(
        &self,
        rows: Range<usize>,
        padding: T,
        value: impl Fn(&Document, usize) -> T,
    ) -> candle_core::Result<Activations> {
        let length = rows.clone().filter_map(|row| self.row_length(row)).max().unwrap_or(1);
        let cell = |(row, at): (&Document, usize)| if at + 1 < row.tokens.len() { value(row, at) } else { padding };
        let of_row = |row| self.cells(row).map(cell).chain(std::iter::repeat(padding)).take(length);
        let values: Vec<T> = rows.clone().flat_map(of_row).collect();
        Ok(Tensor::from_vec(values, (rows.len(), length), &Device::Cpu)?.into())
    }
}

impl Batch for TokenBatch {
    fn rows(&self) -> usize {
        self.documents.len() - self.forks.len()
    }

    fn inputs(&self, rows: Range<usize>) -> candle_core::Result<Activations> {
        self.table(rows, 0, |row, at| row.tokens[at])
    }

    fn labels(&self, rows: Range<usize>) -> candle_core::Result<Activations> {
        self.table(rows, IGNORED, |row, at| row.label(at + 1))
    }

    fn row_length(&self, row: usize) -> Option<usize> {
        match self.fork(row) {
            Some(Fork { shared, second }) => Some(second + self.documents[2 * row + 1].inputs() - shared),
            None => self.documents.get(row).map(Document::inputs),
        }
    }

    fn fork(&self, row: usize) -> Option<Fork> {
        self.forks.get(row).copied()
    }
}
