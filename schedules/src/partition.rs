//! Which layers form which stage.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result, quote, refuse};
use crate::microbatches::{comma_separated, parse_list};
use crate::{Cost, Placement, StageId};

/// How many layers each stage gets. Parses from `uniform`, `auto` or counts such as `3,5,2`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Partition {
    /// Equal counts. Spare layers go to the outermost stages first: 10 over 4 is 3, 2, 2, 3.
    #[default]
    Uniform,
    /// The split that minimises the busiest rank's measured time.
    Auto,
    /// These counts, one for each stage.
    Layers(Vec<usize>),
}

impl Partition {
    pub(crate) fn check(&self, layers: usize, placement: &Placement) -> Result<()> {
        let (stages, ranks) = (placement.stages(), placement.ranks());
        if stages > layers {
            let setting = if ranks > layers { "ranks" } else { "chunks" };
            refuse!(setting, "{stages} stages on {ranks} ranks need a layer each, but the model has {layers} layers");
        }
        let Self::Layers(counts) = self else { return Ok(()) };
        if counts.len() != stages {
            let given = counts.len();
            refuse!("partition", "{self} describes {given} stages, but the schedule has {stages} on {ranks} ranks");
        }
        if let Some(stage) = counts.iter().position(|&count| count == 0) {
            refuse!("partition", "{self} leaves stage {stage} without a layer");
        }
        let sum: u128 = counts.iter().map(|&count| count as u128).sum();
        if sum != layers as u128 {
            refuse!("partition", "{self} adds up to {sum} layers, but the model has {layers}");
        }
        Ok(())
    }

    /// The first layer of each stage, then the number of layers. Only `Auto` reads `costs`.
    pub(crate) fn cuts(&self, layers: usize, costs: &[Cost], placement: &Placement) -> Vec<usize> {
        let stages = placement.stages();
        match self {
            Self::Uniform => {
                let turn = |stage: usize| (2 * stage).min(2 * (stages - stage) - 1);
                running_sum((0..stages).map(|stage| layers / stages + usize::from(turn(stage) < layers % stages)))
            }
            Self::Auto => Balancer::new(costs, placement).solve(),
            Self::Layers(counts) => running_sum(counts.iter().copied()),
        }
    }
}

/// Zero, then the sum up to each value.
pub(crate) fn running_sum<T: Copy + Default + std::ops::Add<Output = T>>(values: impl Iterator<Item = T>) -> Vec<T> {
    let mut sums = vec![T::default()];
    for value in values {
        sums.push(sums[sums.len() - 1] + value);
    }
    sums
}

impl FromStr for Partition {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match parse_list(text) {
            Some(counts) => Ok(Self::Layers(counts)),
            None if text.eq_ignore_ascii_case("uniform") => Ok(Self::Uniform),
            None if text.eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            None => refuse!("partition", "{} is not uniform, auto or layers per stage such as 3,5,2", quote(text)),
        }
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Uniform => f.pad("uniform"),
            Self::Auto => f.pad("auto"),
            Self::Layers(counts) => f.pad(&comma_separated(counts)),
        }
    }
}

/// The busiest rank's time, then the sum of the squares of the stages' times: among equal splits, that with the most
/// even stages has the smallest bubble.
type Score = (u64, u128);

/// Finds the cuts of `Partition::Auto`. With one chunk per rank the first guess is already optimal. With several, the
/// exhaustive search proves the optimum unless its budget runs out, and then the best split found stands.
struct Balancer<'a> {
    placement: &'a Placement,
    /// The time of all layers before each cut, in whole ticks so that equal splits tie exactly.
    before: Vec<u64>,
    best: (Score, Vec<usize>),
    /// Stages left to look at. It counts work, not time, since all ranks must reach the same result.
    budget: usize,
}

impl<'a> Balancer<'a> {
    const BUDGET: usize = 20_000_000;

    fn new(costs: &[Cost], placement: &'a Placement) -> Self {
        let total = Cost::sum(costs).total().max(f64::MIN_POSITIVE);
        let before = running_sum(costs.iter().map(|cost| (cost.total() / total * 1e12) as u64 + 1));
        Self { placement, before, best: ((u64::MAX, 0), Vec::new()), budget: Self::BUDGET }
    }

    fn solve(mut self) -> Vec<usize> {
        for guess in [self.even_stages(), Partition::Uniform.cuts(self.layers(), &[], self.placement)] {
            self.budget = Self::BUDGET;
            self.descend(guess);
        }
        self.budget = Self::BUDGET;
        self.branch(&mut vec![0], &mut vec![0; self.placement.ranks()], (0, 0));
        self.best.1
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

    /// Shifts runs of cuts by one layer while that helps. It compares all ranks' times, to make progress when several
    /// ranks are the busiest.
    fn descend(&mut self, mut cuts: Vec<usize>) {
        let stages = self.placement.stages();
        let mut current = self.loads(&cuts);
        let mut improved = true;
        while std::mem::take(&mut improved) {
            let runs = (1..stages).flat_map(|length| (1..=stages - length).map(move |first| first..first + length));
            for (run, step) in runs.flat_map(|run| [(run.clone(), -1), (run, 1)]).take(self.budget / stages) {
                self.budget -= stages;
                let mut shifted = cuts.clone();
                shifted[run].iter_mut().for_each(|cut| *cut = cut.saturating_add_signed(step));
                if shifted.is_sorted_by(|a, b| a < b) && self.loads(&shifted) < current {
                    (current, cuts, improved) = (self.loads(&shifted), shifted, true);
                }
            }
        }
        let score = (current.0[0], current.1);
        if score < self.best.0 {
            self.best = (score, cuts);
        }
    }

    /// Tries every end of the next stage that can still beat the best split.
    fn branch(&mut self, cuts: &mut Vec<usize>, loads: &mut [u64], (busiest, squares): Score) {
        let (stage, start) = (cuts.len() - 1, cuts[cuts.len() - 1]);
        if stage == self.placement.stages() {
            self.best = ((busiest, squares), cuts.clone());
            return;
        }
        self.budget = self.budget.saturating_sub(loads.len());
        let unfinished = |rank: &crate::Rank| self.placement.stages_of(*rank).any(|later| later.0 >= stage);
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
