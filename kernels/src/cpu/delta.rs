//! The delta rule over a microbatch. A task is one value head of one row.

use std::ops::Range;

use candle_core::Result;
use rayon::prelude::*;

use super::attention::assemble;
use super::delta_chunk::{Chunk, Dense};
use super::element::{from_vec, read, read_wide};
use super::math::{add, convert, sigmoid};
use super::matrix::pieces;
use super::memory::unset;
use super::{Element, Matrix};
use crate::delta::CHUNK;
use crate::{Buffer, DeltaGradients, DeltaHeads, DeltaRule, Recurred, Rows};

/// Those of the queries, keys and values, and for each token those of `b`, `a` and the rate's logarithm.
type ChunkGradients = ([Dense; 3], Vec<[f32; 3]>);

/// One value head of one row.
struct Head<'a, T> {
    shape: DeltaHeads,
    index: usize,
    tokens: Range<usize>,
    /// All the microbatch's.
    input: Matrix<'a, T>,
    rate: f32,
    bias: f32,
    /// Of the first row only: its first state, or the gradient of its last.
    given: Option<&'a [f32]>,
}

impl<T: Element> Head<'_, T> {
    fn state_size(&self) -> usize {
        self.shape.key_width * self.shape.value_width
    }

    fn given(&self) -> Dense {
        let DeltaHeads { key_width, value_width, .. } = self.shape;
        self.given.map_or_else(|| Dense::zeros(key_width, value_width), |own| Dense::of(Matrix::new(own, value_width)))
    }

    /// A token's `β` and `g`, and the slope of `g` along `a`.
    fn gates(&self, token: usize) -> [f32; 3] {
        let [b, a] =
            [0, self.shape.heads].map(|at| self.input.row(token)[self.shape.vectors() + at + self.index].widen());
        let a = a + self.bias;
        [sigmoid(b), -self.rate * (a.max(0.0) + (-a.abs()).exp().ln_1p()), -self.rate * sigmoid(a)]
    }

    fn chunk(&self, tokens: Range<usize>, state: Matrix<f32>) -> Chunk {
        let vectors = self.shape.columns(self.index).map(|own| Dense::of(self.input.rows(tokens.clone()).columns(own)));
        let (strengths, decays) = tokens.map(|token| self.gates(token)).map(|[strength, g, _]| (strength, g)).unzip();
        Chunk::new(vectors, strengths, decays, state)
    }

    /// Each chunk's outputs, and the last state.
    fn forward(&self, states: &mut [f32]) -> (Vec<Dense>, Dense) {
        let (mut state, mut outputs) = (self.given(), Vec::new());
        for (tokens, before) in pieces(self.tokens.clone(), CHUNK).zip(states.chunks_exact_mut(self.state_size())) {
            before.copy_from_slice(&state.values);
            outputs.push(self.chunk(tokens, state.matrix()).advance(&mut state));
        }
        (outputs, state)
    }

    /// Also gives the gradient of the first state.
    fn backward(&self, states: &[f32], gradient: Matrix<T>) -> (Vec<ChunkGradients>, Dense) {
        let (mut of_state, mut found, width) = (self.given(), Vec::new(), self.shape.value_width);
        let chunks: Vec<_> = pieces(self.tokens.clone(), CHUNK).zip(states.chunks_exact(self.state_size())).collect();
        for (tokens, state) in chunks.into_iter().rev() {
            let own = gradient.rows(tokens.clone()).columns(self.index * width..(self.index + 1) * width);
            let state = Matrix::new(state, width);
            let (vectors, slopes) = self.chunk(tokens.clone(), state).backward(state, &Dense::of(own), &mut of_state);
            let of_gates = |(token, [of_log_strength, of_g]): (usize, [f32; 2])| {
                let [strength, g, slope] = self.gates(token);
                [of_log_strength * (1.0 - strength), of_g * slope, of_g * g]
            };
            found.push((vectors, tokens.zip(slopes).map(of_gates).collect()));
        }
        found.reverse();
        (found, of_state)
    }
}

/// Calls `work` on each head of each row, with what `next` gives for the elements of its states. Returns the first
/// results in that order, and the second ones of the first row as one state.
fn for_each_head<T: Element, S: Send, R: Send>(
    input: &Buffer,
    rule: &DeltaRule,
    (rows, given): (&Rows, Option<&Buffer>),
    mut next: impl FnMut(usize) -> S,
    work: impl Fn(&Head<T>, S) -> (R, Dense) + Sync,
) -> Result<(Vec<R>, Buffer)> {
    let (shape, all, given) = (rule.shape, read::<T>(input)?, given.map(read::<f32>).transpose()?);
    let (log_rates, biases) = (read_wide::<T>(&rule.log_rates)?, read_wide::<T>(&rule.biases)?);
    let (input, size, mut tasks) = (Matrix::new(&all, shape.inputs()), shape.state() / shape.heads, Vec::new());
    for (row, (_, tokens)) in rows.spans().enumerate() {
        for index in 0..shape.heads {
            let given = given.as_ref().filter(|_| row == 0).map(|all| &all[index * size..][..size]);
            let (rate, bias) = (log_rates[index].exp(), biases[index]);
            let head = Head { shape, index, tokens: tokens.clone(), input, rate, bias, given };
            tasks.push((head, row, next(tokens.len().div_ceil(CHUNK) * size)));
        }
    }
    let run = |(head, row, states): (Head<T>, usize, S)| {
        let (result, state) = work(&head, states);
        (result, if row == 0 { state.values } else { Vec::new() })
    };
    let (results, states): (_, Vec<_>) = tasks.into_par_iter().with_max_len(1).map(run).unzip();
    Ok((results, from_vec(states.concat(), shape.heads * shape.key_width, shape.value_width)))
}

pub(super) fn forward<T: Element>(
    input: &Buffer,
    rule: &DeltaRule,
    rows: &Rows,
    first: Option<&Buffer>,
) -> Result<Recurred> {
    let (shape, chunks) = (rule.shape, rows.spans().map(|(_, tokens)| tokens.len().div_ceil(CHUNK)).sum::<usize>());
    let mut states = unset::<f32>(chunks * shape.state());
    let mut rest = &mut states[..];
    let next = |count| rest.split_off_mut(..count).expect("the rows add up to the chunks");
    let (results, last) = for_each_head::<T, _, _>(input, rule, (rows, first), next, |head, own| head.forward(own))?;
    let output = assemble::<T, _>(
        &results,
        rows,
        shape.outputs(),
        #[inline(always)]
        |vector, heads, position| {
            for (to, chunks) in vector.chunks_exact_mut(shape.value_width).zip(heads) {
                convert(to, chunks[position / CHUNK].row(position % CHUNK));
            }
        },
    );
    Ok(Recurred { output, states: from_vec(states, chunks, shape.state()), last })
}

pub(super) fn backward<T: Element>(
    input: &Buffer,
    states: &Buffer,
    gradient: &Buffer,
    rule: &DeltaRule,
    rows: &Rows,
    of_last: Option<&Buffer>,
) -> Result<DeltaGradients> {
    let (shape, states, gradient) = (rule.shape, read::<f32>(states)?, read::<T>(gradient)?);
    let (mut rest, gradient) = (&*states, Matrix::new(&gradient, shape.outputs()));
    let next = |count| rest.split_off(..count).expect("the rows add up to the chunks");
    let (results, first) =
        for_each_head::<T, _, _>(input, rule, (rows, of_last), next, |head, own| head.backward(own, gradient))?;
    let of_input = assemble::<T, _>(
        &results,
        rows,
        shape.inputs(),
        #[inline(always)]
        |vector, heads, position| {
            vector.fill(T::narrow(0.0));
            for (head, chunks) in heads.iter().enumerate() {
                let (vectors, of_gates) = &chunks[position / CHUNK];
                for (columns, own) in shape.columns(head).into_iter().zip(vectors) {
                    add(&mut vector[columns], own.row(position % CHUNK));
                }
                let ([of_b, of_a, _], at) = (of_gates[position % CHUNK], shape.vectors() + head);
                (vector[at], vector[at + shape.heads]) = (T::narrow(of_b), T::narrow(of_a));
            }
        },
    );
    let log_rates = assemble::<T, _>(&results, rows, shape.heads, |vector, heads, position| {
        let terms = heads.iter().map(|chunks| chunks[position / CHUNK].1[position % CHUNK][2]);
        vector.iter_mut().zip(terms).for_each(|(to, term)| *to = T::narrow(term));
    });
    Ok(DeltaGradients { input: of_input, log_rates, first })
}
