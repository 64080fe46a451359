//! Writes the weights alone, in the layout of a Hugging Face folder.

use std::fs;
use std::path::Path;

use girandole_comm::Communicator;
use serde_json::json;

use crate::parameters::Parameter;
use crate::sharing::gather;
use crate::tensor_file::{self, list, publish, write_synced};
use crate::{Error, Result};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// All ranks call this together, each with the parameters that it answers for.
pub(crate) fn export<'a>(
    comm: &Communicator,
    folder: &Path,
    parameters: impl Iterator<Item = (&'a String, &'a Parameter)>,
) -> Result<()> {
    let tensors: Vec<_> = parameters.map(|(name, held)| (name.clone(), held.master.as_detached_tensor())).collect();
    let draft = |rank: usize| folder.join(format!("unfinished-{rank}.tmp"));
    fs::create_dir_all(folder).map_err(Error::io(folder))?;
    if !tensors.is_empty() {
        tensor_file::write(&draft(comm.rank()), &tensors)?;
    }
    let sizes: Vec<_> = tensors.iter().map(|(name, t)| (name, t.elem_count() * t.dtype().size_in_bytes())).collect();
    let ranks: Vec<Vec<(String, usize)>> = gather(comm, &sizes)?;
    if comm.rank() == 0 {
        // Readers prefer a single file to an index, so an earlier export must go entirely.
        let is_shard =
            |name: &str| name.starts_with("model-") && name.contains("-of-") && name.ends_with(".safetensors");
        for old in list(folder)?.iter().filter(|&name| name == SINGLE || name == INDEX || is_shard(name)) {
            fs::remove_file(folder.join(old)).map_err(Error::io(&folder.join(old)))?;
        }
        let writers: Vec<_> = ranks.iter().enumerate().filter(|(_, tensors)| !tensors.is_empty()).collect();
        let mut weight_map = serde_json::Map::new();
        for (shard, &(rank, tensors)) in writers.iter().enumerate() {
            let file = match writers.len() {
                1 => SINGLE.into(),
                count => format!("model-{:05}-of-{count:05}.safetensors", shard + 1),
            };
            publish(&draft(rank), &folder.join(&file))?;
            weight_map.extend(tensors.iter().map(|(name, _)| (name.clone(), json!(file))));
        }
        if writers.len() > 1 {
            let total_size: usize = ranks.iter().flatten().map(|(_, size)| size).sum();
            let index = json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map });
            write_synced(&folder.join(INDEX), format!("{index:#}\n").as_bytes())?;
        }
    }
    Ok(comm.barrier()?)
}
