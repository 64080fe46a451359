//! From a batch's rows to microbatches, and from those to rounds, each of which runs as one plan.

mod packing;
mod plan_cache;
mod split;
mod splitter;

pub(crate) use self::plan_cache::PlanCache;
pub(crate) use self::split::BatchSplit;
pub(crate) use self::splitter::{Grain, Splitter};

/// Microbatches that run as one plan. A batch is one round, unless that does not fit a budget.
pub(crate) struct Round {
    pub split: BatchSplit,
    /// For each part.
    pub recomputed: Vec<bool>,
}
