//! Lowering: from a schedule to the steps of each rank, transfers included.

use crate::reduction::{Unfinished, members};
use crate::verify::verify;
use crate::{Costs, Error, Offload, Rank, Result, Schedule, StageId, Step, Timeline, offload};

/// What each rank does in one step of training or evaluation.
///
/// A plan exists only verified: it finishes even if each rank runs its steps strictly one after another and every
/// transfer blocks both ends until they meet.
#[derive(Clone, Debug)]
pub struct Plan {
    schedule: Schedule,
    costs: Costs,
    rows: Vec<Vec<Step>>,
}

impl Plan {
    pub(crate) fn new(schedule: Schedule, costs: Costs, reductions: &[Vec<StageId>], offload: Offload) -> Result<Self> {
        let with_copies = |(rank, row)| {
            let row = offload::lower(row, schedule.actions(Rank(rank)), offload);
            offload::verify(&row, offload)
                .map_err(|problem| Error::Plan { problem: format!("rank {rank} {problem}") })?;
            Ok(row)
        };
        let rows = lower(&schedule, &costs, reductions)
            .into_iter()
            .enumerate()
            .map(with_copies)
            .collect::<Result<Vec<_>>>()?;
        verify(&schedule, &rows, reductions)?;
        Ok(Self { schedule, costs, rows })
    }

    /// A rank's steps in order. Panics if there is no such rank.
    pub fn steps(&self, rank: Rank) -> &[Step] {
        &self.rows[rank.0]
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

/// Puts all transfers and reductions in one global order and gives each rank its part of it, so the earliest unfinished
/// one is always next for all of its ranks. Any order that can run would be safe; that of the producers' simulated ends
/// makes none queue behind a later one.
fn lower(schedule: &Schedule, costs: &Costs, reductions: &[Vec<StageId>]) -> Vec<Vec<Step>> {
    let mut ends: Vec<_> = schedule.action_times(costs).map(|(_, _, end)| end).zip(schedule.order()).collect();
    // The sort is stable, so actions that take no time stay behind their inputs.
    ends.sort_by(|(a, _), (b, _)| a.total_cmp(b));

    let placement = schedule.placement();
    // An action has at most one transfer before it, and one after.
    let mut rows: Vec<_> =
        placement.each_rank().map(|rank| Vec::with_capacity(3 * schedule.actions(rank).len())).collect();
    // Computes are held back until their rank next sends or reduces, so that receives are posted early.
    let mut computes = vec![Vec::new(); placement.ranks()];
    let (mut unfinished, mut reductions) = (Unfinished::new(schedule), reductions.iter().enumerate().peekable());
    // The `None` places the reductions of a plan with no actions.
    for action in ends.into_iter().map(|(_, &action)| Some(action)).chain([None]) {
        if let Some(action) = action {
            let rank = placement.rank_of(action.stage).0;
            computes[rank].push(Step::Compute(action));
            unfinished.note(action);
            if let Some(transfer) = schedule.transfer_from(action) {
                rows[rank].append(&mut computes[rank]);
                rows[rank].push(Step::Send(transfer));
                rows[transfer.to.0].push(Step::Recv(transfer));
            }
        }
        while let Some((index, stages)) = reductions.next_if(|(_, stages)| unfinished.are_final(stages)) {
            for Rank(rank) in members(placement, stages) {
                rows[rank].append(&mut computes[rank]);
                rows[rank].push(Step::Reduce(index));
            }
        }
    }
    for (row, rest) in rows.iter_mut().zip(computes) {
        row.extend(rest);
    }
    rows
}
