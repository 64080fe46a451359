//! The verifier of plans. It runs a plan under the strictest rules that a backend may have, and knows nothing of how
//! the plan was made.

use crate::schedule::find_cycle;
use crate::{Action, Error, Rank, Result, Schedule, Step, Transfer};

/// Proves that `steps` compute the schedule, move each result to where it is needed exactly once, and finish although
/// each rank has a single queue in which a transfer blocks until its peer reaches the same transfer.
pub(crate) fn verify(schedule: &Schedule, steps: &[Vec<Step>]) -> Result<()> {
    let check = || {
        for (rank, row) in schedule.placement().each_rank().zip(steps) {
            let computes =
                row.iter().filter_map(|step| if let Step::Compute(action) = step { Some(action) } else { None });
            if !computes.eq(schedule.actions(rank)) {
                return Err(format!("rank {rank} does not compute the actions of its schedule, in their order"));
            }
        }
        let slots = vec![false; schedule.slots()];
        Run { schedule, steps, at: vec![0; steps.len()], computed: slots.clone(), delivered: slots }.finish()
    };
    check().map_err(|problem| Error::Plan { problem })
}

type Verdict = std::result::Result<(), String>;

struct Run<'a> {
    schedule: &'a Schedule,
    steps: &'a [Vec<Step>],
    at: Vec<usize>,
    computed: Vec<bool>,
    /// Whether an action's result has reached the other rank that needs it.
    delivered: Vec<bool>,
}

impl Run<'_> {
    fn next(&self, rank: Rank) -> Option<Step> {
        self.steps.get(rank.0)?.get(self.at[rank.0]).copied()
    }

    fn finish(mut self) -> Verdict {
        let mut runnable: Vec<Rank> = self.schedule.placement().each_rank().collect();
        while let Some(rank) = runnable.pop() {
            while let Some(step) = self.next(rank) {
                match step {
                    Step::Compute(action) => self.compute(rank, action)?,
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
        }
        let waits = |rank: Rank| match self.next(rank)? {
            Step::Compute(_) => None,
            step @ (Step::Send(transfer) | Step::Recv(transfer)) => {
                Some((format!("rank {rank} waits for ever to {step}"), other_end(step, transfer).0))
            }
        };
        find_cycle(self.steps.len(), waits).map_or(Ok(()), Err)
    }

    fn compute(&mut self, rank: Rank, action: Action) -> Verdict {
        if let Some(input) = self.schedule.input(action) {
            let local = self.schedule.placement().rank_of(input.stage) == rank;
            let present = if local { &self.computed } else { &self.delivered };
            if !present[self.schedule.slot(input)] {
                return Err(format!("rank {rank} computes {action} before it has the result of {input}"));
            }
        }
        self.computed[self.schedule.slot(action)] = true;
        Ok(())
    }

    fn deliver(&mut self, transfer: Transfer, ends: [Rank; 2]) -> Verdict {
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
