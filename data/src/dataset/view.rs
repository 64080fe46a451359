//! A store's tokens as rows of a given length, and what one pass over those finds.

use std::ops::Range;

use girandole_runtime::Key;
use serde::{Deserialize, Serialize};

use super::batch::Document;
use super::cursor::Identity;
use super::progress::{Progress, Report};
use super::store::{Reader, Segment, Store};
use crate::Result;

/// A text whose share is less than this is held out whole, or not at all.
const LEAST_HELD_TOKENS: usize = 16;

#[derive(Debug)]
pub(super) struct View {
    segments: Vec<Segment>,
    /// For each segment, how many rows end with it or before it.
    ends: Vec<usize>,
    /// The inputs in a window of a stream.
    window: usize,
    /// The most tokens in a row's document.
    longest: usize,
}

/// All that needs a pass over the rows. The cache keeps it, so that later starts read none of them.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Summary {
    pub identity: Identity,
    pub tokens: usize,
    pub scored_tokens: usize,
    pub most_documents: usize,
    pub longest_row: usize,
    pub cut_rows: usize,
    pub cut_tokens: usize,
    pub unscored_rows: usize,
}

impl View {
    pub fn new(segments: Vec<Segment>, window: usize, longest: usize) -> Self {
        let running_total = |total: &mut usize, segment: &Segment| {
            *total += match segment {
                Segment::Stream(tokens) => tokens.len().saturating_sub(1).div_ceil(window),
                Segment::Rows(rows) => rows.len(),
            };
            Some(*total)
        };
        Self { ends: segments.iter().scan(0, running_total).collect(), segments, window, longest }
    }

    pub fn rows(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// All but the last `fraction` of each segment, and then that. A text is cut by its tokens, and other segments by
    /// their rows, with the rounding carried on so that small ones give their share together.
    pub fn split(&self, fraction: f64) -> Option<[Self; 2]> {
        let share = |count: usize| (count as f64 * fraction).round() as usize;
        let (mut sides, mut rows, mut held_rows) = ([Vec::new(), Vec::new()], 0, 0);
        for (index, segment) in self.segments.iter().enumerate() {
            let must_give = index + 1 == self.segments.len() && sides[1].is_empty();
            let (range, held, make): (_, _, fn(_) -> _) = match segment {
                Segment::Stream(tokens) if share(tokens.len()) >= LEAST_HELD_TOKENS || must_give => {
                    (tokens, share(tokens.len()).max(2), Segment::Stream)
                }
                Segment::Stream(tokens) => {
                    rows += 1;
                    let is_held = share(rows) > held_rows;
                    held_rows += usize::from(is_held);
                    (tokens, if is_held { tokens.len() } else { 0 }, Segment::Stream)
                }
                Segment::Rows(own) => {
                    rows += own.len();
                    let held = share(rows).saturating_sub(held_rows).max(usize::from(must_give));
                    held_rows += held;
                    (own, held, Segment::Rows)
                }
            };
            let cut = range.end - held.min(range.len());
            let parts = [range.start..cut, cut..range.end].into_iter().zip(&mut sides);
            parts.filter(|(part, _)| !part.is_empty()).for_each(|(part, side)| side.push(make(part)));
        }
        let sides = sides.map(|side| Self::new(side, self.window, self.longest));
        (fraction > 0.0 && sides.iter().all(|side| side.rows() > 0)).then_some(sides)
    }

    /// The segment that a row is in, and its number there.
    fn locate(&self, row: usize) -> (usize, usize) {
        let index = self.ends.partition_point(|&end| end <= row);
        (index, row - index.checked_sub(1).map_or(0, |before| self.ends[before]))
    }

    /// A row's documents, and how many tokens were cut off them.
    pub fn row(&self, reader: &mut Reader, row: usize) -> Result<(Vec<Document>, usize)> {
        let (index, row) = self.locate(row);
        match &self.segments[index] {
            Segment::Stream(tokens) => {
                let start = tokens.start + row * self.window;
                Ok((vec![reader.document(start..tokens.end.min(start + self.window + 1))?], 0))
            }
            Segment::Rows(rows) => {
                let documents = reader.row(rows.start + row)?;
                let cut = documents.iter().map(|tokens| tokens.len().saturating_sub(self.longest)).sum();
                let read = |Range { start, end }| reader.document(start..usize::min(end, start + self.longest));
                Ok((documents.into_iter().map(read).collect::<Result<_>>()?, cut))
            }
        }
    }

    /// Checkpoints hold its two hashes, so they must never change.
    pub fn summarize(&self, store: &Store, report: Report) -> Result<Summary> {
        let (rows, mut reader, mut summary) = (self.rows(), store.reader(true), Summary::default());
        let (mut sample, mut digest) = (Key::new(0), Key::new(0));
        for index in 0..rows {
            if index.is_multiple_of(1024) {
                report(Progress::checking(index, rows));
            }
            let (documents, cut) = self.row(&mut reader, index)?;
            for document in &documents {
                digest = document.mixed_into(digest.with(index as u64));
                if index.is_multiple_of(rows.div_ceil(1024)) {
                    sample = document.tokens.iter().fold(sample, |key, &token| key.with(token.into()));
                }
            }
            let scored: usize = documents.iter().map(|document| document.scored().count()).sum();
            summary.tokens += documents.iter().map(|document| document.tokens.len()).sum::<usize>();
            summary.scored_tokens += scored;
            summary.most_documents = summary.most_documents.max(documents.len());
            summary.longest_row = summary.longest_row.max(documents.iter().map(Document::inputs).sum());
            summary.cut_rows += usize::from(cut > 0);
            summary.cut_tokens += cut;
            summary.unscored_rows += usize::from(scored == 0);
        }
        report(Progress::checking(rows, rows));
        Ok(Summary { identity: Identity { rows, sample: sample.bits(), digest: digest.bits() }, ..summary })
    }
}
