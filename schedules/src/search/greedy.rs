//! Greedy schedules: a rank that is free starts the most urgent action that has its input and fits in memory.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{NodeOrder, Random, Search};
use crate::ActionKind::{Forward, InputGrad, WeightGrad};
use crate::partition::running_sum;
use crate::{Action, Microbatch, Rank, StageId};

/// The parameters of one greedy run. No values are best for all costs, so the search draws many at random.
#[derive(Clone, Copy)]
pub(super) struct Policy {
    /// How many microbatches should be between the first forward and the last input gradient, as a share of the cap.
    /// At 0 the oldest microbatch always goes first; more lets forwards get ahead.
    spread: f64,
    /// The share of the first rank's spare memory that new microbatches may take before they reach its last chunk.
    memory_share: f64,
    /// A rank stays idle if a more urgent action arrives within this share of the action that it could start.
    idle_tolerance: f64,
}

impl Policy {
    /// The first to try, and the only one when a schedule is so large that there is time for no other.
    pub(super) const USUAL: Self = Self { spread: 1.2, memory_share: 0.65, idle_tolerance: 0.25 };

    pub(super) fn draw(random: &mut Random) -> Self {
        let [spread, memory_share, idle_tolerance] = [(); 3].map(|()| random.uniform());
        Self {
            spread: 2.4 * spread,
            memory_share: 0.4 + 0.6 * memory_share,
            idle_tolerance: (idle_tolerance - 0.2).max(0.0),
        }
    }
}

pub(super) struct Greedy<'a> {
    search: &'a Search<'a>,
    policy: Policy,
    /// For each stage, the next turn of its forward, input gradient and weight gradient.
    next: Vec<[usize; 3]>,
    /// The rows of all microbatches before each.
    rows_before: Vec<i64>,
    /// `Policy::spread` in rows for each stage passed.
    spread: f64,
    held: Vec<i64>,
    /// Infinite for nodes that have not started.
    ends: Vec<f64>,
}

impl<'a> Greedy<'a> {
    pub(super) fn new(search: &'a Search<'a>, policy: Policy) -> Self {
        let sizes = (0..search.microbatches).map(|microbatch| search.costs.rows(Microbatch(microbatch)) as i64);
        let mut ends = vec![f64::INFINITY; search.node_count()];
        ends.push(0.0);
        let placement = search.placement;
        // Twice as many microbatches as ranks fill a pipeline, whatever the cap allows.
        let useful = (search.held_cap as f64 / placement.chunks() as f64)
            .min(2.0 * placement.ranks() as f64 * search.costs.unit);
        Self {
            search,
            policy,
            next: vec![[0; 3]; search.placement.stages()],
            rows_before: running_sum(sizes),
            spread: policy.spread * useful / (2 * placement.stages()) as f64,
            held: vec![0; search.placement.ranks()],
            ends,
        }
    }

    pub(super) fn run(mut self) -> NodeOrder {
        let (search, placement) = (self.search, self.search.placement);
        let mut order = Vec::with_capacity(search.node_count());
        let mut free = vec![0.0; placement.ranks()];
        // Times are not negative, so their bits sort as they do.
        let mut wake_ups = BinaryHeap::from([Reverse((0, Rank(0)))]);
        while let Some(Reverse((bits, rank))) = wake_ups.pop() {
            let now = f64::from_bits(bits);
            let Some(action) = (free[rank.0] <= now).then(|| self.choose(rank, now)).flatten() else { continue };
            let index = search.index(action);
            let end = now + search.nodes[index].duration;
            (free[rank.0], self.ends[index]) = (end, end);
            self.held[rank.0] += search.nodes[index].held_change;
            self.next[action.stage.0][action.kind.phase()] += 1;
            order.push(index);

            wake_ups.push(Reverse((end.to_bits(), rank)));
            if let Some(stage) = action.consumer_stage(placement.stages()) {
                let arrival = end + search.costs.hop_to(Action { stage, ..action });
                wake_ups.push(Reverse((arrival.to_bits(), placement.rank_of(stage))));
            }
        }
        order
    }

    fn choose(&self, rank: Rank, now: f64) -> Option<Action> {
        let (action, position) = self.most_urgent(rank, now)?;
        let horizon = now + self.policy.idle_tolerance * self.search.nodes[self.search.index(action)].duration;
        self.most_urgent(rank, horizon).is_some_and(|(_, other)| other >= position).then_some(action)
    }

    /// Of the actions that a rank could start at `time`, the one with the least [`Self::position`].
    fn most_urgent(&self, rank: Rank, time: f64) -> Option<(Action, f64)> {
        let chunks = self.search.placement.chunks_of(rank);
        let mut first: Option<(Action, f64)> = None;
        for &stage in chunks {
            for kind in [Forward, InputGrad, WeightGrad] {
                let action =
                    Action::new(kind, stage, self.search.turn(kind, Microbatch(self.next[stage.0][kind.phase()])));
                let Some(node) = self.search.nodes.get(self.search.index(action)) else { continue };
                if self.ends[node.input] + node.hop <= time
                    && self.held[rank.0] + node.held_change <= self.search.held_cap
                    && (kind != Forward || self.leaves_room(action, chunks))
                    && first.is_none_or(|(_, position)| self.position(action) < position)
                {
                    first = Some((action, self.position(action)));
                }
            }
        }
        first
    }

    /// Where an action would run in an ideal steady state, in batch rows. Weight gradients come last, to fill gaps.
    fn position(&self, action: Action) -> f64 {
        let stages_passed = match action.kind {
            Forward => action.stage.0,
            WeightGrad => return f64::MAX,
            _ => 2 * self.search.placement.stages() - 1 - action.stage.0,
        };
        let (turn, run) =
            (self.search.turn(action.kind, action.microbatch), self.search.slices.run_of(action.microbatch));
        let lag = if action.kind == Forward { 0 } else { self.rows_before[run.end - 1] - self.rows_before[run.start] };
        (self.rows_before[turn.0] + lag) as f64 + self.spread * stages_passed as f64
    }

    /// A rank whose first chunks took all its memory could never run its last. So later microbatches must leave room
    /// for the oldest one that is still to reach the last chunk, with its row's other slices, and then no run gets stuck.
    fn leaves_room(&self, forward: Action, chunks: &[StageId]) -> bool {
        let oldest = self.search.slices.run_of(Microbatch(self.next[chunks[chunks.len() - 1].0][0])).end - 1;
        if forward.microbatch.0 <= oldest {
            return true;
        }
        let later =
            |stage: &StageId| self.rows_before[self.next[stage.0][0].max(oldest + 1)] - self.rows_before[oldest + 1];
        let rows = chunks.iter().map(later).sum::<i64>() + self.search.costs.rows(forward.microbatch) as i64;
        let spare = self.search.held_cap - self.search.largest_rows * chunks.len() as i64;
        let memory_share = if forward.stage.0 == 0 { self.policy.memory_share } else { 1.0 };
        rows as f64 <= spare as f64 * memory_share
    }
}
