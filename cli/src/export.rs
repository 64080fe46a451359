//! `girandole export`: a Hugging Face folder from a checkpoint, or from an adapter and its base.

use std::path::{Path, PathBuf};

use girandole_models::{self as models, LanguageModel};
use girandole_runtime::Checkpoint;

use crate::flags::{ExportDtype, blame, export_dtype};
use crate::paths::{quoted, within};
use crate::saved::WeightsFlags;
use crate::train;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("source").args(["checkpoint", "adapter"]).required(true).multiple(true)))]
pub struct ExportArgs {
    #[command(flatten)]
    weights: WeightsFlags,
    /// The folder to write
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
    /// Write the whole model with the adapter added in, not a PEFT folder
    #[arg(long)]
    merge: bool,
    /// Of the weights [default: that of the model's files, or f32 for new weights]
    #[arg(long)]
    export_dtype: Option<ExportDtype>,
}

fn prepare(args: &ExportArgs) -> Result<(LanguageModel, Option<Checkpoint>), String> {
    if args.weights.checkpoint.is_none() && !args.merge {
        return Err("--adapter is a PEFT folder already: add --merge for a whole model".into());
    }
    let (mut model, checkpoint) = args.weights.open(None)?;
    if args.merge {
        model = model.merge_on_export().map_err(|_| "--merge: the checkpoint holds no adapter")?;
    }
    let checkpoints = checkpoint.as_ref().and_then(|checkpoint| checkpoint.path().parent());
    if let Some(folder) = checkpoints.filter(|folder| within(&args.to, folder).is_some()) {
        return Err(format!("--to {} is in the checkpoints' folder {}", args.to.display(), folder.display()));
    }
    let of_adapter = |folder: &Path| Some(format!("merge of {}", folder.canonicalize().ok()?.display()));
    let run = checkpoint.as_ref().map_or_else(|| args.weights.adapter.as_deref().and_then(of_adapter), train::run_of);
    let dtype = export_dtype(args.export_dtype, &model);
    let model = model.export_dtype(dtype).of_run(run);
    model.check_export(&args.to).map_err(blame("to"))?;
    Ok((model, checkpoint))
}

/// What follows the name of an export, if it is a merge whose base is not the files' own values.
pub fn merged_base(model: &LanguageModel) -> &'static str {
    if model.is_quantized() && model.exports_whole() {
        ", as the adapter plus the base decoded from 4 bits"
    } else {
        ""
    }
}

/// Returns the output, or an error and its exit code.
pub fn export(args: &ExportArgs) -> Result<String, (String, u8)> {
    let (model, checkpoint) = prepare(args).map_err(|refusal| (refusal, 2))?;
    let base = merged_base(&model);
    let Some(checkpoint) = checkpoint else {
        model.export_merged(&args.to).map_err(|error| (error.to_string(), 1))?;
        return Ok(format!("exported the merged model to {}{base}\n", quoted(&args.to)));
    };
    model.export_checkpoint(&checkpoint, &args.to).map_err(|error| match error {
        models::Error::Runtime(girandole_runtime::Error::Invalid(_)) => {
            (format!("{} cannot be exported with this --model: {error}", checkpoint.path().display()), 2)
        }
        _ => (error.to_string(), 1),
    })?;
    Ok(format!("exported step {} to {}{base}\n", checkpoint.step(), quoted(&args.to)))
}
