//! Writes the tables of a [`Store`](super::Store).

use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::{BlockWriter, Blocks, Contents, ENTRY, Findings, Segment, Spool};
use crate::dataset::batch::Document;
use crate::{Error, Result};

pub(in crate::dataset) struct Writer {
    /// Tokens go straight to the file, and the other tables follow them at the end.
    file: BlockWriter,
    folder: PathBuf,
    width: usize,
    documents: Spool,
    rows: Spool,
    runs: Spool,
    segments: Vec<Segment>,
    /// Whether the next row belongs to the last segment.
    is_in_file: bool,
    /// The most inputs in a row, if documents are packed.
    pack: Option<usize>,
    /// The first document that is in no row yet, and the inputs of all such.
    waiting: (usize, usize),
    /// The first token that is in no segment yet.
    stream_start: usize,
}

/// Its path is the folder, by which a caller can tell it from an error in the data.
pub(super) fn cannot_write(folder: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::file(folder, format!("tokens cannot be written here: {error}"))
}

fn push(table: &mut Spool, entry: [usize; 2]) -> io::Result<()> {
    table.write_all(entry.map(|number| (number as u64).to_le_bytes()).as_flattened())
}

impl Writer {
    pub fn new(file: Spool, vocabulary: usize, pack: Option<usize>) -> Self {
        let folder = file.folder().to_owned();
        let [documents, rows, runs] = [(); 3].map(|()| Spool::new(&folder));
        let width = [1, 2].into_iter().find(|width| vocabulary <= 1 << (8 * width)).unwrap_or(4);
        let file = BlockWriter::new(file);
        let (segments, is_in_file, waiting, stream_start) = Default::default();
        Self { file, folder, width, documents, rows, runs, segments, is_in_file, pack, waiting, stream_start }
    }

    /// How many tokens it has been given.
    pub fn len(&self) -> usize {
        self.file.len() / self.width
    }

    pub fn has_rows(&self) -> bool {
        !self.segments.is_empty() || self.waiting.1 > 0
    }

    /// Adds to the present stream.
    pub fn tokens(&mut self, tokens: &[u32]) -> Result<()> {
        self.write_tokens(tokens).map_err(cannot_write(&self.folder))
    }

    /// Ends a text. One token alone predicts nothing, and is left out.
    pub fn end_stream(&mut self) -> Result<()> {
        let tokens = std::mem::replace(&mut self.stream_start, self.file.len() / self.width)..self.len();
        let Some(window) = self.pack else {
            self.segments.extend((tokens.len() > 1).then_some(Segment::Stream(tokens)));
            return Ok(());
        };
        let is_long = tokens.len() > window;
        self.add_packed(tokens, window).map_err(cannot_write(&self.folder))?;
        if is_long { self.end_file() } else { Ok(()) }
    }

    /// The next rows get a segment of their own.
    pub fn end_file(&mut self) -> Result<()> {
        if self.waiting.1 > 0 {
            self.end_row().map_err(cannot_write(&self.folder))?;
        }
        self.is_in_file = false;
        Ok(())
    }

    pub fn row(&mut self, documents: &[Document]) -> Result<()> {
        self.write_row(documents).map_err(cannot_write(&self.folder))
    }

    pub fn finish(mut self, findings: Findings) -> Result<Blocks> {
        self.end_file()?;
        let Self { mut file, width, segments, .. } = self;
        let mut append = |table: Spool| {
            let start = file.len();
            table.copy_to(&mut file).map(|()| start..file.len()).map_err(cannot_write(&self.folder))
        };
        let (documents, rows, runs) = (append(self.documents)?, append(self.rows)?, append(self.runs)?);
        let contents = Contents { width, documents, rows, runs, hash: file.hash(), segments, findings };
        file.finish(&contents).map_err(cannot_write(&self.folder))
    }

    /// A document that is longer than a row is cut as a text is, so that no token goes unscored.
    fn add_packed(&mut self, tokens: Range<usize>, window: usize) -> io::Result<()> {
        for start in (tokens.start..tokens.end.saturating_sub(1)).step_by(window) {
            let inputs = window.min(tokens.end - 1 - start);
            if self.waiting.1 + inputs > window {
                self.end_row()?;
            }
            push(&mut self.documents, [start, start + inputs + 1])?;
            self.waiting.1 += inputs;
        }
        Ok(())
    }

    fn end_row(&mut self) -> io::Result<()> {
        let (end, row) = (self.documents.len() / ENTRY, self.rows.len() / ENTRY);
        match self.segments.last_mut().filter(|_| self.is_in_file) {
            Some(Segment::Rows(rows)) => rows.end += 1,
            _ => self.segments.push(Segment::Rows(row..row + 1)),
        }
        self.is_in_file = true;
        push(&mut self.rows, [std::mem::replace(&mut self.waiting, (end, 0)).0, end])
    }

    fn write_tokens(&mut self, tokens: &[u32]) -> io::Result<()> {
        let each = tokens.iter();
        match self.width {
            1 => self.file.write_all(&each.map(|&token| token as u8).collect::<Vec<_>>()),
            2 => {
                self.file.write_all(each.map(|&token| (token as u16).to_le_bytes()).collect::<Vec<_>>().as_flattened())
            }
            _ => self.file.write_all(each.map(|&token| token.to_le_bytes()).collect::<Vec<_>>().as_flattened()),
        }
    }

    fn write_row(&mut self, documents: &[Document]) -> io::Result<()> {
        for document in documents {
            let start = self.len();
            self.write_tokens(&document.tokens)?;
            self.write_runs(document, start)?;
            self.stream_start = self.len();
            match self.pack {
                Some(window) => self.add_packed(start..self.stream_start, window)?,
                None => push(&mut self.documents, [start, self.stream_start])?,
            }
        }
        if self.pack.is_some() { Ok(()) } else { self.end_row() }
    }

    fn write_runs(&mut self, Document { tokens, labels }: &Document, start: usize) -> io::Result<()> {
        let mut at = 0;
        for run in labels.as_deref().unwrap_or_default().chunk_by(|left, right| left == right) {
            if tokens[at..at + run.len()].iter().any(|&token| token as i32 != run[0]) {
                push(&mut self.runs, [start + at, run.len() << 32 | run[0] as u32 as usize])?;
            }
            at += run.len();
        }
        Ok(())
    }
}
