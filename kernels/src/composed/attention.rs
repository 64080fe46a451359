//! Attention as candle's operations, a block of one row's queries at a time.

use std::f64::consts::{LN_2, LOG2_E};
use std::ops::Range;

use candle_core::{D, Result, Tensor};

use super::{columns, multipliers, narrow, wide};
use crate::{Attended, Attention, Buffer, Rows, check_size};

/// The queries whose scores exist at once.
pub(crate) const QUERY_BLOCK: usize = 256;

/// One row of the input. Its tensors are `[heads, tokens, head width]`, with each key head repeated for its group.
struct Row<'a> {
    attention: &'a Attention,
    place: usize,
    /// Those of the keys.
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
    fn new(input: &Tensor, attention: &'a Attention, (place, tokens): (usize, Range<usize>)) -> Result<Self> {
        let all = split_heads(input, &tokens, attention.head_width)?;
        let (queries, rest) =
            (all.narrow(0, 0, attention.heads)?, all.narrow(0, attention.heads, 2 * attention.key_heads)?);
        Self::of_heads(queries, &rest, attention, (place, tokens))
    }

    /// The queries are those of the last positions.
    fn of_heads(
        queries: Tensor,
        keys_and_values: &Tensor,
        attention: &'a Attention,
        (place, tokens): (usize, Range<usize>),
    ) -> Result<Self> {
        let Attention { key_heads, head_width, .. } = *attention;
        let repeated = |first: usize| {
            let grouped = (key_heads, attention.group(), tokens.len(), head_width);
            keys_and_values
                .narrow(0, first, key_heads)?
                .unsqueeze(1)?
                .broadcast_as(grouped)?
                .contiguous()?
                .flatten_to(1)
        };
        let (keys, values) = (repeated(0)?, repeated(key_heads)?);
        Ok(Self { attention, place, earlier: tokens.len() - queries.dim(1)?, queries, keys, values, tokens })
    }

    /// The positions of each block's queries, and of the keys that any of them sees.
    fn blocks(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let length = self.tokens.len();
        let reach = self.attention.reach(length);
        (self.earlier..length).step_by(QUERY_BLOCK).map(move |start| {
            let end = length.min(start + QUERY_BLOCK);
            (start..end, (start + 1).saturating_sub(reach)..end)
        })
    }

    /// `[heads, queries, keys]`, with minus infinity where a query does not see a key.
    fn scores(&self, queries: &Range<usize>, keys: &Range<usize>) -> Result<Tensor> {
        check_size("attention's scores", &[self.attention.heads, queries.len(), keys.len()], self.keys.device())?;
        let own = part(&self.queries, &(queries.start - self.earlier..queries.end - self.earlier))?;
        let scores = (own.matmul(&part(&self.keys, keys)?.t()?)? * self.attention.scale())?;
        let positions = |range: &Range<usize>| Tensor::arange(range.start as i64, range.end as i64, scores.device());
        let distances = positions(queries)?.unsqueeze(1)?.broadcast_sub(&positions(keys)?)?;
        let seen = (distances.ge(0i64)? * distances.lt(self.attention.reach(self.tokens.len()) as i64)?)?;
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
        gradient.reshape(grouped)?.sum(1)?.pad_with_zeros(1, keys.start, self.tokens.len() - keys.end)
    }
}

pub(super) fn forward(input: &Buffer, attention: &Attention, rows: &Rows) -> Result<Attended> {
    if rows.tokens() == 0 {
        let empty = |width| Buffer::of(&Tensor::zeros((0, width), input.dtype(), &input.device())?);
        return Ok(Attended { output: empty(attention.outputs())?, log_sums: empty(attention.heads)? });
    }
    let (all, mut outputs, mut log_sums) = (wide(input)?, Vec::new(), Vec::new());
    for span in rows.spans().filter(|(_, tokens)| !tokens.is_empty()) {
        Row::new(&all, attention, span)?.attend(&mut outputs, &mut log_sums)?;
    }
    Ok(Attended {
        output: narrow(&Tensor::cat(&outputs, 0)?, input)?,
        log_sums: Buffer::of(&Tensor::cat(&log_sums, 0)?)?,
    })
}

pub(super) fn with_cache(
    input: &Buffer,
    attention: &Attention,
    cache: Buffer,
    earlier: usize,
) -> Result<(Buffer, Buffer)> {
    let (shape, width, all) = ((cache.rows(), cache.width()), attention.head_width, 0..earlier + input.rows());
    let cache = cache.into_tensor(shape)?;
    cache.slice_set(&columns(&input.to_tensor()?, attention.outputs()..attention.inputs())?, 0, earlier)?;
    let queries = split_heads(&wide(input)?, &(0..input.rows()), width)?.narrow(0, 0, attention.heads)?;
    let keys_and_values = split_heads(&cache, &all, width)?.to_dtype(queries.dtype())?;
    let mut outputs = Vec::new();
    Row::of_heads(queries, &keys_and_values, attention, (0, all))?.attend(&mut outputs, &mut Vec::new())?;
    Ok((narrow(&Tensor::cat(&outputs, 0)?, input)?, Buffer::of(&cache)?))
}

pub(super) fn backward(
    input: &Buffer,
    attended: &Attended,
    gradient: &Buffer,
    attention: &Attention,
    rows: &Rows,
) -> Result<Buffer> {
    if rows.tokens() == 0 {
        return Ok(input.clone());
    }
    let (all, gradient, log_sums) = (wide(input)?, wide(gradient)?, (wide(&attended.log_sums)? * LN_2)?);
    let (output, mut results) = (wide(&attended.output)?, Vec::new());
    for span in rows.spans().filter(|(_, tokens)| !tokens.is_empty()) {
        let row = Row::new(&all, attention, span)?;
        let gradient = split_heads(&gradient, &row.tokens, attention.head_width)?;
        let log_sums = split_heads(&log_sums, &row.tokens, 1)?;
        // Each query's mean slope over its keys is its output times that output's gradient.
        let means = (split_heads(&output, &row.tokens, attention.head_width)? * &gradient)?.sum_keepdim(D::Minus1)?;
        let mut d_keys = row.keys.narrow(0, 0, attention.key_heads)?.zeros_like()?;
        let (mut d_queries, mut d_values) = (Vec::new(), d_keys.clone());
        for (queries, keys) in row.blocks() {
            let probabilities = row.scores(&queries, &keys)?.broadcast_sub(&part(&log_sums, &queries)?)?.exp()?;
            let dy = part(&gradient, &queries)?;
            let dropped = row.dropout(probabilities.clone(), &queries, &keys)?;
            d_values = (d_values + row.sum_groups(&dropped.t()?.matmul(&dy)?, &keys)?)?;

            let slopes = row.dropout(dy.matmul(&part(&row.values, &keys)?.t()?)?, &queries, &keys)?;
            let d_scores = ((slopes.broadcast_sub(&part(&means, &queries)?)? * probabilities)? * attention.scale())?;
            d_queries.push(d_scores.matmul(&part(&row.keys, &keys)?)?);
            d_keys = (d_keys + row.sum_groups(&d_scores.t()?.matmul(&part(&row.queries, &queries)?)?, &keys)?)?;
        }
        results.push(join_heads(&Tensor::cat(&[Tensor::cat(&d_queries, 1)?, d_keys, d_values], 0)?)?);
    }
    narrow(&Tensor::cat(&results, 0)?, input)
}
