//! One rank's handle on a pipeline.

mod assembly;
mod builder;
mod inference;
mod report;
mod saving;
mod training;
mod update;
mod whole_batch;

use std::collections::BTreeMap;

use candle_core::{DType, Tensor};
use girandole_comm::{Communicator, Group};
use girandole_schedules::{Layout, Timeline};

use self::training::{Accumulated, FirstChecks};
use crate::batching::{BatchSplit, PlanCache, Splitter};
use crate::device::{Allocating, explain};
use crate::error::{Error, Result};
use crate::execution::{Goal, Interpreter, LocalLayers, Outputs};
use crate::gather::gather;
use crate::model::{Batch, Model, PassSettings};
use crate::optimizer::{LearningRate, Optimizer};
use crate::parallel::{GradientSync, Mesh, Ownership};
use crate::planning::{BatchFitter, Forecast};
use crate::storage::Checkpointer;
use crate::telemetry::Timer;

pub use self::builder::PipelineBuilder;
pub use self::inference::Evaluation;
pub use self::report::{Outcome, StepReport};

/// One rank's part of a model, and the means to train it together with the other ranks.
///
/// Methods that take `&mut self` are collective: every rank calls them in the same order, with the same arguments.
/// When one fails part-way, the whole job is stopped, so that no rank waits for it.
pub struct Pipeline<'m> {
    comm: Communicator,
    mesh: Mesh,
    splitter: Splitter,
    layout: Layout,
    plans: PlanCache,
    forecast: Option<Forecast>,
    /// It is there under a budget.
    fitter: Option<BatchFitter<'m>>,
    takes_slices: bool,
    local_layers: LocalLayers<'m>,
    ownership: Ownership,
    gradient_sync: GradientSync,
    optimizer: Box<dyn Optimizer + 'm>,
    settings: Settings,
    steps: u64,
    accumulated: Accumulated,
    unchecked: FirstChecks<'m>,
    checkpointer: Checkpointer<'m>,
    timer: Timer,
}

#[derive(Debug)]
struct Settings {
    learning_rate: Option<LearningRate>,
    clip: Option<f64>,
    seed: u64,
    host_memory: Option<u64>,
}

impl<'m> Pipeline<'m> {
    /// Starts to describe this rank's pipeline.
    pub fn builder(model: &'m dyn Model, comm: Communicator) -> PipelineBuilder<'m> {
        PipelineBuilder::new(model, comm)
    }

    /// The communicator that it was built with.
    pub fn comm(&self) -> &Communicator {
        &self.comm
    }

    /// The model that it was built for.
    pub fn model(&self) -> &'m dyn Model {
        self.local_layers.model
    }

    /// The schedule, and which rank runs which layers.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// What the planner chose, under a [memory budget](PipelineBuilder::memory) or from the costs that layers state.
    pub fn forecast(&self) -> Option<&Forecast> {
        self.forecast.as_ref()
    }

    /// Whether the model takes unpadded rows and all its layers [take slices](crate::Layer::slicing), so that a
    /// prediction can [go on](Batch::earlier_positions) from the one before it.
    pub fn takes_slices(&self) -> bool {
        self.takes_slices
    }

    /// The steps taken since the start of training, skipped ones included.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Copies of the weights and buffers that this rank holds. Where replicas
    /// [divide](PipelineBuilder::share_optimizer) the masters of bf16 weights, these are the bf16 values in f32:
    /// [`trained`](Self::trained) has the masters.
    pub fn weights(&self) -> Result<BTreeMap<String, Tensor>> {
        let held = self.local_layers.parameters.by_name.iter();
        held.map(|(name, parameter)| Ok((name.clone(), parameter.copy()?))).collect()
    }

    /// Whether any rank has been asked to stop, under `LaunchOptions::graceful_stop`. All ranks get the same answer.
    pub fn stop_requested(&mut self) -> Result<bool> {
        Ok(gather::<bool>(&self.comm, &self.comm.stop_requested())?.contains(&true))
    }

    /// For each rank of the job, the share of its time in training calls that it spent waiting.
    pub fn idle_shares(&mut self) -> Result<Vec<f64>> {
        self.timer.idle_shares(&self.comm)
    }

    /// All ranks' training actions and transfers so far. Empty unless [`PipelineBuilder::trace`] was set.
    pub fn timeline(&mut self) -> Result<Timeline> {
        self.timer.timeline(&self.comm, self.mesh.depth)
    }

    /// Runs work that other ranks wait for, and stops the job if it fails.
    fn or_abort<T>(&mut self, activity: &str, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let comm = self.comm.clone();
        or_abort(&comm, activity, || work(self))
    }

    /// For the passes of the next step, or of an evaluation.
    fn pass_settings(&self, training: bool) -> PassSettings {
        PassSettings { training, needs_gradients: false, ..PassSettings::training(self.settings.seed, self.steps + 1) }
    }

    /// Runs the microbatches of `split`. If they end a step, their gradients are summed over ranks meanwhile.
    fn run(
        &mut self,
        batch: &dyn Batch,
        split: &BatchSplit,
        (goal, settings): (Goal, PassSettings),
        ends_step: bool,
    ) -> Result<Outputs> {
        if split.sizes.is_empty() {
            return Ok(Outputs::default());
        }
        let has_backward = matches!(goal, Goal::Train { .. });
        let plan = self.plans.get(&mut self.layout, has_backward, split)?;
        if split.microbatches[0].slice().is_none_or(|slice| slice.start == 0) {
            self.local_layers.row_states.clear();
        }
        let interpreter = Interpreter {
            comm: &self.comm,
            mesh: self.mesh,
            layout: &self.layout,
            local_layers: &self.local_layers,
            batch,
            microbatches: &split.microbatches,
            settings,
            goal,
        };
        self.timer.next_batch();
        interpreter.execute(
            plan,
            settings.training.then_some(&mut self.timer),
            ends_step.then_some(&self.gradient_sync),
        )
    }

    fn wait_for_device(&self) -> Result<()> {
        self.comm.synchronize()?;
        girandole_kernels::note_idle(self.comm.device());
        Ok(())
    }

    /// Adds up each list of scalars over all ranks. This is a step's one read from the device.
    fn totals(&self, lists: &[&[Tensor]]) -> Result<Vec<f64>> {
        let device = self.comm.device();
        // One addition after another, since candle's reductions upload their shapes.
        let add_up = |scalars: &[Tensor]| {
            let mut terms = scalars.iter().map(|scalar| scalar.flatten_all()?.to_dtype(DType::F64));
            terms.try_fold(Tensor::zeros(1, DType::F64, device)?, |sum, term| sum + term?)
        };
        let own = Tensor::cat(&lists.iter().copied().map(add_up).collect::<candle_core::Result<Vec<_>>>()?, 0)?;
        let all = self.comm.all_reduce(&own, &Group::world(self.comm.world_size()))?;
        self.wait_for_device()?;
        Ok(all.to_vec1()?)
    }
}

fn or_abort<T>(comm: &Communicator, activity: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let _span = tracing::info_span!("pipeline", rank = comm.rank(), activity).entered();
    comm.set_activity(activity.into());
    let abort = |error: &Error| drop(comm.abort(&format!("while {activity}: {}", explain(error, Allocating::Weights))));
    let result = work();
    result.as_ref().err().into_iter().filter(|error| !matches!(error, Error::NotWritten { .. })).for_each(abort);
    comm.set_activity(format!("the program's own code, after {activity}"));
    result
}
