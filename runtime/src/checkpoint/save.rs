//! Writes a checkpoint so that a kill at any moment leaves a whole one.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use girandole_comm::Communicator;

use super::manifest::{Manifest, Weight, part_name, state_name};
use super::retention::{UNFINISHED, clear_unfinished};
use super::{Retention, folder_name};
use crate::gather::gather;
use crate::parameters::Parameter;
use crate::parts::{Replicas, Stored};
use crate::tensor_file::{publish, sync_folder};
use crate::{Error, Optimizer, Result, TensorFile};

/// What a checkpoint holds beside tensors.
pub(crate) struct RunState {
    pub step: u64,
    pub seed: u64,
    pub notes: BTreeMap<String, String>,
}

/// All ranks call this together, each with the parameters that it or its first replica answers for.
pub(crate) fn save<'a>(
    (comm, replicas): (&Communicator, &Replicas),
    folder: &Path,
    saved: RunState,
    retention: &mut Retention,
    parameters: impl Iterator<Item = (&'a String, &'a Parameter)>,
    optimizer: &dyn Optimizer,
) -> Result<()> {
    let (unfinished, is_first) = (folder.join(UNFINISHED), comm.rank() == 0);
    let lock = if is_first { retention.lock(folder)? } else { None };
    let is_new = is_first && retention.admit(folder, saved.step)?;
    if is_new {
        clear_unfinished(folder)?;
        fs::create_dir_all(&unfinished).map_err(Error::io(&unfinished))?;
    }
    if !gather::<bool>(comm, &is_new)?[0] {
        return Ok(());
    }
    let own = write_part(&unfinished, replicas, parameters, optimizer)?;
    let parts: Vec<BTreeMap<String, Weight>> = gather(comm, &own)?;
    if is_first {
        for (rank, _) in parts.iter().enumerate().filter(|(_, weights)| !weights.is_empty()) {
            TensorFile::open(&unfinished.join(part_name(rank)))?;
        }
        let RunState { step, seed, notes } = saved;
        let manifest = Manifest { step, seed, notes, weights: parts.into_iter().flatten().collect(), crc32: 0 };
        let identity = manifest.write(&unfinished)?;
        sync_folder(&unfinished)?;
        retention.record(folder, identity)?;
        publish(&unfinished, &folder.join(folder_name(step)))?;
        drop(lock);
        retention.remove_old();
    }
    Ok(comm.barrier()?)
}

fn write_part<'a>(
    unfinished: &Path,
    replicas: &Replicas,
    parameters: impl Iterator<Item = (&'a String, &'a Parameter)>,
    optimizer: &dyn Optimizer,
) -> Result<BTreeMap<String, Weight>> {
    let (mut tensors, mut weights, part) = (Vec::new(), BTreeMap::new(), replicas.writer());
    for (name, parameter) in parameters {
        let state = if parameter.role.is_optimized() { optimizer.state(name)? } else { BTreeMap::new() };
        let optimizer = state.keys().map(|key| (key.clone(), 0)).collect();
        let (dtype, shape) = (parameter.master.dtype().as_str().into(), parameter.whole().shape());
        weights.insert(name.clone(), Weight { part, dtype, shape: shape.dims().into(), crc32: 0, optimizer });
        tensors.push(parameter.stored(name));
        for (key, own) in state {
            let is_part = parameter.part.as_ref().is_some_and(|part| own.dims() == [part.len()]);
            tensors.push(Stored {
                name: state_name(name, &key),
                dtype: own.dtype(),
                own,
                whole: is_part.then(|| shape.clone()),
            });
        }
    }
    let is_writing = replicas.is_writer() && !tensors.is_empty();
    if is_writing && !unfinished.is_dir() {
        let folder = unfinished.parent().unwrap_or(unfinished).display();
        return Err(Error::Invalid(format!("{folder} must be on a file system that all ranks share")));
    }
    let checksums = replicas.write(&unfinished.join(part_name(part)), &tensors)?;
    weights.retain(|_, _| is_writing);
    for (name, weight) in &mut weights {
        weight.crc32 = checksums[name.as_str()];
        weight.optimizer.iter_mut().for_each(|(key, crc32)| *crc32 = checksums[state_name(name, key).as_str()]);
    }
    Ok(weights)
}
