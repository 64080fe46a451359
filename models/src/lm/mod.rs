//! Causal language models, read from and written to Hugging Face folders.

mod building;
mod checkpoint;
mod companions;
mod config;
mod decoder;
mod export;
mod families;
#[cfg(feature = "hub")]
mod hub;
mod lora;
mod sample;
mod training;
mod weights;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use candle_core::DType;
use girandole_runtime::{Model, Pretrained, TensorSpecs};

use self::companions::Companions;
use self::config::Config;
use self::decoder::Decoder;
use self::families::read_decoder;
use self::lora::Adapter;
pub use self::lora::Lora;
pub use self::sample::Sampling;
use crate::{Error, Result, TextModel, Tokenizer};

const HEAD: &str = "lm_head.weight";

/// The shape of each of a model's tensors.
type Shapes = BTreeMap<String, Vec<usize>>;

/// GPT-2, Llama, Mistral, Qwen2 or Qwen3. Its layers are the embedding, each block, and the head with its final norm.
///
/// It takes token ids of `[rows, length]`, and labels of the same shape that are already shifted by one: the batches
/// of a [`Dataset`](crate::Dataset), whose rows it takes with no padding. Opening one reads no weights; each rank later
/// reads its own.
///
/// A model of your own that calls this one's `build_layer` gets padded rows between the layers, and logits from the last.
/// It must hand on `pretrained` or `initial_value` too, and `role` if there is an adapter.
pub struct LanguageModel {
    decoder: Decoder,
    config: Config,
    tensors: TensorSpecs,
    /// The elements of the matrices that each token is multiplied by.
    product_weights: usize,
    folder: Option<PathBuf>,
    /// Its hub id, or its folder's whole path.
    name: Option<String>,
    /// Those of its files, and of its adapter's.
    weights: Option<Pretrained>,
    is_pretrained: bool,
    adapter: Option<Adapter>,
    is_frozen: bool,
    tokenizer: Tokenizer,
    /// The end tokens of `generation_config.json`, or else of the config.
    end_tokens: Vec<u32>,
    companions: Companions,
    export_dtype: DType,
    /// The name of the run whose weights an export holds.
    run: Option<String>,
}

impl LanguageModel {
    /// Opens a Hugging Face folder or, with the `hub` feature, fetches a model by its id.
    ///
    /// Without weights, they are drawn from the pipeline's seed. Tokens are those of transformers' `AutoTokenizer`
    /// for the folder, or bytes if it has no tokenizer.
    pub fn open(folder_or_id: impl AsRef<Path>) -> Result<Self> {
        let (folder, lacks_cached_tokenizer) = locate(folder_or_id.as_ref(), false)?;
        let mut model = Self::new(Config::read(&folder.join("config.json"))?)?;
        model.weights = weights::open(&folder, &model.shapes(), model.decoder.family.token_table)?;
        model.is_pretrained = model.weights.is_some();
        model.tokenizer = match lacks_cached_tokenizer {
            true => {
                Tokenizer::unusable(Error::file(&folder, "its tokenizer is not in the cache, and the hub is offline"))
            }
            false => Tokenizer::of_folder(&folder, &model.config.entries)?,
        };
        model.companions.read(&folder);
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
            tensors: TensorSpecs::default(),
            product_weights: 0,
            is_pretrained: false,
            folder: None,
            name: None,
            weights: None,
            adapter: None,
            is_frozen: false,
            tokenizer,
            companions: Companions::default(),
            export_dtype: DType::F32,
            run: None,
        };
        model.find_tensors(&config)
    }

    /// A layer that cannot be built is an error in `config`.
    fn find_tensors(self, config: &Config) -> Result<Self> {
        let mut tensors = TensorSpecs::default();
        for index in 0..self.layer_count() {
            let layer = tensors.record(index, DType::F32, &|_| false, |vb| self.decoder.layer(index, &vb, Vec::new()));
            layer.map_err(|error| config.error(error))?;
        }
        let after_lookups = tensors.0.values().filter(|spec| spec.layers != [0] && spec.stand_in.rank() == 2);
        let product_weights = after_lookups.map(|spec| spec.stand_in.elem_count()).sum();
        Ok(Self { tensors, product_weights, ..self })
    }

    fn shapes(&self) -> Shapes {
        self.tensors.0.iter().map(|(name, spec)| (name.clone(), spec.stand_in.dims().into())).collect()
    }

    /// Replaces every dropout probability of the config.
    #[must_use]
    pub fn dropout(mut self, probability: f64) -> Self {
        self.decoder.set_dropout(probability);
        self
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
        self.tensors.0.values().map(|spec| spec.stand_in.elem_count()).sum()
    }

    /// Whether its folder has weights.
    pub fn is_pretrained(&self) -> bool {
        self.is_pretrained
    }

    /// The dtype of most of the weights in its files, or `F32` if it has none or they are wider.
    pub fn stored_dtype(&self) -> DType {
        let places = self.weights.iter().flat_map(|weights| weights.names().filter_map(|name| weights.place(name)));
        let forms: Vec<_> = places.filter_map(|(file, name)| file.form(name).ok()).collect();
        let count = |dtype: &DType| -> usize {
            forms.iter().filter(|(own, _)| own == dtype).map(|(_, shape)| shape.iter().product::<usize>()).sum()
        };
        let most = |dtype: &DType| self.is_pretrained && 2 * count(dtype) > self.parameter_count();
        [DType::BF16, DType::F16].into_iter().find(most).unwrap_or(DType::F32)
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
        .map_err(|error| Error::hub(&id, format!("cannot be fetched from the hub: {error}")));
    #[cfg(not(feature = "hub"))]
    Err(Error::hub(id, "this build lacks the hub feature"))
}

impl TextModel for LanguageModel {
    fn tokenizer(&self) -> &Tokenizer {
        self.tokenizer()
    }

    fn vocabulary(&self) -> usize {
        self.vocabulary()
    }

    fn context(&self) -> usize {
        self.context()
    }

    fn end_tokens(&self) -> Vec<u32> {
        self.end_tokens()
    }

    fn reads_token_types(&self) -> bool {
        self.decoder.family.reads_token_types
    }
}
