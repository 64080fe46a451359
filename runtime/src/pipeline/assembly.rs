//! The steps by which all ranks turn their settings into one pipeline.

use candle_core::{DType, Tensor, Var};
use girandole_schedules::{Layout, Rank};

use super::training::Accumulated;
use super::{Pipeline, PipelineBuilder};
use crate::checkpoint::Retention;
use crate::coordinates::Coordinates;
use crate::directory::Directory;
use crate::divergence::Divergence;
use crate::parameters::{Parameters, Source};
use crate::parts::{Replicas, view};
use crate::planning::{Capacity, Measured, Planned, Planning};
use crate::plans::Plans;
use crate::reduction::Reducer;
use crate::shard::Shard;
use crate::timing::Timer;
use crate::{Checkpoint, Choices, Error, Result, device};

impl<'m> PipelineBuilder<'m> {
    pub(super) fn assemble(mut self) -> Result<Pipeline<'m>> {
        let (comm, model, checkpoint) = (self.comm.clone(), self.model, self.checkpoint);
        let coordinates = self.coordinates()?;
        self.settings.seed = checkpoint.map_or(self.settings.seed, Checkpoint::seed);
        self.choices.shares_optimizer &= self.optimizer.as_adamw().is_some();
        self.agree(coordinates)?;

        let (choices, capacity) = (self.choices.clone(), Capacity::gather(&comm)?);
        let (seed, Choices { dtype, composed, .. }) = (self.settings.seed, choices.clone());
        device::prepare(comm.device(), dtype, composed)?;
        let (device, own_capacity) = (comm.device(), capacity.of_rank(comm.rank()));
        let source = Source { model, checkpoint, seed, dtype, device, composed, capacity: own_capacity };
        let (sample, largest) = (self.sample, self.largest);
        let planning = Planning { comm: &comm, coordinates, choices: &choices, source, sample, largest };
        let smallest = (0..comm.world_size()).map(|rank| capacity.of_rank(rank)).fold(u64::MAX, u64::min);
        let sizing = model.estimate().filter(|_| device.is_cuda()).map(|estimate| planning.sizing(estimate));
        self.choices.microbatch_tokens = sizing.and_then(|sizing| sizing.microbatch_tokens(smallest));
        let planning = Planning { choices: &self.choices, ..planning };
        let Planned { mut layout, forecast, fitter, note, is_checked } = planning.plan(&capacity)?;

        let stages = layout.placement().stages_of(coordinates.rank);
        let mut shard = Shard::build(model, stages.flat_map(|stage| layout.layers(stage)), source)?;
        let directory = Directory::gather(&comm, &shard.parameters)?;
        if let Some(adamw) = self.optimizer.as_adamw() {
            let trained = directory.entries.iter().filter(|(_, entry)| entry.usage.is_optimized);
            let checked = adamw.check_groups(&trained.map(|(name, _)| name.as_str()).collect::<Vec<_>>());
            checked.map_err(|cause| Error::Invalid(cause.to_string()))?;
        }
        checkpoint.map_or(Ok(()), |checkpoint| directory.base.check(checkpoint))?;
        let unchecked_size = (!is_checked).then(|| {
            let tensors = || directory.entries.values().map(|entry| entry.usage.clone()).collect();
            let of_tensors = || Box::new(Measured::without_activations(tensors(), model.layer_count())) as _;
            (capacity, planning.sizing(model.estimate().unwrap_or_else(of_tensors)))
        });
        self.connect(coordinates, &layout, &directory)?;
        let (replicas, reducer) = (Replicas::new(&comm, coordinates), Reducer::new(&directory, &layout));
        layout.set_reductions(reducer.stages());
        self.start_weights(&directory, &replicas, &mut shard.parameters)?;

        Ok(Pipeline {
            timer: Timer::start(&comm, self.trace)?,
            comm,
            coordinates,
            splitter: self.choices.splitter(coordinates),
            layout,
            shard,
            directory,
            optimizer_unchecked: self.optimizer.settings().is_none(),
            optimizer: self.optimizer,
            settings: self.settings,
            plans: Plans::default(),
            reducer,
            replicas,
            forecast,
            fitter,
            planning_note: note,
            unchecked_size,
            steps: checkpoint.map_or(0, Checkpoint::step),
            checkpoints: Retention::new(self.keep, self.lock, checkpoint),
            divergence: Divergence::new(model.chance_loss(), checkpoint),
            accumulated: Accumulated::default(),
        })
    }

    fn coordinates(&self) -> Result<Coordinates> {
        let (world, Choices { replicas, dtype, .. }) = (self.comm.world_size(), &self.choices);
        if !world.is_multiple_of(*replicas) {
            return Err(Error::Invalid(format!("{world} ranks cannot form {replicas} replicas of equal depth")));
        }
        if let Some(clip) = self.settings.clip.filter(|clip| clip.is_nan() || *clip <= 0.0) {
            return Err(Error::Invalid(format!("the norm to clip to must be above zero, but it is {clip}")));
        }
        if !matches!(dtype, DType::F32 | DType::F64 | DType::BF16) {
            return Err(Error::Invalid(format!("training in {dtype:?} is not supported: use F32, F64 or BF16")));
        }
        if self.keep == 0 {
            return Err(Error::Invalid("at least 1 checkpoint must be kept".into()));
        }
        let (depth, rank) = (world / replicas, self.comm.rank());
        Ok(Coordinates { rank: Rank(rank % depth), replica: rank / depth, depth, replicas: *replicas })
    }

    fn agree(&self, coordinates: Coordinates) -> Result<()> {
        let Self { comm, model, choices, settings, largest, .. } = self;
        comm.agree("model", &format!("{} layers {}", model.layer_count(), model.describe()))?;
        let unplanned = Choices { schedule: None, chunks: None, max_held: None, partition: None, ..choices.clone() };
        comm.agree("settings", &format!("{settings:?} {unplanned:?} {largest:?}"))?;
        comm.agree("checkpoint", &format!("{:?}", self.checkpoint.map(Checkpoint::identity)))?;
        comm.agree("optimizer", &self.optimizer.settings().unwrap_or_default())?;
        let planner = choices.planner(coordinates.depth, model.layer_count());
        planner.check()?;
        Ok(comm.agree("plan", &format!("{planner:?}"))?)
    }

    fn connect(&self, coordinates: Coordinates, layout: &Layout, directory: &Directory) -> Result<()> {
        let (mut links, mut groups) = (Vec::new(), directory.groups());
        for coordinates in (0..coordinates.replicas).map(|replica| Coordinates { replica, ..coordinates }) {
            links.extend(layout.links().into_iter().map(|(from, to)| (coordinates.peer(from), coordinates.peer(to))));
        }
        groups.extend((0..coordinates.depth).map(|rank| coordinates.replicas_of(Rank(rank))));
        Ok(self.comm.connect(&links, &groups)?)
    }

    /// Makes all copies equal, divides them among the replicas, and takes the optimizer's state from a checkpoint.
    fn start_weights(&mut self, directory: &Directory, replicas: &Replicas, parameters: &mut Parameters) -> Result<()> {
        match self.checkpoint {
            None => directory.broadcast_weights(&self.comm, parameters)?,
            Some(checkpoint) => checkpoint.check_names(|name| directory.entries.contains_key(name))?,
        }
        if self.choices.shares_optimizer {
            replicas.divide(parameters, self.choices.shares_masters)?;
        }
        let Some(checkpoint) = self.checkpoint else { return Ok(()) };
        for (name, parameter) in parameters.optimized() {
            let mut state = checkpoint.optimizer_state(name)?;
            let Some(part) = &parameter.part else {
                self.optimizer.restore(name, parameter.master.variable(), state)?;
                continue;
            };
            let is_whole = |tensor: &&mut Tensor| tensor.shape() == parameter.whole().shape();
            for tensor in state.values_mut().filter(is_whole) {
                *tensor = view(tensor, Some(part))?;
            }
            self.optimizer.restore(name, &Var::from_tensor(&parameter.own_master()?)?, state)?;
        }
        Ok(())
    }
}
