//! Writes a trained model as a folder that transformers opens.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use candle_core::DType;
use girandole_runtime::{Checkpoint, Export, Pipeline, Trained};
use serde_json::{Value, json};

use super::{LanguageModel, lora};
use crate::{Error, Result};
use girandole_data::text_file::is_present;
use girandole_data::tokenizer::{SETTINGS_FILES, VOCABULARY_FILES, byte_tokenizer_json};

/// What is kept of a folder beside its config, weights and tokenizer.
pub(super) const GENERATION_FILES: [&str; 2] = ["generation_config.json", "chat_template.jinja"];
pub(super) const TEMPLATES: &str = "additional_chat_templates";

/// What transformers would read in place of an export's weights, or on top of them.
const OTHER_WEIGHTS: [&str; 6] = [
    "config.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.bin",
    lora::CONFIG,
    lora::WEIGHTS,
];

fn kept_files() -> impl Iterator<Item = &'static str> {
    VOCABULARY_FILES.into_iter().chain(SETTINGS_FILES).chain(GENERATION_FILES)
}

impl LanguageModel {
    /// The dtype of exported weights: `F32`, the default, or `BF16`.
    #[must_use]
    pub fn export_dtype(self, dtype: DType) -> Self {
        Self { export_dtype: dtype, ..self }
    }

    /// [`export`](Self::export) for the weights of a checkpoint of this model. It needs no pipeline.
    pub fn export_checkpoint(&self, checkpoint: &Checkpoint, folder: impl AsRef<Path>) -> Result<()> {
        self.check_checkpoint(checkpoint)?;
        let export = self.describe_export(folder.as_ref())?;
        if self.adapter.is_none() {
            return Ok(export.write_checkpoint(checkpoint)?);
        }
        export.check()?;
        let trained = Trained::of(checkpoint)?;
        self.check_base(&trained)?;
        self.export_adapted(&export, &trained, None)
    }

    /// Writes the config, the pipeline's weights and the tokenizer into `folder`. All ranks call this together.
    /// With an adapter it writes a PEFT folder, unless that is [to be merged](Self::merge_on_export).
    ///
    /// A model whose tokens are bytes gets a tokenizer that says so, unless its vocabulary was made for another.
    /// An earlier export is replaced at one instant, once all of the new one has been written.
    pub fn export(&self, pipeline: &mut Pipeline, folder: impl AsRef<Path>) -> Result<()> {
        let export = self.describe_export(folder.as_ref())?;
        match self.adapter {
            Some(_) => self.export_adapted(&export, &pipeline.trained()?, Some(pipeline.comm())),
            None => Ok(pipeline.export_with(&export)?),
        }
    }

    /// Refuses a folder that [`export`](Self::export) would: a file, the one that the model was read from, or one that
    /// holds any part of a model that is not an earlier export's, unchanged.
    pub fn check_export(&self, folder: impl AsRef<Path>) -> Result<()> {
        Ok(self.describe_export(folder.as_ref())?.check()?)
    }

    fn describe_export(&self, folder: &Path) -> Result<Export> {
        let own = self.folder.as_ref().and_then(|own| own.canonicalize().ok());
        if own.is_some() && own == folder.canonicalize().ok() {
            return Err(Error::file(folder, "the model was read from here, and an export would replace it"));
        }
        let (other, what) = match self.adapter.as_ref().is_some_and(|adapter| !adapter.merges) {
            true => ("config.json", "a whole model, which an adapter"),
            false => (lora::CONFIG, "an adapter, which a whole model"),
        };
        if is_present(&folder.join(other)) {
            return Err(Error::file(folder, format!("its {other} is of {what} would replace: give another folder")));
        }
        let export =
            Export::new(folder).dtype(self.export_dtype).reserve(kept_files().chain(OTHER_WEIGHTS).chain([TEMPLATES]));
        Ok(self.files_beside_weights()?.into_iter().fold(export, |export, (name, bytes)| export.file(name, bytes)))
    }

    fn files_beside_weights(&self) -> Result<BTreeMap<String, Vec<u8>>> {
        // transformers has other defaults for nulls and old spellings, so what we took them for is written out.
        let mut config = self.config.entries.clone();
        let is_telling = |key: &str| ["sliding_window", "num_key_value_heads"].contains(&key);
        config.retain(|key, value| {
            key != "torch_dtype" && (!value.is_null() || key.ends_with("_token_id") || is_telling(key))
        });
        config.insert("architectures".into(), json!([self.decoder.family.class]));
        config.insert(self.decoder.family.context_key.into(), json!(self.context()));
        let dtype = match self.export_dtype {
            DType::F32 => "float32",
            DType::BF16 => "bfloat16",
            other => return Err(Error::Invalid(format!("weights are exported as F32 or BF16, not {other:?}"))),
        };
        config.insert("dtype".into(), json!(dtype));

        let (name, text) = match self.adapter.as_ref().filter(|adapter| !adapter.merges) {
            Some(adapter) => (lora::CONFIG, adapter.config_text(self.name.as_deref())),
            None => ("config.json", format!("{:#}\n", Value::Object(config))),
        };
        let mut files = BTreeMap::from([(name.into(), text.into_bytes())]);
        let of_adapter = self.adapter.as_ref().and_then(|adapter| adapter.tokenizer_folder.as_ref());
        if let Some(bytes) = self.folder.as_ref().and_then(|own| fs::read(own.join(GENERATION_FILES[0])).ok()) {
            files.insert(GENERATION_FILES[0].into(), bytes);
        }
        if let Some(own) = of_adapter.or(self.folder.as_ref()) {
            let templates = fs::read_dir(own.join(TEMPLATES)).into_iter().flatten().flatten();
            let templates = templates.filter(|entry| entry.path().is_file());
            let templates = templates.filter_map(|entry| Some(format!("{TEMPLATES}/{}", entry.file_name().to_str()?)));
            for name in kept_files().map(String::from).chain(templates).filter(|name| is_present(&own.join(name))) {
                let path = own.join(&name);
                files.insert(name, fs::read(&path).map_err(|error| Error::file(&path, error))?);
            }
        }
        if self.tokenizer.is_bytes() && self.vocabulary() >= 256 && !self.lacks_tokenizer() {
            let settings = json!({ "tokenizer_class": "PreTrainedTokenizerFast" }).to_string();
            files.insert("tokenizer.json".into(), byte_tokenizer_json().into_bytes());
            files.insert("tokenizer_config.json".into(), settings.into_bytes());
        }
        Ok(files)
    }
}
