//! Hints that bring memory into the cache while tiles compute.

use super::Matrix;
use super::tiles::TILE_ROWS;

const CACHE_LINE: usize = 64;

/// Memory that will be needed next. Each tile asks for a share of it while it computes.
#[derive(Default)]
pub(super) struct Prefetcher {
    address: usize,
    /// In bytes.
    stride: usize,
    row_bytes: usize,
    rows: usize,
    rows_per_tile: usize,
}

impl Prefetcher {
    /// Spreads `block` over the tiles of a product with an output of this size.
    pub fn new<T>(block: Matrix<T>, rows: usize, panels: usize) -> Self {
        let block = if block.column_stride == 1 { block } else { block.t() };
        let (stride, row_bytes) = (block.row_stride * size_of::<T>(), block.columns * size_of::<T>());
        let rows_per_tile = block.rows.div_ceil(rows.div_ceil(TILE_ROWS) * panels).min(8);
        Self { address: block.values.as_ptr() as usize, stride, row_bytes, rows: block.rows, rows_per_tile }
    }

    #[inline(always)]
    pub fn fetch_some(&mut self) {
        for _ in 0..self.rows_per_tile.min(self.rows) {
            prefetch(self.address, self.row_bytes);
            (self.address, self.rows) = (self.address + self.stride, self.rows - 1);
        }
    }
}

#[inline(always)]
pub(super) fn prefetch(address: usize, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (0..bytes).step_by(CACHE_LINE) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: a prefetch is a hint that cannot fault, and every x86-64 CPU has it.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address + line)) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (address, bytes, CACHE_LINE);
}
