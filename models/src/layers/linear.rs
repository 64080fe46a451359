//! The affine map, which is most of a transformer's work.

use std::borrow::Cow;
use std::ops::Range;

use candle_core::{DType, Result, Tensor, bail};
use candle_nn::VarBuilder;
use girandole_kernels::{Affine, Buffer, Kernels, Packed};
use girandole_runtime::operation::{
    Backward, Call, Hidden, HiddenGradient, Kept, Operation, OperationCost, Origin, Sizes, Vectors,
};
use girandole_runtime::{Deferred, Gradient, Saved, Slicing};
use girandole_schedules::Cost;

use super::weights::refuse_derived;

/// `x Wᵀ + b`.
pub struct Linear(Vec<Map>);

struct Map {
    weight: Tensor,
    /// What the weight's words hold, if it is in 4 bits.
    packed: Option<Packed>,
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

    /// From the words of a frozen weight of `[outputs, inputs]` in 4 bits. Each pass decodes it, and none keeps it.
    pub fn from_packed(words: Tensor, packed: Packed, bias: Option<Tensor>) -> Result<Self> {
        let form =
            Tensor::zeros((), DType::U32, &candle_core::Device::Cpu)?.broadcast_as((packed.rows, packed.width))?;
        let mut linear = Self::of(form, bias, false)?;
        (linear.0[0].weight, linear.0[0].packed) = (words, Some(packed));
        Ok(linear)
    }

    fn of(weight: Tensor, bias: Option<Tensor>, inputs_first: bool) -> Result<Self> {
        refuse_derived(bias.iter().chain([&weight]))?;
        let (first, second) = weight.dims2()?;
        let (inputs, outputs) = if inputs_first { (first, second) } else { (second, first) };
        if weight.elem_count() == 0 || bias.as_ref().is_some_and(|bias| bias.dims() != [outputs]) {
            bail!("a linear layer cannot have the weight {weight:?} and the bias {bias:?}");
        }
        Ok(Self(vec![Map { weight, packed: None, bias, inputs_first, inputs, columns: 0..outputs }]))
    }

    /// Both maps of the same input, with their outputs side by side: queries, keys and values, say.
    #[must_use]
    pub fn join(mut self, other: Self) -> Self {
        let shift = self.outputs();
        let shifted = |map: Map| Map { columns: map.columns.start + shift..map.columns.end + shift, ..map };
        self.0.extend(other.0.into_iter().map(shifted));
        self
    }

    pub(super) fn inputs(&self) -> usize {
        self.0[0].inputs
    }

    pub(super) fn outputs(&self) -> usize {
        self.0.last().map_or(0, |map| map.columns.end)
    }

    /// The elements of the weights that a pass decodes.
    fn decoded(&self) -> usize {
        self.0.iter().flat_map(|map| &map.packed).map(Packed::count).sum()
    }

    /// Checks that it can take `input`, and finds where its gradients go.
    pub(super) fn bind(&self, input: &Buffer, call: &Call) -> Result<Bound> {
        let (maps, sums) = (Vec::with_capacity(self.0.len()), Vec::with_capacity(self.0.len()));
        let mut bound = Bound { kernels: call.kernels, maps, sums, packed: Vec::new() };
        for Map { weight, packed, bias, inputs_first, inputs, columns } in &self.0 {
            let (given, width) = (input.dtype(), input.width());
            let dtype = if packed.is_some() { given } else { weight.dtype() };
            bound.packed.extend(packed.map(|packed| (bound.maps.len(), packed)));
            if (given, width) != (dtype, *inputs) {
                bail!("a linear layer takes {dtype:?} vectors of width {inputs}, but got {given:?} of width {width}");
            }
            let bias_sum = bias.as_ref().and_then(|bias| call.context.gradient(bias));
            bound.sums.push(Sums { weight: call.context.gradient(weight), bias: bias_sum });
            let (weight, bias) = (Buffer::of(weight)?, bias.as_ref().map(Buffer::of).transpose()?);
            bound.maps.push(Affine { weight, bias, inputs_first: *inputs_first, columns: columns.clone() });
        }
        Ok(bound)
    }
}

/// A linear layer in one call.
pub(super) struct Bound {
    kernels: &'static dyn Kernels,
    maps: Vec<Affine>,
    sums: Vec<Sums>,
    /// The maps whose weights are words, by their index.
    packed: Vec<(usize, Packed)>,
}

/// Where a map's gradients go. What is not being trained has none.
struct Sums {
    weight: Option<Gradient>,
    bias: Option<Gradient>,
}

impl Bound {
    fn decoded(&self, dtype: DType) -> Result<Cow<'_, [Affine]>> {
        let mut maps = Cow::from(&self.maps);
        for (index, packed) in &self.packed {
            maps.to_mut()[*index].weight = self.kernels.decode(&self.maps[*index].weight, packed, dtype)?;
        }
        Ok(maps)
    }

    pub fn forward(&self, input: &Buffer) -> Result<Buffer> {
        self.kernels.linear(input, &self.decoded(input.dtype())?)
    }

    /// The summed loss of the outputs as logits, and their gradient.
    pub fn cross_entropy(&self, input: &Buffer, targets: &[u32]) -> Result<(Tensor, Buffer)> {
        self.kernels.linear_cross_entropy(input, &self.decoded(input.dtype())?, targets)
    }

    pub fn input_gradient(&self, gradient: &Buffer) -> Result<Buffer> {
        self.kernels.linear_backward(gradient, &self.decoded(gradient.dtype())?)
    }

    /// `input` is needed only if a weight is trained.
    pub fn add_weight_gradients(&self, input: Option<&Buffer>, gradient: &Buffer) -> Result<()> {
        for (map, sums) in self.maps.iter().zip(&self.sums) {
            if let Some((sum, input)) = sums.weight.as_ref().zip(input) {
                sum.update(|sum| self.kernels.add_weight_gradient(input, gradient, map, sum))?;
            }
            if let Some(sum) = &sums.bias {
                sum.update(|sum| self.kernels.add_column_sums(gradient, map.columns.clone(), sum))?;
            }
        }
        Ok(())
    }

    fn queue_weight_gradients(self, input: Option<Saved>, gradient: Buffer, deferred: &Deferred) -> Result<()> {
        if input.is_none() && self.sums.iter().all(|sums| sums.bias.is_none()) {
            return Ok(());
        }
        let gradient = deferred.save(gradient);
        deferred.push(move || self.add_weight_gradients(input.as_ref().map(Saved::buffer), gradient.buffer()))
    }
}

impl Operation for Linear {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        let (origin, input) = (input.origin.clone(), input.into_values(call)?);
        let bound = self.bind(&input, call)?;
        let output = bound.forward(&input)?;
        let (saved, is_rebuilt) = match origin {
            _ if bound.sums.iter().all(|sums| sums.weight.is_none()) => (None, false),
            Origin::Unsaved => (Some(call.context.save(input)), false),
            Origin::Saved(saved) => (Some(saved), false),
            Origin::Rebuilt => (None, true),
        };
        let backward: Backward = Box::new(move |HiddenGradient { values: gradient, .. }, deferred| {
            let mut input_gradient = HiddenGradient::from(bound.input_gradient(&gradient)?);
            if is_rebuilt {
                input_gradient.waiting =
                    Some(Box::new(|input, deferred| bound.queue_weight_gradients(Some(input), gradient, deferred)));
            } else {
                bound.queue_weight_gradients(saved, gradient, deferred)?;
            }
            Ok(input_gradient)
        });
        Ok((Hidden::new(output, Origin::Unsaved), backward))
    }

    fn cost(&self, input: Vectors, sizes: &Sizes) -> OperationCost {
        let (inputs, backend) = (self.inputs(), sizes.target.backend);
        let (of_input, of_output) = (sizes.vectors(inputs), sizes.vectors(self.outputs()));
        let trained =
            || self.0.iter().map(|map| &map.weight).filter(|weight| sizes.is_trained(weight)).map(Tensor::elem_count);
        let needs_input = trained().next().is_some();
        let holds_gradient = needs_input || self.0.iter().flat_map(|map| &map.bias).any(|bias| sizes.is_trained(bias));
        let saved = if needs_input && input.kept == Kept::Unsaved { of_input } else { 0.0 };
        let widest = self.0.iter().map(|map| map.columns.len()).fold(inputs, usize::max) as f64;
        let product = sizes.product_time(inputs * self.outputs()) + sizes.decoding_time(self.decoded());
        let decoded = sizes.bytes(self.decoded());
        OperationCost {
            saved,
            forward_workspace: decoded + of_output + Vectors { width: inputs, ..input }.to_save(sizes) - saved,
            backward_workspace: decoded + of_input + backend.temporaries(2.0, trained().max().unwrap_or(0) as f64),
            split_workspace: Some(decoded + of_input),
            needs_input,
            holds_gradient,
            saved_for_weights: f64::from(needs_input) * of_input + f64::from(holds_gradient) * of_output,
            scratch: backend.product_scratch(sizes.target.dtype.size_in_bytes() < 4, sizes.microbatch.tokens, widest),
            time: Cost::new(product, product, sizes.product_time(trained().sum())),
            ..OperationCost::of(Vectors::unsaved(self.outputs()))
        }
    }

    fn is_trainable(&self) -> bool {
        self.0.iter().any(|map| map.weight.is_variable() || map.bias.as_ref().is_some_and(Tensor::is_variable))
    }

    fn slicing(&self) -> Slicing {
        Slicing::PerToken
    }
}
