//! The `auto` partition.
//!
//! A split of the layers is given by its *cuts*: the first layer of each stage, then the number of layers. Here each
//! part of a layer counts as one. A rank's *load* is the time of all its stages. Times are whole ticks, so that equal splits tie exactly.

use std::ops::Range;

use crate::partition::{running_sum, uniform_cuts};
use crate::{Cost, Placement, Rank, StageId};

/// The most stages or actions that one search looks at. It counts work, not time, since all ranks must agree.
const BUDGET: usize = 20_000_000;
/// What a simulated action takes from the budget, since it is several times slower than adding up a stage.
const BUDGET_PER_ACTION: usize = 16;
/// Loads that differ by less than one part in this many count as equal, since a short profile is no more exact.
const NOISE: u64 = 20;
/// The time of the whole model.
const TOTAL_TICKS: f64 = 1e12;

/// Cuts, and how good they are. A lower score is better. All scores compare their fields in the order of declaration.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Split<S> {
    score: S,
    pub cuts: Vec<usize>,
}

/// The score that [`Balancer::solve`] minimises.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Balance {
    max_load: u64,
    /// Of the stages' times. It is least when they are even.
    sum_of_squares: u128,
}

/// A [`Balance`] with every rank's load, so that a local search makes progress when several ranks are the busiest.
#[derive(PartialEq, PartialOrd)]
struct Loads {
    descending: Vec<u64>,
    sum_of_squares: u128,
}

impl Loads {
    fn balance(&self) -> Balance {
        Balance { max_load: self.descending[0], sum_of_squares: self.sum_of_squares }
    }
}

/// The score that [`Balancer::fastest`] minimises.
#[derive(PartialEq, PartialOrd)]
struct Speed {
    /// How far the busiest rank's load is above the least possible one plus noise.
    excess_load: u64,
    makespan: f64,
}

/// Finds the cuts that minimise the busiest rank's load. With one chunk per rank the first guess is already optimal.
/// With several, an exhaustive search finds the optimum, or the best split so far if its budget runs out.
pub(crate) struct Balancer<'a> {
    placement: &'a Placement,
    /// Of each stage's rank.
    speeds: &'a [f64],
    /// The time of all layers before each cut, at a speed of 1.
    time_before: Vec<u64>,
    best: Split<Balance>,
    /// What the exhaustive search has left of [`BUDGET`].
    budget: usize,
}

impl<'a> Balancer<'a> {
    pub(crate) fn solve(costs: &[Cost], placement: &'a Placement, speeds: &'a [f64]) -> Self {
        let total = Cost::sum(costs).total().max(f64::MIN_POSITIVE);
        let ticks = costs.iter().map(|cost| (cost.total() / total * TOTAL_TICKS) as u64 + 1);
        let worst = Split { score: Balance { max_load: u64::MAX, sum_of_squares: 0 }, cuts: Vec::new() };
        let mut balancer = Self { placement, speeds, time_before: running_sum(ticks), best: worst, budget: BUDGET };
        // A good split from the start lets the exhaustive search skip most others.
        for guess in balancer.guesses() {
            let Split { score, cuts } = local_search(guess, BUDGET / placement.stages(), |cuts| balancer.loads(cuts));
            balancer.best = balancer.best.min(Split { score: score.balance(), cuts });
        }
        balancer.branch_and_bound(&mut vec![0], &mut vec![0; placement.ranks()], Balance::default());
        balancer
    }

    pub(crate) fn cuts(self) -> Vec<usize> {
        self.best.cuts
    }

    /// Of the splits whose busiest rank is within noise of the least, the fastest found, with its makespan. Many splits
    /// over several chunks are that close, and those with uneven stages have far larger bubbles. `makespan` simulates
    /// a schedule of `actions` actions.
    pub(crate) fn fastest(&self, actions: usize, makespan: impl Fn(&[usize]) -> f64) -> (f64, Vec<usize>) {
        let least_load = self.best.score.max_load;
        let tolerated_load = least_load + least_load / NOISE;
        let speed = |cuts: &[usize]| Speed {
            excess_load: self.loads(cuts).balance().max_load.saturating_sub(tolerated_load),
            makespan: makespan(cuts),
        };
        let improve = |cuts| local_search(cuts, BUDGET / BUDGET_PER_ACTION / actions, speed);
        let mut fastest = improve(self.best.cuts.clone());
        for split in self.guesses().map(improve) {
            if split.score < fastest.score {
                fastest = split;
            }
        }
        (fastest.score.makespan, fastest.cuts)
    }

    fn guesses(&self) -> [Vec<usize>; 2] {
        [self.even_stages(), uniform_cuts(self.layers(), self.placement.stages())]
    }

    fn layers(&self) -> usize {
        self.time_before.len() - 1
    }

    fn time_of(&self, layers: Range<usize>) -> u64 {
        self.time_before[layers.end] - self.time_before[layers.start]
    }

    fn time_on(&self, stage: usize, layers: Range<usize>) -> u64 {
        (self.time_of(layers) as f64 / self.speeds[stage]) as u64
    }

    /// What a stage gets done in this time, as a time at a speed of 1.
    fn work_in(&self, stage: usize, time: u64) -> u64 {
        (time as f64 * self.speeds[stage]).ceil() as u64
    }

    /// The latest cut at which a stage may end and still leave a layer for each later stage.
    fn latest_end(&self, stage: usize) -> usize {
        self.layers() - (self.placement.stages() - 1 - stage)
    }

    /// The cuts that minimise the slowest stage, by bisection on its time.
    fn even_stages(&self) -> Vec<usize> {
        let slowest_layer = (0..self.layers()).map(|layer| self.time_of(layer..layer + 1)).max().unwrap_or(0);
        let [slowest, fastest] =
            [f64::min, f64::max].map(|pick| self.speeds.iter().copied().fold(self.speeds[0], pick));
        let whole = self.time_of(0..self.layers()) as f64;
        let (mut low, mut high) = ((slowest_layer as f64 / fastest) as u64, (whole / slowest).ceil() as u64);
        while low < high {
            let limit = low.midpoint(high);
            let takes_all_layers = self.fill_stages(limit).last() == Some(&self.layers());
            if takes_all_layers { high = limit } else { low = limit + 1 }
        }
        self.fill_stages(low)
    }

    /// Gives each stage in turn as many layers as fit in the time `limit`, and at least one. Layers may be left over.
    fn fill_stages(&self, limit: u64) -> Vec<usize> {
        let mut cuts = vec![0];
        for stage in 0..self.placement.stages() {
            let end_time = self.time_before[cuts[stage]] + self.work_in(stage, limit);
            let end = self.time_before.partition_point(|&time| time <= end_time) - 1;
            cuts.push(end.clamp(cuts[stage] + 1, self.latest_end(stage)));
        }
        cuts
    }

    fn loads(&self, cuts: &[usize]) -> Loads {
        let (mut loads, mut sum_of_squares) = (vec![0; self.placement.ranks()], 0);
        for (stage, pair) in cuts.windows(2).enumerate() {
            let time = self.time_on(stage, pair[0]..pair[1]);
            loads[self.placement.rank_of(StageId(stage)).0] += time;
            sum_of_squares += u128::from(time).pow(2);
        }
        loads.sort_unstable_by(|a, b| b.cmp(a));
        Loads { descending: loads, sum_of_squares }
    }

    /// Tries every end of the next stage that can still beat the best split. The arguments describe the stages so far:
    /// their cuts, the load that they give each rank, and their score.
    fn branch_and_bound(&mut self, cuts: &mut Vec<usize>, loads: &mut [u64], so_far: Balance) {
        let stage = cuts.len() - 1;
        let start = cuts[stage];
        if stage == self.placement.stages() {
            self.best = Split { score: so_far, cuts: cuts.clone() };
            return;
        }
        self.budget = self.budget.saturating_sub(loads.len());
        if self.spare_time(stage, loads) < self.time_of(start..self.layers()) {
            return;
        }
        let rank = self.placement.rank_of(StageId(stage)).0;
        let is_last_stage = stage + 1 == self.placement.stages();
        let earliest_end = if is_last_stage { self.layers() } else { start + 1 };
        for end in earliest_end..=self.latest_end(stage) {
            let time = self.time_on(stage, start..end);
            let score = Balance {
                max_load: so_far.max_load.max(loads[rank] + time),
                sum_of_squares: so_far.sum_of_squares + u128::from(time).pow(2),
            };
            // A later end, or another stage, can only raise the score.
            if score >= self.best.score || self.budget == 0 {
                break;
            }
            cuts.push(end);
            loads[rank] += time;
            self.branch_and_bound(cuts, loads, score);
            loads[rank] -= time;
            cuts.pop();
        }
    }

    /// How much more work the ranks that have `stage` or a later one can take, before one is busier than the busiest
    /// rank of the best split.
    fn spare_time(&self, stage: usize, loads: &[u64]) -> u64 {
        let has_stages_left = |rank: &Rank| self.placement.stages_of(*rank).any(|later| later.0 >= stage);
        let spare =
            |rank: Rank| self.work_in(self.placement.chunks_of(rank)[0].0, self.best.score.max_load - loads[rank.0]);
        self.placement.each_rank().filter(has_stages_left).map(spare).sum()
    }
}

/// Makes each [`Shift`] that lowers `score`, until none does or `tries` shifts have been tried.
pub(crate) fn local_search<S: PartialOrd>(
    cuts: Vec<usize>,
    mut tries: usize,
    score: impl Fn(&[usize]) -> S,
) -> Split<S> {
    let stages = cuts.len() - 1;
    let mut best = Split { score: score(&cuts), cuts };
    loop {
        let mut improved = false;
        for shift in Shift::all(stages).take(tries) {
            tries -= 1;
            let Some(cuts) = shift.apply(&best.cuts) else { continue };
            let shifted = Split { score: score(&cuts), cuts };
            if shifted.score < best.score {
                best = shifted;
                improved = true;
            }
        }
        if !improved {
            return best;
        }
    }
}

/// A move of consecutive cuts by one layer.
struct Shift {
    /// Indices into the cuts. The first and the last cut never move.
    moved: Range<usize>,
    /// -1 or 1.
    by: isize,
}

impl Shift {
    /// Those that move the fewest cuts come first.
    fn all(stages: usize) -> impl Iterator<Item = Self> {
        let ranges = (1..stages).flat_map(move |count| (1..=stages - count).map(move |first| first..first + count));
        ranges.flat_map(|moved| [Self { moved: moved.clone(), by: -1 }, Self { moved, by: 1 }])
    }

    /// The new cuts, unless they leave a stage without a layer.
    fn apply(self, cuts: &[usize]) -> Option<Vec<usize>> {
        let mut cuts = cuts.to_vec();
        for cut in &mut cuts[self.moved] {
            *cut = cut.saturating_add_signed(self.by);
        }
        cuts.is_sorted_by(|a, b| a < b).then_some(cuts)
    }
}
