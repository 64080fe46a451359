//! Writes a checkpoint so that a kill at any moment leaves a whole one.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use girandole_comm::Communicator;

use super::manifest::{Manifest, Weight, part_name, state_name};
use super::{folder_name, published};
use crate::parameters::Parameter;
use crate::sharing::gather;
use crate::tensor_file::{self, publish, sync_folder};
use crate::{Error, Optimizer, Result, TensorFile};

/// Where a checkpoint is written before it is published, and where an old one goes to be removed.
const UNFINISHED: &str = "unfinished.tmp";

/// What a checkpoint holds beside tensors.
pub(crate) struct Saved {
    pub step: u64,
    pub seed: u64,
    pub notes: BTreeMap<String, String>,
    /// The checkpoints that this run has saved or resumed from. It may replace only those.
    pub own: Vec<PathBuf>,
}

/// All ranks call this together, each with the parameters that it answers for. Returns the new checkpoint.
pub(crate) fn save<'a>(
    comm: &Communicator,
    folder: &Path,
    saved: Saved,
    parameters: impl Iterator<Item = (&'a String, &'a Parameter)>,
    optimizer: &dyn Optimizer,
) -> Result<PathBuf> {
    let (unfinished, finished) = (folder.join(UNFINISHED), folder.join(folder_name(saved.step)));
    let is_new = comm.rank() == 0 && prepare(folder, &saved)?;
    if !gather::<bool>(comm, &is_new)?[0] {
        return Ok(finished);
    }
    let own = write_part(&unfinished, comm.rank(), parameters, optimizer)?;
    let parts: Vec<BTreeMap<String, Weight>> = gather(comm, &own)?;
    if comm.rank() == 0 {
        for (rank, _) in parts.iter().enumerate().filter(|(_, weights)| !weights.is_empty()) {
            TensorFile::open(&unfinished.join(part_name(rank)))?;
        }
        let Saved { step, seed, notes, .. } = saved;
        Manifest { step, seed, notes, weights: parts.into_iter().flatten().collect() }.write(&unfinished)?;
        sync_folder(&unfinished)?;
        let older = published(folder)?;
        publish(&unfinished, &finished)?;
        // What does not open as one of ours is not ours to remove.
        for (_, path) in older.iter().filter(|(_, path)| Manifest::read(path).is_ok()) {
            publish(path, &unfinished)?;
            fs::remove_dir_all(&unfinished).map_err(Error::io(&unfinished))?;
        }
    }
    comm.barrier()?;
    Ok(finished)
}

/// Makes an empty folder to write in. Returns false if this step is saved already.
fn prepare(folder: &Path, saved: &Saved) -> Result<bool> {
    let is_own = |path: &Path| saved.own.iter().any(|own| own.canonicalize().ok() == path.canonicalize().ok());
    match published(folder)?.pop() {
        Some((_, path)) if !is_own(&path) => {
            return Err(Error::foreign(&path, "this run did not resume from it. Resume, or save to another folder"));
        }
        Some((step, _)) if step == saved.step => return Ok(false),
        _ => {}
    }
    let unfinished = folder.join(UNFINISHED);
    if unfinished.exists() {
        fs::remove_dir_all(&unfinished).map_err(Error::io(&unfinished))?;
    }
    fs::create_dir_all(&unfinished).map_err(Error::io(&unfinished))?;
    Ok(true)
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
