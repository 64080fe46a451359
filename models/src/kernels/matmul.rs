//! Matrix products over strided views, shared among the rank's threads.

use std::ops::Range;

use super::tiles::{self, Output};

/// Products smaller than this many multiplications are not worth a second thread.
const PARALLEL_WORK: usize = 1 << 21;

/// A view of a slice as a matrix. One of its two strides is 1.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub(super) values: &'a [f32],
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) row_stride: usize,
    pub(super) column_stride: usize,
}

impl<'a> Matrix<'a> {
    /// Rows of `width` elements, one after another.
    pub fn new(values: &'a [f32], width: usize) -> Self {
        Self { values, rows: values.len() / width, columns: width, row_stride: width, column_stride: 1 }
    }

    #[inline]
    pub fn t(self) -> Self {
        let Self { values, rows, columns, row_stride, column_stride } = self;
        Self { values, rows: columns, columns: rows, row_stride: column_stride, column_stride: row_stride }
    }

    #[inline]
    pub fn rows(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.rows);
        let values = self.values.get(range.start * self.row_stride..).unwrap_or_default();
        Self { values, rows: range.len(), ..self }
    }

    #[inline]
    pub fn columns(self, range: Range<usize>) -> Self {
        self.t().rows(range).t()
    }
}

/// `out += a × b`, where the rows of `out` start `stride` elements apart.
///
/// Each element is summed in the same order however the work is shared, so results do not depend on the thread count.
pub fn add_product(out: &mut [f32], stride: usize, a: Matrix, b: Matrix) {
    if a.rows > 0 && a.columns > 0 && b.columns > 0 {
        share(Output::new(out, a.rows, b.columns, stride), a, b, rayon::current_num_threads());
    }
}

fn share(out: Output, a: Matrix, b: Matrix, threads: usize) {
    if threads < 2 || a.rows * a.columns * b.columns < PARALLEL_WORK {
        return tiles::add_product(out, a, b);
    }
    let (some, others) = (threads / 2, threads - threads / 2);
    let cut = |length: usize, unit: usize| (length * some / threads).next_multiple_of(unit).min(length);
    // Each part packs all of its `b`, so cutting the columns repeats less work.
    if b.columns >= 128 && 2 * b.columns >= a.rows {
        let cut = cut(b.columns, 64);
        let (left, right) = out.split_columns(cut);
        rayon::join(|| share(left, a, b.columns(0..cut), some), || share(right, a, b.columns(cut..b.columns), others));
    } else {
        let cut = cut(a.rows, 2);
        let (top, bottom) = out.split_rows(cut);
        rayon::join(|| share(top, a.rows(0..cut), b, some), || share(bottom, a.rows(cut..a.rows), b, others));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view(values: &[f32], rows: usize, columns: usize, transposed: bool) -> Matrix<'_> {
        let (rows, columns) = if transposed { (columns, rows) } else { (rows, columns) };
        let inner = Matrix::new(values, columns + 3).rows(1..rows + 1).columns(2..columns + 2);
        if transposed { inner.t() } else { inner }
    }

    /// Small whole numbers multiply and add exactly, so every path must give the same bits.
    #[test]
    fn every_instruction_set_and_thread_count_gives_the_plain_product() {
        let values: Vec<f32> = (0..400_000u64).map(|i| (i * i / 7 % 9) as f32 - 4.0).collect();
        let pool = rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap();
        let mut shapes = vec![(1, 1, 1), (100, 270, 530), (301, 515, 17), (7, 8, 64), (97, 31, 129)];
        shapes.extend((1..80).map(|n| (1 + n % 13, 1 + n * 7 % 19, n)));
        for (case, (m, k, n)) in shapes.iter().flat_map(|&shape| (0..4).map(move |case| (case, shape))) {
            let (a, b) = (view(&values, m, k, case & 1 == 1), view(&values[5..], k, n, case & 2 == 2));
            let at = |x: Matrix, i: usize, j: usize| x.values[i * x.row_stride + j * x.column_stride];
            let mut expected = vec![1.0; m * (n + 2)];
            for (i, j) in (0..m).flat_map(|i| (0..n).map(move |j| (i, j))) {
                expected[i * (n + 2) + j] += (0..k).map(|p| at(a, i, p) * at(b, p, j)).sum::<f32>();
            }
            let check = |run: &dyn Fn(&mut [f32])| {
                let mut out = vec![1.0; m * (n + 2)];
                run(&mut out);
                assert!(out == expected, "{m} x {k} x {n}, case {case}");
            };
            check(&|out| pool.install(|| add_product(out, n + 2, a, b)));
            let mut sets = vec![pulp::Arch::Scalar];
            #[cfg(target_arch = "x86_64")]
            sets.extend(pulp::x86::V3::try_new().map(pulp::Arch::V3));
            for set in sets.drain(..) {
                check(&|out| tiles::add_product_with(set, Output::new(out, m, n, n + 2), a, b));
            }
        }
    }
}
