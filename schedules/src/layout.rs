//! From a layout of the model to plans.

use std::fmt;
use std::ops::Range;

use crate::error::{Result, refuse};
use crate::generators::forward_only;
use crate::microbatches::comma_separated;
use crate::partition::rounded;
use crate::search::{Search, fits};
use crate::{Costs, Offload, Parts, Placement, Plan, Rank, Schedule, ScheduleKind, Slices, StageId, limits};

/// Where each layer lives, and the source of plans for that arrangement.
///
/// `Debug` describes all that its plans depend on, so ranks can compare it. `Display` is a line for users.
#[derive(Clone, Debug)]
pub struct Layout {
    pub(crate) kind: ScheduleKind,
    pub(crate) placement: Placement,
    pub(crate) parts: Parts,
    /// The first part of each stage, then the number of parts.
    pub(crate) cuts: Vec<usize>,
    /// Of each stage's rank.
    pub(crate) speeds: Vec<f64>,
    /// Of the mean microbatch.
    pub(crate) costs: Costs,
    pub(crate) max_held: Option<usize>,
    /// The sizes that `Auto` chose this layout for, and what it found, to save searching again.
    pub(crate) typical: Option<(Vec<usize>, Schedule)>,
    /// For each part.
    pub(crate) recomputed: Vec<bool>,
    pub(crate) offload: Offload,
    pub(crate) reductions: Vec<Vec<StageId>>,
}

impl Layout {
    /// The schedule. Where the planner chose among the built-in ones, it is the one that it chose.
    pub fn kind(&self) -> &ScheduleKind {
        &self.kind
    }

    /// Where the stages are.
    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    /// The model's layers, and their parts.
    pub fn parts(&self) -> &Parts {
        &self.parts
    }

    /// The parts of a stage. Panics if there is no such stage.
    pub fn parts_of(&self, stage: StageId) -> Range<usize> {
        self.cuts[stage.0]..self.cuts[stage.0 + 1]
    }

    /// The layers of which a stage has any part. Panics if there is no such stage.
    pub fn layers(&self, stage: StageId) -> Range<usize> {
        let own = self.parts_of(stage);
        self.parts.layer_of(own.start)..self.parts.layer_of(own.end - 1) + 1
    }

    /// The layers of each stage, to three decimals.
    pub fn partition(&self) -> Vec<f64> {
        self.cuts.windows(2).map(|cut| rounded(self.parts.position(cut[1]) - self.parts.position(cut[0]))).collect()
    }

    /// For each part, whether its activations are computed again for its backward pass.
    pub fn recomputed_parts(&self) -> &[bool] {
        &self.recomputed
    }

    /// The layers that have any such part, in ascending order.
    pub fn recomputed(&self) -> impl Iterator<Item = usize> {
        (0..self.parts.layers()).filter(|&layer| self.recomputed[self.parts.of_layer(layer)].contains(&true))
    }

    /// What waits in the host's memory.
    pub fn offload(&self) -> Offload {
        self.offload
    }

    /// Has plans sum gradients over ranks. Each entry lists the stages that use some weights, and is reduced once
    /// they have all finished, but not before the entries ahead of it. Replicas must give the same list, and then wait
    /// for each other in one order whatever their microbatches. Panics if there is no such stage.
    pub fn set_reductions(&mut self, reductions: Vec<Vec<StageId>>) {
        assert!(reductions.iter().flatten().all(|stage| stage.0 < self.placement.stages()), "there is no such stage");
        self.reductions = reductions;
    }

    /// The directed links that plans of this layout use, sorted.
    pub fn links(&self) -> Vec<(Rank, Rank)> {
        self.placement.links()
    }

    /// Records the microbatch sizes of a batch. The cap on held microbatches is measured in the largest mean size so
    /// far, so that the smaller and less even microbatches of a short batch still fit it.
    pub fn note_batch(&mut self, sizes: &[usize]) {
        // `Auto` was given its typical batch, and must search alike whichever batches came before.
        if self.kind != ScheduleKind::Auto {
            self.costs.unit = self.costs.for_batch(sizes).unit;
        }
    }

    /// The plan that trains on microbatches with these numbers of rows. With no microbatches it has no steps.
    pub fn plan(&self, sizes: &[usize]) -> Result<Plan> {
        self.sliced_plan(sizes, &Slices::default())
    }

    /// [`plan`](Self::plan) where some microbatches hold slices of rows. The schedule is reordered as those need.
    pub fn sliced_plan(&self, sizes: &[usize], slices: &Slices) -> Result<Plan> {
        Plan::new(self.schedule(sizes, slices)?, self.costs.for_batch(sizes), &self.reductions, self.offload)
    }

    pub(crate) fn schedule(&self, sizes: &[usize], slices: &Slices) -> Result<Schedule> {
        self.kind.check_batch(&self.placement, sizes, slices)?;
        let (costs, batch) = (self.costs.for_batch(sizes), (sizes.len(), slices));
        let schedule = match (&self.kind, &self.typical) {
            (_, Some((typical, schedule))) if typical == sizes && schedule.slices() == slices => schedule.clone(),
            (ScheduleKind::Auto, _) => Search::new(&self.placement, batch, &costs, self.max_held)?.run()?.0,
            (kind, _) => kind.fixed_schedules(&self.placement, batch)?.remove(0),
        };
        let (kind, held) = (&self.kind, schedule.peak_held(&costs));
        if let Some(cap) = self.max_held.filter(|&cap| !fits(held, cap)) {
            refuse!("max-held", "the {kind} schedule holds {held:.2} microbatches, over the cap of {cap}: try auto");
        }
        Ok(schedule)
    }

    /// The plan that only runs forwards, for evaluation and prediction.
    pub fn forward_plan(&self, microbatches: usize, slices: &Slices) -> Result<Plan> {
        slices.check(microbatches)?;
        limits::check_forwards(self.placement.stages(), microbatches)?;
        Plan::new(
            forward_only(&self.placement, (microbatches, slices), self.offload.weights)?,
            self.costs.clone().sizes(&[]),
            &[],
            self.offload,
        )
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ranks, chunks) = (self.placement.ranks(), self.placement.chunks());
        let reordered = if self.kind != ScheduleKind::Auto && self.typical.is_some() { ", reordered," } else { "" };
        write!(f, "{}{reordered} on {ranks} rank{}", self.kind, if ranks == 1 { "" } else { "s" })?;
        if chunks > 1 {
            let shape = if ranks > 1 && self.placement == Placement::v(ranks, chunks) { " in a V" } else { "" };
            write!(f, " of {chunks} chunks{shape}")?;
        }
        write!(f, ", layers per stage {}", comma_separated(self.partition()))
    }
}
