//! Causal language models, read from and written to Hugging Face folders.

mod config;
mod export;
mod gpt2;
#[cfg(feature = "hub")]
mod hub;
mod llama;
mod sample;
mod weights;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use girandole_runtime::{Activations, Checkpoint, Context, Layer, Loss, Model};
use parking_lot::Mutex;
use serde_json::json;

use self::config::Config;
pub use self::sample::Sampling;
use self::weights::Weights;
use crate::layers::{CrossEntropy, Dropout, Embedding, Linear, Norm, Sequence};
use crate::{Error, Result, Tokenizer};

const HEAD: &str = "lm_head.weight";
const BLOCK_LIMIT: usize = 4096;
const TENSOR_LIMIT: usize = 1 << 32;

/// The shape of each of a model's tensors.
type Shapes = BTreeMap<String, Vec<usize>>;

#[derive(Clone, Copy, Debug)]
struct Sizes {
    vocabulary: usize,
    context: usize,
    width: usize,
    blocks: usize,
    heads: usize,
    tied: bool,
    /// The standard deviation of new weights.
    spread: f64,
}

impl Sizes {
    fn init(&self) -> Init {
        Init::Randn { mean: 0.0, stdev: self.spread }
    }
}

/// What differs between families of models.
trait Architecture: std::fmt::Debug + Send + Sync {
    fn sizes(&self) -> &Sizes;
    /// The name of the token embedding, which a tied head shares.
    fn token_table(&self) -> &'static str;
    /// Settings that no tensor's shape shows. Checkpoints hold these, so their spelling must never change.
    fn notes(&self) -> Vec<(&'static str, String)>;
    fn set_dropout(&mut self, probability: f64);
    fn embedding(&self, vb: &VarBuilder) -> candle_core::Result<(Embedding, Dropout)>;
    fn block(&self, index: usize, vb: &VarBuilder, composed: bool) -> candle_core::Result<Box<dyn Layer>>;
    fn final_norm(&self, vb: &VarBuilder) -> candle_core::Result<Norm>;
}

fn architecture(config: &Config) -> Result<Box<dyn Architecture>> {
    config.only("quantization_config", &[])?;
    config.only("pruned_heads", &[json!({})])?;
    config.only("is_causal", &[json!(true)])?;
    let architecture: Box<dyn Architecture> = match config.find(&["model_type"]).map(|(_, kind)| kind) {
        Some(kind) if kind == "gpt2" => Box::new(gpt2::Gpt2::new(config)?),
        Some(kind) if kind == "llama" => Box::new(llama::Llama::new(config)?),
        Some(kind) => {
            return Err(config.error(format!("model_type is {kind}, but only gpt2 and llama are implemented")));
        }
        None => return Err(config.error("it has no model_type, which must be gpt2 or llama")),
    };
    match architecture.sizes().blocks {
        blocks if blocks > BLOCK_LIMIT => {
            Err(config.error(format!("it has {blocks} layers, past the limit of {BLOCK_LIMIT}")))
        }
        _ => Ok(architecture),
    }
}

/// GPT-2 or Llama. Its layers are the embedding, each block, and the head with its final norm.
///
/// It takes token ids of `[rows, length]`, and labels of the same shape that are already shifted by one: the batches
/// of a [`Dataset`](crate::Dataset). Opening one reads no weights; each rank later reads its own.
pub struct LanguageModel {
    architecture: Box<dyn Architecture>,
    config: Config,
    shapes: Shapes,
    folder: Option<PathBuf>,
    weights: Option<Weights>,
    tokenizer: Tokenizer,
    /// The end tokens of `generation_config.json`, or else of the config.
    end_tokens: Vec<u32>,
    composed: bool,
}

impl LanguageModel {
    /// Opens a Hugging Face folder or, with the `hub` feature, fetches a model by its id.
    ///
    /// Without weights, they are drawn from the pipeline's seed. Tokens are those of transformers' `AutoTokenizer`
    /// for the folder, or bytes if it has no tokenizer.
    pub fn open(folder_or_id: impl AsRef<Path>) -> Result<Self> {
        let (folder, lacks_cached_tokenizer) = locate(folder_or_id.as_ref())?;
        let mut model = Self::new(Config::read(&folder.join("config.json"))?)?;
        model.weights = Weights::open(&folder, &model.shapes, model.architecture.token_table())?;
        model.tokenizer = match lacks_cached_tokenizer {
            true => {
                Tokenizer::unusable(Error::file(&folder, "its tokenizer is not in the cache, and the hub is offline"))
            }
            false => Tokenizer::of_folder(&folder, &model.config.entries)?,
        };
        let generation = Config::read(&folder.join("generation_config.json")).map(|config| config.end_tokens());
        model.end_tokens = generation.ok().filter(|tokens| !tokens.is_empty()).unwrap_or(model.end_tokens);
        Ok(Self { folder: Some(folder), ..model })
    }

    /// A model with no weights yet, whose tokens are bytes, from the text of a `config.json`.
    pub fn from_config(json: &str) -> Result<Self> {
        Self::new(Config::parse(Path::new("config.json"), json)?)
    }

    fn new(config: Config) -> Result<Self> {
        let (architecture, tokenizer) = (architecture(&config)?, Tokenizer::bytes());
        let model = Self {
            architecture,
            end_tokens: config.end_tokens(),
            config,
            shapes: Shapes::new(),
            folder: None,
            weights: None,
            tokenizer,
            composed: false,
        };
        let survey = Mutex::new(Shapes::new());
        for index in 0..model.layer_count() {
            let vb = VarBuilder::from_backend(Box::new(Survey(&survey)), DType::F32, Device::Cpu);
            model.build_layer(index, vb).map_err(|error| model.config.error(error))?;
        }
        Ok(Self { shapes: survey.into_inner(), ..model })
    }

    /// Replaces every dropout probability of the config.
    #[must_use]
    pub fn dropout(mut self, probability: f64) -> Self {
        self.architecture.set_dropout(probability);
        self
    }

    /// Runs the layers' composed forms on the CPU too, as a GPU does.
    #[must_use]
    pub fn force_composed(self, composed: bool) -> Self {
        Self { composed, ..self }
    }

    /// The number of different tokens.
    pub fn vocabulary(&self) -> usize {
        self.architecture.sizes().vocabulary
    }

    /// The most tokens in a row.
    pub fn context(&self) -> usize {
        self.architecture.sizes().context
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

    /// Whether `token_type_ids` change its output in transformers. Llama takes no notice of them.
    pub(crate) fn reads_token_types(&self) -> bool {
        self.config.entries["model_type"] == "gpt2"
    }

    /// Notes for `Pipeline::save`, of what tensors' shapes do not tell about the model.
    pub fn checkpoint_notes(&self) -> Vec<(&'static str, String)> {
        [vec![("attention_heads", self.architecture.sizes().heads.to_string())], self.architecture.notes()].concat()
    }

    /// Refuses the checkpoint of another model, before a job is started on it.
    pub fn check_checkpoint(&self, checkpoint: &Checkpoint) -> Result<()> {
        checkpoint.check_shapes(&self.shapes)?;
        Ok(self.checkpoint_notes().iter().try_for_each(|(key, value)| checkpoint.check_note(key, value))?)
    }
}

/// The model's folder, and whether the hub may have a tokenizer that could not be fetched into it.
fn locate(folder_or_id: &Path) -> Result<(PathBuf, bool)> {
    if folder_or_id.is_dir() {
        return Ok((folder_or_id.into(), false));
    }
    if folder_or_id.exists() {
        return Err(Error::file(folder_or_id, "it is a file, but a model is a folder that holds a config.json"));
    }
    let id = folder_or_id.to_string_lossy().into_owned();
    #[cfg(feature = "hub")]
    return hub::fetch(&id)
        .map_err(|error| Error::Hub { id, reason: format!("cannot be fetched from the hub: {error}") });
    #[cfg(not(feature = "hub"))]
    Err(Error::Hub { id, reason: "this build lacks the hub feature".into() })
}

impl Model for LanguageModel {
    fn layer_count(&self) -> usize {
        self.architecture.sizes().blocks + 2
    }

    fn build_layer(&self, index: usize, vb: VarBuilder) -> candle_core::Result<Box<dyn Layer>> {
        let (architecture, sizes) = (&self.architecture, self.architecture.sizes());
        if index == 0 {
            let (embedding, dropout) = architecture.embedding(&vb)?;
            let rest = Sequence::new().then(dropout).force_composed(self.composed);
            return Ok(Box::new(Entrance(embedding.force_composed(self.composed), rest)));
        }
        if index <= sizes.blocks {
            return architecture.block(index - 1, &vb, self.composed);
        }
        let name = if sizes.tied { architecture.token_table() } else { HEAD };
        let weight = vb.get_with_hints((sizes.vocabulary, sizes.width), name, sizes.init())?;
        let sequence = Sequence::new().then(architecture.final_norm(&vb)?).then(Linear::from_weights(weight, None)?);
        Ok(Box::new(sequence.force_composed(self.composed)))
    }

    fn loss(&self, output: &Activations, labels: &Activations, context: &Context) -> candle_core::Result<Loss> {
        CrossEntropy::new().force_composed(self.composed).apply(output.single()?, labels.single()?, context)
    }

    fn initial_value(&self, name: &str) -> candle_core::Result<Option<Tensor>> {
        self.weights.as_ref().map_or(Ok(None), |weights| weights.read(name))
    }

    fn chance_loss(&self) -> Option<f64> {
        Some((self.vocabulary() as f64).ln())
    }

    fn describe(&self) -> String {
        format!("{:?}, pretrained: {}", self.architecture, self.is_pretrained())
    }
}

struct Entrance(Embedding, Sequence);

impl Layer for Entrance {
    fn run(&self, input: Activations, context: &Context) -> candle_core::Result<Activations> {
        Ok(self.1.apply(&self.0.apply(input.single()?, context)?, context)?.into())
    }
}

/// Notes what the layers ask for, and gives them tensors that take no memory.
struct Survey<'a>(&'a Mutex<Shapes>);

impl SimpleBackend for Survey<'_> {
    fn get(&self, shape: Shape, name: &str, _: Init, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        if shape.dims().iter().fold(1usize, |count, &size| count.saturating_mul(size)) > TENSOR_LIMIT {
            return Err(candle_core::Error::Msg(format!("{name} would be {shape:?}, past the limit of 2^32 elements")));
        }
        self.0.lock().insert(name.into(), shape.dims().into());
        Tensor::zeros((), dtype, device)?.broadcast_as(shape)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        candle_core::bail!("{name} was asked for with no shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        false
    }
}
