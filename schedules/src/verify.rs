//! The verifier of plans. It runs a plan under the strictest rules that a backend may have, and knows nothing of how
//! the plan was made.

use crate::reduction::{Unfinished, members};
use crate::schedule::find_cycle;
use crate::{Action, Error, Rank, Result, Schedule, StageId, Step, Transfer};

/// Proves that `rows` compute the schedule, move each result to where it is needed exactly once, and finish although
/// each rank has a single queue in which a transfer blocks until its peer reaches the same transfer.
///
/// A reduction blocks in that queue too, until all its ranks have reached it and the one before it is done. Other
/// replicas pass the same reductions in the same order, so waiting for them as well cannot close a circle.
pub(crate) fn verify(schedule: &Schedule, rows: &[Vec<Step>], reductions: &[Vec<StageId>]) -> Result<()> {
    let check = || {
        for (rank, row) in schedule.placement().each_rank().zip(rows) {
            let computes =
                row.iter().filter_map(|step| if let Step::Compute(action) = step { Some(action) } else { None });
            if !computes.eq(schedule.actions(rank)) {
                return Err(format!("rank {rank} does not compute the actions of its schedule, in their order"));
            }
        }
        let (slots, starts) = (vec![false; schedule.slots()], vec![0; rows.len()]);
        Verifier {
            schedule,
            rows,
            reductions,
            at: starts,
            reduced: 0,
            unfinished: Unfinished::new(schedule),
            computed: slots.clone(),
            delivered: slots,
        }
        .run()
    };
    check().map_err(|problem| Error::Plan { problem })
}

/// The error says what is wrong with the plan.
type CheckResult = std::result::Result<(), String>;

/// The state of a simulated execution of the plan.
struct Verifier<'a> {
    schedule: &'a Schedule,
    rows: &'a [Vec<Step>],
    reductions: &'a [Vec<StageId>],
    /// The index of each rank's next step.
    at: Vec<usize>,
    /// How many reductions are done.
    reduced: usize,
    unfinished: Unfinished,
    computed: Vec<bool>,
    /// Whether an action's result has reached the other rank that needs it.
    delivered: Vec<bool>,
}

impl Verifier<'_> {
    fn next(&self, rank: Rank) -> Option<Step> {
        self.rows.get(rank.0)?.get(self.at[rank.0]).copied()
    }

    /// Does each next reduction that all its ranks have reached, and lets them go on.
    fn reduce(&mut self, runnable: &mut Vec<Rank>) -> CheckResult {
        while let Some(stages) = self.reductions.get(self.reduced) {
            let ranks = members(self.schedule.placement(), stages);
            if ranks.iter().any(|&rank| self.next(rank) != Some(Step::Reduce(self.reduced))) {
                break;
            }
            if !self.unfinished.are_final(stages) {
                return Err(format!("reduction {} starts before its gradients are final", self.reduced));
            }
            ranks.iter().for_each(|rank| self.at[rank.0] += 1);
            runnable.extend(ranks);
            self.reduced += 1;
        }
        Ok(())
    }

    fn run(mut self) -> CheckResult {
        let mut runnable: Vec<Rank> = self.schedule.placement().each_rank().collect();
        while let Some(rank) = runnable.pop() {
            while let Some(step) = self.next(rank) {
                match step {
                    Step::Compute(action) => self.compute(rank, action)?,
                    Step::Copy(_) => {}
                    Step::Reduce(_) => break,
                    Step::Send(transfer) | Step::Recv(transfer) => {
                        let (peer, counterpart) = other_end(step, transfer);
                        if self.next(peer) != Some(counterpart) {
                            break;
                        }
                        self.deliver(transfer, [rank, peer])?;
                        self.at[peer.0] += 1;
                        runnable.push(peer);
                    }
                }
                self.at[rank.0] += 1;
            }
            self.reduce(&mut runnable)?;
        }
        let waits = |rank: Rank| match self.next(rank)? {
            Step::Compute(_) | Step::Reduce(_) | Step::Copy(_) => None,
            step @ (Step::Send(transfer) | Step::Recv(transfer)) => {
                Some((format!("rank {rank} waits for ever to {step}"), other_end(step, transfer).0))
            }
        };
        find_cycle(self.rows.len(), waits).map_or(Ok(()), Err)?;
        let has_any_left = self.rows.iter().zip(&self.at).any(|(row, &done)| done < row.len());
        if has_any_left || self.reduced < self.reductions.len() {
            return Err(format!("the ranks do not all reach reduction {}", self.reduced));
        }
        Ok(())
    }

    fn compute(&mut self, rank: Rank, action: Action) -> CheckResult {
        if let Some(input) = self.schedule.input(action) {
            let local = self.schedule.placement().rank_of(input.stage) == rank;
            let present = if local { &self.computed } else { &self.delivered };
            if !present[self.schedule.slot(input)] {
                return Err(format!("rank {rank} computes {action} before it has the result of {input}"));
            }
        }
        if let Some(other) = self.schedule.slices().before(action).filter(|&it| !self.computed[self.schedule.slot(it)])
        {
            return Err(format!("rank {rank} computes {action} before {other}, which is a slice of the same row"));
        }
        self.computed[self.schedule.slot(action)] = true;
        self.unfinished.note(action);
        Ok(())
    }

    fn deliver(&mut self, transfer: Transfer, ends: [Rank; 2]) -> CheckResult {
        let Transfer { from, to, producer, consumer } = transfer;
        let (slot, placement) = (self.schedule.slot(producer), self.schedule.placement());
        if self.computed.get(slot) != Some(&true) {
            return Err(format!("rank {from} sends {producer} before it computes it"));
        }
        let needed = self.schedule.input(consumer) == Some(producer)
            && [from, to] == [producer, consumer].map(|action| placement.rank_of(action.stage))
            && (ends == [from, to] || ends == [to, from]);
        if !needed || std::mem::replace(&mut self.delivered[slot], true) {
            return Err(format!("rank {to} has no use for a transfer of {producer} from rank {from} for {consumer}"));
        }
        Ok(())
    }
}

/// The peer of a send or a receive, and the step that it must have reached.
fn other_end(step: Step, transfer: Transfer) -> (Rank, Step) {
    match step {
        Step::Send(_) => (transfer.to, Step::Recv(transfer)),
        _ => (transfer.from, Step::Send(transfer)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Planner, ScheduleKind};

    /// Without reductions.
    fn verify(schedule: &Schedule, steps: &[Vec<Step>]) -> Result<()> {
        super::verify(schedule, steps, &[])
    }

    fn lowered(kind: ScheduleKind) -> (Schedule, Vec<Vec<Step>>) {
        let plan = Planner::new(kind, 3, 6).layout(None, &[]).unwrap().plan(&[1; 4]).unwrap();
        (plan.schedule().clone(), (0..3).map(|rank| plan.steps(Rank(rank)).to_vec()).collect())
    }

    /// Receive, compute, send.
    fn textbook(schedule: &Schedule) -> Vec<Vec<Step>> {
        let steps = |&action| {
            let recv = schedule.input(action).and_then(|input| schedule.transfer_from(input));
            let recv = recv.filter(|transfer| transfer.consumer == action).map(Step::Recv);
            [recv, Some(Step::Compute(action)), schedule.transfer_from(action).map(Step::Send)].into_iter().flatten()
        };
        schedule.placement().each_rank().map(|rank| schedule.actions(rank).iter().flat_map(steps).collect()).collect()
    }

    fn problem(schedule: &Schedule, steps: &[Vec<Step>]) -> String {
        verify(schedule, steps).unwrap_err().to_string()
    }

    fn carries(step: &Step, producer: &str) -> bool {
        matches!(step, Step::Send(transfer) | Step::Recv(transfer) if transfer.producer.to_string() == producer)
    }

    #[test]
    fn textbook_1f1b_deadlocks_because_neighbours_both_send_first() {
        let (schedule, _) = lowered(ScheduleKind::OneFOneB);
        assert_eq!(
            problem(&schedule, &textbook(&schedule)),
            "the plan is unsafe to run: rank 1 waits for ever to send 1F1 to rank 2; \
             rank 2 waits for ever to send 2B0 to rank 1"
        );
    }

    #[test]
    fn textbook_gpipe_passes_although_it_was_lowered_another_way() {
        let (schedule, steps) = lowered(ScheduleKind::GPipe);
        assert_ne!(textbook(&schedule), steps);
        verify(&schedule, &textbook(&schedule)).unwrap();
    }

    #[test]
    fn a_plan_with_any_step_dropped_or_doubled_is_rejected() {
        let (schedule, steps) = lowered(ScheduleKind::Zbv);
        for (rank, row) in steps.iter().enumerate() {
            for (index, &step) in row.iter().enumerate() {
                let (mut dropped, mut doubled) = (steps.clone(), steps.clone());
                dropped[rank].remove(index);
                doubled[rank].insert(index, step);
                assert!(verify(&schedule, &dropped).is_err(), "rank {rank} need not {step}");
                assert!(verify(&schedule, &doubled).is_err(), "rank {rank} may {step} twice");
            }
        }
    }

    #[test]
    fn a_reduction_that_is_early_dropped_doubled_or_out_of_order_is_rejected() {
        let reductions = [&[5][..], &[4], &[3], &[2], &[1], &[0], &[0, 5]];
        let reductions = reductions.map(|stages| stages.iter().copied().map(StageId).collect::<Vec<_>>());
        let mut layout = Planner::new(ScheduleKind::Interleaved, 3, 6).layout(None, &[]).unwrap();
        layout.set_reductions(reductions.to_vec());
        let plan = layout.plan(&[1; 6]).unwrap();
        let problem = |rank: usize, edit: fn(&mut Vec<Step>, &[usize])| {
            let mut rows = [0, 1, 2].map(|rank| plan.steps(Rank(rank)).to_vec());
            let places: Vec<_> =
                (0..rows[rank].len()).filter(|&at| matches!(rows[rank][at], Step::Reduce(_))).collect();
            edit(&mut rows[rank], &places);
            super::verify(plan.schedule(), &rows, &reductions)
                .map_or_else(|error| error.to_string(), |()| "none".into())
        };
        assert_eq!(problem(0, |_, _| {}), "none");
        assert!(
            problem(2, |row, at| row[at[0] - 2..=at[0]].rotate_right(1)).contains("before its gradients are final")
        );
        assert!(problem(2, |row, at| _ = row.remove(at[2])).contains("do not all reach reduction 6"));
        assert!(problem(1, |row, at| row.push(row[at[1]])).contains("do not all reach"));
        assert!(problem(0, |row, at| row.swap(at[1], at[2])).contains("do not all reach reduction 5"));
        // Rank 2 would hold back its tied weights' turn, and with it a gradient that rank 1 needs.
        assert!(
            problem(2, |row, at| row[at[0]..].sort_by_key(|step| !matches!(step, Step::Reduce(_))))
                .contains("waits for ever")
        );
    }

    #[test]
    fn transfers_swapped_on_one_end_are_rejected() {
        let (schedule, steps) = lowered(ScheduleKind::Interleaved);
        let transfers: Vec<_> = (0..steps[1].len()).filter(|&at| !matches!(steps[1][at], Step::Compute(_))).collect();
        let same_peer = |pair: &&[usize]| {
            let peers = [pair[0], pair[1]].map(|at| match steps[1][at] {
                Step::Send(transfer) | Step::Recv(transfer) => other_end(steps[1][at], transfer).0,
                _ => unreachable!(),
            });
            peers[0] == peers[1]
        };
        let pairs: Vec<_> = transfers.windows(2).filter(same_peer).collect();
        assert!(!pairs.is_empty());
        for pair in pairs {
            let mut swapped = steps.clone();
            swapped[1].swap(pair[0], pair[1]);
            assert!(verify(&schedule, &swapped).is_err());
        }
    }

    #[test]
    fn a_transfer_that_both_ends_drop_double_or_move_too_early_is_rejected() {
        let (schedule, steps) = lowered(ScheduleKind::OneFOneB);
        let edited = |edit: fn(&mut Vec<Step>, usize)| {
            let mut steps = steps.clone();
            for row in &mut steps[..2] {
                let index = row.iter().position(|step| carries(step, "0F1")).unwrap();
                edit(row, index);
            }
            problem(&schedule, &steps)
        };
        assert!(edited(|row, at| _ = row.remove(at)).contains("computes 1F1 before it has the result of 0F1"));
        assert!(edited(|row, at| row.insert(at, row[at])).contains("no use for a transfer of 0F1"));
        assert!(edited(|row, at| row[..=at].rotate_right(1)).contains("sends 0F1 before it computes it"));
    }
}
