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
use crate::tensor_file::{self, publish, sync_folder};
use crate::{Error, Optimizer, Result, TensorFile};

/// What a checkpoint holds beside tensors.
pub(crate) struct RunState {
    pub step: u64,
    pub seed: u64,
    pub notes: BTreeMap<String, String>,
}

/// All ranks call this together, each with the parameters that it answers for.
pub(crate) fn save<'a>(
    comm: &Communicator,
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
    let own = write_part(&unfinished, comm.rank(), parameters, optimizer)?;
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
    part: usize,
    parameters: impl Iterator<Item = (&'a String, &'a Parameter)>,
    optimizer: &dyn Optimizer,
) -> Result<BTreeMap<String, Weight>> {
    let (mut tensors, mut weights) = (Vec::new(), BTreeMap::new());
    for (name, Parameter { master, role, .. }) in parameters {
        let state = if role.is_optimized() { optimizer.state(name)? } else { BTreeMap::new() };
        let optimizer = state.keys().map(|key| (key.clone(), 0)).collect();
        let (dtype, shape) = (master.dtype().as_str().into(), master.dims().into());
        weights.insert(name.clone(), Weight { part, dtype, shape, crc32: 0, optimizer });
        tensors.push((name.clone(), master.as_detached_tensor()));
        tensors.extend(state.into_iter().map(|(key, tensor)| (state_name(name, &key), tensor)));
    }
    if tensors.is_empty() {
        return Ok(weights);
    }
    if !unfinished.is_dir() {
        let folder = unfinished.parent().unwrap_or(unfinished).display();
        return Err(Error::Invalid(format!("{folder} must be on a file system that all ranks share")));
    }
    let checksums = tensor_file::write(&unfinished.join(part_name(part)), &tensors)?;
    let checksums: BTreeMap<&str, u32> = tensors.iter().map(|(name, _)| name.as_str()).zip(checksums).collect();
    for (name, weight) in &mut weights {
        weight.crc32 = checksums[name.as_str()];
        weight.optimizer.iter_mut().for_each(|(key, crc32)| *crc32 = checksums[state_name(name, key).as_str()]);
    }
    Ok(weights)
}
