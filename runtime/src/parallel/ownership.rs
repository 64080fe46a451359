//! Which ranks hold which tensors.

use std::collections::{BTreeMap, BTreeSet};

use girandole_comm::{Communicator, Group};
use serde::{Deserialize, Serialize};

use super::Mesh;
use crate::error::{Error, Result};
use crate::gather::gather;
use crate::model::Role;
use crate::parameters::{Base, Parameter, Parameters, TensorUse};

#[derive(Serialize, Deserialize)]
struct Declaration {
    name: String,
    /// Shape, dtype and role.
    form: String,
    usage: TensorUse,
    required: bool,
    checksum: Option<u32>,
    is_drawn: bool,
}

/// One named tensor of the whole model.
pub(crate) struct Entry {
    pub owners: Group,
    /// The owner whose layer asked first. It gives the first value, counts it in the norm, and saves it.
    pub leader: usize,
    /// Whether a step must give it a gradient.
    pub required: bool,
    /// Whether its first value came from the seed.
    pub is_drawn: bool,
    /// Its size, and the layers of all ranks that asked for it.
    pub usage: TensorUse,
}

/// Who holds what. It is the same on every rank.
pub(crate) struct Ownership {
    pub entries: BTreeMap<String, Entry>,
    /// This rank's shared tensors. All ranks go through groups and names in this one order, so none waits in a cycle.
    pub shared: BTreeMap<Group, Vec<String>>,
    pub base: Base,
}

impl Ownership {
    pub fn gather(comm: &Communicator, parameters: &Parameters) -> Result<Self> {
        let declare = |(name, parameter): (&String, &Parameter)| Declaration {
            name: name.clone(),
            form: format!("{:?} {:?} {:?}", parameter.role, parameter.master.dtype(), parameter.master.dims()),
            usage: parameter.usage(),
            required: parameter.role == Role::Trainable,
            checksum: parameter.checksum,
            is_drawn: parameter.is_drawn,
        };
        let all: Vec<Vec<Declaration>> = gather(comm, &parameters.by_name.iter().map(declare).collect::<Vec<_>>())?;
        let mut holders: BTreeMap<&str, Vec<(usize, &Declaration)>> = BTreeMap::new();
        for (rank, declarations) in all.iter().enumerate() {
            declarations.iter().for_each(|declared| holders.entry(&declared.name).or_default().push((rank, declared)));
        }

        let mut ownership = Self { entries: BTreeMap::new(), shared: BTreeMap::new(), base: Base::default() };
        for (name, mut holders) in holders {
            holders.sort_by_key(|&(rank, declared)| (declared.usage.layers[0], rank));
            let (leader, first) = holders[0];
            if let Some((rank, odd)) = holders.iter().find(|(_, declared)| declared.form != first.form) {
                let (one, other) = (&first.form, &odd.form);
                return Err(Error::Invalid(format!("{name} is {one} on rank {leader}, but {other} on rank {rank}")));
            }
            if let Some((rank, _)) = holders.iter().find(|(_, declared)| declared.checksum != first.checksum) {
                return Err(Error::Invalid(format!(
                    "ranks {leader} and {rank} have other values of the base's {name}"
                )));
            }
            ownership.base.0.extend(first.checksum.map(|checksum| (name.into(), checksum)));
            let owners = Group::new(holders.iter().map(|&(rank, _)| rank));
            if holders.len() > 1 && owners.contains(comm.rank()) {
                ownership.shared.entry(owners.clone()).or_default().push(name.into());
            }
            let layers: BTreeSet<_> = holders.iter().flat_map(|(_, declared)| &declared.usage.layers).collect();
            let usage = TensorUse { layers: layers.into_iter().copied().collect(), ..first.usage };
            ownership.entries.insert(
                name.into(),
                Entry { owners, leader, required: first.required, is_drawn: first.is_drawn, usage },
            );
        }
        Ok(ownership)
    }

    /// Every set of owners in the job.
    pub fn groups(&self) -> Vec<Group> {
        let owners = self.entries.values().map(|entry| &entry.owners).filter(|group| group.ranks().len() > 1);
        owners.collect::<BTreeSet<_>>().into_iter().cloned().collect()
    }

    /// The tensors that this rank's replicas answer for: those whose leader is the first of them.
    pub fn led_by<'a>(&'a self, mesh: Mesh, held: &'a Parameters) -> impl Iterator<Item = (&'a String, &'a Parameter)> {
        held.by_name.iter().filter(move |(name, _)| self.entries[*name].leader == mesh.rank.0)
    }
}
