//! Checkpoints: every tensor under its global name, so that any layout can open them.

mod checkpointer;
mod divergence;
mod manifest;
mod part;
mod ranking;
mod retention;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::{Path, PathBuf};

use candle_core::{DType, Shape, Tensor};

pub(crate) use self::checkpointer::{Checkpointer, RunState};
use self::manifest::{Identity, Manifest, Weight, part_name, state_name};
pub(crate) use self::part::CheckpointEntry;
use self::ranking::Ranking;
use crate::error::{Error, Result};
use crate::storage::TensorFile;
use crate::storage::files::{list, publish};

/// A saved step. Give it to [`PipelineBuilder::resume`](crate::PipelineBuilder::resume).
#[derive(Debug)]
pub struct Checkpoint {
    path: PathBuf,
    manifest: Manifest,
    parts: BTreeMap<usize, TensorFile>,
}

impl Checkpoint {
    /// The newest checkpoint that [`Pipeline::save`](crate::Pipeline::save) has published in `folder`, if any.
    ///
    /// This checks the manifest and the files' headers and sizes. Each tensor is checked when a rank reads it.
    pub fn newest(folder: impl AsRef<Path>) -> Result<Option<Self>> {
        Self::steps(&folder)?.pop().map(|step| Self::at(folder, step)).transpose()
    }

    /// The steps of the checkpoints in `folder`, oldest first.
    pub fn steps(folder: impl AsRef<Path>) -> Result<Vec<u64>> {
        let folder = folder.as_ref();
        if folder.join(manifest::FILE).exists() {
            let advice = "give the folder that holds the step-N folders";
            return Err(Error::foreign(folder, format!("it holds a manifest.json of its own; {advice}")));
        }
        Ok(published(folder)?.into_iter().map(|(step, _)| step).collect())
    }

    /// Whether a save in `folder` was cut off before it was published. The next one removes what it left.
    pub fn was_cut_off(folder: impl AsRef<Path>) -> bool {
        folder.as_ref().join(retention::UNFINISHED).is_dir()
    }

    /// The folder's checkpoint of this step.
    pub fn at(folder: impl AsRef<Path>, step: u64) -> Result<Self> {
        Self::open(step, folder.as_ref().join(folder_name(step)))
    }

    /// The step of the folder's checkpoint with the least [recorded loss](crate::Pipeline::rate_checkpoint), by the
    /// measure that was recorded last.
    pub fn best_step(folder: impl AsRef<Path>) -> Option<u64> {
        Ranking::read(folder.as_ref()).best()
    }

    /// The least loss by this measure that is recorded for one of the folder's checkpoints.
    pub fn best_loss(folder: impl AsRef<Path>, measure: &str) -> Option<f64> {
        Ranking::read(folder.as_ref()).best_by(measure).map(|(_, loss)| loss)
    }

    /// Its own recorded loss by this measure.
    pub fn loss(&self, measure: &str) -> Option<f64> {
        Ranking::read(self.path.parent()?).loss(self.step(), measure)
    }

    /// Moves the later checkpoints of its folder into a new folder there, so that a run can go on from this one.
    /// Returns that folder, if there were any.
    pub fn set_later_aside(&self) -> Result<Option<PathBuf>> {
        let folder = self.path.parent().unwrap_or(&self.path);
        let later: Vec<_> = published(folder)?.into_iter().filter(|(step, _)| *step > self.step()).collect();
        let mut names = (1..).map(|number| folder.join(format!("set-aside-{number}")));
        let Some(aside) = names.find(|path| !path.exists()).filter(|_| !later.is_empty()) else { return Ok(None) };
        std::fs::create_dir(&aside).map_err(Error::io(&aside))?;
        later.iter().try_for_each(|(step, path)| publish(path, &aside.join(folder_name(*step))))?;
        Ok(Some(aside))
    }

    fn open(step: u64, path: PathBuf) -> Result<Self> {
        let manifest = Manifest::read(&path)?;
        if manifest.step != step {
            let name = folder_name(manifest.step);
            return Err(Error::damaged(&path, format!("it holds step {}, so its name must be {name}", manifest.step)));
        }
        let mut parts = BTreeMap::new();
        for (name, weight) in &manifest.weights {
            let part = match parts.entry(weight.part) {
                Entry::Occupied(open) => open.into_mut(),
                Entry::Vacant(unopened) => match path.join(part_name(weight.part)) {
                    file if file.exists() => unopened.insert(TensorFile::open(&file)?.closed()),
                    _ => return Err(Error::damaged(&path, format!("{} is missing", part_name(weight.part)))),
                },
            };
            if part.form(name).map(|(dtype, shape)| dtype.as_str() != weight.dtype || shape != weight.shape)? {
                return Err(Error::damaged(part.path(), format!("{name} is not as the manifest describes it")));
            }
        }
        Ok(Self { path, manifest, parts })
    }

    /// The checkpoint's own folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The steps taken when it was saved.
    pub fn step(&self) -> u64 {
        self.manifest.step
    }

    /// A note that was saved with it, such as the position in the data.
    pub fn note(&self, key: &str) -> Option<&str> {
        self.manifest.notes.get(key).map(String::as_str)
    }

    /// Reads every tensor and compares its checksum.
    pub fn verify(&self) -> Result<()> {
        self.verify_share(0, 1)
    }

    /// [`verify`](Self::verify) for share `index` of `shares`, so that the processes of a job can divide the reading.
    pub fn verify_share(&self, index: usize, shares: usize) -> Result<()> {
        let mut names = self.names().skip(index).step_by(shares.max(1));
        names.try_for_each(|name| self.weight(name).and_then(|_| self.optimizer_state(name)).map(drop))
    }

    /// Reads the named weight or buffer to the host.
    pub fn weight(&self, name: &str) -> Result<Tensor> {
        let weight = self.entry(name)?;
        self.read(weight, name, weight.crc32)
    }

    /// Refuses it as foreign unless its weights and buffers have exactly these names and shapes.
    pub fn check_shapes(&self, shapes: &BTreeMap<String, Vec<usize>>) -> Result<()> {
        for (name, wanted) in shapes {
            let saved = &self.entry(name)?.shape;
            if saved != wanted {
                return Err(Error::foreign(
                    &self.path,
                    format!("its {name} is {saved:?}, but the model's is {wanted:?}"),
                ));
            }
        }
        self.check_names(|name| shapes.contains_key(name))
    }

    /// Refuses it as foreign if it has this note with another value.
    pub fn check_note(&self, key: &str, value: &str) -> Result<()> {
        let other = self.note(key).filter(|&saved| saved != value);
        other.map_or(Ok(()), |saved| Err(Error::foreign(&self.path, format!("its {key} is {saved}, not {value}"))))
    }

    pub(crate) fn check_names(&self, in_model: impl Fn(&str) -> bool) -> Result<()> {
        let extra = self.names().find(|name| !in_model(name));
        extra.map_or(Ok(()), |name| Err(Error::foreign(&self.path, format!("it has {name}, which the model has not"))))
    }

    /// The names of its weights and buffers.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.manifest.weights.keys().map(String::as_str)
    }

    /// The dtype and the shape of the named weight or buffer.
    pub fn form(&self, name: &str) -> Result<(DType, Shape)> {
        self.parts[&self.entry(name)?.part].form(name).map(|(dtype, shape)| (dtype, shape.into()))
    }

    pub(crate) fn identity(&self) -> Identity {
        Identity { step: self.manifest.step, crc32: self.manifest.crc32 }
    }

    /// The seed of its run.
    pub fn seed(&self) -> u64 {
        self.manifest.seed
    }

    pub(crate) fn optimizer_state(&self, name: &str) -> Result<BTreeMap<String, Tensor>> {
        let weight = self.entry(name)?;
        let read =
            |(key, &crc32): (&String, &u32)| Ok((key.clone(), self.read(weight, &state_name(name, key), crc32)?));
        weight.optimizer.iter().map(read).collect()
    }

    fn entry(&self, name: &str) -> Result<&Weight> {
        let missing = || Error::foreign(&self.path, format!("it has no {name}, which the model needs"));
        self.manifest.weights.get(name).ok_or_else(missing)
    }

    fn read(&self, weight: &Weight, name: &str, crc32: u32) -> Result<Tensor> {
        let part = &self.parts[&weight.part];
        let bytes = part.bytes(name)?;
        if crc32fast::hash(&bytes) != crc32 {
            return Err(Error::damaged(part.path(), format!("{name} does not match its checksum")));
        }
        part.decode(name, &bytes)
    }
}

fn folder_name(step: u64) -> String {
    format!("step-{step:08}")
}

/// The published checkpoints in `folder` and their steps, oldest first. Copies under other names are the user's.
fn published(folder: &Path) -> Result<Vec<(u64, PathBuf)>> {
    let step_of = |name: &String| {
        let step = name.strip_prefix("step-")?.parse().ok()?;
        (*name == folder_name(step)).then(|| (step, folder.join(name)))
    };
    let mut found: Vec<_> = list(folder)?.iter().filter_map(step_of).collect();
    found.sort();
    Ok(found)
}
