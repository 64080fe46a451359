//! A store's tokens as rows of a given length, and what one pass over those finds.

use std::ops::Range;

use girandole_runtime::Key;
use serde::{Deserialize, Serialize};

use super::batch::Document;
use super::cursor::Identity;
use super::progress::{Progress, Report};
use super::store::{Reader, Segment, Store};
use crate::Result;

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

    /// All but the last `fraction`, and then that: of the tokens if there is just one stream, and otherwise of the rows.
    pub fn split(&self, fraction: f64) -> Option<[Self; 2]> {
        let kept = |count: usize, least: usize| {
            let held = ((count as f64 * fraction).round() as usize).max(least);
            count.checked_sub(held).filter(|&kept| fraction > 0.0 && kept >= least)
        };
        let (index, parts) = if let [Segment::Stream(tokens)] = &self.segments[..] {
            let cut = tokens.start + kept(tokens.len(), 2)?;
            (0, [tokens.start..cut, cut..tokens.end].map(Segment::Stream))
        } else {
            let (index, row) = self.locate(kept(self.rows(), 1)?);
            let parts = match &self.segments[index] {
                Segment::Rows(rows) => [rows.start..rows.start + row, rows.start + row..rows.end].map(Segment::Rows),
                Segment::Stream(tokens) => {
                    let cut = tokens.start + row * self.window;
                    [tokens.start..cut + 1, cut..tokens.end].map(Segment::Stream)
                }
            };
            (index, parts)
        };
        let sides = [[&self.segments[..index], &parts[..1]], [&parts[1..], &self.segments[index + 1..]]];
        Some(sides.map(|side| Self::new(side.concat(), self.window, self.longest)))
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
                digest = with_document(digest.with(index as u64), document);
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

fn with_document(key: Key, document: &Document) -> Key {
    let label = |at: usize| if at == 0 { 0 } else { document.label(at) as u64 };
    let pairs = document.tokens.iter().enumerate().map(|(at, &token)| label(at) << 32 | u64::from(token));
    pairs.fold(key.with(document.tokens.len() as u64), Key::with)
}
