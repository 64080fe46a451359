//! Tensors that several ranks hold, because they are tied or replicated, and the sums that keep the copies equal.

use std::collections::BTreeMap;

use candle_core::{DType, Tensor};
use girandole_comm::{Communicator, Group};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::parameters::{Parameter, Parameters};
use crate::{Error, Result, Role};

/// Small gradients are summed together, up to this many elements at a time.
const BUCKET_ELEMENTS: usize = 1 << 22;

/// Every rank's `value`, in rank order.
pub(crate) fn gather<T: DeserializeOwned>(comm: &Communicator, value: &impl Serialize) -> Result<Vec<T>> {
    let garbled = |error| Error::Invalid(format!("the ranks are not making the same calls: {error}"));
    let all = comm.all_gather_bytes(&serde_json::to_vec(value).map_err(garbled)?)?;
    all.iter().map(|bytes| serde_json::from_slice(bytes).map_err(garbled)).collect()
}

#[derive(Serialize, Deserialize)]
struct Declaration {
    name: String,
    /// Shape, dtype and role.
    form: String,
    layer: usize,
    required: bool,
}

/// One named tensor of the whole model.
pub(crate) struct Entry {
    pub owners: Group,
    /// The owner whose layer asked first. It gives the first value, counts it in the norm, and saves it.
    pub leader: usize,
    /// Whether a step must give it a gradient.
    pub required: bool,
    /// The first layer to ask for it.
    pub layer: usize,
}

/// Who holds what. It is the same on every rank.
pub(crate) struct Directory {
    pub entries: BTreeMap<String, Entry>,
    /// This rank's shared tensors. All ranks go through groups and names in this one order, so none waits in a cycle.
    shared: BTreeMap<Group, Vec<String>>,
}

impl Directory {
    pub fn gather(comm: &Communicator, parameters: &Parameters) -> Result<Self> {
        let declare = |(name, parameter): (&String, &Parameter)| Declaration {
            name: name.clone(),
            form: format!("{:?} {:?} {:?}", parameter.role, parameter.master.dtype(), parameter.master.dims()),
            layer: parameter.layer,
            required: parameter.role == Role::Trainable,
        };
        let all: Vec<Vec<Declaration>> = gather(comm, &parameters.by_name.iter().map(declare).collect::<Vec<_>>())?;
        let mut holders: BTreeMap<&str, Vec<(usize, &Declaration)>> = BTreeMap::new();
        for (rank, declarations) in all.iter().enumerate() {
            declarations.iter().for_each(|declared| holders.entry(&declared.name).or_default().push((rank, declared)));
        }

        let mut directory = Self { entries: BTreeMap::new(), shared: BTreeMap::new() };
        for (name, mut holders) in holders {
            holders.sort_by_key(|&(rank, declared)| (declared.layer, rank));
            let (leader, first) = holders[0];
            if let Some((rank, odd)) = holders.iter().find(|(_, declared)| declared.form != first.form) {
                let (one, other) = (&first.form, &odd.form);
                return Err(Error::Invalid(format!("{name} is {one} on rank {leader}, but {other} on rank {rank}")));
            }
            let owners = Group::new(holders.iter().map(|&(rank, _)| rank));
            if holders.len() > 1 && owners.contains(comm.rank()) {
                directory.shared.entry(owners.clone()).or_default().push(name.into());
            }
            directory
                .entries
                .insert(name.into(), Entry { owners, leader, required: first.required, layer: first.layer });
        }
        Ok(directory)
    }

    /// Every set of owners in the job.
    pub fn groups(&self) -> Vec<Group> {
        let owners = self.entries.values().map(|entry| &entry.owners).filter(|group| group.ranks().len() > 1);
        owners.collect::<std::collections::BTreeSet<_>>().into_iter().cloned().collect()
    }

    /// The tensors that `rank` answers for.
    pub fn led<'a>(&'a self, rank: usize, held: &'a Parameters) -> impl Iterator<Item = (&'a String, &'a Parameter)> {
        held.by_name.iter().filter(move |(name, _)| self.entries[*name].leader == rank)
    }

    /// Gives all copies the leader's value: two layers may have asked for one name with different `Init` hints.
    pub fn align(&self, comm: &Communicator, parameters: &Parameters) -> Result<()> {
        for (group, names) in &self.shared {
            for name in names {
                let (parameter, leader) = (&parameters.by_name[name], self.entries[name].leader);
                let own = (leader == comm.rank()).then(|| parameter.master.as_detached_tensor());
                let value = comm.broadcast(own.as_ref(), leader, group)?;
                if own.is_none() {
                    parameter.master.set(&value)?;
                    parameter.refresh()?;
                }
            }
        }
        Ok(())
    }

    /// Sums the gradients of shared parameters over their owners, except those that got none anywhere.
    pub fn sum_gradients(&self, comm: &Communicator, parameters: &Parameters, unused: &[&str]) -> Result<()> {
        for (group, names) in &self.shared {
            let used = names.iter().filter(|name| unused.binary_search(&name.as_str()).is_err());
            let used = used.map(|name| &parameters.by_name[name]).filter(|parameter| parameter.role.is_optimized());
            for bucket in buckets(used) {
                let flat = |parameter: &&Parameter| parameter.gradient.take_or_zero()?.flatten_all();
                let joined = Tensor::cat(&bucket.iter().map(flat).collect::<candle_core::Result<Vec<_>>>()?, 0)?;
                let sum = comm.all_reduce(&joined, group)?;
                let mut start = 0;
                for parameter in bucket {
                    let count = parameter.master.elem_count();
                    parameter.gradient.set(sum.narrow(0, start, count)?.reshape(parameter.master.shape())?);
                    start += count;
                }
            }
        }
        Ok(())
    }

    /// Replaces each shared floating-point buffer by the mean of its copies.
    pub fn average_buffers(&self, comm: &Communicator, parameters: &Parameters) -> Result<()> {
        for (group, names) in &self.shared {
            let held = names.iter().map(|name| &parameters.by_name[name]);
            for buffer in held.filter(|held| held.role == Role::Buffer && held.master.dtype().is_float()) {
                let sum = comm.all_reduce(&buffer.master.as_detached_tensor().to_dtype(DType::F64)?, group)?;
                buffer.master.set(&(sum / group.ranks().len() as f64)?.to_dtype(buffer.master.dtype())?)?;
            }
        }
        Ok(())
    }
}

fn buckets<'a>(parameters: impl Iterator<Item = &'a Parameter>) -> Vec<Vec<&'a Parameter>> {
    let mut buckets: Vec<Vec<&Parameter>> = Vec::new();
    let mut filled = 0;
    for parameter in parameters {
        let count = parameter.master.elem_count();
        filled += count;
        match buckets.last_mut() {
            Some(open) if filled <= BUCKET_ELEMENTS && open[0].master.dtype() == parameter.master.dtype() => {
                open.push(parameter);
            }
            _ => {
                buckets.push(vec![parameter]);
                filled = count;
            }
        }
    }
    buckets
}
