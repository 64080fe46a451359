//! From settings to a layout of the model.

use crate::balance::Balancer;
use crate::costs::check_costs;
use crate::error::{Result, refuse};
use crate::partition::{running_sum, uniform_cuts};
use crate::search::{Search, faster, fits};
use crate::{Cost, Costs, Layout, Partition, Placement, Profile, ScheduleKind, StageId};

/// What is spread over the ranks.
#[derive(Clone, Copy, Debug)]
enum Work {
    Layers(usize),
    PerRank { cost: Cost, hop: f64 },
}

/// The settings that decide a [`Layout`].
#[derive(Clone, Debug)]
pub struct Planner {
    pub(crate) kind: ScheduleKind,
    pub(crate) ranks: usize,
    work: Work,
    chunks: Option<usize>,
    pub(crate) max_held: Option<usize>,
    pub(crate) partition: Partition,
    recomputed: Vec<usize>,
}

impl Planner {
    /// Plans a model of `layer_count` layers over `ranks` ranks.
    pub fn new(kind: ScheduleKind, ranks: usize, layer_count: usize) -> Self {
        let work = Work::Layers(layer_count);
        Self { kind, ranks, work, chunks: None, max_held: None, partition: Partition::Uniform, recomputed: Vec::new() }
    }

    /// Plans for ranks that each spend `cost` on a microbatch, shared equally by their chunks, with a latency of `hop`
    /// between them. It needs no profile and no partition: each stage stands for one layer.
    pub fn without_model(kind: ScheduleKind, ranks: usize, cost: Cost, hop: f64) -> Self {
        Self { work: Work::PerRank { cost, hop }, ..Self::new(kind, ranks, 0) }
    }

    /// Stages per rank. By default 2 where the schedule has several; `Auto` tries 1 and 2.
    #[must_use]
    pub fn chunks(self, chunks: Option<usize>) -> Self {
        Self { chunks, ..self }
    }

    /// A cap on [`Plan::peak_held`](crate::Plan::peak_held). `Auto` searches within it, and takes the number of ranks
    /// by default. Any other schedule is refused if it holds more.
    #[must_use]
    pub fn max_held(self, max_held: Option<usize>) -> Self {
        Self { max_held, ..self }
    }

    /// How the layers are split into stages.
    #[must_use]
    pub fn partition(self, partition: Partition) -> Self {
        Self { partition, ..self }
    }

    /// The layers whose activations are computed again for their backward passes, which counts in their costs.
    #[must_use]
    pub fn recompute(self, layers: impl IntoIterator<Item = usize>) -> Self {
        Self { recomputed: layers.into_iter().collect(), ..self }
    }

    /// Refuses a batch that [`Layout::plan`] would, if the layout were made for `typical` sizes. It does not search.
    pub fn check_batch(&self, typical: &[usize], sizes: &[usize]) -> Result<()> {
        let placement = self.placements()?.swap_remove(0);
        let layout = self.with_cuts(placement.clone(), self.given_cuts(&placement), None, typical);
        if self.kind != ScheduleKind::Auto {
            return layout.schedule(sizes).map(drop);
        }
        self.kind.check_batch(&placement, sizes)?;
        Search::new(&placement, sizes.len(), &layout.costs.for_batch(sizes), self.max_held).map(drop)
    }

    /// Checks the settings, as far as that needs neither a profile nor a batch.
    pub fn check(&self) -> Result<()> {
        self.placements().map(drop)
    }

    /// Whether [`Planner::layout`] needs measured costs: the schedule or the partition is `Auto`.
    pub fn needs_profile(&self) -> bool {
        matches!(self.work, Work::Layers(_)) && (self.kind == ScheduleKind::Auto || self.partition == Partition::Auto)
    }

    /// The placements that suit all settings; at least one.
    pub(crate) fn placements(&self) -> Result<Vec<Placement>> {
        let mut placements = self.kind.placements(self.ranks, self.chunks)?;
        if self.max_held == Some(0) {
            refuse!("max-held", "a rank must be allowed to hold at least 1 microbatch, not 0");
        }
        match self.work {
            Work::PerRank { cost, hop } => check_costs(&[cost], hop)?,
            Work::Layers(layers) => {
                if let Some(layer) = self.recomputed.iter().find(|&&layer| layer >= layers) {
                    refuse!("recompute-layers", "there is no layer {layer}: the model has {layers}, counted from 0");
                }
                let suits = |placement: &Placement| self.partition.check(layers, placement);
                if placements.iter().all(|placement| suits(placement).is_err()) {
                    // The error is clearest for the placement that has as many stages as there are counts.
                    let given = if let Partition::Layers(counts) = &self.partition { counts.len() } else { 0 };
                    suits(placements.iter().find(|placement| placement.stages() == given).unwrap_or(&placements[0]))?;
                }
                placements.retain(|placement| suits(placement).is_ok());
            }
        }
        Ok(placements)
    }

    /// Picks the placement and the partition. `sizes` are the rows of a typical step's microbatches, and may be empty
    /// unless the schedule is `Auto`. The same arguments give the same layout on every machine.
    pub fn layout(&self, profile: Option<&Profile>, sizes: &[usize]) -> Result<Layout> {
        let mut placements = self.placements()?;
        match (profile, self.work) {
            (Some(profile), Work::Layers(layers)) if profile.layers.len() != layers => {
                refuse!("costs", "the profile has {} layers, but the model has {layers}", profile.layers.len())
            }
            (Some(profile), _) => check_costs(&profile.layers, profile.hop)?,
            (None, _) if self.needs_profile() => refuse!("costs", "auto needs a profile of the model's layers"),
            (None, _) => {}
        }
        if self.kind == ScheduleKind::Auto && sizes.is_empty() {
            refuse!("microbatches", "the auto schedule needs the sizes of a typical step's microbatches");
        }
        // Placements with more chunks are usually faster, so they go first: a later one whose lower bound is already
        // slower needs no search. On a tie, the one with fewer chunks is taken.
        let mut best: Option<(Layout, f64)> = None;
        while let Some(placement) = placements.pop() {
            let mut layout = self.lay_out(placement, profile, sizes)?;
            if self.kind != ScheduleKind::Auto {
                return Ok(layout);
            }
            let beaten = |time: f64| best.as_ref().is_some_and(|&(_, fastest)| faster(fastest, time));
            let search = Search::new(&layout.placement, sizes.len(), &layout.costs, self.max_held)?;
            if !beaten(search.lower_bound) {
                let (schedule, makespan) = search.run()?;
                layout.typical = Some((sizes.to_vec(), schedule));
                if !beaten(makespan) {
                    best = Some((layout, makespan));
                }
            }
        }
        Ok(best.expect("the first placement searched is not beaten").0)
    }

    fn lay_out(&self, placement: Placement, profile: Option<&Profile>, sizes: &[usize]) -> Result<Layout> {
        self.kind.check_batch(&placement, sizes)?;
        let cuts = match (self.work, &self.partition, profile) {
            (Work::Layers(_), Partition::Auto, Some(profile)) => {
                self.balance(&placement, &profile.recomputing(&self.recomputed()), sizes)?
            }
            _ => self.given_cuts(&placement),
        };
        Ok(self.with_cuts(placement, cuts, profile, sizes))
    }

    /// The cuts that need no search: those of the counts given, or else uniform ones.
    pub(crate) fn given_cuts(&self, placement: &Placement) -> Vec<usize> {
        match (self.work, &self.partition) {
            (Work::PerRank { .. }, _) => (0..=placement.stages()).collect(),
            (_, Partition::Layers(counts)) => running_sum(counts.iter().copied()),
            (Work::Layers(layers), _) => uniform_cuts(layers, placement.stages()),
        }
    }

    /// For each layer, whether it is recomputed.
    pub(crate) fn recomputed(&self) -> Vec<bool> {
        let Work::Layers(layers) = self.work else { return Vec::new() };
        let mut recomputed = vec![false; layers];
        self.recomputed.iter().for_each(|&layer| recomputed[layer] = true);
        recomputed
    }

    pub(crate) fn with_cuts(
        &self,
        placement: Placement,
        cuts: Vec<usize>,
        profile: Option<&Profile>,
        sizes: &[usize],
    ) -> Layout {
        let recomputed = self.recomputed();
        let costs = match self.work {
            Work::PerRank { cost, hop } => {
                let chunks = |stage| placement.chunks_of(placement.rank_of(StageId(stage))).len();
                let stages = (0..placement.stages()).map(|stage| cost.scaled(1.0 / chunks(stage) as f64));
                Costs::per_stage(stages.collect(), hop)
            }
            Work::Layers(layers) => {
                let guessed = Profile::new(vec![Cost::new(1.0, 1.0, 1.0); layers], 0.0);
                profile.unwrap_or(&guessed).recomputing(&recomputed).costs(&cuts)
            }
        };
        let (kind, costs, max_held) = (self.kind.clone(), costs.sizes(sizes), self.max_held);
        Layout { kind, placement, cuts, costs, max_held, typical: None, recomputed, reductions: Vec::new() }
    }

    /// The cuts of `Partition::Auto`. The `Auto` schedule takes those of the fastest built-in one that fits its cap,
    /// and so starts its search no slower than that.
    fn balance(&self, placement: &Placement, profile: &Profile, sizes: &[usize]) -> Result<Vec<usize>> {
        let balancer = Balancer::solve(&profile.layers, placement);
        if sizes.is_empty() {
            return Ok(balancer.cuts());
        }
        let (cap, sized) = (self.max_held.unwrap_or(self.ranks), Costs::per_stage(Vec::new(), 0.0).sizes(sizes));
        let schedules = self.kind.fixed_schedules(placement, sizes.len())?;
        let candidates = schedules.iter().map(|schedule| {
            let makespan = |cuts: &[usize]| schedule.makespan(&profile.costs(cuts).sizes(sizes));
            let (makespan, cuts) = balancer.fastest(schedule.order().len(), makespan);
            (!fits(schedule.peak_held(&sized), cap), makespan, cuts)
        });
        let best = candidates.min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        Ok(best.map_or_else(|| balancer.cuts(), |(.., cuts)| cuts))
    }
}
