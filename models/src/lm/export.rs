//! Writes a trained model as a folder that transformers opens.

use std::fs;
use std::path::Path;

use girandole_runtime::Pipeline;
use serde_json::{Value, json};

use super::LanguageModel;
use crate::data::byte_tokenizer_json;
use crate::{Error, Result};

/// What is kept of a folder beside its config and weights.
pub(super) const TOKENIZER_FILES: [&str; 5] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
];

impl LanguageModel {
    /// Writes the config, the pipeline's f32 weights and the tokenizer into `folder`. All ranks call this together.
    ///
    /// A model whose tokens are bytes gets a tokenizer that says so, if its vocabulary has room for all 256.
    pub fn export(&self, pipeline: &mut Pipeline, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        self.check_export(folder)?;
        if pipeline.comm().rank() == 0 {
            self.write_beside_weights(folder)?;
        }
        Ok(pipeline.export(folder)?)
    }

    /// Refuses a folder that [`export`](Self::export) would: a file, or the one that the model was read from.
    pub fn check_export(&self, folder: impl AsRef<Path>) -> Result<()> {
        let (folder, own) = (folder.as_ref(), self.folder.as_ref().and_then(|own| own.canonicalize().ok()));
        if own.is_some() && own == folder.canonicalize().ok() {
            return Err(Error::file(folder, "the model was read from here, and an export would replace it"));
        }
        if folder.ancestors().any(|path| path.exists() && !path.is_dir()) {
            return Err(Error::file(folder, "it is a file, or lies under one"));
        }
        Ok(())
    }

    fn write_beside_weights(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder).map_err(|error| Error::file(folder, error))?;
        let mut config = self.config.entries.clone();
        config.remove("torch_dtype");
        config.insert("dtype".into(), json!("float32"));
        let class = if config["model_type"] == "gpt2" { "GPT2LMHeadModel" } else { "LlamaForCausalLM" };
        config.insert("architectures".into(), json!([class]));

        let mut files =
            std::collections::BTreeMap::from([("config.json", format!("{:#}\n", Value::Object(config)).into_bytes())]);
        for (name, path) in self.folder.iter().flat_map(|own| TOKENIZER_FILES.map(|name| (name, own.join(name)))) {
            if path.exists() {
                files.insert(name, fs::read(&path).map_err(|error| Error::file(&path, error))?);
            }
        }
        if !files.contains_key("tokenizer.json") && self.vocabulary() >= 256 {
            files.insert("tokenizer.json", byte_tokenizer_json().into_bytes());
            files.insert(
                "tokenizer_config.json",
                json!({ "tokenizer_class": "PreTrainedTokenizerFast" }).to_string().into_bytes(),
            );
        }
        for name in TOKENIZER_FILES.iter().chain(&["config.json"]) {
            // Removed first: an earlier export's tokenizer must not stay, and a link must not be written through.
            let path = folder.join(name);
            let removed = if path.symlink_metadata().is_ok() { fs::remove_file(&path) } else { Ok(()) };
            let written = removed.and_then(|()| files.get(name).map_or(Ok(()), |bytes| fs::write(&path, bytes)));
            written.map_err(|error| Error::file(&path, error))?;
        }
        Ok(())
    }
}
