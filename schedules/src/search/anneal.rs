//! Local search on the longest paths of a schedule, by simulated annealing.
//!
//! A sweep goes through a schedule in order of time. Behind it, the new times are known; ahead of it, the longest path
//! from each action to the end is still that of the old schedule. So it sees in constant time what running an action a
//! little earlier does to the paths through that place, and one pass tries a move at every action. Shortening all long
//! paths matters, since a pipeline has many critical ones at once.

use super::{Candidate, NodeOrder, Random, Search, faster};

/// How many actions of its rank an action may overtake in one move.
const REACH: usize = 2;
/// The order is sorted by time only this often, since moves disturb it slowly and a sort costs as much as a sweep.
const SWEEPS_PER_SORT: usize = 4;

/// Returns the fastest order found. At first a move may lengthen a path by up to `temperature` times the mean duration
/// of an action. That allowance falls to zero over the sweeps.
pub(super) fn anneal(
    search: &Search,
    start: &Candidate,
    sweeps: usize,
    temperature: f64,
    random: &mut Random,
) -> Candidate {
    let times = vec![0.0; search.node_count() + 1];
    let mut sweeper = Sweeper {
        search,
        random,
        order: start.order.clone(),
        ends: times.clone(),
        onward: times.clone(),
        tails: times,
        next: vec![0; search.node_count()],
        ranks: vec![(0.0, 0); search.placement.ranks()],
    };
    let mean = search.nodes.iter().map(|node| node.duration).sum::<f64>() / search.node_count() as f64;
    let mut best = start.clone();
    for sweep in 0..sweeps {
        if search.is_optimal(&best) {
            break;
        }
        let makespan = sweeper.sweep(mean * temperature * (1.0 - sweep as f64 / sweeps as f64));
        if faster(makespan, best.makespan) {
            best = Candidate { makespan, order: sweeper.order.clone() };
        }
        if sweep % SWEEPS_PER_SORT == 0 {
            sweeper.order.sort_by_key(|&index| sweeper.ends[index].to_bits());
        }
    }
    best
}

struct Sweeper<'a> {
    search: &'a Search<'a>,
    random: &'a mut Random,
    order: NodeOrder,
    /// When each node ends in the new schedule; infinite until the sweep has placed it.
    ends: Vec<f64>,
    /// The longest path from each node's end to the end of the schedule, through the nodes that need its result.
    onward: Vec<f64>,
    /// The longest path from each node's start to the end of the schedule.
    tails: Vec<f64>,
    /// The next node on the same rank that is still to be placed.
    next: Vec<usize>,
    /// For each rank, when it is free and the rows it holds.
    ranks: Vec<(f64, i64)>,
}

impl Sweeper<'_> {
    /// Returns the new makespan.
    fn sweep(&mut self, temperature: f64) -> f64 {
        self.measure_tails();
        let node_count = self.search.node_count();
        self.ends[..node_count].fill(f64::INFINITY);
        self.ranks.fill((0.0, 0));
        for index in std::mem::replace(&mut self.order, Vec::with_capacity(node_count)) {
            if !self.is_placed(index) {
                while let Some(moved) = self.overtake(index, temperature) {
                    self.place(moved);
                }
                self.place(index);
            }
        }
        self.ranks.iter().map(|&(free, _)| free).fold(0.0, later)
    }

    fn measure_tails(&mut self) {
        let mut first = vec![self.search.no_node(); self.ranks.len()];
        self.onward.fill(0.0);
        for &index in self.order.iter().rev() {
            let node = &self.search.nodes[index];
            self.next[index] = std::mem::replace(&mut first[node.rank], index);
            self.tails[index] = node.duration + later(self.onward[index], self.tails[self.next[index]]);
            self.onward[node.input] = later(self.onward[node.input], node.hop + self.tails[index]);
        }
    }

    fn is_placed(&self, index: usize) -> bool {
        self.ends[index] < f64::INFINITY
    }

    fn arrival(&self, index: usize) -> f64 {
        let node = &self.search.nodes[index];
        self.ends[node.input] + node.hop
    }

    fn place(&mut self, index: usize) {
        let node = &self.search.nodes[index];
        let (free, held) = self.ranks[node.rank];
        self.ends[index] = later(free, self.arrival(index)) + node.duration;
        self.ranks[node.rank] = (self.ends[index], held + node.held_change);
        self.order.push(index);
    }

    /// Picks one of the nodes that follow `head` on its rank, and takes it out of the row if it should run first.
    /// Its input is already placed, so the move cannot deadlock.
    fn overtake(&mut self, head: usize, temperature: f64) -> Option<usize> {
        let nodes = &self.search.nodes;
        let (free, mut held) = self.ranks[nodes[head].rank];
        let passed = &mut [head; REACH][..=(self.random.uniform() * REACH as f64) as usize];
        let (mut moved, mut peak) = (head, held);
        for slot in passed.iter_mut() {
            held += nodes.get(moved)?.held_change;
            peak = peak.max(held);
            (*slot, moved) = (moved, self.next[moved]);
        }
        let node = nodes.get(moved)?;
        let in_microbatch_order =
            self.search.previous_microbatch(moved).is_none_or(|previous| self.is_placed(previous));
        if !self.is_placed(node.input) || !in_microbatch_order || peak + node.held_change > self.search.held_cap {
            return None;
        }

        let mut tails = [0.0; REACH];
        let mut tail = self.tails[self.next[moved]];
        for (slot, &index) in tails.iter_mut().zip(&*passed).rev() {
            tail = nodes[index].duration + later(self.onward[index], tail);
            *slot = tail;
        }
        let moved_end = later(free, self.arrival(moved)) + node.duration;
        let old = later(later(free, self.arrival(head)) + self.tails[head], self.arrival(moved) + self.tails[moved]);
        let new = later(moved_end + self.onward[moved], later(moved_end, self.arrival(head)) + tail);
        // A move that shortens nothing is made only if its loss is within a random allowance. The allowance is
        // negative half of the time, and the cube keeps it mostly small.
        let draw = 2.0 * self.random.uniform() - 1.0;
        if new >= old && new - old > temperature * draw * draw * draw {
            return None;
        }

        self.next[passed[passed.len() - 1]] = self.next[moved];
        passed.iter().zip(tails).for_each(|(&index, tail)| self.tails[index] = tail);
        Some(moved)
    }
}

/// `f64::max` without its slow handling of NaN.
fn later(a: f64, b: f64) -> f64 {
    if a > b { a } else { b }
}
