//! Documents as the tensors of a step.

use std::ops::Range;

use candle_core::{Device, Tensor};
use girandole_runtime::{Activations, Batch};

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

    /// The positions of the tokens that are scored.
    pub fn scored(&self) -> impl Iterator<Item = usize> {
        (1..self.tokens.len()).filter(|&at| self.label(at) != IGNORED)
    }
}

/// Rows of tokens. Each document of a packed row is a row of its own here, and has no padding in a
/// `LanguageModel`. For other models, each microbatch is padded to its own longest row.
#[derive(Clone, Debug)]
pub struct TokenBatch(pub(super) Vec<Document>);

impl TokenBatch {
    /// The tokens of each row.
    pub fn tokens(&self) -> impl Iterator<Item = &[u32]> {
        self.0.iter().map(|row| row.tokens.as_slice())
    }

    /// How many tokens its loss scores.
    pub fn scored_tokens(&self) -> usize {
        self.0.iter().map(|row| row.scored().count()).sum()
    }

    /// For each token of a row, whether it is scored.
    pub fn is_scored(&self, row: usize) -> impl Iterator<Item = bool> {
        let row = &self.0[row];
        (0..row.tokens.len()).map(|at| at > 0 && row.label(at) != IGNORED)
    }

    /// A value for each row and each position that has a next token, and `padding` after those.
    fn table<T: candle_core::WithDType>(
        &self,
        rows: Range<usize>,
        padding: T,
        value: impl Fn(&Document, usize) -> T,
    ) -> candle_core::Result<Activations> {
        let rows = &self.0[rows];
        let length = rows.iter().map(Document::inputs).max().unwrap_or(1);
        let cell = |row: &Document, at: usize| if at + 1 < row.tokens.len() { value(row, at) } else { padding };
        let values: Vec<T> = rows.iter().flat_map(|row| (0..length).map(move |at| cell(row, at))).collect();
        Ok(Tensor::from_vec(values, (rows.len(), length), &Device::Cpu)?.into())
    }
}

impl Batch for TokenBatch {
    fn rows(&self) -> usize {
        self.0.len()
    }

    fn inputs(&self, rows: Range<usize>) -> candle_core::Result<Activations> {
        self.table(rows, 0, |row, at| row.tokens[at])
    }

    fn labels(&self, rows: Range<usize>) -> candle_core::Result<Activations> {
        self.table(rows, IGNORED, |row, at| row.label(at + 1))
    }

    fn row_length(&self, row: usize) -> Option<usize> {
        self.0.get(row).map(Document::inputs)
    }
}
