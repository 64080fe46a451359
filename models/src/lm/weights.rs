//! Finds a model's tensors in the safetensors files of a Hugging Face folder.

use std::path::{Path, PathBuf};

use candle_core::DType;
use girandole_runtime::{Pretrained, TensorFile};

use super::config::Config;
use super::{HEAD, Shapes};
use crate::{Error, Result};
use girandole_data::text_file::is_present;

pub(super) const SINGLE: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";

/// Tables that old files hold and that follow from the config.
const DERIVED: [&str; 3] = ["*.attn.bias", "*.attn.masked_bias", "*.rotary_emb.inv_freq"];

/// The files that an index names.
pub(super) fn shards(index: &Path) -> Result<Vec<String>> {
    let map = Config::read(index)?.section("weight_map")?.ok_or_else(|| Error::file(index, "it has no weight_map"))?;
    let plain_name = |value: &serde_json::Value| match value.as_str() {
        Some(name) if Path::new(name).file_name().is_some_and(|file| file == name) => Ok(name.to_string()),
        _ => Err(Error::file(index, format!("{value} is not the name of a file in the same folder"))),
    };
    let names = map.entries.values().map(plain_name).collect::<Result<std::collections::BTreeSet<_>>>()?;
    Ok(names.into_iter().collect())
}

/// The files' tensors, or `None` if the folder has no weights.
pub(super) fn open(folder: &Path) -> Result<Option<Pretrained>> {
    let is_there = |name: &str| is_present(&folder.join(name));
    let names = match (is_there(SINGLE), is_there(INDEX)) {
        (true, _) => vec![SINGLE.into()],
        (false, true) => shards(&folder.join(INDEX))?,
        (false, false) => return refuse_other_formats(folder).map(|()| None),
    };
    let add = |all: Pretrained, name: &String| all.join(TensorFile::open(&folder.join(name))?.into());
    Ok(Some(names.iter().try_fold(Pretrained::default(), add)?.without(DERIVED)))
}

/// The file that names all of a folder's tensors.
pub(super) fn listing(folder: &Path) -> PathBuf {
    folder.join(if is_present(&folder.join(SINGLE)) { SINGLE } else { INDEX })
}

/// A tied model's files may hold its one table under either name, or under both. If those two differ, as after a merge,
/// the head stays, and the model is no longer tied.
pub(super) fn tie(weights: Pretrained, token_table: &str) -> Result<Pretrained> {
    if weights.place(HEAD).is_none() || weights.place(token_table).is_none() {
        return Ok(weights.rename(|name| if name == HEAD { token_table } else { name }.into())?);
    }
    let values = |name| {
        let tensor = weights.read(name)?.map(|tensor| tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>());
        Ok::<_, Error>(tensor.transpose()?)
    };
    Ok(if values(HEAD)? == values(token_table)? { weights.without([HEAD]) } else { weights })
}

/// Refuses weights unless they have exactly these shapes, which follow from the file `config`. `listing` names them all.
pub(super) fn check(weights: &Pretrained, shapes: &Shapes, (listing, config): (&Path, &str)) -> Result<()> {
    for (name, (file, stored)) in weights.names().filter_map(|name| Some((name, weights.place(name)?))) {
        let unknown =
            || Error::file(file.path(), format!("it holds {stored}, which the model of {config} does not have"));
        check_one(weights, name, shapes.get(name).ok_or_else(unknown)?, config)?;
    }
    match shapes.keys().find(|name| !weights.contains(name)) {
        Some(missing) => Err(Error::file(listing, format!("it has no {missing}, which the model of {config} needs"))),
        None => Ok(()),
    }
}

/// Refuses a tensor that is missing, that is no float, or that has another shape than the file `config` gives it.
pub(super) fn check_one(weights: &Pretrained, name: &str, wanted: &[usize], config: &str) -> Result<()> {
    let Some((file, stored)) = weights.place(name) else {
        return Err(Error::Invalid(format!("the weights have no {name}, which the model of {config} needs")));
    };
    let reason = match file.form(stored)? {
        (_, shape) if wanted != shape => format!("{stored} is {shape:?}, but {config} makes it {wanted:?}"),
        (DType::F32 | DType::F16 | DType::BF16 | DType::F64, _) => return Ok(()),
        (dtype, _) => format!("{stored} is {dtype:?}, but weights must be f32, f16, bf16 or f64"),
    };
    Err(Error::file(file.path(), reason))
}

/// Drawing random weights for a folder that has trained ones would be a silent misread.
fn refuse_other_formats(folder: &Path) -> Result<()> {
    let is_weights = |path: &Path| {
        // An ending may be followed by that of a download or a backup.
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        let known =
            ["safetensors", "bin", "pt", "pth", "ckpt", "h5", "msgpack", "gguf", "onnx", "incomplete", "crdownload"];
        name.split('.').skip(1).any(|ending| known.contains(&ending)) && name != "training_args.bin"
    };
    let entries = std::fs::read_dir(folder).map_err(|error| Error::file(folder, error))?;
    match entries.flatten().map(|entry| entry.path()).find(|path| is_weights(path) && is_present(path)) {
        Some(path) => Err(Error::file(
            &path,
            format!(
                "weights are read only from a whole {SINGLE}, or the files of {INDEX}. For new weights, move this file away"
            ),
        )),
        None => Ok(()),
    }
}
