//! A block's shared memory, with a check for races.
//!
//! Two accesses are ordered if one thread makes both, if a barrier lies between them, or if one warp makes both with a
//! `bar.warp.sync` between. Each cell remembers its last write and the reads since, so a race is found whichever order
//! the warps happen to run in.

use std::ops::Range;

use super::Result;
use super::kernel::Kernel;
use super::warp::{LANES, Warp};
use crate::floats::poison;

/// A thread, at the time of an access.
#[derive(Clone, Copy)]
pub struct Thread {
    warp: u8,
    lane: u8,
    syncs: u32,
}

/// In place of a warp or a lane: more than one has read the cell.
const SEVERAL: u8 = u8::MAX;

impl Thread {
    #[inline]
    pub fn of(warp: &Warp, lane: usize) -> Self {
        Self { warp: (warp.first_thread / LANES) as u8, lane: lane as u8, syncs: warp.syncs }
    }
}

#[derive(Clone, Copy)]
struct Access {
    by: Thread,
    /// The barriers passed before it.
    barriers: u32,
}

impl Access {
    const NONE: Self = Self { by: Thread { warp: 0, lane: 0, syncs: 0 }, barriers: 0 };

    #[inline]
    fn races_with(self, later: Self) -> bool {
        let (a, b) = (self.by, later.by);
        self.barriers == later.barriers && !(a.warp == b.warp && (a.lane == b.lane || a.syncs < b.syncs))
    }

    /// One access that races with whatever this one or the later one would.
    #[inline]
    fn merge(self, later: Self) -> Self {
        match self.races_with(later) {
            false => later,
            true if self.by.warp == later.by.warp => Self { by: Thread { lane: SEVERAL, ..later.by }, ..later },
            true => Self { by: Thread { warp: SEVERAL, ..later.by }, ..later },
        }
    }
}

#[derive(Clone, Copy)]
struct Cell {
    writes: Access,
    reads: Access,
    /// Whether `writes` were all atomic.
    is_atomic: bool,
    awaits_copy: bool,
    /// Whether it reaches into the gap after a variable.
    is_outside: bool,
}

pub struct SharedMemory {
    bytes: Vec<u8>,
    cells: Vec<Cell>,
    /// The logarithm of a cell's bytes. No instruction of the kernel takes less than a cell.
    cell_shift: u32,
    barriers: u32,
}

#[cold]
fn race(address: u64, thread: Thread, what: &str) -> String {
    format!("race in shared memory at byte {address}: lane {} {what}", thread.lane)
}

impl SharedMemory {
    pub fn new(kernel: &Kernel, dynamic_bytes: usize) -> Self {
        let size = kernel.dynamic_shared_start + dynamic_bytes;
        let cell_bytes = kernel.narrowest_shared_access.unwrap_or(size.next_power_of_two());
        let (writes, reads) = (Access::NONE, Access::NONE);
        let cell = Cell { writes, reads, is_atomic: false, awaits_copy: false, is_outside: false };
        let mut cells = vec![cell; size.div_ceil(cell_bytes)];
        for gap in &kernel.shared_gaps {
            cells[gap.start / cell_bytes..gap.end.div_ceil(cell_bytes)].fill(Cell { is_outside: true, ..cell });
        }
        Self { bytes: poison(size), cells, cell_shift: cell_bytes.ilog2(), barriers: 0 }
    }

    pub fn start_block(&mut self) {
        self.bytes = poison(self.bytes.len());
        self.pass_barrier();
    }

    pub fn pass_barrier(&mut self) {
        self.barriers += 1;
    }

    /// The bytes and the cells of an access, or `None` if it is out of bounds.
    #[inline]
    fn locate(&self, address: u64, size: usize) -> Option<(Range<usize>, Range<usize>)> {
        let (start, end) = (address as usize, address as usize + size);
        let cells = start >> self.cell_shift..end >> self.cell_shift;
        // A gap is wider than any access.
        let is_inside =
            end <= self.bytes.len() && !self.cells[cells.start].is_outside && !self.cells[cells.end - 1].is_outside;
        is_inside.then_some((start..end, cells))
    }

    #[inline(always)]
    pub fn read(&mut self, by: Thread, address: u64, size: usize) -> Result<Option<&[u8]>> {
        let Some((bytes, cells)) = self.locate(address, size) else { return Ok(None) };
        let access = Access { by, barriers: self.barriers };
        for cell in &mut self.cells[cells] {
            if cell.awaits_copy {
                return Err(race(address, by, "reads the target of a cp.async that nobody waited for"));
            }
            if cell.writes.races_with(access) {
                return Err(race(address, by, "reads what another thread wrote, with no barrier between"));
            }
            cell.reads = cell.reads.merge(access);
        }
        Ok(Some(&self.bytes[bytes]))
    }

    /// The place to write `values` to. Threads may write the same value together, as Triton's do.
    pub fn write(&mut self, by: Thread, address: u64, values: &[u8]) -> Result<Option<&mut [u8]>> {
        let is_repeat = self.locate(address, values.len()).is_some_and(|(bytes, _)| self.bytes[bytes] == *values);
        self.modify(by, address, values.len(), |cell| {
            cell.is_atomic = false;
            is_repeat
        })
    }

    pub fn atomic(&mut self, by: Thread, address: u64, size: usize) -> Result<Option<&mut [u8]>> {
        self.modify(by, address, size, |cell| std::mem::replace(&mut cell.is_atomic, true))
    }

    pub fn start_copy(&mut self, by: Thread, address: u64, size: usize) -> Result<Option<()>> {
        let claim = |cell: &mut Cell| {
            (cell.is_atomic, cell.awaits_copy) = (false, true);
            false
        };
        Ok(self.modify(by, address, size, claim)?.map(drop))
    }

    /// The copy counts as a write by the waiting thread, now.
    pub fn finish_copy(&mut self, by: Thread, address: u64, values: &[u8]) {
        let (bytes, cells) = self.locate(address, values.len()).expect("checked when the copy started");
        for cell in &mut self.cells[cells] {
            (cell.writes, cell.awaits_copy) = (Access { by, barriers: self.barriers }, false);
        }
        self.bytes[bytes].copy_from_slice(values);
    }

    /// `update` notes the kind of write in a cell, and tells whether it may meet the earlier writes.
    fn modify(
        &mut self,
        by: Thread,
        address: u64,
        size: usize,
        update: impl Fn(&mut Cell) -> bool,
    ) -> Result<Option<&mut [u8]>> {
        let Some((bytes, cells)) = self.locate(address, size) else { return Ok(None) };
        let access = Access { by, barriers: self.barriers };
        for cell in &mut self.cells[cells] {
            if cell.awaits_copy {
                return Err(race(address, by, "writes the target of a cp.async that nobody waited for"));
            }
            if cell.reads.races_with(access) {
                return Err(race(address, by, "writes what another thread read, with no barrier between"));
            }
            if !update(cell) && cell.writes.races_with(access) {
                return Err(race(address, by, "writes what another thread wrote, with no barrier between"));
            }
            cell.writes = cell.writes.merge(access);
        }
        Ok(Some(&mut self.bytes[bytes]))
    }
}
