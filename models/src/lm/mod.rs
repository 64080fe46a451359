//! Causal language models, read from and written to Hugging Face folders.

mod arrangement;
mod bitsandbytes;
mod blocks;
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
mod mxfp4;
mod quantized;
mod sample;
mod text;
mod training;
mod weights;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use candle_core::DType;
use girandole_runtime::{Model, Pretrained, TensorSpec, TensorSpecs};

use self::arrangement::Arrangement;
use self::companions::Companions;
use self::config::Config;
use self::decoder::{Decoder, Packing, module_of};
use self::families::{read_decoder, text_config};
use self::lora::Adapter;
pub use self::lora::Lora;
pub use self::sample::Sampling;
use crate::{Error, Result, Tokenizer};

const HEAD: &str = "lm_head.weight";

/// The shape of each of a model's tensors.
type Shapes = BTreeMap<String, Vec<usize>>;

/// GPT-2, Llama, Mistral, Mixtral, Gemma 3, gpt-oss, Qwen2, Qwen3 or Qwen3.5, with or without experts. Of a model that has
/// vision too, it is the text model. Its layers are the embedding, each block, and the head with its final norm.
///
/// It takes token ids of `[rows, length]`, and labels of the same shape that are already shifted by one: the batches
/// of a [`Dataset`](crate::Dataset), whose rows it takes with no padding. Opening one reads no weights; each rank later
/// reads its own.
///
/// A model of your own that calls this one's `build_layer` gets padded rows between the layers, and logits from the last.
/// It must hand on `pretrained` or `initial_value` too, and `role` if there is an adapter. Between the first block
/// that has experts and the last, a second tensor travels with the rows for the [balance loss](Self::balance_loss).
pub struct LanguageModel {
    decoder: Decoder,
    config: Config,
    tensors: TensorSpecs,
    /// The elements of the matrices that each token is multiplied by.
    product_weights: usize,
    folder: Option<PathBuf>,
    /// Its hub id, or its folder's whole path.
    name: Option<String>,
    /// Of a hub model.
    commit: Option<String>,
    /// Those of its files, and of its adapter's.
    weights: Option<Pretrained>,
    /// The files that its weights in 4 bits come from.
    packed_weights: Option<Pretrained>,
    /// Whether its experts are published in MXFP4, but are to be decoded.
    has_mxfp4: bool,
    arrangement: Arrangement,
    is_pretrained: bool,
    adapter: Option<Adapter>,
    is_frozen: bool,
    is_for_pairs: bool,
    tokenizer: Tokenizer,
    /// The end tokens of `generation_config.json`, or else of the config.
    end_tokens: Vec<u32>,
    /// The tokens that training teaches it to stop at.
    taught: Vec<u32>,
    /// A chat template in place of its folder's.
    given_template: Option<String>,
    lacks_tokenizer: bool,
    companions: Companions,
    export_dtype: DType,
    /// The name of the run whose weights an export holds.
    run: Option<String>,
}

impl LanguageModel {
    /// Opens a Hugging Face folder or, with the `hub` feature, fetches a model by its id.
    ///
    /// Without weights, they are drawn from the pipeline's seed. Tokens are those of transformers' `AutoTokenizer`
    /// for the folder. If it has no tokenizer they are bytes, unless the weights were trained for more tokens.
    ///
    /// As in transformers, a PEFT adapter in the folder is [added](Self::adapter), to its base if the folder has no model.
    pub fn open(folder_or_id: impl AsRef<Path>) -> Result<Self> {
        Self::open_revision(folder_or_id, None)
    }

    /// [`open`](Self::open) at a branch, a tag or a commit of a hub model. The default is `main`.
    pub fn open_revision(folder_or_id: impl AsRef<Path>, revision: Option<&str>) -> Result<Self> {
        let given = folder_or_id.as_ref();
        let has_adapter = given.join(lora::CONFIG).exists();
        let base = if has_adapter && !given.join("config.json").exists() { base_of(given)? } else { given.into() };
        let of_base = |error| {
            if base == given {
                error
            } else {
                Error::file(given, format!("it is an adapter, whose base does not open: {error}"))
            }
        };
        let model = Self::open_whole(&base, revision).map_err(of_base)?;
        if has_adapter { model.adapter(given) } else { Ok(model) }
    }

    fn open_whole(folder_or_id: &Path, revision: Option<&str>) -> Result<Self> {
        let (folder, lacks_cached_tokenizer) = locate(folder_or_id, revision, false)?;
        let mut model = Self::new(Config::read(&folder.join("config.json"))?)?;
        if let Some(mut weights) = weights::open(&folder)? {
            (model.arrangement, weights) = Arrangement::read(weights, &model.decoder, &model.shapes())?;
            (weights, model.has_mxfp4) = mxfp4::decoding(weights, &model.decoder, &model.shapes())?;
            if model.decoder.tied {
                weights = weights::tie(weights, model.decoder.family.token_table)?;
                model.decoder.tied = weights.place(HEAD).is_none();
                let config = model.config.clone();
                model = model.find_tensors(&config)?;
            }
            (model.weights, model.is_pretrained) = (Some(weights.clone()), true);
            model.set_packed(bitsandbytes::modules_of_files(&weights, &model.decoder)?);
            model.check_packed(&weights)?;
            let mut plain = model.shapes();
            plain.retain(|name, _| !model.decoder.packed.contains_key(module_of(name)));
            let listing = weights::listing(&folder);
            model.weights.iter().try_for_each(|weights| weights::check(weights, &plain, (&listing, "config.json")))?;
        }
        let unusable = |reason| Tokenizer::unusable(Error::file(&folder, reason));
        model.tokenizer = match lacks_cached_tokenizer {
            true => unusable("its tokenizer is not in the cache, and the hub is offline"),
            false => Tokenizer::of_folder(&folder, &model.config.entries)?,
        };
        model.lacks_tokenizer = model.tokenizer.is_bytes() && model.is_pretrained && model.vocabulary() > 256;
        if model.lacks_tokenizer {
            model.tokenizer =
                unusable("it has weights but no tokenizer: copy that in, or read text as bytes with --byte-tokens");
        }
        model.companions.read(&folder);
        let generation = Config::read(&folder.join(companions::GENERATION)).map(|config| config.end_tokens());
        model.end_tokens = generation.ok().filter(|tokens| !tokens.is_empty()).unwrap_or(model.end_tokens);
        let name = folder_or_id.canonicalize().unwrap_or_else(|_| folder_or_id.into());
        let commit =
            folder.file_name().filter(|_| folder != folder_or_id).map(|commit| commit.to_string_lossy().into());
        Ok(Self { folder: Some(folder), name: name.to_str().map(String::from), commit, ..model })
    }

    /// The folder that has a model's `config.json`. Of a hub model nothing else is fetched, and its name is the commit.
    pub fn config_folder(folder_or_id: impl AsRef<Path>, revision: Option<&str>) -> Result<PathBuf> {
        Ok(locate(folder_or_id.as_ref(), revision, true)?.0)
    }

    /// [`from_config`](Self::from_config) for the `config.json` of a folder or a hub id. Nothing else is read or fetched.
    pub fn open_config(folder_or_id: impl AsRef<Path>) -> Result<Self> {
        Self::new(Config::read(&Self::config_folder(folder_or_id, None)?.join("config.json"))?)
    }

    /// The commit of a hub model.
    pub fn commit(&self) -> Option<&str> {
        self.commit.as_deref()
    }

    /// A model with no weights yet, whose tokens are bytes, from the text of a `config.json`.
    pub fn from_config(json: &str) -> Result<Self> {
        Self::new(Config::parse(Path::new("config.json"), json)?)
    }

    fn new(config: Config) -> Result<Self> {
        let (mut decoder, tokenizer) = (read_decoder(&config)?, Tokenizer::bytes());
        decoder.packed = bitsandbytes::modules_of_config(&config, &decoder)?;
        let has_mxfp4 = decoder.packed.extract_if(.., |_, packing| *packing == Packing::Mxfp4).count() > 0;
        let of_text = text_config(&config)?.filter(|_| config.end_tokens().is_empty());
        let model = Self {
            decoder,
            has_mxfp4,
            arrangement: Arrangement::default(),
            end_tokens: of_text.as_ref().unwrap_or(&config).end_tokens(),
            config: config.clone(),
            tensors: TensorSpecs::default(),
            product_weights: 0,
            is_pretrained: false,
            folder: None,
            name: None,
            weights: None,
            packed_weights: None,
            adapter: None,
            is_frozen: false,
            is_for_pairs: false,
            tokenizer,
            commit: None,
            taught: Vec::new(),
            given_template: None,
            lacks_tokenizer: false,
            companions: Companions::default(),
            export_dtype: DType::F32,
            run: None,
        };
        model.find_tensors(&config)
    }

    /// A layer that cannot be built is an error in `config`.
    fn find_tensors(mut self, config: &Config) -> Result<Self> {
        let (mut tensors, packed) = (TensorSpecs::default(), std::mem::take(&mut self.decoder.packed));
        for index in 0..self.layer_count() {
            let layer = tensors.record(index, DType::F32, &|_| false, |vb| self.decoder.layer(index, &vb, Vec::new()));
            layer.map_err(|error| config.error(error))?;
        }
        self.decoder.packed = packed;
        let router = self.decoder.mixtures().next().map(|(_, experts)| experts.router);
        let met = |(name, spec): (&String, &TensorSpec)| match (spec.stand_in.elem_count(), router) {
            (count, Some(router)) if name.contains(".experts.") => count / router.experts * router.chosen,
            (count, _) if spec.layers != [0] && spec.stand_in.rank() == 2 => count,
            _ => 0,
        };
        let product_weights = tensors.0.iter().map(met).sum();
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

    /// Turns off all dropout, which would add noise to the gap from the reference, and the balance loss, as TRL does.
    #[must_use]
    pub fn for_pairs(mut self) -> Self {
        (self.decoder.dropouts.adapter, self.decoder.balance_loss) = (0.0, 0.0);
        Self { is_for_pairs: true, ..self.dropout(0.0) }
    }

    /// Whether [`for_pairs`](Self::for_pairs) was called.
    pub fn is_for_pairs(&self) -> bool {
        self.is_for_pairs
    }

    /// Replaces the config's `router_aux_loss_coef`. The loss of a model with experts includes this times transformers'
    /// balance loss of each row alone, weighted by the row's scored tokens, so it is the same under any microbatches.
    pub fn balance_loss(mut self, coefficient: f64) -> Result<Self> {
        if self.decoder.mixtures().next().is_none() {
            return Err(Error::Invalid("the model has no experts to balance".into()));
        }
        if !(coefficient.is_finite() && coefficient >= 0.0) {
            return Err(Error::Invalid(format!("the balance loss's coefficient must be 0 or more, not {coefficient}")));
        }
        self.decoder.balance_loss = coefficient;
        Ok(self)
    }

    /// Trains nothing, so that a pipeline which only evaluates or generates holds the weights alone.
    #[must_use]
    pub fn frozen(mut self) -> Self {
        self.keep_mxfp4();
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

    /// The number of weights, with tied ones counted once, and without those that an adapter adds.
    pub fn parameter_count(&self) -> usize {
        self.tensors
            .0
            .iter()
            .filter(|(name, _)| !lora::is_adapters(name))
            .map(|(_, spec)| spec.stand_in.elem_count())
            .sum()
    }

    /// Whether its folder has weights.
    pub fn is_pretrained(&self) -> bool {
        self.is_pretrained
    }

    /// The dtype of most of the plain weights in its files, or `F32` if it has none or they are wider.
    pub fn stored_dtype(&self) -> DType {
        let form = |name: &String| self.weights.as_ref()?.place(name).and_then(|(file, name)| file.form(name).ok());
        let forms: Vec<_> = self.tensors.0.keys().filter(|name| !self.is_in_adapter(name)).filter_map(form).collect();
        let all: usize = forms.iter().map(|(_, shape)| shape.iter().product::<usize>()).sum();
        let count = |dtype: &DType| -> usize {
            forms.iter().filter(|(own, _)| own == dtype).map(|(_, shape)| shape.iter().product::<usize>()).sum()
        };
        let most = |dtype: &DType| self.is_pretrained && 2 * count(dtype) > all;
        [DType::BF16, DType::F16].into_iter().find(most).unwrap_or(DType::F32)
    }
}

/// The model that an adapter's folder names as its base.
fn base_of(adapter: &Path) -> Result<PathBuf> {
    let config = Config::read(&adapter.join(lora::CONFIG))?;
    let base =
        config.find(&["base_model_name_or_path"]).and_then(|(_, name)| name.as_str()).filter(|name| !name.is_empty());
    base.map(PathBuf::from).ok_or_else(|| {
        config.error("it is an adapter that names no base: give that as the model, and this as the adapter")
    })
}

/// The model's folder, and whether the hub may have a tokenizer that could not be fetched into it.
#[cfg_attr(not(feature = "hub"), allow(unused_variables))]
fn locate(folder_or_id: &Path, revision: Option<&str>, config_only: bool) -> Result<(PathBuf, bool)> {
    if folder_or_id.is_dir() {
        return match revision {
            Some(_) => Err(Error::file(folder_or_id, "it is a folder, and only a hub model has a --revision")),
            None => Ok((folder_or_id.into(), false)),
        };
    }
    if folder_or_id.exists() {
        return Err(Error::file(folder_or_id, "it is a file, but a model is a folder that holds a config.json"));
    }
    let id = folder_or_id.to_string_lossy().into_owned();
    #[cfg(feature = "hub")]
    return hub::fetch(&id, revision.unwrap_or("main"), config_only)
        .map_err(|error| Error::hub(&id, format!("cannot be fetched from the hub: {error}")));
    #[cfg(not(feature = "hub"))]
    Err(Error::hub(id, "this build lacks the hub feature"))
}
