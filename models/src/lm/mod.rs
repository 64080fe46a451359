//! Causal language models, read from and written to Hugging Face folders.

mod building;
mod config;
mod decoder;
mod estimate;
mod export;
mod gpt2;
#[cfg(feature = "hub")]
mod hub;
mod llama;
mod lora;
mod mistral;
mod qwen2;
mod qwen3;
mod rope;
mod sample;
mod tensors;
mod weights;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use candle_core::{DType, Tensor};
use candle_nn::VarBuilder;
use girandole_runtime::{Activations, Checkpoint, Context, Estimate, Layer, Loss, Model, Role, TensorFile};
use serde_json::json;

use self::config::Config;
use self::decoder::Decoder;
pub use self::lora::Lora;
use self::lora::{Adapter, is_adapters};
pub use self::sample::Sampling;
use self::tensors::{Shapes, Uses};
use self::weights::Weights;
use crate::layers::CrossEntropy;
use crate::{Error, Result, Tokenizer};

const HEAD: &str = "lm_head.weight";

fn read_decoder(config: &Config) -> Result<Decoder> {
    config.only("quantization_config", &[])?;
    config.only("pruned_heads", &[json!({})])?;
    config.only("is_causal", &[json!(true)])?;
    const KNOWN: &str = "gpt2, llama, mistral, qwen2 or qwen3";
    match config.find(&["model_type"]).map(|(_, kind)| kind) {
        Some(kind) if kind == "gpt2" => gpt2::read(config),
        Some(kind) if kind == "llama" => llama::read(config),
        Some(kind) if kind == "mistral" => mistral::read(config),
        Some(kind) if kind == "qwen2" => qwen2::read(config),
        Some(kind) if kind == "qwen3" => qwen3::read(config),
        Some(kind) => Err(config.error(format!("model_type is {kind}, which is not implemented: it must be {KNOWN}"))),
        None => Err(config.error(format!("it has no model_type, which must be {KNOWN}"))),
    }
}

/// GPT-2, Llama, Mistral, Qwen2 or Qwen3. Its layers are the embedding, each block, and the head with its final norm.
///
/// It takes token ids of `[rows, length]`, and labels of the same shape that are already shifted by one: the batches
/// of a [`Dataset`](crate::Dataset), whose rows it takes with no padding. Opening one reads no weights; each rank later
/// reads its own.
///
/// A model of your own that calls this one's `build_layer` gets padded rows between the layers, and logits from the last.
pub struct LanguageModel {
    decoder: Decoder,
    config: Config,
    shapes: Shapes,
    uses: BTreeMap<String, Uses>,
    folder: Option<PathBuf>,
    /// Its hub id, or its folder's whole path.
    name: Option<String>,
    weights: Option<Weights>,
    adapter: Option<Adapter>,
    is_frozen: bool,
    tokenizer: Tokenizer,
    /// The end tokens of `generation_config.json`, or else of the config.
    end_tokens: Vec<u32>,
    composed: bool,
    export_dtype: DType,
}

impl LanguageModel {
    /// Opens a Hugging Face folder or, with the `hub` feature, fetches a model by its id.
    ///
    /// Without weights, they are drawn from the pipeline's seed. Tokens are those of transformers' `AutoTokenizer`
    /// for the folder, or bytes if it has no tokenizer.
    pub fn open(folder_or_id: impl AsRef<Path>) -> Result<Self> {
        let (folder, lacks_cached_tokenizer) = locate(folder_or_id.as_ref(), false)?;
        let mut model = Self::new(Config::read(&folder.join("config.json"))?)?;
        model.weights = Weights::open(&folder, &model.shapes, model.decoder.family.token_table)?;
        model.tokenizer = match lacks_cached_tokenizer {
            true => {
                Tokenizer::unusable(Error::file(&folder, "its tokenizer is not in the cache, and the hub is offline"))
            }
            false => Tokenizer::of_folder(&folder, &model.config.entries)?,
        };
        let generation = Config::read(&folder.join("generation_config.json")).map(|config| config.end_tokens());
        model.end_tokens = generation.ok().filter(|tokens| !tokens.is_empty()).unwrap_or(model.end_tokens);
        let name = folder_or_id.as_ref().canonicalize().unwrap_or_else(|_| folder_or_id.as_ref().into());
        Ok(Self { folder: Some(folder), name: name.to_str().map(String::from), ..model })
    }

    /// [`from_config`](Self::from_config) for the `config.json` of a folder or a hub id. Nothing else is read or fetched.
    pub fn open_config(folder_or_id: impl AsRef<Path>) -> Result<Self> {
        Self::new(Config::read(&locate(folder_or_id.as_ref(), true)?.0.join("config.json"))?)
    }

    /// A model with no weights yet, whose tokens are bytes, from the text of a `config.json`.
    pub fn from_config(json: &str) -> Result<Self> {
        Self::new(Config::parse(Path::new("config.json"), json)?)
    }

    fn new(config: Config) -> Result<Self> {
        let (decoder, tokenizer) = (read_decoder(&config)?, Tokenizer::bytes());
        let model = Self {
            decoder,
            end_tokens: config.end_tokens(),
            config: config.clone(),
            shapes: Shapes::new(),
            uses: BTreeMap::new(),
            folder: None,
            name: None,
            weights: None,
            adapter: None,
            is_frozen: false,
            tokenizer,
            composed: false,
            export_dtype: DType::F32,
        };
        model.find_tensors(&config)
    }

    /// Replaces every dropout probability of the config.
    #[must_use]
    pub fn dropout(mut self, probability: f64) -> Self {
        self.decoder.set_dropout(probability);
        self
    }

    /// Runs its layers as candle operations, even where there are faster kernels.
    #[must_use]
    pub fn force_composed(self, composed: bool) -> Self {
        Self { composed, ..self }
    }

    /// Trains nothing, so that a pipeline which only evaluates or generates holds the weights alone.
    #[must_use]
    pub fn frozen(self) -> Self {
        Self { is_frozen: true, ..self }
    }

    /// The number of different tokens.
    pub fn vocabulary(&self) -> usize {
        self.decoder.vocabulary
    }

    /// The most tokens in a row.
    pub fn context(&self) -> usize {
        self.decoder.context
    }

    /// The number of weights, with tied ones counted once.
    pub fn parameter_count(&self) -> usize {
        self.shapes.values().map(|shape| shape.iter().product::<usize>()).sum()
    }

    /// Whether its folder has weights.
    pub fn is_pretrained(&self) -> bool {
        self.weights.is_some()
    }

    /// Whether its weights were trained for more tokens than bytes, yet its folder has no tokenizer.
    pub fn lacks_tokenizer(&self) -> bool {
        self.tokenizer.is_bytes() && self.is_pretrained() && self.vocabulary() > 256
    }

    /// Its tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The tokens that end a text: the tokenizer's, and then those of `generation_config.json` or the config.
    pub fn end_tokens(&self) -> Vec<u32> {
        let all = self.tokenizer.end_token().into_iter().chain(self.end_tokens.iter().copied());
        all.filter(|&token| (token as usize) < self.vocabulary()).collect()
    }

    /// Whether `token_type_ids` change its output in transformers. Only GPT-2 reads them.
    pub(crate) fn reads_token_types(&self) -> bool {
        self.decoder.family.reads_token_types
    }

    /// Notes for `Pipeline::save`, of what tensors' shapes do not tell about the model.
    pub fn checkpoint_notes(&self) -> Vec<(&'static str, String)> {
        self.decoder.notes().into_iter().chain(self.adapter_notes()).collect()
    }

    /// Refuses the checkpoint of another model, before a job is started on it.
    pub fn check_checkpoint(&self, checkpoint: &Checkpoint) -> Result<()> {
        self.check_adapter_of(checkpoint)?;
        let saved = self.shapes.clone().into_iter().filter(|(name, _)| self.role(name) != Role::Base);
        checkpoint.check_shapes(&saved.collect())?;
        Ok(self.decoder.notes().iter().try_for_each(|(key, value)| checkpoint.check_note(key, value))?)
    }
}

/// The model's folder, and whether the hub may have a tokenizer that could not be fetched into it.
#[cfg_attr(not(feature = "hub"), allow(unused_variables))]
fn locate(folder_or_id: &Path, config_only: bool) -> Result<(PathBuf, bool)> {
    if folder_or_id.is_dir() {
        if folder_or_id.join(lora::CONFIG).exists() && !folder_or_id.join("config.json").exists() {
            return Err(Error::file(
                folder_or_id,
                "it is an adapter: give its base as the model, and it as the adapter",
            ));
        }
        return Ok((folder_or_id.into(), false));
    }
    if folder_or_id.exists() {
        return Err(Error::file(folder_or_id, "it is a file, but a model is a folder that holds a config.json"));
    }
    let id = folder_or_id.to_string_lossy().into_owned();
    #[cfg(feature = "hub")]
    return hub::fetch(&id, config_only)
        .map_err(|error| Error::Hub { id, reason: format!("cannot be fetched from the hub: {error}") });
    #[cfg(not(feature = "hub"))]
    Err(Error::Hub { id, reason: "this build lacks the hub feature".into() })
}

impl Model for LanguageModel {
    fn layer_count(&self) -> usize {
        self.decoder.blocks + 2
    }

    fn build_layer(&self, index: usize, vb: VarBuilder) -> candle_core::Result<Box<dyn Layer>> {
        self.decoder.layer(index, &vb, self.composed)
    }

    fn loss(&self, output: &Activations, labels: &Activations, context: &Context) -> candle_core::Result<Loss> {
        CrossEntropy::new().force_composed(self.composed).apply(output.single()?, labels.single()?, context)
    }

    fn unpadded_row_cost(&self, length: usize) -> Option<f64> {
        Some(self.decoder.row_flops(length))
    }

    fn last_layer_has_loss(&self) -> bool {
        true
    }

    fn initial_value(&self, name: &str) -> candle_core::Result<Option<Tensor>> {
        match &self.adapter {
            Some(adapter) if is_adapters(name) => adapter.read(name),
            _ => self.weights.as_ref().map_or(Ok(None), |weights| weights.read(name)),
        }
    }

    fn weight_file(&self, name: &str) -> Option<(&TensorFile, &str)> {
        self.weights.as_ref()?.place(name)
    }

    fn role(&self, name: &str) -> Role {
        match self.adapter {
            _ if self.is_frozen => Role::Frozen,
            Some(_) if !is_adapters(name) => Role::Base,
            _ => Role::Trainable,
        }
    }

    fn continues_rows(&self) -> bool {
        true
    }

    fn chance_loss(&self) -> Option<f64> {
        Some((self.vocabulary() as f64).ln())
    }

    fn estimate(&self) -> Option<Box<dyn Estimate + '_>> {
        Some(Box::new(estimate::OfConfig(self)))
    }

    fn describe(&self) -> String {
        format!("{:?}, pretrained: {}", self.decoder, self.is_pretrained())
    }
}
