//! Matrix products of any size, shared among the rank's threads.
//!
//! A block of `b` is packed into f32 panels, which stay in the cache while strips of `a` pass over them. Packing is
//! repeated on every call: keeping packed weights would save a few percent of the time, but hold two more copies of
//! the model.

use std::cell::RefCell;
use std::ops::Range;

use pulp::Arch;

use super::math::{LANES, convert, dot};
use super::matrix::pieces;
use super::simd::vectorized;
use super::tiles::{Mode, Output, PACKED_COLUMN, Panels, Prefetcher, TILE_ROWS, multiply, panel_width, transpose};
use super::{Element, Matrix};

/// Products smaller than this many multiplications are not worth a second thread. Reading `b` takes as long as
/// multiplying it by [`LANES`] rows.
const PARALLEL_WORK: usize = 1 << 21;
/// The depth and width of a packed block of `b`.
const DEPTH: usize = 256;
const WIDTH: usize = 768;
/// Factors whose memory spans at most this many floats each stay in the L1 cache, and are read where they are.
const UNPACKED: usize = 4096;
/// The rows in a strip of `a`.
const STRIP: usize = 96;
/// The columns of a transposed strip that are copied together, so that each tile gets whole cache lines.
const PACKED_AT_ONCE: usize = 8;
/// The rows of a bf16 output that are summed in f32 at a time.
const WIDENED_ROWS: usize = 1056;

#[derive(Default)]
struct Scratch {
    packed: Vec<f32>,
    copied: Vec<f32>,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
    static WIDENED: RefCell<Vec<f32>> = RefCell::default();
}

/// The floats that a thread keeps after products of matrices with at most this many rows and columns.
pub(crate) fn scratch_elements(is_narrow: bool, rows: f64, columns: f64) -> f64 {
    let [depth, width, widened_rows] = [DEPTH, WIDTH, WIDENED_ROWS].map(|size| size as f64);
    let packed = depth.min(rows.max(columns)) * (width.min(columns) + (STRIP / TILE_ROWS * PACKED_COLUMN) as f64);
    packed + if is_narrow { widened_rows.min(rows) * width } else { 0.0 }
}

/// `count` floats that start a cache line.
fn aligned(buffer: &mut Vec<f32>, count: usize) -> &mut [f32] {
    if buffer.len() < count + LANES {
        buffer.resize(count + LANES, 0.0);
    }
    let skip = buffer.as_ptr().align_offset(4 * LANES).min(LANES);
    &mut buffer[skip..][..count]
}

/// `a × b`, summed in f32, where `a` has at least one column.
///
/// Each element is summed in the same order however the work is shared, so results do not depend on the thread count.
pub fn product<T: Element, O: Element>(out: Output<O>, a: Matrix<T>, b: Matrix<T>, mode: Mode) {
    assert!(out.rows() == a.rows && a.columns == b.rows && b.columns == out.columns());
    share(out, a, b, mode, rayon::current_num_threads());
}

fn share<T: Element, O: Element>(out: Output<O>, a: Matrix<T>, b: Matrix<T>, mode: Mode, threads: usize) {
    if threads < 2 || a.rows.max(LANES) * a.columns * b.columns < PARALLEL_WORK {
        return on_one_thread(Arch::new(), out, a, b, mode);
    }
    let (some, others) = (threads / 2, threads - threads / 2);
    let cut = |length: usize, unit: usize| (length * some / threads).next_multiple_of(unit).min(length);
    // Each part packs all of its `b`, so cutting the columns repeats less work.
    if b.columns >= 128 && 2 * b.columns >= a.rows {
        let cut = cut(b.columns, LANES);
        let (left, right) = out.split_columns(cut);
        rayon::join(
            || share(left, a, b.columns(0..cut), mode.columns(0..cut), some),
            || share(right, a, b.columns(cut..b.columns), mode.columns(cut..b.columns), others),
        );
    } else {
        let cut = cut(a.rows, 2);
        let (top, bottom) = out.split_rows(cut);
        rayon::join(
            || share(top, a.rows(0..cut), b, mode, some),
            || share(bottom, a.rows(cut..a.rows), b, mode, others),
        );
    }
}

fn on_one_thread<T: Element, O: Element>(arch: Arch, mut out: Output<O>, a: Matrix<T>, b: Matrix<T>, mode: Mode) {
    if let Some(out) = O::as_f32_output(&mut out) {
        return by_blocks(arch, out, a, b, mode);
    }
    WIDENED.with_borrow_mut(|widened| {
        for rows in pieces(0..a.rows, WIDENED_ROWS) {
            for columns in pieces(0..b.columns, WIDTH) {
                let mut out = out.part(rows.clone(), columns.clone());
                let mut sums = Output::new(aligned(widened, rows.len() * WIDTH), WIDTH);
                if mode == Mode::Add {
                    vectorized!(for row in 0..rows.len() {
                        convert(sums.row(row), out.row(row));
                    });
                }
                let part = sums.part(0..rows.len(), 0..columns.len());
                by_blocks(arch, part, a.rows(rows.clone()), b.columns(columns.clone()), mode.columns(columns));
                vectorized!(for row in 0..rows.len() {
                    convert(out.row(row), sums.row(row));
                });
            }
        }
    });
}

/// `0..length` in pieces of at most `most`, and about equal, since a short last one would be slow.
fn even_pieces(length: usize, most: usize, unit: usize) -> impl Iterator<Item = Range<usize>> {
    pieces(0..length, length.div_ceil(length.div_ceil(most)).next_multiple_of(unit))
}

fn by_blocks<T: Element>(arch: Arch, mut out: Output<f32>, a: Matrix<T>, b: Matrix<T>, mode: Mode) {
    if a.rows == 0 || b.columns == 0 {
        return;
    }
    if a.rows == 1 && a.column_stride == 1 && b.column_stride > 1 {
        return SCRATCH.with_borrow_mut(|scratch| by_dots(out.row(0), a, b.t(), mode, scratch));
    }
    if let Some((a, b)) =
        small(a).zip(small(b)).filter(|(_, b)| b.column_stride == 1 && b.columns.is_multiple_of(LANES))
    {
        return multiply(arch, out, a, Panels::Rows(b.values, b.row_stride), mode, &mut []);
    }
    let width = panel_width(arch);
    let of_columns = |columns: Range<usize>| even_pieces(b.rows, DEPTH, 8).map(move |rows| (rows, columns.clone()));
    let mut blocks = even_pieces(b.columns, WIDTH, width).flat_map(of_columns).peekable();
    SCRATCH.with_borrow_mut(|Scratch { packed, copied }| {
        while let Some((inner, columns)) = blocks.next() {
            let (a, panels) = (a.columns(inner.clone()), columns.len().div_ceil(width));
            let packed = aligned(packed, inner.len() * panels * width);
            pack(arch, b.rows(inner.clone()).columns(columns.clone()), packed, copied);
            // The next block of `b`, and the next strip of `a`.
            let mut next = [Prefetcher::default(), Prefetcher::default()];
            if let Some((rows, columns)) = blocks.peek().cloned() {
                next[0] = Prefetcher::new(b.rows(rows).columns(columns), a.rows, panels);
            }
            let mode = if inner.start == 0 { mode.columns(columns.clone()) } else { Mode::Add };
            for rows in pieces(0..a.rows, STRIP) {
                if rows.end < a.rows {
                    next[1] = Prefetcher::new(a.rows(rows.end..a.rows.min(rows.end + STRIP)), STRIP, panels);
                }
                let mut multiply = |rows, a| {
                    multiply(arch, out.part(rows, columns.clone()), a, Panels::Packed(packed), mode, &mut next)
                };
                if a.column_stride == 1 {
                    multiply(rows.clone(), readable(a.rows(rows), copied));
                } else {
                    let tiles = pack_tiles(a.rows(rows.clone()), copied);
                    pieces(rows, TILE_ROWS).zip(tiles).for_each(|(rows, tile)| multiply(rows, tile));
                }
            }
        }
    });
}

/// The matrix, if it is in f32 and needs no packing. It is no deeper than a block, so its sums keep their order.
fn small<T: Element>(matrix: Matrix<'_, T>) -> Option<Matrix<'_, f32>> {
    let Matrix { values, rows, columns, row_stride, column_stride } = matrix;
    let is_small = (rows * row_stride).max(columns * column_stride) <= UNPACKED && rows.max(columns) <= DEPTH;
    Some(Matrix { values: T::as_f32(values).filter(|_| is_small)?, rows, columns, row_stride, column_stride })
}

/// One row times a transposed matrix, as in generation. Packing would take several times as long as this.
fn by_dots<T: Element>(out: &mut [f32], a: Matrix<T>, rows: Matrix<T>, mode: Mode, scratch: &mut Scratch) {
    let a = readable(a, &mut scratch.packed).row(0);
    for index in 0..out.len() {
        let row = readable(rows.rows(index..index + 1), &mut scratch.copied).row(0);
        out[index] = vectorized!(dot(a, row)) + mode.addends(out).map_or(0.0, |addends| addends[index]);
    }
}

/// A matrix whose column stride is 1 in f32, copied to `scratch` if it is bf16.
fn readable<'a, T: Element>(matrix: Matrix<'a, T>, scratch: &'a mut Vec<f32>) -> Matrix<'a, f32> {
    let Matrix { values, rows, columns, row_stride, column_stride } = matrix;
    if let Some(values) = T::as_f32(values) {
        return Matrix { values, rows, columns, row_stride, column_stride };
    }
    // An odd number of cache lines, so that rows do not evict each other.
    let stride = (columns.div_ceil(LANES) | 1) * LANES;
    let copy = aligned(scratch, rows * stride);
    vectorized!(for (row, to) in copy.chunks_exact_mut(stride).enumerate() {
        convert(to, matrix.row(row));
    });
    Matrix::new(copy, stride).columns(0..columns)
}

/// Copies a transposed strip to `scratch`, with each tile's rows together. Read in place, a tile would take a cache
/// line for each column.
fn pack_tiles<'a, T: Element>(strip: Matrix<T>, scratch: &'a mut Vec<f32>) -> impl Iterator<Item = Matrix<'a, f32>> {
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
fn pack<T: Element>(arch: Arch, block: Matrix<T>, packed: &mut [f32], scratch: &mut Vec<f32>) {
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

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    fn view<T>(values: &[T], rows: usize, columns: usize, transposed: bool) -> Matrix<'_, T> {
        let (rows, columns) = if transposed { (columns, rows) } else { (rows, columns) };
        let inner = Matrix::new(values, columns + 3).rows(1..rows + 1).columns(2..columns + 2);
        if transposed { inner.t() } else { inner }
    }

    /// Small whole numbers multiply and add exactly, so every path must give the same bits.
    fn check_products<T: Element, O: Element>() {
        let values: Vec<T> = (0..400_000u64).map(|i| T::narrow((i * i / 7 % 9) as f32 - 4.0)).collect();
        let pool = rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap();
        let mut shapes =
            vec![(1, 1, 1), (100, 270, 530), (301, 515, 17), (7, 8, 64), (97, 31, 129), (1100, 9, 20), (7, 5, 800)];
        shapes.extend([(16, 32, 96), (15, 100, 32), (37, 16, 112)]);
        shapes.extend((1..80).map(|n| (1 + n % 13, 1 + n * 7 % 19, n)));
        for (case, (m, k, n)) in shapes.iter().flat_map(|&shape| (0..12).map(move |case| (case, shape))) {
            let (a, b) = (view(&values, m, k, case & 1 == 1), view(&values[5..], k, n, case & 2 == 2));
            let bias = Vec::from_iter((0..n).map(|j| (j % 5) as f32));
            let mode = [Mode::Add, Mode::Set, Mode::Biased(&bias)][case / 4];
            let at = |x: Matrix<T>, i: usize, j: usize| x.values[i * x.row_stride + j * x.column_stride].widen();
            let mut expected = vec![O::narrow(1.0); m * (n + 2)];
            for (i, j) in (0..m).flat_map(|i| (0..n).map(move |j| (i, j))) {
                let start = [1.0, 0.0, bias[j]][case / 4];
                expected[i * (n + 2) + j] = O::narrow(start + (0..k).map(|p| at(a, i, p) * at(b, p, j)).sum::<f32>());
            }
            let check = |run: &dyn Fn(Output<O>)| {
                let mut out = vec![O::narrow(1.0); m * (n + 2)];
                run(Output::new(&mut out, n + 2).part(0..m, 0..n));
                assert!(out == expected, "{m} x {k} x {n}, case {case}");
            };
            check(&|out| pool.install(|| product(out, a, b, mode)));
            let mut sets = vec![Arch::Scalar];
            #[cfg(target_arch = "x86_64")]
            sets.extend(pulp::x86::V3::try_new().map(Arch::V3));
            for set in sets.drain(..) {
                check(&|out| on_one_thread(set, out, a, b, mode));
            }
        }
    }

    #[test]
    fn every_instruction_set_type_and_thread_count_gives_the_plain_product() {
        check_products::<f32, f32>();
        check_products::<bf16, f32>();
        check_products::<bf16, bf16>();
    }
}
