//! Writes an export's files, from a pipeline, from a checkpoint, or as they are computed.

use std::collections::BTreeMap;
use std::ops::Range;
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
use crate::storage::{Checkpoint, ShardedWriter, Stored, TensorFile};

/// The ranks of a job, or with `None` this process alone.
#[derive(Clone, Copy)]
struct Writers<'a>(Option<&'a Communicator>);

/// A tensor of another file.
pub(super) struct Copied<'a> {
    name: &'a str,
    file: &'a TensorFile,
    stored: &'a str,
    dtype: DType,
    shape: Shape,
}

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
    fn form<'a>(&'a self, name: &'a str, dtype: DType, shape: &'a Shape) -> Form<'a> {
        Form { name, dtype: self.dtype_for(dtype), shape, pieces: self.pieces.get(name).map_or(&[], Vec::as_slice) }
    }

    /// The tensors that it copies, each with its file and its name there.
    pub(super) fn copies(&self) -> Result<Vec<Copied<'_>>> {
        let places = self.copied.names().filter_map(|name| Some((name, self.copied.place(name)?)));
        let with_form = |(name, (file, stored))| {
            TensorFile::form(file, stored).map(|(dtype, shape)| Copied {
                name,
                file,
                stored,
                dtype,
                shape: shape.into(),
            })
        };
        places.map(with_form).collect()
    }

    /// Writes a checkpoint's weights and buffers, one at a time and with no pipeline.
    pub fn write_checkpoint(&self, checkpoint: &Checkpoint) -> Result<()> {
        self.check()?;
        let saved = checkpoint.names().map(|name| Ok((name, checkpoint.form(name)?))).collect::<Result<Vec<_>>>()?;
        let forms: Vec<_> = saved.iter().map(|(name, (dtype, shape))| self.form(name, *dtype, shape)).collect();
        let write = |path: &Path, shard: Range<usize>| {
            let tensors = forms[shard.clone()].iter().map(|form| checkpoint.weight(form.name));
            tensor_file::write(path, &forms[shard], tensors).map(drop)
        };
        self.write_files(Writers(None), None, (&forms, true), write)
    }

    /// Writes what `value` computes for each name, one tensor at a time: into one `file`, or else into shards, of
    /// which each rank writes some. With a communicator, all ranks call this together.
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
        let forms: Vec<_> = own.iter().map(|(name, shape)| self.form(name, DType::F32, shape)).collect();
        // No other rank takes part in a value, so after any failure of one the job can go on.
        let value = |name: &str| value(name).map_err(|error| Error::Invalid(error.to_string()));
        let write = |path: &Path, shard: Range<usize>| {
            tensor_file::write(path, &forms[shard.clone()], forms[shard].iter().map(|form| value(form.name))).map(drop)
        };
        self.write_files(writers, file, (&forms, true), write)
    }

    /// All ranks call this together, each with the tensors that it or its first replica answers for.
    pub(crate) fn write(&self, writer: &ShardedWriter, tensors: Vec<Stored>) -> Result<()> {
        let forms: Vec<_> =
            tensors.iter().map(Stored::form).map(|own| self.form(own.name, own.dtype, own.shape)).collect();
        let write = |path: &Path, shard: Range<usize>| {
            writer.write_as(path, &[&tensors[shard.clone()]], &forms[shard]).map(drop)
        };
        self.write_files(Writers(Some(writer.comm)), None, (&forms, writer.replica == 0), write)
    }

    /// Cuts a writer's tensors into files.
    fn shards(forms: &[Form], most_bytes: usize) -> Vec<Range<usize>> {
        let (mut shards, mut bytes): (Vec<Range<usize>>, _) = (Vec::new(), 0);
        for (at, form) in forms.iter().enumerate() {
            match shards.last_mut().filter(|_| bytes + form.bytes() <= most_bytes) {
                Some(last) => (last.end, bytes) = (at + 1, bytes + form.bytes()),
                None => {
                    shards.push(at..at + 1);
                    bytes = form.bytes();
                }
            }
        }
        shards
    }

    /// `write` is called for each shard of a writer's `forms`, and makes its file if the writer `has_files`. With a
    /// `single` name there is just one.
    fn write_files(
        &self,
        writers: Writers,
        single: Option<&str>,
        (forms, has_files): (&[Form], bool),
        write: impl Fn(&Path, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let (patience, mut swap) = (writers.0.map_or(Duration::from_secs(60), |comm| comm.timeout() / 2), None);
        let mut shards = Self::shards(forms, single.map_or(self.shard_bytes, |_| usize::MAX));
        let fit = |form: &&Form| {
            form.entries().map(|(_, shape)| shape.iter().product::<usize>()).sum::<usize>() == form.shape.elem_count()
        };
        let odd =
            forms.iter().find(|form| !fit(form)).map(|form| format!("the pieces of {} are not its size", form.name));

        // The first writer's files end with those of the copies.
        let (own, copies) = (forms.len(), Some(self.copies()?).filter(|_| writers.rank() == 0).unwrap_or_default());
        let copied =
            copies.iter().map(|Copied { name, dtype, shape, .. }| Form { name, dtype: *dtype, shape, pieces: &[] });
        let forms: Vec<_> = forms.iter().copied().chain(copied).collect();
        shards.extend(
            Self::shards(&forms[own..], self.shard_bytes).into_iter().map(|shard| own + shard.start..own + shard.end),
        );
        let write = |path: &Path, shard: Range<usize>| match shard.start.checked_sub(own) {
            Some(first) => {
                let bytes = copies[first..][..shard.len()].iter().map(|copy| copy.file.bytes(copy.stored));
                tensor_file::write_bytes(path, &forms[shard], bytes).map(drop)
            }
            None => write(path, shard),
        };

        let size = |form: &Form, shape: &[usize]| shape.iter().product::<usize>() * form.dtype.size_in_bytes();
        let sizes = |shard: &Range<usize>| {
            let all = forms[shard.clone()].iter();
            all.flat_map(|form| form.entries().map(move |(name, shape)| (name.into(), size(form, shape)))).collect()
        };
        let ranks: Vec<Vec<Vec<(String, usize)>>> = writers.gather(self.check_paths().and_then(|()| {
            odd.map_or(Ok(()), |reason| Err(self.refusal(reason)))?;
            swap = (writers.rank() == 0).then(|| Swap::begin(&self.folder, patience)).transpose()?;
            Ok(shards.iter().filter(|_| has_files).map(sizes).collect())
        }))?;
        let (first, all) = (ranks[..writers.rank()].iter().map(Vec::len).sum(), ranks.concat());
        let file_of = |index: usize| match all.len() {
            1 => single.unwrap_or(SINGLE).into(),
            count => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
        };

        let staging = swap::staging(&self.folder);
        let write = |(shard, name): (Range<usize>, String)| {
            write(&staging.join(&name), shard).map_err(unshared(&staging))?;
            has_files.then(|| Ok((name.clone(), Stamp::of(&staging.join(name))?))).transpose()
        };
        // All are tried, since the other replicas take part in each.
        let written: Vec<_> = shards.into_iter().zip((first..).map(file_of)).map(write).collect();
        let stamps = match writers.gather(written.into_iter().filter_map(Result::transpose).collect::<Result<Vec<_>>>())
        {
            Ok(stamps) => stamps,
            Err(error) => {
                swap.into_iter().for_each(Swap::abandon);
                return Err(error);
            }
        };
        let finished = swap.map_or(Ok(()), |swap| {
            let mut files = self.files.clone();
            if all.len() > 1 {
                let places =
                    all.iter().enumerate().flat_map(|(index, own)| own.iter().map(move |(name, _)| (name, index)));
                let weight_map: BTreeMap<_, _> = places.map(|(name, index)| (name, file_of(index))).collect();
                let total_size: usize = all.iter().flatten().map(|(_, size)| size).sum();
                let index = json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map });
                files.insert(INDEX.into(), format!("{index:#}\n").into_bytes());
            }
            self.finish(swap, &files, stamps.into_iter().flatten().collect())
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
        (listing.run, listing.is_only_copy) = (self.run.clone(), false);
        swap.stage(listing::FILE, &listing.to_bytes()?)?;
        replaced.extend(swap::files_at(&self.folder, listing::FILE)?);
        swap.commit(&replaced)
    }
}
