//! From settings to a layout of the model, and from a layout to plans.

use std::fmt;
use std::ops::Range;

use crate::costs::check_costs;
use crate::error::{Result, refuse};
use crate::generators::{forward_only, generate};
use crate::microbatches::comma_separated;
use crate::search::{Search, faster, fits};
use crate::{Cost, Costs, Partition, Placement, Plan, Profile, Rank, Schedule, ScheduleKind, StageId, limits};

/// What is spread over the ranks.
#[derive(Clone, Copy, Debug)]
enum Work {
    Layers(usize),
    PerRank { cost: Cost, hop: f64 },
}

/// The settings that decide a [`Layout`].
#[derive(Clone, Debug)]
pub struct Planner {
    kind: ScheduleKind,
    ranks: usize,
    work: Work,
    chunks: Option<usize>,
    max_held: Option<usize>,
    partition: Partition,
}

impl Planner {
    /// Plans a model of `layer_count` layers over `ranks` ranks.
    pub fn new(kind: ScheduleKind, ranks: usize, layer_count: usize) -> Self {
        let work = Work::Layers(layer_count);
        Self { kind, ranks, work, chunks: None, max_held: None, partition: Partition::Uniform }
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

    /// A cap on [`Plan::peak_held`]. `Auto` searches within it, and takes the number of ranks by default. Any other
    /// schedule is refused if it holds more.
    #[must_use]
    pub fn max_held(self, max_held: Option<usize>) -> Self {
        Self { max_held, ..self }
    }

    /// How the layers are split into stages.
    #[must_use]
    pub fn partition(self, partition: Partition) -> Self {
        Self { partition, ..self }
    }

    /// Refuses all that can be refused without a profile or a batch.
    pub fn check(&self) -> Result<()> {
        self.placements().map(drop)
    }

    /// Whether [`Planner::layout`] needs measured costs: the schedule or the partition is `Auto`.
    pub fn needs_profile(&self) -> bool {
        matches!(self.work, Work::Layers(_)) && (self.kind == ScheduleKind::Auto || self.partition == Partition::Auto)
    }

    /// The placements that suit all settings; at least one.
    fn placements(&self) -> Result<Vec<Placement>> {
        let mut placements = self.kind.placements(self.ranks, self.chunks)?;
        if self.max_held == Some(0) {
            refuse!("max-held", "a rank must be allowed to hold at least 1 microbatch, not 0");
        }
        match self.work {
            Work::PerRank { cost, hop } => check_costs(&[cost], hop)?,
            Work::Layers(layers) => {
                let suits = |placement: &Placement| self.partition.check(layers, placement);
                if placements.iter().all(|placement| suits(placement).is_err()) {
                    // Counts are best judged against the placement that has as many stages.
                    let counted = |on: &&Placement| matches!(&self.partition, Partition::Layers(counts) if counts.len() == on.stages());
                    suits(placements.iter().find(counted).unwrap_or(&placements[0]))?;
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
        // More chunks usually win, so they go first and their result can spare the others a search. Fewer win ties.
        let mut best: Option<(Layout, f64)> = None;
        while let Some(placement) = placements.pop() {
            let mut layout = self.lay_out(placement, profile, sizes);
            layout.check(sizes)?;
            if self.kind != ScheduleKind::Auto {
                return Ok(layout);
            }
            let beaten = |time: f64| best.as_ref().is_some_and(|&(_, fastest)| faster(fastest, time));
            let search = Search::new(&layout.placement, sizes.len(), &layout.costs, self.max_held)?;
            if !beaten(search.bound) {
                let (schedule, makespan) = search.run()?;
                layout.typical = Some((sizes.to_vec(), schedule));
                if !beaten(makespan) {
                    best = Some((layout, makespan));
                }
            }
        }
        Ok(best.expect("the first placement searched is not beaten").0)
    }

    fn lay_out(&self, placement: Placement, profile: Option<&Profile>, sizes: &[usize]) -> Layout {
        let (cuts, costs) = match self.work {
            Work::PerRank { cost, hop } => {
                let chunks = |stage| placement.chunks_of(placement.rank_of(StageId(stage))).len();
                let stages = (0..placement.stages()).map(|stage| cost.times(1.0 / chunks(stage) as f64));
                ((0..=placement.stages()).collect(), Costs::per_stage(stages.collect(), hop))
            }
            Work::Layers(layers) => {
                let cuts = self.partition.cuts(layers, profile.map_or(&[], |profile| &profile.layers), &placement);
                let stages = cuts.windows(2).map(|cut| match profile {
                    Some(profile) => Cost::sum(&profile.layers[cut[0]..cut[1]]),
                    None => Cost::new(1.0, 1.0, 1.0).times((cut[1] - cut[0]) as f64),
                });
                let costs = Costs::per_stage(stages.collect(), profile.map_or(0.0, |profile| profile.hop));
                (cuts, costs)
            }
        };
        let (kind, costs) = (self.kind.clone(), costs.sizes(sizes));
        Layout { kind, placement, cuts, costs, max_held: self.max_held, typical: None }
    }
}

/// Where each layer lives, and the source of plans for that arrangement.
///
/// `Debug` describes all that its plans depend on, so ranks can compare it. `Display` is a line for users.
#[derive(Clone, Debug)]
pub struct Layout {
    kind: ScheduleKind,
    placement: Placement,
    /// The first layer of each stage, then the number of layers.
    cuts: Vec<usize>,
    costs: Costs,
    max_held: Option<usize>,
    /// The sizes that `Auto` chose this layout for, and what it found, to save searching again.
    typical: Option<(Vec<usize>, Schedule)>,
}

impl Layout {
    /// Where the stages are.
    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    /// The layers of a stage. Panics if there is no such stage.
    pub fn layers(&self, stage: StageId) -> Range<usize> {
        self.cuts[stage.0]..self.cuts[stage.0 + 1]
    }

    /// The directed links that plans of this layout use, sorted.
    pub fn links(&self) -> Vec<(Rank, Rank)> {
        self.placement.links()
    }

    /// The plan that trains on microbatches with these numbers of rows. With no microbatches it has no steps.
    pub fn plan(&self, sizes: &[usize]) -> Result<Plan> {
        self.check(sizes)?;
        let costs = self.costs.for_batch(sizes);
        let schedule = match (&self.kind, self.kind.generator(), &self.typical) {
            (_, Some(generator), _) => generate(generator, &self.placement, sizes.len())?,
            (ScheduleKind::Custom(schedule), ..) => schedule.truncated(sizes.len())?,
            (.., Some((typical, schedule))) if typical == sizes => schedule.clone(),
            _ => Search::new(&self.placement, sizes.len(), &costs, self.max_held)?.run()?.0,
        };
        let (kind, held) = (&self.kind, schedule.peak_held(&costs));
        if let Some(cap) = self.max_held.filter(|&cap| !fits(held, cap)) {
            refuse!("max-held", "the {kind} schedule holds {held:.2} microbatches, over the cap of {cap}: try auto");
        }
        Plan::new(schedule, costs)
    }

    /// The plan that only runs forwards, for evaluation and prediction.
    pub fn forward_plan(&self, microbatches: usize) -> Result<Plan> {
        limits::check_forwards(self.placement.stages(), microbatches)?;
        Plan::new(forward_only(&self.placement, microbatches)?, self.costs.clone().sizes(&[]))
    }

    fn check(&self, sizes: &[usize]) -> Result<()> {
        if let ScheduleKind::Custom(schedule) = &self.kind
            && schedule.microbatches() < sizes.len()
        {
            let (most, asked) = (schedule.microbatches(), sizes.len());
            refuse!("microbatches", "the custom schedule has {most} microbatches, so it cannot run {asked}");
        }
        limits::check_forwards(self.placement.stages(), sizes.len())?;
        limits::check_sizes(sizes)
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ranks, chunks) = (self.placement.ranks(), self.placement.chunks());
        write!(f, "{} on {ranks} rank{}", self.kind, if ranks == 1 { "" } else { "s" })?;
        if chunks > 1 {
            let shape = if self.placement == Placement::v(ranks, chunks) { " in a V" } else { "" };
            write!(f, " of {chunks} chunks{shape}")?;
        }
        write!(f, ", layers per stage {}", comma_separated(self.cuts.windows(2).map(|cut| cut[1] - cut[0])))
    }
}
