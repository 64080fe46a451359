//! The command line.

use std::path::PathBuf;

use clap::Parser;

use crate::adapter_flags::AdapterFlags;
use crate::data_flags::DataFlags;
use crate::flags::{ExportDtype, LayoutFlags, count, number, positive, share};
use crate::model_flags::{ModelFlags, Overrides};
use crate::saved::Step;

/// Trains a language model through a pipeline. With no flags: a small byte-level GPT-2 on short stories, over 2 ranks.
#[derive(Parser)]
#[command(name = "pipeline_gpt", allow_negative_numbers = true, args_override_self = true)]
pub struct Flags {
    /// Flags by their long names, as in a run's settings.toml. The command line wins
    #[arg(long, value_name = "FILE.toml")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub model: ModelFlags,
    #[command(flatten)]
    pub data: DataFlags,
    /// Files and folders to evaluate before the first step and after the last, read as --data is
    #[arg(long, value_name = "PATH", num_args = 1.., conflicts_with = "eval_fraction", help_heading = "Model and data")]
    pub eval_data: Vec<PathBuf>,
    /// Hold out this share of the end of the data, and evaluate that [default: 0, or 0.05 of the built-in stories]
    #[arg(long, value_name = "F", value_parser = share, help_heading = "Model and data")]
    pub eval_fraction: Option<f64>,
    /// Rows in one step, over all replicas [default: 16, or what the sizes of --microbatches add up to]
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 20), help_heading = "Model and data")]
    pub batch_size: Option<usize>,
    /// Take rows in the file's order
    #[arg(long, help_heading = "Model and data")]
    pub no_shuffle: bool,

    #[command(flatten)]
    pub adapter: AdapterFlags,

    #[command(flatten)]
    pub layout: LayoutFlags,
    /// The deadline of every wait [default: 300]
    #[arg(long, value_name = "SECONDS", value_parser = number(0.001..=1e6), help_heading = "Pipeline")]
    pub timeout: Option<f64>,

    /// The step to stop after, counted from the start of training
    #[arg(long, value_name = "N", help_heading = "Training")]
    pub steps: Option<u64>,
    /// Passes over the training data, such as 3 or 0.5, in place of --steps [default: 1]
    #[arg(long, value_name = "N", value_parser = positive, conflicts_with = "steps", help_heading = "Training")]
    pub epochs: Option<f64>,
    /// The learning rate. With none of these three flags, one that suits the model warms up and then decays
    #[arg(long, value_parser = number(0.0..=f64::MAX), help_heading = "Training")]
    pub lr: Option<f64>,
    /// For rows with chosen and rejected, which train by DPO: the larger, the closer it stays to its start [default: 0.1]
    #[arg(long, value_name = "B", value_parser = positive, help_heading = "Training")]
    pub beta: Option<f64>,
    /// Steps of linear warm-up
    #[arg(long, value_name = "N", help_heading = "Training")]
    pub warmup_steps: Option<u64>,
    /// Decay along a cosine to this rate at the last step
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
    #[command(flatten)]
    pub overrides: Overrides,
    /// Of new weights, dropout, the order of rows and the sample
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Training")]
    pub seed: u64,
    /// Also evaluate --eval-data, or what is held out, every N steps
    #[arg(long, value_name = "N", help_heading = "Training")]
    pub eval_every: Option<u64>,

    /// The run's folder: settings.toml, metrics.jsonl, checkpoints/ and, at the end, model/ [default: a new one under
    /// runs/, unless --checkpoint is given or it trains on the built-in stories]
    #[arg(long, value_name = "DIR", help_heading = "Output")]
    pub output: Option<PathBuf>,
    /// Write only what --checkpoint, --export and --metrics name
    #[arg(long, conflicts_with = "output", help_heading = "Output")]
    pub no_save: bool,
    /// Go on from the newest checkpoint, with the settings that --output holds. If there is none, start afresh
    #[arg(long, help_heading = "Output")]
    pub resume: bool,
    /// Go on from this checkpoint instead, and set the later ones aside
    #[arg(long, value_name = "N|best", requires = "resume", help_heading = "Output")]
    pub step: Option<Step>,
    /// Keep the checkpoints here. One is saved at the end, and on Ctrl-C, SIGTERM or SIGHUP
    #[arg(long, value_name = "DIR", help_heading = "Output")]
    pub checkpoint: Option<PathBuf>,
    /// Also save every N steps
    #[arg(long, value_name = "N", help_heading = "Output")]
    pub checkpoint_every: Option<u64>,
    /// Also save once this long has passed since the last save
    #[arg(long, value_name = "MINUTES", default_value_t = 10.0, value_parser = positive, help_heading = "Output")]
    pub checkpoint_minutes: f64,
    /// Checkpoints to keep beside the best. An older one goes only once a newer one is known to be good
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = count(1..=1 << 20), help_heading = "Output")]
    pub keep: usize,
    /// Write the trained model here as a Hugging Face folder, or its adapter as a PEFT folder
    #[arg(long, value_name = "DIR", help_heading = "Output")]
    pub export: Option<PathBuf>,
    /// Export the whole model with the adapter added in
    #[arg(long, help_heading = "Output")]
    pub merge: bool,
    /// Of the exported weights [default: that of the model's files, or f32 for new weights]
    #[arg(long, help_heading = "Output")]
    pub export_dtype: Option<ExportDtype>,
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

impl Flags {
    /// Whether it trains the built-in model on the built-in stories.
    pub fn is_demo(&self) -> bool {
        self.model.name.is_none() && self.data.paths.is_empty()
    }

    /// Whether rank 0 makes a folder under `runs/`.
    pub fn needs_folder(&self) -> bool {
        self.output.is_none() && self.checkpoint.is_none() && !self.no_save && !self.is_demo()
    }

    pub fn keeps_checkpoints(&self) -> bool {
        self.output.is_some() || self.checkpoint.is_some() || self.needs_folder()
    }

    /// Whether they ask for an evaluation.
    pub fn evaluates(&self) -> bool {
        self.eval_fraction.is_some_and(|fraction| fraction > 0.0) || !self.eval_data.is_empty()
    }
}
