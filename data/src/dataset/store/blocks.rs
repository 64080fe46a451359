//! A file of blocks that each end with a checksum, so that damage is found without reading the whole file first.
//!
//! Its contents are any bytes, then a description of them in JSON, then that description's length.
//!
//! It is read with `pread` and not mapped. Ranks still share the system's one copy of it, while pages that were read do
//! not count as theirs, and a file that is cut short gives an error in place of a signal.

use std::io::{self, ErrorKind, Write};
use std::ops::Range;

use girandole_runtime::Key;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Spool;
use super::writer::cannot_write;

const BLOCK: usize = 4096;
const CONTENTS: usize = BLOCK - 4;

fn checksum(index: usize, contents: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(index as u32);
    hasher.update(contents);
    hasher.finalize()
}

pub(in crate::dataset) struct BlockWriter {
    spool: Spool,
    block: Vec<u8>,
    hash: Key,
}

impl BlockWriter {
    pub fn new(spool: Spool) -> Self {
        Self { spool, block: Vec::with_capacity(BLOCK), hash: Key::new(0) }
    }

    /// A file with nothing but a description.
    pub fn only(description: &impl Serialize, spool: Spool) -> crate::Result<Blocks> {
        let folder = spool.folder().to_owned();
        Self::new(spool).finish(description).map_err(cannot_write(&folder))
    }

    /// Of the contents so far.
    pub fn len(&self) -> usize {
        self.spool.len() / BLOCK * CONTENTS + self.block.len()
    }

    /// Of the contents so far.
    pub fn hash(&self) -> u64 {
        self.hash.with(checksum(0, &self.block).into()).bits()
    }

    pub fn finish(mut self, description: &impl Serialize) -> io::Result<Blocks> {
        let json = serde_json::to_vec(description)?;
        self.write_all(&json)?;
        self.write_all(&(json.len() as u64).to_le_bytes())?;
        self.end_block()?;
        self.spool.flush()?;
        Ok(Blocks(self.spool))
    }

    fn end_block(&mut self) -> io::Result<()> {
        let checksum = checksum(self.spool.len() / BLOCK, &self.block);
        self.hash = self.hash.with(checksum.into());
        self.block.extend(checksum.to_le_bytes());
        self.spool.write_all(&self.block)?;
        self.block.clear();
        Ok(())
    }
}

impl Write for BlockWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.block.len() == CONTENTS {
            self.end_block()?;
        }
        let count = bytes.len().min(CONTENTS - self.block.len());
        self.block.extend_from_slice(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(in crate::dataset) struct Blocks(pub(super) Spool);

impl Blocks {
    fn len(&self) -> usize {
        self.0.len() / BLOCK * CONTENTS + (self.0.len() % BLOCK).saturating_sub(4)
    }

    pub fn description<T: DeserializeOwned>(&self) -> io::Result<T> {
        let mut reader = self.reader(0);
        let end = self.len().checked_sub(8).ok_or(ErrorKind::UnexpectedEof)?;
        let [length] = reader.numbers(end)?;
        let start = end.checked_sub(length).ok_or(ErrorKind::InvalidData)?;
        Ok(serde_json::from_slice(reader.get(start..end)?)?)
    }

    /// Each time that it goes to the file, it reads `ahead` more bytes than it was asked for.
    pub fn reader(&self, ahead: usize) -> BlockReader<'_> {
        BlockReader { blocks: self, ahead, start: 0, held: Vec::new() }
    }
}

pub(in crate::dataset) struct BlockReader<'a> {
    blocks: &'a Blocks,
    ahead: usize,
    /// Where `held` starts in the contents.
    start: usize,
    held: Vec<u8>,
}

impl BlockReader<'_> {
    pub fn get(&mut self, range: Range<usize>) -> io::Result<&[u8]> {
        if range.start < self.start || range.end > self.start + self.held.len() {
            self.load(range.start..self.blocks.len().min(range.end + self.ahead))?;
        }
        Ok(self.held.get(range.start - self.start..range.end - self.start).ok_or(ErrorKind::UnexpectedEof)?)
    }

    /// Numbers of 8 bytes each.
    pub fn numbers<const COUNT: usize>(&mut self, start: usize) -> io::Result<[usize; COUNT]> {
        let (numbers, _) = self.get(start..start + 8 * COUNT)?.as_chunks();
        Ok(std::array::from_fn(|at| u64::from_le_bytes(numbers[at]) as usize))
    }

    fn load(&mut self, range: Range<usize>) -> io::Result<()> {
        let (first, spool) = (range.start / CONTENTS, &self.blocks.0);
        let mut bytes = vec![0; spool.len().min(range.end.div_ceil(CONTENTS) * BLOCK).saturating_sub(first * BLOCK)];
        spool.read_at(&mut bytes, first * BLOCK)?;
        self.start = first * CONTENTS;
        self.held.clear();
        for (block, index) in bytes.chunks(BLOCK).zip(first..) {
            match block.split_last_chunk() {
                Some((contents, &sum)) if checksum(index, contents) == u32::from_le_bytes(sum) => {
                    self.held.extend_from_slice(contents)
                }
                _ => return Err(ErrorKind::InvalidData.into()),
            }
        }
        Ok(())
    }
}
