//! The costs that a model's layers state, when they are built with no weights.

use std::collections::HashSet;

use candle_core::TensorId;
use girandole_schedules::Profile;
use girandole_schedules::memory::LayerMemory;

use super::CostModel;
use crate::error::catching;
use crate::model::operation::{LayerCost, MicrobatchSize, Sizes, Target};
use crate::model::{Batch, Layer, LossKind, Model};
use crate::parameters::{Source, TensorSpecs, TensorUse};

/// A loss of the model's own states nothing. It is taken to keep this many f32 copies of the last layer's output, and its
/// backward pass to make this many more, as a squared error does.
const LOSS_COPIES: [f64; 2] = [2.0, 4.0];

pub(crate) struct Stated<'m> {
    model: &'m dyn Model,
    layers: Vec<Box<dyn Layer>>,
    tensors: Vec<TensorUse>,
    trained: HashSet<TensorId>,
    target: Target,
    /// Of the first layer's input, or 0 if that is not known to be vectors.
    width: usize,
    /// How many of a size's elements are one token.
    elements_per_token: f64,
}

impl<'m> Stated<'m> {
    /// `None` unless every layer can be built so, and states its cost. A `sample` tells the form of the input.
    pub fn of(source: Source<'_, 'm>, target: Target, sample: Option<&dyn Batch>) -> Option<Self> {
        let (model, mut specs) = (source.model, TensorSpecs::default());
        let sample = sample.filter(|batch| batch.rows() > 0);
        let input = sample.and_then(|batch| batch.inputs(0..1).ok()?.first().cloned());
        let width = input.filter(|input| input.dtype().is_float()).and_then(|input| input.dims().last().copied());
        let in_elements = width.filter(|_| sample.is_some_and(|batch| batch.row_length(0).is_none()));
        let (width, elements_per_token) = (width.unwrap_or(0), in_elements.unwrap_or(1).max(1) as f64);
        let (layers, tensors, trained) = Default::default();
        let mut stated = Self { model, layers, tensors, trained, target, width, elements_per_token };

        let (one_token, mut width) = (MicrobatchSize::of([1].into_iter(), false), width);
        for index in 0..model.layer_count() {
            let has_value = |name: &str| source.has_value(name);
            let layer =
                specs.record(index, target.dtype, &has_value, |vb| catching(|| model.build_layer(index, vb))).ok()?;
            width = layer.layer_cost(width, &stated.sizes(index, one_token))?.width;
            stated.layers.push(layer);
        }
        for (name, spec) in specs.0 {
            let (tensor, dtype) = (&spec.stand_in, spec.stand_in.dtype());
            let is_optimized = model.role(&name).is_optimized() && dtype.is_float();
            stated.trained.extend(is_optimized.then(|| tensor.id()));
            let (elements, element_bytes) = (tensor.elem_count(), dtype.size_in_bytes());
            stated.tensors.push(TensorUse { elements, element_bytes, is_optimized, layers: spec.layers });
        }
        Some(stated)
    }

    fn sizes(&self, layer: usize, size: MicrobatchSize) -> Sizes<'_> {
        let (MicrobatchSize { tokens, squares, longest }, each) = (size, self.elements_per_token);
        let has_loss = layer + 1 == self.model.layer_count() && self.model.last_layer_has_loss();
        Sizes {
            microbatch: MicrobatchSize {
                tokens: tokens / each,
                squares: squares / each / each,
                longest: longest / each,
            },
            target: self.target,
            has_loss,
            is_plain_sum: has_loss && self.model.loss_kind() == LossKind::PlainSum,
            trained: &self.trained,
        }
    }

    fn costs(&self, size: MicrobatchSize) -> Vec<LayerCost> {
        let next = |width: &mut usize, (index, layer): (usize, &dyn Layer)| {
            let cost = layer.layer_cost(*width, &self.sizes(index, size)).unwrap_or_default();
            *width = cost.width;
            Some(cost)
        };
        self.layers.iter().map(|layer| &**layer).enumerate().scan(self.width, next).collect()
    }
}

impl CostModel for Stated<'_> {
    fn tensors(&self) -> &[TensorUse] {
        &self.tensors
    }

    fn memory(&self, size: MicrobatchSize) -> Vec<LayerMemory> {
        let mut layers: Vec<_> = self.costs(size).into_iter().map(|cost| cost.memory).collect();
        if let Some(last) = layers.last_mut().filter(|_| !self.model.last_layer_has_loss()) {
            let widening = (4.0 / self.target.dtype.size_in_bytes() as f64).max(1.0);
            let [kept, made] = LOSS_COPIES.map(|copies| copies * widening * last.output);
            last.graph += kept;
            last.backward_workspace = last.backward_workspace.max(made);
            last.split_workspace = last.split_workspace.max(made);
        }
        layers
    }

    fn profile(&self, size: MicrobatchSize) -> Profile {
        let costs = self.costs(size);
        // A link moves a byte in about the time of this many operations.
        let per_byte = if self.target.is_gpu { 5000.0 } else { 20.0 };
        let crossing = &costs[..costs.len().saturating_sub(1)];
        let bytes = crossing.iter().map(|cost| cost.memory.output).sum::<f64>() / crossing.len().max(1) as f64;
        let profile = Profile::new(costs.iter().map(|cost| cost.time).collect(), 1e-9 * per_byte * bytes);
        match costs.last().and_then(|last| last.bare_forward) {
            Some(time) => profile.bare_last_forward(time),
            None => profile,
        }
    }
}
