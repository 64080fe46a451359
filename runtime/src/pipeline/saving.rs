//! Checkpoints and exports, and whether the weights are worth writing.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::Device;
use girandole_comm::{Communicator, Group};

use super::Pipeline;
use crate::error::{Error, Result};
use crate::gather::{gather, gather_written};
use crate::model::{Batch, Role};
use crate::parallel::Mesh;
use crate::parameters::Trained;
use crate::planning::hosts;
use crate::storage::{CheckpointEntry, Export, RunState, ShardedWriter};

/// A checkpoint of no more bytes than this takes about as long to write as to begin.
const SMALL_CHECKPOINT: u64 = 32 << 20;

fn writer(comm: &Communicator, mesh: Mesh) -> ShardedWriter<'_> {
    ShardedWriter { comm, replicas: mesh.own_replicas(), replica: mesh.replica }
}

impl Pipeline<'_> {
    /// Writes a checkpoint into `folder`, which all ranks must share.
    ///
    /// `notes` come back from [`Checkpoint::note`](crate::Checkpoint::note): keep the position in the data there.
    /// It also holds the optimizer's name and the layers' [settings](crate::Layer::checkpoint_settings), which a resumed
    /// run must share. Saving the same step again does nothing. A folder that holds another run's checkpoint is refused.
    ///
    /// This run's checkpoints beyond the newest [`keep`](crate::PipelineBuilder::keep) are removed, once the weights of
    /// a newer one have given a loss that has not [exploded](crate::StepReport::exploded). The best of those that were
    /// [rated](Self::rate_checkpoint) stays. After [`Error::NotWritten`] the job can go on, and save again.
    pub fn save(&mut self, folder: impl AsRef<Path>, notes: &[(&str, String)]) -> Result<()> {
        self.begin_save(folder.as_ref(), notes, false)
    }

    /// [`save`](Self::save) in the background: threads write it, from a copy on the host that is made at once on a GPU, and
    /// on the CPU of what is unwritten at the next update. A small checkpoint, and one whose copy does not fit the hosts or a budget, is saved at once.
    ///
    /// Only [`poll_save`](Self::poll_save), [`finish_save`](Self::finish_save) or the next save publishes it, and tells
    /// whether it failed. Until then the checkpoints before it stay.
    pub fn start_save(&mut self, folder: impl AsRef<Path>, notes: &[(&str, String)]) -> Result<()> {
        self.begin_save(folder.as_ref(), notes, true)
    }

    /// The step of the checkpoint that is being saved in the background.
    pub fn saving(&self) -> Option<u64> {
        self.checkpointer.unfinished_step()
    }

    /// Publishes that checkpoint if all its parts are on disk. Call it after each step.
    pub fn poll_save(&mut self) -> Result<()> {
        self.or_abort("saving a checkpoint", |this| this.checkpointer.finish(&this.comm, false))
    }

    /// Waits for its parts, and publishes it. Call it before the pipeline is dropped.
    pub fn finish_save(&mut self) -> Result<()> {
        if self.saving().is_none() {
            return Ok(());
        }
        self.or_abort("saving a checkpoint", |this| this.checkpointer.finish(&this.comm, true))
    }

    fn begin_save(&mut self, folder: &Path, notes: &[(&str, String)], may_copy: bool) -> Result<()> {
        self.finish_save()?;
        if self.accumulated.rows > 0 {
            return Err(Error::Invalid("a checkpoint cannot hold accumulated gradients: call step first".into()));
        }
        let notes = notes.iter().map(|(key, value)| (key.to_string(), value.clone())).collect();
        let saved = RunState { step: self.steps, seed: self.settings.seed, notes };
        self.or_abort("saving a checkpoint", |this| {
            this.comm.synchronize()?;
            // Each tensor goes to the replica that has least to write so far. The first one's buffers count.
            let (mut entries, mut elements) = (Vec::new(), vec![0; this.mesh.replicas]);
            let led = this.ownership.led_by(this.mesh, &this.local_layers.parameters);
            for (name, parameter) in led.filter(|(_, parameter)| !parameter.role.is_base()) {
                let is_optimized = parameter.role.is_optimized();
                let state = if is_optimized { this.optimizer.state(name)? } else { BTreeMap::new() };
                let state = state.into_iter().map(|(key, tensor)| parameter.stored_state(key, tensor)).collect();
                let writer = (0..elements.len()).min_by_key(|&at| elements[at]).filter(|_| is_optimized).unwrap_or(0);
                elements[writer] += parameter.whole().elem_count();
                let mut weight = parameter.stored(name);
                if parameter.role == Role::Buffer {
                    // The next forward pass changes it.
                    weight.own = weight.own.copy()?;
                }
                entries.push(CheckpointEntry { weight, state, writer });
            }
            let own = entries.iter().filter(|entry| entry.writer == this.mesh.replica).map(CheckpointEntry::bytes);
            let copies = may_copy && this.gains_by_copying(own.sum())?;
            this.checkpointer.start(&writer(&this.comm, this.mesh), (folder, saved), entries, copies)?;
            if copies { Ok(()) } else { this.checkpointer.finish(&this.comm, true) }
        })
    }

    /// Whether the job has room to train beside copies of which this rank's has these bytes, and they are not small.
    fn gains_by_copying(&self, bytes: u64) -> Result<bool> {
        let is_large = gather::<u64>(&self.comm, &bytes)?.iter().sum::<u64>() > SMALL_CHECKPOINT;
        let forecast = self.forecast.as_ref().map(|forecast| forecast.ranks[self.mesh.rank.0]);
        let on_host = self.forecast.as_ref().map_or(0, |forecast| forecast.hosts[self.mesh.rank.0].total());
        // Between steps a rank holds only its weights and the optimizer's state.
        let (now, peak) = forecast.map_or((bytes, 2 * bytes), |own| (own.weights + own.optimizer, own.total()));
        let (now, peak, budget) = match self.comm.device().is_cpu() {
            true => (now, peak, self.fitter.as_ref().map(|fitter| fitter.budget(self.mesh.rank))),
            false => (on_host, on_host, None),
        };
        let keeps_budget = !gather(&self.comm, &budget.is_some_and(|budget| peak + bytes > budget))?.contains(&true);
        Ok(is_large && keeps_budget && hosts::have_room(&self.comm, [now, peak + bytes], self.settings.host_memory)?)
    }

    /// Records a loss for the checkpoint of the present step in `folder`. Of all that have a loss by one `measure`, such
    /// as `"validation"`, the one with the least is never removed. All ranks call this together.
    pub fn rate_checkpoint(&mut self, folder: impl AsRef<Path>, measure: &str, loss: f64) -> Result<()> {
        let is_first = self.comm.rank() == 0;
        let rated = if is_first { self.checkpointer.rate(folder.as_ref(), self.steps, measure, loss) } else { Ok(()) };
        gather_written(&self.comm, rated).map(drop)
    }

    /// Writes the weights and buffers into `folder`, which all ranks must share, as Hugging Face lays them out: each
    /// rank writes safetensors files of 5 GB at most, with one index. They replace those of an earlier export, and no others.
    pub fn export(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        self.export_with(&Export::new(folder))
    }

    /// [`export`](Self::export), with more files that are replaced together with the weights.
    pub fn export_with(&mut self, export: &Export) -> Result<()> {
        self.or_abort("exporting the weights", |this| {
            this.comm.synchronize()?;
            let led = this.ownership.led_by(this.mesh, &this.local_layers.parameters);
            let tensors: Vec<_> = led.map(|(name, parameter)| parameter.stored(name)).collect();
            export.write(&writer(&this.comm, this.mesh), tensors)
        })
    }

    /// Every weight and buffer of the model that is not the base's, in master precision, on the host of every rank.
    pub fn trained(&mut self) -> Result<Trained> {
        self.or_abort("gathering the trained weights", |this| {
            this.comm.synchronize()?;
            let led = this.ownership.led_by(this.mesh, &this.local_layers.parameters);
            let led = led.filter(|(_, parameter)| !parameter.role.is_base());
            let own = led
                .map(|(name, parameter)| Ok((name, writer(&this.comm, this.mesh).assemble(&parameter.stored(name))?)));
            let own = own.collect::<Result<BTreeMap<_, _>>>()?;
            let (world, mut weights) = (Group::world(this.comm.world_size()), BTreeMap::new());
            for (name, entry) in
                this.ownership.entries.iter().filter(|(name, _)| !this.ownership.base.0.contains_key(*name))
            {
                let sent = own.get(name).filter(|_| entry.leader == this.comm.rank());
                let weight = this.comm.broadcast(sent, entry.leader, &world)?;
                this.wait_for_device()?;
                weights.insert(name.clone(), weight.to_device(&Device::Cpu)?);
            }
            Ok(Trained { weights, base: this.ownership.base.clone(), seed: this.settings.seed })
        })
    }

    /// Whether the present weights give a batch an [exploded](crate::StepReport::exploded) loss, or `None` if nothing
    /// in it is scored. A step's own loss is from before its update, so call this before a save or an export.
    pub fn has_diverged(&mut self, batch: &dyn Batch) -> Result<Option<bool>> {
        let Some(loss) = self.evaluate(batch)?.loss() else { return Ok(None) };
        let has_overflowed = self.checkpointer.divergence.is_chance(loss)
            && self.or_abort("checking the weights", Self::has_huge_weights)?;
        Ok(Some(self.checkpointer.judge(loss, has_overflowed)))
    }

    /// Whether the root mean square of the trained weights, over the whole job, is 100 or more.
    fn has_huge_weights(&mut self) -> Result<bool> {
        let (mut squares, mut count) = (Vec::new(), 0);
        for (_, own) in self.local_layers.parameters.optimized() {
            squares.extend(self.local_layers.sums_of_squares([own.parking.read(&own.master)?].into_iter())?);
            count += own.master.elem_count();
        }
        let counts: Vec<f64> = gather(&self.comm, &count)?;
        let squares = self.totals(&[&squares])?[0];
        Ok(squares.is_nan() || squares > 1e4 * counts.iter().sum::<f64>())
    }
}
