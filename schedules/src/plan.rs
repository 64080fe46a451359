//! Lowering: from a schedule to the steps of each rank, transfers included.

use crate::verify::verify;
use crate::{Costs, Rank, Result, Schedule, Step, Timeline};

/// What each rank does in one step of training or evaluation.
///
/// A plan exists only verified: it finishes even if each rank runs its steps strictly one after another and every
/// transfer blocks both ends until they meet.
#[derive(Clone, Debug)]
pub struct Plan {
    schedule: Schedule,
    costs: Costs,
    steps: Vec<Vec<Step>>,
}

impl Plan {
    pub(crate) fn new(schedule: Schedule, costs: Costs) -> Result<Self> {
        let steps = lower(&schedule, &costs);
        verify(&schedule, &steps)?;
        Ok(Self { schedule, costs, steps })
    }

    /// A rank's steps in order. Panics if there is no such rank.
    pub fn steps(&self, rank: Rank) -> &[Step] {
        &self.steps[rank.0]
    }

    /// The compute of the plan.
    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// Times the plan under the costs that it was made for.
    pub fn simulate(&self) -> Timeline {
        self.schedule.timeline(&self.costs)
    }

    /// The most microbatches that one rank holds between a forward and its weight gradient. Each counts by its size
    /// relative to the mean, and one of a rank's V chunks counts 1/V.
    pub fn peak_held(&self) -> f64 {
        self.schedule.peak_held(&self.costs)
    }
}

/// Puts all transfers in one global order and gives each rank its part of it, so the earliest unfinished transfer is
/// always next for both of its ends. Any order that can run would be safe; that of the producers' simulated ends
/// makes no transfer queue behind a later one.
fn lower(schedule: &Schedule, costs: &Costs) -> Vec<Vec<Step>> {
    let mut action_times = schedule.action_times(costs);
    // The sort is stable, so actions that take no time stay behind their inputs.
    action_times.sort_by(|(_, _, a), (_, _, b)| a.total_cmp(b));

    let placement = schedule.placement();
    let mut steps = vec![Vec::new(); placement.ranks()];
    // Computes are held back until their rank next sends, so that receives come before them and are posted early.
    let mut computes = vec![Vec::new(); placement.ranks()];
    for (action, ..) in action_times {
        let rank = placement.rank_of(action.stage).0;
        computes[rank].push(Step::Compute(action));
        if let Some(transfer) = schedule.transfer_from(action) {
            steps[rank].append(&mut computes[rank]);
            steps[rank].push(Step::Send(transfer));
            steps[transfer.to.0].push(Step::Recv(transfer));
        }
    }
    for (row, rest) in steps.iter_mut().zip(computes) {
        row.extend(rest);
    }
    steps
}
