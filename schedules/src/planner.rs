//! From settings to a layout of the model.

use crate::balance::Balancer;
use crate::costs::check_costs;
use crate::error::{Result, refuse};
use crate::limits::PARTS;
use crate::search::{Search, faster, fits};
use crate::{Cost, Costs, Layout, Offload, Partition, Parts, Placement, Profile, ScheduleKind, Slices, StageId};

/// What is spread over the ranks.
#[derive(Clone, Debug)]
enum Work {
    Layers(Parts),
    PerRank { cost: Cost, hop: f64 },
}

/// The settings that decide a [`Layout`].
#[derive(Clone, Debug)]
pub struct Planner {
    pub(crate) kind: ScheduleKind,
    pub(crate) ranks: usize,
    work: Work,
    pub(crate) chunks: Option<usize>,
    pub(crate) max_held: Option<usize>,
    pub(crate) partition: Partition,
    recomputed: Vec<usize>,
    speeds: Vec<f64>,
    pub(crate) offload: Offload,
}

impl Planner {
    /// Plans a model of `layer_count` layers over `ranks` ranks.
    pub fn new(kind: ScheduleKind, ranks: usize, layer_count: usize) -> Self {
        Self::of_parts(kind, ranks, Parts::whole(layer_count))
    }

    /// The same for layers within which a stage may end.
    pub fn of_parts(kind: ScheduleKind, ranks: usize, parts: Parts) -> Self {
        let (partition, recomputed, speeds, offload) = Default::default();
        Self {
            kind,
            ranks,
            work: Work::Layers(parts),
            chunks: None,
            max_held: None,
            partition,
            recomputed,
            speeds,
            offload,
        }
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

    /// What waits in the host's memory. With weights there, an open schedule is `looped-bfs` with many chunks.
    #[must_use]
    pub fn offload(self, offload: Offload) -> Self {
        Self { offload, ..self }
    }

    /// Each rank's relative speed, by which its costs are divided. With none, all are 1.
    #[must_use]
    pub fn speeds(self, speeds: Vec<f64>) -> Self {
        Self { speeds, ..self }
    }

    /// Refuses a batch that [`Layout::plan`] would, if the layout were made for `typical` sizes. It does not search.
    pub fn check_batch(&self, typical: &[usize], sizes: &[usize]) -> Result<()> {
        let (placement, slices) = (self.placements()?.swap_remove(0), &Slices::default());
        let layout = self.with_cuts(placement.clone(), self.given_cuts(&placement)?, None, typical);
        if self.kind != ScheduleKind::Auto {
            return layout.schedule(sizes, slices).map(drop);
        }
        self.kind.check_batch(&placement, sizes, slices)?;
        Search::new(&placement, (sizes.len(), slices), &layout.costs.for_batch(sizes), self.max_held).map(drop)
    }

    /// Checks the settings, as far as that needs neither a profile nor a batch.
    pub fn check(&self) -> Result<()> {
        self.placements().map(drop)
    }

    /// Whether [`Planner::layout`] needs costs: the schedule or the partition is `Auto`.
    pub fn needs_profile(&self) -> bool {
        matches!(self.work, Work::Layers(_)) && (self.kind == ScheduleKind::Auto || self.partition == Partition::Auto)
    }

    /// The placements that suit all settings; at least one.
    pub(crate) fn placements(&self) -> Result<Vec<Placement>> {
        let mut placements = self.kind.placements(self.ranks, self.chunks)?;
        if self.max_held == Some(0) {
            refuse!("max-held", "a rank must be allowed to hold at least 1 microbatch, not 0");
        }
        if !self.speeds.is_empty() && self.speeds.len() != self.ranks {
            refuse!("speeds", "there are {} speeds for {} ranks", self.speeds.len(), self.ranks);
        }
        if let Some(speed) = self.speeds.iter().find(|speed| !(1e-3..=1e3).contains(*speed)) {
            refuse!("speeds", "a speed must be a number from 0.001 to 1000, not {speed}");
        }
        match &self.work {
            Work::PerRank { cost, hop } => check_costs(&[*cost], &[*hop])?,
            Work::Layers(parts) => {
                if parts.count() > PARTS {
                    refuse!("partition", "a model may have at most {} layers and parts of them", PARTS);
                }
                if let Some(layer) = self.recomputed.iter().find(|&&layer| layer >= parts.layers()) {
                    refuse!(
                        "recompute-layers",
                        "there is no layer {layer}: the model has {}, counted from 0",
                        parts.layers()
                    );
                }
                if placements.iter().all(|placement| self.given_cuts(placement).is_err()) {
                    // The error is clearest for the placement that has as many stages as there are counts.
                    let closest =
                        placements.iter().find(|placement| Some(placement.stages()) == self.partition.stages());
                    self.given_cuts(closest.unwrap_or(&placements[0]))?;
                }
                placements.retain(|placement| self.given_cuts(placement).is_ok());
            }
        }
        Ok(placements)
    }

    /// Picks the placement and the partition. `sizes` are the rows of a typical step's microbatches, and may be empty
    /// unless the schedule is `Auto`. The same arguments give the same layout on every machine.
    pub fn layout(&self, profile: Option<&Profile>, sizes: &[usize]) -> Result<Layout> {
        let (mut placements, slices) = (self.placements()?, &Slices::default());
        match (profile, &self.work) {
            (Some(profile), Work::Layers(parts)) if profile.layers.len() != parts.count() => {
                refuse!("costs", "the profile has {} layers, but the model has {}", profile.layers.len(), parts.count())
            }
            (Some(profile), _) => check_costs(&profile.layers, &profile.hops)?,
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
            let search = Search::new(&layout.placement, (sizes.len(), slices), &layout.costs, self.max_held)?;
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
        self.kind.check_batch(&placement, sizes, &Slices::default())?;
        let cuts = match profile {
            Some(profile) if self.needs_profile() && self.partition == Partition::Auto => {
                self.balance(&placement, profile, sizes)?
            }
            _ => self.given_cuts(&placement)?,
        };
        Ok(self.with_cuts(placement, cuts, profile, sizes))
    }

    /// With no model, each stage stands for one layer.
    pub(crate) fn parts_on(&self, placement: &Placement) -> Parts {
        if let Work::Layers(parts) = &self.work { parts.clone() } else { Parts::whole(placement.stages()) }
    }

    /// That of each stage's rank.
    pub(crate) fn speeds_on(&self, placement: &Placement) -> Vec<f64> {
        let of_stage = |stage| self.speeds.get(placement.rank_of(StageId(stage)).0).copied().unwrap_or(1.0);
        (0..placement.stages()).map(of_stage).collect()
    }

    /// The cuts that need no search: those of the counts given, or else uniform ones.
    pub(crate) fn given_cuts(&self, placement: &Placement) -> Result<Vec<usize>> {
        match &self.work {
            Work::PerRank { .. } => Ok((0..=placement.stages()).collect()),
            Work::Layers(parts) => self.partition.cuts(parts, placement),
        }
    }

    /// For each part, whether it is recomputed.
    pub(crate) fn recomputed(&self, parts: &Parts) -> Vec<bool> {
        let mut recomputed = vec![false; parts.count()];
        let layers = self.recomputed.iter().filter(|&&layer| layer < parts.layers());
        layers.for_each(|&layer| recomputed[parts.of_layer(layer)].fill(true));
        recomputed
    }

    pub(crate) fn with_cuts(
        &self,
        placement: Placement,
        cuts: Vec<usize>,
        profile: Option<&Profile>,
        sizes: &[usize],
    ) -> Layout {
        let (parts, speeds) = (self.parts_on(&placement), self.speeds_on(&placement));
        let own = match (&self.work, profile) {
            (Work::PerRank { cost, hop }, _) => {
                let chunks = |stage| placement.chunks_of(placement.rank_of(StageId(stage))).len();
                &Profile::new(
                    (0..placement.stages()).map(|stage| cost.scaled(1.0 / chunks(stage) as f64)).collect(),
                    *hop,
                )
            }
            (_, Some(profile)) => profile,
            (_, None) => {
                let each = |part| 1.0 / parts.of_layer(parts.layer_of(part)).len() as f64;
                &Profile::new((0..parts.count()).map(|part| Cost::new(1.0, 1.0, 1.0).scaled(each(part))).collect(), 0.0)
            }
        };
        let (kind, recomputed, max_held) = (self.kind.clone(), self.recomputed(&parts), self.max_held);
        let costs = Costs::of_mean(own.times(&cuts, &recomputed, &speeds)).sizes(sizes);
        Layout {
            offload: self.offload,
            kind,
            placement,
            parts,
            cuts,
            speeds,
            costs,
            max_held,
            typical: None,
            recomputed,
            reductions: Vec::new(),
        }
    }

    /// The cuts of `Partition::Auto`. The `Auto` schedule takes those of the fastest built-in one that fits its cap,
    /// and so starts its search no slower than that.
    fn balance(&self, placement: &Placement, profile: &Profile, sizes: &[usize]) -> Result<Vec<usize>> {
        let (recomputed, speeds) = (self.recomputed(&self.parts_on(placement)), self.speeds_on(placement));
        let balancer = Balancer::solve(&profile.part_costs(&recomputed), placement, &speeds);
        if sizes.is_empty() {
            return Ok(balancer.cuts());
        }
        let (cap, sized) = (self.max_held.unwrap_or(self.ranks), Costs::per_stage(Vec::new(), 0.0).sizes(sizes));
        let schedules = self.kind.fixed_schedules(placement, (sizes.len(), &Slices::default()))?;
        let candidates = schedules.iter().map(|schedule| {
            let costs = |cuts: &[usize]| Costs::of_mean(profile.times(cuts, &recomputed, &speeds)).sizes(sizes);
            let (makespan, cuts) = balancer.fastest(schedule.order().len(), |cuts| schedule.makespan(&costs(cuts)));
            (!fits(schedule.peak_held(&sized), cap), makespan, cuts)
        });
        let best = candidates.min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        Ok(best.map_or_else(|| balancer.cuts(), |(.., cuts)| cuts))
    }
}
