//! The flags of an adapter, which the trainer and `girandole plan` share. It is no interface of the library.
#![allow(missing_docs)]

use std::path::PathBuf;

use crate::flags::{blame, count, positive, share};
use girandole_models::{LanguageModel, Lora};

#[derive(clap::Args, Clone, Default, PartialEq)]
#[command(next_help_heading = "Adapter")]
pub struct AdapterFlags {
    /// Freeze the model, and train a new LoRA adapter of this rank
    #[arg(long, value_name = "R", value_parser = count(1..=1 << 16), conflicts_with = "adapter")]
    lora_rank: Option<usize>,
    /// The adapter's output is multiplied by A / R [default: R]
    #[arg(long, value_name = "A", value_parser = positive, requires = "lora_rank", conflicts_with = "adapter")]
    lora_alpha: Option<f64>,
    /// The ends of the adapted layers' names [default: every linear layer of the blocks, and their experts]
    #[arg(long, value_name = "q_proj,v_proj", requires = "lora_rank", conflicts_with = "adapter")]
    lora_targets: Option<String>,
    /// Also train all of these embeddings, norms or the head: PEFT's modules_to_save
    #[arg(long, value_name = "embed_tokens,lm_head", requires = "lora_rank", conflicts_with = "adapter")]
    lora_train: Option<String>,
    /// Dropout of each adapter's input [default: 0, or that of --adapter]
    #[arg(long, value_name = "P", value_parser = share)]
    pub lora_dropout: Option<f64>,
    /// Start from a PEFT adapter, with its settings, and train it alone
    #[arg(long, value_name = "DIR")]
    pub adapter: Option<PathBuf>,
}

impl AdapterFlags {
    /// The model with the adapter that they ask for, if any.
    pub fn apply(&self, mut model: LanguageModel) -> Result<LanguageModel, String> {
        if let Some(folder) = &self.adapter {
            model = model.adapter(folder).map_err(|error| format!("--adapter: {error}"))?;
        }
        if let Some(rank) = self.lora_rank {
            let mut lora = Lora::new(rank).alpha(self.lora_alpha.unwrap_or(rank as f64));
            let targets = self.lora_targets.as_deref().filter(|&targets| targets != "all-linear");
            if let Some(targets) = targets {
                lora = lora.targets(targets.split(',').map(str::trim));
            }
            lora = lora.train(self.lora_train.iter().flat_map(|modules| modules.split(',')).map(str::trim));
            let flag = match (targets, &self.lora_train) {
                (Some(_), Some(_)) => "lora-targets and --lora-train",
                (Some(_), None) => "lora-targets",
                (None, Some(_)) => "lora-train",
                (None, None) => "lora-rank",
            };
            model = model.lora(lora).map_err(|error| format!("--{flag}: {error}"))?;
        }
        match self.lora_dropout {
            Some(_) if model.adapter_config().is_none() => Err("--lora-dropout needs --lora-rank or --adapter".into()),
            Some(probability) => model.adapter_dropout(probability).map_err(blame("lora-dropout")),
            None => Ok(model),
        }
    }
}
