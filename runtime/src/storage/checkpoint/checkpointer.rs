//! A run's checkpoints: writing one so that a kill at any moment leaves a whole one, and judging which are good.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use super::divergence::Divergence;
use super::manifest::{Manifest, Weight, part_name, state_name};
use super::ranking::Ranking;
use super::retention::{Retention, UNFINISHED, clear_unfinished};
use super::{Checkpoint, folder_name};
use crate::error::{Error, Result};
use crate::gather::gather_written;
use crate::storage::files::{publish, sync_folder, unshared};
use crate::storage::{FolderLock, ShardedWriter, Stored, TensorFile};

/// What a checkpoint holds beside tensors.
pub(crate) struct RunState {
    pub step: u64,
    pub seed: u64,
    pub notes: BTreeMap<String, String>,
}

/// A weight or a buffer, and its optimizer state. The state's tensors are named by their keys.
pub(crate) struct CheckpointEntry {
    pub weight: Stored,
    pub state: Vec<Stored>,
    /// The replica that writes them.
    pub writer: usize,
}

/// All that writes or removes checkpoints.
pub(crate) struct Checkpointer<'m> {
    retention: Retention<'m>,
    pub divergence: Divergence,
    /// What the runtime itself notes in each checkpoint.
    pub notes: BTreeMap<String, String>,
}

impl<'m> Checkpointer<'m> {
    pub fn new(keep: usize, lock: Option<&'m FolderLock>, chance: Option<f64>, resumed: Option<&Checkpoint>) -> Self {
        let (retention, divergence) = (Retention::new(keep, lock, resumed), Divergence::new(chance, resumed));
        Self { retention, divergence, notes: BTreeMap::new() }
    }

    /// Whether the weights that gave this loss are ruined. If not, their checkpoint is good, and older ones may go.
    pub fn judge(&mut self, loss: f64, has_overflowed: bool) -> bool {
        let exploded = has_overflowed || self.divergence.has_exploded(loss);
        if !exploded {
            self.retention.weights_are_good();
        }
        exploded
    }

    pub fn weights_changed(&mut self) {
        self.retention.weights_changed();
    }

    /// All ranks call this together, each with the entries that its replicas answer for.
    pub fn save(
        &mut self,
        writer: &ShardedWriter,
        folder: &Path,
        state: RunState,
        entries: Vec<CheckpointEntry>,
    ) -> Result<()> {
        let (comm, unfinished, is_first) = (writer.comm, folder.join(UNFINISHED), writer.comm.rank() == 0);
        let mut lock = None;
        let mut begin = || {
            lock = self.retention.lock(folder)?;
            let is_new = self.retention.admit(folder, state.step)?;
            if is_new {
                clear_unfinished(folder)?;
                fs::create_dir_all(&unfinished).map_err(Error::io(&unfinished))?;
            }
            Ok(is_new)
        };
        if !gather_written(comm, if is_first { begin() } else { Ok(false) })?[0] {
            return Ok(());
        }
        let saved = gather_written(comm, write_part(&unfinished, writer, entries))
            .and_then(|parts| if is_first { self.publish(folder, state, parts) } else { Ok(()) });
        if is_first && saved.is_err() {
            // On a full disk, the other ranks' parts would only keep it full.
            let _ = clear_unfinished(folder);
        }
        drop(lock);
        if is_first && saved.is_ok() {
            self.retention.remove_old();
        }
        gather_written(comm, saved).map(drop)
    }

    fn publish(&mut self, folder: &Path, state: RunState, parts: Vec<BTreeMap<String, Weight>>) -> Result<()> {
        let (RunState { step, seed, mut notes }, unfinished) = (state, folder.join(UNFINISHED));
        for (rank, _) in parts.iter().enumerate().filter(|(_, weights)| !weights.is_empty()) {
            TensorFile::open(&unfinished.join(part_name(rank)))?;
        }
        notes.extend(self.notes.clone().into_iter().chain(self.divergence.note()));
        let manifest = Manifest { step, seed, notes, weights: parts.into_iter().flatten().collect(), crc32: 0 };
        let identity = manifest.write(&unfinished)?;
        sync_folder(&unfinished)?;
        self.retention.record(folder, identity)?;
        publish(&unfinished, &folder.join(folder_name(step)))
    }

    /// Records the loss of the folder's checkpoint of `step`. The one that was best until then may go.
    pub fn rate(&mut self, folder: &Path, step: u64, measure: &str, loss: f64) -> Result<()> {
        let lock = self.retention.lock(folder)?;
        Ranking::record(folder, step, measure, loss)?;
        drop(lock);
        self.retention.remove_old();
        Ok(())
    }
}

/// Returns the manifest's entries for what this rank wrote.
fn write_part(
    unfinished: &Path,
    writer: &ShardedWriter,
    entries: Vec<CheckpointEntry>,
) -> Result<BTreeMap<String, Weight>> {
    let mut lists: Vec<_> = writer.replicas.ranks().iter().map(|_| Vec::new()).collect();
    let (mut weights, part) = (BTreeMap::new(), writer.comm.rank());
    for CheckpointEntry { weight, state, writer: replica } in entries {
        let name = weight.name.clone();
        if replica == writer.replica {
            let optimizer = state.iter().map(|tensor| (tensor.name.clone(), 0)).collect();
            let (dtype, shape) = (weight.dtype.as_str().into(), weight.form().shape.dims().into());
            weights.insert(name.clone(), Weight { part, dtype, shape, crc32: 0, optimizer });
        }
        lists[replica].push(weight);
        lists[replica].extend(state.into_iter().map(|own| Stored { name: state_name(&name, &own.name), ..own }));
    }
    let lists: Vec<_> = lists.iter().map(Vec::as_slice).collect();
    let checksums = writer.write(&unfinished.join(part_name(part)), &lists).map_err(unshared(unfinished))?;
    for (name, weight) in &mut weights {
        weight.crc32 = checksums[name.as_str()];
        weight.optimizer.iter_mut().for_each(|(key, crc32)| *crc32 = checksums[state_name(name, key).as_str()]);
    }
    Ok(weights)
}
