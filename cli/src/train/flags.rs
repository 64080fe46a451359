//! The command line.

use std::path::PathBuf;

use clap::Parser;

use super::data::DataFlags;
use crate::adapter_flags::AdapterFlags;
use crate::flags::{LayoutFlags, Precision, count, number, share};

/// Trains a language model through a pipeline. With no flags: a small byte-level GPT-2 on short stories, over 2 ranks.
#[derive(Parser)]
#[command(name = "pipeline_gpt", allow_negative_numbers = true, args_override_self = true)]
pub struct Flags {
    /// A Hugging Face folder or id. Without weights they are drawn from --seed; without a tokenizer, tokens are bytes
    #[arg(long, value_name = "DIR|HUB_ID", help_heading = "Model and data")]
    pub model: Option<PathBuf>,
    #[command(flatten)]
    pub data: DataFlags,
    /// Rows in one step, over all replicas [default: 16, or what the sizes of --microbatches add up to]
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 20), help_heading = "Model and data")]
    pub batch_size: Option<usize>,
    /// Inputs in a window of text [default: the model's context, 256 at most]; rows are cut to it
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 24), help_heading = "Model and data")]
    pub seq_len: Option<usize>,
    /// Take rows in the file's order
    #[arg(long, help_heading = "Model and data")]
    pub no_shuffle: bool,

    #[command(flatten)]
    pub adapter: AdapterFlags,

    #[command(flatten)]
    pub layout: LayoutFlags,
    /// The deadline of every wait
    #[arg(long, value_name = "SECONDS", value_parser = number(0.001..=1e6), help_heading = "Pipeline")]
    pub timeout: Option<f64>,

    /// The step to stop after, counted from the start of training
    #[arg(long, value_name = "N", default_value_t = 400, help_heading = "Training")]
    pub steps: u64,
    /// Passes over the training data, in place of --steps
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 20), conflicts_with = "steps", help_heading = "Training")]
    pub epochs: Option<usize>,
    /// The learning rate [default: 0.001; 0.0001 for a model with weights, or 0.0003 for its adapter]
    #[arg(long, value_parser = number(0.0..=f64::MAX), help_heading = "Training")]
    pub lr: Option<f64>,
    /// Steps of linear warm-up
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Training")]
    pub warmup_steps: u64,
    /// Decay along a cosine to this rate at --steps
    #[arg(long, value_parser = number(0.0..=f64::MAX), help_heading = "Training")]
    pub min_lr: Option<f64>,
    /// The decay of AdamW's second moment
    #[arg(long, default_value_t = 0.999, value_parser = share, help_heading = "Training")]
    pub beta2: f64,
    /// Tensors of one dimension do not decay
    #[arg(long, default_value_t = 0.01, value_parser = number(0.0..=f64::MAX), help_heading = "Training")]
    pub weight_decay: f64,
    /// The largest norm of the whole gradient; 0 turns clipping off
    #[arg(long, default_value_t = 1.0, value_parser = number(0.0..=f64::MAX), help_heading = "Training")]
    pub clip: f64,
    /// Overrides the model's config
    #[arg(long, value_name = "P", value_parser = share, help_heading = "Training")]
    pub dropout: Option<f64>,
    /// Of new weights, dropout, the order of rows and the sample
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Training")]
    pub seed: u64,
    /// Also evaluate --eval-data, or what is held out, every N steps
    #[arg(long, value_name = "N", help_heading = "Training")]
    pub eval_every: Option<u64>,

    /// Save here at the end, and on SIGTERM or Ctrl-C
    #[arg(long, value_name = "DIR", help_heading = "Output")]
    pub checkpoint: Option<PathBuf>,
    /// Also save every N steps
    #[arg(long, value_name = "N", requires = "checkpoint", help_heading = "Output")]
    pub checkpoint_every: Option<u64>,
    /// Checkpoints to keep. An older one goes only once a newer one is known to be good
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = count(1..=1 << 20), help_heading = "Output")]
    pub keep: usize,
    /// Continue from the checkpoint, or start afresh if there is none
    #[arg(long, requires = "checkpoint", help_heading = "Output")]
    pub resume: bool,
    /// Write the trained model as a Hugging Face folder, or its adapter as a PEFT folder
    #[arg(long, value_name = "DIR", help_heading = "Output")]
    pub export: Option<PathBuf>,
    /// Export the whole model with the adapter added in
    #[arg(long, requires = "export", requires = "adapted", help_heading = "Output")]
    pub merge: bool,
    /// Of the exported weights
    #[arg(long, default_value = "f32", help_heading = "Output")]
    pub export_dtype: Precision,
    /// The most tokens to generate at the end; 0 for none [default: 240, or 40 with --model]
    #[arg(long, value_name = "N", value_parser = count(0..=1 << 20), help_heading = "Output")]
    pub sample: Option<usize>,
    /// The text that the sample continues [default: the start of the data, or its first prompt]
    #[arg(long, value_name = "TEXT", help_heading = "Output")]
    pub prompt: Option<String>,
    /// Write a line of JSON for each step and evaluation
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub metrics: Option<PathBuf>,
    /// Write the metrics as TensorBoard events
    #[arg(long, value_name = "DIR", help_heading = "Output")]
    pub tensorboard: Option<PathBuf>,
    /// Write all ranks' actions and transfers in Chrome's trace format, or as a picture if FILE ends in .svg
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub trace: Option<PathBuf>,
}
