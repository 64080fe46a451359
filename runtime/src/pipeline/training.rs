//! A training step: accumulate, sum over ranks, divide, clip, and apply or skip everywhere.

use std::collections::BTreeMap;
use std::time::Instant;

use candle_core::Tensor;
use serde::{Deserialize, Serialize};

use super::Pipeline;
use crate::error::catching;
use crate::gather::gather;
use crate::interpreter::Goal;
use crate::parameters::Buffers;
use crate::planning::{EqualRows, Round};
use crate::scores::{Names, Scores};
use crate::timing::Work;
use crate::{Batch, Error, Metrics, Result, Role, TimedAction, Update};

/// What a step did. All ranks get the same, except for `seconds`, `actions` and `saved_bytes`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepReport {
    /// The step's number, from 1.
    pub step: u64,
    /// Whether the weights changed.
    pub outcome: Outcome,
    /// The sum of the losses, auxiliary ones included, over their total weight, or 0 if that weight is zero.
    pub loss: f64,
    /// Each metric and auxiliary loss, by name.
    pub metrics: Metrics,
    /// The norm of the gradient of `loss` over the whole model, before clipping.
    pub grad_norm: f64,
    /// Whether the loss is not finite, or so far above that of the run's first step that the weights look ruined.
    /// `docs/checkpoints.md` has the limits. Such a step does not show a checkpoint to be good.
    pub exploded: bool,
    /// The total weight of the losses: for language models, the scored tokens.
    pub weight: f64,
    /// Whether any rank has been asked to stop, under `LaunchOptions::graceful_stop`.
    pub stop_requested: bool,
    /// The wall time of this step's calls on this rank.
    pub seconds: f64,
    /// This rank's actions, in order.
    pub actions: Vec<TimedAction>,
    /// The most bytes that Girandole's own layers held at once on this rank for their backward passes.
    pub saved_bytes: usize,
}

/// Whether a step was applied. A skipped step is skipped on every rank, and leaves weights, buffers and the
/// optimizer as they were.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The optimizer ran.
    Applied,
    /// Skipped: the loss or a gradient was NaN or infinite.
    NotFinite,
    /// Skipped: the losses had no weight.
    NothingScored,
}

/// What this rank has gathered since the last step, beside the gradient sums.
#[derive(Default)]
pub(super) struct Accumulated {
    pub rows: usize,
    /// Whether any of them were this replica's.
    had_rows: bool,
    scores: Scores,
    seconds: f64,
    buffers_before: Option<Buffers>,
}

/// What ranks tell each other of a step, host to host.
#[derive(Serialize, Deserialize)]
struct RankSummary {
    rows: usize,
    names: Names,
    stop: bool,
    without_gradient: Vec<String>,
}

impl Pipeline<'_> {
    /// [`accumulate`](Self::accumulate), then [`step`](Self::step). It is faster than those two calls, since gradients
    /// are summed over ranks as soon as they are final.
    pub fn train_step(&mut self, batch: &dyn Batch) -> Result<StepReport> {
        self.train_on(batch, true)?;
        self.step()
    }

    /// Adds a batch's gradients to those of the next step. Several batches count as one larger batch.
    pub fn accumulate(&mut self, batch: &dyn Batch) -> Result<()> {
        self.train_on(batch, false)
    }

    fn train_on(&mut self, batch: &dyn Batch, ends_step: bool) -> Result<()> {
        self.or_abort("running a batch", |this| {
            let start = Instant::now();
            if this.accumulated.buffers_before.is_none() {
                this.prepare_step(batch)?;
            }
            let mut rounds = this.rounds(batch)?.into_iter().peekable();
            while let Some(Round { split, recomputed }) = rounds.next() {
                this.timer.next_batch();
                this.accumulated.had_rows |= !split.selections.is_empty();
                let outputs = this.run(batch, split, Goal::Train(&recomputed), ends_step && rounds.peek().is_none())?;
                this.accumulated.scores.merge(outputs.scores)?;
            }
            this.accumulated.rows += batch.rows();
            this.accumulated.seconds += start.elapsed().as_secs_f64();
            Ok(())
        })
    }

    /// The optimizer's state is allocated before the first step, so that this one takes as much memory as any.
    fn prepare_step(&mut self, batch: &dyn Batch) -> Result<()> {
        if let Some((capacity, sizing)) = self.unchecked_size.take() {
            let only_rows = EqualRows { rows: batch.rows(), length: 1 };
            let batch = if sizing.model.estimate().is_some() { batch } else { &only_rows };
            capacity.check_training(&self.comm, &sizing, (batch, None), &self.layout)?;
        }
        if let Some(adamw) = self.optimizer.as_adamw() {
            for (name, parameter) in self.shard.parameters.optimized().filter(|(_, held)| held.role == Role::Trainable)
            {
                adamw.allocate(name, &parameter.own_master()?)?;
            }
        }
        self.accumulated.buffers_before = Some(self.shard.parameters.snapshot_buffers(None)?);
        Ok(())
    }

    fn rounds(&mut self, batch: &dyn Batch) -> Result<Vec<Round>> {
        let (model, earlier_rows) = (self.shard.model, self.accumulated.rows);
        if let Some(fitter) = &self.fitter {
            return fitter.for_training(&self.splitter, (batch, earlier_rows), &mut self.layout, &mut self.plans);
        }
        let mut recomputed = vec![false; model.layer_count()];
        self.layout.recomputed().for_each(|layer| recomputed[layer] = true);
        Ok(vec![Round { split: self.splitter.split(model, batch, earlier_rows)?, recomputed }])
    }

    /// Updates the weights from the accumulated gradients.
    pub fn step(&mut self) -> Result<StepReport> {
        self.step_with(|_, _| {})
    }

    /// [`step`](Self::step), which first shows `inspect` the name and the unclipped gradient of each parameter that
    /// this rank is about to update.
    pub fn step_inspecting(&mut self, mut inspect: impl FnMut(&str, Tensor)) -> Result<StepReport> {
        let mut result = Ok(());
        let report = self.step_with(|update, weight| match update.gradient.as_ref().map(|sum| sum / weight) {
            Some(Ok(gradient)) => inspect(update.name, gradient),
            Some(Err(error)) => result = Err(error),
            None => {}
        })?;
        Ok(result.map(|()| report)?)
    }

    fn step_with(&mut self, inspect: impl FnMut(&Update, f64)) -> Result<StepReport> {
        self.or_abort("finishing a step", |this| {
            let start = Instant::now();
            let accumulated = std::mem::take(&mut this.accumulated);
            let mut report = this.reduce(&accumulated)?;
            if report.weight > 0.0 {
                this.divergence.start_from(report.loss);
                let has_overflowed = this.divergence.is_chance(report.loss) && !report.grad_norm.is_normal();
                report.exploded = this.check_explosion(report.loss, has_overflowed);
            }
            if report.outcome == Outcome::Applied {
                this.checkpoints.weights_changed();
                this.apply(&report, accumulated.had_rows, inspect)?;
            } else {
                this.shard.parameters.optimized().for_each(|(_, parameter)| drop(parameter.gradient.take()));
                accumulated.buffers_before.unwrap_or_default().restore()?;
            }
            this.steps = report.step;
            report.seconds = accumulated.seconds + start.elapsed().as_secs_f64();
            this.timer.add_elapsed(report.seconds);
            Ok(report)
        })
    }

    /// Sums gradients over their owners, and the loss and the norm over all ranks.
    fn reduce(&mut self, accumulated: &Accumulated) -> Result<StepReport> {
        let (comm, parameters) = (&self.comm, &self.shard.parameters);
        let own = RankSummary {
            rows: accumulated.rows,
            names: accumulated.scores.names().clone(),
            stop: comm.stop_requested(),
            without_gradient: self.reducer.start_rest(comm, parameters)?,
        };
        let summaries: Vec<RankSummary> = gather(comm, &own)?;
        if let Some(rank) = summaries.iter().position(|summary| summary.rows != summaries[0].rows) {
            let (odd, rows) = (summaries[rank].rows, summaries[0].rows);
            return Err(Error::Invalid(format!("rank {rank} was given {odd} rows, but rank 0 was given {rows}")));
        }
        let names = Names::of_ranks(summaries.iter().map(|summary| &summary.names))?;
        let (weight, mut lists) = (names.weight, accumulated.scores.lists(&names));

        let (mut loss, mut grad_norm, mut outcome) = (0.0, 0.0, Outcome::NothingScored);
        let mut metrics = Metrics::default();
        let unused = if weight > 0.0 { self.unused(&summaries)? } else { Vec::new() };
        self.reducer.finish(parameters, &unused, &mut self.timer)?;
        if weight > 0.0 {
            let led = self.directory.led_by(comm.rank(), parameters).filter_map(|(_, led)| led.gradient.get());
            let squares = self.sums_of_squares(led)?;
            lists.insert(0, &squares);
            let totals = self.totals(&lists)?;
            (loss, metrics) = names.report(&totals[1..]);
            (loss, grad_norm) = (loss / weight, totals[0].sqrt() / weight);
            outcome = if loss.is_finite() && grad_norm.is_finite() { Outcome::Applied } else { Outcome::NotFinite };
        } else if names.is_empty() {
            self.wait_for_device()?;
        } else {
            metrics = names.report(&self.totals(&lists)?).1;
        }
        let (step, stop_requested) = (self.steps + 1, summaries.iter().any(|summary| summary.stop));
        Ok(StepReport {
            step,
            outcome,
            loss,
            metrics,
            grad_norm,
            exploded: false,
            weight,
            stop_requested,
            seconds: 0.0,
            actions: self.timer.read_marks()?,
            saved_bytes: self.shard.saved_bytes.take_peak(),
        })
    }

    /// The sorted names of the optional parameters that got no gradient on any rank. For others, that is an error.
    fn unused<'a>(&self, summaries: &'a [RankSummary]) -> Result<Vec<&'a str>> {
        let entries = &self.directory.entries;
        let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
        summaries
            .iter()
            .flat_map(|summary| &summary.without_gradient)
            .for_each(|name| *counts.entry(name).or_default() += 1);
        counts.retain(|name, count| *count == entries[*name].owners.ranks().len());
        let mut cut: Vec<String> =
            counts.keys().filter(|name| entries[**name].required).map(|&name| name.into()).collect();
        // The last layer without a gradient is where the graph was cut, so it is named first.
        cut.sort_by_key(|name| std::cmp::Reverse(entries[name].usage.layers[0]));
        if cut.is_empty() { Ok(counts.into_keys().collect()) } else { Err(Error::NoGradient(cut)) }
    }

    fn apply(&mut self, report: &StepReport, had_rows: bool, mut inspect: impl FnMut(&Update, f64)) -> Result<()> {
        let start = self.comm.mark()?;
        let clipping = self.settings.clip.map_or(1.0, |clip| (clip / (report.grad_norm + 1e-6)).min(1.0));
        let (parameters, scale) = (&self.shard.parameters, clipping / report.weight);
        let updates: Vec<_> = parameters
            .optimized()
            .map(|(name, held)| Update {
                name,
                weight: held.master.variable(),
                gradient: held.gradient.take(),
                scale,
                step: report.step,
                narrow: held.narrow.as_ref(),
                part: held.part.as_ref(),
                composed: self.shard.composed,
            })
            .collect();
        updates.iter().for_each(|update| inspect(update, report.weight));
        if let Some(schedule) = self.settings.learning_rate {
            self.optimizer.set_learning_rate(schedule.at(report.step));
        }
        catching(|| self.optimizer.step(&updates))?;
        drop(updates);
        match self.optimizer.as_adamw() {
            Some(_) => self.replicas.share_weights(parameters)?,
            None => parameters.optimized().try_for_each(|(_, parameter)| parameter.refresh())?,
        }
        self.timer.add(Work::Optimizer, start, self.comm.mark()?);
        self.directory.average_buffers(&self.comm, parameters, had_rows)?;
        if std::mem::take(&mut self.optimizer_unchecked) { self.compare_copies() } else { Ok(()) }
    }

    /// Fails if the ranks' optimizers have made different updates to their copies of a weight.
    fn compare_copies(&self) -> Result<()> {
        self.comm.synchronize()?;
        let mut own = BTreeMap::new();
        for (name, parameter) in self.shard.parameters.optimized() {
            if self.directory.entries[name].owners.ranks().len() > 1 {
                let squares = self.sums_of_squares([parameter.master.detach()].into_iter())?;
                own.insert(name, squares[0].to_scalar::<f64>()?.to_bits());
            }
        }
        let ranks: Vec<BTreeMap<String, u64>> = gather(&self.comm, &own)?;
        for (rank, (name, bits)) in ranks.iter().enumerate().flat_map(|(rank, all)| all.iter().map(move |x| (rank, x)))
        {
            let leader = self.directory.entries[name].leader;
            if ranks[leader].get(name) != Some(bits) {
                return Err(Error::Invalid(format!(
                    "ranks {leader} and {rank} updated their copies of {name} differently: give all ranks the same \
                     optimizer settings"
                )));
            }
        }
        Ok(())
    }
}
