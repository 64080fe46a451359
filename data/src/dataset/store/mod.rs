//! The tokens of all of a dataset's files, uncut, as four tables in one file:
//!
//! | Table | Each entry |
//! |---|---|
//! | tokens | A token, in the fewest bytes that hold the vocabulary. |
//! | documents | The first token of a row's document, and the one after its last. |
//! | rows | The first document of a row, and the one after its last. |
//! | runs | Tokens that share a label other than themselves: the first, then their count and the label in one number. |
//!
//! Nothing is held in memory for each token or row.

mod blocks;
mod cache;
mod spool;
mod writer;

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use self::blocks::BlockReader;
pub(super) use self::blocks::{BlockWriter, Blocks};
pub(super) use self::cache::Cache;
pub(super) use self::spool::Spool;
pub(super) use self::writer::Writer;
use super::batch::Document;
use crate::{Error, Result};

/// The bytes in an entry of any table but the first.
const ENTRY: usize = 16;

/// A stretch of the data: one file, or several packed texts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Segment {
    /// Tokens that are cut into windows.
    Stream(Range<usize>),
    Rows(Range<usize>),
}

/// What reading the files found, beside tokens.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Findings {
    /// Of the files' sizes and times before they were read.
    pub stamp: u64,
    /// The date that a chat template was given, if it asks for one and was used.
    pub date: Option<String>,
    /// The tokens at which the rows teach a model to stop.
    pub stops: std::collections::BTreeSet<u32>,
    /// Of preference pairs, each whose prompt has more tokens than all before it. So the first that any length cuts is here.
    pub prompts: Vec<(usize, Place)>,
    pub warnings: Vec<String>,
}

/// Where a row is in the files.
#[derive(Serialize, Deserialize)]
pub(super) struct Place {
    pub path: String,
    pub number: usize,
    /// Whether its rows are numbered, and not its lines.
    pub is_table: bool,
}

impl Place {
    pub fn error(&self, reason: String) -> crate::Error {
        (if self.is_table { crate::Error::row } else { crate::Error::line })(
            std::path::Path::new(&self.path),
            self.number,
            reason,
        )
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Contents {
    /// The bytes in a token.
    width: usize,
    /// The bytes of the file that each table takes. Tokens start at 0.
    documents: Range<usize>,
    rows: Range<usize>,
    runs: Range<usize>,
    /// Of the tables.
    pub hash: u64,
    pub segments: Vec<Segment>,
    pub findings: Findings,
}

pub(super) struct Store {
    blocks: Blocks,
    pub contents: Contents,
    /// Its file, if that is in the cache.
    pub path: Option<PathBuf>,
}

impl Store {
    pub fn open(blocks: Blocks, path: Option<PathBuf>) -> io::Result<Self> {
        Ok(Self { contents: blocks.description()?, blocks, path })
    }

    /// A reader that is asked `in_order` reads ahead, and must never be asked to go back.
    pub fn reader(&self, in_order: bool) -> Reader<'_> {
        let [tokens, documents, rows, runs] = [(); 4].map(|()| self.blocks.reader(if in_order { 1 << 16 } else { 0 }));
        Reader { store: self, tokens, documents, rows, runs, in_order, next_run: None }
    }

    fn failed(&self, error: io::Error) -> Error {
        match &self.path {
            Some(path) if matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof) => {
                let advice = std::fs::remove_file(path).map_or("remove it", |()| "it has been removed, so run again");
                Error::file(path, format!("this file of the token cache is damaged: {advice}"))
            }
            _ => Error::file(self.blocks.0.folder(), format!("the tokens kept here cannot be read: {error}")),
        }
    }
}

pub(super) struct Reader<'a> {
    store: &'a Store,
    tokens: BlockReader<'a>,
    documents: BlockReader<'a>,
    rows: BlockReader<'a>,
    runs: BlockReader<'a>,
    in_order: bool,
    /// No run before this one reaches the tokens that will be asked for.
    next_run: Option<usize>,
}

impl Reader<'_> {
    /// The tokens of each of a row's documents.
    pub fn row(&mut self, row: usize) -> Result<Vec<Range<usize>>> {
        let contents = &self.store.contents;
        let documents = self.rows.numbers(contents.rows.start + row * ENTRY).and_then(|[first, end]| {
            let entries = (first..end).map(|at| self.documents.numbers(contents.documents.start + at * ENTRY));
            entries.map(|entry| entry.map(|[start, end]| start..end)).collect()
        });
        documents.map_err(|error| self.store.failed(error))
    }

    pub fn document(&mut self, range: Range<usize>) -> Result<Document> {
        let document =
            self.tokens(&range).and_then(|tokens| Ok(Document { labels: self.labels(&range, &tokens)?, tokens }));
        document.map_err(|error| self.store.failed(error))
    }

    fn tokens(&mut self, range: &Range<usize>) -> io::Result<Vec<u32>> {
        let width = self.store.contents.width;
        let bytes = self.tokens.get(range.start * width..range.end * width)?;
        Ok(match width {
            1 => bytes.iter().map(|&token| token.into()).collect(),
            2 => bytes.as_chunks().0.iter().map(|&token| u16::from_le_bytes(token).into()).collect(),
            _ => bytes.as_chunks().0.iter().map(|&token| u32::from_le_bytes(token)).collect(),
        })
    }

    fn labels(&mut self, range: &Range<usize>, tokens: &[u32]) -> io::Result<Option<Vec<i32>>> {
        let mut labels: Option<Vec<i32>> = None;
        for index in self.first_run(range.start)?..self.store.contents.runs.len() / ENTRY {
            let (run, label) = self.run(index)?;
            if run.start >= range.end {
                break;
            }
            let labels = labels.get_or_insert_with(|| tokens.iter().map(|&token| token as i32).collect());
            labels[run.start.max(range.start) - range.start..run.end.min(range.end) - range.start].fill(label);
        }
        Ok(labels)
    }

    /// The first run that ends after `token`.
    fn first_run(&mut self, token: usize) -> io::Result<usize> {
        let mut among = self.next_run.unwrap_or(0)..self.store.contents.runs.len() / ENTRY;
        while !among.is_empty() {
            let tried = if self.next_run.is_some() { among.start } else { among.start.midpoint(among.end) };
            among = if self.run(tried)?.0.end <= token { tried + 1..among.end } else { among.start..tried };
        }
        self.next_run = self.in_order.then_some(among.start);
        Ok(among.start)
    }

    fn run(&mut self, index: usize) -> io::Result<(Range<usize>, i32)> {
        let [start, rest] = self.runs.numbers(self.store.contents.runs.start + index * ENTRY)?;
        Ok((start..start + (rest >> 32), rest as i32))
    }
}
