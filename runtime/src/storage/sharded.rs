//! Files of whole tensors, from replicas that each hold a shard.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{DType, Shape, Tensor};
use girandole_comm::{Communicator, Group, InPlace};
use girandole_kernels::Parked;

use super::snapshot::Snapshot;
use super::tensor_file::{self, Form};
use crate::error::Result;

/// A tensor that is to be written.
pub(crate) struct Stored {
    pub name: String,
    pub own: Tensor,
    /// Where the elements of `own` wait, if it is offloaded.
    pub parked: Option<Parked>,
    /// The shape of the whole, if `own` is only this replica's shard.
    pub whole: Option<Shape>,
    /// What it is written as.
    pub dtype: DType,
}

impl Stored {
    pub(super) fn form(&self) -> Form<'_> {
        let shape = self.whole.as_ref().unwrap_or(self.own.shape());
        Form { name: &self.name, dtype: self.dtype, shape, pieces: &[] }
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
        let own = stored.parked.as_ref().map_or(Ok(stored.own.clone()), Parked::read)?;
        let Some(shape) = &stored.whole else { return Ok(own) };
        let whole = Tensor::zeros(shape, stored.own.dtype(), stored.own.device())?;
        let shard = InPlace::shard(shape.elem_count(), self.replicas.ranks().len(), self.replica);
        whole.flatten_all()?.slice_set(&own, 0, shard.map_or(0, |shard| shard.start))?;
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

    /// What [`write`](Self::write) would write.
    pub(super) fn snapshot(&self, lists: &[&[Stored]]) -> Result<Snapshot> {
        Snapshot::take(lists[self.replica], self.wholes(lists))
    }

    /// Each replica writes its own entry of `lists`, if that has any tensors, and gets their checksums.
    pub(super) fn write(&self, path: &Path, lists: &[&[Stored]]) -> Result<BTreeMap<String, u32>> {
        let own = lists.get(self.replica).copied().unwrap_or_default();
        self.write_as(path, lists, &own.iter().map(Stored::form).collect::<Vec<_>>())
    }

    /// The same, where the file's header has these forms.
    pub(super) fn write_as(&self, path: &Path, lists: &[&[Stored]], forms: &[Form]) -> Result<BTreeMap<String, u32>> {
        let mut wholes = self.wholes(lists);
        let own = lists.get(self.replica).copied().unwrap_or_default();
        let mut checksums = Ok(Vec::new());
        if !own.is_empty() {
            checksums = tensor_file::write(path, forms, wholes.by_ref().take(own.len()));
        }
        // The other replicas need this one's shards, even if its own file has failed.
        wholes.try_for_each(|whole| whole.map(drop))?;
        Ok(own.iter().map(|stored| stored.name.clone()).zip(checksums?).collect())
    }
}
