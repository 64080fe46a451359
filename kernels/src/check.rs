//! Compares a device's kernels with the composed ones on the CPU. Tests do so on many cases, and a GPU on a small one
//! before it trains.

use candle_core::{DType, Device, Error, Result, Shape, Tensor, Var};

use crate::{
    Activation, AdamWRule, AdamWUpdate, Affine, Attention, Buffer, COMPOSED, HeadNorm, Kernels, Key, Mask, NONE, Norm,
    NormExtras, Rotation, Rows, Sum, fastest,
};

/// The sizes of the kernels' inputs.
#[derive(Clone, Debug)]
pub struct Case {
    /// The tokens of each row. At least one row is not empty.
    pub lengths: Vec<usize>,
    /// The width of the vectors outside attention.
    pub width: usize,
    /// The attention kernels to run. Their heads have even widths, since they are also rotated.
    pub attentions: Vec<Attention>,
    /// Of the values.
    pub seed: u64,
}

impl Case {
    /// Reaches the kernels that most models use, with rows that cross a tile, in a few million operations.
    pub fn small() -> Self {
        let mask = Some(Mask::new(Key::new(0), 0.25));
        let attention = |head_width, window, mask| Attention { heads: 2, key_heads: 1, head_width, window, mask };
        let attentions = vec![attention(64, None, None), attention(128, None, None), attention(64, Some(20), mask)];
        Self { lengths: vec![66, 3], width: 40, attentions, seed: 0 }
    }
}

/// Fails with the name of the first kernel whose result differs by more than its dtype's rounding.
pub fn compare(device: &Device, dtype: DType, case: &Case) -> Result<()> {
    let found = run(fastest(device, dtype), device, dtype, case)?;
    let expected = run(COMPOSED, &Device::Cpu, dtype, case)?;
    let join =
        |results: &[(String, Tensor)]| Tensor::cat(&results.iter().map(|result| &result.1).collect::<Vec<_>>(), 0);
    // Subtracted on the device, so that it is read once.
    let differences = (join(&found)? - join(&expected)?.to_device(device)?)?.to_vec1::<f32>()?;
    let (tolerance, mut rest) = (if dtype == DType::BF16 { 2e-2 } else { 1e-4 }, &differences[..]);
    for (name, expected) in expected {
        let own = rest.split_off(..expected.elem_count()).expect("the sizes were subtracted");
        let allowed = tolerance * expected.to_vec1::<f32>()?.iter().fold(0.1, |largest, x| x.abs().max(largest));
        if let Some(gap) = own.iter().find(|gap| gap.is_nan() || gap.abs() > allowed) {
            let reason =
                format!("the {dtype:?} kernel for {name} is off by {gap:e}, where rounding explains {allowed:.1e}");
            return Err(Error::Msg(reason));
        }
    }
    Ok(())
}

/// Every result of every kernel, by name, flattened and in f32.
pub fn run(kernels: &dyn Kernels, device: &Device, dtype: DType, case: &Case) -> Result<Vec<(String, Tensor)>> {
    let rows = Rows::new(case.lengths.iter().enumerate().map(|(row, &length)| (5 + 2 * row, length)));
    let key = Key::new(case.seed);
    let mut runner =
        Runner { kernels, device, dtype, width: case.width, tokens: rows.tokens(), rows, key, results: Vec::new() };
    runner.linear()?;
    runner.norms()?;
    runner.elementwise()?;
    case.attentions.iter().try_for_each(|attention| runner.attention(attention))?;
    runner.lookups()?;
    runner.optimizer()?;
    Ok(runner.results)
}

struct Runner<'a> {
    kernels: &'a dyn Kernels,
    device: &'a Device,
    dtype: DType,
    width: usize,
    tokens: usize,
    rows: Rows,
    key: Key,
    results: Vec<(String, Tensor)>,
}

impl Runner<'_> {
    /// New values from -2 to 2.
    fn tensor(&mut self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        self.key = self.key.with_text("next");
        let (shape, key) = (shape.into(), self.key);
        let values = (0..shape.elem_count() as u64).map(|index| 4.0 * key.with(index).uniform() as f32 - 2.0);
        Tensor::from_iter(values, &Device::Cpu)?.reshape(shape)?.to_dtype(dtype)?.to_device(self.device)
    }

    fn buffer(&mut self, rows: usize, width: usize) -> Result<Buffer> {
        Buffer::of(&self.tensor((rows, width), self.dtype)?)
    }

    /// A sum that is empty, or that already holds something.
    fn sum(&mut self, shape: impl Into<Shape>, is_empty: bool) -> Result<Sum> {
        let like = self.tensor(shape, DType::F32)?;
        Ok(Sum { value: (!is_empty).then(|| like.clone()), like })
    }

    fn keep_tensor(&mut self, name: &str, result: &Tensor) -> Result<()> {
        self.results.push((name.into(), result.detach().flatten_all()?.to_dtype(DType::F32)?));
        Ok(())
    }

    fn keep(&mut self, name: &str, result: &Buffer) -> Result<()> {
        self.keep_tensor(name, &result.to_tensor()?)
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

    fn norms(&mut self) -> Result<()> {
        let (tokens, width) = (self.tokens, self.width);
        for (name, is_layer_norm) in [("RMS norm", false), ("layer norm", true)] {
            let bias = is_layer_norm.then(|| self.buffer(1, width)).transpose()?;
            let norm = Norm { weight: self.buffer(1, width)?, bias, epsilon: 0.1 };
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
        for activation in [Activation::Gelu, Activation::ExactGelu, Activation::SwiGlu] {
            let x =
                if activation == Activation::SwiGlu { self.buffer(self.tokens, 2 * self.width)? } else { x.clone() };
            self.keep(&format!("{activation:?}"), &self.kernels.activate(&x, activation)?)?;
            let (dx, y) = self.kernels.activate_backward(x, other.clone(), activation)?;
            [dx, y].iter().try_for_each(|result| self.keep(&format!("the gradient of {activation:?}"), result))?;
        }
        Ok(())
    }

    fn attention(&mut self, attention: &Attention) -> Result<()> {
        let (x, dy) = (self.buffer(self.tokens, attention.inputs())?, self.buffer(self.tokens, attention.outputs())?);
        let table = Buffer::of(&self.tensor((self.rows.longest(), attention.head_width), DType::F32)?)?;
        let rotation = Rotation {
            heads: attention.heads + attention.key_heads,
            table,
            reverse: self.key.bits().is_multiple_of(2),
        };
        self.keep("the rotary embedding", &self.kernels.rotate(x.clone(), &rotation, &self.rows)?)?;

        let (width, first) =
            (attention.head_width, if self.key.bits().is_multiple_of(3) { 0 } else { attention.outputs() });
        let norm = HeadNorm {
            weight: self.buffer(1, width)?,
            columns: first..first + attention.key_heads * width,
            epsilon: 0.1,
        };
        let (gradient, mut sum) = (self.buffer(self.tokens, attention.inputs())?, self.sum(width, first == 0)?);
        self.keep("the norm of heads", &self.kernels.norm_heads(x.clone(), &norm)?)?;
        let dx = self.kernels.norm_heads_backward(&x, gradient, &norm, Some(&mut sum))?;
        self.keep("the gradient of the norm of heads", &dx)?;
        self.keep_tensor("the gradient of the norm of heads", sum.or_zeros()?)?;

        let name = format!("attention with heads of {}", attention.head_width);
        let attended = self.kernels.attention(&x, attention, &self.rows)?;
        [&attended.output, &attended.log_sums].into_iter().try_for_each(|result| self.keep(&name, result))?;
        let dx = self.kernels.attention_backward(&x, &attended, &dy, attention, &self.rows)?;
        self.keep(&format!("the gradient of {name}"), &dx)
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

    fn optimizer(&mut self) -> Result<()> {
        let rule = AdamWRule { scale: 0.5, beta1: 0.9, beta2: 0.8, keep: 0.9, rate: 0.7, unbias: 1.5, epsilon: 0.01 };
        let (mut states, mut gradients) = (Vec::new(), Vec::new());
        // Gradients that were summed over ranks are views, which may not be aligned.
        for (count, offset) in [(self.tokens * self.width, 0), (1, 0), (self.width + 2, 1)] {
            let [weight, first, second] = [(); 3].map(|()| self.tensor(count, DType::F32));
            let narrow =
                (self.dtype == DType::BF16).then(|| Var::zeros(count, DType::BF16, self.device)).transpose()?;
            states.push((
                [Var::from_tensor(&weight?)?, Var::from_tensor(&first?)?, Var::from_tensor(&second?.sqr()?)?],
                narrow,
            ));
            gradients.push(self.tensor(offset + count, DType::F32)?.narrow(0, offset, count)?);
        }
        self.keep_tensor("the gradients' norm", &self.kernels.sum_of_squares(&gradients)?)?;
        let mut updates = Vec::new();
        for (([weight, first, second], narrow), gradient) in states.iter().zip(&gradients) {
            updates.push(AdamWUpdate {
                weight,
                narrow: narrow.as_deref(),
                gradient: Buffer::of(gradient)?,
                first,
                second,
                rule,
            });
        }
        self.kernels.adamw(&updates)?;
        states
            .iter()
            .flat_map(|(all, narrow)| all.iter().chain(narrow))
            .try_for_each(|var| self.keep_tensor("AdamW", var))
    }
}
