//! A training step: accumulate, sum over ranks, divide, clip, and apply or skip everywhere.

use std::collections::BTreeMap;
use std::time::Instant;

use candle_core::Tensor;
use serde::{Deserialize, Serialize};

use super::{Outcome, Pipeline, StepReport};
use crate::batching::Round;
use crate::error::{Error, Result};
use crate::execution::Goal;
use crate::gather::gather;
use crate::model::{Batch, LossKind, LossNames, LossSums, Metrics, MicrobatchRows, PassSettings, Role};
use crate::parallel::zero1;
use crate::parameters::{Buffers, Parameters};
use crate::planning::SizeCheck;

/// What only training can show, until it has.
pub(super) struct FirstChecks<'m> {
    /// That it fits the devices.
    pub size: Option<SizeCheck<'m>>,
    /// That optimizers which do not tell their settings make the same update.
    pub optimizer: bool,
    /// That the loss does not couple rows.
    pub coupling: bool,
    /// That a gradient reaches any weight.
    pub any_gradient: bool,
}

/// What this rank has gathered since the last step, beside the gradient sums.
#[derive(Default)]
pub(super) struct Accumulated {
    pub rows: usize,
    /// Whether any of them were this replica's.
    had_rows: bool,
    scores: LossSums,
    seconds: f64,
    buffers_before: Option<Buffers>,
}

/// What ranks tell each other of a step, host to host.
#[derive(Serialize, Deserialize)]
struct RankSummary {
    rows: usize,
    names: LossNames,
    stop: bool,
    inspects: bool,
    without_gradient: Vec<String>,
}

type Inspect<'a> = &'a mut dyn FnMut(&str, Tensor);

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
            let (rounds, settings) = (this.rounds(batch)?, this.pass_settings(true));
            let mut whole_batch = None;
            if this.model().loss_kind() == LossKind::WholeBatch {
                if this.accumulated.rows > 0 {
                    return Err(Error::Invalid(
                        "the loss is over the whole batch, so give all of a step's rows as one".into(),
                    ));
                }
                let splits: Vec<_> = rounds.iter().map(|round| &round.split).collect();
                let loss = whole_batch.insert(this.whole_batch_loss(batch, &splits, settings)?);
                this.accumulated.scores.merge(std::mem::take(&mut loss.scores))?;
            }
            let of_outputs = whole_batch.as_ref().map(|loss| |rows: &MicrobatchRows| loss.gradients_of(rows));
            for (done, Round { split, recomputed }) in (1..).zip(&rounds) {
                this.accumulated.had_rows |= !split.microbatches.is_empty();
                let is_split = split
                    .microbatches
                    .first()
                    .is_some_and(|first| first.rows().len() < this.accumulated.rows + batch.rows());
                let checks_coupling = is_split && std::mem::take(&mut this.unchecked.coupling);
                let goal = Goal::Train { recomputed, output_gradients: of_outputs.as_ref().map(|of| of as _) };
                let settings = PassSettings { checks_coupling, ..settings };
                let outputs = this.run(batch, split, (goal, settings), ends_step && done == rounds.len())?;
                this.accumulated.scores.merge(outputs.scores)?;
            }
            this.accumulated.rows += batch.rows();
            this.accumulated.seconds += start.elapsed().as_secs_f64();
            Ok(())
        })
    }

    /// The optimizer's state is allocated before the first step, so that this one takes as much memory as any.
    fn prepare_step(&mut self, batch: &dyn Batch) -> Result<()> {
        self.unchecked.size.take().map_or(Ok(()), |check| check.run(&self.comm, batch, &self.layout))?;
        let Parameters { by_name, host, .. } = &mut self.local_layers.parameters;
        let is_due = |role| role == Role::Trainable || (role == Role::Optional && host.is_some());
        for (name, parameter) in by_name.iter_mut().filter(|(_, own)| is_due(own.role)) {
            self.optimizer.allocate(name, &parameter.own_master()?)?;
            if host.is_some() {
                parameter.park_state(host.as_ref(), self.optimizer.tensors(name).unwrap_or_default())?;
            }
        }
        let activations = self.forecast.as_ref().map_or(0, |forecast| forecast.hosts[self.mesh.rank.0].activations);
        // With a little more, for the gaps between them.
        host.iter().try_for_each(|host| host.link.keep_free((activations + activations / 16) as usize))?;
        self.accumulated.buffers_before = Some(self.local_layers.parameters.snapshot_buffers(None)?);
        Ok(())
    }

    fn rounds(&mut self, batch: &dyn Batch) -> Result<Vec<Round>> {
        let (model, earlier_rows) = (self.local_layers.model, self.accumulated.rows);
        if let Some(fitter) = &self.fitter {
            return fitter.for_training(&self.splitter, (batch, earlier_rows), &mut self.layout, &mut self.plans);
        }
        let recomputed = self.layout.recomputed_parts().to_vec();
        Ok(vec![Round { split: self.splitter.split(model, batch, earlier_rows)?, recomputed }])
    }

    /// Updates the weights from the accumulated gradients.
    pub fn step(&mut self) -> Result<StepReport> {
        self.step_with(None)
    }

    /// [`step`](Self::step), which first shows `inspect` the name and the unclipped gradient of each parameter that
    /// this rank is about to update.
    pub fn step_inspecting(&mut self, mut inspect: impl FnMut(&str, Tensor)) -> Result<StepReport> {
        self.step_with(Some(&mut inspect))
    }

    fn step_with(&mut self, inspect: Option<Inspect>) -> Result<StepReport> {
        self.or_abort("finishing a step", |this| {
            let start = Instant::now();
            let accumulated = std::mem::take(&mut this.accumulated);
            let (mut report, is_inspected) = this.reduce(&accumulated, inspect.is_some())?;
            if report.weight > 0.0 {
                this.checkpointer.divergence.start_from(report.loss);
                let has_overflowed =
                    this.checkpointer.divergence.is_chance(report.loss) && !report.grad_norm.is_normal();
                report.exploded = this.checkpointer.judge(report.loss, has_overflowed);
            }
            if report.outcome == Outcome::Applied {
                this.checkpointer.weights_will_change(this.comm.rank())?;
                if is_inspected {
                    this.show_gradients(report.weight, inspect)?;
                }
                this.update_weights(&report, accumulated.had_rows)?;
            } else {
                this.local_layers.parameters.optimized().for_each(|(_, parameter)| drop(parameter.gradient.take()));
                accumulated.buffers_before.unwrap_or_default().restore()?;
            }
            this.local_layers.stored_squares.lock().clear();
            this.steps = report.step;
            report.seconds = accumulated.seconds + start.elapsed().as_secs_f64();
            this.timer.add_elapsed(report.seconds);
            Ok(report)
        })
    }

    /// All ranks call this together, since each replica may have only its shard of a sum.
    fn show_gradients(&self, weight: f64, inspect: Option<Inspect>) -> Result<()> {
        zero1::all_gather(&self.comm, self.mesh, &self.local_layers.parameters, |parameter| parameter.gradient.get())?;
        let Some(inspect) = inspect else { return Ok(()) };
        for (name, parameter) in self.local_layers.parameters.optimized() {
            if let Some(sum) = parameter.read_gradient()? {
                inspect(name, (sum / weight)?);
            }
        }
        Ok(())
    }

    /// Sums gradients over their owners, and the loss and the norm over all ranks. Also tells whether any rank `inspects`.
    fn reduce(&mut self, accumulated: &Accumulated, inspects: bool) -> Result<(StepReport, bool)> {
        let (comm, parameters) = (&self.comm, &self.local_layers.parameters);
        let own = RankSummary {
            rows: accumulated.rows,
            names: accumulated.scores.names().clone(),
            stop: comm.stop_requested(),
            without_gradient: self.gradient_sync.start_rest(parameters)?,
            inspects,
        };
        let summaries: Vec<RankSummary> = gather(comm, &own)?;
        if let Some(rank) = summaries.iter().position(|summary| summary.rows != summaries[0].rows) {
            let (odd, rows) = (summaries[rank].rows, summaries[0].rows);
            return Err(Error::Invalid(format!("rank {rank} was given {odd} rows, but rank 0 was given {rows}")));
        }
        let names = LossNames::of_ranks(summaries.iter().map(|summary| &summary.names))?;
        let (weight, mut lists) = (names.weight, accumulated.scores.lists(&names));

        let (mut loss, mut grad_norm, mut outcome) = (0.0, 0.0, Outcome::NothingScored);
        let mut metrics = Metrics::default();
        let unused = if weight > 0.0 { self.unused(&summaries)? } else { Vec::new() };
        self.gradient_sync.finish(&unused, &mut self.timer)?;
        if weight > 0.0 {
            self.unchecked.any_gradient = false;
            let shared = zero1::share_of_gradients(&self.ownership, self.mesh, parameters)?;
            let mut squares = self.local_layers.sums_of_squares(shared.into_iter())?;
            for stage in self.layout.placement().stages_of(self.mesh.rank) {
                squares.extend(self.local_layers.squares_of(stage)?);
            }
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
        let report = StepReport {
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
            saved_bytes: self.local_layers.saved_bytes.take_peak(),
        };
        Ok((report, summaries.iter().any(|summary| summary.inspects)))
    }

    /// The sorted names of the optional parameters that got no gradient on any rank. For others, that is an error,
    /// as it is if a run's first step trains nothing at all.
    fn unused<'a>(&self, summaries: &'a [RankSummary]) -> Result<Vec<&'a str>> {
        let entries = &self.ownership.entries;
        let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
        summaries
            .iter()
            .flat_map(|summary| &summary.without_gradient)
            .for_each(|name| *counts.entry(name).or_default() += 1);
        counts.retain(|name, count| *count == entries[*name].owners.ranks().len());
        let trained = entries.values().filter(|entry| entry.usage.is_optimized).count();
        let trains_nothing = self.unchecked.any_gradient && counts.len() == trained;
        let mut cut: Vec<String> =
            counts.keys().filter(|name| trains_nothing || entries[**name].required).map(|&name| name.into()).collect();
        // The last layer without a gradient is where the graph was cut, so it is named first.
        cut.sort_by_key(|name| std::cmp::Reverse(entries[name].usage.layers[0]));
        if cut.is_empty() { Ok(counts.into_keys().collect()) } else { Err(Error::NoGradient(cut)) }
    }
}
