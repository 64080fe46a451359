//! The costs that a model's layers state.

use std::collections::HashSet;

use candle_core::TensorId;
use girandole_schedules::memory::LayerMemory;
use girandole_schedules::{Parts, Profile};

use super::CostModel;
use crate::model::operation::{LayerCost, MicrobatchSize, Sizes, Target};
use crate::model::{Batch, Layer, LossKind, Model};
use crate::parameters::{TensorSpecs, TensorUse};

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
    /// Whether the last layer is in shares.
    is_shared: bool,
}

impl<'m> Stated<'m> {
    /// `None` unless every layer states its cost. There is one for each part, and `specs` are their tensors.
    pub fn of(
        model: &'m dyn Model,
        (layers, specs): (Vec<Box<dyn Layer>>, TensorSpecs),
        target: Target,
        sample: Option<&dyn Batch>,
        is_shared: bool,
    ) -> Option<Self> {
        let sample = sample.filter(|batch| batch.rows() > 0);
        let input = sample.and_then(|batch| batch.inputs(0..1).ok()?.first().cloned());
        let width = input.filter(|input| input.dtype().is_float()).and_then(|input| input.dims().last().copied());
        let in_elements = width.filter(|_| sample.is_some_and(|batch| batch.row_length(0).is_none()));
        let (width, elements_per_token) = (width.unwrap_or(0), in_elements.unwrap_or(1).max(1) as f64);
        let (last, (tensors, trained)) = (layers.len() - 1, Default::default());
        let mut stated = Self { model, layers, tensors, trained, target, width, elements_per_token, is_shared };

        let one_token = MicrobatchSize::of([1].into_iter(), false);
        let mut layers = stated.layers.iter().enumerate();
        layers.try_fold(width, |width, (part, layer)| {
            Some(layer.layer_cost(width, &stated.sizes(part, one_token))?.width)
        })?;
        for (name, mut spec) in specs.0 {
            if is_shared && spec.layers.contains(&last) {
                spec.layers.extend(last + 1..last + Parts::SHARES);
            }
            let (tensor, dtype) = (&spec.stand_in, spec.stand_in.dtype());
            let is_optimized = model.role(&name).is_optimized() && dtype.is_float();
            stated.trained.extend(is_optimized.then(|| tensor.id()));
            let (elements, element_bytes) = (tensor.elem_count(), dtype.size_in_bytes());
            stated.tensors.push(TensorUse { elements, element_bytes, is_optimized, layers: spec.layers });
        }
        Some(stated)
    }

    fn sizes(&self, part: usize, size: MicrobatchSize) -> Sizes<'_> {
        let has_loss = part + 1 == self.layers.len() && self.model.last_layer_has_loss();
        Sizes {
            microbatch: size.scaled(self.elements_per_token.recip()),
            target: self.target,
            has_loss,
            is_plain_sum: has_loss && self.model.loss_kind() == LossKind::PlainSum,
            trained: &self.trained,
        }
    }

    fn of_parts(&self, size: MicrobatchSize) -> Vec<LayerCost> {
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

    fn costs(&self, size: MicrobatchSize) -> (Vec<LayerMemory>, Profile) {
        let costs = self.of_parts(size);
        let mut layers: Vec<_> = costs.iter().map(|cost| cost.memory).collect();
        if let Some(last) = layers.last_mut().filter(|_| !self.model.last_layer_has_loss()) {
            let widening = (4.0 / self.target.dtype.size_in_bytes() as f64).max(1.0);
            let [kept, made] = LOSS_COPIES.map(|copies| copies * widening * last.output);
            last.graph += kept;
            last.backward_workspace = last.backward_workspace.max(made);
            last.split_workspace = last.split_workspace.max(made);
        }
        let (last, transfers) = (costs.len() - 1, layers.iter().map(|layer| self.target.transfer_time(layer.output)));
        let profile =
            Profile::new(costs.iter().map(|cost| cost.time).collect(), self.target.latency()).transfers(transfers);
        let profile = costs[last].bare_forward.into_iter().fold(profile, Profile::bare_last_forward);
        if !self.is_shared {
            return (layers, profile);
        }
        let input = costs[last - 1];
        let of_shares = |count: usize| {
            let portion = count as f64 / Parts::SHARES as f64;
            let cost =
                self.layers[last].layer_cost(input.width, &self.sizes(last, size.scaled(portion))).unwrap_or_default();
            LayerCost { memory: LayerMemory { output: (1.0 - portion) * input.memory.output, ..cost.memory }, ..cost }
        };
        layers.splice(last.., (1..=Parts::SHARES).map(|count| of_shares(count).memory));
        (layers, profile.sharing_last(of_shares(0).time.forward))
    }

    fn byte_time(&self) -> f64 {
        self.target.transfer_time(1.0)
    }
}
