//! The innermost loops of the matrix product, which do without bounds checks.
//!
//! A tile of six rows of the output lives in registers while it runs down one panel of `b`, a few vectors wide.

use std::marker::PhantomData;
use std::ops::Range;

use pulp::{Arch, Simd};

use super::Matrix;
use super::prefetch::{Prefetcher, prefetch};
use super::simd::{Arithmetic, with_simd};

pub(super) const TILE_ROWS: usize = 6;
/// The floats that one column of a tile's rows takes, in a transposed `a` that was packed.
pub(super) const PACKED_COLUMN: usize = 8;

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

/// `a × b`, for operands that fit in the cache.
pub(super) fn multiply(
    unit: Arithmetic,
    out: Output<f32>,
    a: Matrix<f32>,
    b: Panels,
    mode: Mode,
    next: &mut [Prefetcher],
) {
    assert!(out.rows == a.rows && a.columns > 0);
    if out.rows > 0 && out.columns > 0 {
        assert!((a.rows - 1) * a.row_stride + (a.columns - 1) * a.column_stride < a.values.len());
        if unit.takes_pairs {
            return by_pairs(unit.arch, out, a, b, mode, next);
        }
        with_simd!(unit.arch, |simd| by_tiles((simd, of_floats(simd)), out, a, b, mode, next));
    }
}

/// The step that a tile repeats: from a factor of `a`, a vector of `b` and their sums so far, to the new sums.
trait Step<S: Simd>: Fn(S::f32s, S::f32s, S::f32s) -> S::f32s + Copy {}

impl<S: Simd, F: Fn(S::f32s, S::f32s, S::f32s) -> S::f32s + Copy> Step<S> for F {}

#[inline(always)]
fn of_floats<S: Simd>(simd: S) -> impl Step<S> {
    #[inline(always)]
    move |a, b, sums| simd.mul_add_e_f32s(a, b, sums)
}

fn by_pairs(arch: Arch, out: Output<f32>, a: Matrix<f32>, b: Panels, mode: Mode, next: &mut [Prefetcher]) {
    #[cfg(target_arch = "x86_64")]
    if let Arch::V4(simd) = arch
        && is_x86_feature_detected!("avx512bf16")
    {
        use std::arch::x86_64::{__m512, __m512bh, _mm512_dpbf16_ps};
        use std::mem::transmute;

        use pulp::f32x16;

        #[inline(always)]
        fn dot(a: f32x16, b: f32x16, sums: f32x16) -> f32x16 {
            // SAFETY: the CPU has the instruction, and all these types are 64 bytes of any bits.
            unsafe {
                let (a, b) = (transmute::<f32x16, __m512bh>(a), transmute::<f32x16, __m512bh>(b));
                transmute::<__m512, f32x16>(_mm512_dpbf16_ps(transmute::<f32x16, __m512>(sums), a, b))
            }
        }
        return super::simd::compiled_for!(
            avx512_bf16,
            "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16",
            by_tiles((simd, dot), out, a, b, mode, next)
        );
    }
    // Tests take this way, so that any CPU checks all but the instruction.
    #[cfg(test)]
    with_simd!(arch, |simd| by_tiles((simd, tests::of_pairs(simd)), out, a, b, mode, next));
    #[cfg(not(test))]
    unreachable!("only a CPU with bf16 dot products takes pairs");
}

/// Called only once `a` is known to lie within its slice, and to have the output's rows.
#[inline(always)]
fn by_tiles<S: Simd>(
    unit: (S, impl Step<S>),
    out: Output<f32>,
    a: Matrix<f32>,
    b: Panels,
    mode: Mode,
    next: &mut [Prefetcher],
) {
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
                unsafe { whole_tile(unit, out, a, panel, row_stride, mode) };
                continue;
            }
            macro_rules! by_size {
                ($(($rows:literal, $vectors:literal))*) => {
                    match (a.rows.next_multiple_of(2), out.columns.div_ceil(S::F32_LANES)) {
                        // SAFETY: the assertions cover `a` and the panel, and this part of `out` is ours.
                        $(($rows, $vectors) if $vectors * S::F32_LANES <= width => unsafe {
                            tile::<S, $rows, $vectors, 1>(unit, out, a, panel, row_stride, mode)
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
unsafe fn whole_tile<S: Simd>(
    unit: (S, impl Step<S>),
    out: Output<f32>,
    a: Matrix<f32>,
    panel: *const f32,
    stride: usize,
    mode: Mode,
) {
    let (rows, width) = (TILE_ROWS, width_of_panel::<S>());
    macro_rules! with_strides {
        ($row:expr, $column:expr, $panel:expr) => {{
            let a = Matrix { rows, row_stride: $row, column_stride: $column, ..a };
            let out = Output { rows, columns: width, ..out };
            // SAFETY: the caller's promise. Each constant has the value of what it replaces.
            unsafe {
                match width / S::F32_LANES {
                    4 => tile::<S, TILE_ROWS, 4, 4>(unit, out, a, panel, $panel, mode),
                    _ => tile::<S, TILE_ROWS, 2, 4>(unit, out, a, panel, $panel, mode),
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
    (simd, multiply_add): (S, impl Step<S>),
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
                        sums[row][vector] = multiply_add(factor, b[vector], sums[row][vector]);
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

#[cfg(test)]
mod tests {
    use pulp::bytemuck::{cast_slice, cast_slice_mut};

    use super::*;

    pub fn of_pairs<S: Simd>(_: S) -> impl Step<S> {
        |a, b, sums| {
            let (mut sums, halves) = ([sums], |bits: &u32| [bits << 16, bits & 0xffff_0000].map(f32::from_bits));
            for ((sum, a), b) in
                cast_slice_mut::<_, f32>(&mut sums).iter_mut().zip(cast_slice(&[a])).zip(cast_slice(&[b]))
            {
                *sum += halves(a)[0] * halves(b)[0] + halves(a)[1] * halves(b)[1];
            }
            sums[0]
        }
    }
}
