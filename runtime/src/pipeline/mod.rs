//! One rank's handle on a pipeline.

mod assembly;
mod builder;
mod inference;
mod saving;
mod training;

use std::collections::BTreeMap;

use candle_core::{DType, Tensor};
use girandole_comm::{Communicator, Group};
use girandole_schedules::{Layout, Timeline};

pub use self::builder::PipelineBuilder;
pub use self::inference::Evaluation;
use self::training::Accumulated;
pub use self::training::{Outcome, StepReport};
use crate::checkpoint::Retention;
use crate::coordinates::Coordinates;
use crate::device::{Allocating, explain};
use crate::directory::Directory;
use crate::divergence::Divergence;
use crate::gather::gather;
use crate::interpreter::{Goal, Interpreter, Outputs};
use crate::parts::Replicas;
use crate::planning::{BatchFitter, Capacity, Sizing};
use crate::plans::Plans;
use crate::reduction::Reducer;
use crate::shard::Shard;
use crate::splitting::{Split, Splitter};
use crate::timing::Timer;
use crate::{Batch, Forecast, LearningRate, Model, Optimizer, Result};

/// One rank's part of a model, and the means to train it together with the other ranks.
///
/// Methods that take `&mut self` are collective: every rank calls them in the same order, with the same arguments.
/// When one fails part-way, the whole job is stopped, so that no rank waits for it.
pub struct Pipeline<'m> {
    comm: Communicator,
    coordinates: Coordinates,
    splitter: Splitter,
    layout: Layout,
    shard: Shard<'m>,
    directory: Directory,
    optimizer: Box<dyn Optimizer + 'm>,
    settings: Settings,
    plans: Plans,
    reducer: Reducer,
    replicas: Replicas,
    /// Both are there under a budget.
    forecast: Option<Forecast>,
    fitter: Option<BatchFitter<'m>>,
    planning_note: Option<(String, String)>,
    /// Until a batch has shown that training can fit.
    unchecked_size: Option<(Capacity, Sizing<'m>)>,
    timer: Timer,
    steps: u64,
    checkpoints: Retention<'m>,
    divergence: Divergence,
    /// The optimizer does not tell its settings, so the ranks have yet to compare its first update.
    optimizer_unchecked: bool,
    accumulated: Accumulated,
}

#[derive(Debug)]
struct Settings {
    learning_rate: Option<LearningRate>,
    clip: Option<f64>,
    seed: u64,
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

    /// For Girandole's own models.
    #[doc(hidden)]
    pub fn continues_rows(&self) -> bool {
        self.shard.model.continues_rows()
    }

    /// The schedule, and which rank runs which layers.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// What the [memory budget](PipelineBuilder::memory) chose, if there is one.
    pub fn forecast(&self) -> Option<&Forecast> {
        self.forecast.as_ref()
    }

    /// The steps taken since the start of training, skipped ones included.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Copies of the weights and buffers that this rank holds. Where replicas were told to
    /// [share](PipelineBuilder::share_optimizer) the masters of bf16 weights, these are the bf16 values in f32.
    pub fn weights(&self) -> Result<BTreeMap<String, Tensor>> {
        let held = self.shard.parameters.by_name.iter();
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
        self.timer.timeline(&self.comm, self.coordinates.depth)
    }

    /// Runs work that other ranks wait for, and stops the job if it fails.
    fn or_abort<T>(&mut self, activity: &str, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let comm = self.comm.clone();
        or_abort(&comm, activity, || work(self))
    }

    /// Runs this replica's share of `batch` through the stages, with no backward pass.
    fn infer(&mut self, batch: &dyn Batch, goal: Goal) -> Result<Outputs> {
        let fitted = self.fitter.as_ref().map(|fitter| fitter.for_inference(&self.splitter, batch)).transpose()?;
        let splitter = fitted.as_ref().unwrap_or(&self.splitter);
        let mut split = match goal {
            Goal::Predict(_) => splitter.in_order(batch.rows(), 0, None),
            _ => splitter.split(self.shard.model, batch, 0),
        }?;
        split.selections.iter_mut().for_each(|selection| selection.earlier_positions = batch.earlier_positions());
        self.run(batch, split, goal, false)
    }

    /// Runs the microbatches of `split`. If they end a step, their gradients are summed over ranks meanwhile.
    fn run(&mut self, batch: &dyn Batch, split: Split, goal: Goal, ends_step: bool) -> Result<Outputs> {
        if split.sizes.is_empty() {
            return Ok(Outputs::default());
        }
        let training = matches!(goal, Goal::Train(_));
        let plan = self.plans.get(&mut self.layout, training, &split.sizes)?;
        let interpreter = Interpreter {
            comm: &self.comm,
            coordinates: self.coordinates,
            layout: &self.layout,
            shard: &self.shard,
            batch,
            selections: &split.selections,
            seed: self.settings.seed,
            step: self.steps + 1,
            goal,
        };
        interpreter.execute(plan, training.then_some(&mut self.timer), ends_step.then_some(&mut self.reducer))
    }

    /// The sums of the tensors' squares, as f64 scalars on the device: one for each dtype among them.
    fn sums_of_squares(&self, tensors: impl Iterator<Item = Tensor>) -> Result<Vec<Tensor>> {
        let mut tensors: Vec<_> = tensors.collect();
        tensors.sort_by_key(|tensor| tensor.dtype().as_str());
        let of_dtype = |tensors: &[Tensor]| self.shard.kernels(tensors[0].dtype()).sum_of_squares(tensors);
        Ok(tensors.chunk_by(|a, b| a.dtype() == b.dtype()).map(of_dtype).collect::<candle_core::Result<_>>()?)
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
    let abort = |error: &_| drop(comm.abort(&format!("while {activity}: {}", explain(error, Allocating::Weights))));
    let result = work().inspect_err(abort);
    comm.set_activity(format!("the program's own code, after {activity}"));
    result
}
