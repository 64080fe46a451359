//! cuBLAS's matrix product, `C = alpha op(A) op(B) + beta C`, on batches of column-major matrices.

use crate::floats::Format;
use crate::machine::Access;
use crate::violation;

/// cuBLAS may cut a long sum into parts that different blocks compute (split-K). Here each has this many terms.
const PART: usize = 1024;

/// A batch of matrices in device memory.
#[derive(Clone, Copy)]
pub struct Matrices {
    pub address: u64,
    pub format: Format,
    pub is_transposed: bool,
    /// The elements from one stored column to the next, and from one matrix to the next.
    pub leading: usize,
    pub stride: i64,
}

pub struct Product {
    /// The result has `m` rows and `n` columns, each a sum of `k` terms.
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub batch: usize,
    pub alpha: f64,
    pub beta: f64,
    pub a: Matrices,
    pub b: Matrices,
    pub c: Matrices,
    /// If not, the parts of a sum are added in the format of the result.
    pub sums_parts_in_f32: bool,
}

impl Matrices {
    /// Whether each column starts at a multiple of 16 bytes, as cuBLAS's fast kernels need.
    pub fn is_aligned(&self) -> bool {
        self.address.is_multiple_of(16) && (self.leading * self.format.bytes()).is_multiple_of(16)
    }

    /// The offset in bytes of an element of `op(matrix)`.
    fn offset(&self, row: usize, column: usize) -> usize {
        let (row, column) = if self.is_transposed { (column, row) } else { (row, column) };
        (row + column * self.leading) * self.format.bytes()
    }

    /// The address and the size of the bytes from a matrix's first element to its last.
    fn span(&self, index: usize, rows: usize, columns: usize) -> (u64, usize) {
        let width = self.format.bytes();
        if !self.address.is_multiple_of(width as u64) {
            violation(format_args!("a matrix of {:?} is misaligned, at {:#x}", self.format, self.address));
        }
        let address = self.address.wrapping_add_signed(index as i64 * self.stride * width as i64);
        (address, self.offset(rows - 1, columns - 1) + width)
    }

    /// `op(matrix)`, column after column.
    fn read(&self, access: &Access, index: usize, rows: usize, columns: usize) -> Vec<f64> {
        let (address, size) = self.span(index, rows, columns);
        let bytes = access.read(address, size);
        (0..rows * columns).map(|at| self.format.read(&bytes[self.offset(at % rows, at / rows)..])).collect()
    }
}

fn as_stored(format: Format, value: f64) -> f64 {
    let mut bytes = [0; 8];
    format.write(&mut bytes, value);
    format.read(&bytes)
}

impl Product {
    /// Sums in f64. As in cuBLAS, C is not read if `beta` is 0, nor A and B if `alpha` is.
    pub fn run(&self, access: &Access) {
        let Self { m, n, k, alpha, beta, c, .. } = *self;
        for index in (0..self.batch).filter(|_| m > 0 && n > 0) {
            let mut sums = vec![0.0; m * n];
            if k > 0 && alpha != 0.0 {
                let (a, b) = (self.a.read(access, index, m, k), self.b.read(access, index, k, n));
                for (sums, factors) in sums.chunks_exact_mut(m).zip(b.chunks_exact(k)) {
                    for (done, (column, factor)) in (1..).zip(a.chunks_exact(m).zip(factors)) {
                        sums.iter_mut().zip(column).for_each(|(sum, a)| *sum += a * factor);
                        if done % PART == 0 && !self.sums_parts_in_f32 {
                            sums.iter_mut().for_each(|sum| *sum = as_stored(c.format, *sum));
                        }
                    }
                }
            }
            let (address, size) = c.span(index, m, n);
            access.modify(address, size, |bytes| {
                for (at, sum) in sums.iter().enumerate() {
                    let element = &mut bytes[c.offset(at % m, at / m)..];
                    let kept = if beta == 0.0 { 0.0 } else { beta * c.format.read(element) };
                    c.format.write(element, alpha * sum + kept);
                }
            });
        }
    }
}
