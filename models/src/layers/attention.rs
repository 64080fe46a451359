//! Causal self-attention, with grouped queries.

use std::ops::Range;

use candle_core::{D, Result, Tensor, bail};
use girandole_runtime::Context;
use rayon::prelude::*;

use super::Dropout;
use super::dropout::Mask;
use super::forms::{Forms, Hidden, Pullback, extent, widen, with_width};
use crate::kernels::{Matrix, add, add_product, dot, softmax, vectorized};

/// Queries scored at once. A block sees only the keys up to its own end, which saves nearly half the work.
const BLOCK: usize = 48;

/// Attention of each position over itself and those before it. It has no weights of its own.
///
/// Each input vector is the query heads, then the key heads, then the value heads. The output has the query heads'
/// width. Padding at the end of a row needs no mask, since nothing before it attends to it.
#[derive(Clone, Copy)]
pub struct CausalAttention {
    heads: usize,
    key_heads: usize,
    head_width: usize,
    dropout: Option<Dropout>,
}

impl CausalAttention {
    /// Each of the `key_heads` keys and values serves an equal run of the `heads` queries.
    pub fn new(heads: usize, key_heads: usize, head_width: usize) -> Result<Self> {
        if heads == 0 || head_width == 0 || !heads.is_multiple_of(key_heads) {
            bail!("attention cannot have {heads} heads of width {head_width} over {key_heads} key heads");
        }
        Ok(Self { heads, key_heads, head_width, dropout: None })
    }

    /// Drops attention probabilities.
    #[must_use]
    pub fn dropout(self, dropout: Dropout) -> Self {
        Self { dropout: Some(dropout), ..self }
    }

    fn input_width(&self) -> usize {
        (self.heads + 2 * self.key_heads) * self.head_width
    }

    fn scale(&self) -> f64 {
        (self.head_width as f64).sqrt().recip()
    }
}

/// One call of the fused form. Its unit of work is one query head of one row.
struct Call {
    shape: CausalAttention,
    input: Hidden,
    mask: Option<Mask>,
}

impl Call {
    fn blocks(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.input.length).step_by(BLOCK).map(|start| start..self.input.length.min(start + BLOCK))
    }

    /// The columns at which a head's query, key and value start.
    fn columns(&self, head: usize) -> [usize; 3] {
        let CausalAttention { heads, key_heads, head_width, .. } = self.shape;
        let key = heads + head / (heads / key_heads);
        [head, key, key + key_heads].map(|head| head * head_width)
    }

    fn operands(&self, row: usize, head: usize) -> [Matrix<'_>; 3] {
        let Hidden { values, length, width, .. } = &self.input;
        let sequence = Matrix::new(values, *width).rows(row * length..(row + 1) * length);
        self.columns(head).map(|start| sequence.columns(start..start + self.shape.head_width))
    }

    /// Runs `work` for every head of every row. It is given the row, the head, and that row of `out` to add to.
    fn for_each_head<T: Send>(&self, out: &mut Hidden, work: impl Fn(usize, usize, &mut [f32]) -> T + Sync) -> Vec<T> {
        let (heads, size) = (self.shape.heads, out.length * out.width);
        // With fewer rows than threads, a row's key heads are shared out too. Each part then needs a buffer of its
        // own, but writes only its own columns, so adding the buffers up changes no bit.
        let parts = (rayon::current_num_threads() / out.rows).clamp(1, self.shape.key_heads);
        let part = self.shape.key_heads.div_ceil(parts) * (heads / self.shape.key_heads);
        let of_row = |(row, out): (usize, &mut [f32])| {
            let mut spares = (1..parts).map(|_| vec![0.0; size]).collect::<Vec<_>>();
            let outs: Vec<&mut [f32]> =
                [&mut *out].into_iter().chain(spares.iter_mut().map(Vec::as_mut_slice)).collect();
            let of_part = |(index, out): (usize, &mut [f32])| {
                (index * part..heads.min((index + 1) * part)).map(|head| work(row, head, out)).collect::<Vec<T>>()
            };
            let results: Vec<Vec<T>> = outs.into_par_iter().enumerate().map(of_part).collect();
            spares.iter().for_each(|spare| vectorized!(add(out, spare)));
            results
        };
        let rows: Vec<_> = out.values.par_chunks_mut(size).enumerate().map(of_row).collect();
        rows.into_iter().flatten().flatten().collect()
    }

    /// `values`, a vector for each of the `queries`, after dropout, or `None` if there is none.
    fn dropped(&self, values: &[f32], row: usize, head: usize, queries: &Range<usize>) -> Option<Vec<f32>> {
        self.mask.as_ref().map(|mask| {
            let mut values = values.to_vec();
            vectorized!(for (query, vector) in queries.clone().zip(values.chunks_exact_mut(queries.end)) {
                mask.apply(vector, row, head, query);
            });
            values
        })
    }

    /// Returns the probabilities of each block.
    fn forward(&self, row: usize, head: usize, out: &mut [f32]) -> Vec<Vec<f32>> {
        let [q, k, v] = self.operands(row, head);
        let (scale, stride) = (self.shape.scale() as f32, self.shape.heads * self.shape.head_width);
        let of_block = |queries: Range<usize>| {
            let keys = queries.end;
            let mut scores = vec![0.0; queries.len() * keys];
            add_product(&mut scores, keys, q.rows(queries.clone()), k.rows(0..keys).t());
            vectorized!(for (query, scores) in queries.clone().zip(scores.chunks_exact_mut(keys)) {
                scores[query + 1..].fill(f32::NEG_INFINITY);
                softmax(scores, scale);
            });
            let dropped = self.dropped(&scores, row, head, &queries);
            let out = &mut out[queries.start * stride + head * self.shape.head_width..];
            add_product(out, stride, Matrix::new(dropped.as_ref().unwrap_or(&scores), keys), v.rows(0..keys));
            scores
        };
        self.blocks().map(of_block).collect()
    }

    fn backward(&self, row: usize, head: usize, blocks: &[Vec<f32>], gradient: &[f32], out: &mut [f32]) {
        let ([q, k, v], [q_at, k_at, v_at]) = (self.operands(row, head), self.columns(head));
        let (scale, Hidden { length, width, .. }) = (self.shape.scale() as f32, &self.input);
        let gradient = Matrix::new(gradient, self.shape.heads * self.shape.head_width)
            .rows(row * length..(row + 1) * length)
            .columns(q_at..q_at + self.shape.head_width);
        for (queries, probabilities) in self.blocks().zip(blocks) {
            let (keys, dy) = (queries.end, gradient.rows(queries.clone()));
            let dropped = self.dropped(probabilities, row, head, &queries);
            add_product(&mut out[v_at..], *width, Matrix::new(dropped.as_ref().unwrap_or(probabilities), keys).t(), dy);

            let mut slopes = vec![0.0; probabilities.len()];
            add_product(&mut slopes, keys, dy, v.rows(0..keys).t());
            let mut slopes = self.dropped(&slopes, row, head, &queries).unwrap_or(slopes);
            vectorized!(for (slopes, probabilities) in
                slopes.chunks_exact_mut(keys).zip(probabilities.chunks_exact(keys))
            {
                let mean = dot(slopes, probabilities);
                for (slope, probability) in slopes.iter_mut().zip(probabilities) {
                    *slope = (*slope - mean) * probability * scale;
                }
            });
            let slopes = Matrix::new(&slopes, keys);
            add_product(&mut out[queries.start * width + q_at..], *width, slopes, k.rows(0..keys));
            add_product(&mut out[k_at..], *width, slopes.t(), q.rows(queries));
        }
    }
}

impl Forms for CausalAttention {
    fn fused(&self, input: Hidden, context: &Context) -> Result<(Hidden, Pullback)> {
        input.expect_width(self.input_width(), "attention")?;
        let mut output = input.zeros(self.heads * self.head_width);
        let mask = self.dropout.and_then(|dropout| dropout.mask(input.length, context));
        let call = Call { shape: *self, input, mask };
        let probabilities = call.for_each_head(&mut output, |row, head, out| call.forward(row, head, out));
        let pullback: Pullback = Box::new(move |gradient, _| {
            let mut input_gradient = call.input.zeros(call.input.width);
            call.for_each_head(&mut input_gradient, |row, head, out| {
                call.backward(row, head, &probabilities[row * call.shape.heads + head], &gradient, out);
            });
            Ok(input_gradient.values)
        });
        Ok((output, pullback))
    }

    fn composed(&self, input: &Tensor, context: &Context) -> Result<Tensor> {
        let (Self { heads, key_heads, head_width, .. }, (rows, length, _)) = (*self, extent(input)?);
        context.check_size("attention's scores", &[rows, heads, length, length])?;
        let all = input.reshape((rows, length, heads + 2 * key_heads, head_width))?;
        // The queries of a group are stacked, so that their shared keys and values need no copies.
        let take = |first: usize, count: usize| {
            let shape = (rows, key_heads, count / key_heads * length, head_width);
            all.narrow(2, first, count)?.transpose(1, 2)?.contiguous()?.reshape(shape)
        };
        let (q, k, v) = (take(0, heads)?, take(heads, key_heads)?, take(heads + key_heads, key_heads)?);
        let scores = (widen(&q.matmul(&k.t()?)?)? * self.scale())?.reshape((rows, heads, length, length))?;
        let future = Tensor::tril2(length, scores.dtype(), input.device())?.affine(1e30, -1e30)?;
        let scores = scores.broadcast_add(&future)?;
        let powers = scores.broadcast_sub(&scores.detach().max_keepdim(D::Minus1)?)?.exp()?;
        let mut probabilities = powers.broadcast_div(&powers.sum_keepdim(D::Minus1)?)?;
        if let Some(mask) = self.dropout.and_then(|dropout| dropout.mask(length, context)) {
            probabilities = mask.apply_composed(&probabilities, (rows, heads, length))?;
        }
        let mixed = probabilities.to_dtype(v.dtype())?.reshape(with_width(&q, length))?.matmul(&v)?;
        mixed
            .reshape((rows, heads, length, head_width))?
            .transpose(1, 2)?
            .reshape(with_width(input, heads * head_width))
    }
}
