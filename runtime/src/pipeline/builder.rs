//! The settings of a pipeline.

use candle_core::DType;
use girandole_comm::Communicator;
use girandole_schedules::{MaxSlice, Microbatches, Offload, Partition, ScheduleKind};

use super::{Pipeline, Settings, or_abort};
use crate::error::{Error, Result};
use crate::model::{Batch, Model};
use crate::optimizer::{AdamW, LearningRate, Optimizer};
use crate::planning::{Choices, EqualRows};
use crate::storage::{Checkpoint, FolderLock};

/// The settings of a [`Pipeline`]. Every rank must give the same ones, which is checked.
#[must_use]
pub struct PipelineBuilder<'m> {
    pub(super) model: &'m dyn Model,
    pub(super) comm: Communicator,
    pub(super) choices: Choices,
    pub(super) optimizer: Box<dyn Optimizer + 'm>,
    pub(super) settings: Settings,
    pub(super) sample: Option<&'m dyn Batch>,
    pub(super) largest: Option<EqualRows>,
    pub(super) checkpoint: Option<&'m Checkpoint>,
    pub(super) keep: usize,
    pub(super) lock: Option<&'m FolderLock>,
    pub(super) trace: bool,
}

impl<'m> PipelineBuilder<'m> {
    pub(super) fn new(model: &'m dyn Model, comm: Communicator) -> Self {
        Self {
            model,
            comm,
            choices: Choices::default(),
            optimizer: Box::new(AdamW::new(1e-3)),
            settings: Settings { learning_rate: None, clip: None, seed: 0, host_memory: None },
            sample: None,
            largest: None,
            checkpoint: None,
            keep: 2,
            lock: None,
            trace: false,
        }
    }

    /// Replaces all the settings that decide a layout, such as those that [`preview`](crate::preview) was given.
    pub fn choices(self, choices: Choices) -> Self {
        Self { choices, ..self }
    }

    /// The most bytes that one rank's tensors may take. The schedule, the partition, the microbatches and the layers to
    /// recompute are then chosen for the fastest step that fits, unless they are set, and each batch is kept within
    /// it. It needs [`profile_with`](Self::profile_with). [`Pipeline::forecast`] tells what was chosen.
    pub fn memory(self, bytes: impl Into<Option<u64>>) -> Self {
        self.memory_of_ranks(bytes.into())
    }

    /// [`memory`](Self::memory) with a budget for each rank of a replica, or of the job.
    pub fn memory_of_ranks(mut self, bytes: impl IntoIterator<Item = u64>) -> Self {
        self.choices.memory = bytes.into_iter().collect();
        self
    }

    /// What a GPU's rank keeps in the host's memory, as in `"activations,optimizer".parse()?`. By default that is what a
    /// [budget](Self::memory) finds fastest, and otherwise nothing. On the CPU it changes nothing.
    pub fn offload(mut self, offload: Offload) -> Self {
        self.choices.offload = Some(offload);
        self
    }

    /// The most bytes that the ranks of one host may take of its memory together, in place of what it has free.
    pub fn host_memory(mut self, bytes: u64) -> Self {
        self.choices.host_memory = Some(bytes);
        self
    }

    /// The relative speed of each rank of a replica, or of the job. An `Auto` partition gives slower ranks less.
    pub fn speeds(mut self, speeds: impl IntoIterator<Item = f64>) -> Self {
        self.choices.speeds = speeds.into_iter().collect();
        self
    }

    /// On GPUs, takes as each rank's budget what its GPU has free, less a margin, and times GPUs of different kinds for
    /// their speeds. Given budgets and speeds stay. Off by default.
    pub fn fit_devices(mut self, fits: bool) -> Self {
        self.choices.fit_devices = fits;
        self
    }

    /// Lets the planner choose the [replicas](Self::replicas), for a model whose layers and loss state their costs. It
    /// needs [`profile_with`](Self::profile_with). Off by default.
    pub fn choose_replicas(mut self, chooses: bool) -> Self {
        self.choices.choose_replicas = chooses;
        self
    }

    /// The most rows in a training batch, and the longest row: its [length](Batch::row_length), or else the elements
    /// of its first input. A budget leaves room for such a batch. With no budget, this has [`build`](Self::build)
    /// refuse a job that clearly cannot train on its devices, which otherwise the first batch does.
    pub fn largest_batch(self, rows: usize, length: usize) -> Self {
        Self { largest: (rows > 0).then_some(EqualRows { rows, length }), ..self }
    }

    /// The order of work. The default is 1F1B.
    pub fn schedule(mut self, schedule: ScheduleKind) -> Self {
        self.choices.schedule = Some(schedule);
        self
    }

    /// Stages per rank, for schedules that have several. The default for those is 2.
    pub fn chunks(mut self, chunks: impl Into<Option<usize>>) -> Self {
        self.choices.chunks = chunks.into();
        self
    }

    /// The most microbatches that the `Auto` schedule may hold on a rank. The default is the pipeline's depth.
    pub fn max_held(mut self, max_held: impl Into<Option<usize>>) -> Self {
        self.choices.max_held = max_held.into();
        self
    }

    /// How layers are dealt to stages. The default is `Uniform`.
    pub fn partition(mut self, partition: Partition) -> Self {
        self.choices.partition = Some(partition);
        self
    }

    /// A count or a `Vec` of sizes, for one replica's share of a batch. A shorter batch fills the sizes in order, and
    /// for a longer one they repeat. The default is [`Microbatches::Auto`].
    pub fn microbatches(mut self, microbatches: impl Into<Microbatches>) -> Self {
        self.choices.microbatches = microbatches.into();
        self
    }

    /// The most tokens of one row in a microbatch, for a model whose layers [take slices](crate::Layer::slicing). The
    /// default is [`MaxSlice::Auto`].
    pub fn max_slice(mut self, tokens: impl Into<MaxSlice>) -> Self {
        self.choices.max_slice = tokens.into();
        self
    }

    /// Data-parallel copies of the pipeline. Its depth is the job's ranks divided by this. The default is 1.
    pub fn replicas(mut self, replicas: usize) -> Self {
        self.choices.replicas = replicas;
        self
    }

    /// Whether each replica updates only its shard of every weight, and keeps the optimizer's state and the f32 master
    /// for that alone (ZeRO-1). It is on by default, and applies to an [element-wise](crate::OptimizerKind) optimizer.
    /// On the CPU, training gives the same bits either way.
    pub fn share_optimizer(mut self, shares: bool) -> Self {
        self.choices.share_optimizer = shares;
        self
    }

    /// The default is [`AdamW`] with a learning rate of 0.001.
    pub fn optimizer(self, optimizer: impl Optimizer + 'm) -> Self {
        Self { optimizer: Box::new(optimizer), ..self }
    }

    /// Sets the optimizer's learning rate before each step.
    pub fn learning_rate(mut self, learning_rate: LearningRate) -> Self {
        self.settings.learning_rate = Some(learning_rate);
        self
    }

    /// Scales gradients down so that their norm over the whole model is at most this. Off by default.
    pub fn clip(mut self, max_norm: impl Into<Option<f64>>) -> Self {
        self.settings.clip = max_norm.into();
        self
    }

    /// The seed of initial weights and of dropout. The default is 0.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = seed;
        self
    }

    /// The dtype of layers' weights: `F32`, the default, `F64`, or `BF16` with f32 master weights and gradient sums.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.choices.dtype = dtype;
        self
    }

    /// Whether every layer keeps only its input, and runs its forward pass again for its backward pass, or none does.
    /// Off by default.
    pub fn recompute(self, recompute: bool) -> Self {
        let layers = if recompute { self.model.layer_count() } else { 0 };
        self.recompute_layers(0..layers)
    }

    /// [`recompute`](Self::recompute) for these layers alone.
    pub fn recompute_layers(mut self, layers: impl IntoIterator<Item = usize>) -> Self {
        self.choices.recompute_layers = Some(layers.into_iter().collect());
        self
    }

    /// Runs Girandole's layers and AdamW as candle operations, in place of its own kernels. Off by default.
    pub fn force_composed(mut self, composed: bool) -> Self {
        self.choices.force_composed = composed;
        self
    }

    /// A typical batch. A budget and the `Auto` schedule and partition need one. Layers that do not state
    /// their costs are measured on it.
    pub fn profile_with(self, batch: &'m dyn Batch) -> Self {
        Self { sample: Some(batch), ..self }
    }

    /// Takes weights, buffers, optimizer state, the step and the seed from a checkpoint, if there is one.
    pub fn resume(self, checkpoint: impl Into<Option<&'m Checkpoint>>) -> Self {
        Self { checkpoint: checkpoint.into(), ..self }
    }

    /// How many of the run's checkpoints [`Pipeline::save`] keeps in a folder, at least 1. The default is 2.
    pub fn keep(self, keep: usize) -> Self {
        Self { keep, ..self }
    }

    /// The lock of the checkpoint folder, if rank 0's process holds it for the whole run. Otherwise each save takes it.
    pub fn folder_lock(self, lock: impl Into<Option<&'m FolderLock>>) -> Self {
        Self { lock: lock.into(), ..self }
    }

    /// Records actions for [`Pipeline::timeline`]: whole steps, until a rank has 50,000 actions. Off by default.
    pub fn trace(self, trace: bool) -> Self {
        Self { trace, ..self }
    }

    /// Builds this rank's layers and connects it. All ranks call this together.
    ///
    /// # Errors
    ///
    /// [`Error::TooLarge`] comes on every rank, before any weight is allocated, and leaves the job running. So does
    /// [`Error::Foreign`], once the weights are read. Any other error stops the job.
    pub fn build(self) -> Result<Pipeline<'m>> {
        or_abort(&self.comm.clone(), "building the pipeline", || match self.assemble() {
            Err(refusal @ (Error::TooLarge { .. } | Error::Foreign { .. })) => Ok(Err(refusal)),
            built => built.map(Ok),
        })?
    }
}
