//! Writes a trained model as a folder that transformers opens.

use std::collections::BTreeMap;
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
    /// A model whose tokens are bytes gets a tokenizer that says so, unless its vocabulary was made for another.
    /// An earlier export is replaced only once all of the new one has been written.
    pub fn export(&self, pipeline: &mut Pipeline, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        self.check_export(folder)?;
        if pipeline.comm().rank() > 0 {
            pipeline.export(folder)?;
        } else {
            let (files, draft) = (self.files_beside_weights()?, |name: &str| folder.join(format!("{name}.tmp")));
            fs::create_dir_all(folder).map_err(|error| Error::file(folder, error))?;
            for (name, bytes) in &files {
                fs::write(draft(name), bytes).map_err(|error| Error::file(&draft(name), error))?;
            }
            pipeline.export(folder)?;
            for name in TOKENIZER_FILES.into_iter().chain(["config.json"]) {
                let path = folder.join(name);
                match files.contains_key(name) {
                    true => fs::rename(draft(name), &path),
                    false if path.symlink_metadata().is_ok() => fs::remove_file(&path),
                    false => Ok(()),
                }
                .map_err(|error| Error::file(&path, error))?;
            }
        }
        Ok(pipeline.comm().barrier().map_err(girandole_runtime::Error::from)?)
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

    fn files_beside_weights(&self) -> Result<BTreeMap<&'static str, Vec<u8>>> {
        // transformers has other defaults for nulls and old spellings, so what we took them for is written out.
        let mut config = self.config.entries.clone();
        config.retain(|key, value| key != "torch_dtype" && (!value.is_null() || key.ends_with("_token_id")));
        let (class, context) = match config["model_type"] == "gpt2" {
            true => ("GPT2LMHeadModel", "n_positions"),
            false => ("LlamaForCausalLM", "max_position_embeddings"),
        };
        config.insert("architectures".into(), json!([class]));
        config.insert(context.into(), json!(self.context()));
        config.insert("dtype".into(), json!("float32"));

        let mut files = BTreeMap::from([("config.json", format!("{:#}\n", Value::Object(config)).into_bytes())]);
        for (name, path) in self.folder.iter().flat_map(|own| TOKENIZER_FILES.map(|name| (name, own.join(name)))) {
            if path.exists() {
                files.insert(name, fs::read(&path).map_err(|error| Error::file(&path, error))?);
            }
        }
        if self.tokenizer.is_bytes() && self.vocabulary() >= 256 && !self.lacks_tokenizer() {
            files.insert("tokenizer.json", byte_tokenizer_json().into_bytes());
            files.insert(
                "tokenizer_config.json",
                json!({ "tokenizer_class": "PreTrainedTokenizerFast" }).to_string().into_bytes(),
            );
        }
        Ok(files)
    }
}
