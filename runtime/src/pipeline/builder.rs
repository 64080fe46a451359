//! Settings, and the steps by which all ranks come to one layout.

use std::collections::HashMap;

use candle_core::DType;
use girandole_comm::Communicator;
use girandole_schedules::{Layout, Microbatches, Partition, Planner, Rank, ScheduleKind};

use super::training::Accumulated;
use super::{Pipeline, Settings, or_abort};
use crate::checkpoint::Retention;
use crate::coordinates::Coordinates;
use crate::directory::Directory;
use crate::divergence::Divergence;
use crate::parameters::Source;
use crate::shard::Shard;
use crate::splitting::Splitter;
use crate::timing::Timer;
use crate::{AdamW, Batch, Checkpoint, Error, FolderLock, LearningRate, Model, Optimizer, Result, device, profile};

/// The settings of a [`Pipeline`]. Every rank must give the same ones, which is checked.
#[must_use]
pub struct PipelineBuilder<'m> {
    model: &'m dyn Model,
    comm: Communicator,
    schedule: ScheduleKind,
    chunks: Option<usize>,
    max_held: Option<usize>,
    partition: Partition,
    replicas: usize,
    optimizer: Box<dyn Optimizer + 'm>,
    settings: Settings,
    sample: Option<&'m dyn Batch>,
    checkpoint: Option<&'m Checkpoint>,
    keep: usize,
    lock: Option<&'m FolderLock>,
    trace: bool,
}

impl<'m> PipelineBuilder<'m> {
    pub(super) fn new(model: &'m dyn Model, comm: Communicator) -> Self {
        let microbatches = Microbatches::Auto;
        Self {
            model,
            comm,
            schedule: ScheduleKind::default(),
            chunks: None,
            max_held: None,
            partition: Partition::default(),
            replicas: 1,
            optimizer: Box::new(AdamW::new(1e-3)),
            settings: Settings {
                microbatches,
                learning_rate: None,
                clip: None,
                seed: 0,
                dtype: DType::F32,
                recompute: false,
                composed: false,
            },
            sample: None,
            checkpoint: None,
            keep: 2,
            lock: None,
            trace: false,
        }
    }

    /// The order of work. The default is 1F1B.
    pub fn schedule(self, schedule: ScheduleKind) -> Self {
        Self { schedule, ..self }
    }

    /// Stages per rank, for schedules that have several. The default for those is 2.
    pub fn chunks(self, chunks: impl Into<Option<usize>>) -> Self {
        Self { chunks: chunks.into(), ..self }
    }

    /// The most microbatches that the `Auto` schedule may hold on a rank. The default is the pipeline's depth.
    pub fn max_held(self, max_held: impl Into<Option<usize>>) -> Self {
        Self { max_held: max_held.into(), ..self }
    }

    /// How layers are dealt to stages. The default is `Uniform`.
    pub fn partition(self, partition: Partition) -> Self {
        Self { partition, ..self }
    }

    /// A count or a `Vec` of sizes, for one replica's share of a batch. A shorter batch fills the sizes in order, and
    /// for a longer one they repeat. The default is [`Microbatches::Auto`].
    pub fn microbatches(mut self, microbatches: impl Into<Microbatches>) -> Self {
        self.settings.microbatches = microbatches.into();
        self
    }

    /// Data-parallel copies of the pipeline. Its depth is the job's ranks divided by this. The default is 1.
    pub fn replicas(self, replicas: usize) -> Self {
        Self { replicas, ..self }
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
        self.settings.dtype = dtype;
        self
    }

    /// Keeps only each stage's input, and runs its forward pass again for the backward pass. Off by default.
    pub fn recompute(mut self, recompute: bool) -> Self {
        self.settings.recompute = recompute;
        self
    }

    /// Runs Girandole's layers and AdamW as candle operations, in place of its own kernels. Off by default.
    pub fn force_composed(mut self, composed: bool) -> Self {
        self.settings.composed = composed;
        self
    }

    /// A typical batch. The `Auto` schedule and partition need one, to time the layers on.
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
    pub fn build(self) -> Result<Pipeline<'m>> {
        or_abort(&self.comm.clone(), "building the pipeline", || self.assemble())
    }

    fn assemble(mut self) -> Result<Pipeline<'m>> {
        let (comm, model, checkpoint) = (self.comm.clone(), self.model, self.checkpoint);
        let coordinates = self.coordinates()?;
        let steps = checkpoint.map(Checkpoint::step);
        self.settings.seed = checkpoint.map_or(self.settings.seed, Checkpoint::seed);
        comm.agree("model", &format!("{} layers {}", model.layer_count(), model.describe()))?;
        comm.agree("settings", &format!("{} replicas {:?}", self.replicas, self.settings))?;
        comm.agree("checkpoint", &format!("{:?}", checkpoint.map(Checkpoint::identity)))?;
        comm.agree("optimizer", &self.optimizer.settings().unwrap_or_default())?;

        let Settings { seed, dtype, composed, .. } = self.settings;
        device::prepare(comm.device(), dtype, composed)?;
        let source = Source { model, checkpoint, seed, dtype, device: comm.device(), composed };
        let microbatches = self.settings.microbatches.clone();
        let splitter = Splitter::new(microbatches, &self.schedule, self.max_held.is_some(), coordinates);
        let layout = self.layout(coordinates, &splitter, source)?;
        let mut layers: Vec<_> =
            layout.placement().stages_of(coordinates.rank).flat_map(|stage| layout.layers(stage)).collect();
        layers.sort_unstable();
        let shard = Shard::build(model, layers.into_iter(), source)?;

        let directory = Directory::gather(&comm, &shard.parameters)?;
        let mut links = Vec::new();
        for coordinates in (0..coordinates.replicas).map(|replica| Coordinates { replica, ..coordinates }) {
            links.extend(layout.links().into_iter().map(|(from, to)| (coordinates.peer(from), coordinates.peer(to))));
        }
        comm.connect(&links, &directory.groups())?;
        match checkpoint {
            None => directory.broadcast_weights(&comm, &shard.parameters)?,
            Some(checkpoint) => {
                checkpoint.check_names(|name| directory.entries.contains_key(name))?;
                for (name, parameter) in shard.parameters.optimized() {
                    self.optimizer.restore(name, &parameter.master, checkpoint.optimizer_state(name)?)?;
                }
            }
        }
        Ok(Pipeline {
            timer: Timer::start(&comm, self.trace)?,
            comm,
            coordinates,
            splitter,
            layout,
            shard,
            directory,
            optimizer_unchecked: self.optimizer.settings().is_none(),
            optimizer: self.optimizer,
            settings: self.settings,
            plans: HashMap::new(),
            steps: steps.unwrap_or(0),
            checkpoints: Retention::new(self.keep, self.lock, checkpoint),
            divergence: Divergence::new(model.chance_loss(), checkpoint),
            accumulated: Accumulated::default(),
        })
    }

    fn coordinates(&self) -> Result<Coordinates> {
        let (world, replicas, Settings { clip, dtype, .. }) = (self.comm.world_size(), self.replicas, &self.settings);
        if !world.is_multiple_of(replicas) {
            return Err(Error::Invalid(format!("{world} ranks cannot form {replicas} replicas of equal depth")));
        }
        if let Some(clip) = clip.filter(|clip| clip.is_nan() || *clip <= 0.0) {
            return Err(Error::Invalid(format!("the norm to clip to must be above zero, but it is {clip}")));
        }
        if !matches!(dtype, DType::F32 | DType::F64 | DType::BF16) {
            return Err(Error::Invalid(format!("training in {dtype:?} is not supported: use F32, F64 or BF16")));
        }
        if self.keep == 0 {
            return Err(Error::Invalid("at least 1 checkpoint must be kept".into()));
        }
        let depth = world / replicas;
        Ok(Coordinates { rank: Rank(self.comm.rank() % depth), replica: self.comm.rank() / depth, depth, replicas })
    }

    fn layout(&self, coordinates: Coordinates, splitter: &Splitter, source: Source) -> Result<Layout> {
        let planner = Planner::new(self.schedule.clone(), coordinates.depth, self.model.layer_count())
            .chunks(self.chunks)
            .max_held(self.max_held)
            .partition(self.partition.clone());
        planner.check()?;
        self.comm.agree("plan", &format!("{planner:?}"))?;
        // Every replica plans for the first one's share, which is the largest.
        let split = |sample| splitter.of_first_replica().split(self.model, sample, 0);
        let typical = self.sample.map(split).transpose()?.filter(|split| !split.sizes.is_empty());
        if !planner.needs_profile() {
            let mut layout = planner.layout(None, &[])?;
            layout.note_batch(&typical.map_or_else(|| self.settings.microbatches.cover(0), |split| Ok(split.sizes))?);
            return Ok(layout);
        }
        let Some((sample, typical)) = self.sample.zip(typical) else {
            return Err(Error::Invalid(
                "an Auto schedule or partition needs a batch to time: call profile_with".into(),
            ));
        };
        self.comm.agree("plan", &format!("microbatches {:?}", typical.sizes))?;
        let profile =
            profile::measure(&self.comm, coordinates, source, sample, &typical.of_mean_size(self.model, sample))?;
        Ok(planner.layout(Some(&profile), &typical.sizes)?)
    }
}
