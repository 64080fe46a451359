//! One schedule and one way to cut the batch, and the search for its partition.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use super::rank::{Choice, RankModel};
use super::{Budget, Fit, Load};
use crate::balance::local_search;
use crate::search::{Search, fits};
use crate::{Costs, Layout, Rank, Result, Schedule};

/// The most parts that one local search adds up, and the most actions that one simulates.
const LAYER_BUDGET: usize = 500_000;
const ACTION_BUDGET: usize = 2_000_000;

pub(super) struct Candidate<'a> {
    pub budget: &'a Budget<'a>,
    /// Its cuts are the given ones, or those that balance the ranks' times.
    pub layout: Layout,
    pub load: usize,
    pub schedule: Rc<Schedule>,
    /// Those of [`Budget::largest`] that it can run, each with its schedule.
    pub largest: Rc<[(&'a Load, Schedule)]>,
    pub known: RefCell<HashMap<Question, Rc<Choice>>>,
}

/// A rank's budget, the rank, and the first and last cut of each of its stages.
type Question = (u64, Rank, Vec<usize>);

impl<'a> Candidate<'a> {
    fn load(&self) -> &Load {
        &self.budget.loads[self.load]
    }

    /// The rank's choice if the largest budget is `bytes`, and its peak as the largest budget that it calls for.
    fn choice(&self, bytes: u64, cuts: &[usize], rank: Rank) -> Rc<Choice> {
        let (own, most) = self.budget.proportion(rank);
        let bytes = (u128::from(bytes) * own / most) as u64;
        let ends = self.layout.placement.stages_of(rank).flat_map(|stage| [cuts[stage.0], cuts[stage.0 + 1]]);
        let choose = || {
            let fixed = (!self.budget.may_recompute).then_some(&self.layout.recomputed[..]);
            let choose = |schedule, load| {
                RankModel::new(self.budget.model, schedule, (&self.layout, cuts), load, rank).choose(bytes, fixed)
            };
            let (choice, mut of_largest) = (choose(&self.schedule, self.load()), None::<u64>);
            for (load, schedule) in self.largest.iter() {
                if of_largest.is_none_or(|least| least > bytes.max(choice.peak)) {
                    of_largest = of_largest.into_iter().chain([choose(schedule, load).peak]).min();
                }
            }
            let peak = (u128::from(choice.peak.max(of_largest.unwrap_or(0))) * most).div_ceil(own);
            Rc::new(Choice { peak: peak.try_into().unwrap_or(u64::MAX), ..choice })
        };
        self.known.borrow_mut().entry((bytes, rank, ends.collect())).or_insert_with(choose).clone()
    }

    fn choices(&self, bytes: u64, cuts: &[usize]) -> impl Iterator<Item = Rc<Choice>> {
        self.layout.placement.each_rank().map(move |rank| self.choice(bytes, cuts, rank))
    }

    /// The recomputed parts, the peak and the time.
    fn measure(&self, bytes: u64, cuts: &[usize]) -> (Vec<bool>, u64, f64) {
        let (mut recomputed, mut peak, mut update) = (vec![false; self.layout.recomputed.len()], 0, 0f64);
        for choice in self.choices(bytes, cuts) {
            choice.recomputed.iter().for_each(|&part| recomputed[part] = true);
            (peak, update) = (peak.max(choice.peak), update.max(choice.update_time));
        }
        let time = self.schedule.makespan(&self.load().costs(&self.layout, cuts, &recomputed)) + update;
        (recomputed, peak, time)
    }

    fn fit(&self, bytes: u64, cuts: Vec<usize>) -> Fit {
        let ((recomputed, peak, time), load) = (self.measure(bytes, &cuts), self.load());
        let costs = Costs::of_mean(load.profile.times(&cuts, &recomputed, &self.layout.speeds)).sizes(&load.sizes);
        Fit { layout: Layout { cuts, costs, recomputed, ..self.layout.clone() }, load: self.load, peak, time }
    }

    /// How many moves of parts one local search may try.
    fn tries(&self) -> usize {
        LAYER_BUDGET / (self.layout.recomputed.len() * self.load().shapes.len().isqrt())
    }

    pub fn start(&self, bytes: u64) -> Fit {
        self.fit(bytes, self.layout.cuts.clone())
    }

    /// The partition that fits and gives the busiest rank least to do, or else the one that takes the least memory.
    /// That one depends only on the budgets' proportions, so the least that a refusal names is sure to do.
    pub fn balance(&self) -> Fit {
        let (bytes, tries) = (self.budget.most(), self.tries());
        let is_within = |cuts: &[usize]| self.choices(bytes, cuts).all(|choice| choice.peak <= bytes);
        let mut cuts = self.layout.cuts.clone();
        if self.choices(u64::MAX, &cuts).all(|choice| choice.peak <= bytes) {
            return self.fit(bytes, cuts);
        }
        if !is_within(&cuts) {
            cuts = local_search(cuts, tries, |cuts| descending(self.choices(0, cuts).map(|c| c.peak as f64))).cuts;
        }
        if is_within(&cuts) {
            let times = |cuts: &[usize]| descending(self.choices(bytes, cuts).map(|c| c.time + c.update_time));
            cuts = local_search(cuts, tries, |cuts| (!is_within(cuts), times(cuts))).cuts;
        }
        self.fit(bytes, cuts)
    }

    /// Moves parts while that shortens the simulated step.
    pub fn refine(&self, cuts: Vec<usize>) -> Fit {
        let (bytes, tries) = (self.budget.most(), self.tries().min(ACTION_BUDGET / self.schedule.order().len().max(1)));
        let score = |cuts: &[usize]| {
            let (_, peak, time) = self.measure(bytes, cuts);
            (peak > bytes, time)
        };
        self.fit(bytes, local_search(cuts, tries, score).cuts)
    }

    /// The same partition under the `auto` schedule, holding no more microbatches. Other batches keep the built-in one.
    pub fn reorder(&self, Fit { layout, .. }: &Fit) -> Result<Fit> {
        let (load, costs) = (self.load(), self.load().costs(layout, &layout.cuts, &layout.recomputed));
        let held = self.schedule.peak_held(&costs);
        let cap = (1..).find(|&cap| fits(held, cap));
        let (schedule, _) = Search::new(&layout.placement, (load.sizes.len(), &load.slices), &costs, cap)?.run()?;
        let reordered = Layout { typical: Some((load.sizes.clone(), schedule.clone())), ..self.layout.clone() };
        let of_largest = |&(load, _): &(&'a Load, _)| Ok((load, reordered.schedule(&load.sizes, &load.slices)?));
        let largest = self.largest.iter().map(of_largest).collect::<Result<_>>()?;
        let candidate =
            Candidate { layout: reordered, schedule: schedule.into(), largest, known: RefCell::default(), ..*self };
        Ok(candidate.fit(self.budget.most(), layout.cuts.clone()))
    }
}

/// As a score, this lets a local search make progress when several ranks are the worst.
fn descending(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(|a, b| b.total_cmp(a));
    values
}
