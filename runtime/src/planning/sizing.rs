//! From a model's costs and a batch's rows to what the planner's memory model takes.

use std::collections::BTreeMap;
use std::ops::Range;

use candle_core::bail;
use girandole_schedules::Profile;
use girandole_schedules::memory::{LayerMemory, Load, ModelMemory, TensorMemory};

use super::{Choices, CostModel};
use crate::batching::{BatchSplit, Splitter};
use crate::error::Result;
use crate::model::operation::{MicrobatchSize, Target};
use crate::model::{Activations, Batch, MicrobatchRows, Model, unpadded_lengths};
use crate::optimizer::OptimizerKind;
use crate::parallel::{Mesh, zero1};
use crate::parameters::TensorUse;

/// The most that the copies of a bucket take while it is summed in CPU memory.
const CPU_SUM_BYTES: f64 = (3 << 20) as f64;

/// On a GPU, each microbatch costs the host its launches and the device a pass over the weights. With the first of these
/// counts of tokens, both are small beside its products.
const GPU_MICROBATCH_TOKENS: [usize; 3] = [4096, 2048, 1024];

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
        MicrobatchSize::of(rows.rows().map(|row| self.rows[row]), self.is_padded)
    }
}

/// A model under given settings.
pub(crate) struct Sizing<'m> {
    pub model: &'m dyn Model,
    costs: Box<dyn CostModel + 'm>,
    pub choices: Choices,
    pub depth: usize,
    target: Target,
    pub memory: ModelMemory,
}

impl<'m> Sizing<'m> {
    pub fn new(
        model: &'m dyn Model,
        costs: Box<dyn CostModel + 'm>,
        choices: Choices,
        depth: usize,
        target: Target,
    ) -> Self {
        let mut groups: BTreeMap<Vec<usize>, TensorMemory> = BTreeMap::new();
        for tensor in costs.tensors() {
            let layers = tensor.layers.clone();
            let group = groups.entry(layers.clone()).or_insert(TensorMemory { layers, ..TensorMemory::default() });
            add_tensor(group, tensor, &choices, target);
        }
        let memory = ModelMemory { tensors: groups.into_values().collect() };
        Self { model, costs, choices, depth, target, memory }
    }

    /// How the first replica cuts batches in a pipeline of this depth.
    pub fn splitter(choices: &Choices, depth: usize) -> Splitter {
        choices.splitter(Mesh::first(depth, choices.replicas))
    }

    /// For [`Choices::microbatch_tokens`], on GPUs of this size. A microbatch may take half of what the weights and their
    /// state leave.
    pub fn microbatch_tokens(&self, capacity: u64) -> Option<usize> {
        let fixed: f64 = self.memory.tensors.iter().map(|own| own.weights + own.gradients + own.optimizer).sum();
        let fits = |&tokens: &usize| {
            let layers = self.costs.memory(MicrobatchSize::of([tokens].into_iter(), false));
            let workspace = |layer: &LayerMemory| layer.forward_workspace.max(layer.split_workspace);
            let saved: f64 = layers.iter().map(|layer| layer.graph + layer.saved).sum();
            fixed + 2.0 * (saved + layers.iter().map(workspace).fold(0.0, f64::max)) <= capacity as f64
        };
        GPU_MICROBATCH_TOKENS.into_iter().find(fits).filter(|_| self.target.is_gpu && self.choices.memory.is_none())
    }

    /// The costs of a microbatch of one row, of this length or of a common one.
    pub fn profile_of_row(&self, length: Option<usize>) -> Profile {
        self.costs.profile(MicrobatchSize::of([length.unwrap_or(2048)].into_iter(), false))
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
        let mean = MicrobatchSize::mean(&sizes);
        Load {
            sizes: split.sizes.clone(),
            work: sizes.iter().map(|size| (1000.0 * size.tokens / mean.tokens.max(1.0)) as usize + 1).collect(),
            profile: self.costs.profile(mean),
            shapes: distinct.into_iter().map(|size| self.costs.memory(size)).collect(),
            shape_of,
            has_gradients: false,
        }
    }
}

/// An optimizer of the user's own is taken to keep two numbers for a weight, as AdamW does.
fn add_tensor(group: &mut TensorMemory, tensor: &TensorUse, choices: &Choices, target: Target) {
    let (elements, is_bf16) = (tensor.elements as f64, tensor.element_bytes < 4);
    group.weights += elements * tensor.element_bytes as f64;
    if !tensor.is_optimized {
        return;
    }
    let shard = zero1::shard_of(tensor.elements, Mesh::first(1, choices.replicas)).filter(|_| choices.is_sharded());
    let has_master = is_bf16 || (shard.is_some() && choices.optimizer != OptimizerKind::Fused);
    let (own, wide) = (shard.map_or(elements, |shard| shard.len() as f64), tensor.element_bytes.max(4) as f64);
    let state = wide * own * if has_master { 3.0 } else { 2.0 };
    group.gradients += elements * wide;
    group.optimizer += state;

    group.tied_workspace = if target.is_gpu { 0.0 } else { CPU_SUM_BYTES.min(3.0 * group.gradients) };
    let summing = if choices.replicas > 1 { group.tied_workspace } else { 0.0 };
    // A master is whole, beside a copy, when it is made.
    let loading = if is_bf16 { 2.0 * elements - state } else { 0.0 };
    group.workspace = group.workspace.max(summing).max(loading).max(target.backend.temporaries(6.0, own));
}
