//! Sums of gradients over the ranks that hold copies of a weight, as part of a plan.

use crate::{Action, ActionKind, Placement, Rank, Schedule, StageId};

/// The ranks that hold these stages, each once.
pub(crate) fn members(placement: &Placement, stages: &[StageId]) -> Vec<Rank> {
    let mut ranks: Vec<_> = stages.iter().map(|&stage| placement.rank_of(stage)).collect();
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}

/// For each stage, how many of its actions have yet to add to its weights' gradients.
pub(crate) struct Unfinished(Vec<usize>);

impl Unfinished {
    pub fn new(schedule: &Schedule) -> Self {
        Self(vec![schedule.microbatches(); schedule.placement().stages()])
    }

    pub fn note(&mut self, action: Action) {
        if matches!(action.kind, ActionKind::Backward | ActionKind::WeightGrad) {
            self.0[action.stage.0] -= 1;
        }
    }

    pub fn are_final(&self, stages: &[StageId]) -> bool {
        stages.iter().all(|stage| self.0[stage.0] == 0)
    }
}
