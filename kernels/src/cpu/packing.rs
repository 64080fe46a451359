//! Copies of a product's operands, in the order and the form in which its tiles read them.

use pulp::Arch;

use super::math::{LANES, convert};
use super::matrix::pieces;
use super::simd::vectorized;
use super::tiles::{PACKED_COLUMN, TILE_ROWS, panel_width};
use super::transpose::transpose;
use super::{Element, Matrix};

/// The columns of a transposed strip that are copied together, so that each tile gets whole cache lines.
const PACKED_AT_ONCE: usize = 8;

/// `count` floats that start a cache line.
pub(super) fn aligned(buffer: &mut Vec<f32>, count: usize) -> &mut [f32] {
    if buffer.len() < count + LANES {
        buffer.resize(count + LANES, 0.0);
    }
    let skip = buffer.as_ptr().align_offset(4 * LANES).min(LANES);
    &mut buffer[skip..][..count]
}

/// A stride for rows of `width` floats, which keeps them from evicting each other.
fn odd_lines(width: usize) -> usize {
    (width.div_ceil(LANES) | 1) * LANES
}

/// A matrix whose column stride is 1 in f32, copied to `scratch` if it is bf16.
pub(super) fn readable<'a, T: Element>(matrix: Matrix<'a, T>, scratch: &'a mut Vec<f32>) -> Matrix<'a, f32> {
    let Matrix { values, rows, columns, row_stride, column_stride } = matrix;
    if let Some(values) = T::as_f32(values) {
        return Matrix { values, rows, columns, row_stride, column_stride };
    }
    let stride = odd_lines(columns);
    let copy = aligned(scratch, rows * stride);
    vectorized!(for (row, to) in copy.chunks_exact_mut(stride).enumerate() {
        convert(to, matrix.row(row));
    });
    Matrix::new(copy, stride).columns(0..columns)
}

/// Copies a transposed strip to `scratch`, with each tile's rows together. Read in place, a tile would take a cache
/// line for each column.
pub(super) fn pack_tiles<'a, T: Element>(
    strip: Matrix<T>,
    scratch: &'a mut Vec<f32>,
) -> impl Iterator<Item = Matrix<'a, f32>> {
    // One more cache line a tile, so that tiles do not evict each other while they are written.
    let (rows, depth, size) = (strip.rows, strip.columns, strip.columns * PACKED_COLUMN + LANES);
    let copy = aligned(scratch, rows.div_ceil(TILE_ROWS) * size);
    vectorized!(for columns in pieces(0..depth, PACKED_AT_ONCE) {
        for (tile, to) in copy.chunks_exact_mut(size).enumerate() {
            let to = &mut to.as_chunks_mut::<PACKED_COLUMN>().0[columns.clone()];
            let from = &strip.values[columns.start * strip.column_stride + tile * TILE_ROWS..];
            for (to, from) in to.iter_mut().zip(from.chunks(strip.column_stride)) {
                match from.first_chunk() {
                    Some(from) => *to = from.map(T::widen),
                    None => convert(to, from),
                }
            }
        }
    });
    let tiles = pieces(0..rows, TILE_ROWS).zip(copy.chunks_exact(size));
    tiles.map(move |(rows, tile)| Matrix::new(&tile[..depth * PACKED_COLUMN], PACKED_COLUMN).t().rows(0..rows.len()))
}

/// Lays `block` out as panels. What lies past its last column is left as it is: those lanes are computed but never
/// stored.
pub(super) fn pack<T: Element>(arch: Arch, block: Matrix<T>, packed: &mut [f32], scratch: &mut Vec<f32>) {
    let (width, depth) = (panel_width(arch), block.rows);
    if block.column_stride == 1 {
        return vectorized!(match width {
            16 => pack_rows(block, packed, 16),
            64 => pack_rows(block, packed, 64),
            _ => pack_rows(block, packed, width),
        });
    }
    for (columns, panel) in pieces(0..block.columns, width).zip(packed.chunks_mut(depth * width)) {
        transpose(arch, readable(block.columns(columns).t(), scratch), panel, width);
    }
}

/// With a constant `width`, a row of a panel is a few instructions.
#[inline(always)]
fn pack_rows<T: Element>(block: Matrix<T>, packed: &mut [f32], width: usize) {
    for row in 0..block.rows {
        let (mut whole_panels, mut at) = (block.row(row).chunks_exact(width), row * width);
        for from in &mut whole_panels {
            convert(&mut packed[at..][..width], from);
            at += block.rows * width;
        }
        if !whole_panels.remainder().is_empty() {
            convert(&mut packed[at..], whole_panels.remainder());
        }
    }
}

/// A bf16 matrix with each two neighbouring columns in the bits of one f32, and a zero beside an odd last one. Later copies
/// add zero to those bits, which changes only what is not finite.
pub(super) fn paired<'a, T: Element>(matrix: Matrix<T>, scratch: &'a mut Vec<f32>) -> Matrix<'a, f32> {
    #[inline(always)]
    fn pair<T: Element>(low: T, high: T) -> f32 {
        f32::from_bits(low.widen().to_bits() >> 16 | high.widen().to_bits())
    }

    let (rows, depth, zero) = (matrix.rows, matrix.columns.div_ceil(2), T::narrow(0.0));
    if matrix.column_stride == 1 {
        let stride = odd_lines(depth);
        let copy = aligned(scratch, rows * stride);
        vectorized!(for (row, to) in copy.chunks_exact_mut(stride).enumerate() {
            let (twos, rest) = matrix.row(row).as_chunks();
            for (to, &[low, high]) in to.iter_mut().zip(twos) {
                *to = pair(low, high);
            }
            if let &[last] = rest {
                to[depth - 1] = pair(last, zero);
            }
        });
        return Matrix::new(copy, stride).columns(0..depth);
    }
    let (columns, stride) = (matrix.t(), odd_lines(rows));
    let copy = aligned(scratch, depth * stride);
    vectorized!(for (first, to) in (0..).step_by(2).zip(copy.chunks_exact_mut(stride)) {
        let lows = to.iter_mut().zip(columns.row(first));
        if first + 1 < columns.rows {
            for ((to, &low), &high) in lows.zip(columns.row(first + 1)) {
                *to = pair(low, high);
            }
        } else {
            lows.for_each(|(to, &low)| *to = pair(low, zero));
        }
    });
    Matrix::new(copy, stride).columns(0..rows).t()
}
