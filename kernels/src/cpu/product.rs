//! Matrix products of any size, shared among the rank's threads.
//!
//! A block of `b` is packed into f32 panels, which stay in the cache while strips of `a` pass over them. Packing is
//! repeated on every call: keeping packed weights would save a few percent of the time, but hold two more copies of
//! the model.

use std::cell::RefCell;
use std::ops::Range;

use candle_core::DType;

use super::math::{LANES, convert, dot};
use super::matrix::pieces;
use super::packing::{aligned, pack, pack_tiles, paired, readable};
use super::prefetch::Prefetcher;
use super::simd::{Arithmetic, vectorized};
use super::tiles::{Mode, Output, PACKED_COLUMN, Panels, TILE_ROWS, multiply, panel_width};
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
/// The rows of a bf16 output that are summed in f32 at a time.
const WIDENED_ROWS: usize = 1056;

#[derive(Default)]
struct Scratch {
    packed: Vec<f32>,
    copied: Vec<f32>,
    pairs: Vec<f32>,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
    static WIDENED: RefCell<Vec<f32>> = RefCell::default();
}

/// The floats that a thread keeps after products of matrices with at most this many rows and columns.
pub(crate) fn scratch_elements(is_narrow: bool, rows: f64, columns: f64) -> f64 {
    let [depth, width, widened_rows] = [DEPTH, WIDTH, WIDENED_ROWS].map(|size| size as f64);
    let strip = depth.min(rows) * (STRIP / TILE_ROWS * PACKED_COLUMN) as f64;
    let packed = depth.min(rows.max(columns)) * width.min(columns) + strip;
    packed + if is_narrow { widened_rows.min(rows) * width } else { 0.0 }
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
        return on_one_thread(Arithmetic::fastest(T::DTYPE == DType::BF16), out, a, b, mode);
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

fn on_one_thread<T: Element, O: Element>(unit: Arithmetic, mut out: Output<O>, a: Matrix<T>, b: Matrix<T>, mode: Mode) {
    if let Some(out) = O::as_f32_output(&mut out) {
        return by_blocks(unit, out, a, b, mode);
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
                by_blocks(unit, part, a.rows(rows.clone()), b.columns(columns.clone()), mode.columns(columns));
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

fn by_blocks<T: Element>(unit: Arithmetic, mut out: Output<f32>, a: Matrix<T>, b: Matrix<T>, mode: Mode) {
    if a.rows == 0 || b.columns == 0 {
        return;
    }
    if a.rows == 1 && a.column_stride == 1 && b.column_stride > 1 {
        return SCRATCH.with_borrow_mut(|scratch| by_dots(out.row(0), a, b.t(), mode, scratch));
    }
    if let Some((a, b)) =
        small(a).zip(small(b)).filter(|(_, b)| b.column_stride == 1 && b.columns.is_multiple_of(LANES))
    {
        return multiply(unit, out, a, Panels::Rows(b.values, b.row_stride), mode, &mut []);
    }
    let (width, terms) = (panel_width(unit.arch), if unit.takes_pairs { 2 } else { 1 });
    let of_columns =
        |columns: Range<usize>| even_pieces(b.rows, terms * DEPTH, 8).map(move |rows| (rows, columns.clone()));
    let mut blocks = even_pieces(b.columns, WIDTH, width).flat_map(of_columns).peekable();
    SCRATCH.with_borrow_mut(|Scratch { packed, copied, pairs }| {
        while let Some((inner, columns)) = blocks.next() {
            let (a, block) = (a.columns(inner.clone()), b.rows(inner.clone()).columns(columns.clone()));
            let (panels, panel_size) = (columns.len().div_ceil(width), inner.len().div_ceil(terms) * width);
            let packed = aligned(packed, panels * panel_size);
            if unit.takes_pairs {
                for (own, panel) in pieces(0..block.columns, width).zip(packed.chunks_mut(panel_size)) {
                    pack(unit.arch, paired(block.columns(own).t(), pairs).t(), panel, copied);
                }
            } else {
                pack(unit.arch, block, packed, copied);
            }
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
                let (strip, mut out) = (a.rows(rows.clone()), out.part(rows, columns.clone()));
                let multiply = |rows, tiles: Matrix<f32>| {
                    multiply(unit, out.part(rows, 0..columns.len()), tiles, Panels::Packed(packed), mode, &mut next)
                };
                if unit.takes_pairs {
                    in_tiles(paired(strip, pairs), copied, multiply);
                } else {
                    in_tiles(strip, copied, multiply);
                }
            }
        }
    });
}

/// Calls `visit` with the rows of a strip in a form that tiles read well.
fn in_tiles<T: Element>(strip: Matrix<T>, scratch: &mut Vec<f32>, mut visit: impl FnMut(Range<usize>, Matrix<f32>)) {
    if strip.column_stride == 1 {
        return visit(0..strip.rows, readable(strip, scratch));
    }
    pieces(0..strip.rows, TILE_ROWS).zip(pack_tiles(strip, scratch)).for_each(|(rows, tile)| visit(rows, tile));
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

#[cfg(test)]
mod tests {
    use half::bf16;
    use pulp::Arch;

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
            sets.push(Arch::new());
            for arch in sets {
                check(&|out| on_one_thread(Arithmetic { arch, takes_pairs: false }, out, a, b, mode));
                if T::DTYPE == DType::BF16 {
                    check(&|out| on_one_thread(Arithmetic { arch, takes_pairs: true }, out, a, b, mode));
                }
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
