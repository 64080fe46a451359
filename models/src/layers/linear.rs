//! The affine map, which is most of a transformer's work.

use std::ops::Range;

use candle_core::backend::BackendStorage;
use candle_core::{D, Result, Shape, Storage, Tensor, bail};
use candle_nn::VarBuilder;
use girandole_runtime::{Context, Gradient};
use rayon::prelude::*;

use super::forms::{Forms, Hidden, Pullback, extent, refuse_derived, widen, with_width};
use crate::kernels::{Matrix, add, add_product, rows_per_task, vectorized, with_values, zeros};

/// `x Wᵀ + b`.
pub struct Linear(Vec<Map>);

#[derive(Clone)]
struct Map {
    weight: Tensor,
    bias: Option<Tensor>,
    /// Whether the weight is stored as `[inputs, outputs]`.
    inputs_first: bool,
    inputs: usize,
    /// Its place in the joined output.
    columns: Range<usize>,
}

impl Linear {
    /// Names, shapes and initial values are those of `candle_nn::linear_b`.
    pub fn new(inputs: usize, outputs: usize, bias: bool, vb: VarBuilder) -> Result<Self> {
        let linear = candle_nn::linear_b(inputs, outputs, bias, vb)?;
        Self::from_weights(linear.weight().clone(), linear.bias().cloned())
    }

    /// From a weight of `[outputs, inputs]` and a bias, each just as the `VarBuilder` gave it.
    pub fn from_weights(weight: Tensor, bias: Option<Tensor>) -> Result<Self> {
        Self::of(weight, bias, false)
    }

    /// As [`from_weights`](Self::from_weights), for a weight of `[inputs, outputs]`, which is how GPT-2 stores them.
    pub fn from_transposed(weight: Tensor, bias: Option<Tensor>) -> Result<Self> {
        Self::of(weight, bias, true)
    }

    fn of(weight: Tensor, bias: Option<Tensor>, inputs_first: bool) -> Result<Self> {
        refuse_derived(bias.iter().chain([&weight]))?;
        let (first, second) = weight.dims2()?;
        let (inputs, outputs) = if inputs_first { (first, second) } else { (second, first) };
        if weight.elem_count() == 0 || bias.as_ref().is_some_and(|bias| bias.dims() != [outputs]) {
            bail!("a linear layer cannot have the weight {weight:?} and the bias {bias:?}");
        }
        Ok(Self(vec![Map { weight, bias, inputs_first, inputs, columns: 0..outputs }]))
    }

    /// Both maps of the same input, with their outputs side by side: queries, keys and values, say.
    #[must_use]
    pub fn join(mut self, other: Self) -> Self {
        let shift = self.outputs();
        let shifted = |map: Map| Map { columns: map.columns.start + shift..map.columns.end + shift, ..map };
        self.0.extend(other.0.into_iter().map(shifted));
        self
    }

    fn outputs(&self) -> usize {
        self.0.last().map_or(0, |map| map.columns.end)
    }
}

impl Forms for Linear {
    fn fused(&self, input: Hidden, context: &Context) -> Result<(Hidden, Pullback)> {
        let (inputs, outputs) = (input.width, self.outputs());
        let mut output = input.zeros(outputs);
        for map in &self.0 {
            input.expect_width(map.inputs, "a linear layer")?;
            let out = &mut output.values[map.columns.start..];
            map.with_matrix(|weight| add_product(out, outputs, Matrix::new(&input.values, inputs), weight))?;
            let Some(bias) = &map.bias else { continue };
            with_values(bias, |bias| {
                out.par_chunks_mut(rows_per_task(outputs) * outputs).for_each(|rows| {
                    vectorized!(for row in rows.chunks_mut(outputs) {
                        add(row, bias);
                    });
                });
            })?;
        }

        let maps: Vec<_> = self.0.iter().map(|map| (map.clone(), map.sums(context))).collect();
        let pullback: Pullback = Box::new(move |gradient, deferred| {
            let mut input_gradient = zeros(input.values.len());
            for (map, _) in &maps {
                let gradient = Matrix::new(&gradient, outputs).columns(map.columns.clone());
                map.with_matrix(|weight| add_product(&mut input_gradient, inputs, gradient, weight.t()))?;
            }
            deferred.push(move || {
                maps.iter().try_for_each(|(map, sums)| map.add_fused_gradients(sums, &input.values, &gradient, outputs))
            })?;
            Ok(input_gradient)
        });
        Ok((output, pullback))
    }

    fn composed(&self, input: &Tensor, context: &Context) -> Result<Tensor> {
        let (rows, length, width) = extent(input)?;
        context.check_size("a linear layer's output", &[rows, length, self.outputs()])?;
        let flat = input.reshape((rows * length, width))?;
        let outputs = self.0.iter().map(|map| map.composed(&flat, context)).collect::<Result<Vec<_>>>()?;
        Tensor::cat(&outputs, D::Minus1)?.reshape(with_width(input, self.outputs()))
    }

    fn is_trainable(&self) -> bool {
        self.0.iter().any(|map| map.weight.is_variable() || map.bias.as_ref().is_some_and(Tensor::is_variable))
    }
}

/// Where the gradients of the weight and the bias go, if they are trained.
type Sums = (Option<Gradient>, Option<Gradient>);

impl Map {
    fn sums(&self, context: &Context) -> Sums {
        (context.gradient(&self.weight), self.bias.as_ref().and_then(|bias| context.gradient(bias)))
    }

    /// Calls `f` with the weight as `[inputs, outputs]`.
    fn with_matrix(&self, f: impl FnOnce(Matrix)) -> Result<()> {
        with_values(&self.weight, |values| match self.inputs_first {
            true => f(Matrix::new(values, self.columns.len())),
            false => f(Matrix::new(values, self.inputs).t()),
        })
    }

    fn add_fused_gradients(&self, (weight, bias): &Sums, input: &[f32], gradient: &[f32], width: usize) -> Result<()> {
        if let Some(weight) = weight {
            let (x, dy) = (Matrix::new(input, self.inputs), Matrix::new(gradient, width).columns(self.columns.clone()));
            weight.add_in_place(|sum| match self.inputs_first {
                true => add_product(sum, self.columns.len(), x.t(), dy),
                false => add_product(sum, self.inputs, dy.t(), x),
            })?;
        }
        let Some(bias) = bias else { return Ok(()) };
        bias.add_in_place(|sum| {
            vectorized!(for row in gradient.chunks_exact(width) {
                add(sum, &row[self.columns.clone()]);
            });
        })
    }

    /// candle's own product computes both of its gradients at once, so this one is attached by hand.
    fn composed(&self, input: &Tensor, context: &Context) -> Result<Tensor> {
        let weight = if self.inputs_first { self.weight.detach() } else { self.weight.detach().t()? };
        let (x, inputs_first, wanted) = (input.detach(), self.inputs_first, input.track_op());
        let (weight_sum, bias_sum) = self.sums(context);
        let has_weights = weight_sum.is_some() || bias_sum.is_some();
        let output = context.attach(input, product(&x, &weight)?, has_weights, move |gradient, deferred| {
            let dy = gradient.contiguous()?;
            let input_gradient = wanted.then(|| dy.matmul(&weight.t()?)).transpose()?;
            deferred.push(move || {
                if let Some(sum) = weight_sum {
                    sum.add(&if inputs_first { x.t()?.matmul(&dy) } else { dy.t()?.matmul(&x) }?)?;
                }
                bias_sum.map_or(Ok(()), |sum| sum.add(&widen(&dy)?.sum(0)?))
            })?;
            Ok(input_gradient)
        })?;
        self.bias.as_ref().map_or(Ok(output.clone()), |bias| output.broadcast_add(&bias.detach()))
    }
}

/// `a × b` as storage that no tensor owns, so that attaching it needs no copy.
fn product(a: &Tensor, b: &Tensor) -> Result<(Storage, Shape)> {
    let ((m, k), (depth, n)) = (a.dims2()?, b.dims2()?);
    if k != depth || a.dtype() != b.dtype() {
        bail!("a linear layer takes {:?} vectors of width {depth}, but got {:?} of width {k}", b.dtype(), a.dtype());
    }
    let ((a, a_layout), (b, b_layout)) = (a.storage_and_layout(), b.storage_and_layout());
    let storage = match (&*a, &*b) {
        (Storage::Cpu(a), Storage::Cpu(b)) => Storage::Cpu(a.matmul(b, (1, m, n, k), a_layout, b_layout)?),
        (Storage::Cuda(a), Storage::Cuda(b)) => Storage::Cuda(a.matmul(b, (1, m, n, k), a_layout, b_layout)?),
        (Storage::Metal(a), Storage::Metal(b)) => Storage::Metal(a.matmul(b, (1, m, n, k), a_layout, b_layout)?),
        _ => bail!("a linear layer's input is not on its weight's device"),
    };
    Ok((storage, (m, n).into()))
}
