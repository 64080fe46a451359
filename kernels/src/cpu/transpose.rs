//! Transposition of a matrix of floats, eight rows and columns at a time.

use pulp::{Arch, Simd};

use super::Matrix;
use super::simd::with_simd;

/// Writes the columns of `from`, whose column stride is 1, as rows that start `stride` apart.
pub(super) fn transpose(arch: Arch, from: Matrix<f32>, to: &mut [f32], stride: usize) {
    with_simd!(arch, |simd| by_squares(simd, from, to, stride));
}

#[inline(always)]
fn by_squares<S: Simd>(_: S, from: Matrix<f32>, to: &mut [f32], stride: usize) {
    let whole = |length: usize| if cfg!(target_arch = "x86_64") && S::F32_LANES >= 8 { length / 8 * 8 } else { 0 };
    let (whole_rows, whole_columns) = (whole(from.rows), whole(from.columns));
    #[cfg(target_arch = "x86_64")]
    if whole_rows > 0 && whole_columns > 0 {
        let squares = from.values[..(whole_rows - 1) * from.row_stride + whole_columns].as_ptr();
        let to = to[..(whole_columns - 1) * stride + whole_rows].as_mut_ptr();
        for row in (0..whole_rows).step_by(8) {
            for column in (0..whole_columns).step_by(8) {
                // SAFETY: vectors of 8 floats or more mean AVX, and both slices were cut to hold all squares.
                unsafe {
                    let (square, to) = (squares.add(row * from.row_stride + column), to.add(column * stride + row));
                    transpose_square(square, from.row_stride, to, stride);
                }
            }
        }
    }
    for row in if whole_columns == from.columns { whole_rows } else { 0 }..from.rows {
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
