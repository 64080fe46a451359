//! `girandole export`: a Hugging Face folder from a checkpoint.

use std::path::PathBuf;

use crate::flags::Precision;
use girandole_models::{self as models, LanguageModel};
use girandole_runtime::Checkpoint;

#[derive(clap::Args)]
pub struct ExportArgs {
    /// The Hugging Face folder or id that was trained. It gives the config and the tokenizer
    #[arg(long, value_name = "DIR|HUB_ID")]
    model: PathBuf,
    /// The run's folder of checkpoints, of which the newest is taken
    #[arg(long, value_name = "DIR")]
    checkpoint: PathBuf,
    /// The folder to write
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
    /// For an adapter's checkpoint: write the whole model with the adapter added in, not a PEFT folder
    #[arg(long)]
    merge: bool,
    /// Of the weights
    #[arg(long, default_value = "f32")]
    export_dtype: Precision,
}

/// Returns the output, or an error and its exit code.
pub fn export(args: &ExportArgs) -> Result<String, (String, u8)> {
    let refusal = |flag: &str, error: &dyn std::fmt::Display| (format!("--{flag}: {error}"), 2);
    let model = LanguageModel::open(&args.model).map_err(|error| refusal("model", &error))?;
    let model = model.export_dtype(args.export_dtype.into());
    let checkpoint = Checkpoint::newest(&args.checkpoint).map_err(|error| refusal("checkpoint", &error))?;
    let missing = || refusal("checkpoint", &format_args!("{} holds no checkpoint", args.checkpoint.display()));
    let checkpoint = checkpoint.ok_or_else(missing)?;
    let mut model = model.adapter_of(&checkpoint).map_err(|error| refusal("checkpoint", &error))?;
    if args.merge {
        model = model.merge_on_export().map_err(|_| refusal("merge", &"the checkpoint holds no adapter"))?;
    }
    model.check_checkpoint(&checkpoint).map_err(|error| refusal("checkpoint", &error))?;
    model.check_export(&args.to).map_err(|error| refusal("to", &error))?;
    model.export_checkpoint(&checkpoint, &args.to).map_err(|error| match error {
        models::Error::Runtime(girandole_runtime::Error::Invalid(_)) => {
            (format!("{} cannot be exported: {error}", checkpoint.path().display()), 2)
        }
        _ => (error.to_string(), 1),
    })?;
    Ok(format!("exported step {} to {}\n", checkpoint.step(), args.to.display()))
}
