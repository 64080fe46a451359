//! The fastest layout within a budget of memory.
//!
//! A *candidate* is a built-in schedule and a way to cut the batch. For each, a local search moves layers between
//! stages, and each rank recomputes the fewest layers with which it fits. Effort is counted in tries, never in time, so
//! the same settings always give the same layout.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use super::rank::{Choice, RankModel};
use super::{Load, ModelMemory};
use crate::balance::{Balancer, local_search};
use crate::search::{Search, fits};
use crate::{Layout, Partition, Placement, Planner, Rank, Result, Schedule, ScheduleKind};

/// The most layers that one local search adds up, and the most actions that one simulates.
const LAYER_BUDGET: usize = 500_000;
const ACTION_BUDGET: usize = 1_000_000;
/// Past this many actions and ranks' layers in one schedule's candidates, it is not tried with fewer microbatches.
const SCHEDULE_BUDGET: usize = 1_000_000;
/// Layouts whose times are within this ratio count as equally fast, and the one that takes less memory is chosen.
const EQUAL_TIME: f64 = 1.005;
/// What moving a few layers may still gain. Candidates further behind the best than this are not tried.
const WITHIN_REACH: f64 = 1.05;
/// The candidates whose partitions are refined by simulation.
const FINALISTS: usize = 4;

/// What a layout has to fit.
pub struct Budget<'a> {
    /// For each rank.
    pub bytes: u64,
    /// The model's tensors.
    pub model: &'a ModelMemory,
    /// The ways to cut a typical batch, with ever more microbatches. There is at least one.
    pub loads: &'a [Load],
    /// The largest microbatch that cannot be cut. It must fit alone, with any recomputation.
    pub largest: &'a Load,
    /// Whether the search chooses the layers to recompute, in place of the planner's.
    pub may_recompute: bool,
}

/// A layout, with one of the ways to cut the batch.
pub struct Fit {
    /// It has the recomputed layers.
    pub layout: Layout,
    /// The index of that way in [`Budget::loads`].
    pub load: usize,
    /// The budget that it needs.
    pub peak: u64,
    /// The simulated time of a step.
    pub time: f64,
}

/// What the search found.
pub struct SearchResult {
    /// The fastest layout that fits or, if none does, the one that needs the least memory.
    pub best: Fit,
    /// The fastest with no budget.
    pub unlimited: Fit,
    /// How many schedules and counts of microbatches it chose among.
    pub candidates: usize,
}

struct Candidate<'a> {
    budget: &'a Budget<'a>,
    /// Its cuts are the given ones, or those that balance the ranks' times.
    layout: Layout,
    load: usize,
    schedule: Schedule,
    /// The schedule of [`Budget::largest`].
    largest: Rc<Schedule>,
    known: RefCell<HashMap<Question, Rc<Choice>>>,
}

/// A budget, a rank, and the first and last cut of each of its stages.
type Question = (u64, Rank, Vec<usize>);

impl Planner {
    /// The fastest layout within a budget. An `Auto` schedule or partition is chosen for it, and all else is kept.
    pub fn within(&self, budget: &Budget) -> Result<SearchResult> {
        let mut candidates: Vec<_> = self.candidates(budget)?.into_iter().map(|c| (c.start(u64::MAX), c)).collect();
        candidates.sort_by(|a, b| a.0.time.total_cmp(&b.0.time));
        let is_open = self.partition == Partition::Auto;

        let mut tried: Vec<(Fit, &Candidate)> = Vec::new();
        let mut fastest = f64::INFINITY;
        for (unlimited, candidate) in &candidates {
            if unlimited.time <= fastest * WITHIN_REACH {
                let fit = if is_open { candidate.balance() } else { candidate.start(budget.bytes) };
                fastest = if fit.peak <= budget.bytes { fastest.min(fit.time) } else { fastest };
                tried.push((fit, candidate));
            }
        }
        let best = if fastest.is_finite() {
            tried.retain(|(fit, _)| fit.peak <= budget.bytes);
            self.finish(tried, budget)?
        } else {
            tried.into_iter().map(|(fit, _)| fit).min_by_key(|fit| fit.peak).expect("there is a candidate")
        };
        let (count, near_fastest) = (candidates.len(), candidates[0].0.time * EQUAL_TIME);
        let unlimited = candidates.into_iter().map(|(fit, _)| fit).filter(|fit| fit.time <= near_fastest);
        Ok(SearchResult {
            best,
            candidates: count,
            unlimited: unlimited.min_by_key(|fit| fit.peak).expect("one is fastest"),
        })
    }

    /// At least one, or else the reason why the last was refused.
    fn candidates<'a>(&self, budget: &'a Budget) -> Result<Vec<Candidate<'a>>> {
        self.check()?;
        let is_open = self.kind == ScheduleKind::Auto;
        let mut kinds = if is_open { ScheduleKind::BUILT_IN.to_vec() } else { Vec::new() };
        // It may be that only `Auto` keeps a cap on held microbatches.
        kinds.extend((!is_open || self.max_held.is_some()).then(|| self.kind.clone()));
        let planners = kinds.into_iter().flat_map(|kind| {
            let mut planner = self.clone();
            planner.kind = kind;
            planner.placements().unwrap_or_default().into_iter().map(move |placement| (planner.clone(), placement))
        });
        let (mut candidates, mut refusal) = (Vec::new(), None);
        let mut balanced: Vec<(Placement, Vec<usize>)> = Vec::new();
        for (planner, placement) in planners {
            if self.partition == Partition::Auto && !balanced.iter().any(|(known, _)| *known == placement) {
                let profile = budget.loads[budget.loads.len() - 1].profile.recomputing(&self.recomputed());
                balanced.push((placement.clone(), Balancer::solve(&profile.layers, &placement).cuts()));
            }
            let cuts = balanced.iter().find(|(known, _)| *known == placement).map(|(_, cuts)| cuts.clone());
            let cuts = cuts.unwrap_or_else(|| planner.given_cuts(&placement));
            let layout =
                |load: &Load| planner.with_cuts(placement.clone(), cuts.clone(), Some(&load.profile), &load.sizes);
            let schedule = |load: &Load| layout(load).schedule(&load.sizes);
            let mut note = |error| refusal = Some(error);
            let Ok(largest) = schedule(budget.largest).map(Rc::new).map_err(&mut note) else { continue };
            let mut effort = 0;
            for (index, load) in budget.loads.iter().enumerate().rev() {
                if effort > SCHEDULE_BUDGET {
                    break;
                }
                let Ok(schedule) = schedule(load).map_err(&mut note) else { continue };
                effort += schedule.order().len() + self.ranks * cuts[cuts.len() - 1];
                let typical = (planner.kind == ScheduleKind::Auto).then(|| (load.sizes.clone(), schedule.clone()));
                let (layout, largest, known) =
                    (Layout { typical, ..layout(load) }, largest.clone(), RefCell::default());
                candidates.push(Candidate { budget, layout, load: index, schedule, largest, known });
            }
        }
        refusal.filter(|_| candidates.is_empty()).map_or(Ok(candidates), Err)
    }

    /// Refines the fastest of the layouts that fit, and takes the best.
    fn finish(&self, mut fitting: Vec<(Fit, &Candidate)>, budget: &Budget) -> Result<Fit> {
        fitting.sort_by(|a, b| a.0.time.total_cmp(&b.0.time));
        if self.partition == Partition::Auto {
            for (fit, candidate) in fitting.iter_mut().take(FINALISTS) {
                *fit = candidate.refine(fit.layout.cuts.clone());
            }
        }
        let fastest = fitting.iter().map(|(fit, _)| fit.time).fold(f64::INFINITY, f64::min);
        fitting.retain(|(fit, _)| fit.time <= fastest * EQUAL_TIME);
        let (best, candidate) = fitting.into_iter().min_by_key(|(fit, _)| fit.peak).expect("the fastest is left");
        if self.kind != ScheduleKind::Auto || best.layout.kind == ScheduleKind::Auto {
            return Ok(best);
        }
        let reordered = candidate.reorder(&best)?;
        Ok(if reordered.peak <= budget.bytes && reordered.time * EQUAL_TIME < best.time { reordered } else { best })
    }
}

impl Candidate<'_> {
    fn choice(&self, bytes: u64, cuts: &[usize], rank: Rank) -> Rc<Choice> {
        let ends = self.layout.placement.stages_of(rank).flat_map(|stage| [cuts[stage.0], cuts[stage.0 + 1]]);
        let choose = || {
            let Budget { model, loads, may_recompute, .. } = *self.budget;
            let fixed = (!may_recompute).then_some(&self.layout.recomputed[..]);
            let choose = |schedule, load| RankModel::new(model, schedule, cuts, load, rank).choose(bytes, fixed);
            let mut choice = choose(&self.schedule, &loads[self.load]);
            choice.peak = choice.peak.max(choose(&self.largest, self.budget.largest).peak);
            Rc::new(choice)
        };
        self.known.borrow_mut().entry((bytes, rank, ends.collect())).or_insert_with(choose).clone()
    }

    fn choices(&self, bytes: u64, cuts: &[usize]) -> impl Iterator<Item = Rc<Choice>> {
        self.layout.placement.each_rank().map(move |rank| self.choice(bytes, cuts, rank))
    }

    fn fit(&self, bytes: u64, cuts: Vec<usize>) -> Fit {
        let (mut recomputed, mut peak) = (vec![false; self.layout.recomputed.len()], 0);
        for choice in self.choices(bytes, &cuts) {
            choice.recomputed.iter().for_each(|&layer| recomputed[layer] = true);
            peak = peak.max(choice.peak);
        }
        let load = &self.budget.loads[self.load];
        let time = self.schedule.makespan(&load.costs(&cuts, &recomputed));
        let costs = load.profile.recomputing(&recomputed).costs(&cuts).sizes(&load.sizes);
        Fit { layout: Layout { cuts, costs, recomputed, ..self.layout.clone() }, load: self.load, peak, time }
    }

    /// How many moves of layers one local search may try.
    fn tries(&self) -> usize {
        LAYER_BUDGET / (self.layout.recomputed.len() * self.budget.loads[self.load].shapes.len().isqrt())
    }

    fn start(&self, bytes: u64) -> Fit {
        self.fit(bytes, self.layout.cuts.clone())
    }

    /// The partition that fits and gives the busiest rank least to do, or else the one that takes the least memory.
    /// That one does not depend on the budget, so the least that a refusal names is sure to do.
    fn balance(&self) -> Fit {
        let (bytes, tries) = (self.budget.bytes, self.tries());
        let is_within = |cuts: &[usize]| self.choices(bytes, cuts).all(|choice| choice.peak <= bytes);
        let mut cuts = self.layout.cuts.clone();
        if !is_within(&cuts) {
            cuts = local_search(cuts, tries, |cuts| descending(self.choices(0, cuts).map(|c| c.peak as f64))).cuts;
        }
        if is_within(&cuts) {
            let score = |cuts: &[usize]| (!is_within(cuts), descending(self.choices(bytes, cuts).map(|c| c.time)));
            cuts = local_search(cuts, tries, score).cuts;
        }
        self.fit(bytes, cuts)
    }

    /// Moves layers while that shortens the simulated step.
    fn refine(&self, cuts: Vec<usize>) -> Fit {
        let bytes = self.budget.bytes;
        let score = |cuts: &[usize]| {
            let Fit { peak, time, .. } = self.fit(bytes, cuts.to_vec());
            (peak > bytes, time)
        };
        self.fit(
            bytes,
            local_search(cuts, self.tries().min(ACTION_BUDGET / self.schedule.order().len().max(1)), score).cuts,
        )
    }

    /// The same partition under the `auto` schedule, holding no more microbatches. Other batches keep the built-in one.
    fn reorder(&self, fit: &Fit) -> Result<Fit> {
        let (Layout { placement, costs, cuts, .. }, sizes) = (&fit.layout, &self.budget.loads[self.load].sizes);
        let held = self.schedule.peak_held(costs);
        let cap = (1..).find(|&cap| fits(held, cap));
        let (schedule, _) = Search::new(placement, sizes.len(), costs, cap)?.run()?;
        let is_largest_alike = self.budget.largest.sizes == *sizes;
        let largest = if is_largest_alike { Rc::new(schedule.clone()) } else { self.largest.clone() };
        let layout = Layout { typical: Some((sizes.clone(), schedule.clone())), ..self.layout.clone() };
        let candidate = Candidate { layout, schedule, largest, known: RefCell::default(), ..*self };
        Ok(candidate.fit(self.budget.bytes, cuts.clone()))
    }
}

/// As a score, this lets a local search make progress when several ranks are the worst.
fn descending(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(|a, b| b.total_cmp(a));
    values
}
