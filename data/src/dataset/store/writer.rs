//! Writes the tables of a [`Store`](super::Store).

use std::io::{self, Write};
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
    /// Whether all tokens form one stream.
    is_packed: bool,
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
    pub fn new(file: Spool, vocabulary: usize, is_packed: bool) -> Self {
        let folder = file.folder().to_owned();
        let [documents, rows, runs] = [(); 3].map(|()| Spool::new(&folder));
        let width = [1, 2].into_iter().find(|width| vocabulary <= 1 << (8 * width)).unwrap_or(4);
        let file = BlockWriter::new(file);
        Self { file, folder, width, documents, rows, runs, segments: Vec::new(), is_packed, stream_start: 0 }
    }

    /// How many tokens it has been given.
    pub fn len(&self) -> usize {
        self.file.len() / self.width
    }

    /// Adds to the present stream.
    pub fn tokens(&mut self, tokens: &[u32]) -> Result<()> {
        self.write_tokens(tokens).map_err(cannot_write(&self.folder))
    }

    /// The next tokens get windows of their own, unless all are packed.
    pub fn end_stream(&mut self) {
        if !self.is_packed {
            self.add_stream();
        }
    }

    pub fn row(&mut self, documents: &[Document]) -> Result<()> {
        self.write_row(documents).map_err(cannot_write(&self.folder))
    }

    pub fn finish(mut self, findings: Findings) -> Result<Blocks> {
        self.add_stream();
        let Self { mut file, width, segments, .. } = self;
        let mut append = |table: Spool| {
            let start = file.len();
            table.copy_to(&mut file).map(|()| start..file.len()).map_err(cannot_write(&self.folder))
        };
        let (documents, rows, runs) = (append(self.documents)?, append(self.rows)?, append(self.runs)?);
        let contents = Contents { width, documents, rows, runs, hash: file.hash(), segments, findings };
        file.finish(&contents).map_err(cannot_write(&self.folder))
    }

    /// One token alone predicts nothing, and is left out.
    fn add_stream(&mut self) {
        let tokens = self.stream_start..self.len();
        self.stream_start = tokens.end;
        self.segments.extend((tokens.len() > 1).then_some(Segment::Stream(tokens)));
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
        let (first, row) = (self.documents.len() / ENTRY, self.rows.len() / ENTRY);
        for document in documents {
            let start = self.len();
            self.write_tokens(&document.tokens)?;
            self.write_runs(document, start)?;
            if !self.is_packed {
                push(&mut self.documents, [start, start + document.tokens.len()])?;
            }
        }
        if self.is_packed {
            return Ok(());
        }
        self.stream_start = self.len();
        match self.segments.last_mut() {
            Some(Segment::Rows(rows)) => rows.end += 1,
            _ => self.segments.push(Segment::Rows(row..row + 1)),
        }
        push(&mut self.rows, [first, first + documents.len()])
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
