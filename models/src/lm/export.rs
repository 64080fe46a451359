//! Writes a trained model as a folder that transformers opens.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::DType;
use girandole_runtime::{Checkpoint, Export, Pipeline, Trained};
use serde_json::{Map, Value, json};

use super::config::{Config, null_is_telling};
use super::families::{TEXT_CONFIG, text_config};
use super::{LanguageModel, bitsandbytes, companions, lora};
use crate::{Error, Result};
use girandole_data::text_file::{is_present, parse_object};
use girandole_data::tokenizer::byte_tokenizer_json;

/// What transformers would read in place of an export's weights, or on top of them.
const OTHER_WEIGHTS: [&str; 6] = [
    "config.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.bin",
    lora::CONFIG,
    lora::WEIGHTS,
];

impl LanguageModel {
    /// The dtype of exported weights: `F32`, the default, `BF16` or `F16`.
    #[must_use]
    pub fn export_dtype(self, dtype: DType) -> Self {
        Self { export_dtype: dtype, ..self }
    }

    /// Names the run whose weights its exports hold. They then replace only that run's.
    #[must_use]
    pub fn of_run(self, name: Option<String>) -> Self {
        Self { run: name, ..self }
    }

    /// [`export`](Self::export) for the weights of a checkpoint of this model. It needs no pipeline.
    pub fn export_checkpoint(&self, checkpoint: &Checkpoint, folder: impl AsRef<Path>) -> Result<()> {
        self.check_checkpoint(checkpoint)?;
        let export = self.describe_export(folder.as_ref(), self.exports_whole())?;
        if self.adapter.is_none() {
            return Ok(export.write_checkpoint(checkpoint)?);
        }
        export.check()?;
        let trained = Trained::of(checkpoint)?;
        self.check_base(&trained)?;
        self.write_adapted(&export, self.exports_whole(), &trained, None)
    }

    /// Writes the whole model, with the weights of its [adapter's folder](Self::adapter) added in. It needs no pipeline.
    pub fn export_merged(&self, folder: impl AsRef<Path>) -> Result<()> {
        let export = self.describe_export(folder.as_ref(), true)?;
        export.check()?;
        self.write_merged_files(&export)
    }

    /// Writes the config, the pipeline's weights and the tokenizer into `folder`. All ranks call this together.
    /// With an adapter it writes a PEFT folder, unless that is [to be merged](Self::merge_on_export).
    ///
    /// A model whose tokens are bytes gets a tokenizer that says so, unless its vocabulary was made for another.
    /// An earlier export is replaced at one instant, once all of the new one has been written.
    pub fn export(&self, pipeline: &mut Pipeline, folder: impl AsRef<Path>) -> Result<()> {
        let export = self.describe_export(folder.as_ref(), self.exports_whole())?;
        match self.adapter {
            Some(_) => self.write_adapted(&export, self.exports_whole(), &pipeline.trained()?, Some(pipeline.comm())),
            None => Ok(pipeline.export_with(&export)?),
        }
    }

    /// [`export`](Self::export) as a PEFT folder, even if the adapter is to be merged.
    pub fn export_adapter(&self, pipeline: &mut Pipeline, folder: impl AsRef<Path>) -> Result<()> {
        let export = self.describe_export(folder.as_ref(), false)?.dtype(DType::F32);
        self.write_adapted(&export, false, &pipeline.trained()?, Some(pipeline.comm()))
    }

    /// Whether an export is the whole model, and not its adapter.
    pub fn exports_whole(&self) -> bool {
        self.adapter.as_ref().is_none_or(|adapter| adapter.merges)
    }

    /// Refuses a folder that [`export`](Self::export) would: a file, the one that the model was read from, or one that
    /// holds any part of a model that is not an earlier export's, unchanged.
    pub fn check_export(&self, folder: impl AsRef<Path>) -> Result<()> {
        Ok(self.describe_export(folder.as_ref(), self.exports_whole())?.check()?)
    }

    fn describe_export(&self, folder: &Path, is_whole: bool) -> Result<Export> {
        let own = self.folder.as_ref().and_then(|own| own.canonicalize().ok());
        if own.is_some() && own == folder.canonicalize().ok() {
            return Err(Error::file(folder, "the model was read from here, and an export would replace it"));
        }
        if self.is_quantized() && self.adapter.is_none() {
            return Err(Error::Invalid("a model in 4 bits has nothing to export but an adapter, or its merge".into()));
        }
        let (other, what) = match is_whole {
            false => ("config.json", "a whole model, which an adapter"),
            true => (lora::CONFIG, "an adapter, which a whole model"),
        };
        if is_present(&folder.join(other)) {
            return Err(Error::file(folder, format!("its {other} is of {what} would replace: give another folder")));
        }
        let export = Export::new(folder).dtype(self.export_dtype).run(self.run.clone());
        let export = export.reserve(companions::names().chain(OTHER_WEIGHTS).chain([companions::TEMPLATES]));
        let own = self.shapes().into_iter().filter(|(name, _)| !lora::is_adapters(name)).collect();
        let export = if is_whole { self.arrangement.apply(export, &self.decoder, own) } else { export };
        let files = self.files_beside_weights(is_whole)?;
        Ok(files.into_iter().fold(export, |export, (name, bytes)| export.file(name, bytes)))
    }

    /// Whether its folder is of a model with vision, whose other tensors it carries.
    pub(super) fn has_vision(&self) -> bool {
        self.config.entries.contains_key(TEXT_CONFIG)
            && self.arrangement.carried.names().any(|name| !name.starts_with("mtp."))
    }

    fn exported_config(&self) -> Result<Map<String, Value>> {
        let dtype = match self.export_dtype {
            DType::F32 => "float32",
            DType::BF16 => "bfloat16",
            DType::F16 => "float16",
            other => return Err(Error::Invalid(format!("weights are exported as F32, BF16 or F16, not {other:?}"))),
        };
        // transformers has other defaults for nulls and old spellings, so what we took them for is written out.
        let written_out = |Config { mut entries, .. }| {
            entries.retain(|key, value| {
                !["torch_dtype", "transformers_weights", bitsandbytes::KEY].contains(&key.as_str())
                    && (!value.is_null() || null_is_telling(key))
            });
            entries.insert("tie_word_embeddings".into(), json!(self.decoder.tied));
            entries.insert("dtype".into(), json!(dtype));
            entries
        };
        let (family, mut text) = (self.decoder.family, text_config(&self.config)?.unwrap_or(self.config.clone()));
        (family.settle_config)(&mut text)?;
        let (context, mut text) = (text.size(&[family.context_key], self.context())?, written_out(text));
        text.insert(family.context_key.into(), json!(context));
        text.insert("vocab_size".into(), json!(self.vocabulary()));
        if !self.has_vision() {
            text.insert("architectures".into(), json!([family.class]));
            return Ok(text);
        }
        let mut whole = written_out(self.config.clone());
        whole.insert(TEXT_CONFIG.into(), text.into());
        Ok(whole)
    }

    fn files_beside_weights(&self, is_whole: bool) -> Result<BTreeMap<String, Vec<u8>>> {
        let (name, text) = match &self.adapter {
            _ if is_whole => ("config.json", format!("{:#}\n", Value::Object(self.exported_config()?))),
            Some(adapter) => (lora::CONFIG, adapter.config_text(self.name.as_deref(), self.has_vision())),
            None => return Err(Error::Invalid("the model has no adapter".into())),
        };
        let mut files = self.companions.files()?;
        files.insert(name.into(), text.into_bytes());
        edit(&mut files, companions::GENERATION, |settings| self.add_taught_ends(settings));
        edit(&mut files, "tokenizer_config.json", |settings| self.suit_tokenizer_settings(settings));
        if self.tokenizer.is_bytes() && self.vocabulary() >= 256 && !self.lacks_tokenizer() {
            let settings = json!({ "tokenizer_class": "PreTrainedTokenizerFast" }).to_string();
            files.insert("tokenizer.json".into(), byte_tokenizer_json().into_bytes());
            files.insert("tokenizer_config.json".into(), settings.into_bytes());
        }
        Ok(files)
    }

    /// Generation must stop where the model was taught to.
    fn add_taught_ends(&self, settings: &mut Map<String, Value>) {
        let new: Vec<_> = self.taught.iter().filter(|token| !self.end_tokens.contains(token)).collect();
        if !new.is_empty() {
            // With no such file, transformers takes these from the config.
            let others =
                ["bos_token_id", "pad_token_id"].map(|key| self.config.find(&[key]).filter(|_| settings.is_empty()));
            settings.extend(others.into_iter().flatten().map(|(key, token)| (key.into(), token.clone())));
            settings.insert("eos_token_id".into(), Value::from_iter(self.end_tokens.iter().chain(new).copied()));
        }
    }

    /// Leaves no earlier template beside a given one, and uses the names that transformers 4 knows too.
    fn suit_tokenizer_settings(&self, settings: &mut Map<String, Value>) {
        settings.retain(|key, _| key != "chat_template" || self.given_template.is_none());
        if let Some(class) = settings.get_mut("tokenizer_class").filter(|class| *class == "TokenizersBackend") {
            *class = json!("PreTrainedTokenizerFast");
        }
        if settings.get("extra_special_tokens").is_some_and(Value::is_array) {
            let tokens = settings.remove("extra_special_tokens");
            settings.extend(tokens.map(|tokens| ("additional_special_tokens".into(), tokens)));
        }
    }
}

/// Changes a file of JSON, which need not be there. One that is left as it was keeps its bytes.
fn edit(files: &mut BTreeMap<String, Vec<u8>>, name: &str, change: impl FnOnce(&mut Map<String, Value>)) {
    let text = files.get(name).map_or("{}".into(), |bytes| String::from_utf8_lossy(bytes));
    let before = parse_object(text.trim_start_matches('\u{feff}'), Path::new(name)).unwrap_or_default();
    let mut after = before.clone();
    change(&mut after);
    if after != before {
        files.insert(name.into(), format!("{:#}\n", Value::Object(after)).into_bytes());
    }
}
