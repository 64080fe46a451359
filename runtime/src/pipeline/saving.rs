//! Checkpoints and exports, and whether the weights are worth writing.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::Device;
use girandole_comm::Group;

use super::Pipeline;
use crate::checkpoint::{self, RunState};
use crate::gather::gather;
use crate::{Batch, Error, Export, Result, Role, Trained};

impl Pipeline<'_> {
    /// Writes a checkpoint into `folder`, which all ranks must share.
    ///
    /// `notes` come back from [`Checkpoint::note`](crate::Checkpoint::note): keep the position in the data there.
    /// Saving the same step again does nothing. A folder that holds another run's checkpoint is refused.
    ///
    /// This run's checkpoints beyond the newest [`keep`](crate::PipelineBuilder::keep) are removed, once the weights of
    /// a newer one have given a loss that has not [exploded](crate::StepReport::exploded).
    pub fn save(&mut self, folder: impl AsRef<Path>, notes: &[(&str, String)]) -> Result<()> {
        if self.accumulated.rows > 0 {
            return Err(Error::Invalid("a checkpoint cannot hold accumulated gradients: call step first".into()));
        }
        let notes = notes.iter().map(|(key, value)| (key.to_string(), value.clone()));
        let notes = notes.chain(self.divergence.note()).chain(self.planning_note.clone());
        let notes = notes.chain(self.directory.base.note()).collect();
        let saved = RunState { step: self.steps, seed: self.settings.seed, notes };
        self.or_abort("saving a checkpoint", |this| {
            this.comm.synchronize()?;
            let led = this.directory.led_by(this.replicas.writer(), &this.shard.parameters);
            let led = led.filter(|(_, parameter)| parameter.role != Role::Base);
            let ranks = (&this.comm, &this.replicas);
            checkpoint::save(ranks, folder.as_ref(), saved, &mut this.checkpoints, led, &*this.optimizer)
        })
    }

    /// Writes the weights and buffers into `folder`, which all ranks must share, as Hugging Face lays them out: one
    /// safetensors file per rank, with an index. They replace those of an earlier export, and no others.
    pub fn export(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        self.export_with(&Export::new(folder))
    }

    /// [`export`](Self::export), with more files that are replaced together with the weights.
    pub fn export_with(&mut self, export: &Export) -> Result<()> {
        self.or_abort("exporting the weights", |this| {
            this.comm.synchronize()?;
            let led = this.directory.led_by(this.replicas.writer(), &this.shard.parameters);
            let tensors: Vec<_> = led.map(|(name, parameter)| parameter.stored(name)).collect();
            export.write(&this.comm, &this.replicas, tensors)
        })
    }

    /// For Girandole's own models: every weight that is not the base's, on every rank.
    #[doc(hidden)]
    pub fn trained(&mut self) -> Result<Trained> {
        self.or_abort("gathering the trained weights", |this| {
            this.comm.synchronize()?;
            let led = this.directory.led_by(this.replicas.writer(), &this.shard.parameters);
            let led = led.filter(|(_, parameter)| parameter.role != Role::Base);
            let own = led.map(|(name, parameter)| Ok((name, this.replicas.assemble(&parameter.stored(name))?)));
            let own = own.collect::<Result<BTreeMap<_, _>>>()?;
            let (world, mut weights) = (Group::world(this.comm.world_size()), BTreeMap::new());
            for (name, entry) in
                this.directory.entries.iter().filter(|(name, _)| !this.directory.base.0.contains_key(*name))
            {
                let sent = own.get(name).filter(|_| entry.leader == this.comm.rank());
                let weight = this.comm.broadcast(sent, entry.leader, &world)?;
                this.wait_for_device()?;
                weights.insert(name.clone(), weight.to_device(&Device::Cpu)?);
            }
            Ok(Trained { weights, base: this.directory.base.clone(), seed: this.settings.seed })
        })
    }

    /// Whether the present weights give a batch an [exploded](crate::StepReport::exploded) loss, or `None` if nothing
    /// in it is scored. A step's own loss is from before its update, so call this before a save or an export.
    pub fn has_diverged(&mut self, batch: &dyn Batch) -> Result<Option<bool>> {
        let Some(loss) = self.evaluate(batch)?.loss() else { return Ok(None) };
        let has_overflowed =
            self.divergence.is_chance(loss) && self.or_abort("checking the weights", Self::has_huge_weights)?;
        Ok(Some(self.check_explosion(loss, has_overflowed)))
    }

    /// Whether the root mean square of the trained weights, over the whole job, is 100 or more.
    fn has_huge_weights(&mut self) -> Result<bool> {
        let weights = || self.shard.parameters.optimized().map(|(_, parameter)| parameter.master.detach());
        let squares = self.sums_of_squares(weights())?;
        let counts: Vec<f64> = gather(&self.comm, &weights().map(|weight| weight.elem_count()).sum::<usize>())?;
        let squares = self.totals(&[&squares])?[0];
        Ok(squares.is_nan() || squares > 1e4 * counts.iter().sum::<f64>())
    }

    /// Whether the present weights are ruined. If not, their checkpoint is known to be good.
    pub(super) fn check_explosion(&mut self, loss: f64, has_overflowed: bool) -> bool {
        let exploded = has_overflowed || self.divergence.has_exploded(loss);
        if !exploded {
            self.checkpoints.weights_are_good();
        }
        exploded
    }
}
