//! The `auto` partition.

use crate::partition::{running_sum, uniform_cuts};
use crate::{Cost, Placement, Rank, StageId};

/// The most stages or actions that one search looks at. It counts work, not time, since all ranks must agree.
const BUDGET: usize = 20_000_000;
/// Ranks' times that differ by less than one part in this many are equal, for all that a short profile can tell.
const NOISE: u64 = 20;

/// The busiest rank's time, then the sum of the squares of the stages' times, which is least when they are even.
type Score = (u64, u128);

/// Finds the cuts that minimise the busiest rank's time. With one chunk per rank the first guess is already optimal.
/// With several, the exhaustive search proves the optimum unless its budget runs out; then the best found stands.
pub(crate) struct Balancer<'a> {
    placement: &'a Placement,
    /// The time of all layers before each cut, in whole ticks so that equal splits tie exactly.
    before: Vec<u64>,
    best: (Score, Vec<usize>),
    budget: usize,
}

impl<'a> Balancer<'a> {
    pub(crate) fn solve(costs: &[Cost], placement: &'a Placement) -> Self {
        let total = Cost::sum(costs).total().max(f64::MIN_POSITIVE);
        let before = running_sum(costs.iter().map(|cost| (cost.total() / total * 1e12) as u64 + 1));
        let mut this = Self { placement, before, best: ((u64::MAX, 0), Vec::new()), budget: BUDGET };
        for guess in this.guesses() {
            // All ranks' times are compared, to make progress when several ranks are the busiest.
            let ((loads, squares), cuts) = descend(guess, BUDGET / placement.stages(), |cuts| this.loads(cuts));
            this.best = this.best.min(((loads[0], squares), cuts));
        }
        this.branch(&mut vec![0], &mut vec![0; placement.ranks()], (0, 0));
        this
    }

    pub(crate) fn cuts(self) -> Vec<usize> {
        self.best.1
    }

    /// Of the splits whose busiest rank is within noise of the least, the fastest found, with its makespan. Many splits
    /// over several chunks are that close, and the lopsided among them have far larger bubbles. `makespan` simulates
    /// a schedule of `actions` actions.
    pub(crate) fn fastest(&self, actions: usize, makespan: impl Fn(&[usize]) -> f64) -> (f64, Vec<usize>) {
        let tolerated = self.best.0.0 + self.best.0.0 / NOISE;
        let score = |cuts: &[usize]| (self.loads(cuts).0[0].max(tolerated), makespan(cuts));
        // An action takes several times as long to simulate as a stage takes to add up.
        let improve = |cuts| descend(cuts, BUDGET / 16 / actions, score);
        let mut best = improve(self.best.1.clone());
        for found in self.guesses().map(improve) {
            if found.0 < best.0 {
                best = found;
            }
        }
        (best.0.1, best.1)
    }

    fn guesses(&self) -> [Vec<usize>; 2] {
        [self.even_stages(), uniform_cuts(self.layers(), self.placement.stages())]
    }

    fn layers(&self) -> usize {
        self.before.len() - 1
    }

    /// The last layer's end that a stage may have and still leave a layer for each later stage.
    fn last_cut(&self, stage: usize) -> usize {
        self.layers() - (self.placement.stages() - 1 - stage)
    }

    /// The cuts that minimise the slowest stage, by bisection on its time.
    fn even_stages(&self) -> Vec<usize> {
        let fill = |limit: u64| {
            let mut cuts = vec![0];
            for stage in 0..self.placement.stages() {
                let reach = self.before.partition_point(|&time| time <= self.before[cuts[stage]] + limit) - 1;
                cuts.push(reach.min(self.last_cut(stage)));
            }
            cuts
        };
        let slowest_layer = self.before.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0);
        let (mut low, mut high) = (slowest_layer, self.before[self.layers()]);
        while low < high {
            let middle = low.midpoint(high);
            if fill(middle).last() == Some(&self.layers()) { high = middle } else { low = middle + 1 }
        }
        fill(low)
    }

    /// The ranks' times, slowest first, and the sum of the squares of the stages' times.
    fn loads(&self, cuts: &[usize]) -> (Vec<u64>, u128) {
        let (mut loads, mut squares) = (vec![0; self.placement.ranks()], 0);
        for (stage, pair) in cuts.windows(2).enumerate() {
            let time = self.before[pair[1]] - self.before[pair[0]];
            loads[self.placement.rank_of(StageId(stage)).0] += time;
            squares += u128::from(time).pow(2);
        }
        loads.sort_unstable_by(|a, b| b.cmp(a));
        (loads, squares)
    }

    /// Tries every end of the next stage that can still beat the best split.
    fn branch(&mut self, cuts: &mut Vec<usize>, loads: &mut [u64], (busiest, squares): Score) {
        let (stage, start) = (cuts.len() - 1, cuts[cuts.len() - 1]);
        if stage == self.placement.stages() {
            self.best = ((busiest, squares), cuts.clone());
            return;
        }
        self.budget = self.budget.saturating_sub(loads.len());
        let unfinished = |rank: &Rank| self.placement.stages_of(*rank).any(|later| later.0 >= stage);
        let room = self.placement.each_rank().filter(unfinished).map(|rank| self.best.0.0 - loads[rank.0]);
        if room.sum::<u64>() < self.before[self.layers()] - self.before[start] {
            return;
        }
        let rank = self.placement.rank_of(StageId(stage)).0;
        let first_cut = if stage + 1 == self.placement.stages() { self.layers() } else { start + 1 };
        for end in first_cut..=self.last_cut(stage) {
            let time = self.before[end] - self.before[start];
            let score = (busiest.max(loads[rank] + time), squares + u128::from(time).pow(2));
            if score >= self.best.0 || self.budget == 0 {
                break;
            }
            cuts.push(end);
            loads[rank] += time;
            self.branch(cuts, loads, score);
            loads[rank] -= time;
            cuts.pop();
        }
    }
}

/// Shifts runs of cuts by one layer, at most `tries` times, while that lowers `score`.
fn descend<S: PartialOrd>(mut cuts: Vec<usize>, mut tries: usize, score: impl Fn(&[usize]) -> S) -> (S, Vec<usize>) {
    let stages = cuts.len() - 1;
    let mut least = score(&cuts);
    let mut improved = true;
    while std::mem::take(&mut improved) {
        let runs = (1..stages).flat_map(|length| (1..=stages - length).map(move |first| first..first + length));
        for (run, step) in runs.flat_map(|run| [(run.clone(), -1), (run, 1)]).take(tries) {
            tries -= 1;
            let mut shifted = cuts.clone();
            shifted[run].iter_mut().for_each(|cut| *cut = cut.saturating_add_signed(step));
            let scored = shifted.is_sorted_by(|a, b| a < b).then(|| score(&shifted));
            if let Some(lower) = scored.filter(|scored| *scored < least) {
                (least, cuts, improved) = (lower, shifted, true);
            }
        }
    }
    (least, cuts)
}
