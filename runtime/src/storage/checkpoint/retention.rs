//! Which checkpoints of a folder are this run's, and when one may be removed. Only rank 0 touches the folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::manifest::{self, Identity, Manifest, part_name};
use super::ranking::Ranking;
use super::{Checkpoint, folder_name, published};
use crate::error::{Error, Result};
use crate::storage::files::{list, publish};
use crate::storage::{FolderLock, replace_file};
use crate::warning::warn;

/// Where a checkpoint is written before it is published, and where an old one goes to be removed.
pub(super) const UNFINISHED: &str = "unfinished.tmp";
/// The folder's list of the checkpoints that its run wrote, for that run to read when it is resumed.
const WRITTEN: &str = ".written.json";

pub(crate) struct Retention<'m> {
    keep: usize,
    lock: Option<&'m FolderLock>,
    /// The checkpoint that the run resumed from, and the real path of the folder that holds it.
    resumed: Option<(PathBuf, Identity)>,
    /// What the run wrote, by the real path of each folder that it has saved to.
    written: BTreeMap<PathBuf, BTreeSet<Identity>>,
    /// The steps of the checkpoints that hold the present weights.
    current: Vec<u64>,
    /// Whether the present weights have given a good loss.
    is_current_good: bool,
    /// The steps of the checkpoints whose weights have.
    good: BTreeSet<u64>,
    /// Nothing is removed during a save, since both use the folder `UNFINISHED`.
    is_saving: bool,
}

impl<'m> Retention<'m> {
    pub fn new(keep: usize, lock: Option<&'m FolderLock>, resumed: Option<&Checkpoint>) -> Self {
        let current = resumed.iter().map(|checkpoint| checkpoint.step()).collect();
        let resumed = resumed.and_then(|from| Some((from.path().parent()?.canonicalize().ok()?, from.identity())));
        let (written, good) = Default::default();
        Self { keep, lock, resumed, written, current, is_current_good: false, good, is_saving: false }
    }

    pub fn weights_changed(&mut self) {
        (self.current, self.is_current_good) = (Vec::new(), false);
    }

    pub fn weights_are_good(&mut self) {
        self.is_current_good = true;
        if !self.current.is_empty() {
            self.good.extend(self.current.drain(..));
            self.remove_old();
        }
    }

    /// Locks the folder, unless the run holds its lock throughout.
    pub(super) fn lock(&self, folder: &Path) -> Result<Option<FolderLock>> {
        if self.holds(folder) { Ok(None) } else { FolderLock::acquire(folder).map(Some) }
    }

    fn holds(&self, folder: &Path) -> bool {
        self.lock.is_some_and(|lock| lock.is_of(folder))
    }

    /// Refuses another run's folder. Returns false if this step is saved already.
    pub(super) fn admit(&mut self, folder: &Path, step: u64) -> Result<bool> {
        let real = folder.canonicalize().map_err(Error::io(folder))?;
        let resumed = self.resumed.as_ref().filter(|(from, _)| *from == real).map(|&(_, identity)| identity);
        // No other job writes under the run's own lock, so what appears there meanwhile is a user's copy.
        let is_known = self.holds(folder) && (resumed.is_some() || self.written.contains_key(&real));
        let written = self.written.entry(real).or_insert_with(|| written_earlier(folder, resumed));
        let is_own = |step: u64, path: &Path| {
            let identity = Manifest::read(path).map(|manifest| Identity { step, crc32: manifest.crc32 });
            identity.is_ok_and(|identity| written.contains(&identity) || Some(identity) == resumed)
        };
        let found = published(folder)?;
        let same_step = found.iter().find(|(other, _)| *other == step);
        match same_step.into_iter().chain(found.last().filter(|_| !is_known)).find(|(step, path)| !is_own(*step, path))
        {
            Some((_, path)) => {
                Err(Error::foreign(path, "this run did not resume from it. Resume, or save to another folder"))
            }
            None => Ok(same_step.is_none()),
        }
    }

    /// The checkpoint of `step` will hold the present weights.
    pub(super) fn start_saving(&mut self, step: u64) {
        if self.is_current_good {
            self.good.insert(step);
        } else {
            self.current.push(step);
        }
        self.is_saving = true;
    }

    pub(super) fn stop_saving(&mut self) {
        self.is_saving = false;
    }

    /// Lists a checkpoint as this run's, before it is published.
    pub(super) fn record(&mut self, folder: &Path, identity: Identity) -> Result<()> {
        let written = self.written.entry(folder.canonicalize().map_err(Error::io(folder))?).or_default();
        written.retain(|older| folder.join(folder_name(older.step)).exists());
        written.insert(identity);
        write_list(folder, written)
    }

    /// A checkpoint that cannot be removed is no reason to stop training.
    pub(super) fn remove_old(&mut self) {
        for folder in self.written.keys().cloned().collect::<Vec<_>>() {
            if let Err(error) = self.remove_old_in(&folder) {
                warn(format_args!("an old checkpoint was not removed: {error}"));
            }
        }
    }

    /// Removes those beyond the newest `keep` that are older than a good one which is still whole, but never the best.
    fn remove_old_in(&mut self, folder: &Path) -> Result<()> {
        if self.is_saving || self.written[folder].len() <= self.keep {
            return Ok(());
        }
        let _lock = self.lock(folder)?;
        let written = self.written.entry(folder.into()).or_default();
        let unchanged: Vec<_> = written.iter().copied().filter(|&identity| is_as_written(folder, identity)).collect();
        let newest_good = unchanged.iter().map(|identity| identity.step).rfind(|step| self.good.contains(step));
        let ranking = Ranking::read(folder);
        let may_go = |old: &Identity| Some(old.step) < newest_good && !ranking.is_best(old.step);
        for old in unchanged.into_iter().rev().skip(self.keep).filter(may_go) {
            clear_unfinished(folder)?;
            publish(&folder.join(folder_name(old.step)), &folder.join(UNFINISHED))?;
            written.remove(&old);
            clear_unfinished(folder)?;
        }
        write_list(folder, written)
    }
}

/// What the run wrote before it was resumed. A folder that a user made for a copy has no list.
fn written_earlier(folder: &Path, resumed: Option<Identity>) -> BTreeSet<Identity> {
    let bytes = fs::read(folder.join(WRITTEN)).unwrap_or_default();
    let listed: BTreeSet<Identity> = serde_json::from_slice(&bytes).unwrap_or_default();
    // If it resumed from a copy, the list is that of another run.
    let resumed = resumed.filter(|resumed| listed.contains(resumed));
    resumed.map(|resumed| listed.range(..=resumed).copied().collect()).unwrap_or_default()
}

fn write_list(folder: &Path, written: &BTreeSet<Identity>) -> Result<()> {
    let (path, bytes) = (folder.join(WRITTEN), serde_json::to_vec(written).map_err(candle_core::Error::wrap)?);
    replace_file(&path, |file| file.write_all(&bytes)).map_err(Error::io(&path))
}

/// Whether the checkpoint is there, with no file added, removed, changed or turned into a link.
fn is_as_written(folder: &Path, identity: Identity) -> bool {
    let path = folder.join(folder_name(identity.step));
    let check = || {
        let checkpoint = Checkpoint::open(identity.step, path.clone()).ok()?;
        let manifest = path.join(manifest::FILE).symlink_metadata().ok()?;
        let parts = checkpoint.parts.keys().map(|&part| path.join(part_name(part)).symlink_metadata().ok());
        let parts: Vec<_> = parts.collect::<Option<_>>()?;
        // The manifest is written last, so only a part that was touched after it needs to be read.
        let is_touched =
            |part: &fs::Metadata| (part.ctime(), part.ctime_nsec()) > (manifest.mtime(), manifest.mtime_nsec());
        Some(
            checkpoint.identity() == identity
                && !path.is_symlink()
                && list(&path).ok()?.len() == parts.len() + 1
                && parts.iter().chain([&manifest]).all(fs::Metadata::is_file)
                && (!parts.iter().any(is_touched) || checkpoint.verify().is_ok()),
        )
    };
    check() == Some(true)
}

/// Removes a checkpoint's files from the folder for unfinished ones, and that folder if they were all it held.
pub(super) fn clear_unfinished(folder: &Path) -> Result<()> {
    let unfinished = folder.join(UNFINISHED);
    let is_ours =
        |name: &String| name == manifest::FILE || (name.starts_with("part-") && name.ends_with(".safetensors"));
    for path in list(&unfinished)?.into_iter().filter(is_ours).map(|name| unfinished.join(name)) {
        fs::remove_file(&path).map_err(Error::io(&path))?;
    }
    let _ = fs::remove_dir(unfinished);
    Ok(())
}
