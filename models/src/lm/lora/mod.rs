//! Low-rank adapters (LoRA) on a frozen model, in the format of PEFT.

mod export;
mod peft;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use girandole_runtime::{Checkpoint, Pretrained, TensorFile};
use serde_json::{Value, json};

use super::config::Config;
use super::decoder::{Decoder, LowRankSize};
use super::{LanguageModel, weights};
use crate::{Error, Result, Tokenizer};
use girandole_data::text_file::is_present;
use girandole_data::tokenizer::{VOCABULARY_FILES, byte_tokenizer_json};

pub(super) const CONFIG: &str = "adapter_config.json";
pub(super) const WEIGHTS: &str = "adapter_model.safetensors";
/// What PEFT's files put before a tensor's name.
const PREFIX: &str = "base_model.model.";
/// The checkpoint's note with the adapter's config.
const NOTE: &str = "adapter_config";
/// Its note with [`Adapter::tokenizer_folder`].
const TOKENIZER_NOTE: &str = "adapter_tokenizer";

/// The settings of a new adapter, for [`LanguageModel::lora`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Lora {
    rank: usize,
    alpha: f64,
    targets: Option<Vec<String>>,
}

impl Lora {
    /// An adapter of this rank on every linear layer of the blocks.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: rank as f64, targets: None }
    }

    /// An adapter's output is multiplied by `alpha / rank`. By default that is 1.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Adapts only the layers whose names end in one of these, such as `q_proj` or `layers.3.mlp.up_proj`.
    pub fn targets(self, targets: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { targets: Some(targets.into_iter().map(Into::into).collect()), ..self }
    }
}

pub(super) struct Adapter {
    /// PEFT's.
    config: Config,
    /// Whether an export is the whole model.
    pub merges: bool,
    /// Its own folder, if that has another tokenizer or chat template than the base model.
    tokenizer_folder: Option<PathBuf>,
}

/// The last part of a module's name.
fn short_name(module: &str) -> &str {
    module.rsplit('.').next().unwrap_or(module)
}

/// The adapters of a model's linear layers, by their modules' names.
pub(super) type LowRankSizes = BTreeMap<String, LowRankSize>;

pub(super) fn is_adapters(tensor: &str) -> bool {
    tensor.ends_with(".lora_A.weight") || tensor.ends_with(".lora_B.weight")
}

impl LanguageModel {
    /// Freezes the model, and adds a new adapter that is trained alone. It starts with no effect.
    ///
    /// Checkpoints then hold only the adapter, and an [export](Self::export) is a PEFT folder.
    pub fn lora(self, Lora { rank, alpha, targets }: Lora) -> Result<Self> {
        let modules: Vec<_> = self.decoder.linear_modules().map(|module| module.name).collect();
        let mut names: Vec<_> = modules.iter().map(|module| short_name(module).to_string()).collect();
        names.sort();
        names.dedup();
        let is_unknown = |target: &&String| !modules.iter().any(|module| peft::ends_in(module, target));
        if let Some(unknown) = targets.iter().flatten().find(is_unknown) {
            let names = names.join(", ");
            return Err(Error::Invalid(format!("{unknown:?} is none of the blocks' linear layers, which are {names}")));
        }
        if rank == 0 || !(alpha.is_finite() && alpha > 0.0) {
            return Err(Error::Invalid(format!("an adapter's rank and alpha must be above 0, not {rank} and {alpha}")));
        }
        let alpha = if alpha.fract() == 0.0 && alpha < 1e15 { json!(alpha as u64) } else { json!(alpha) };
        let config = json!({
            "peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none", "r": rank, "lora_alpha": alpha,
            "lora_dropout": 0.0, "target_modules": targets.unwrap_or(names),
            "fan_in_fan_out": self.decoder.family.inputs_first,
        });
        self.adapt(Config::parse(Path::new("the adapter"), &config.to_string())?, None)
    }

    /// As [`lora`](Self::lora), with the settings and the weights of a PEFT folder, and its tokenizer if it has one.
    pub fn adapter(self, folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        if !folder.join(CONFIG).exists() {
            let advice =
                if folder.exists() { "A checkpoint must first be exported" } else { "There is no such folder" };
            return Err(Error::file(
                folder,
                format!("an adapter is a folder that holds {CONFIG} and {WEIGHTS}. {advice}"),
            ));
        }
        if !folder.join(WEIGHTS).exists() {
            return Err(Error::file(folder, format!("it has no {WEIGHTS}, and weights are read in no other format")));
        }
        self.adapt(Config::read(&folder.join(CONFIG))?, Some(TensorFile::open(&folder.join(WEIGHTS))?))?
            .tokenizer_of(folder)
    }

    /// Trainers save the tokenizer beside an adapter, often with a chat template that the base model lacks.
    fn tokenizer_of(mut self, folder: &Path) -> Result<Self> {
        let read = |folder: &Path, name: &str| std::fs::read(folder.join(name)).ok();
        if !VOCABULARY_FILES.iter().any(|name| is_present(&folder.join(name))) {
            let [own, base] = [Some(folder), self.folder.as_deref()].map(|folder| read(folder?, "chat_template.jinja"));
            let reason =
                "it has a chat template of its own, but no tokenizer: copy the model's tokenizer files into it";
            return if own.is_none() || own == base { Ok(self) } else { Err(Error::file(folder, reason)) };
        }
        let tokenizer = Tokenizer::of_folder(folder, &self.config.entries)?;
        let is_same = match self.tokenizer.is_bytes() {
            true => read(folder, "tokenizer.json") == Some(byte_tokenizer_json().into_bytes()),
            false => tokenizer.fingerprint().ok() == self.tokenizer.fingerprint().ok(),
        };
        if !is_same {
            self.tokenizer = tokenizer;
            self.companions.read(folder);
            self.adapter_mut()?.tokenizer_folder =
                Some(folder.canonicalize().map_err(|error| Error::file(folder, error))?);
        }
        Ok(self)
    }

    /// Adds the adapter that a checkpoint was trained with, if any, so that the checkpoint can be exported.
    pub fn adapter_of(self, checkpoint: &Checkpoint) -> Result<Self> {
        let Some(config) = checkpoint.note(NOTE) else { return Ok(self) };
        let model = self.adapt(Config::parse(checkpoint.path(), config)?, None)?;
        match checkpoint.note(TOKENIZER_NOTE).map(Path::new) {
            Some(folder) if !folder.is_dir() => {
                Err(Error::file(folder, "the run's tokenizer was in this folder, which is gone"))
            }
            Some(folder) => model.tokenizer_of(folder),
            None => Ok(model),
        }
    }

    /// Drops this share of each adapter's input while training.
    pub fn adapter_dropout(mut self, probability: f64) -> Result<Self> {
        let adapter = self.adapter_mut()?;
        adapter.config.entries.insert("lora_dropout".into(), json!(probability));
        self.decoder.dropouts.adapter = adapter.config.probability("lora_dropout", 0.0)?;
        Ok(self)
    }

    /// Makes an [export](Self::export) the whole model, with the adapter added into its weights.
    pub fn merge_on_export(mut self) -> Result<Self> {
        self.adapter_mut()?.merges = true;
        Ok(self)
    }

    /// Its adapter's settings, as PEFT's `adapter_config.json` has them.
    pub fn adapter_config(&self) -> Option<&serde_json::Map<String, Value>> {
        self.adapter.as_ref().map(|adapter| &adapter.config.entries)
    }

    /// The number of its adapter's weights, if it has one.
    pub fn adapter_parameter_count(&self) -> Option<usize> {
        let shapes = self.tensors.0.iter().filter(|(name, _)| is_adapters(name));
        self.adapter.as_ref().map(|_| shapes.map(|(_, spec)| spec.stand_in.elem_count()).sum())
    }

    fn adapter_mut(&mut self) -> Result<&mut Adapter> {
        self.adapter.as_mut().ok_or_else(|| Error::Invalid("the model has no adapter".into()))
    }

    fn adapt(mut self, config: Config, file: Option<TensorFile>) -> Result<Self> {
        if self.adapter.is_some() {
            return Err(Error::Invalid("the model has an adapter already".into()));
        }
        let (adapters, dropout) = (peft::read(&config, &self.decoder)?, config.probability("lora_dropout", 0.0)?);
        let mut decoder = Decoder { adapters, ..self.decoder };
        decoder.dropouts.adapter = dropout;
        self = Self { decoder, ..self }.find_tensors(&config)?;
        let adapter = match file {
            Some(file) => {
                let (path, adapter) = (file.path().to_path_buf(), Pretrained::from(file));
                let own = self.shapes().into_iter().filter(|(name, _)| is_adapters(name));
                weights::check(
                    &adapter,
                    &own.map(|(name, shape)| (format!("{PREFIX}{name}"), shape)).collect(),
                    (&path, CONFIG),
                )?;
                adapter.rename(|name| name[PREFIX.len()..].into())?
            }
            None => Pretrained::default().allow_missing(["*.lora_?.weight"]),
        };
        let base = self.weights.take().unwrap_or_else(|| Pretrained::default().allow_missing(["*"]));
        let weights = Some(base.join(adapter)?);
        Ok(Self { weights, adapter: Some(Adapter { config, merges: false, tokenizer_folder: None }), ..self })
    }

    /// Lets a checkpoint be exported with no flags. They are not compared on a resume.
    pub(super) fn adapter_notes(&self) -> Vec<(&'static str, String)> {
        let Some(Adapter { config, tokenizer_folder, .. }) = &self.adapter else { return Vec::new() };
        let folder = tokenizer_folder.iter().map(|folder| (TOKENIZER_NOTE, folder.to_string_lossy().into()));
        folder.chain([(NOTE, Value::Object(config.entries.clone()).to_string())]).collect()
    }

    /// Refuses a checkpoint of an adapter for a model with none, and the reverse.
    pub(super) fn check_adapter_of(&self, checkpoint: &Checkpoint) -> Result<()> {
        let reason = match (checkpoint.names().find(|name| is_adapters(name)), &self.adapter) {
            (Some(_), None) => "it holds an adapter, but the model has none: give the adapter's settings again",
            (None, Some(_)) => "it holds a whole model, not an adapter: export it, and adapt the export",
            _ => return Ok(()),
        };
        Err(Error::file(checkpoint.path(), reason))
    }
}
