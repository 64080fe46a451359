//! Writes the weights in the layout of a Hugging Face folder, in place of an earlier export and of nothing else.

mod listing;
mod swap;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use candle_core::DType;
use girandole_comm::Communicator;
use serde_json::json;

use self::listing::{Listing, Stamp};
use self::swap::Swap;
use crate::gather::gather;
use crate::parts::{Replicas, Stored};
use crate::tensor_file::{self, Form};
use crate::{Checkpoint, Error, Result};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// A folder to [export](crate::Pipeline::export_with) to, and what goes there beside the weights.
///
/// An export lists its files and their checksums in `.girandole-export.json`. The next one replaces only files that
/// are as listed, and is refused if any other is in its way. The rest of the folder is left alone.
#[derive(Clone, Debug)]
#[must_use]
pub struct Export {
    folder: PathBuf,
    files: BTreeMap<String, Vec<u8>>,
    reserved: BTreeSet<String>,
    adopted: Option<BTreeSet<String>>,
    dtype: Option<DType>,
}

impl Export {
    /// The weights alone.
    pub fn new(folder: impl AsRef<Path>) -> Self {
        Self {
            folder: folder.as_ref().into(),
            files: BTreeMap::new(),
            reserved: BTreeSet::new(),
            adopted: None,
            dtype: None,
        }
    }

    /// Writes floating-point tensors in this dtype. By default each keeps that of its master.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    fn dtype_for(&self, own: DType) -> DType {
        self.dtype.filter(|_| own.is_float()).unwrap_or(own)
    }

    /// Adds a file, by its path within the folder.
    pub fn file(mut self, name: impl Into<String>, bytes: impl Into<Vec<u8>>) -> Self {
        self.files.insert(name.into(), bytes.into());
        self
    }

    /// Names files and subfolders that readers would take for part of the model, so that none may be left over.
    pub fn reserve(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.reserved.extend(names.into_iter().map(Into::into));
        self
    }

    /// Takes the weights and these files for an earlier export's, if the folder has no list of its own.
    pub fn adopt(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { adopted: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Refuses a folder that the export would. Call it before training.
    pub fn check(&self) -> Result<()> {
        self.check_paths()?;
        self.replaced(Listing::read(&self.folder).as_ref()).map(drop)
    }

    fn refusal(&self, reason: impl std::fmt::Display) -> Error {
        Error::Invalid(format!("{}: {reason}", self.folder.display()))
    }

    fn check_paths(&self) -> Result<()> {
        if self.folder.ancestors().any(|path| path.exists() && !path.is_dir()) {
            return Err(self.refusal("it is a file, or lies under one"));
        }
        let is_inside = |name: &str| name.split('/').all(|part| !["", ".", ".."].contains(&part));
        let outside = self.files.keys().chain(&self.reserved).find(|name| !is_inside(name));
        outside.map_or(Ok(()), |name| Err(self.refusal(format!("{name:?} is not a path within the folder"))))
    }

    /// The files of the earlier export that this one replaces or removes.
    fn replaced(&self, listing: Option<&Listing>) -> Result<BTreeSet<String>> {
        let is_weights = |name: &str| {
            let is_shard = name.starts_with("model-") && name.contains("-of-") && name.ends_with(".safetensors");
            name == SINGLE || name == INDEX || is_shard
        };
        let weights = tensor_file::list(&self.folder)?.into_iter().filter(|name| is_weights(name));
        let mut found = BTreeSet::new();
        for name in weights.chain(self.files.keys().chain(&self.reserved).cloned()) {
            found.extend(swap::files_at(&self.folder, &name)?);
        }
        for name in &found {
            let reason = match listing.and_then(|listing| listing.files.get(name)) {
                Some(stamp) if Stamp::of(&self.folder.join(name)).is_ok_and(|found| found == *stamp) => continue,
                Some(_) => "has been changed since it was exported",
                None if listing.is_none()
                    && self.adopted.as_ref().is_some_and(|names| is_weights(name) || names.contains(name)) =>
                {
                    continue;
                }
                None => "is not from an earlier export",
            };
            return Err(
                self.refusal(format!("its {name} {reason}, and would be lost: move it, or give another folder"))
            );
        }
        Ok(found)
    }

    /// Writes a checkpoint's weights and buffers, one at a time and with no pipeline.
    pub fn write_checkpoint(&self, checkpoint: &Checkpoint) -> Result<()> {
        self.check()?;
        let swap = Swap::begin(&self.folder, Duration::from_secs(60))?;
        let saved = checkpoint.names().map(|name| Ok((name, checkpoint.form(name)?))).collect::<Result<Vec<_>>>()?;
        let forms: Vec<_> =
            saved.iter().map(|(name, (dtype, shape))| Form { name, dtype: self.dtype_for(*dtype), shape }).collect();
        let path = swap::staging(&self.folder).join(SINGLE);
        tensor_file::write(&path, &forms, checkpoint.names().map(|name| checkpoint.weight(name)))?;
        self.finish(swap, &self.files, BTreeMap::from([(SINGLE.into(), Stamp::of(&path)?)]))
    }

    /// All ranks call this together, each with the tensors that it or its first replica answers for.
    pub(crate) fn write(&self, comm: &Communicator, replicas: &Replicas, mut tensors: Vec<Stored>) -> Result<()> {
        tensors.iter_mut().for_each(|tensor| tensor.dtype = self.dtype_for(tensor.dtype));
        self.check_paths()?;
        let swap = (comm.rank() == 0).then(|| Swap::begin(&self.folder, comm.timeout() / 2)).transpose()?;
        let written = tensors.iter().map(Stored::form).filter(|_| replicas.is_writer());
        let sizes: Vec<_> =
            written.map(|form| (form.name, form.shape.elem_count() * form.dtype.size_in_bytes())).collect();
        let ranks: Vec<Vec<(String, usize)>> = gather(comm, &sizes)?;
        let writers: Vec<_> = (0..ranks.len()).filter(|&rank| !ranks[rank].is_empty()).collect();
        let file_of = |rank: usize| match writers.len() {
            1 => SINGLE.into(),
            count => format!("model-{:05}-of-{count:05}.safetensors", 1 + writers.partition_point(|&r| r < rank)),
        };

        let (staging, mut own) = (swap::staging(&self.folder), BTreeMap::new());
        if !sizes.is_empty() && !staging.is_dir() {
            let folder = self.folder.display();
            return Err(Error::Invalid(format!("{folder} must be on a file system that all ranks share")));
        }
        let name = file_of(comm.rank());
        replicas.write(&staging.join(&name), &tensors)?;
        if !sizes.is_empty() {
            own.insert(name.clone(), Stamp::of(&staging.join(name))?);
        }
        let shards: Vec<BTreeMap<String, Stamp>> = gather(comm, &own)?;
        if let Some(swap) = swap {
            let mut files = self.files.clone();
            if writers.len() > 1 {
                let places = writers.iter().flat_map(|&rank| ranks[rank].iter().map(move |(name, _)| (name, rank)));
                let weight_map: BTreeMap<_, _> = places.map(|(name, rank)| (name, file_of(rank))).collect();
                let total_size: usize = ranks.iter().flatten().map(|(_, size)| size).sum();
                let index = json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map });
                files.insert(INDEX.into(), format!("{index:#}\n").into_bytes());
            }
            self.finish(swap, &files, shards.into_iter().flatten().collect())?;
        }
        Ok(comm.barrier()?)
    }

    /// Stages the other files beside the weights, and puts all in the earlier export's place.
    fn finish(&self, swap: Swap, files: &BTreeMap<String, Vec<u8>>, mut stamps: BTreeMap<String, Stamp>) -> Result<()> {
        let earlier = Listing::read(&self.folder);
        let replaced = self.replaced(earlier.as_ref());
        for (name, bytes) in files {
            stamps.insert(name.clone(), Stamp::of(&swap.stage(name, bytes)?)?);
        }
        let mut replaced = replaced.map_err(|error| {
            Error::Invalid(format!("{error}. The new export is in {}", swap::staging(&self.folder).display()))
        })?;
        let mut listing = earlier.unwrap_or_default();
        listing.files.retain(|name, _| !replaced.contains(name) && self.folder.join(name).exists());
        listing.files.extend(stamps);
        swap.stage(listing::FILE, &listing.to_bytes()?)?;
        replaced.extend(swap::files_at(&self.folder, listing::FILE)?);
        swap.commit(&replaced)
    }
}
