//! Local search on the longest paths of a schedule, by simulated annealing.
//!
//! A sweep goes through a schedule in order of time. Behind it, the new times are known; ahead of it, the longest path
//! from each action to the end is still that of the old schedule. So it sees in constant time what running an action a
//! little earlier does to the paths through that place, and one pass tries a move at every action. Shortening all long
//! paths matters, since a pipeline has many critical ones at once.

use super::{Found, Order, Random, Search, faster};

/// How many actions of its rank an action may overtake in one move.
const REACH: usize = 2;
/// Moves disturb the order of time slowly, and sorting costs as much as a sweep.
const SWEEPS_PER_SORT: usize = 4;

/// Returns the fastest order met. A move may lengthen a path by up to `heat` mean actions, which cools to zero.
pub(super) fn anneal(search: &Search, start: &Found, sweeps: usize, heat: f64, random: &mut Random) -> Found {
    let times = vec![0.0; search.none() + 1];
    let mut sweeper = Sweeper {
        search,
        random,
        order: start.order.clone(),
        ends: times.clone(),
        onward: times.clone(),
        tails: times,
        next: vec![0; search.none()],
        ranks: vec![(0.0, 0); search.placement.ranks()],
    };
    let mean = search.nodes.iter().map(|node| node.duration).sum::<f64>() / search.none() as f64;
    let mut best = start.clone();
    for sweep in 0..sweeps {
        if search.is_optimal(&best) {
            break;
        }
        let makespan = sweeper.sweep(mean * heat * (1.0 - sweep as f64 / sweeps as f64));
        if faster(makespan, best.makespan) {
            best = Found { makespan, order: sweeper.order.clone() };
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
    order: Order,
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
    fn sweep(&mut self, heat: f64) -> f64 {
        self.measure_tails();
        let none = self.search.none();
        self.ends[..none].fill(f64::INFINITY);
        self.ranks.fill((0.0, 0));
        for index in std::mem::replace(&mut self.order, Vec::with_capacity(none)) {
            if !self.is_placed(index) {
                while let Some(overtaker) = self.overtake(index, heat) {
                    self.place(overtaker);
                }
                self.place(index);
            }
        }
        self.ranks.iter().map(|&(free, _)| free).fold(0.0, later)
    }

    fn measure_tails(&mut self) {
        let mut first = vec![self.search.none(); self.ranks.len()];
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
        self.ranks[node.rank] = (self.ends[index], held + node.rows);
        self.order.push(index);
    }

    /// Picks one of the nodes that follow `head` on its rank, and takes it out of the row if it should run first.
    /// Its input is already placed, so the move cannot deadlock.
    fn overtake(&mut self, head: usize, heat: f64) -> Option<usize> {
        let nodes = &self.search.nodes;
        let (free, mut held) = self.ranks[nodes[head].rank];
        let passed = &mut [head; REACH][..=(self.random.unit() * REACH as f64) as usize];
        let (mut mover, mut peak) = (head, held);
        for slot in passed.iter_mut() {
            held += nodes.get(mover)?.rows;
            peak = peak.max(held);
            (*slot, mover) = (mover, self.next[mover]);
        }
        let node = nodes.get(mover)?;
        let in_turn = self.search.previous_microbatch(mover).is_none_or(|previous| self.is_placed(previous));
        if !self.is_placed(node.input) || !in_turn || peak + node.rows > self.search.room {
            return None;
        }

        let mut tails = [0.0; REACH];
        let mut tail = self.tails[self.next[mover]];
        for (slot, &index) in tails.iter_mut().zip(&*passed).rev() {
            tail = nodes[index].duration + later(self.onward[index], tail);
            *slot = tail;
        }
        let mover_end = later(free, self.arrival(mover)) + node.duration;
        let old = later(later(free, self.arrival(head)) + self.tails[head], self.arrival(mover) + self.tails[mover]);
        let new = later(mover_end + self.onward[mover], later(mover_end, self.arrival(head)) + tail);
        // Half of the moves that gain nothing are tried, most of them only if they lose next to nothing.
        let luck = 2.0 * self.random.unit() - 1.0;
        if new >= old && new - old > heat * luck * luck * luck {
            return None;
        }

        self.next[passed[passed.len() - 1]] = self.next[mover];
        passed.iter().zip(tails).for_each(|(&index, tail)| self.tails[index] = tail);
        Some(mover)
    }
}

/// `f64::max` without its costly care for NaN.
fn later(a: f64, b: f64) -> f64 {
    if a > b { a } else { b }
}
