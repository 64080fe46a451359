//! A view of a slice as a matrix.

use std::ops::Range;

/// One of its two strides is 1, and all its elements lie within `values`.
#[derive(Clone, Copy)]
pub struct Matrix<'a, T> {
    pub(super) values: &'a [T],
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) row_stride: usize,
    pub(super) column_stride: usize,
}

impl<'a, T> Matrix<'a, T> {
    /// Rows of `width` elements, one after another.
    #[inline]
    pub fn new(values: &'a [T], width: usize) -> Self {
        Self { values, rows: values.len() / width, columns: width, row_stride: width, column_stride: 1 }
    }

    /// The transpose.
    #[inline]
    pub fn t(self) -> Self {
        let Self { values, rows, columns, row_stride, column_stride } = self;
        Self { values, rows: columns, columns: rows, row_stride: column_stride, column_stride: row_stride }
    }

    /// Some of its rows.
    #[inline]
    pub fn rows(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.rows);
        let values = self.values.get(range.start * self.row_stride..).unwrap_or_default();
        Self { values, rows: range.len(), ..self }
    }

    /// Some of its columns.
    #[inline]
    pub fn columns(self, range: Range<usize>) -> Self {
        self.t().rows(range).t()
    }

    /// A row, if the column stride is 1.
    #[inline(always)]
    pub(super) fn row(&self, row: usize) -> &'a [T] {
        &self.values[row * self.row_stride..][..self.columns]
    }
}

/// `range` in pieces of `size`, and a shorter last one.
#[inline]
pub(super) fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}
