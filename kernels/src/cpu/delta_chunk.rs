//! One chunk of one head of the delta rule, in the letters of `src/delta.rs`.

use std::f32::consts::LOG2_E;

use super::math::{add_scaled, convert, dot, exp2};
use super::memory::unset;
use super::simd::vectorized;
use super::{Element, Matrix, Mode, Output, product};

/// A small matrix in f32.
#[derive(Clone)]
pub(super) struct Dense {
    pub values: Vec<f32>,
    width: usize,
}

impl Dense {
    pub fn zeros(rows: usize, width: usize) -> Self {
        Self { values: vec![0.0; rows * width], width }
    }

    pub fn of<T: Element>(matrix: Matrix<T>) -> Self {
        let mut copy = Self { values: unset(matrix.rows * matrix.columns), width: matrix.columns };
        vectorized!(for (row, to) in copy.values.chunks_exact_mut(matrix.columns).enumerate() {
            convert(to, matrix.row(row));
        });
        copy
    }

    fn product(a: Matrix<f32>, b: Matrix<f32>) -> Self {
        let mut found = Self { values: unset(a.rows * b.columns), width: b.columns };
        product(Output::new(&mut found.values, b.columns), a, b, Mode::Set);
        found
    }

    fn add_product(&mut self, a: Matrix<f32>, b: Matrix<f32>) {
        product(Output::new(&mut self.values, self.width), a, b, Mode::Add);
    }

    pub fn matrix(&self) -> Matrix<'_, f32> {
        Matrix::new(&self.values, self.width)
    }

    fn t(&self) -> Matrix<'_, f32> {
        self.matrix().t()
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.width..][..self.width]
    }

    /// With each row multiplied by its factor.
    fn scaled(mut self, factors: impl IntoIterator<Item = f32>) -> Self {
        vectorized!(for (row, factor) in self.values.chunks_exact_mut(self.width).zip(factors) {
            for value in row {
                *value *= factor;
            }
        });
        self
    }

    /// Element by element.
    fn times(mut self, other: &Self) -> Self {
        vectorized!(for (value, factor) in self.values.iter_mut().zip(&other.values) {
            *value *= factor;
        });
        self
    }

    /// Each row's dot product with the same row of `other`.
    fn dots(&self, other: &Self) -> Vec<f32> {
        let mut dots = vec![0.0; self.values.len() / self.width];
        vectorized!(for (row, found) in dots.iter_mut().enumerate() {
            *found = dot(self.row(row), other.row(row));
        });
        dots
    }

    /// `(I + A)⁻¹` or its transpose times these rows, by substitution. Only `a` below its diagonal is read.
    fn solved<const TRANSPOSED: bool>(mut self, a: &Self) -> Self {
        /// Rows that are solved one by one. All the others reach them in one product.
        const BLOCK: usize = 8;
        let (count, width) = (a.width, self.width);
        for start in (0..count).step_by(BLOCK) {
            let size = BLOCK.min(count - start);
            let (own, done) = if TRANSPOSED {
                (count - start - size..count - start, count - start..count)
            } else {
                (start..start + size, 0..start)
            };
            let (a, mut known) =
                (if TRANSPOSED { a.t() } else { a.matrix() }.rows(own.clone()), Self::zeros(size, width));
            if start > 0 {
                known.add_product(a.columns(done.clone()), self.matrix().rows(done));
            }
            vectorized!(for step in 0..size {
                let at = |step: usize| if TRANSPOSED { size - 1 - step } else { step };
                let sum = &mut known.values[at(step) * width..][..width];
                for earlier in (0..step).map(|earlier| own.start + at(earlier)) {
                    add_scaled(sum, a.values[at(step) * a.row_stride + earlier * a.column_stride], self.row(earlier));
                }
                add_scaled(&mut self.values[(own.start + at(step)) * width..], -1.0, sum);
            });
        }
        self
    }
}

/// What both passes find from a chunk's inputs and the state before it.
pub(super) struct Chunk {
    q: Dense,
    k: Dense,
    strengths: Vec<f32>,
    /// `exp(γ)`, and `exp(γ[last] - γ)`.
    since_start: Vec<f32>,
    until_end: Vec<f32>,
    d: Dense,
    /// `K Kᵀ` and `Q Kᵀ`.
    kk: Dense,
    qk: Dense,
    a: Dense,
    /// `exp(γ) K S`, which the state already holds for the keys.
    recalled: Dense,
    r: Dense,
    u: Dense,
}

impl Chunk {
    /// `sums` are each token's `g`.
    pub fn new([q, k, mut r]: [Dense; 3], strengths: Vec<f32>, mut sums: Vec<f32>, state: Matrix<f32>) -> Self {
        let count = sums.len();
        (1..count).for_each(|token| sums[token] += sums[token - 1]);
        let since_start: Vec<_> = sums.iter().map(|sum| exp2(sum * LOG2_E)).collect();
        let mut d = Dense::zeros(count, count);
        vectorized!(for (token, row) in d.values.chunks_exact_mut(count).enumerate() {
            for (decay, earlier) in row.iter_mut().zip(&sums[..=token]) {
                *decay = exp2((sums[token] - earlier) * LOG2_E);
            }
        });
        let (kk, qk) = (Dense::product(k.matrix(), k.t()), Dense::product(q.matrix(), k.t()));
        let a = kk.clone().times(&d).scaled(strengths.iter().copied());
        let recalled = Dense::product(k.matrix(), state).scaled(since_start.iter().copied());
        vectorized!(add_scaled(&mut r.values, -1.0, &recalled.values));
        let u = r.clone().scaled(strengths.iter().copied()).solved::<false>(&a);
        Self { q, k, strengths, since_start, until_end: d.row(count - 1).to_vec(), d, kk, qk, a, recalled, r, u }
    }

    fn decay(&self, state: &mut Dense) {
        let factor = self.since_start[self.since_start.len() - 1];
        *state = std::mem::replace(state, Dense::zeros(0, 1)).scaled(std::iter::repeat(factor));
    }

    /// Returns the outputs, and moves the state to the chunk's end.
    pub fn advance(self, state: &mut Dense) -> Dense {
        let mut output = Dense::product(self.q.matrix(), state.matrix()).scaled(self.since_start.iter().copied());
        self.decay(state);
        output.add_product(self.qk.times(&self.d).matrix(), self.u.matrix());
        state.add_product(self.k.t(), self.u.scaled(self.until_end).matrix());
        output
    }

    /// The gradients of the queries, keys and values, and for each token those of `ln β` and of `g`. `of_state` goes from
    /// the chunk's end to its start.
    pub fn backward(self, state: Matrix<f32>, of_output: &Dense, of_state: &mut Dense) -> ([Dense; 3], Vec<[f32; 2]>) {
        let (count, Self { q, k, d, u, .. }) = (self.strengths.len(), &self);
        let (since_start, until_end) = (self.since_start.iter().copied(), self.until_end.iter().copied());
        let mut of_u = Dense::product(k.matrix(), of_state.matrix()).scaled(until_end.clone());
        let written = of_u.dots(u);
        of_u.add_product(self.qk.clone().times(d).t(), of_output.matrix());
        let of_r = of_u.solved::<true>(&self.a).scaled(self.strengths.iter().copied());
        let of_recalled = of_r.clone().scaled(since_start.clone().map(|decay| -decay));

        // Of `Q Kᵀ`, and of `K Kᵀ` below its diagonal.
        let of_qk = Dense::product(of_output.matrix(), u.t()).times(d);
        let mut of_kk = Dense::product(of_r.matrix(), u.t()).times(d).scaled(std::iter::repeat(-1.0));
        of_kk.values.iter_mut().step_by(count + 1).for_each(|own| *own = 0.0);
        let mut of_q = Dense::product(of_output.matrix(), state.t()).scaled(since_start.clone());

        let (mut of_sums, mut of_strengths) = (of_q.dots(q), of_r.dots(&self.r));
        for (token, recalled) in of_r.dots(&self.recalled).into_iter().enumerate() {
            of_sums[token] -= recalled + written[token];
            for earlier in 0..token {
                let through_a = of_kk.row(token)[earlier] * self.kk.row(token)[earlier];
                let of_distance = through_a + of_qk.row(token)[earlier] * self.qk.row(token)[earlier];
                of_strengths[token] += through_a;
                of_sums[token] += of_distance;
                of_sums[earlier] -= of_distance;
                of_kk.values[earlier * count + token] = of_kk.values[token * count + earlier];
            }
        }

        of_q.add_product(of_qk.matrix(), k.matrix());
        let mut of_k = Dense::product(of_qk.t(), q.matrix());
        of_k.add_product(of_kk.matrix(), k.matrix());
        of_k.add_product(of_recalled.matrix(), state.t());
        of_k.add_product(u.clone().scaled(until_end).matrix(), of_state.t());

        self.decay(of_state);
        of_sums[count - 1] += written.iter().sum::<f32>() + vectorized!(dot(&of_state.values, state.values));
        of_state.add_product(q.t(), of_output.clone().scaled(since_start).matrix());
        of_state.add_product(k.t(), of_recalled.matrix());
        (1..count).rev().for_each(|token| of_sums[token - 1] += of_sums[token]);
        ([of_q, of_k, of_r], of_strengths.into_iter().zip(of_sums).map(<[f32; 2]>::from).collect())
    }
}
