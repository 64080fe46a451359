//! The steps by which all ranks turn their settings into one pipeline.

use std::collections::BTreeMap;
use std::ops::Range;

use candle_core::{DType, Var};
use girandole_schedules::{Layout, Rank};

use super::training::{Accumulated, FirstChecks};
use super::{Pipeline, PipelineBuilder};
use crate::batching::PlanCache;
use crate::device;
use crate::error::{Error, Result};
use crate::execution::LocalLayers;
use crate::gather::gather;
use crate::model::{LossKind, Role, Setting};
use crate::optimizer::OptimizerKind;
use crate::parallel::{GradientSync, Mesh, Ownership, zero1};
use crate::parameters::{Host, Parameters, Source};
use crate::planning::{Capacity, Choices, Planned, Planning};
use crate::storage::{Checkpoint, Checkpointer};
use crate::telemetry::Timer;

/// The checkpoint's note that holds `Optimizer::name`.
const OPTIMIZER_NOTE: &str = "girandole.optimizer";

impl<'m> PipelineBuilder<'m> {
    pub(super) fn assemble(mut self) -> Result<Pipeline<'m>> {
        let (comm, model, checkpoint) = (self.comm.clone(), self.model, self.checkpoint);
        let mesh = self.mesh()?;
        self.settings.seed = checkpoint.map_or(self.settings.seed, Checkpoint::seed);
        self.settings.host_memory = self.choices.host_memory;
        self.choices.optimizer = self.optimizer.kind();
        self.choices.can_offload_state = self.optimizer.tensors("").is_some();
        self.agree(mesh)?;

        let (capacity, dtype, composed) = (Capacity::gather(&comm)?, self.choices.dtype, self.choices.force_composed);
        device::prepare(comm.device(), dtype, composed)?;
        let (seed, device, own_capacity) = (self.settings.seed, comm.device(), capacity.of_rank(comm.rank()));
        let source = Source { model, checkpoint, seed, dtype, device, composed, capacity: own_capacity, host: None };
        let (sample, largest, choices, notes) = (self.sample, self.largest, &mut self.choices, Vec::new());
        let mut planning = Planning { comm: &comm, mesh, choices, source, sample, largest, capacity, notes };
        let (Planned { mut layout, forecast, fitter, is_checked, stated }, takes_slices) = planning.plan()?;
        let (mesh, notes) = (Mesh::of(&comm, planning.choices.replicas), std::mem::take(&mut planning.notes));

        // A stage's shares of the last layer are built once.
        let shares = layout.parts().shares();
        let built = |own: Range<usize>| own.start..own.end.min(own.start.max(shares.start) + 1);
        let own = layout.placement().stages_of(mesh.rank).flat_map(|stage| built(layout.parts_of(stage)));
        let link = if layout.offload().is_none() { None } else { girandole_kernels::host_link(device)? };
        let host = link.clone().map(|link| Host { link, offload: layout.offload() });
        let mut local_layers = LocalLayers::build(layout.parts(), own, Source { host: host.as_ref(), ..source })?;
        let ownership = Ownership::gather(&comm, &local_layers.parameters)?;
        let tensors = || ownership.entries.values().map(|entry| entry.usage.clone()).collect();
        let size = (!is_checked).then(|| planning.size_check(stated, (layout.parts(), tensors())));
        let mut checkpointer = Checkpointer::new(self.keep, self.lock, model.chance_loss(), checkpoint);
        checkpointer.notes.extend(self.check_start(&ownership, &local_layers)?.into_iter().chain(notes));

        self.connect(mesh, &layout, &ownership)?;
        let parameters = &mut local_layers.parameters;
        parameters.assign_stages(|name, own| {
            let stays = !device.is_cuda() || own.role == Role::Buffer || (own.role.is_optimized() && mesh.replicas > 1);
            let has_all = |&stage: &_| {
                ownership.entries[name].usage.layers.iter().all(|part| layout.parts_of(stage).contains(part))
            };
            layout.placement().stages_of(mesh.rank).find(has_all).filter(|_| !stays)
        })?;
        let gradient_sync =
            GradientSync::new((&comm, mesh), &ownership, parameters, &layout, self.choices.is_sharded());
        layout.set_reductions(gradient_sync.stages());
        self.start_weights(mesh, &ownership, parameters)?;

        let optimizer = self.optimizer.settings().is_none();
        Ok(Pipeline {
            timer: Timer::start(&comm, self.trace, link)?,
            comm,
            mesh,
            splitter: self.choices.splitter(mesh),
            layout,
            plans: PlanCache::default(),
            forecast,
            fitter,
            takes_slices,
            local_layers,
            ownership,
            gradient_sync,
            optimizer: self.optimizer,
            settings: self.settings,
            steps: checkpoint.map_or(0, Checkpoint::step),
            checkpointer,
            unchecked: FirstChecks { size, optimizer, coupling: true, any_gradient: checkpoint.is_none() },
            accumulated: Accumulated::default(),
        })
    }

    /// Refuses weights, a checkpoint or an optimizer that do not suit the layers. Returns the notes by which a resumed run
    /// does so.
    fn check_start(&self, ownership: &Ownership, local_layers: &LocalLayers) -> Result<BTreeMap<String, String>> {
        let names = || ownership.entries.iter().map(|(name, entry)| (name.as_str(), entry));
        let trained: Vec<_> = names().filter(|(_, entry)| entry.usage.is_optimized).map(|(name, _)| name).collect();
        self.optimizer.check_names(&trained).map_err(|cause| Error::Invalid(cause.to_string()))?;

        let own: Vec<_> = local_layers.iter().map(|(index, layer)| (index, layer.checkpoint_settings())).collect();
        let by_layer: BTreeMap<usize, Vec<Setting>> =
            gather::<Vec<_>>(&self.comm, &own)?.into_iter().flatten().collect();
        let mut settings: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for Setting { name, value, is_fixed } in by_layer.into_values().flatten() {
            let values = settings.entry((name, is_fixed)).or_default();
            if values.last() != Some(&value) {
                values.push(value);
            }
        }
        let optimizer = (!trained.is_empty()).then(|| (OPTIMIZER_NOTE.to_string(), self.optimizer.name()));

        let is_used = |name: &str| ownership.entries.contains_key(name);
        if let Some(checkpoint) = self.checkpoint {
            ownership.base.check(checkpoint)?;
            checkpoint.check_names(is_used)?;
            let mut fixed = settings.iter().filter(|((_, is_fixed), _)| *is_fixed);
            fixed.try_for_each(|((name, _), values)| checkpoint.check_note(name, &values.join(", ")))?;
            if let Some((saved, (_, own))) =
                checkpoint.note(OPTIMIZER_NOTE).zip(optimizer.as_ref()).filter(|(a, (_, b))| a != b)
            {
                let advice =
                    "Start from its export to change the optimizer. If it was only renamed, override Optimizer::name";
                return Err(Error::foreign(
                    checkpoint.path(),
                    format!("its optimizer is {saved}, not {own}. {advice}"),
                ));
            }
        } else if let Some(weights) = self.model.pretrained() {
            weights.check(names().filter(|(_, entry)| entry.is_drawn).map(|(name, _)| name), is_used)?;
        }
        let settings = settings.into_iter().map(|((name, _), values)| (name, values.join(", ")));
        Ok(settings.chain(optimizer).chain(ownership.base.note()).collect())
    }

    fn mesh(&self) -> Result<Mesh> {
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
        if self.optimizer.kind() != OptimizerKind::WholeTensors && self.optimizer.settings().is_none() {
            let reason =
                "an element-wise optimizer must give Optimizer::settings, since no two replicas make one update";
            return Err(Error::Invalid(reason.into()));
        }
        if self.model.loss_kind() == LossKind::WholeBatch && self.model.last_layer_has_loss() {
            return Err(Error::Invalid("a loss over the whole batch takes outputs, so no layer can have it".into()));
        }
        if self.choices.offload.is_some_and(|own| own.optimizer || own.weights) && self.optimizer.tensors("").is_none()
        {
            return Err(Error::Invalid(
                "to offload its state or weights, the optimizer must give Optimizer::tensors".into(),
            ));
        }
        if self.keep == 0 {
            return Err(Error::Invalid("at least 1 checkpoint must be kept".into()));
        }
        Ok(Mesh::of(&self.comm, *replicas))
    }

    fn agree(&self, mesh: Mesh) -> Result<()> {
        let Self { comm, model, choices, settings, largest, .. } = self;
        comm.agree("model", &format!("{} layers {}", model.layer_count(), model.describe()))?;
        let unplanned = Choices { schedule: None, chunks: None, max_held: None, partition: None, ..choices.clone() };
        comm.agree("loss", &format!("{:?}", model.loss_kind()))?;
        comm.agree("settings", &format!("{settings:?} {unplanned:?} {largest:?}"))?;
        comm.agree("checkpoint", &format!("{:?}", self.checkpoint.map(Checkpoint::identity)))?;
        comm.agree("optimizer", &self.optimizer.settings().unwrap_or_default())?;
        let planner = choices.planner(*model, mesh.depth);
        if !choices.choose_replicas {
            planner.check()?;
            choices.budgets(mesh.depth)?;
        }
        Ok(comm.agree("plan", &format!("{planner:?}"))?)
    }

    fn connect(&self, mesh: Mesh, layout: &Layout, ownership: &Ownership) -> Result<()> {
        let (mut links, mut groups) = (Vec::new(), ownership.groups());
        for mesh in (0..mesh.replicas).map(|replica| Mesh { replica, ..mesh }) {
            links.extend(layout.links().into_iter().map(|(from, to)| (mesh.peer(from), mesh.peer(to))));
        }
        groups.extend((0..mesh.depth).map(|rank| mesh.replicas_of(Rank(rank))));
        Ok(self.comm.connect(&links, &groups)?)
    }

    /// Makes all copies equal, divides them among the replicas, and takes the optimizer's state from a checkpoint.
    fn start_weights(&mut self, mesh: Mesh, ownership: &Ownership, parameters: &mut Parameters) -> Result<()> {
        if self.checkpoint.is_none() {
            ownership.broadcast_weights(&self.comm, parameters)?;
        }
        if self.choices.is_sharded() {
            zero1::shard(parameters, mesh, self.optimizer.kind())?;
        }
        let Some(checkpoint) = self.checkpoint else { return Ok(()) };
        for (name, parameter) in parameters.by_name.iter_mut().filter(|(_, own)| own.role.is_optimized()) {
            let saved = checkpoint.optimizer_state(name)?.into_iter();
            let state = saved.map(|(key, tensor)| Ok((key, parameter.own_state(tensor)?))).collect::<Result<_>>()?;
            let (master, own) = (parameter.master.variable(), parameter.own_master()?);
            let weight = if own.shape() == master.shape() { master.clone() } else { Var::from_tensor(&own)? };
            self.optimizer.restore(name, &weight, state)?;
            parameter.park_state(parameters.host.as_ref(), self.optimizer.tensors(name).unwrap_or_default())?;
        }
        Ok(())
    }
}
