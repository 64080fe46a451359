//! Bytes that are written once and then read anywhere: in memory while they are few, and otherwise in a file.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// The most bytes in memory, unless no file can be made.
const BUFFER: usize = 4 << 20;

pub(in crate::dataset) struct Spool {
    /// Where its file is, or will be. A file that it makes itself has no name, and so ends with the process.
    folder: PathBuf,
    file: Option<File>,
    in_file: usize,
    /// The bytes that follow those in the file.
    buffer: Vec<u8>,
}

impl Spool {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), file: None, in_file: 0, buffer: Vec::new() }
    }

    pub fn of_file(file: File, folder: &Path) -> io::Result<Self> {
        Ok(Self { in_file: file.metadata()?.len() as usize, file: Some(file), ..Self::new(folder) })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn len(&self) -> usize {
        self.in_file + self.buffer.len()
    }

    /// It must have been flushed.
    pub fn read_at(&self, bytes: &mut [u8], start: usize) -> io::Result<()> {
        let Some(file) = &self.file else {
            bytes.copy_from_slice(self.buffer.get(start..start + bytes.len()).ok_or(io::ErrorKind::UnexpectedEof)?);
            return Ok(());
        };
        file.read_exact_at(bytes, start as u64)
    }

    pub fn copy_to(mut self, to: &mut impl Write) -> io::Result<()> {
        self.flush()?;
        for start in (0..self.len()).step_by(BUFFER) {
            let mut bytes = vec![0; BUFFER.min(self.len() - start)];
            self.read_at(&mut bytes, start)?;
            to.write_all(&bytes)?;
        }
        Ok(())
    }
}

impl Write for Spool {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let fills_buffer = (self.buffer.len() + bytes.len()) / BUFFER > self.buffer.len() / BUFFER;
        self.buffer.extend_from_slice(bytes);
        if fills_buffer {
            self.file = self.file.take().or_else(|| tempfile::tempfile_in(&self.folder).ok());
            self.flush()?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if let Some(file) = &self.file {
            file.write_all_at(&self.buffer, self.in_file as u64)?;
            self.in_file += self.buffer.len();
            self.buffer.clear();
        }
        Ok(())
    }
}
