//! Each kernel as candle's operations, on any device and in any dtype. It is written to be read, not to be fast.

mod attention;
mod delta;
mod experts;

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};
use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};

pub(crate) use self::attention::QUERY_BLOCK;
use crate::{
    Activation, AdamWRule, AdamWUpdate, Affine, Attended, Attention, Backend, Buffer, Cache, Columns, DeltaGradients,
    DeltaRule, Gate, Grouped, HeadNorm, Kernels, Mask, NONE, Norm, NormExtras, Placed, Recurred, Rotation, Routed,
    Routing, Rows, Stack, Sum, check_size,
};

pub(crate) struct Composed;

/// The buffer in at least f32. Sums and softmaxes lose too much in 16 bits.
fn wide(buffer: &Buffer) -> Result<Tensor> {
    buffer.to_tensor()?.to_dtype(if buffer.dtype() == DType::F64 { DType::F64 } else { DType::F32 })
}

/// A result in the dtype of `like`.
fn narrow(result: &Tensor, like: &Buffer) -> Result<Buffer> {
    Buffer::of(&result.to_dtype(like.dtype())?)
}

fn columns(matrix: &Tensor, range: Range<usize>) -> Result<Tensor> {
    matrix.narrow(1, range.start, range.len())?.contiguous()
}

/// The weight as `[inputs, outputs]`.
fn weight(map: &Affine) -> Result<Tensor> {
    if map.inputs_first { map.weight.to_tensor() } else { map.weight.to_tensor()?.t() }
}

/// Each row with a mean square of 1, and what it was divided by.
fn normalise(input: &Buffer, norm: &Norm) -> Result<(Tensor, Tensor)> {
    let x = centre(wide(input)?, norm)?;
    let spread = (x.sqr()?.mean_keepdim(1)? + norm.epsilon)?.sqrt()?;
    Ok((x.broadcast_div(&spread)?, spread))
}

fn centre(x: Tensor, norm: &Norm) -> Result<Tensor> {
    if norm.bias.is_some() { x.broadcast_sub(&x.mean_keepdim(1)?) } else { Ok(x) }
}

fn factors(norm: &Norm, like: &Tensor) -> Result<Tensor> {
    wide(&norm.weight)?.to_dtype(like.dtype())? + norm.offset
}

fn sigmoid(x: &Tensor) -> Result<Tensor> {
    (x * 0.5)?.tanh()?.affine(0.5, 0.5)
}

/// The value and the slope.
fn silu(x: &Tensor) -> Result<(Tensor, Tensor)> {
    let (value, open) = (x.silu()?, sigmoid(x)?);
    let slope = (&open + (&value * open.affine(-1.0, 1.0)?)?)?;
    Ok((value, slope))
}

/// The same for GELU in its tanh approximation.
fn gelu(x: &Tensor) -> Result<(Tensor, Tensor)> {
    let (factor, square) = (FRAC_2_SQRT_PI / SQRT_2, x.sqr()?);
    let tanh = (x * square.affine(0.044715 * factor, factor)?)?.tanh()?;
    let inner_slope = square.affine(3.0 * 0.044715 * factor, factor)?;
    Ok((x.gelu()?, (tanh.affine(0.5, 0.5)? + ((x * tanh.sqr()?.affine(-0.5, 0.5)?)? * inner_slope)?)?))
}

/// The same for a gate.
fn opening(gates: &Buffer, gate: Gate) -> Result<(Tensor, Tensor)> {
    let x = wide(gates)?;
    match gate {
        Gate::Plain => Ok((x.clone(), x.ones_like()?)),
        Gate::Sigmoid => Ok((sigmoid(&x)?, (sigmoid(&x)? * sigmoid(&x.neg()?)?)?)),
        Gate::Silu => silu(&x),
    }
}

/// The two factors of a clamped SwiGLU, each with its slope.
fn clamped_factors(x: &Tensor, alpha: f32, limit: f32) -> Result<[(Tensor, Tensor); 2]> {
    let (pairs, alpha, limit) = (x.reshape((x.dim(0)?, x.dim(1)? / 2, 2))?, f64::from(alpha), f64::from(limit));
    let [gate, up] = [0, 1].map(|at| pairs.narrow(2, at, 1)?.squeeze(2)?.contiguous());
    let (gate, up, is_free) = (gate?, up?, |x: &Tensor| x.le(limit)?.to_dtype(x.dtype()));
    let (value, slope) = silu(&(gate.minimum(limit)? * alpha)?)?;
    Ok([((value / alpha)?, (slope * is_free(&gate)?)?), ((up.clamp(-limit, limit)? + 1.0)?, is_free(&up.abs()?)?)])
}

fn scale_and_shift(normal: &Tensor, norm: &Norm) -> Result<Tensor> {
    let scaled = normal.broadcast_mul(&factors(norm, normal)?)?;
    norm.bias.as_ref().map_or(Ok(scaled.clone()), |bias| scaled.broadcast_add(&wide(bias)?.to_dtype(normal.dtype())?))
}

/// The norm's heads, a row for each.
fn heads(values: &Buffer, norm: &HeadNorm) -> Result<Buffer> {
    let shape = (values.rows() * norm.heads(), norm.weight.width());
    Buffer::of(&columns(&values.to_tensor()?, norm.columns.clone())?.reshape(shape)?)
}

/// `values`, with these in place of the norm's heads.
fn with_heads(values: &Buffer, heads: &Buffer, norm: &HeadNorm) -> Result<Buffer> {
    let (all, Range { start, end }) = (values.to_tensor()?, norm.columns.clone());
    let heads = heads.to_tensor()?.reshape((values.rows(), end - start))?;
    let parts = [all.narrow(1, 0, start)?, heads, all.narrow(1, end, values.width() - end)?];
    Buffer::of(&Tensor::cat(&parts.iter().filter(|part| part.dims()[1] > 0).collect::<Vec<_>>(), 1)?)
}

/// The multipliers of `[vectors, channels]` elements, given each vector's factor and offset.
fn multipliers(mask: Mask, vectors: &[(u32, u32)], channels: &[u32], like: &Tensor) -> Result<Tensor> {
    // Channels have 31 bits, so nothing overflows an i64, and the cast to u32 takes the remainder.
    let upload = |values: &mut dyn Iterator<Item = u32>| Tensor::from_iter(values.map(i64::from), like.device());
    let factors = upload(&mut vectors.iter().map(|vector| vector.0))?.unsqueeze(1)?;
    let offsets = upload(&mut vectors.iter().map(|vector| vector.1))?.unsqueeze(1)?;
    let hashes = factors.broadcast_mul(&upload(&mut channels.iter().copied())?)?.broadcast_add(&offsets)?;
    hashes.to_dtype(DType::U32)?.ge(mask.threshold)?.to_dtype(like.dtype())? * mask.scale
}

/// The indices with 0 for `NONE`, and a column that is 1 for the others.
fn split_indices(indices: &[u32], device: &Device) -> Result<(Tensor, Tensor)> {
    let valid = Tensor::from_iter(indices.iter().map(|&index| u8::from(index != NONE)), device)?.unsqueeze(1)?;
    Ok((Tensor::from_iter(indices.iter().map(|&index| if index == NONE { 0 } else { index }), device)?, valid))
}

fn keep_rows(values: &Tensor, valid: &Tensor) -> Result<Tensor> {
    valid.broadcast_as(values.shape())?.where_cond(values, &values.zeros_like()?)
}

pub(crate) fn stack(stack: &Stack) -> Result<Buffer> {
    let band = |(Placed { values, column, .. }, rows): (&Placed, usize)| {
        let widened = values.to_tensor()?.pad_with_zeros(1, *column, stack.width - column - values.width())?;
        widened.pad_with_zeros(0, 0, rows - values.rows())
    };
    Buffer::of(&Tensor::cat(&stack.bands().map(band).collect::<Result<Vec<_>>>()?, 0)?)
}

pub(crate) fn unstack(Placed { values, row, column }: &Placed, sum: &mut Sum) -> Result<()> {
    let (rows, width) = sum.like.dims2()?;
    sum.add(&values.to_tensor()?.narrow(0, *row, rows)?.narrow(1, *column, width)?)
}

impl Kernels for Composed {
    fn add(&self, a: Buffer, b: &Buffer) -> Result<Buffer> {
        Buffer::of(&(a.to_tensor()? + b.to_tensor()?)?)
    }

    fn linear(&self, input: &Buffer, maps: &[Affine]) -> Result<Buffer> {
        let (x, outputs) = (input.to_tensor()?, maps.last().map_or(0, |map| map.columns.end));
        check_size("a linear layer's output", &[input.rows(), outputs], x.device())?;
        let apply = |map: &Affine| {
            let y = x.matmul(&weight(map)?)?;
            map.bias.as_ref().map_or(Ok(y.clone()), |bias| y.broadcast_add(&bias.to_tensor()?.to_dtype(y.dtype())?))
        };
        narrow(&Tensor::cat(&maps.iter().map(apply).collect::<Result<Vec<_>>>()?, 1)?, input)
    }

    fn add_product(&self, output: Buffer, input: &Buffer, map: &Affine) -> Result<Buffer> {
        let term = input.to_tensor()?.matmul(&weight(map)?)?;
        let term = term.pad_with_zeros(1, map.columns.start, output.width() - map.columns.end)?;
        Buffer::of(&(output.to_tensor()? + term)?)
    }

    fn linear_backward(&self, gradient: &Buffer, maps: &[Affine]) -> Result<Buffer> {
        let dy = gradient.to_tensor()?;
        let term = |map: &Affine| columns(&dy, map.columns.clone())?.matmul(&weight(map)?.t()?);
        narrow(&maps[1..].iter().try_fold(term(&maps[0])?, |sum, map| sum + term(map)?)?, gradient)
    }

    fn add_weight_gradient(&self, input: &Buffer, gradient: &Buffer, map: &Affine, sum: &mut Sum) -> Result<()> {
        let (x, dy) = (input.to_tensor()?, columns(&gradient.to_tensor()?, map.columns.clone())?);
        sum.add(&if map.inputs_first { x.t()?.matmul(&dy) } else { dy.t()?.matmul(&x) }?)
    }

    fn add_column_sums(&self, values: &Buffer, range: Range<usize>, sum: &mut Sum) -> Result<()> {
        sum.add(&columns(&wide(values)?, range)?.sum(0)?)
    }

    fn norm(&self, input: Buffer, addend: Option<&Buffer>, norm: &Norm) -> Result<(Buffer, Buffer)> {
        let input = if let Some(addend) = addend { self.add(input, addend)? } else { input };
        let output = narrow(&scale_and_shift(&normalise(&input, norm)?.0, norm)?, &input)?;
        Ok((input, output))
    }

    fn norm_backward(
        &self,
        input: &Buffer,
        gradient: Buffer,
        norm: &Norm,
        extras: NormExtras,
    ) -> Result<(Buffer, Option<Buffer>)> {
        let ((normal, spread), dy) = (normalise(input, norm)?, wide(&gradient)?);
        extras.weight_sum.map_or(Ok(()), |sum| sum.add(&(&dy * &normal)?.sum(0)?))?;
        extras.bias_sum.map_or(Ok(()), |sum| sum.add(&dy.sum(0)?))?;
        let scaled = dy.broadcast_mul(&factors(norm, &dy)?)?;
        let along = normal.broadcast_mul(&(&scaled * &normal)?.mean_keepdim(1)?)?;
        let mut dx = (centre(scaled, norm)? - along)?.broadcast_div(&spread)?;
        if let Some(addend) = extras.addend {
            dx = (dx + wide(addend)?)?;
        }
        let output = extras.rebuild.then(|| narrow(&scale_and_shift(&normal, norm)?, input)).transpose()?;
        Ok((narrow(&dx, input)?, output))
    }

    fn norm_heads(&self, values: Buffer, norm: &HeadNorm) -> Result<Buffer> {
        with_heads(&values, &self.norm(heads(&values, norm)?, None, &norm.of_one_head())?.1, norm)
    }

    fn norm_heads_backward(
        &self,
        input: &Buffer,
        gradient: Buffer,
        norm: &HeadNorm,
        sum: Option<&mut Sum>,
    ) -> Result<Buffer> {
        let extras = NormExtras { weight_sum: sum, ..NormExtras::default() };
        let (dx, _) = self.norm_backward(&heads(input, norm)?, heads(&gradient, norm)?, &norm.of_one_head(), extras)?;
        with_heads(&gradient, &dx, norm)
    }

    fn activate(&self, input: &Buffer, activation: Activation) -> Result<Buffer> {
        let (x, half) = (wide(input)?, input.width() / 2);
        let y = match activation {
            Activation::Gelu => x.gelu(),
            Activation::ExactGelu => x.gelu_erf(),
            Activation::SwiGlu => columns(&x, 0..half)?.silu()? * columns(&x, half..2 * half)?,
            Activation::GeGlu => columns(&x, 0..half)?.gelu()? * columns(&x, half..2 * half)?,
            Activation::ClampedSwiGlu { alpha, limit } => {
                let [(gate, _), (up, _)] = clamped_factors(&x, alpha, limit)?;
                gate * up
            }
        };
        narrow(&y?, input)
    }

    fn activate_backward(&self, input: Buffer, gradient: Buffer, activation: Activation) -> Result<(Buffer, Buffer)> {
        let (x, dy, half) = (wide(&input)?, wide(&gradient)?, input.width() / 2);
        let dx = match activation {
            Activation::Gelu => dy * gelu(&x)?.1,
            Activation::ExactGelu => {
                let density = ((x.sqr()? * -0.5)?.exp()? * (FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0))?;
                dy * ((&x * FRAC_1_SQRT_2)?.erf()?.affine(0.5, 0.5)? + (&x * density)?)?
            }
            Activation::SwiGlu | Activation::GeGlu => {
                let (gate, up) = (columns(&x, 0..half)?, columns(&x, half..2 * half)?);
                let (value, slope) = if activation == Activation::GeGlu { gelu(&gate) } else { silu(&gate) }?;
                Tensor::cat(&[((&dy * up)? * slope)?, (&dy * value)?], 1)
            }
            Activation::ClampedSwiGlu { alpha, limit } => {
                let [(gate, gate_slope), (up, up_slope)] = clamped_factors(&x, alpha, limit)?;
                Tensor::stack(&[((&dy * up)? * gate_slope)?, ((&dy * gate)? * up_slope)?], 2)?.flatten_from(1)
            }
        };
        Ok((narrow(&dx?, &input)?, self.activate(&input, activation)?))
    }

    fn split(&self, values: &Buffer, picked: &Columns) -> Result<[Buffer; 2]> {
        let (all, mut parts) = (values.to_tensor()?, [Vec::new(), Vec::new()]);
        for (part, run) in picked.runs(values.width()) {
            parts[part].push(columns(&all, run)?);
        }
        let [picked, rest] = parts.map(|runs| Buffer::of(&Tensor::cat(&runs, 1)?));
        Ok([picked?, rest?])
    }

    fn merge(&self, parts: [&Buffer; 2], picked: &Columns) -> Result<Buffer> {
        let (mut taken, mut runs) = ([0; 2], Vec::new());
        for (part, run) in picked.runs(parts[0].width() + parts[1].width()) {
            runs.push(columns(&parts[part].to_tensor()?, taken[part]..taken[part] + run.len())?);
            taken[part] += run.len();
        }
        Buffer::of(&Tensor::cat(&runs, 1)?)
    }

    fn gate(&self, values: Buffer, gates: &Buffer, gate: Gate) -> Result<Buffer> {
        narrow(&wide(&values)?.broadcast_mul(&opening(gates, gate)?.0)?, &values)
    }

    fn gate_backward(&self, values: Buffer, gates: Buffer, gradient: Buffer, gate: Gate) -> Result<[Buffer; 3]> {
        let terms = (wide(&values)? * wide(&gradient)?)?;
        let terms = if gates.width() == 1 { terms.sum_keepdim(1)? } else { terms };
        let of_gates = narrow(&(terms * opening(&gates, gate)?.1)?, &gates)?;
        Ok([self.gate(gradient, &gates, gate)?, of_gates, self.gate(values, &gates, gate)?])
    }

    fn rotate(&self, values: Buffer, rotation: &Rotation, rows: &Rows) -> Result<Buffer> {
        let (x, half, &Rotation { heads, head_width, .. }) = (wide(&values)?, rotation.table.width() / 2, rotation);
        let positions = Tensor::from_iter(rows.positions(), x.device())?;
        let angles = rotation.table.to_tensor()?.index_select(&positions, 0)?.to_dtype(x.dtype())?.unsqueeze(1)?;
        let (cos, sin) = (angles.narrow(2, 0, half)?, angles.narrow(2, half, half)?);
        let sin = if rotation.reverse { sin.neg()? } else { sin };

        let turned = heads * head_width;
        let pairs = columns(&x, 0..turned)?.reshape((values.rows(), heads, head_width))?;
        let (first, second) = (pairs.narrow(2, 0, half)?, pairs.narrow(2, half, half)?);
        let mut of_head = vec![
            (first.broadcast_mul(&cos)? - second.broadcast_mul(&sin)?)?,
            (second.broadcast_mul(&cos)? + first.broadcast_mul(&sin)?)?,
        ];
        if 2 * half < head_width {
            of_head.push(pairs.narrow(2, 2 * half, head_width - 2 * half)?.contiguous()?);
        }
        let mut parts = vec![Tensor::cat(&of_head, 2)?.reshape((values.rows(), turned))?];
        if turned < values.width() {
            parts.push(columns(&x, turned..values.width())?);
        }
        narrow(&Tensor::cat(&parts, 1)?, &values)
    }

    fn dropout(&self, values: Buffer, mask: Mask, rows: &Rows) -> Result<Buffer> {
        let located = (0..rows.tokens()).map(|token| rows.locate(token));
        let vectors: Vec<_> = located.map(|(place, position)| mask.factor_and_offset(place, 0, position)).collect();
        let x = wide(&values)?;
        narrow(&(multipliers(mask, &vectors, &mask.channels(values.width()), &x)? * x)?, &values)
    }

    fn attention(
        &self,
        input: &Buffer,
        attention: &Attention,
        rows: &Rows,
        cache: Option<&mut Cache>,
    ) -> Result<Attended> {
        attention::forward(input, attention, rows, cache)
    }

    fn attention_backward(
        &self,
        input: &Buffer,
        attended: &Attended,
        gradient: &Buffer,
        attention: &Attention,
        rows: &Rows,
        cache: Option<&mut Cache>,
    ) -> Result<Buffer> {
        attention::backward(input, attended, gradient, attention, rows, cache)
    }

    fn add_sinks(&self, attended: Attended, sinks: &Buffer) -> Result<Attended> {
        attention::add_sinks(&attended, sinks)
    }

    fn add_sinks_gradient(&self, attended: &Attended, gradient: &Buffer, sinks: &Buffer, sum: &mut Sum) -> Result<()> {
        attention::add_sinks_gradient(attended, gradient, sinks, sum)
    }

    fn convolve(&self, input: &Buffer, weight: &Buffer, rows: &Rows) -> Result<Buffer> {
        narrow(&delta::convolve(&wide(input)?, &wide(weight)?, rows)?, input)
    }

    fn convolve_backward(
        &self,
        input: &Buffer,
        gradient: Buffer,
        weight: &Buffer,
        rows: &Rows,
        sum: Option<&mut Sum>,
    ) -> Result<Buffer> {
        delta::convolve_backward(input, &gradient, weight, rows, sum)
    }

    fn delta_rule(&self, input: &Buffer, rule: &DeltaRule, rows: &Rows, first: Option<&Buffer>) -> Result<Recurred> {
        delta::forward(input, rule, rows, first)
    }

    fn delta_rule_backward(
        &self,
        input: &Buffer,
        states: &Buffer,
        gradient: &Buffer,
        rule: &DeltaRule,
        rows: &Rows,
        of_last: Option<&Buffer>,
    ) -> Result<DeltaGradients> {
        delta::backward(input, states, gradient, rule, rows, of_last)
    }

    fn grouped_product(&self, onto: Option<Buffer>, input: Routed, map: &Grouped, routing: &Routing) -> Result<Buffer> {
        experts::product(onto, input, map, routing)
    }

    fn add_grouped_gradient(&self, left: Routed, right: Routed, routing: &Routing, sum: &mut Sum) -> Result<()> {
        experts::add_gradient(left, right, routing, sum)
    }

    fn collect(&self, values: &Buffer, routing: &Routing) -> Result<Buffer> {
        let slots = routing.slots.to_tensor()?;
        let sorted = wide(values)?.index_select(&slots.flatten_all()?, 0)?;
        narrow(&sorted.reshape((slots.dim(0)?, slots.dim(1)?, values.width()))?.sum(1)?, values)
    }

    fn gather(&self, table: &Buffer, indices: &[u32]) -> Result<Buffer> {
        Buffer::of(&table.to_tensor()?.index_select(&Tensor::new(indices, &table.device())?, 0)?)
    }

    fn scatter(&self, target: Buffer, indices: &[u32], values: &Buffer) -> Result<Buffer> {
        Buffer::of(&target.to_tensor()?.index_add(&Tensor::new(indices, &target.device())?, &values.to_tensor()?, 0)?)
    }

    fn add_to_rows(&self, values: &Buffer, indices: &[u32], sum: &mut Sum) -> Result<()> {
        let (indices, valid) = split_indices(indices, &values.device())?;
        let terms = keep_rows(&values.to_tensor()?.to_dtype(sum.like.dtype())?, &valid)?;
        sum.value = Some(sum.or_zeros()?.index_add(&indices, &terms, 0)?);
        Ok(())
    }

    fn cross_entropy(&self, logits: Buffer, targets: &[u32]) -> Result<(Tensor, Buffer)> {
        let (x, (targets, scored)) = (wide(&logits)?, split_indices(targets, &logits.device())?);
        let (shifted, targets) = (x.broadcast_sub(&x.max_keepdim(1)?)?, targets.unsqueeze(1)?);
        let powers = shifted.exp()?;
        let totals = powers.sum_keepdim(1)?;
        let losses = (totals.log()? - shifted.gather(&targets, 1)?)?;
        let gradient = powers.broadcast_div(&totals)?.scatter_add(&targets, &totals.ones_like()?.neg()?, 1)?;
        Ok((keep_rows(&losses, &scored)?.sum_all()?, narrow(&keep_rows(&gradient, &scored)?, &logits)?))
    }

    fn backend(&self) -> Backend {
        Backend::Composed
    }

    fn adamw(&self, updates: &[AdamWUpdate]) -> Result<()> {
        for AdamWUpdate { weight, bf16_copy, gradient, first, second, rule } in updates {
            let AdamWRule { scale, beta1, beta2, keep, rate, unbias, epsilon } = *rule;
            let gradient = (gradient.clone().into_tensor(weight.shape())? * scale)?;
            let new_first = ((first.detach() * beta1)? + (&gradient * (1.0 - beta1))?)?;
            let new_second = ((second.detach() * beta2)? + (gradient.sqr()? * (1.0 - beta2))?)?;
            let change = ((&new_first * rate)? / new_second.sqrt()?.affine(unbias, epsilon)?)?;
            let new_weight = ((weight.detach() * keep)? - change)?;
            let bf16_copy = bf16_copy.map(|bf16_copy| (bf16_copy, &new_weight));
            for (old, new) in
                [(*first, &new_first), (second, &new_second), (weight, &new_weight)].into_iter().chain(bf16_copy)
            {
                old.detach().flatten_all()?.slice_set(&new.to_dtype(old.dtype())?.flatten_all()?, 0, 0)?;
            }
        }
        Ok(())
    }

    fn sum_of_squares(&self, tensors: &[Tensor]) -> Result<Tensor> {
        let sums = tensors.iter().map(|tensor| tensor.sqr()?.sum_all()?.to_dtype(DType::F64));
        Tensor::stack(&sums.collect::<Result<Vec<_>>>()?, 0)?.sum_all()
    }
}
