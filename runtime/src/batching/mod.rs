//! From a batch's rows to microbatches, and from those to rounds, each of which runs as one plan.

mod plan_cache;
mod splitter;

pub(crate) use self::plan_cache::PlanCache;
pub(crate) use self::splitter::{BatchSplit, Splitter};

/// Microbatches that run as one plan. A batch is one round, unless that does not fit a budget.
pub(crate) struct Round {
    pub split: BatchSplit,
    /// For each layer.
    pub recomputed: Vec<bool>,
}
