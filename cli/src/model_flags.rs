//! The flags that name a model and say how it reads text, and opening it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use girandole_comm::{Communicator, LaunchOptions, Transport};
use girandole_data::text_file::{parse_object, read_text};
use girandole_models::LanguageModel;

use crate::flags::{blame, number, share};
use crate::inference::Failure;

const SMALL_GPT: &str = r#"{
    "model_type": "gpt2", "vocab_size": 256, "n_positions": 64, "n_embd": 128, "n_layer": 4, "n_head": 4,
    "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "bos_token_id": 10, "eos_token_id": 10
}"#;

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Model and data")]
pub struct ModelFlags {
    /// A Hugging Face folder or id. Without weights they are drawn from --seed, and then tokens may be bytes
    #[arg(long = "model", id = "model", value_name = "DIR|HUB_ID")]
    pub name: Option<PathBuf>,
    /// A branch, tag or commit of a hub model [default: main, as the cache has it]
    #[arg(long, value_name = "R", requires = "model")]
    pub revision: Option<String>,
    /// A Jinja template, or a tokenizer_config.json, in place of the model's own. Exports carry it
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
    /// Read text as bytes, for trained weights that have no tokenizer
    #[arg(long)]
    pub byte_tokens: bool,
    /// Hold the blocks' matrices in 4 bits, as the frozen base of an adapter. It changes results
    #[arg(long)]
    pub quantize: Option<Quantization>,
}

/// The flags that replace settings of a model's config, which the trainer and `girandole plan` share.
#[derive(clap::Args, Clone, Copy, Default, PartialEq)]
pub struct Overrides {
    /// Overrides the model's config
    #[arg(long, value_name = "P", value_parser = share, help_heading = "Training")]
    pub dropout: Option<f64>,
    /// The coefficient of the experts' balance loss [default: the config's router_aux_loss_coef]
    #[arg(long, value_name = "C", value_parser = number(0.0..=1e6), help_heading = "Training")]
    pub balance_loss: Option<f64>,
}

impl Overrides {
    /// The name of the checkpoint's note that holds it.
    pub const BALANCE_LOSS: &str = "--balance-loss";

    pub fn apply(self, model: LanguageModel) -> Result<LanguageModel, String> {
        let model = self.dropout.into_iter().fold(model, LanguageModel::dropout);
        self.balance_loss.into_iter().try_fold(model, LanguageModel::balance_loss).map_err(blame("balance-loss"))
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Quantization {
    /// As bitsandbytes does, with its scales quantised again: 4.13 bits a weight
    Nf4,
}

pub fn quantized(model: LanguageModel, quantization: Option<Quantization>) -> LanguageModel {
    match quantization {
        Some(Quantization::Nf4) => model.quantize_nf4(),
        None => model,
    }
}

impl ModelFlags {
    /// That of `--model`, or else the built-in one. `adapt` adds any adapter, whose template `--chat-template` replaces.
    pub fn open(
        &self,
        adapt: impl FnOnce(LanguageModel) -> Result<LanguageModel, String>,
    ) -> Result<LanguageModel, String> {
        let open = |name| LanguageModel::open_revision(name, self.revision.as_deref());
        let mut model =
            self.name.as_ref().map_or_else(|| LanguageModel::from_config(SMALL_GPT), open).map_err(blame("model"))?;
        if self.byte_tokens {
            model = model.byte_tokens();
            if !model.tokenizer().is_bytes() {
                return Err("--byte-tokens is for a model with no tokenizer, and this one has its own".into());
            }
        }
        let model = adapt(quantized(model, self.quantize))?;
        match &self.chat_template {
            Some(path) => model.chat_template(&template(path)?).map_err(blame("chat-template")),
            None => Ok(model),
        }
    }

    /// Under a launcher, has every process fetch the commit of a hub model that rank 0 has, and takes that as the
    /// revision. They keep in touch meanwhile, so that no deadline passes while a download is under way.
    pub fn fetch_together(&mut self, launch: &LaunchOptions) -> Result<(), String> {
        let is_launched = LaunchOptions::launcher_world_size().is_ok_and(|world| world.is_some_and(|world| world > 1));
        let Some(id) = self.name.as_ref().filter(|name| is_launched && !name.exists()) else { return Ok(()) };
        let fetch = |comm: Communicator| {
            let is_first = comm.rank() == 0;
            let commit = || {
                let folder = is_first.then(|| LanguageModel::config_folder(id, self.revision.as_deref()));
                Ok(folder
                    .transpose()?
                    .and_then(|folder| Some(folder.file_name()?.to_str()?.into()))
                    .unwrap_or_default())
            };
            match together(&comm, commit)? {
                Ok(commit) => {
                    together(&comm, || LanguageModel::open_revision(id, Some(&commit)).map(|_| commit.clone()))
                }
                refusal => Ok(refusal),
            }
        };
        let fetched = girandole_comm::launch(&launch.clone().transport(Transport::Tcp).graceful_stop(false), fetch);
        self.revision = fetched.map_err(|error| error.to_string())?.pop().transpose().map_err(blame("model"))?;
        Ok(())
    }
}

/// Runs `work` on every rank, for however long it takes. Gives the first failure, or else rank 0's text.
fn together(
    comm: &Communicator,
    work: impl FnOnce() -> girandole_models::Result<String> + Send,
) -> Result<Result<String, String>, Failure> {
    std::thread::scope(|scope| {
        let worker = scope.spawn(work);
        while comm.all_gather_bytes(&[worker.is_finished().into()])?.iter().any(|is_done| is_done[..] != [1]) {
            std::thread::sleep(Duration::from_millis(20));
        }
        let own = worker.join().map_err(|_| "fetching the model panicked")?.map_err(|error| error.to_string());
        let all = comm.all_gather_bytes(&serde_json::to_vec(&own)?)?;
        let all = all
            .iter()
            .map(|bytes| serde_json::from_slice(bytes))
            .collect::<Result<Vec<Result<String, String>>, _>>()?;
        Ok(all.into_iter().collect::<Result<Vec<_>, _>>().map(|mut texts| texts.swap_remove(0)))
    })
}

fn template(path: &Path) -> Result<String, String> {
    let mut source = read_text(path).map_err(blame("chat-template"))?;
    if let Ok(settings) = parse_object(&source, path) {
        source = settings.get("chat_template").and_then(|source| source.as_str()).unwrap_or_default().into();
    }
    match source.contains("messages") {
        true => Ok(source),
        false => Err(format!("--chat-template: {} holds no Jinja template that reads messages", path.display())),
    }
}
