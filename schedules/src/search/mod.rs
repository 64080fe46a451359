//! The `auto` schedule: start from the built-in schedules and from greedy ones, and anneal the fastest that fit.
//!
//! For a batch of new sizes each rank searches, and all must find the same. So effort is counted in actions, never in
//! time, random numbers come from a fixed seed, and the arithmetic is that which IEEE 754 defines exactly.

mod anneal;
mod greedy;

use self::anneal::anneal;
use self::greedy::{Greedy, Policy};
use crate::ActionKind::{Backward, Forward, InputGrad, WeightGrad};
use crate::error::refuse;
use crate::{Action, ActionKind, Costs, Microbatch, Placement, Result, Schedule, ScheduleKind, Slices, StageId};

/// The most actions that the greedy runs of one search schedule, and that its annealing visits.
const GREEDY_BUDGET: usize = 500_000;
const ANNEALING_BUDGET: usize = 10_000_000;

/// Relative differences below this are rounding.
const ROUNDING: f64 = 1e-9;

pub(crate) fn fits(held: f64, cap: usize) -> bool {
    held <= cap as f64 * (1.0 + ROUNDING)
}

pub(crate) fn faster(time: f64, than: f64) -> bool {
    time < than * (1.0 - ROUNDING)
}

/// Knuth's linear congruential generator. A library's generator could give other numbers in another version.
struct Random(u64);

impl Random {
    /// Uniform in [0, 1).
    fn uniform(&mut self) -> f64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        f64::from((self.0 >> 40) as u32) / f64::from(1 << 24)
    }
}

/// One action as the search sees it. Backwards are always split, which never makes a schedule slower.
#[derive(Clone, Copy)]
struct Node {
    rank: usize,
    duration: f64,
    /// The node whose result this one needs, or `Search::no_node`.
    input: usize,
    /// The latency from the input's end.
    hop: f64,
    /// How this changes the batch rows whose activations the rank holds. Each of its chunks counts them.
    held_change: i64,
}

/// Nodes in an order that can run. A rank's row of the schedule is that rank's nodes, in this order.
type NodeOrder = Vec<usize>;

#[derive(Clone)]
struct Candidate {
    makespan: f64,
    order: NodeOrder,
}

/// The search for the fastest schedule on one placement.
pub(crate) struct Search<'a> {
    placement: &'a Placement,
    microbatches: usize,
    slices: &'a Slices,
    costs: &'a Costs,
    /// The cap on each rank's sum of `Node::held_change`.
    held_cap: i64,
    /// The rows of the largest microbatch, or run of slices.
    largest_rows: i64,
    nodes: Vec<Node>,
    /// No schedule that takes the microbatches in order is faster.
    pub(crate) lower_bound: f64,
}

impl<'a> Search<'a> {
    /// All ranks must have equally many chunks. `max_held` is by default the number of ranks and what slices add, or
    /// what the largest microbatch needs if that is more.
    pub(crate) fn new(
        placement: &'a Placement,
        (microbatches, slices): (usize, &'a Slices),
        costs: &'a Costs,
        max_held: Option<usize>,
    ) -> Result<Self> {
        let runs = (0..microbatches).map(|index| (index, slices.run_of(Microbatch(index))));
        let runs = runs.filter(|(index, run)| *index == run.start).map(|(_, run)| run);
        let largest_rows =
            runs.map(|run| run.map(|index| costs.rows(Microbatch(index)) as i64).sum()).max().unwrap_or(0);
        let needed = largest_rows as f64 / costs.unit;
        if let Some(cap) = max_held.filter(|&cap| !fits(needed, cap)) {
            let what = if slices.is_empty() { "the largest microbatch" } else { "the slices of a row" };
            refuse!("max-held", "a cap of {cap} cannot hold {what}, {needed:.2} times the mean size");
        }
        let chunks = placement.chunks();
        let cap = max_held.unwrap_or(placement.ranks() + slices.longest() - 1) as f64 * (1.0 + ROUNDING / 2.0);
        let held_cap = ((cap * costs.unit * chunks as f64) as i64).max(largest_rows * chunks as i64);

        let mut search = Self {
            placement,
            microbatches,
            slices,
            costs,
            held_cap,
            largest_rows,
            nodes: Vec::new(),
            lower_bound: 0.0,
        };
        search.nodes = (0..search.node_count()).map(|index| search.node(search.action(index))).collect();
        search.lower_bound = search.lower_bound();
        Ok(search)
    }

    fn node_count(&self) -> usize {
        self.placement.stages() * self.microbatches * 3
    }

    /// The index that stands for no node. Tables of times have an extra entry for it, so a lookup needs no branch.
    fn no_node(&self) -> usize {
        self.node_count()
    }

    /// Microbatches vary slowest, so that nodes which run at about the same time are close in memory.
    fn index(&self, action: Action) -> usize {
        (self.turn(action.kind, action.microbatch).0 * self.placement.stages() + action.stage.0) * 3
            + action.kind.phase()
    }

    /// A microbatch's place among a stage's actions of one kind, or the microbatch that has this place.
    fn turn(&self, kind: ActionKind, microbatch: Microbatch) -> Microbatch {
        if kind == Forward { microbatch } else { self.slices.reversed(microbatch) }
    }

    /// The same action in the turn before. Keeping to turns keeps the order of slices.
    fn previous_microbatch(&self, index: usize) -> Option<usize> {
        index.checked_sub(self.placement.stages() * 3)
    }

    fn action(&self, index: usize) -> Action {
        let (kind, stages) = ([Forward, InputGrad, WeightGrad][index % 3], self.placement.stages());
        Action::new(kind, StageId(index / 3 % stages), self.turn(kind, Microbatch(index / 3 / stages)))
    }

    fn node(&self, action: Action) -> Node {
        let rank = self.placement.rank_of(action.stage);
        let input = action.input(self.placement.stages());
        let remote = input.is_some_and(|input| self.placement.rank_of(input.stage) != rank);
        Node {
            rank: rank.0,
            duration: self.costs.duration(action),
            input: input.map_or(self.no_node(), |input| self.index(input)),
            hop: if remote { self.costs.hop_to(action) } else { 0.0 },
            held_change: self.costs.rows(action.microbatch) as i64 * [1, 0, -1][action.kind.phase()],
        }
    }

    /// The latest time at which a rank has received the first microbatch and then done all its work.
    fn lower_bound(&self) -> f64 {
        let mut ends = vec![0.0; self.placement.ranks()];
        let mut time = 0.0;
        for node in self.nodes.iter().step_by(3).take(self.placement.ranks()) {
            ends[node.rank] = time + node.hop;
            time += node.hop + node.duration;
        }
        self.nodes.iter().for_each(|node| ends[node.rank] += node.duration);
        ends.into_iter().fold(0.0, f64::max)
    }

    fn is_optimal(&self, candidate: &Candidate) -> bool {
        !faster(self.lower_bound, candidate.makespan)
    }

    /// Times an order. Returns `None` if a rank holds more than the cap.
    fn measure(&self, order: NodeOrder) -> Option<Candidate> {
        let mut ends = vec![0.0; self.node_count() + 1];
        let mut ranks = vec![(0.0_f64, 0); self.placement.ranks()];
        for &index in &order {
            let node = &self.nodes[index];
            let (free, held) = &mut ranks[node.rank];
            *free = free.max(ends[node.input] + node.hop) + node.duration;
            ends[index] = *free;
            *held += node.held_change;
            if *held > self.held_cap {
                return None;
            }
        }
        Some(Candidate { makespan: ends.into_iter().fold(0.0, f64::max), order })
    }

    fn built_in(&self) -> Result<Vec<Candidate>> {
        let mut candidates = Vec::new();
        for schedule in ScheduleKind::Auto.fixed_schedules(self.placement, (self.microbatches, self.slices))? {
            let mut order = Vec::with_capacity(self.node_count());
            for &action in schedule.order() {
                order.push(self.index(action));
                order.extend((action.kind == Backward).then(|| self.index(action.with_kind(WeightGrad))));
            }
            candidates.extend(self.measure(order));
        }
        Ok(candidates)
    }

    /// The fastest schedule found, and its makespan. Effort grows with the square of the size up to the budgets, so
    /// small cases take milliseconds.
    pub(crate) fn run(&self) -> Result<(Schedule, f64)> {
        let size = self.node_count().max(1);
        let mut random = Random(1);
        let mut candidates = self.built_in()?;
        let drawn = (0..(GREEDY_BUDGET / size).min(size / 4)).map(|_| Policy::draw(&mut random));
        for policy in [Policy::USUAL].into_iter().chain(drawn) {
            if !candidates.iter().any(|candidate| self.is_optimal(candidate)) {
                candidates.extend(self.measure(Greedy::new(self, policy).run()));
            }
        }
        candidates.sort_by(|a, b| a.makespan.total_cmp(&b.makespan));
        candidates.dedup_by(|a, b| a.makespan == b.makespan);

        // High temperatures make large changes to the two best candidates. Low ones then refine the best so far.
        let rounds = [(candidates.first(), 1.0), (candidates.get(1), 1.0), (None, 0.3), (None, 0.1)];
        let sweeps = (ANNEALING_BUDGET / size).min(size * 6) / rounds.len();
        let mut best = candidates[0].clone();
        for (start, temperature) in rounds {
            if !self.is_optimal(&best) {
                let annealed = anneal(self, start.unwrap_or(&best), sweeps, temperature, &mut random);
                if faster(annealed.makespan, best.makespan) {
                    best = annealed;
                }
            }
        }

        let Candidate { makespan, order } = best;
        let mut rows = vec![Vec::new(); self.placement.ranks()];
        order.into_iter().for_each(|index| rows[self.nodes[index].rank].push(self.action(index)));
        Ok((Schedule::for_placement(self.placement, (self.microbatches, self.slices), rows, true)?, makespan))
    }
}
