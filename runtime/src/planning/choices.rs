//! The settings that decide a layout and its memory.

use candle_core::DType;
use girandole_kernels::Backend;
use girandole_schedules::{Microbatches, Partition, Planner, ScheduleKind};

use crate::batching::Splitter;
use crate::model::operation::Target;
use crate::optimizer::OptimizerKind;
use crate::parallel::Mesh;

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
    /// The layers that keep only their input.
    pub recompute_layers: Option<Vec<usize>>,
    /// Data-parallel copies of the pipeline.
    pub replicas: usize,
    /// Of layers' weights.
    pub dtype: DType,
    /// Whether candle's operations run in place of Girandole's kernels.
    pub force_composed: bool,
    /// Whether replicas divide the optimizer (ZeRO-1).
    pub share_optimizer: bool,
    /// The most bytes that one rank's tensors may take.
    pub memory: Option<u64>,
    pub(crate) optimizer: OptimizerKind,
    /// What `Auto` fills a microbatch up to in a pipeline of one rank. Planning sets it for a GPU.
    pub(crate) microbatch_tokens: Option<usize>,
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
            memory: None,
            microbatch_tokens: None,
        }
    }
}

impl Choices {
    /// The schedule that a planner is given.
    pub fn schedule(&self) -> ScheduleKind {
        self.schedule.clone().or(self.memory.map(|_| ScheduleKind::Auto)).unwrap_or_default()
    }

    /// For a pipeline of `depth` ranks, and a model of `layers`.
    pub fn planner(&self, depth: usize, layers: usize) -> Planner {
        let partition = self.partition.clone().or(self.memory.map(|_| Partition::Auto)).unwrap_or_default();
        let planner = Planner::new(self.schedule(), depth, layers).chunks(self.chunks).max_held(self.max_held);
        planner.partition(partition).recompute(self.recompute_layers.iter().flatten().copied())
    }

    pub(crate) fn splitter(&self, mesh: Mesh) -> Splitter {
        Splitter::new(self.microbatches.clone(), &self.schedule(), self.max_held.is_some(), mesh)
            .filling(self.microbatch_tokens)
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
        let Self { replicas, dtype, force_composed, share_optimizer, optimizer, memory, .. } = *self;
        Self { replicas, dtype, force_composed, share_optimizer, optimizer, memory, ..Self::default() }
    }
}
