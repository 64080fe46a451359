//! The memory of a user's own layers, read from the graph of one microbatch and scaled to others.

use std::collections::HashMap;

use candle_core::{Storage, Tensor};
use girandole_kernels::Backend;
use girandole_schedules::memory::LayerMemory;
use girandole_schedules::{Cost, Profile};
use serde::{Deserialize, Serialize};

use super::CostModel;
use crate::execution::Pass;
use crate::model::operation::MicrobatchSize;
use crate::parameters::TensorUse;
use crate::parameters::{Parameters, Source};

/// The share of the measured time that a microbatch is taken to cost however small it is.
const FIXED_TIME: f64 = 0.1;

/// The temporaries of candle's backward pass cannot be seen. It is taken to make this many copies of a layer's largest
/// tensor, as it does for GELU, its costliest common operation.
const BACKWARD_COPIES: f64 = 18.0;
/// The same for a loss, whose costliest common operation is a softmax.
const LOSS_COPIES: f64 = 8.0;

/// A node of Girandole's makes its input's gradient, which candle then adds to zeros.
const NODE_COPIES: f64 = 3.0;

/// What one microbatch of a model took. Memory is taken to be in proportion to a microbatch's size.
pub(crate) struct Measured {
    pub tensors: Vec<TensorUse>,
    pub layers: Vec<MeasuredLayer>,
    pub tokens: f64,
    pub times: Times,
}

/// In seconds.
#[derive(Serialize, Deserialize)]
pub(crate) struct Times {
    /// Each layer's forward pass, input gradient and weight gradient, and its forward pass that no backward follows.
    pub layers: Vec<[f64; 4]>,
    /// A transfer's latency, and what each of its bytes adds.
    pub hop: f64,
    #[serde(default)]
    pub byte: f64,
}

impl Times {
    fn scaled(&self, factor: f64) -> Profile {
        let layers: Vec<_> = self.layers.iter().map(|times| times.map(|time| time * factor)).collect();
        let profile = Profile::new(layers.iter().map(|&[f, i, w, _]| Cost::new(f, i, w)).collect(), self.hop);
        profile.bare_last_forward(layers.last().map_or(0.0, |last| last[3]))
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct MeasuredLayer {
    /// All but `graph_gradients` grow with the microbatch.
    pub memory: LayerMemory,
    /// The bytes of the largest weight whose gradient candle computes.
    pub largest_weight: f64,
}

impl Measured {
    /// Of the microbatch that was measured.
    pub fn profile(&self) -> Profile {
        self.costs(MicrobatchSize { tokens: self.tokens, ..MicrobatchSize::default() }).1
    }

    /// A model of which only the tensors are known.
    pub fn without_activations(tensors: Vec<TensorUse>, layers: usize) -> Self {
        let times = Times { layers: vec![[1.0; 4]; layers], hop: 0.0, byte: 0.0 };
        Self { tensors, layers: vec![MeasuredLayer::default(); layers], tokens: 1.0, times }
    }

    /// Takes the times of the checkpoint's run, if it measured the same, so that this one makes the same choices.
    /// Returns the note that passes them on.
    pub fn keep_times(&mut self, source: Source) -> (String, String) {
        let device = if source.device.is_cuda() { "gpu" } else { "cpu" };
        let key = format!("girandole.times.{device}.{}.{}", source.dtype.as_str(), self.tokens);
        let saved = source.checkpoint.and_then(|checkpoint| serde_json::from_str::<Times>(checkpoint.note(&key)?).ok());
        if let Some(saved) = saved.filter(|saved| saved.layers.len() == self.layers.len()) {
            self.times = saved;
        }
        (key, serde_json::to_string(&self.times).expect("they are only numbers"))
    }
}

impl CostModel for Measured {
    fn tensors(&self) -> &[TensorUse] {
        &self.tensors
    }

    fn costs(&self, size: MicrobatchSize) -> (Vec<LayerMemory>, Profile) {
        let scale = size.tokens / self.tokens;
        let scaled = |MeasuredLayer { memory, largest_weight }: &MeasuredLayer| {
            // candle adds a new gradient to zeros, and the runtime adds that to its sum.
            let backward = |bytes: f64| bytes * scale + 2.0 * largest_weight;
            LayerMemory {
                output: memory.output * scale,
                graph: memory.graph * scale,
                // How far the next rank runs ahead varies from run to run, and this forecast is to err on the high side.
                early_gradient: memory.output * scale,
                saved: memory.saved * scale,
                saved_for_weights: memory.saved_for_weights * scale,
                forward_workspace: memory.forward_workspace * scale,
                backward_workspace: backward(memory.backward_workspace),
                split_workspace: backward(memory.split_workspace),
                ..*memory
            }
        };
        let layers: Vec<_> = self.layers.iter().map(scaled).collect();
        let profile = self.times.scaled(FIXED_TIME + (1.0 - FIXED_TIME) * scale);
        let profile = profile.transfers(layers.iter().map(|layer| layer.output * self.times.byte));
        (layers, profile)
    }

    fn byte_time(&self) -> f64 {
        self.times.byte
    }
}

pub(super) fn bytes(tensor: &Tensor) -> f64 {
    (tensor.elem_count() * tensor.dtype().size_in_bytes()) as f64
}

/// Views of one tensor have the same.
pub(super) fn address(tensor: &Tensor) -> *const Storage {
    &raw const *tensor.storage_and_layout().0
}

impl MeasuredLayer {
    /// From a pass of the layer alone. `of_batch` are the bytes that its share of the batch adds, and `saved` what Girandole's own
    /// operations saved beside its input. It cannot see constants in the graph, or what the closure of `Context::attach` holds.
    pub fn of(pass: &Pass, is_operation: bool, of_batch: f64, parameters: &Parameters, saved: f64) -> Self {
        // Sources come before their views in this order, and variables are the weights and the input.
        let mut storages = HashMap::new();
        let mut weights = HashMap::new();
        let roots = pass.roots();
        for node in roots.iter().flat_map(|root| root.sorted_nodes().into_iter().rev().chain([root])) {
            storages.entry(address(node)).or_insert(if node.is_variable() { 0.0 } else { bytes(node) });
            weights.extend(parameters.gradient(node.id()).map(|_| (node.id(), bytes(node))));
        }
        let largest = storages.values().copied().fold(0.0, f64::max);
        let is_one_node = saved > 0.0 && storages.values().filter(|&&bytes| bytes > 0.0).count() == 1;
        let of_node = NODE_COPIES * largest + saved / 2.0;
        let workspace = match &pass.loss {
            _ if is_one_node => of_node,
            // The loss's backward pass has ended when the layer's starts.
            Some(_) if is_operation => of_node.max(LOSS_COPIES * largest),
            _ => BACKWARD_COPIES * largest + saved / 3.0,
        };
        // Girandole's products keep their packed blocks.
        let of_weight = |weight: &Tensor| {
            let (size, widest) = (weight.dtype().size_in_bytes(), weight.dims().iter().copied().fold(1, usize::max));
            Backend::Cpu.product_scratch(size < 4, saved / (size * widest) as f64, widest as f64)
        };
        let all = parameters.optimized().map(|(_, own)| own.whole());
        let scratch = all.filter(|weight| saved > 0.0 && weight.device().is_cpu()).map(of_weight).fold(0.0, f64::max);
        let memory = LayerMemory {
            scratch,
            output: pass.output.iter().map(bytes).sum(),
            graph: storages.values().sum::<f64>() + of_batch,
            saved,
            graph_gradients: weights.values().sum(),
            forward_workspace: saved / 3.0,
            backward_workspace: workspace,
            split_workspace: workspace,
            shares_node: is_operation && pass.loss.is_none(),
            has_early_gradients: parameters.optimized().any(|(_, parameter)| !parameter.gradient.is_empty()),
            ..LayerMemory::default()
        };
        Self { memory, largest_weight: weights.into_values().fold(0.0, f64::max) }
    }

    /// Notes what the input gradient left for the weight gradient.
    pub fn note_split(&mut self, saved_for_weights: f64) {
        let memory = &mut self.memory;
        // The input and the output's gradient were there before, and the workspace allows for half of what was saved.
        memory.split_workspace += (saved_for_weights - 1.5 * memory.saved - 2.0 * memory.output).max(0.0);
        memory.saved_for_weights = saved_for_weights;
    }
}
