//! Writes an export's files, from a pipeline, from a checkpoint, or as they are computed.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use candle_core::{DType, Shape, Tensor};
use girandole_comm::Communicator;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::listing::{self, Listing, Stamp};
use super::swap::{self, Swap};
use super::{Export, INDEX, SINGLE};
use crate::error::{Error, Result};
use crate::gather::gather_written;
use crate::ranges::share;
use crate::storage::files::unshared;
use crate::storage::tensor_file::{self, Form};
use crate::storage::{Checkpoint, ShardedWriter, Stored};

/// The ranks of a job, or with `None` this process alone.
#[derive(Clone, Copy)]
struct Writers<'a>(Option<&'a Communicator>);

impl Writers<'_> {
    fn rank(self) -> usize {
        self.0.map_or(0, Communicator::rank)
    }

    /// Every writer's value, unless one of them has failed.
    fn gather<T: Serialize + DeserializeOwned>(self, own: Result<T>) -> Result<Vec<T>> {
        match self.0 {
            Some(comm) => gather_written(comm, own),
            None => Ok(vec![own?]),
        }
    }
}

impl Export {
    /// Writes a checkpoint's weights and buffers, one at a time and with no pipeline.
    pub fn write_checkpoint(&self, checkpoint: &Checkpoint) -> Result<()> {
        self.check()?;
        let saved = checkpoint.names().map(|name| Ok((name, checkpoint.form(name)?))).collect::<Result<Vec<_>>>()?;
        let forms: Vec<_> =
            saved.iter().map(|(name, (dtype, shape))| Form { name, dtype: self.dtype_for(*dtype), shape }).collect();
        let tensors = || checkpoint.names().map(|name| checkpoint.weight(name));
        self.write_files(Writers(None), SINGLE, &forms, |path| tensor_file::write(path, &forms, tensors()).map(drop))
    }

    /// Writes what `value` computes for each name, one tensor at a time: into one `file`, or else into a file for each
    /// rank. With a communicator, all ranks call this together.
    pub fn write_computed(
        &self,
        comm: Option<&Communicator>,
        file: Option<&str>,
        shapes: &BTreeMap<String, Vec<usize>>,
        value: impl Fn(&str) -> Result<Tensor>,
    ) -> Result<()> {
        let writers = Writers(comm);
        let own = match file {
            Some(_) => 0..if writers.rank() == 0 { shapes.len() } else { 0 },
            None => share(shapes.len(), writers.0.map_or(1, Communicator::world_size), writers.rank()),
        };
        let own: Vec<(_, Shape)> =
            shapes.iter().take(own.end).skip(own.start).map(|(name, shape)| (name, shape.clone().into())).collect();
        let dtype = self.dtype_for(DType::F32);
        let forms: Vec<_> = own.iter().map(|(name, shape)| Form { name, dtype, shape }).collect();
        // No other rank takes part in a value, so after any failure of one the job can go on.
        let value = |name: &str| value(name).map_err(|error| Error::Invalid(error.to_string()));
        let write = |path: &Path| match forms.is_empty() {
            true => Ok(()),
            false => tensor_file::write(path, &forms, forms.iter().map(|form| value(form.name))).map(drop),
        };
        self.write_files(writers, file.unwrap_or(SINGLE), &forms, write)
    }

    /// All ranks call this together, each with the tensors that it or its first replica answers for.
    pub(crate) fn write(&self, writer: &ShardedWriter, mut tensors: Vec<Stored>) -> Result<()> {
        tensors.iter_mut().for_each(|tensor| tensor.dtype = self.dtype_for(tensor.dtype));
        let forms: Vec<_> = tensors.iter().map(Stored::form).filter(|_| writer.replica == 0).collect();
        let write = |path: &Path| writer.write(path, std::slice::from_ref(&tensors)).map(drop);
        self.write_files(Writers(Some(writer.comm)), SINGLE, &forms, write)
    }

    /// Every writer's `write` is called, and makes a file if it has `forms`. If only one has, its name is `single`.
    fn write_files(
        &self,
        writers: Writers,
        single: &str,
        forms: &[Form],
        write: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let (patience, mut swap) = (writers.0.map_or(Duration::from_secs(60), |comm| comm.timeout() / 2), None);
        let size = |form: &Form| (form.name.to_string(), form.shape.elem_count() * form.dtype.size_in_bytes());
        let ranks = writers.gather(self.check_paths().and_then(|()| {
            swap = (writers.rank() == 0).then(|| Swap::begin(&self.folder, patience)).transpose()?;
            Ok(forms.iter().map(size).collect::<Vec<_>>())
        }))?;
        let with_files: Vec<_> = (0..ranks.len()).filter(|&rank| !ranks[rank].is_empty()).collect();
        let file_of = |rank: usize| match with_files.len() {
            1 => single.into(),
            count => format!("model-{:05}-of-{count:05}.safetensors", 1 + with_files.partition_point(|&r| r < rank)),
        };

        let (staging, name) = (swap::staging(&self.folder), file_of(writers.rank()));
        let path = staging.join(&name);
        let stamp = |()| (!forms.is_empty()).then(|| Ok((name, Stamp::of(&path)?))).transpose();
        let shards = match writers.gather(write(&path).map_err(unshared(&staging)).and_then(stamp)) {
            Ok(shards) => shards,
            Err(error) => {
                swap.into_iter().for_each(Swap::abandon);
                return Err(error);
            }
        };
        let finished = swap.map_or(Ok(()), |swap| {
            let mut files = self.files.clone();
            if with_files.len() > 1 {
                let places = with_files.iter().flat_map(|&rank| ranks[rank].iter().map(move |(name, _)| (name, rank)));
                let weight_map: BTreeMap<_, _> = places.map(|(name, rank)| (name, file_of(rank))).collect();
                let total_size: usize = ranks.iter().flatten().map(|(_, size)| size).sum();
                let index = json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map });
                files.insert(INDEX.into(), format!("{index:#}\n").into_bytes());
            }
            self.finish(swap, &files, shards.into_iter().flatten().collect())
        });
        writers.gather(finished).map(drop)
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
        listing.run.clone_from(&self.run);
        swap.stage(listing::FILE, &listing.to_bytes()?)?;
        replaced.extend(swap::files_at(&self.folder, listing::FILE)?);
        swap.commit(&replaced)
    }
}
