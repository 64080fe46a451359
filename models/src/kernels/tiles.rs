//! The matrix product on one thread, and all of this crate's unsafe code.
//!
//! A block of `b` is packed into panels a few vectors wide, which stay in the L2 cache. A tile of six rows of the
//! output then lives in registers while it runs down one panel. Packing is repeated on every call: keeping packed
//! weights would save a few percent of the time, but hold two more copies of the model.

use std::cell::RefCell;
use std::marker::PhantomData;

use pulp::{Arch, Simd, WithSimd};

use super::Matrix;

const TILE_ROWS: usize = 6;
/// The depth and width of a packed block of `b`.
const DEPTH: usize = 256;
const WIDTH: usize = 256;
/// A transposed `a` is copied this many rows at a time, since its own stride is often a power of two, which makes
/// its elements evict each other from the cache. The copy's stride is not one.
const COPIED_ROWS: usize = 96;
const COPIED_STRIDE: usize = COPIED_ROWS + 16;
/// Floats in a cache line.
const LINE: usize = 16;

thread_local! {
    static SCRATCH: RefCell<Vec<f32>> = RefCell::new(vec![0.0; LINE + DEPTH * (WIDTH + COPIED_STRIDE)]);
}

/// The sole right to write a rectangle of a slice. Unlike a slice, it can be split by columns.
pub struct Output<'a> {
    start: *mut f32,
    rows: usize,
    columns: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: it stands for a `&mut` to its elements, and splitting gives parts that share none.
unsafe impl Send for Output<'_> {}

impl<'a> Output<'a> {
    pub fn new(values: &'a mut [f32], rows: usize, columns: usize, stride: usize) -> Self {
        assert!(rows > 0 && columns <= stride && (rows - 1) * stride + columns <= values.len());
        Self { start: values.as_mut_ptr(), rows, columns, stride, borrow: PhantomData }
    }

    pub fn split_rows(self, at: usize) -> (Self, Self) {
        assert!(at <= self.rows);
        (
            Self { rows: at, ..self },
            Self { start: self.start.wrapping_add(at * self.stride), rows: self.rows - at, ..self },
        )
    }

    pub fn split_columns(self, at: usize) -> (Self, Self) {
        assert!(at <= self.columns);
        (Self { columns: at, ..self }, Self { start: self.start.wrapping_add(at), columns: self.columns - at, ..self })
    }
}

/// `out += a × b`.
pub fn add_product(out: Output, a: Matrix, b: Matrix) {
    add_product_with(Arch::new(), out, a, b);
}

pub fn add_product_with(instructions: Arch, out: Output, a: Matrix, b: Matrix) {
    assert!(out.rows == a.rows && a.columns == b.rows && b.columns == out.columns);
    if a.rows == 0 || a.columns == 0 || b.columns == 0 {
        return;
    }
    for Matrix { values, rows, columns, row_stride, column_stride } in [a, b] {
        assert!((rows - 1) * row_stride + (columns - 1) * column_stride < values.len());
    }
    SCRATCH.with_borrow_mut(|scratch| {
        let skip = scratch.as_ptr().align_offset(4 * LINE).min(LINE);
        instructions.dispatch(Product { out, a, b, scratch: &mut scratch[skip..] });
    });
}

/// Made only once its shapes agree and its matrices are known to lie within their slices.
struct Product<'a> {
    out: Output<'a>,
    a: Matrix<'a>,
    b: Matrix<'a>,
    scratch: &'a mut [f32],
}

impl WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        if S::IS_SCALAR {
            return self.portable();
        }
        let Self { out, a, b, scratch } = self;
        let (packed, copied) = scratch.split_at_mut(DEPTH * WIDTH);
        let block_at = |level: usize, column: usize| {
            b.rows(level..b.rows.min(level + DEPTH)).columns(column.min(b.columns)..b.columns.min(column + WIDTH))
        };
        for column in (0..b.columns).step_by(WIDTH) {
            for level in (0..b.rows).step_by(DEPTH) {
                let (block, levels) = (block_at(level, column), level..b.rows.min(level + DEPTH));
                pack::<S>(block, packed);
                let next = if levels.end < b.rows { block_at(levels.end, column) } else { block_at(0, column + WIDTH) };
                let mut ahead =
                    Ahead::new(next, a.rows.div_ceil(TILE_ROWS) * block.columns.div_ceil(panel_width::<S>()));
                for row in (0..a.rows).step_by(COPIED_ROWS) {
                    let mut strip = a.rows(row..a.rows.min(row + COPIED_ROWS)).columns(levels.clone());
                    if strip.column_stride > COPIED_STRIDE {
                        for (from, to) in strip
                            .values
                            .chunks(strip.column_stride)
                            .zip(copied.chunks_mut(COPIED_STRIDE))
                            .take(strip.columns)
                        {
                            copy(&mut to[..strip.rows], from);
                        }
                        strip = Matrix { values: copied, column_stride: COPIED_STRIDE, ..strip };
                    }
                    let start = out.start.wrapping_add(row * out.stride + column);
                    // SAFETY: `strip.rows` by `block.columns` elements from `start` lie within `out`, `strip` is a
                    // part of `a` or a copy of one, and `block` was just packed.
                    unsafe { tiles(simd, start, out.stride, strip, packed, block.columns, &mut ahead) };
                }
            }
        }
    }
}

impl Product<'_> {
    /// For CPUs with none of the vector instructions that `pulp` knows.
    fn portable(self) {
        let Self { out, a, b, .. } = self;
        let [a_row, a_column, b_row, b_column, out_row] =
            [a.row_stride, a.column_stride, b.row_stride, b.column_stride, out.stride].map(|stride| stride as isize);
        let (m, n, k, a, b) = (a.rows, b.columns, a.columns, a.values.as_ptr(), b.values.as_ptr());
        let serial = gemm::Parallelism::None;
        // SAFETY: all three matrices lie within their slices, and `out` is borrowed apart from the others.
        unsafe {
            gemm::gemm(
                m, n, k, out.start, 1, out_row, true, a, a_column, a_row, b, b_column, b_row, 1.0, 1.0, false, false,
                false, serial,
            );
        }
    }
}

/// The next block of `b`. Weights are rarely in the cache, so each tile asks for a share while it computes.
struct Ahead<'a> {
    rest: Matrix<'a>,
    rows_per_tile: usize,
}

impl<'a> Ahead<'a> {
    #[inline(always)]
    fn new(block: Matrix<'a>, tiles: usize) -> Self {
        let rest = if block.column_stride == 1 { block } else { block.t() };
        Self { rest, rows_per_tile: if rest.columns == 0 { 0 } else { rest.rows.div_ceil(tiles).min(4) } }
    }

    #[inline(always)]
    fn fetch_some(&mut self) {
        for _ in 0..self.rows_per_tile.min(self.rest.rows) {
            prefetch(self.rest.values.as_ptr(), self.rest.columns);
            self.rest = self.rest.rows(1..self.rest.rows);
        }
    }
}

#[inline(always)]
fn prefetch(start: *const f32, count: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (0..count).step_by(LINE) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: a prefetch is a hint that cannot fault, and every x86-64 CPU has it.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(start.wrapping_add(line).cast()) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (start, count);
}

/// The floats across a panel. A tile takes 24 of 32 registers, or 12 of 16.
const fn panel_width<S: Simd>() -> usize {
    S::F32_LANES * if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

/// `copy_from_slice` without its call, which costs more than these short copies.
#[inline(always)]
fn copy(to: &mut [f32], from: &[f32]) {
    let (lines, rest) = from[..to.len()].as_chunks::<LINE>();
    let (to_lines, to_rest) = to.as_chunks_mut::<LINE>();
    for (to, from) in to_lines.iter_mut().zip(lines) {
        // Adding zero keeps the compiler from turning the loop back into that call.
        let mut line = *from;
        for value in &mut line {
            *value += 0.0;
        }
        *to = line;
    }
    if !rest.is_empty() {
        to_rest.copy_from_slice(rest);
    }
}

/// Lays `block` out as panels, each with its rows one after another. What lies past its last column is left as it
/// is: those lanes are computed but never stored.
#[inline(always)]
fn pack<S: Simd>(block: Matrix, packed: &mut [f32]) {
    let (width, depth) = (panel_width::<S>(), block.rows);
    let place = |row: usize, column: usize| (column / width * depth + row) * width + column % width;
    if block.column_stride == 1 {
        for row in 0..depth {
            let from = &block.values[row * block.row_stride..][..block.columns];
            for (panel, from) in from.chunks(width).enumerate() {
                copy(&mut packed[place(row, panel * width)..][..from.len()], from);
            }
        }
        return;
    }
    let whole = |length: usize| if cfg!(target_arch = "x86_64") { length / 8 * 8 } else { 0 };
    let (whole_rows, whole_columns) = (whole(depth), whole(block.columns));
    #[cfg(target_arch = "x86_64")]
    for column in (0..whole_columns).step_by(8) {
        for row in (0..whole_rows).step_by(8) {
            let from = &block.values[column * block.column_stride + row..][..7 * block.column_stride + 8];
            let to = &mut packed[place(row, column)..][..7 * width + 8];
            // SAFETY: on x86-64 every `S` but the scalar one has AVX, and both slices were cut to hold 8 rows of 8.
            unsafe { transpose(from.as_ptr(), block.column_stride, to.as_mut_ptr(), width) };
        }
    }
    for column in 0..block.columns {
        for row in if column < whole_columns { whole_rows } else { 0 }..depth {
            packed[place(row, column)] = block.values[column * block.column_stride + row];
        }
    }
}

/// # Safety
///
/// The CPU has AVX, and both pointers are valid for 8 rows of 8 floats at their strides.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn transpose(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
    use std::arch::x86_64::{
        _mm256_loadu2_m128, _mm256_shuffle_ps, _mm256_storeu_ps, _mm256_unpackhi_ps, _mm256_unpacklo_ps,
    };
    // SAFETY: the caller's promise. Each pass turns four columns; the halves of a register hold rows i and i + 4.
    unsafe {
        for half in [0, 4] {
            let at = |row: usize| from.add(row * from_stride + half);
            let (r0, r1) = (_mm256_loadu2_m128(at(4), at(0)), _mm256_loadu2_m128(at(5), at(1)));
            let (r2, r3) = (_mm256_loadu2_m128(at(6), at(2)), _mm256_loadu2_m128(at(7), at(3)));
            let low = (_mm256_unpacklo_ps(r0, r1), _mm256_unpacklo_ps(r2, r3));
            let high = (_mm256_unpackhi_ps(r0, r1), _mm256_unpackhi_ps(r2, r3));
            for (row, (upper, lower)) in [(half, low), (half + 2, high)] {
                _mm256_storeu_ps(to.add(row * to_stride), _mm256_shuffle_ps::<0x44>(upper, lower));
                _mm256_storeu_ps(to.add((row + 1) * to_stride), _mm256_shuffle_ps::<0xee>(upper, lower));
            }
        }
    }
}

/// Adds `a` times a packed block to the output at `out`.
///
/// # Safety
///
/// `out` is valid for `a.rows` by `columns` floats, `a` lies within its slice, and `packed` holds `columns` columns of
/// depth `a.columns`.
#[inline(always)]
unsafe fn tiles<S: Simd>(
    simd: S,
    out: *mut f32,
    stride: usize,
    a: Matrix,
    packed: &[f32],
    columns: usize,
    ahead: &mut Ahead,
) {
    let width = panel_width::<S>();
    for row in (0..a.rows).step_by(TILE_ROWS) {
        let a = a.rows(row..a.rows.min(row + TILE_ROWS));
        for column in (0..columns).step_by(width) {
            let (out, columns) = (out.wrapping_add(row * stride + column), width.min(columns - column));
            let panel = packed[column * a.columns..][..width * a.columns].as_ptr();
            ahead.fetch_some();
            macro_rules! by_size {
                ($(($rows:literal, $vectors:literal))*) => {
                    match (a.rows.next_multiple_of(2), columns.div_ceil(S::F32_LANES)) {
                        // SAFETY: the caller's promise, for these rows and this panel.
                        $(($rows, $vectors) => unsafe { tile::<S, $rows, $vectors>(simd, out, stride, columns, a, panel) },)*
                        _ => unreachable!("a tile has at most 6 rows of 4 vectors"),
                    }
                };
            }
            by_size!((6, 4)(6, 3)(6, 2)(6, 1)(4, 4)(4, 3)(4, 2)(4, 1)(2, 4)(2, 3)(2, 2)(2, 1));
        }
    }
}

/// # Safety
///
/// As for [`tiles`], with `ROWS` or one fewer rows, and `columns` that end within the last of `VECTORS` vectors.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "loops over constant ranges unroll into registers")]
unsafe fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    out: *mut f32,
    stride: usize,
    columns: usize,
    a: Matrix,
    mut panel: *const f32,
) {
    let lanes = S::F32_LANES;
    let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
    // With an odd number of rows, the last is computed twice and stored once.
    let offsets: [usize; ROWS] =
        std::array::from_fn(|row| if row + 1 < ROWS { row } else { a.rows - 1 } * a.row_stride);
    let mut level = a.values.as_ptr();
    // SAFETY: reads stay within `a` and the panel, and writes within `a.rows` by `columns` of the output.
    unsafe {
        for row in 0..ROWS {
            prefetch(out.wrapping_add(row * stride), VECTORS * lanes);
        }
        for _ in 0..a.columns {
            let b = panel.cast::<[S::f32s; VECTORS]>().read_unaligned();
            for row in 0..ROWS {
                let factor = simd.splat_f32s(*level.add(offsets[row]));
                for vector in 0..VECTORS {
                    sums[row][vector] = simd.mul_add_e_f32s(factor, b[vector], sums[row][vector]);
                }
            }
            (level, panel) = (level.wrapping_add(a.column_stride), panel.add(panel_width::<S>()));
        }
        for row in 0..ROWS {
            if row + 1 == ROWS && a.rows < ROWS {
                break;
            }
            for vector in 0..VECTORS {
                let to = out.add(row * stride + vector * lanes);
                if vector + 1 < VECTORS || columns == VECTORS * lanes {
                    let to = to.cast::<S::f32s>();
                    to.write_unaligned(simd.add_f32s(to.read_unaligned(), sums[row][vector]));
                } else {
                    let to = std::slice::from_raw_parts_mut(to, columns - vector * lanes);
                    simd.partial_store_f32s(to, simd.add_f32s(simd.partial_load_f32s(to), sums[row][vector]));
                }
            }
        }
    }
}
