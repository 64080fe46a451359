//! The fastest layout, within any budget of memory.
//!
//! A *candidate* is a built-in schedule and a way to cut the batch. For each, a local search moves parts between
//! stages, and each rank recomputes the fewest parts with which it fits. Effort is counted in tries, never in time, so
//! the same settings always give the same layout.

use std::cell::RefCell;
use std::rc::Rc;

use super::candidate::Candidate;
use super::{Load, ModelMemory};
use crate::balance::Balancer;
use crate::{Cost, Layout, Partition, Placement, Planner, Profile, Rank, Result, ScheduleKind, limits};

/// Past this many actions and ranks' parts in one schedule's candidates, it is not tried with further loads.
const SCHEDULE_BUDGET: usize = 1_000_000;
/// Layouts whose times are within this ratio count as equally fast, and the one that takes less memory is chosen.
const EQUAL_TIME: f64 = 1.005;
/// What moving a few parts may still gain. Candidates further behind the best than this are not tried.
const WITHIN_REACH: f64 = 1.05;
/// The candidates whose partitions are refined by simulation.
const FINALISTS: usize = 4;
/// Over the square of the ranks, about how many candidates' partitions are searched within a budget.
const SHORTLIST: usize = 8192;
/// Sharing the last layer is tried if it has more than this part of a rank's work.
const HEAVY_LAST_LAYER: f64 = 0.5;

/// What a layout has to fit.
pub struct Budget<'a> {
    /// For each rank. With none, the search keeps to schedules that hold no more microbatches than 1F1B.
    pub bytes: &'a [u64],
    /// The model's tensors.
    pub model: &'a ModelMemory,
    /// The ways to cut a typical batch, in the order in which to try them. There is at least one.
    pub loads: &'a [Load],
    /// The ways to run the largest row alone. One of them must fit, with any recomputation.
    pub largest: &'a [Load],
    /// Whether the search chooses the parts to recompute, in place of the planner's.
    pub may_recompute: bool,
    /// Whether to leave out the last refinements, which take most of the search's time.
    pub is_rough: bool,
}

impl Budget<'_> {
    /// How many of [`loads`](Self::loads) come first because they take least memory.
    pub const SMALLEST_LOADS: usize = 2;

    /// The largest of the ranks' budgets.
    pub fn most(&self) -> u64 {
        self.bytes.iter().copied().max().unwrap_or(u64::MAX)
    }

    /// A rank's budget beside the largest.
    pub(super) fn proportion(&self, rank: Rank) -> (u128, u128) {
        self.bytes.get(rank.0).map_or((1, 1), |&own| (own.max(1).into(), self.most().max(1).into()))
    }
}

/// A layout, with one of the ways to cut the batch.
pub struct Fit {
    /// It has the recomputed parts.
    pub layout: Layout,
    /// The index of that way in [`Budget::loads`].
    pub load: usize,
    /// What it needs [`Budget::most`] to be, if all budgets grow in proportion.
    pub peak: u64,
    /// The simulated time of a step, with the update.
    pub time: f64,
}

/// What the search found.
pub struct SearchResult {
    /// The fastest layout that fits or, if none does, the one that needs the least memory.
    pub best: Fit,
    /// The fastest of the same candidates if memory had no limit.
    pub unlimited: Fit,
    /// How many schedules and counts of microbatches it chose among.
    pub candidates: usize,
}

impl Planner {
    /// The fastest layout within a budget. An `Auto` schedule or partition is chosen for it, and all else is kept.
    pub fn within(&self, budget: &Budget) -> Result<SearchResult> {
        let mut candidates: Vec<_> = self.candidates(budget)?.into_iter().map(|c| (c.start(u64::MAX), c)).collect();
        candidates.sort_by(|a, b| a.0.time.total_cmp(&b.0.time));
        let (is_open, bytes) = (self.partition == Partition::Auto, budget.most());

        let mut tried: Vec<(Fit, &Candidate)> = Vec::new();
        let mut fastest = f64::INFINITY;
        for (unlimited, candidate) in self.shortlist(&candidates, bytes) {
            if unlimited.time <= fastest * WITHIN_REACH {
                let fit = if is_open { candidate.balance() } else { candidate.start(bytes) };
                fastest = if fit.peak <= bytes { fastest.min(fit.time) } else { fastest };
                tried.push((fit, candidate));
            }
        }
        let best = if fastest.is_finite() {
            tried.retain(|(fit, _)| fit.peak <= bytes);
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

    /// The candidates whose partitions are worth a search, in their order. A deep pipeline has time only for those that
    /// start out fastest within the budget, and for those that start out smallest, which are the same under any budget.
    fn shortlist<'c, 'a>(&self, all: &'c [(Fit, Candidate<'a>)], bytes: u64) -> Vec<&'c (Fit, Candidate<'a>)> {
        let count = (SHORTLIST / (self.ranks * self.ranks)).max(FINALISTS);
        if all.len() <= count || bytes == u64::MAX {
            return all.iter().collect();
        }
        let (mut fastest, mut smallest) = (Vec::from_iter(0..all.len()), Vec::from_iter(0..all.len()));
        fastest.sort_by_cached_key(|&index| {
            let Fit { time, peak, .. } = all[index].1.start(bytes);
            (time * (peak as f64 / bytes.max(1) as f64).max(1.0)).to_bits()
        });
        smallest.retain(|&index| all[index].1.load < Budget::SMALLEST_LOADS);
        smallest.sort_by_cached_key(|&index| all[index].1.start(0).peak);
        let chosen = Vec::from_iter(fastest.iter().take(count).chain(smallest.iter().take(count / 2)));
        (0..all.len()).filter(|index| chosen.contains(&index)).map(|index| &all[index]).collect()
    }

    fn kinds(&self, budget: &Budget) -> Vec<ScheduleKind> {
        let is_single = self.ranks == 1 && self.chunks.or(self.partition.stages()).is_none_or(|stages| stages == 1);
        let mut kinds = match self.kind {
            ScheduleKind::Auto if is_single => vec![ScheduleKind::OneFOneB],
            ScheduleKind::Auto if budget.bytes.is_empty() => ScheduleKind::LEAN.to_vec(),
            ScheduleKind::Auto => ScheduleKind::BUILT_IN.to_vec(),
            _ => return vec![self.kind.clone()],
        };
        // It may be that only `Auto` keeps a cap on held microbatches.
        kinds.extend(self.max_held.map(|_| ScheduleKind::Auto));
        kinds
    }

    /// The settings whose placements are tried. Offloaded weights need each chunk's actions to follow one another, and
    /// chunks of which the device holds three.
    fn variants(&self, budget: &Budget) -> Vec<Self> {
        let of_kind = |kind| {
            let mut planner = self.clone();
            planner.kind = kind;
            planner
        };
        let is_open = self.chunks.is_none() && self.partition.stages().is_none() && self.max_held.is_none();
        if !(self.offload.weights && is_open && matches!(self.kind, ScheduleKind::Auto | ScheduleKind::LoopedBfs)) {
            return self.kinds(budget).into_iter().map(of_kind).collect();
        }
        let layers = self.parts_on(&Placement::looped(1, 1)).layers();
        let most = (layers / self.ranks).clamp(1, limits::CHUNKS);
        let mut counts =
            Vec::from_iter([most.div_ceil(8), most.div_ceil(4), most.div_ceil(2), most].map(|n| n.max(4).min(most)));
        counts.dedup();
        counts.into_iter().map(|chunks| of_kind(ScheduleKind::LoopedBfs).chunks(Some(chunks))).collect()
    }

    /// The cuts to start from: the given ones, or balanced ones with the last layer whole and, if it is heavy, shared.
    fn starts(&self, placement: &Placement, profile: &Profile) -> Result<Vec<Vec<usize>>> {
        if self.partition != Partition::Auto {
            return Ok(vec![self.given_cuts(placement)?]);
        }
        let (parts, speeds) = (self.parts_on(placement), self.speeds_on(placement));
        let (costs, unshared) = (profile.part_costs(&self.recomputed(&parts)), parts.unshared_count());
        let last = Cost::sum(&costs[unshared - 1..]);
        // Chunks that come and go must be equal among themselves.
        let each = Placement::looped(placement.stages(), 1);
        let balanced = if self.offload.weights { &each } else { placement };
        let whole = Balancer::solve(&[&costs[..unshared - 1], &[last]].concat(), balanced, &speeds).cuts();
        let mut starts = vec![[&whole[..placement.stages()], &[parts.count()]].concat()];
        if !self.offload.weights
            && unshared < parts.count()
            && last.total() * self.ranks as f64 > HEAVY_LAST_LAYER * Cost::sum(&costs).total()
        {
            starts.push(Balancer::solve(&costs, placement, &speeds).cuts());
        }
        starts.dedup();
        Ok(starts)
    }

    /// At least one, or else the reason why the last was refused.
    fn candidates<'a>(&self, budget: &'a Budget) -> Result<Vec<Candidate<'a>>> {
        self.check()?;
        let planners = self.variants(budget).into_iter().flat_map(|planner| {
            planner.placements().unwrap_or_default().into_iter().map(move |placement| (planner.clone(), placement))
        });
        let (mut candidates, mut refusal) = (Vec::new(), None);
        let mut known: Vec<(Placement, Vec<Vec<usize>>)> = Vec::new();
        for (planner, placement) in planners {
            if !known.iter().any(|(other, _)| *other == placement) {
                known.push((placement.clone(), self.starts(&placement, &budget.loads[0].profile)?));
            }
            let (_, starts) = known.iter().find(|(other, _)| *other == placement).expect("it has just been added");
            let layout = |cuts: &[usize], load: &Load| {
                planner.with_cuts(placement.clone(), cuts.to_vec(), Some(&load.profile), &load.sizes)
            };
            let mut schedule = |load: &Load| {
                layout(&starts[0], load).schedule(&load.sizes, &load.slices).map_err(|error| refusal = Some(error)).ok()
            };
            let largest: Rc<[_]> = budget.largest.iter().filter_map(|load| Some((load, schedule(load)?))).collect();
            let mut effort = 0;
            for (index, load) in budget.loads.iter().enumerate() {
                if largest.is_empty() || effort > SCHEDULE_BUDGET {
                    break;
                }
                let Some(schedule) = schedule(load).map(Rc::new) else { continue };
                for cuts in starts {
                    effort += schedule.order().len() + self.ranks * cuts[cuts.len() - 1];
                    let typical =
                        (planner.kind == ScheduleKind::Auto).then(|| (load.sizes.clone(), (*schedule).clone()));
                    let (layout, schedule, largest) =
                        (Layout { typical, ..layout(cuts, load) }, schedule.clone(), largest.clone());
                    candidates.push(Candidate {
                        budget,
                        layout,
                        load: index,
                        schedule,
                        largest,
                        known: RefCell::default(),
                    });
                }
            }
        }
        refusal.filter(|_| candidates.is_empty()).map_or(Ok(candidates), Err)
    }

    /// Refines the fastest of the layouts that fit, and takes the best.
    fn finish(&self, mut fitting: Vec<(Fit, &Candidate)>, budget: &Budget) -> Result<Fit> {
        fitting.sort_by(|a, b| a.0.time.total_cmp(&b.0.time));
        if self.partition == Partition::Auto && !budget.is_rough {
            for (fit, candidate) in fitting.iter_mut().take(FINALISTS) {
                *fit = candidate.refine(fit.layout.cuts.clone());
            }
        }
        let fastest = fitting.iter().map(|(fit, _)| fit.time).fold(f64::INFINITY, f64::min);
        fitting.retain(|(fit, _)| fit.time <= fastest * EQUAL_TIME);
        let (best, candidate) = fitting.into_iter().min_by_key(|(fit, _)| fit.peak).expect("the fastest is left");
        if self.kind != ScheduleKind::Auto
            || best.layout.kind == ScheduleKind::Auto
            || budget.is_rough
            || self.ranks == 1
            || self.offload.weights
        {
            return Ok(best);
        }
        let reordered = candidate.reorder(&best)?;
        Ok(if reordered.peak <= budget.most() && reordered.time * EQUAL_TIME < best.time { reordered } else { best })
    }
}
