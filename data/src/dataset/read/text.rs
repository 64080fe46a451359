//! A window that slides over a text of any size, which has no byte order mark and `\n` for every line ending.

use std::io::Read;
use std::ops::Range;
use std::path::Path;

use crate::text_file::{clean_part, decoded, line_of};
use crate::{Error, Result};

const CHUNK: u64 = 1 << 18;

pub(super) type Source<'a> = Box<dyn Read + Send + Sync + 'a>;

/// Its offsets count the bytes of the clean text from its start.
pub(in crate::dataset) struct Text<'a> {
    pub path: &'a Path,
    /// `None` once it has ended.
    source: Option<Source<'a>>,
    /// The end of the last chunk, if that may be half of a character or of a line ending.
    undecided: Vec<u8>,
    held: String,
    /// The offset and the line at which `held` starts.
    start: usize,
    line: usize,
    is_blank: bool,
}

impl<'a> Text<'a> {
    pub(super) fn new(source: Source<'a>, path: &'a Path) -> Self {
        Self { source: Some(Box::new(decoded(source))), ..Self::whole(String::new(), path) }
    }

    /// Of a string that needs no cleaning.
    pub(super) fn whole(held: String, path: &'a Path) -> Self {
        Self { path, source: None, undecided: Vec::new(), is_blank: held.trim().is_empty(), held, start: 0, line: 1 }
    }

    /// Reads on until it holds the text up to `end`, or all of it.
    pub fn fill(&mut self, end: usize) -> Result<()> {
        while self.end() < end
            && let Some(source) = &mut self.source
        {
            let mut bytes = std::mem::take(&mut self.undecided);
            match source.take(CHUNK).read_to_end(&mut bytes) {
                Ok(count) if (count as u64) < CHUNK => self.source = None,
                Ok(_) => self.undecided = bytes.split_off(decided(&bytes)),
                Err(error) => return Err(self.error_at(self.end(), line_of(&bytes, bytes.len()), error)),
            }
            let part = clean_part(bytes).map_err(|(line, why)| self.error_at(self.end(), line, why))?;
            self.is_blank = self.is_blank && part.trim_start().is_empty();
            self.held.push_str(&part);
        }
        Ok(())
    }

    /// Lets go of what is before `offset`, if there is enough of that to be worth moving the rest.
    pub fn discard(&mut self, offset: usize) {
        let count = self.floor(offset.max(self.start)) - self.start;
        if count >= self.held.len() / 2 {
            self.line += self.held[..count].matches('\n').count();
            self.held.drain(..count);
            self.start += count;
        }
    }

    /// Of what it has read.
    pub fn end(&self) -> usize {
        self.start + self.held.len()
    }

    pub fn is_finished(&self) -> bool {
        self.source.is_none()
    }

    /// Whether all that it has read is white space.
    pub fn is_blank(&self) -> bool {
        self.is_blank
    }

    pub fn get(&self, range: Range<usize>) -> &str {
        &self.held[range.start - self.start..range.end - self.start]
    }

    pub fn bytes(&self, range: Range<usize>) -> &[u8] {
        &self.held.as_bytes()[range.start - self.start..range.end - self.start]
    }

    /// The nearest offset, at or before this one, that is between two characters.
    pub fn floor(&self, offset: usize) -> usize {
        self.start + self.held.floor_char_boundary(offset - self.start)
    }

    /// The nearest one at or after it, or the end.
    pub fn ceil(&self, offset: usize) -> usize {
        self.start + self.held.ceil_char_boundary(offset - self.start)
    }

    pub fn error(&self, offset: usize, reason: impl ToString) -> Error {
        self.error_at(offset, 1, reason)
    }

    /// `line` counts from 1 at the line of `offset`.
    fn error_at(&self, offset: usize, line: usize, reason: impl ToString) -> Error {
        Error::line(self.path, self.line + line_of(self.held.as_bytes(), offset - self.start) + line - 2, reason)
    }
}

/// How many of these bytes mean the same whatever follows them.
fn decided(bytes: &[u8]) -> usize {
    let is_continuation = |byte: u8| byte & 0xc0 == 0x80;
    match bytes.iter().rev().take(4).position(|&byte| !is_continuation(byte)).map(|back| bytes.len() - 1 - back) {
        Some(last) if bytes[last] == b'\r' || !bytes[last].is_ascii() => last,
        _ => bytes.len(),
    }
}
