//! From a model's costs and a batch's rows to what the planner's memory model takes.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use candle_core::bail;
use girandole_comm::InPlace;
use girandole_schedules::memory::{LayerMemory, Load, ModelMemory, TensorMemory};
use girandole_schedules::{Parts, Planner, Profile};

use super::{Choices, CostModel};
use crate::batching::{BatchSplit, Splitter};
use crate::error::Result;
use crate::model::operation::{MicrobatchSize, Target};
use crate::model::{Activations, Batch, MicrobatchRows, Model, unpadded_lengths};
use crate::optimizer::OptimizerKind;
use crate::parallel::{Mesh, zero1};
use crate::parameters::TensorUse;

/// On a GPU, each microbatch costs the host its launches and the device a pass over the weights. With the first of these
/// counts of tokens, both are small beside its products.
const GPU_MICROBATCH_TOKENS: [usize; 3] = [4096, 2048, 1024];

/// Updating a weight takes about as long as a link takes for this many bytes, on the CPU and on a GPU.
const UPDATE_BYTES: [f64; 2] = [7.0, 0.6];

/// A byte between a GPU and its host takes about as long as this many between two GPUs.
const HOST_LINK: f64 = 2.0;

/// A batch that has only a size.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EqualRows {
    pub rows: usize,
    pub length: usize,
}

impl Batch for EqualRows {
    fn rows(&self) -> usize {
        self.rows
    }

    fn inputs(&self, _: Range<usize>) -> candle_core::Result<Activations> {
        bail!("this batch has only a size")
    }

    fn labels(&self, rows: Range<usize>) -> candle_core::Result<Activations> {
        self.inputs(rows)
    }

    fn row_length(&self, _: usize) -> Option<usize> {
        Some(self.length)
    }
}

/// The length of each row of a batch.
pub(crate) struct Lengths {
    rows: Vec<usize>,
    is_padded: bool,
}

impl Lengths {
    pub fn of(model: &dyn Model, batch: &dyn Batch) -> Result<Self> {
        let elements = |row| Ok(batch.inputs(row..row + 1)?.first().map_or(1, |input| input.elem_count()));
        let rows = (0..batch.rows()).map(|row| batch.row_length(row).map_or_else(|| elements(row), Ok));
        Ok(Self { rows: rows.collect::<Result<_>>()?, is_padded: unpadded_lengths(model, batch).is_none() })
    }

    pub fn total(&self) -> f64 {
        self.rows.iter().map(|&length| length as f64).sum()
    }

    /// As many rows, all as long as the longest.
    pub fn largest(&self) -> EqualRows {
        EqualRows { rows: self.rows.len(), length: self.rows.iter().copied().max().unwrap_or(0) }
    }

    pub fn size(&self, rows: &MicrobatchRows) -> MicrobatchSize {
        let lengths = rows.spans().iter().zip(rows.rows()).map(|(span, row)| span.length.unwrap_or(self.rows[row]));
        let has_forks = rows.spans().iter().any(|span| rows.fork(span).is_some());
        MicrobatchSize { has_forks, ..MicrobatchSize::of(lengths, self.is_padded).with_slice(rows.slice()) }
    }
}

/// A model under given settings.
#[derive(Clone)]
pub(crate) struct Sizing<'m> {
    pub model: &'m dyn Model,
    pub parts: Parts,
    costs: Rc<dyn CostModel + 'm>,
    pub choices: Choices,
    pub depth: usize,
    pub target: Target,
    /// The memory of the smallest device.
    capacity: u64,
    pub memory: ModelMemory,
}

impl<'m> Sizing<'m> {
    pub fn new(
        (model, parts): (&'m dyn Model, Parts),
        costs: Rc<dyn CostModel + 'm>,
        (choices, depth): (Choices, usize),
        (target, capacity): (Target, u64),
    ) -> Self {
        let mut groups: BTreeMap<Vec<usize>, TensorMemory> = BTreeMap::new();
        for tensor in costs.tensors() {
            let layers = tensor.layers.clone();
            let group = groups.entry(layers.clone()).or_insert(TensorMemory { layers, ..TensorMemory::default() });
            add_tensor(group, tensor, &choices, (target, costs.byte_time()));
        }
        let memory = ModelMemory { tensors: groups.into_values().collect(), copy_time: HOST_LINK * costs.byte_time() };
        Self { model, parts, costs, choices, depth, target, capacity, memory }
    }

    /// The same model under other settings.
    pub fn with(&self, choices: Choices, depth: usize) -> Self {
        let (model, devices) = ((self.model, self.parts.clone()), (self.target, self.capacity));
        let mut other = Self::new(model, self.costs.clone(), (choices, depth), devices);
        other.choices.microbatch_tokens = other.microbatch_tokens();
        other
    }

    pub fn planner(&self) -> Planner {
        self.choices.planner_of(&self.parts, self.depth)
    }

    /// How the first replica cuts batches.
    pub fn splitter(&self) -> Splitter {
        self.choices.splitter(Mesh::first(self.depth, self.choices.replicas))
    }

    /// For [`Choices::microbatch_tokens`]. A microbatch may take half of what the weights and their state leave.
    fn microbatch_tokens(&self) -> Option<usize> {
        let fixed: f64 = self.memory.tensors.iter().map(|own| own.weights + own.gradients + own.optimizer).sum();
        let fits = |&tokens: &usize| {
            let mut layers = self.costs.costs(MicrobatchSize::of([tokens].into_iter(), false)).0;
            layers.drain(self.parts.shares().start..self.parts.shares().start.max(layers.len() - 1));
            let workspace = |layer: &LayerMemory| layer.forward_workspace.max(layer.split_workspace);
            let saved: f64 = layers.iter().map(|layer| layer.graph + layer.saved).sum();
            fixed + 2.0 * (saved + layers.iter().map(workspace).fold(0.0, f64::max)) <= self.capacity as f64
        };
        GPU_MICROBATCH_TOKENS.into_iter().filter(|_| self.target.is_gpu).find(fits)
    }

    /// The costs of a microbatch of one row, of this length or of a common one.
    pub fn profile_of_row(&self, length: Option<usize>) -> Profile {
        self.costs.costs(MicrobatchSize::of([length.unwrap_or(2048)].into_iter(), false)).1
    }

    /// `split` has at least one microbatch.
    pub fn load(&self, split: &BatchSplit, lengths: &Lengths) -> Load {
        let sizes: Vec<_> = split.microbatches.iter().map(|rows| lengths.size(rows)).collect();
        let mut distinct: Vec<MicrobatchSize> = Vec::new();
        let mut index_of = |size: &MicrobatchSize| {
            distinct.iter().rposition(|known| known == size).unwrap_or_else(|| {
                distinct.push(*size);
                distinct.len() - 1
            })
        };
        let shape_of = sizes.iter().map(&mut index_of).collect();
        Load {
            sizes: split.sizes.clone(),
            slices: split.slices(),
            profile: self.costs.costs(MicrobatchSize::mean(&sizes)).1,
            shapes: distinct.into_iter().map(|size| self.costs.costs(size)).collect(),
            shape_of,
            has_gradients: false,
        }
    }
}

/// An optimizer of the user's own is taken to keep two numbers for a weight, as AdamW does.
fn add_tensor(group: &mut TensorMemory, tensor: &TensorUse, choices: &Choices, (target, byte_time): (Target, f64)) {
    let (elements, is_bf16) = (tensor.elements as f64, tensor.element_bytes < 4);
    // Replicas sum their gradients and gather their weights in place, so those stay on the device.
    let (weight, moves) =
        (elements * tensor.element_bytes as f64, f64::from(!tensor.is_optimized || choices.replicas == 1));
    group.weights += weight;
    group.movable[0] += moves * weight;
    if !tensor.is_optimized {
        return;
    }
    let shard = zero1::shard_of(tensor.elements, Mesh::first(1, choices.replicas)).filter(|_| choices.is_sharded());
    let has_master = is_bf16 || (shard.is_some() && choices.optimizer != OptimizerKind::Fused);
    let (own, wide) = (shard.map_or(elements, |shard| shard.len() as f64), tensor.element_bytes.max(4) as f64);
    let state = wide * own * if has_master { 3.0 } else { 2.0 };
    group.gradients += elements * wide;
    group.optimizer += state;
    group.movable[1] += moves * elements * wide;
    group.largest = [group.largest[0].max(weight + elements * wide), group.largest[1].max(state)];

    // The gradient goes round the replicas, and then the weight or, with no shards, the gradient's sum.
    let back = if choices.is_sharded() { tensor.element_bytes as f64 } else { wide };
    let exchanged = elements * (wide + back) * (1.0 - 1.0 / choices.replicas as f64);
    group.update_time += byte_time * (exchanged + own * UPDATE_BYTES[usize::from(target.is_gpu)]);
    group.tied_time += byte_time * elements * wide;

    let summing = InPlace::cpu_workspace((elements * wide) as usize, group.gradients as usize);
    group.tied_workspace = if target.is_gpu { 0.0 } else { group.tied_workspace.max(summing as f64) };
    group.sum_workspace = if choices.replicas > 1 { group.tied_workspace } else { 0.0 };
    // A master is whole, beside a copy, when it is made.
    let loading = if is_bf16 { 2.0 * elements - state } else { 0.0 };
    group.workspace = group.workspace.max(loading).max(target.backend.temporaries(6.0, own));
}
