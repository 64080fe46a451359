//! Low-rank adapters (LoRA) on a frozen model, in the format of PEFT.

mod experts;
mod export;
mod peft;
mod stopping;
mod table;
mod vision;
mod whole;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use girandole_runtime::{Checkpoint, Pretrained, TensorFile};
use serde_json::{Value, json};

pub(super) use self::table::TableAdapter;
use self::whole::WholeTensors;
use super::config::Config;
use super::decoder::LowRankSize;
use super::{HEAD, LanguageModel, Shapes, weights};
use crate::{Error, Result, Tokenizer};
use girandole_data::text_file::is_present;
use girandole_data::tokenizer::{VOCABULARY_FILES, byte_tokenizer_json};

pub(super) const CONFIG: &str = "adapter_config.json";
pub(super) const WEIGHTS: &str = "adapter_model.safetensors";
/// What PEFT's files put before a tensor's name.
const PREFIX: &str = "base_model.model.";
/// What follows a table's name in that of the rows which replace some of its own.
pub(super) const TOKEN_ROWS: &str = ".token_adapter.trainable_tokens_delta";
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
    trained: Vec<String>,
}

impl Lora {
    /// An adapter of this rank on every linear layer of the blocks, and on their experts.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: rank as f64, targets: None, trained: Vec::new() }
    }

    /// An adapter's output is multiplied by `alpha / rank`. By default that is 1.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Also trains all of the embeddings, the norms or the head whose names end in one of these: PEFT's
    /// `modules_to_save`. A tied embedding and head then part.
    pub fn train(self, modules: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { trained: modules.into_iter().map(Into::into).collect(), ..self }
    }

    /// Adapts only the layers whose names end in one of these, such as `q_proj` or `layers.3.mlp.up_proj`.
    pub fn targets(self, targets: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { targets: Some(targets.into_iter().map(Into::into).collect()), ..self }
    }
}

pub(super) struct Adapter {
    /// PEFT's.
    config: Config,
    pub whole: WholeTensors,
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

/// Whether a tensor is one that an adapter adds to the model.
pub(super) fn is_adapters(tensor: &str) -> bool {
    [".lora_A.weight", ".lora_B.weight", ".lora_embedding_A", ".lora_embedding_B", TOKEN_ROWS]
        .iter()
        .any(|end| tensor.ends_with(end))
}

impl LanguageModel {
    /// Freezes the model, and adds a new adapter that is trained alone. It starts with no effect.
    ///
    /// Checkpoints then hold only the adapter, and an [export](Self::export) is a PEFT folder.
    pub fn lora(self, Lora { rank, alpha, targets, trained }: Lora) -> Result<Self> {
        let of_blocks = || self.decoder.linear_modules().chain(self.decoder.expert_modules()).map(|module| module.name);
        let names = Vec::from_iter(BTreeSet::from_iter(of_blocks().map(|module| short_name(&module).to_string())));
        let [embedding, head] = self.decoder.table_modules();
        let [modules, parameters] = experts::split_targets(targets.unwrap_or(names.clone()), &self.decoder)?;
        let all = || self.decoder.linear_modules().map(|module| module.name).chain([embedding.into(), head.into()]);
        let tables = format!("{}, {head}", short_name(embedding));
        if let Some(unknown) = modules.iter().find(|target| !all().any(|own| peft::ends_in(&own, target))) {
            let names = names.join(", ");
            return Err(Error::Invalid(format!(
                "{unknown:?} is none of the layers to adapt, which are {names}, {tables}"
            )));
        }
        if let Some(unknown) =
            trained.iter().find(|own| own.is_empty() || whole::tensors_of(own, &self.shapes()).count() == 0)
        {
            return Err(Error::Invalid(format!(
                "{unknown:?} is none of the layers to train, which are {tables} and the norms"
            )));
        }
        if rank == 0 || !(alpha.is_finite() && alpha > 0.0) {
            return Err(Error::Invalid(format!("an adapter's rank and alpha must be above 0, not {rank} and {alpha}")));
        }
        let alpha = if alpha.fract() == 0.0 && alpha < 1e15 { json!(alpha as u64) } else { json!(alpha) };
        let mut config = json!({
            "peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none", "r": rank, "lora_alpha": alpha,
            "lora_dropout": 0.0, "target_modules": modules,
            "fan_in_fan_out": self.decoder.family.inputs_first,
        });
        if !parameters.is_empty() {
            config["target_parameters"] = json!(parameters);
        }
        if !trained.is_empty() {
            config["modules_to_save"] = json!(trained);
        }
        self.adapt(Config::parse(Path::new("the adapter"), &config.to_string())?, &Shapes::new())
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
        let (path, config) = (folder.join(WEIGHTS), Config::read(&folder.join(CONFIG))?);
        let file = TensorFile::open(&path)?;
        let shape = |name: String| Ok((whole::own_name(&name), file.form(&name)?.1.into()));
        let stored = file.names().into_iter().map(shape).collect::<Result<Shapes>>()?;
        let is_of_one_expert = |name: &&String| name.contains(".experts.0.");
        if let Some(name) = stored.keys().find(is_of_one_expert) {
            let advice = "Load it with a current PEFT and save it again, which makes one adapter of all experts";
            return Err(Error::file(
                &path,
                format!("it adapts each expert apart, as in {name}, which is not implemented. {advice}"),
            ));
        }
        let mut model = self.adapt(config, &stored)?;
        let own: Shapes = model.shapes().into_iter().filter(|(name, _)| model.is_in_adapter(name)).collect();
        let of_experts: BTreeMap<_, _> =
            own.keys().filter_map(|name| Some((experts::stored_name(name, &model.decoder)?, name.clone()))).collect();
        let own_name =
            |stored: &str| of_experts.get(&whole::bare_name(stored)).cloned().unwrap_or(whole::own_name(stored));
        let given = Pretrained::from(file).rename(own_name)?.without(whole::repeats(&model.decoder));
        let given = experts::in_own_shapes(vision::without_idle_adapters(given, &model.decoder)?, &own)?;
        weights::check(&given, &own, (&path, CONFIG))?;
        model.weights = Some(model.weights.unwrap_or_default().without(own.keys()).join(given)?);
        let taught = Config::read(&folder.join("generation_config.json")).map(|config| config.end_tokens());
        model.stop_at(taught.unwrap_or_default()).tokenizer_of(folder)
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
            (self.tokenizer, self.lacks_tokenizer) = (tokenizer, false);
            self.companions.read(folder);
            self.adapter_mut()?.tokenizer_folder =
                Some(folder.canonicalize().map_err(|error| Error::file(folder, error))?);
        }
        Ok(self)
    }

    /// Adds the adapter that a checkpoint was trained with, if any, and [the rest](Self::as_trained), so that the
    /// checkpoint can be exported.
    pub fn adapter_of(self, checkpoint: &Checkpoint) -> Result<Self> {
        let Some(config) = checkpoint.note(NOTE).filter(|_| self.adapter.is_none()) else {
            return self.as_trained(checkpoint);
        };
        let shape = |name: &str| Ok((name.into(), checkpoint.form(name)?.1.into_dims()));
        let stored = checkpoint.names().map(shape).collect::<Result<_>>()?;
        let model = self.adapt(Config::parse(checkpoint.path(), config)?, &stored)?;
        match checkpoint.note(TOKENIZER_NOTE).map(Path::new) {
            Some(folder) if !folder.is_dir() => {
                Err(Error::file(folder, "the run's tokenizer was in this folder, which is gone"))
            }
            Some(folder) => model.tokenizer_of(folder)?.as_trained(checkpoint),
            None => model.as_trained(checkpoint),
        }
    }

    /// Drops this share of each adapter's input while training.
    pub fn adapter_dropout(mut self, probability: f64) -> Result<Self> {
        let adapter = self.adapter_mut()?;
        adapter.config.entries.insert("lora_dropout".into(), json!(probability));
        let config = adapter.config.clone();
        self.read_adapter_dropout(&config).map(|()| self)
    }

    fn read_adapter_dropout(&mut self, config: &Config) -> Result<()> {
        self.decoder.dropouts.adapter = config.probability("lora_dropout", 0.0)?;
        let has_parameters = config.find(&["target_parameters"]).is_some_and(|(_, names)| names != &json!([]));
        match self.decoder.dropouts.adapter > 0.0 && has_parameters {
            true => Err(config.error("an adapter of experts takes no lora_dropout, as in PEFT")),
            false => Ok(()),
        }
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
        let shapes = self.tensors.0.iter().filter(|(name, _)| self.is_in_adapter(name));
        self.adapter.as_ref().map(|_| shapes.map(|(_, spec)| spec.stand_in.elem_count()).sum())
    }

    fn adapter_mut(&mut self) -> Result<&mut Adapter> {
        self.adapter.as_mut().ok_or_else(|| Error::Invalid("the model has no adapter".into()))
    }

    /// Whether its adapter holds a tensor, in place of the base or beside it.
    pub(super) fn is_in_adapter(&self, name: &str) -> bool {
        self.adapter.as_ref().is_some_and(|adapter| is_adapters(name) || adapter.whole.contains_key(name))
    }

    /// `stored` has the tensors that a file or a checkpoint gives the adapter. Until then it starts as a new one.
    fn adapt(mut self, mut config: Config, stored: &Shapes) -> Result<Self> {
        if self.adapter.is_some() {
            let advice = "It is trained on as it is, or girandole export --merge makes a model with none";
            return Err(Error::Invalid(format!("the model has an adapter already. {advice}")));
        }
        let (base, was_tied) = (self.shapes(), self.decoder.tied);
        self.decoder.adapters = peft::read(&config, &self.decoder)?;
        self.read_adapter_dropout(&config)?;
        self.keep_mxfp4();
        let whole = whole::read(&config, &mut self.decoder, &base, stored)?;
        // PEFT drops the head's name from what it saves of a tied pair, but needs it to tie them again.
        let is_pair = self.decoder.tied && whole.get(self.decoder.family.token_table) == Some(&true);
        let names = config.entries.get_mut("modules_to_save").and_then(Value::as_array_mut);
        let head = json!(self.decoder.table_modules()[1]);
        names.filter(|names| is_pair && !names.contains(&head)).into_iter().for_each(|names| names.push(head.clone()));
        let mut weights = self.weights.take().unwrap_or_else(|| Pretrained::default().allow_missing(["*"]));
        if was_tied && !self.decoder.tied {
            weights = weights.alias(self.decoder.family.token_table, HEAD)?;
        }
        self.weights = Some(weights.allow_missing(["*.lora_*".into(), format!("*{TOKEN_ROWS}")]));
        let model = self.find_tensors(&config)?;
        Ok(Self { adapter: Some(Adapter { config, whole, merges: false, tokenizer_folder: None }), ..model })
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
