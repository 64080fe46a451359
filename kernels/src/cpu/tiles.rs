//! The innermost loops of the matrix product, which do without bounds checks.
//!
//! A tile of six rows of the output lives in registers while it runs down one panel of `b`, a few vectors wide.

use std::marker::PhantomData;
use std::ops::Range;

use pulp::{Arch, Simd};

use super::Matrix;
use super::simd::with_simd;

pub(super) const TILE_ROWS: usize = 6;
/// The floats that one column of a tile's rows takes, in a transposed `a` that was packed.
pub(super) const PACKED_COLUMN: usize = 8;
const CACHE_LINE: usize = 64;

/// Whether a product replaces its output, or is added to it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode<'a> {
    /// `out = a × b`.
    Set,
    /// `out += a × b`.
    Add,
    /// `out = a × b`, with these values added to each row.
    Biased(&'a [f32]),
}

impl Mode<'_> {
    /// For some of the output's columns.
    #[inline(always)]
    pub(super) fn columns(self, range: Range<usize>) -> Self {
        if let Self::Biased(bias) = self { Self::Biased(&bias[range]) } else { self }
    }

    /// What the sums of a row of the output are added to.
    #[inline(always)]
    pub(super) fn addends<'a>(&'a self, row: &'a [f32]) -> Option<&'a [f32]> {
        match self {
            Self::Set => None,
            Self::Add => Some(row),
            Self::Biased(bias) => Some(bias),
        }
    }
}

/// The sole right to write a rectangle of a slice. Unlike a slice, it can be split by columns.
pub struct Output<'a, T> {
    start: *mut T,
    rows: usize,
    columns: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it stands for a `&mut` to its elements, and splitting gives parts that share none.
unsafe impl<T: Send> Send for Output<'_, T> {}

impl<'a, T> Output<'a, T> {
    /// Rows of `width` elements, one after another.
    #[inline]
    pub fn new(values: &'a mut [T], width: usize) -> Self {
        Self {
            start: values.as_mut_ptr(),
            rows: values.len() / width,
            columns: width,
            stride: width,
            borrow: PhantomData,
        }
    }

    pub(super) fn rows(&self) -> usize {
        self.rows
    }

    pub(super) fn columns(&self) -> usize {
        self.columns
    }

    /// A rectangle within it.
    #[inline]
    pub(super) fn part(&mut self, rows: Range<usize>, columns: Range<usize>) -> Output<'_, T> {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        let start = self.start.wrapping_add(rows.start * self.stride + columns.start);
        Output { start, rows: rows.len(), columns: columns.len(), stride: self.stride, borrow: PhantomData }
    }

    #[inline(always)]
    pub(super) fn row(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.rows && self.columns > 0);
        // SAFETY: the row lies within the rectangle, which is borrowed for as long as the slice.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.stride), self.columns) }
    }

    pub(super) fn split_rows(self, at: usize) -> (Self, Self) {
        assert!(at <= self.rows);
        let below = self.start.wrapping_add(at * self.stride);
        (Self { rows: at, ..self }, Self { start: below, rows: self.rows - at, ..self })
    }

    pub(super) fn split_columns(self, at: usize) -> (Self, Self) {
        assert!(at <= self.columns);
        (Self { columns: at, ..self }, Self { start: self.start.wrapping_add(at), columns: self.columns - at, ..self })
    }
}

/// How the right operand lies in its slice. Each of its rows can be read up to the end of a whole vector.
#[derive(Clone, Copy)]
pub(super) enum Panels<'a> {
    /// Panel after panel, each with its rows one after another.
    Packed(&'a [f32]),
    /// Row after row, this far apart.
    Rows(&'a [f32], usize),
}

/// The floats across a panel. A tile takes 24 of 32 registers, or 12 of 16.
const fn width_of_panel<S: Simd>() -> usize {
    S::F32_LANES * if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

pub(super) fn panel_width(arch: Arch) -> usize {
    fn of<S: Simd>(_: S) -> usize {
        width_of_panel::<S>()
    }
    with_simd!(arch, |simd| of(simd))
}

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
    fn fetch_some(&mut self) {
        for _ in 0..self.rows_per_tile.min(self.rows) {
            prefetch(self.address, self.row_bytes);
            (self.address, self.rows) = (self.address + self.stride, self.rows - 1);
        }
    }
}

#[inline(always)]
fn prefetch(address: usize, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (0..bytes).step_by(CACHE_LINE) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: a prefetch is a hint that cannot fault, and every x86-64 CPU has it.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address + line)) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (address, bytes, CACHE_LINE);
}

/// `a × b`, for operands that fit in the cache.
pub(super) fn multiply(arch: Arch, out: Output<f32>, a: Matrix<f32>, b: Panels, mode: Mode, next: &mut [Prefetcher]) {
    assert!(out.rows == a.rows && a.columns > 0);
    if out.rows > 0 && out.columns > 0 {
        assert!((a.rows - 1) * a.row_stride + (a.columns - 1) * a.column_stride < a.values.len());
        with_simd!(arch, |simd| by_tiles(simd, out, a, b, mode, next));
    }
}

/// Called only once `a` is known to lie within its slice, and to have the output's rows.
#[inline(always)]
fn by_tiles<S: Simd>(simd: S, out: Output<f32>, a: Matrix<f32>, b: Panels, mode: Mode, next: &mut [Prefetcher]) {
    let width = width_of_panel::<S>();
    let (values, row_stride, panel_stride) = match b {
        Panels::Packed(values) => (values, width, width * a.columns),
        Panels::Rows(values, stride) => (values, stride, width),
    };
    let last = out.columns.next_multiple_of(S::F32_LANES) - 1;
    assert!(last / width * panel_stride + (a.columns - 1) * row_stride + last % width < values.len());
    for row in (0..a.rows).step_by(TILE_ROWS) {
        let a = a.rows(row..a.rows.min(row + TILE_ROWS));
        for (index, column) in (0..out.columns).step_by(width).enumerate() {
            let start = out.start.wrapping_add(row * out.stride + column);
            let out = Output { start, rows: a.rows, columns: width.min(out.columns - column), ..out };
            let (panel, mode) =
                (values.as_ptr().wrapping_add(index * panel_stride), mode.columns(column..column + out.columns));
            for prefetcher in next.iter_mut() {
                prefetcher.fetch_some();
            }
            if a.rows == TILE_ROWS && out.columns == width {
                // SAFETY: the assertions cover `a` and the panel, and this part of `out` is ours.
                unsafe { whole_tile(simd, out, a, panel, row_stride, mode) };
                continue;
            }
            macro_rules! by_size {
                    ($(($rows:literal, $vectors:literal))*) => {
                        match (a.rows.next_multiple_of(2), out.columns.div_ceil(S::F32_LANES)) {
                            // SAFETY: the assertions cover `a` and the panel, and this part of `out` is ours.
                            $(($rows, $vectors) if $vectors * S::F32_LANES <= width => unsafe {
                                tile::<S, $rows, $vectors, 1>(simd, out, a, panel, row_stride, mode)
                            },)*
                            _ => unreachable!("a tile has at most 6 rows of 4 vectors"),
                        }
                    };
                }
            by_size!((6, 4)(6, 3)(6, 2)(6, 1)(4, 4)(4, 3)(4, 2)(4, 1)(2, 4)(2, 3)(2, 2)(2, 1));
        }
    }
}

/// [`tile`] at its largest. With constant strides its loop has little but loads and multiplications, which counts where
/// a core shares its decoder with another thread.
///
/// # Safety
///
/// As for [`tile`], with [`TILE_ROWS`] rows and a whole panel's columns.
#[inline(always)]
unsafe fn whole_tile<S: Simd>(simd: S, out: Output<f32>, a: Matrix<f32>, panel: *const f32, stride: usize, mode: Mode) {
    let (rows, width) = (TILE_ROWS, width_of_panel::<S>());
    macro_rules! with_strides {
        ($row:expr, $column:expr, $panel:expr) => {{
            let a = Matrix { rows, row_stride: $row, column_stride: $column, ..a };
            let out = Output { rows, columns: width, ..out };
            // SAFETY: the caller's promise. Each constant has the value of what it replaces.
            unsafe {
                match width / S::F32_LANES {
                    4 => tile::<S, TILE_ROWS, 4, 4>(simd, out, a, panel, $panel, mode),
                    _ => tile::<S, TILE_ROWS, 2, 4>(simd, out, a, panel, $panel, mode),
                }
            }
        }};
    }
    match (a.row_stride, a.column_stride) {
        (row, 1) if stride == width => with_strides!(row, 1, width),
        (1, PACKED_COLUMN) if stride == width => with_strides!(1, PACKED_COLUMN, width),
        (row, 1) => with_strides!(row, 1, stride),
        (1, column) => with_strides!(1, column, stride),
        _ => unreachable!("one of a matrix's strides is 1"),
    }
}

/// # Safety
///
/// `a` lies within its slice. It and `out` have `ROWS` or one fewer rows, and `out`'s columns end within the last of
/// `VECTORS` vectors. `panel` is valid for `a.columns` rows of those vectors, `panel_stride` apart. A bias has
/// `out`'s columns.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "loops over constant ranges unroll into registers")]
unsafe fn tile<S: Simd, const ROWS: usize, const VECTORS: usize, const UNROLLED: usize>(
    simd: S,
    out: Output<f32>,
    a: Matrix<f32>,
    mut panel: *const f32,
    panel_stride: usize,
    mode: Mode,
) {
    let lanes = S::F32_LANES;
    let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
    // With an odd number of rows, the last is computed twice and stored once.
    let offsets: [usize; ROWS] =
        std::array::from_fn(|row| if row + 1 < ROWS { row } else { a.rows - 1 } * a.row_stride);
    let mut factors = a.values.as_ptr();
    // SAFETY: reads stay within `a` and the panel, and writes within the output.
    unsafe {
        // A short tile would end before the output arrives, and attention's are in the cache.
        for row in 0..if a.columns >= 128 { ROWS } else { 0 } {
            prefetch(out.start.wrapping_add(row * out.stride) as usize, VECTORS * size_of::<S::f32s>());
        }
        macro_rules! step {
            () => {{
                let b = panel.cast::<[S::f32s; VECTORS]>().read_unaligned();
                for row in 0..ROWS {
                    let factor = simd.splat_f32s(*factors.add(offsets[row]));
                    for vector in 0..VECTORS {
                        sums[row][vector] = simd.mul_add_e_f32s(factor, b[vector], sums[row][vector]);
                    }
                }
                (factors, panel) = (factors.wrapping_add(a.column_stride), panel.wrapping_add(panel_stride));
            }};
        }
        for _ in 0..a.columns / UNROLLED {
            for _ in 0..UNROLLED {
                step!();
            }
        }
        for _ in 0..a.columns % UNROLLED {
            step!();
        }
        if a.rows < ROWS || out.columns < VECTORS * lanes {
            // `black_box` makes this a copy. Indexing the sums themselves would keep them out of registers.
            return store_part(simd, out, std::hint::black_box(sums).as_flattened(), VECTORS, mode);
        }
        let vectors = |row: usize| out.start.add(row * out.stride).cast::<[S::f32s; VECTORS]>();
        if mode != Mode::Set {
            let (addends, stride) =
                if let Mode::Biased(bias) = mode { (bias.as_ptr(), 0) } else { (out.start.cast_const(), out.stride) };
            for row in 0..ROWS {
                let before = addends.add(row * stride).cast::<[S::f32s; VECTORS]>().read_unaligned();
                for vector in 0..VECTORS {
                    sums[row][vector] = simd.add_f32s(before[vector], sums[row][vector]);
                }
            }
        }
        for row in 0..ROWS {
            vectors(row).write_unaligned(sums[row]);
        }
    }
}

/// Stores the part of a tile that lies within the output. `sums` has `vectors` for each row.
#[inline(always)]
fn store_part<S: Simd>(simd: S, mut out: Output<f32>, sums: &[S::f32s], vectors: usize, mode: Mode) {
    for row in 0..out.rows {
        let to = out.row(row);
        for (column, &sum) in (0..to.len()).step_by(S::F32_LANES).zip(&sums[row * vectors..]) {
            let sum = match mode.addends(to) {
                Some(addends) => simd.add_f32s(simd.partial_load_f32s(&addends[column..]), sum),
                None => sum,
            };
            simd.partial_store_f32s(&mut to[column..], sum);
        }
    }
}

/// Writes the columns of `from`, whose column stride is 1, as rows that start `stride` apart.
pub(super) fn transpose(arch: Arch, from: Matrix<f32>, to: &mut [f32], stride: usize) {
    with_simd!(arch, |simd| by_squares(simd, from, to, stride));
}

#[inline(always)]
fn by_squares<S: Simd>(_: S, from: Matrix<f32>, to: &mut [f32], stride: usize) {
    let whole = |length: usize| if cfg!(target_arch = "x86_64") && S::F32_LANES >= 8 { length / 8 * 8 } else { 0 };
    let (whole_rows, whole_columns) = (whole(from.rows), whole(from.columns));
    #[cfg(target_arch = "x86_64")]
    for row in (0..whole_rows).step_by(8) {
        for column in (0..whole_columns).step_by(8) {
            let square = &from.values[row * from.row_stride + column..][..7 * from.row_stride + 8];
            let to = &mut to[column * stride + row..][..7 * stride + 8];
            // SAFETY: vectors of 8 floats or more mean AVX, and both slices were cut to hold 8 rows of 8.
            unsafe { transpose_square(square.as_ptr(), from.row_stride, to.as_mut_ptr(), stride) };
        }
    }
    for row in 0..from.rows {
        for column in if row < whole_rows { whole_columns } else { 0 }..from.columns {
            to[column * stride + row] = from.values[row * from.row_stride + column];
        }
    }
}

/// # Safety
///
/// The CPU has AVX, and both pointers are valid for 8 rows of 8 floats at their strides.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn transpose_square(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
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
