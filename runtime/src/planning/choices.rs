//! The settings that decide a layout and its memory.

use candle_core::DType;
use girandole_schedules::{Microbatches, Partition, Planner, ScheduleKind};

use crate::coordinates::Coordinates;
use crate::splitting::Splitter;

/// For Girandole's own commands. What is `None` is open: a budget chooses it, and otherwise it has its default.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Choices {
    pub schedule: Option<ScheduleKind>,
    pub chunks: Option<usize>,
    pub max_held: Option<usize>,
    pub partition: Option<Partition>,
    pub microbatches: Microbatches,
    pub recomputed: Option<Vec<usize>>,
    pub replicas: usize,
    pub dtype: DType,
    pub composed: bool,
    pub shares_optimizer: bool,
    /// Whether that includes the masters of bf16 weights.
    pub shares_masters: bool,
    pub memory: Option<u64>,
    /// What `Auto` fills a microbatch up to in a pipeline of one rank. Planning sets it for a GPU.
    pub microbatch_tokens: Option<usize>,
}

impl Default for Choices {
    fn default() -> Self {
        Self {
            schedule: None,
            chunks: None,
            max_held: None,
            partition: None,
            microbatches: Microbatches::Auto,
            recomputed: None,
            replicas: 1,
            dtype: DType::F32,
            composed: false,
            shares_optimizer: true,
            shares_masters: false,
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
        planner.partition(partition).recompute(self.recomputed.iter().flatten().copied())
    }

    pub(crate) fn splitter(&self, coordinates: Coordinates) -> Splitter {
        Splitter::new(self.microbatches.clone(), &self.schedule(), self.max_held.is_some(), coordinates)
            .filling(self.microbatch_tokens)
    }

    /// The same, with all left open that a budget can choose.
    pub(super) fn opened(&self) -> Self {
        let Self { replicas, dtype, composed, shares_optimizer, shares_masters, memory, .. } = *self;
        Self { replicas, dtype, composed, shares_optimizer, shares_masters, memory, ..Self::default() }
    }
}
