//! The settings that decide a layout and its memory.

use candle_core::{DType, Device};
use girandole_kernels::Backend;
use girandole_schedules::{MaxSlice, Microbatches, Offload, Partition, Parts, Planner, ScheduleKind};

use super::Outline;
use crate::batching::{Grain, Splitter};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::model::operation::Target;
use crate::optimizer::OptimizerKind;
use crate::parallel::Mesh;
use crate::parameters::Source;

/// The settings of a [`PipelineBuilder`](crate::PipelineBuilder) that decide a layout and its memory, each under the name
/// of its method there. What is `None` is open: a budget chooses it, and otherwise it has its default.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Choices {
    /// The order of work.
    pub schedule: Option<ScheduleKind>,
    /// Stages per rank.
    pub chunks: Option<usize>,
    /// The most microbatches that the `Auto` schedule may hold.
    pub max_held: Option<usize>,
    /// How layers are dealt to stages.
    pub partition: Option<Partition>,
    /// How a replica's share of a batch is cut.
    pub microbatches: Microbatches,
    /// The most tokens of one row in a microbatch.
    pub max_slice: MaxSlice,
    /// The layers that keep only their input.
    pub recompute_layers: Option<Vec<usize>>,
    /// What waits in the host's memory.
    pub offload: Option<Offload>,
    /// Data-parallel copies of the pipeline.
    pub replicas: usize,
    /// Of layers' weights.
    pub dtype: DType,
    /// Whether candle's operations run in place of Girandole's kernels.
    pub force_composed: bool,
    /// Whether replicas divide the optimizer (ZeRO-1).
    pub share_optimizer: bool,
    /// The most bytes that each rank's tensors may take. One value is for all ranks, and none is no budget.
    pub memory: Vec<u64>,
    /// The most bytes that the ranks of one host may take of its memory together, in place of what it has free.
    pub host_memory: Option<u64>,
    /// Each rank's relative speed. One value is for all ranks.
    pub speeds: Vec<f64>,
    /// Whether GPUs tell `memory` and `speeds` where they are not given.
    pub fit_devices: bool,
    /// Whether the planner chooses `replicas`, and so the depth.
    pub choose_replicas: bool,
    /// Whether `memory` is what the GPUs have free. It then counts only if the layout without it would not fit.
    pub(crate) is_memory_found: bool,
    pub(crate) optimizer: OptimizerKind,
    /// Whether the optimizer can take its parameters a few at a time.
    pub(crate) can_offload_state: bool,
    /// The bytes that each host has for the job, and its ranks. Planning finds them.
    pub(crate) hosts: Vec<(u64, Vec<usize>)>,
    /// What `Auto` fills a microbatch up to in a pipeline of one rank. Planning sets it for a GPU.
    pub(crate) microbatch_tokens: Option<usize>,
    /// Planning sets it if the model takes slices.
    pub(crate) least_slice: Option<usize>,
    /// What the planner chose in place of the default.
    pub(crate) grain: Option<Grain>,
}

impl Default for Choices {
    fn default() -> Self {
        Self {
            schedule: None,
            chunks: None,
            max_held: None,
            partition: None,
            microbatches: Microbatches::Auto,
            recompute_layers: None,
            replicas: 1,
            dtype: DType::F32,
            force_composed: false,
            share_optimizer: true,
            optimizer: OptimizerKind::Fused,
            max_slice: MaxSlice::Auto,
            memory: Vec::new(),
            host_memory: None,
            offload: None,
            can_offload_state: true,
            hosts: Vec::new(),
            speeds: Vec::new(),
            fit_devices: false,
            choose_replicas: false,
            is_memory_found: false,
            microbatch_tokens: None,
            least_slice: None,
            grain: None,
        }
    }
}

impl Choices {
    /// The schedule that a planner is given.
    pub fn schedule(&self) -> ScheduleKind {
        self.schedule.clone().or(self.has_budget().then_some(ScheduleKind::Auto)).unwrap_or_default()
    }

    /// For a pipeline of `depth` ranks.
    pub fn planner(&self, model: &dyn Model, depth: usize) -> Planner {
        let source = Source::fresh(model, 0, self.dtype, &Device::Cpu);
        self.planner_of(&Outline::of(source, self.target(false), None, false).parts, depth)
    }

    pub(crate) fn planner_of(&self, parts: &Parts, depth: usize) -> Planner {
        let partition = self.partition.clone().or(self.has_budget().then_some(Partition::Auto)).unwrap_or_default();
        let planner =
            Planner::of_parts(self.schedule(), depth, parts.clone()).chunks(self.chunks).max_held(self.max_held);
        let planner = planner.partition(partition).speeds(self.of_ranks(&self.speeds, depth, f64::min));
        planner.offload(self.offload.unwrap_or_default()).recompute(self.recompute_layers.iter().flatten().copied())
    }

    /// On the CPU, all is in the host's memory already. On a GPU, the activations that can go there are the inputs of
    /// recomputed layers, so to ask for that is to recompute all unless some are named.
    pub(crate) fn settle_offload(&mut self, model: &dyn Model, is_gpu: bool) {
        self.offload = if is_gpu { self.offload } else { Some(Offload::default()) };
        if self.offload.is_some_and(|offload| offload.activations) {
            self.recompute_layers.get_or_insert_with(|| (0..model.layer_count()).collect());
        }
    }

    pub(crate) fn has_budget(&self) -> bool {
        !self.memory.is_empty()
    }

    /// The budget of each rank of a replica, if there is any.
    pub fn budgets(&self, depth: usize) -> Result<Vec<u64>> {
        let budgets = self.of_ranks(&self.memory, depth, u64::min);
        if self.has_budget() && budgets.len() != depth {
            return Err(Error::Invalid(format!("there are {} budgets for {depth} ranks", budgets.len())));
        }
        Ok(budgets)
    }

    /// A value for each rank of a replica, from one for all, or from the least of each replica's own.
    fn of_ranks<T: Copy>(&self, values: &[T], depth: usize, least: fn(T, T) -> T) -> Vec<T> {
        match values.len() {
            1 => values.repeat(depth),
            count if count == depth * self.replicas => {
                (0..depth).filter_map(|rank| values[rank..].iter().copied().step_by(depth).reduce(least)).collect()
            }
            _ => values.to_vec(),
        }
    }

    pub(crate) fn splitter(&self, mesh: Mesh) -> Splitter {
        let splitter = Splitter::new(self.microbatches.clone(), &self.schedule(), self.max_held.is_some(), mesh);
        let splitter = splitter.filling(self.microbatch_tokens.filter(|_| !self.has_budget()));
        let splitter = splitter.slicing(self.max_slice, self.least_slice);
        self.grain.map_or(splitter.clone(), |grain| splitter.at_least(grain))
    }

    pub(crate) fn is_sharded(&self) -> bool {
        self.share_optimizer && self.replicas > 1 && self.optimizer != OptimizerKind::WholeTensors
    }

    pub(crate) fn target(&self, is_gpu: bool) -> Target {
        let backend = match self.dtype {
            DType::F32 | DType::BF16 if !self.force_composed => {
                if is_gpu {
                    Backend::Cuda
                } else {
                    Backend::Cpu
                }
            }
            _ => Backend::Composed,
        };
        Target { is_gpu, dtype: self.dtype, backend }
    }

    /// The same, with all left open that a budget can choose.
    pub(super) fn opened(&self) -> Self {
        let (microbatches, max_slice) = (Microbatches::Auto, MaxSlice::Auto);
        let unplanned = Self { schedule: None, chunks: None, max_held: None, partition: None, ..self.clone() };
        let offload = self.offload.filter(|offload| offload.is_none());
        Self { microbatches, max_slice, offload, recompute_layers: None, grain: None, ..unplanned }
    }
}
