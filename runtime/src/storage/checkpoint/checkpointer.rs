//! A run's checkpoints: writing one so that a kill at any moment leaves a whole one, and judging which are good.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use girandole_comm::Communicator;

use super::divergence::Divergence;
use super::manifest::{Manifest, Weight, part_name};
use super::part::{CheckpointEntry, Writing};
use super::ranking::Ranking;
use super::retention::{Retention, UNFINISHED, clear_unfinished};
use super::{Checkpoint, folder_name};
use crate::error::{Error, Result};
use crate::gather::{gather, gather_written};
use crate::storage::files::{publish, sync_folder};
use crate::storage::{FolderLock, ShardedWriter, TensorFile};
use crate::warning::warn;

/// What a checkpoint holds beside tensors.
pub(crate) struct RunState {
    pub step: u64,
    pub seed: u64,
    pub notes: BTreeMap<String, String>,
}

/// A checkpoint that is begun, and not yet published.
struct Unfinished {
    folder: PathBuf,
    state: RunState,
    lock: Option<FolderLock>,
    part: Writing,
    /// Its losses, by their measures.
    ratings: Vec<(String, f64)>,
}

/// All that writes or removes checkpoints.
pub(crate) struct Checkpointer<'m> {
    retention: Retention<'m>,
    unfinished: Option<Unfinished>,
    pub divergence: Divergence,
    /// What the runtime itself notes in each checkpoint.
    pub notes: BTreeMap<String, String>,
}

impl<'m> Checkpointer<'m> {
    pub fn new(keep: usize, lock: Option<&'m FolderLock>, chance: Option<f64>, resumed: Option<&Checkpoint>) -> Self {
        let (retention, divergence) = (Retention::new(keep, lock, resumed), Divergence::new(chance, resumed));
        Self { retention, unfinished: None, divergence, notes: BTreeMap::new() }
    }

    /// Whether the weights that gave this loss are ruined. If not, their checkpoint is good, and older ones may go.
    pub fn judge(&mut self, loss: f64, has_overflowed: bool) -> bool {
        let exploded = has_overflowed || self.divergence.has_exploded(loss);
        if !exploded {
            self.retention.weights_are_good();
        }
        exploded
    }

    /// Call it before an update.
    pub fn weights_will_change(&mut self, rank: usize) -> Result<()> {
        self.retention.weights_changed();
        let Some(begun) = &self.unfinished else { return Ok(()) };
        tracing::info_span!("pipeline", rank, activity = "saving a checkpoint").in_scope(|| begun.part.preserve())
    }

    /// Begins a checkpoint, unless this step has one. All ranks call this together, each with the entries that its
    /// replicas answer for, and later [`finish`](Self::finish).
    pub fn start(
        &mut self,
        writer: &ShardedWriter,
        (folder, mut state): (&Path, RunState),
        entries: Vec<CheckpointEntry>,
        in_background: bool,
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
        if gather_written(comm, if is_first { begin() } else { Ok(false) })?[0] {
            let part = Writing::start(unfinished, writer, entries, in_background)?;
            state.notes.extend(self.notes.clone().into_iter().chain(self.divergence.note()));
            self.retention.start_saving(state.step);
            self.unfinished = Some(Unfinished { folder: folder.into(), state, lock, part, ratings: Vec::new() });
        }
        Ok(())
    }

    /// The step of the checkpoint that is begun.
    pub fn unfinished_step(&self) -> Option<u64> {
        self.unfinished.as_ref().map(|own| own.state.step)
    }

    /// Publishes it once all parts are on disk, and `waits` for that or not. All ranks call this together.
    pub fn finish(&mut self, comm: &Communicator, waits: bool) -> Result<()> {
        let Some(begun) = &self.unfinished else { return Ok(()) };
        if !waits && gather::<bool>(comm, &begun.part.is_done())?.contains(&false) {
            return Ok(());
        }
        let Unfinished { folder, state, lock, part, ratings } = self.unfinished.take().expect("it was there");
        let (step, is_first) = (state.step, comm.rank() == 0);
        let saved = gather_written(comm, part.wait())
            .and_then(|parts| if is_first { self.publish(&folder, state, parts) } else { Ok(()) });
        if is_first && saved.is_err() {
            // On a full disk, the other ranks' parts would only keep it full.
            let _ = clear_unfinished(&folder);
        }
        for (measure, loss) in ratings.iter().filter(|_| saved.is_ok()) {
            if let Err(error) = Ranking::record(&folder, step, measure, *loss) {
                warn(format_args!("the loss of step {step} is not recorded: {error}"));
            }
        }
        drop(lock);
        self.retention.stop_saving();
        if is_first && saved.is_ok() {
            self.retention.remove_old();
        }
        gather_written(comm, saved).map(drop)
    }

    fn publish(&mut self, folder: &Path, state: RunState, parts: Vec<BTreeMap<String, Weight>>) -> Result<()> {
        let (RunState { step, seed, notes }, unfinished) = (state, folder.join(UNFINISHED));
        for (rank, _) in parts.iter().enumerate().filter(|(_, weights)| !weights.is_empty()) {
            TensorFile::open(&unfinished.join(part_name(rank)))?;
        }
        let manifest = Manifest { step, seed, notes, weights: parts.into_iter().flatten().collect(), crc32: 0 };
        let identity = manifest.write(&unfinished)?;
        sync_folder(&unfinished)?;
        self.retention.record(folder, identity)?;
        publish(&unfinished, &folder.join(folder_name(step)))
    }

    /// Records the loss of the folder's checkpoint of `step`. The one that was best until then may go.
    pub fn rate(&mut self, folder: &Path, step: u64, measure: &str, loss: f64) -> Result<()> {
        if let Some(begun) = self.unfinished.as_mut().filter(|own| own.state.step == step && own.folder == folder) {
            begun.ratings.push((measure.into(), loss));
            return Ok(());
        }
        let lock = self.retention.lock(folder)?;
        Ranking::record(folder, step, measure, loss)?;
        drop(lock);
        self.retention.remove_old();
        Ok(())
    }
}
