//! Attention as candle's operations, a block of one row's queries at a time.

use std::f64::consts::{LN_2, LOG2_E};
use std::ops::Range;

use candle_core::{D, Result, Tensor};

use super::{multipliers, narrow, wide};
use crate::{Attended, Attention, Buffer, Cache, Rows, Sum, check_size};

/// The queries whose scores exist at once.
pub(crate) const QUERY_BLOCK: usize = 256;

/// One row of the input. Its tensors are `[heads, tokens, head width]`, with each key head repeated for its group.
struct Row<'a> {
    attention: &'a Attention,
    place: usize,
    /// Those of the queries.
    tokens: Range<usize>,
    /// The position of the first query.
    earlier: usize,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
}

/// `[tokens, heads * width]` as `[heads, tokens, width]`.
fn split_heads(matrix: &Tensor, tokens: &Range<usize>, width: usize) -> Result<Tensor> {
    matrix.narrow(0, tokens.start, tokens.len())?.reshape((tokens.len(), (), width))?.transpose(0, 1)?.contiguous()
}

fn join_heads(heads: &Tensor) -> Result<Tensor> {
    heads.transpose(0, 1)?.contiguous()?.flatten_from(1)
}

fn part(heads: &Tensor, tokens: &Range<usize>) -> Result<Tensor> {
    heads.narrow(1, tokens.start, tokens.len())?.contiguous()
}

impl<'a> Row<'a> {
    /// A slice has a cache, and the position of its first token.
    fn new(
        input: &Tensor,
        attention: &'a Attention,
        (place, tokens): (usize, Range<usize>),
        slice: Option<(&Cache, usize)>,
    ) -> Result<Self> {
        let Attention { heads, key_heads, head_width, .. } = *attention;
        let (all, earlier) = (split_heads(input, &tokens, head_width)?, slice.map_or(0, |(_, earlier)| earlier));
        let length = earlier + tokens.len();
        let keys_and_values = match slice {
            Some((cache, _)) => split_heads(&cache.keys_and_values, &(0..length), head_width)?.to_dtype(all.dtype())?,
            None => all.narrow(0, heads, 2 * key_heads)?,
        };
        let repeated = |first: usize| {
            let (own, grouped) =
                (keys_and_values.narrow(0, first, key_heads)?, (key_heads, attention.group(), length, head_width));
            own.unsqueeze(1)?.broadcast_as(grouped)?.contiguous()?.flatten_to(1)
        };
        let (queries, keys, values) = (all.narrow(0, 0, heads)?, repeated(0)?, repeated(key_heads)?);
        Ok(Self { attention, place, tokens, earlier, queries, keys, values })
    }

    /// Up to the last query.
    fn length(&self) -> usize {
        self.earlier + self.tokens.len()
    }

    /// These positions of a tensor that has the queries'.
    fn of_queries(&self, heads: &Tensor, positions: &Range<usize>) -> Result<Tensor> {
        part(heads, &(positions.start - self.earlier..positions.end - self.earlier))
    }

    /// The positions of each block's queries, and of the keys that any of them sees.
    fn blocks(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let length = self.length();
        (self.earlier..length).step_by(QUERY_BLOCK).map(move |start| {
            let end = length.min(start + QUERY_BLOCK);
            (start..end, self.attention.seen_by(start..end))
        })
    }

    /// `[heads, queries, keys]`, with minus infinity where a query does not see a key.
    fn scores(&self, queries: &Range<usize>, keys: &Range<usize>) -> Result<Tensor> {
        check_size("attention's scores", &[self.attention.heads, queries.len(), keys.len()], self.keys.device())?;
        let own = self.of_queries(&self.queries, queries)?;
        let scores = (own.matmul(&part(&self.keys, keys)?.t()?)? * self.attention.scale())?;
        let positions = |range: &Range<usize>| Tensor::arange(range.start as i64, range.end as i64, scores.device());
        let distances = positions(queries)?.unsqueeze(1)?.broadcast_sub(&positions(keys)?)?;
        let seen = (distances.ge(0i64)? * distances.lt(self.attention.reach(self.length()) as i64)?)?;
        let hidden = Tensor::new(f32::NEG_INFINITY, scores.device())?.to_dtype(scores.dtype())?;
        seen.broadcast_as(scores.shape())?.where_cond(&scores, &hidden.broadcast_as(scores.shape())?)
    }

    /// Applies dropout to a tensor of the scores' shape.
    fn dropout(&self, values: Tensor, queries: &Range<usize>, keys: &Range<usize>) -> Result<Tensor> {
        let Some(mask) = self.attention.mask else { return Ok(values) };
        let of_head = |head| queries.clone().map(move |query| mask.factor_and_offset(self.place, head, query));
        let vectors: Vec<_> = (0..self.attention.heads).flat_map(of_head).collect();
        multipliers(mask, &vectors, &mask.channels(keys.end)[keys.start..], &values)?.reshape(values.shape())? * values
    }

    /// Appends the output and the logarithms of the sums, for each block.
    fn attend(&self, outputs: &mut Vec<Tensor>, log_sums: &mut Vec<Tensor>) -> Result<()> {
        for (queries, keys) in self.blocks() {
            let scores = self.scores(&queries, &keys)?;
            let largest = scores.max_keepdim(D::Minus1)?;
            let powers = scores.broadcast_sub(&largest)?.exp()?;
            let totals = powers.sum_keepdim(D::Minus1)?;
            let probabilities = self.dropout(powers.broadcast_div(&totals)?, &queries, &keys)?;
            outputs.push(join_heads(&probabilities.matmul(&part(&self.values, &keys)?)?)?);
            log_sums.push(join_heads(&((largest + totals.log()?)? * LOG2_E)?)?);
        }
        Ok(())
    }

    /// Adds up the query heads of each group, and pads the keys to the whole row.
    fn sum_groups(&self, gradient: &Tensor, keys: &Range<usize>) -> Result<Tensor> {
        let grouped = (self.attention.key_heads, self.attention.group(), keys.len(), self.attention.head_width);
        gradient.reshape(grouped)?.sum(1)?.pad_with_zeros(1, keys.start, self.length() - keys.end)
    }
}

pub(super) fn forward(
    input: &Buffer,
    attention: &Attention,
    rows: &Rows,
    mut cache: Option<&mut Cache>,
) -> Result<Attended> {
    if rows.tokens() == 0 {
        let empty = |width| Buffer::of(&Tensor::zeros((0, width), input.dtype(), &input.device())?);
        return Ok(Attended { output: empty(attention.outputs())?, log_sums: empty(attention.heads)? });
    }
    let (all, mut outputs, mut log_sums) = (wide(input)?, Vec::new(), Vec::new());
    let (earlier, length) = (rows.first_positions().start, rows.first_positions().len());
    if let Some(cache) = &mut cache {
        cache.store(&input.to_tensor()?.narrow(0, 0, length)?, earlier)?;
    }
    let mut slice = cache.map(|cache| (&*cache, earlier));
    for span in rows.spans().filter(|(_, tokens)| !tokens.is_empty()) {
        Row::new(&all, attention, span, slice.take())?.attend(&mut outputs, &mut log_sums)?;
    }
    Ok(Attended {
        output: narrow(&Tensor::cat(&outputs, 0)?, input)?,
        log_sums: Buffer::of(&Tensor::cat(&log_sums, 0)?)?,
    })
}

pub(super) fn backward(
    input: &Buffer,
    attended: &Attended,
    gradient: &Buffer,
    attention: &Attention,
    rows: &Rows,
    mut cache: Option<&mut Cache>,
) -> Result<Buffer> {
    if rows.tokens() == 0 {
        return Ok(input.clone());
    }
    let (all, gradient, log_sums) = (wide(input)?, wide(gradient)?, (wide(&attended.log_sums)? * LN_2)?);
    let (output, mut results) = (wide(&attended.output)?, Vec::new());
    for span in rows.spans().filter(|(_, tokens)| !tokens.is_empty()) {
        let cache = cache.take();
        let row = Row::new(&all, attention, span, cache.as_deref().map(|cache| (cache, rows.first_positions().start)))?;
        let gradient = split_heads(&gradient, &row.tokens, attention.head_width)?;
        let log_sums = split_heads(&log_sums, &row.tokens, 1)?;
        // Each query's mean slope over its keys is its output times that output's gradient.
        let means = (split_heads(&output, &row.tokens, attention.head_width)? * &gradient)?.sum_keepdim(D::Minus1)?;
        let mut d_keys = row.keys.narrow(0, 0, attention.key_heads)?.zeros_like()?;
        let (mut d_queries, mut d_values) = (Vec::new(), d_keys.clone());
        for (queries, keys) in row.blocks() {
            let probabilities =
                row.scores(&queries, &keys)?.broadcast_sub(&row.of_queries(&log_sums, &queries)?)?.exp()?;
            let dy = row.of_queries(&gradient, &queries)?;
            let dropped = row.dropout(probabilities.clone(), &queries, &keys)?;
            d_values = (d_values + row.sum_groups(&dropped.t()?.matmul(&dy)?, &keys)?)?;

            let slopes = row.dropout(dy.matmul(&part(&row.values, &keys)?.t()?)?, &queries, &keys)?;
            let d_scores =
                ((slopes.broadcast_sub(&row.of_queries(&means, &queries)?)? * probabilities)? * attention.scale())?;
            d_queries.push(d_scores.matmul(&part(&row.keys, &keys)?)?);
            d_keys =
                (d_keys + row.sum_groups(&d_scores.t()?.matmul(&row.of_queries(&row.queries, &queries)?)?, &keys)?)?;
        }
        let mut of_keys = join_heads(&Tensor::cat(&[d_keys, d_values], 0)?)?;
        if let Some(sums) = cache.map(Cache::gradients).transpose()? {
            let total = (sums.narrow(0, 0, row.length())? + of_keys)?;
            sums.slice_set(&total, 0, 0)?;
            of_keys = total.narrow(0, row.earlier, row.tokens.len())?;
        }
        results.push(Tensor::cat(&[join_heads(&Tensor::cat(&d_queries, 1)?)?, of_keys], 1)?);
    }
    narrow(&Tensor::cat(&results, 0)?, input)
}

pub(super) fn add_sinks(Attended { output, log_sums }: &Attended, sinks: &Buffer) -> Result<Attended> {
    let (before, sinks) = ((wide(log_sums)? * LN_2)?, wide(sinks)?);
    let gaps = before.broadcast_sub(&sinks)?.abs()?;
    let after = (before.broadcast_maximum(&sinks)? + (gaps.neg()?.exp()? + 1.0)?.log()?)?;
    let heads = wide(output)?.reshape((output.rows(), log_sums.width(), output.width() / log_sums.width()))?;
    let kept = heads.broadcast_mul(&(before - &after)?.exp()?.unsqueeze(2)?)?;
    Ok(Attended { output: narrow(&kept.flatten_from(1)?, output)?, log_sums: Buffer::of(&(after * LOG2_E)?)? })
}

pub(super) fn add_sinks_gradient(attended: &Attended, gradient: &Buffer, sinks: &Buffer, sum: &mut Sum) -> Result<()> {
    let (heads, terms) = (sinks.width(), (wide(&attended.output)? * wide(gradient)?)?);
    let means = terms.reshape((gradient.rows(), heads, gradient.width() / heads))?.sum(2)?;
    let probabilities = wide(sinks)?.broadcast_sub(&(wide(&attended.log_sums)? * LN_2)?)?.exp()?;
    sum.add(&(probabilities * means)?.sum(0)?.neg()?)
}
