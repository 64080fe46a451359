//! Runs every kernel of a backend on seeded inputs.

use std::ops::Range;

use candle_core::{DType, Device, Result, Shape, Tensor, Var};

use super::{Case, Found};
use crate::{
    Activation, AdamWRule, AdamWUpdate, Affine, Attended, Attention, Buffer, COMPOSED, Cache, Columns, Draw, Gate,
    HeadNorm, Kernels, Key, Law, Mask, NONE, Norm, NormExtras, Packed, Placed, Rotation, Rows, Sampler, Stack, Sum,
};

/// A row of a norm this wide takes several warps, and so does one of this many classes. The second is no multiple of 8.
const SEVERAL_WARPS: [usize; 2] = [520, 1101];

/// Every result of every kernel.
pub fn run(kernels: &dyn Kernels, device: &Device, dtype: DType, case: &Case) -> Result<Vec<Found>> {
    let rows = Rows::new(case.lengths.iter().enumerate().map(|(row, &length)| (5 + 2 * row, length)));
    let key = Key::new(case.seed);
    let mut runner =
        Runner { kernels, device, dtype, width: case.width, tokens: rows.tokens(), rows, key, results: Vec::new() };
    runner.linear()?;
    runner.packed()?;
    runner.stacks()?;
    runner.norms(runner.tokens, runner.width)?;
    runner.norms(2, SEVERAL_WARPS[0])?;
    runner.elementwise()?;
    for attention in &case.attentions {
        runner.attention(attention)?;
        runner.slice(attention, case.slice.clone())?;
    }
    case.deltas.iter().try_for_each(|shape| runner.delta_net(shape))?;
    case.routers.iter().try_for_each(|(router, outputs)| runner.experts(router, *outputs))?;
    runner.gates()?;
    runner.lookups()?;
    runner.logits()?;
    runner.draws()?;
    runner.optimizer()?;
    Ok(runner.results)
}

pub(super) struct Runner<'a> {
    pub kernels: &'a dyn Kernels,
    pub device: &'a Device,
    pub dtype: DType,
    pub width: usize,
    pub tokens: usize,
    pub rows: Rows,
    pub key: Key,
    results: Vec<Found>,
}

impl Runner<'_> {
    /// New values from -2 to 2.
    pub fn on_host(&mut self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        self.key = self.key.with_text("next");
        let (shape, key) = (shape.into(), self.key);
        let values = (0..shape.elem_count() as u64).map(|index| 4.0 * key.with(index).uniform() as f32 - 2.0);
        Tensor::from_iter(values, &Device::Cpu)?.reshape(shape)?.to_dtype(dtype)
    }

    pub fn tensor(&mut self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        self.on_host(shape, dtype)?.to_device(self.device)
    }

    pub fn buffer(&mut self, rows: usize, width: usize) -> Result<Buffer> {
        Buffer::of(&self.tensor((rows, width), self.dtype)?)
    }

    /// A sum that is empty, or that already holds something.
    pub fn sum(&mut self, shape: impl Into<Shape>, is_empty: bool) -> Result<Sum> {
        let like = self.tensor(shape, DType::F32)?;
        Ok(Sum { value: (!is_empty).then(|| like.clone()), like })
    }

    pub fn keep_tensor(&mut self, name: &str, result: &Tensor) -> Result<()> {
        let (values, vector) =
            (result.detach().flatten_all()?.to_dtype(DType::F32)?, *result.dims().last().unwrap_or(&1));
        self.results.push(Found { name: name.into(), values, vector });
        Ok(())
    }

    pub fn keep(&mut self, name: &str, result: &Buffer) -> Result<()> {
        self.keep_tensor(name, &result.to_tensor()?)
    }

    fn keep_heads(&mut self, name: &str, result: &Buffer, attention: &Attention) -> Result<()> {
        self.keep_tensor(name, &result.to_tensor()?.reshape(((), attention.head_width))?)
    }

    /// Of a norm's weight.
    fn offset(&self) -> f64 {
        (self.key.bits() % 2) as f64
    }

    fn linear(&mut self) -> Result<()> {
        let (width, bias) = (self.width, Some(self.buffer(1, 8)?));
        let first = Affine { weight: self.buffer(width, 8)?, inputs_first: true, bias, columns: 0..8 };
        let second =
            Affine { weight: self.buffer(width, width)?, inputs_first: false, bias: None, columns: 8..8 + width };
        let (maps, x, dy) = ([first, second], self.buffer(self.tokens, width)?, self.buffer(self.tokens, 8 + width)?);
        self.keep("a linear layer", &self.kernels.linear(&x, &maps)?)?;
        self.keep("a linear layer's input gradient", &self.kernels.linear_backward(&dy, &maps)?)?;
        self.keep("one map's input gradient", &self.kernels.linear_backward(&dy, &maps[1..])?)?;
        self.keep("an added product", &self.kernels.add_product(dy.clone(), &x, &maps[1])?)?;
        let alone = Affine { columns: 0..width, ..maps[1].clone() };
        self.keep("a scaled linear layer", &self.kernels.scaled_linear(&x, &alone, 0.375)?)?;
        self.keep("a scaled input gradient", &self.kernels.scaled_linear_backward(&dy, &maps[1], -1.5)?)?;
        for map in &maps {
            let mut sum = self.sum((map.weight.rows(), map.weight.width()), map.inputs_first)?;
            self.kernels.add_weight_gradient(&x, &dy, map, &mut sum)?;
            self.keep_tensor("a weight's gradient", sum.or_zeros()?)?;
            let mut sum = self.sum(map.columns.len(), map.inputs_first)?;
            self.kernels.add_column_sums(&dy, map.columns.clone(), &mut sum)?;
            self.keep_tensor("a bias's gradient", sum.or_zeros()?)?;
        }
        Ok(())
    }

    fn packed(&mut self) -> Result<()> {
        for (is_nested, stored) in [(true, DType::F32), (true, DType::F16), (false, DType::BF16)] {
            let packed = Packed { rows: self.tokens, width: self.width, is_nested, block: Packed::NF4_BLOCK };
            // Rows of different sizes, so that their blocks have different scales.
            let matrix = self.on_host((packed.rows, packed.width), stored)?;
            let words = packed.quantize(&matrix.broadcast_mul(&self.on_host((packed.rows, 1), stored)?)?)?;
            let words = Buffer::of(&words.to_device(self.device)?)?;
            self.keep("a matrix in 4 bits", &self.kernels.decode(&words, &packed, self.dtype)?)?;
        }
        Ok(())
    }

    fn stacks(&mut self) -> Result<()> {
        let (width, mut blocks) = (self.width, Vec::new());
        for (rows, row, column) in [(3, 0, 0), (5, 8, 2)] {
            blocks.push(Placed { values: self.buffer(rows, width)?, row, column });
        }
        let stacks = [
            Stack { rows: 14, width: width + 3, blocks: blocks.clone() },
            Stack { rows: 3, width, blocks: blocks[..1].into() },
        ];
        self.kernels.stack(&stacks)?.iter().try_for_each(|stack| self.keep("a stack of adapters", stack))?;

        let gradient = Buffer::of(&self.tensor((14, width + 3), DType::F32)?)?;
        blocks.iter_mut().for_each(|block| block.values = gradient.clone());
        let mut sums = [self.sum((3, width), true)?, self.sum((5, width), false)?];
        self.kernels.unstack(&blocks, &mut sums)?;
        sums.iter_mut().try_for_each(|sum| self.keep_tensor("the gradient of a stack of adapters", sum.or_zeros()?))
    }

    fn norms(&mut self, tokens: usize, width: usize) -> Result<()> {
        for (name, is_layer_norm) in [("RMS norm", false), ("layer norm", true)] {
            let bias = is_layer_norm.then(|| self.buffer(1, width)).transpose()?;
            let norm = Norm { weight: self.buffer(1, width)?, bias, offset: self.offset(), epsilon: 0.1 };
            // Over the seeds, each norm is tried with and without what it can do on the side.
            let has_extras = !self.key.bits().is_multiple_of(4);
            let addend = has_extras.then(|| self.buffer(tokens, width)).transpose()?;
            let (input, output) = self.kernels.norm(self.buffer(tokens, width)?, addend.as_ref(), &norm)?;
            [&input, &output].into_iter().try_for_each(|result| self.keep(name, result))?;

            let (name, dy) = (format!("the gradient of {name}"), self.buffer(tokens, width)?);
            let (mut weight_sum, mut bias_sum) = (self.sum(width, true)?, self.sum(width, false)?);
            let extras = NormExtras {
                addend: addend.as_ref(),
                weight_sum: has_extras.then_some(&mut weight_sum),
                bias_sum: is_layer_norm.then_some(&mut bias_sum),
                rebuild: has_extras,
            };
            let (dx, output) = self.kernels.norm_backward(&input, dy, &norm, extras)?;
            output.iter().chain([&dx]).try_for_each(|result| self.keep(&name, result))?;
            [weight_sum.or_zeros()?, bias_sum.or_zeros()?]
                .into_iter()
                .try_for_each(|sum| self.keep_tensor(&name, sum))?;
        }
        Ok(())
    }

    fn elementwise(&mut self) -> Result<()> {
        let (x, other) = (self.buffer(self.tokens, self.width)?, self.buffer(self.tokens, self.width)?);
        self.keep("a sum", &self.kernels.add(x.clone(), &other)?)?;
        self.keep("dropout", &self.kernels.dropout(x.clone(), Mask::new(self.key, 0.3), &self.rows)?)?;
        let clamped = Activation::ClampedSwiGlu { alpha: 1.7, limit: 1.25 };
        for activation in [Activation::Gelu, Activation::ExactGelu, Activation::SwiGlu, Activation::GeGlu, clamped] {
            let x = if activation.is_gated() { self.buffer(self.tokens, 2 * self.width)? } else { x.clone() };
            self.keep(&format!("{activation:?}"), &self.kernels.activate(&x, activation)?)?;
            let (dx, y) = self.kernels.activate_backward(x, other.clone(), activation)?;
            [dx, y].iter().try_for_each(|result| self.keep(&format!("the gradient of {activation:?}"), result))?;
        }
        Ok(())
    }

    fn gates(&mut self) -> Result<()> {
        let (tokens, width) = (self.tokens, self.width);
        for (gate, count) in [(Gate::Plain, 1), (Gate::Sigmoid, 1), (Gate::Sigmoid, width), (Gate::Silu, width)] {
            let (x, gates, dy) =
                (self.buffer(tokens, width)?, self.buffer(tokens, count)?, self.buffer(tokens, width)?);
            self.keep("a gate", &self.kernels.gate(x.clone(), &gates, gate)?)?;
            let found = self.kernels.gate_backward(x, gates, dy, gate)?;
            found.iter().try_for_each(|result| self.keep("the gradient of a gate", result))?;
        }
        let (whole, columns) =
            (self.buffer(3, 7 * width)?, Columns { start: width, run: width, stride: 3 * width, count: 2 });
        let parts = self.kernels.split(&whole, &columns)?;
        parts.iter().try_for_each(|part| self.keep("splitting columns", part))?;
        self.keep("merging columns", &self.kernels.merge(parts.each_ref(), &columns)?)
    }

    fn attention(&mut self, attention: &Attention) -> Result<()> {
        let on_host = self.on_host((self.tokens, attention.inputs()), self.dtype)?;
        let (x, dy) = (Buffer::of(&on_host.to_device(self.device)?)?, self.buffer(self.tokens, attention.outputs())?);
        let (head_width, is_partial) = (attention.head_width, self.key.bits().is_multiple_of(3));
        let turned = if is_partial { head_width.div_ceil(4).next_multiple_of(2) } else { head_width };
        let table = Buffer::of(&self.tensor((self.rows.longest(), turned), DType::F32)?)?;
        let rotation = Rotation {
            heads: attention.heads + attention.key_heads,
            head_width,
            table,
            reverse: self.key.bits().is_multiple_of(2),
        };
        self.keep("the rotary embedding", &self.kernels.rotate(x.clone(), &rotation, &self.rows)?)?;

        let (width, first) =
            (attention.head_width, if self.key.bits().is_multiple_of(3) { 0 } else { attention.outputs() });
        let norm = HeadNorm {
            weight: self.buffer(1, width)?,
            columns: first..first + attention.key_heads * width,
            offset: self.offset(),
            epsilon: 0.1,
        };
        let (gradient, mut sum) = (self.buffer(self.tokens, attention.inputs())?, self.sum(width, first == 0)?);
        self.keep("the norm of heads", &self.kernels.norm_heads(x.clone(), &norm)?)?;
        let dx = self.kernels.norm_heads_backward(&x, gradient, &norm, Some(&mut sum))?;
        self.keep("the gradient of the norm of heads", &dx)?;
        self.keep_tensor("the gradient of the norm of heads", sum.or_zeros()?)?;

        let name = format!("attention with heads of {}", attention.head_width);
        self.attend(&name, (&on_host, &dy), attention, &self.rows.clone(), None)
    }

    /// `caches` are one on the device, and the same on the host.
    fn attend(
        &mut self,
        name: &str,
        (on_host, dy): (&Tensor, &Buffer),
        attention: &Attention,
        rows: &Rows,
        caches: Option<(&mut Cache, &mut Cache)>,
    ) -> Result<()> {
        let (x, (mut cache, host_cache)) = (Buffer::of(&on_host.to_device(self.device)?)?, caches.unzip());
        let attended = self.kernels.attention(&x, attention, rows, cache.as_deref_mut())?;
        self.keep_heads(name, &attended.output, attention)?;
        self.keep(name, &attended.log_sums)?;
        // Every backend goes back from the same output, since a rounding of it can outweigh a small gradient.
        let moved = |buffer: &Buffer, device| Buffer::of(&buffer.to_tensor()?.to_device(device)?);
        let Attended { output, log_sums } = COMPOSED.attention(&Buffer::of(on_host)?, attention, rows, host_cache)?;
        let attended = Attended { output: moved(&output, self.device)?, log_sums: moved(&log_sums, self.device)? };
        let dx = self.kernels.attention_backward(&x, &attended, dy, attention, rows, cache)?;
        self.keep_heads(&format!("the gradient of {name}"), &dx, attention)?;

        let (sinks, mut sum) = (self.buffer(1, attention.heads)?, self.sum(attention.heads, self.offset() == 0.0)?);
        self.kernels.add_sinks_gradient(&attended, dy, &sinks, &mut sum)?;
        self.keep_tensor("the gradient of attention's sinks", sum.or_zeros()?)?;
        let Attended { output, log_sums } = self.kernels.add_sinks(attended, &sinks)?;
        [output, log_sums].iter().try_for_each(|result| self.keep("attention's sinks", result))
    }

    /// A slice whose row has earlier keys, and gradients from later slices. Unless it is one token, a whole row follows.
    fn slice(&mut self, attention: &Attention, positions: Range<usize>) -> Result<()> {
        let whole = (positions.len() > 1).then_some((4, 2));
        let rows = Rows::after(positions.start, [(9, positions.len())].into_iter().chain(whole));
        let (on_host, shape) = (
            self.on_host((rows.tokens(), attention.inputs()), self.dtype)?,
            (positions.end + 2, attention.keys_and_values()),
        );
        let (x, dy) = (Buffer::of(&on_host.to_device(self.device)?)?, self.buffer(rows.tokens(), attention.outputs())?);

        let table = Buffer::of(&self.tensor((rows.end(), attention.head_width), DType::F32)?)?;
        let rotation = Rotation { heads: 1, head_width: attention.head_width, table, reverse: false };
        self.keep("the rotary embedding of a slice", &self.kernels.rotate(x.clone(), &rotation, &rows)?)?;
        self.keep("dropout of a slice", &self.kernels.dropout(dy.clone(), Mask::new(self.key, 0.3), &rows)?)?;

        let (mut cache, mut host_cache) =
            (Cache::new(shape.0, attention, &x)?, Cache::new(shape.0, attention, &Buffer::of(&on_host)?)?);
        host_cache.keys_and_values = self.on_host(shape, self.dtype)?;
        cache.keys_and_values.slice_set(&host_cache.keys_and_values.to_device(self.device)?, 0, 0)?;
        cache.gradients()?.slice_set(&(self.on_host(shape, DType::F32)? * 0.05)?.to_device(self.device)?, 0, 0)?;
        let name = format!("a slice of attention with heads of {}", attention.head_width);
        self.attend(&name, (&on_host, &dy), attention, &rows, Some((&mut cache, &mut host_cache)))?;
        let kept = [cache.gradients()?, cache.keys_and_values];
        kept.iter().try_for_each(|all| self.keep_heads(&format!("the cache of {name}"), &Buffer::of(all)?, attention))
    }

    fn lookups(&mut self) -> Result<()> {
        let (tokens, width, key) = (self.tokens, self.width, self.key);
        let draw =
            |choices: usize| (0..tokens as u64).map(move |token| (key.with(token).bits() % choices as u64) as u32);
        let some = |choices| {
            draw(choices).zip(1..).map(|(index, n)| if n % 4 == 0 { NONE } else { index }).collect::<Vec<_>>()
        };
        let (table, values) = (self.buffer(7, width)?, self.buffer(tokens, width)?);
        self.keep("the embedding", &self.kernels.gather(&table, &draw(7).collect::<Vec<_>>())?)?;
        let mut sum = self.sum((7, width), key.bits().is_multiple_of(2))?;
        self.kernels.add_to_rows(&values, &some(7), &mut sum)?;
        self.keep_tensor("the embedding's gradient", sum.or_zeros()?)?;

        let (target, odd_rows) =
            (self.buffer(2 * tokens, width)?.zeros_like()?, (0..tokens as u32).map(|row| 2 * row + 1));
        self.keep("scattering rows", &self.kernels.scatter(target, &odd_rows.rev().collect::<Vec<_>>(), &values)?)?;
        let (loss, gradient) = self.kernels.cross_entropy(values, &some(width))?;
        self.keep_tensor("cross-entropy", &loss)?;
        self.keep("the gradient of cross-entropy", &gradient)
    }

    /// A head with rows of logits that a GPU pads, and tokens drawn from such a row.
    fn logits(&mut self) -> Result<()> {
        let classes = SEVERAL_WARPS[1];
        // Halves and wholes, so that the logits need no rounding.
        let mut coarse = |rows| Buffer::of(&((self.tensor((rows, 8), self.dtype)? * 0.75)?.round()? * 0.5)?);
        let (x, maps) = (coarse(3)?, [Affine::of_weight(coarse(classes)?, false, 0..classes)]);
        let (loss, slopes) = self.kernels.linear_cross_entropy(&x, &maps, &[classes as u32 - 1, NONE, 5])?;
        self.keep_tensor("a head's loss", &loss)?;
        self.keep_tensor(
            "a head's gradient",
            &(slopes.to_tensor()?.narrow(1, 0, classes)?.to_dtype(DType::F32)? * 1e3)?,
        )?;
        self.keep("a head's input gradient", &self.kernels.linear_backward(&slopes, &maps)?)?;
        let mut sum = self.sum((classes, 8), true)?;
        self.kernels.add_weight_gradient(&x, &slopes, &maps[0], &mut sum)?;
        self.keep_tensor("a head's weight gradient", sum.or_zeros()?)?;

        let logits = Buffer::of(&self.kernels.linear(&x, &maps)?.to_tensor()?.narrow(0, 0, 1)?)?;
        let all = Tensor::arange(0, classes as u32, self.device)?;
        for (temperature, min_p) in [(0.0, 0.0), (0.7, 0.0), (1.5, 0.6)] {
            let token = self.kernels.sample(&logits, &Sampler { key: self.key, temperature, min_p })?;
            self.keep_tensor("drawing a token", &all.broadcast_eq(&token)?)?;
        }
        Ok(())
    }

    fn draws(&mut self) -> Result<()> {
        for law in [Law::Uniform, Law::Symmetric, Law::Normal] {
            let draw = Draw { key: self.key, law, offset: 0.25, factor: 1.5 };
            self.keep_tensor("drawing weights", &self.kernels.draw(&draw, &259.into(), self.dtype, self.device)?)?;
        }
        Ok(())
    }

    fn optimizer(&mut self) -> Result<()> {
        let rule = AdamWRule { scale: 0.5, beta1: 0.9, beta2: 0.8, keep: 0.9, rate: 0.7, unbias: 1.5, epsilon: 0.01 };
        let (mut states, mut gradients) = (Vec::new(), Vec::new());
        // Gradients that were summed over ranks are views, which may not be aligned.
        for (count, offset) in [(self.tokens * self.width, 0), (1, 0), (self.width + 2, 1)] {
            let [weight, first, second] = [(); 3].map(|()| self.tensor(count, DType::F32));
            let bf16_copy =
                (self.dtype == DType::BF16).then(|| Var::zeros(count, DType::BF16, self.device)).transpose()?;
            states.push((
                [Var::from_tensor(&weight?)?, Var::from_tensor(&first?)?, Var::from_tensor(&second?.sqr()?)?],
                bf16_copy,
            ));
            gradients.push(self.tensor(offset + count, DType::F32)?.narrow(0, offset, count)?);
        }
        self.keep_tensor("the gradients' norm", &self.kernels.sum_of_squares(&gradients)?)?;
        let mut updates = Vec::new();
        for (([weight, first, second], bf16_copy), gradient) in states.iter().zip(&gradients) {
            updates.push(AdamWUpdate {
                weight,
                bf16_copy: bf16_copy.as_deref(),
                gradient: Buffer::of(gradient)?,
                first,
                second,
                rule,
            });
        }
        self.kernels.adamw(&updates)?;
        states
            .iter()
            .flat_map(|(all, bf16_copy)| all.iter().chain(bf16_copy))
            .try_for_each(|var| self.keep_tensor("AdamW", var))
    }
}
