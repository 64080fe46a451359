//! Finds a model's tensors in the safetensors files of a Hugging Face folder.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{DType, Tensor};
use girandole_runtime::TensorFile;

use super::config::Config;
use super::{HEAD, Shapes};
use crate::source::is_present;
use crate::{Error, Result};

pub(super) const SINGLE: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";

/// Tables that old files hold and that follow from the config.
const DERIVED: [&str; 3] = [".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq"];

pub(super) struct Weights {
    files: Vec<TensorFile>,
    /// For each of the model's names, its file and its name there.
    places: BTreeMap<String, (usize, String)>,
}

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

impl Weights {
    /// Checks the files' headers against `shapes`. Returns `None` if the folder has no weights.
    pub fn open(folder: &Path, shapes: &Shapes, token_table: &str) -> Result<Option<Self>> {
        let is_there = |name: &str| is_present(&folder.join(name));
        let names = match (is_there(SINGLE), is_there(INDEX)) {
            (true, _) => vec![SINGLE.into()],
            (false, true) => shards(&folder.join(INDEX))?,
            (false, false) => return refuse_other_formats(folder).map(|()| None),
        };
        let files = names.iter().map(|name| TensorFile::open(&folder.join(name))).collect::<Result<Vec<_>, _>>()?;

        // A base model's file leaves out the prefix that its language model adds.
        let prefix = token_table.split_inclusive('.').next().unwrap_or_default();
        let mut places = BTreeMap::new();
        for (index, file) in files.iter().enumerate() {
            for stored in file.names().into_iter().filter(|name| !DERIVED.iter().any(|end| name.ends_with(end))) {
                let name = if stored == HEAD || stored.starts_with(prefix) {
                    stored.clone()
                } else {
                    format!("{prefix}{stored}")
                };
                places.insert(name, (index, stored));
            }
        }
        if !shapes.contains_key(HEAD)
            && let Some(head) = places.remove(HEAD)
        {
            let table = places.entry(token_table.into()).or_insert(head.clone());
            let values = |(file, stored): &(usize, String)| {
                Ok::<_, Error>(files[*file].read(stored)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>()?)
            };
            if *table != head && values(table)? != values(&head)? {
                let reason = format!("its {HEAD} is not its {token_table}, so set tie_word_embeddings to false");
                return Err(Error::file(files[head.0].path(), reason));
            }
        }

        for (name, (index, stored)) in &places {
            let (file, (dtype, shape)) = (&files[*index], files[*index].form(stored)?);
            let reason = match shapes.get(name) {
                None => format!("it holds {stored}, which the model of config.json does not have"),
                Some(wanted) if wanted != shape => {
                    format!("{stored} is {shape:?}, but config.json makes it {wanted:?}")
                }
                _ if matches!(dtype, DType::F32 | DType::F16 | DType::BF16 | DType::F64) => continue,
                _ => format!("{stored} is {dtype:?}, but weights must be f32, f16, bf16 or f64"),
            };
            return Err(Error::file(file.path(), reason));
        }
        if let Some(missing) = shapes.keys().find(|name| !places.contains_key(*name)) {
            let listing = folder.join(if is_there(SINGLE) { SINGLE } else { INDEX });
            return Err(Error::file(&listing, format!("it has no {missing}, which the model of config.json needs")));
        }
        Ok(Some(Self { files, places }))
    }

    /// A tensor's file, and its name there.
    pub fn place(&self, name: &str) -> Option<(&TensorFile, &str)> {
        self.places.get(name).map(|(file, stored)| (&self.files[*file], stored.as_str()))
    }

    pub fn read(&self, name: &str) -> candle_core::Result<Option<Tensor>> {
        self.place(name).map(|(file, stored)| file.read(stored).map_err(candle_core::Error::wrap)).transpose()
    }
}

/// Drawing random weights for a folder that has trained ones would be a silent misread.
fn refuse_other_formats(folder: &Path) -> Result<()> {
    let is_weights = |path: &Path| {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let known = ["safetensors", "bin", "pt", "pth", "ckpt", "h5", "msgpack", "gguf", "onnx"];
        known.iter().any(|known| extension == *known) && !path.ends_with("training_args.bin")
    };
    let entries = std::fs::read_dir(folder).map_err(|error| Error::file(folder, error))?;
    match entries.flatten().map(|entry| entry.path()).find(|path| is_weights(path) && is_present(path)) {
        Some(path) => Err(Error::file(&path, format!("weights are read only from {SINGLE}, or the files of {INDEX}"))),
        None => Ok(()),
    }
}
