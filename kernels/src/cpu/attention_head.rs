//! Attention for one query head of one row, one tile of scores at a time.
//!
//! A tile has a row for each key and a lane for each query. So the softmax adds up whole vectors, and each product reads
//! its operands as the one before left them.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use pulp::Arch;

use super::math::{LANES, convert, dot, exp2, larger};
use super::matrix::pieces;
use super::memory::unset;
use super::simd::{Arithmetic, vectorized};
use super::tiles::{Mode, Output, Panels, multiply};
use super::transpose::transpose;
use super::{Element, Matrix};
use crate::{Attention, Mask};

/// The size of a tile, which stays in the L1 cache.
const QUERIES: usize = 48;
const KEYS: usize = 96;

/// A number for each query of a tile.
type Lanes<T = f32> = [T; QUERIES];

/// Vectors of one head in f32, each padded to whole SIMD vectors.
pub(super) struct Vectors {
    values: Vec<f32>,
    width: usize,
    stride: usize,
}

impl Vectors {
    fn zeros(count: usize, width: usize) -> Self {
        let stride = width.next_multiple_of(LANES);
        Self { values: vec![0.0; count * stride], width, stride }
    }

    pub fn copy_of<T: Element>(matrix: Matrix<T>) -> Self {
        let (rows, width) = (matrix.rows, matrix.columns);
        let is_padded = !width.is_multiple_of(LANES);
        let mut copy = if is_padded {
            Self::zeros(rows, width)
        } else {
            Self { values: unset(rows * width), width, stride: width }
        };
        vectorized!(for (row, to) in copy.values.chunks_exact_mut(copy.stride).enumerate() {
            convert(to, matrix.row(row));
        });
        copy
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.stride..][..self.width]
    }

    fn matrix(&self, rows: Range<usize>) -> Matrix<'_, f32> {
        Matrix::new(&self.values, self.stride).rows(rows).columns(0..self.width)
    }

    /// Adds `weights` times the vectors of `source` from `first` on to these `rows`.
    fn add_weighted(&mut self, rows: Range<usize>, weights: Matrix<f32>, source: &Self, first: usize) {
        let mut all = Output::new(&mut self.values, self.stride);
        let source = Panels::Rows(&source.values[first * source.stride..], source.stride);
        multiply(Arithmetic::fastest(false), all.part(rows, 0..self.stride), weights, source, Mode::Add, &mut []);
    }

    /// Puts these rows, times `factor`, into the lanes of `to`.
    fn transpose_into(&self, rows: Range<usize>, factor: f32, to: &mut [Lanes]) {
        transpose(Arch::new(), self.matrix(rows), to.as_flattened_mut(), QUERIES);
        if factor != 1.0 {
            vectorized!(for value in to.as_flattened_mut() {
                *value *= factor;
            });
        }
    }

    /// The dot products of these rows with the first `lanes` lanes of `others`.
    fn dot_into(&self, rows: Range<usize>, others: &[Lanes], lanes: usize, tile: &mut [Lanes]) {
        let mut out = Output::new(tile.as_flattened_mut(), QUERIES);
        let (out, others) = (out.part(0..rows.len(), 0..lanes), Panels::Rows(others.as_flattened(), QUERIES));
        multiply(Arithmetic::fastest(false), out, self.matrix(rows), others, Mode::Set, &mut []);
    }
}

/// One query head of one row, and the keys and values that it reads.
pub(super) struct Head<'a> {
    pub attention: &'a Attention,
    pub place: usize,
    pub index: usize,
    /// The position of the first query.
    pub start: usize,
    /// How many of the keys come before that.
    pub earlier: usize,
    /// The number of queries.
    pub length: usize,
    pub queries: Vectors,
    pub keys: Vectors,
    pub values: Vectors,
    /// Dropout's number for each key.
    pub channels: &'a [u32],
}

/// Dropout for a block of queries.
struct Dropout {
    mask: Mask,
    factors: Lanes<u32>,
    offsets: Lanes<u32>,
}

impl Dropout {
    fn apply(&self, tile: &mut [Lanes], channels: &[u32]) {
        vectorized!(for (row, &channel) in tile.iter_mut().zip(channels) {
            for ((value, &factor), &offset) in row.iter_mut().zip(&self.factors).zip(&self.offsets) {
                *value *= self.mask.multiplier(factor, offset, channel);
            }
        });
    }
}

/// The tile as `[keys, queries]`.
fn as_matrix(tile: &[Lanes], queries: usize) -> Matrix<'_, f32> {
    Matrix::new(tile.as_flattened(), QUERIES).columns(0..queries)
}

#[inline(always)]
fn group(lanes: &mut Lanes, group: usize) -> &mut [f32; LANES] {
    &mut lanes.as_chunks_mut().0[group]
}

impl Head<'_> {
    fn key_count(&self) -> usize {
        self.earlier + self.length
    }

    /// The keys of each tile of a block of queries.
    fn key_tiles(&self, queries: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let (first, end) = (self.earlier + queries.start, self.earlier + queries.end);
        pieces((first + 1).saturating_sub(self.attention.reach(self.key_count()))..end, KEYS)
    }

    fn dropout(&self, queries: &Range<usize>) -> Option<Dropout> {
        let mask = self.attention.mask?;
        let pairs: Lanes<_> = std::array::from_fn(|lane| {
            mask.factor_and_offset(self.place, self.index, self.start + queries.start + lane)
        });
        Some(Dropout { mask, factors: pairs.map(|pair| pair.0), offsets: pairs.map(|pair| pair.1) })
    }

    /// Fills `tile` with scores in base 2, and with minus infinity where a query does not see a key.
    fn score(&self, keys: &Range<usize>, queries: &Range<usize>, scaled_queries: &[Lanes], tile: &mut [Lanes]) {
        let groups = queries.len().div_ceil(LANES);
        self.keys.dot_into(keys.clone(), scaled_queries, groups * LANES, tile);
        let reach = self.attention.reach(self.key_count());
        let queries = self.earlier + queries.start..self.earlier + queries.end;
        vectorized!(for (key, row) in keys.clone().zip(tile.iter_mut()) {
            if key > queries.start || key + reach < queries.end {
                let first = key.saturating_sub(queries.start) as i32;
                let end = (key + reach).saturating_sub(queries.start).min(QUERIES) as i32;
                for index in 0..groups {
                    let mut scores = *group(row, index);
                    for (lane, score) in ((index * LANES) as i32..).zip(&mut scores) {
                        *score = if (lane >= first) & (lane < end) { *score } else { f32::NEG_INFINITY };
                    }
                    *group(row, index) = scores;
                }
            }
        });
    }

    /// The output, and the logarithm of each query's denominator.
    pub fn forward(&self) -> (Vectors, Vec<f32>) {
        let width = self.attention.head_width;
        let (mut output, mut log_sums) = (Vectors::zeros(self.length, width), Vec::with_capacity(self.length));
        let (mut scaled_queries, mut tile) =
            (vec![[0.0; QUERIES]; width], vec![[0.0; QUERIES]; KEYS.min(self.key_count())]);
        for queries in pieces(0..self.length, QUERIES) {
            self.queries.transpose_into(queries.clone(), self.attention.scale() as f32 * LOG2_E, &mut scaled_queries);
            let (mut softmax, dropout) = (RunningSoftmax::new(queries.len()), self.dropout(&queries));
            for keys in self.key_tiles(&queries) {
                let tile = &mut tile[..keys.len()];
                self.score(&keys, &queries, &scaled_queries, tile);
                let corrections = softmax.take_in(tile);
                dropout.iter().for_each(|dropout| dropout.apply(tile, &self.channels[keys.clone()]));
                scale_rows(&mut output, &queries, &corrections);
                output.add_weighted(queries.clone(), as_matrix(tile, queries.len()).t(), &self.values, keys.start);
            }
            scale_rows(&mut output, &queries, &softmax.totals.map(f32::recip));
            log_sums.extend((0..queries.len()).map(|lane| softmax.largest[lane] + softmax.totals[lane].log2()));
        }
        (output, log_sums)
    }

    /// The gradients of the queries, the keys and the values.
    pub fn backward(&self, output: &Vectors, gradient: &Vectors, log_sums: Matrix<f32>) -> [Vectors; 3] {
        let (width, scale) = (self.attention.head_width, self.attention.scale() as f32);
        let [mut d_queries, mut d_keys, mut d_values] =
            [self.length, self.key_count(), self.key_count()].map(|count| Vectors::zeros(count, width));
        let [mut scaled_queries, mut gradient_lanes] = [(); 2].map(|()| vec![[0.0; QUERIES]; width]);
        let [mut probabilities, mut slopes] = [(); 2].map(|()| vec![[0.0; QUERIES]; KEYS.min(self.key_count())]);
        for queries in pieces(0..self.length, QUERIES) {
            self.queries.transpose_into(queries.clone(), scale * LOG2_E, &mut scaled_queries);
            gradient.transpose_into(queries.clone(), 1.0, &mut gradient_lanes);
            // A query's mean slope, under its probabilities, is its output times that output's gradient.
            let (mut shifts, mut means) = ([0.0; QUERIES], [0.0; QUERIES]);
            vectorized!(for (lane, query) in queries.clone().enumerate() {
                (shifts[lane], means[lane]) = (log_sums.row(query)[0], dot(output.row(query), gradient.row(query)));
            });
            let (groups, dropout) = (queries.len().div_ceil(LANES), self.dropout(&queries));
            for keys in self.key_tiles(&queries) {
                let (probabilities, slopes) = (&mut probabilities[..keys.len()], &mut slopes[..keys.len()]);
                self.score(&keys, &queries, &scaled_queries, probabilities);
                self.values.dot_into(keys.clone(), &gradient_lanes, groups * LANES, slopes);
                dropout.iter().for_each(|dropout| dropout.apply(slopes, &self.channels[keys.clone()]));
                vectorized!(for index in 0..groups {
                    let (shifts, means) = (*group(&mut shifts, index), *group(&mut means, index));
                    for (scores, slopes) in probabilities.iter_mut().zip(slopes.iter_mut()) {
                        let (mut new_scores, mut new_slopes) = (*group(scores, index), *group(slopes, index));
                        for lane in 0..LANES {
                            new_scores[lane] = exp2(new_scores[lane] - shifts[lane]);
                            new_slopes[lane] = (new_slopes[lane] - means[lane]) * new_scores[lane] * scale;
                        }
                        (*group(scores, index), *group(slopes, index)) = (new_scores, new_slopes);
                    }
                });
                dropout.iter().for_each(|dropout| dropout.apply(probabilities, &self.channels[keys.clone()]));
                let (probabilities, slopes) =
                    (as_matrix(probabilities, queries.len()), as_matrix(slopes, queries.len()));
                d_values.add_weighted(keys.clone(), probabilities, gradient, queries.start);
                d_keys.add_weighted(keys.clone(), slopes, &self.queries, queries.start);
                d_queries.add_weighted(queries.clone(), slopes.t(), &self.keys, keys.start);
            }
        }
        [d_queries, d_keys, d_values]
    }
}

fn scale_rows(vectors: &mut Vectors, rows: &Range<usize>, factors: &Lanes) {
    let rows = vectors.values[rows.start * vectors.stride..rows.end * vectors.stride].chunks_exact_mut(vectors.stride);
    vectorized!(for (row, &factor) in rows.zip(factors).filter(|(_, factor)| **factor != 1.0) {
        for value in row {
            *value *= factor;
        }
    });
}

/// For each query, the largest score so far and the sum of the powers relative to it.
struct RunningSoftmax {
    largest: Lanes,
    totals: Lanes,
    groups: usize,
}

impl RunningSoftmax {
    fn new(queries: usize) -> Self {
        // Finite, since a query may see no key of a tile, and infinity minus infinity is NaN.
        Self { largest: [f32::MIN; QUERIES], totals: [0.0; QUERIES], groups: queries.div_ceil(LANES) }
    }

    /// Turns scores into powers, and returns what the sums over earlier tiles must be multiplied by.
    fn take_in(&mut self, tile: &mut [Lanes]) -> Lanes {
        let mut corrections = [1.0; QUERIES];
        vectorized!(for index in 0..self.groups {
            let before = *group(&mut self.largest, index);
            let (mut largest, mut totals) = (before, [0.0; LANES]);
            for row in tile.iter_mut() {
                let scores = *group(row, index);
                for lane in 0..LANES {
                    largest[lane] = larger(largest[lane], scores[lane]);
                }
            }
            for row in tile.iter_mut() {
                let mut powers = *group(row, index);
                for lane in 0..LANES {
                    powers[lane] = exp2(powers[lane] - largest[lane]);
                    totals[lane] += powers[lane];
                }
                *group(row, index) = powers;
            }
            let (corrections, all) = (group(&mut corrections, index), group(&mut self.totals, index));
            for lane in 0..LANES {
                corrections[lane] = exp2(before[lane] - largest[lane]);
                all[lane] = all[lane] * corrections[lane] + totals[lane];
            }
            *group(&mut self.largest, index) = largest;
        });
        corrections
    }
}
