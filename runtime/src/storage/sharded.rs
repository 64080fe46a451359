//! Files of whole tensors, from replicas that each hold a shard.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{DType, Device, Shape, Tensor};
use girandole_comm::{Communicator, Group, InPlace};
use rayon::prelude::*;

use super::tensor_file::{self, Form};
use crate::error::Result;

/// A tensor that is to be written.
pub(crate) struct Stored {
    pub name: String,
    pub own: Tensor,
    /// The shape of the whole, if `own` is only this replica's shard.
    pub whole: Option<Shape>,
    /// What it is written as.
    pub dtype: DType,
}

impl Stored {
    pub(super) fn form(&self) -> Form<'_> {
        Form { name: &self.name, dtype: self.dtype, shape: self.whole.as_ref().unwrap_or(self.own.shape()) }
    }
}

/// All of `replicas` call its methods together, with the same tensors.
pub(crate) struct ShardedWriter<'a> {
    pub comm: &'a Communicator,
    /// The ranks that hold this one's stages.
    pub replicas: Group,
    /// This rank's place among them.
    pub replica: usize,
}

impl ShardedWriter<'_> {
    pub fn assemble(&self, stored: &Stored) -> Result<Tensor> {
        let Some(shape) = &stored.whole else { return Ok(stored.own.clone()) };
        let whole = Tensor::zeros(shape, stored.own.dtype(), stored.own.device())?;
        let shard = InPlace::shard(shape.elem_count(), self.replicas.ranks().len(), self.replica);
        whole.flatten_all()?.slice_set(&stored.own, 0, shard.map_or(0, |shard| shard.start))?;
        self.comm.start_in_place(InPlace::AllGather, std::slice::from_ref(&whole), &self.replicas)?.wait()?;
        self.comm.synchronize()?;
        Ok(whole)
    }

    /// The whole tensors of this replica's entry of `lists`. The replicas put together one tensor of each list at a time,
    /// so all must run it to its end.
    fn wholes(&self, lists: &[&[Stored]]) -> impl Iterator<Item = Result<Tensor>> {
        let round = |index: usize| {
            let mut own = None;
            for (replica, stored) in lists.iter().enumerate().filter_map(|(at, list)| Some((at, list.get(index)?))) {
                let whole = self.assemble(stored)?;
                own = own.or((replica == self.replica).then_some(whole));
            }
            Ok(own)
        };
        (0..lists.iter().map(|list| list.len()).max().unwrap_or(0)).map(round).filter_map(Result::transpose)
    }

    /// Copies on the host of what [`write`](Self::write) would write.
    pub(super) fn copy(&self, lists: &[&[Stored]]) -> Result<Vec<Stored>> {
        let wholes = self.wholes(lists).map(|whole| Ok(whole?.to_device(&Device::Cpu)?)).collect::<Result<Vec<_>>>()?;
        let copy = |(whole, stored): (Tensor, &Stored)| {
            let is_in_use = stored.whole.is_none() && stored.own.device().is_cpu();
            let own = if is_in_use { whole.detach().force_contiguous()? } else { whole };
            Ok(Stored { name: stored.name.clone(), own, whole: None, dtype: stored.dtype })
        };
        wholes.into_par_iter().zip(lists[self.replica]).map(copy).collect()
    }

    /// Each replica writes its own entry of `lists`, if that has any tensors, and gets their checksums.
    pub(super) fn write(&self, path: &Path, lists: &[&[Stored]]) -> Result<BTreeMap<String, u32>> {
        let mut wholes = self.wholes(lists);
        let own = lists.get(self.replica).copied().unwrap_or_default();
        let mut checksums = Ok(Vec::new());
        if !own.is_empty() {
            let forms: Vec<_> = own.iter().map(Stored::form).collect();
            checksums = tensor_file::write(path, &forms, wholes.by_ref().take(own.len()));
        }
        // The other replicas need this one's shards, even if its own file has failed.
        wholes.try_for_each(|whole| whole.map(drop))?;
        Ok(own.iter().map(|stored| stored.name.clone()).zip(checksums?).collect())
    }
}

/// Writes what [`ShardedWriter::copy`] gave, if anything, and returns the checksums. Each copy is freed once it is written.
pub(super) fn write_copies(path: &Path, copies: Vec<Stored>) -> Result<BTreeMap<String, u32>> {
    if copies.is_empty() {
        return Ok(BTreeMap::new());
    }
    let described: Vec<_> = copies.iter().map(|own| (own.name.clone(), own.dtype, own.own.shape().clone())).collect();
    let forms: Vec<_> = described.iter().map(|(name, dtype, shape)| Form { name, dtype: *dtype, shape }).collect();
    let checksums = tensor_file::write(path, &forms, copies.into_iter().map(|copy| Ok(copy.own)))?;
    Ok(described.into_iter().map(|(name, ..)| name).zip(checksums).collect())
}
