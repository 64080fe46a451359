//! `girandole eval`: a model's loss on some data.

use girandole_models::Dataset;
use girandole_models::layers::BALANCE_LOSS;
use girandole_runtime::{Evaluation, Pipeline};
use serde_json::json;

use crate::data_flags::{self, DataFlags};
use crate::data_progress::Display;
use crate::flags::{blame, check_length, count};
use crate::inference::{Failure, Inference, PipelineFlags};
use crate::paths::quoted;
use crate::saved::WeightsFlags;
use crate::train;

#[derive(clap::Args)]
#[command(args_override_self = true, mut_arg("data", |data| data.required(true)))]
pub struct EvalArgs {
    /// What to print
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
    /// Rows in one pass
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = count(1..=1 << 20))]
    batch_size: usize,
    #[command(flatten)]
    weights: WeightsFlags,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    pipeline: PipelineFlags,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    /// One object
    Json,
}

/// The flags, with the `--columns` of the run unless they have their own.
fn as_trained(args: &EvalArgs, job: &Inference) -> Result<DataFlags, String> {
    let run = args.weights.checkpoint.as_deref().map(train::saved_run).transpose()?.flatten();
    let mut flags = args.data.clone();
    if let Some(columns) = run.and_then(|run| run.columns).filter(|_| flags.columns.is_none()) {
        job.say(format_args!("--data is read with the run's --columns {}", quoted(&columns)));
        flags.columns = Some(columns.parse().map_err(blame("checkpoint"))?);
    }
    Ok(flags)
}

fn open_data(flags: &DataFlags, job: &Inference) -> Result<Dataset, String> {
    check_length(flags.seq_len, &job.model)?;
    if job.has_processes {
        data_flags::check_rereadable("data", &flags.paths)?;
    }
    let data = data_flags::open(("data", &flags.paths), &job.model, flags.options(), job.is_first)?;
    if data.scored_tokens() == 0 {
        let cause = flags.why_unscored(&job.model, &data);
        return Err(format!("--data has no scored tokens, so there is nothing to evaluate{cause}"));
    }
    flags.warnings(&job.model, &data).iter().for_each(|warning| job.say(format_args!("warning: --data: {warning}")));
    Ok(data)
}

/// Returns rank 0's output.
fn evaluate(args: &EvalArgs, job: &Inference, data: &Dataset, pipeline: &mut Pipeline) -> Result<String, Failure> {
    pipeline.comm().agree("data", &format!("the hash {:016x} in batches of {}", data.digest(), args.batch_size))?;
    let (is_first, mut total) = (pipeline.comm().rank() == 0, Evaluation::default());
    let (display, batches) = (Display::new("data", is_first), data.rows().div_ceil(args.batch_size) as u64);
    for (done, batch) in (1..).zip(data.batches(args.batch_size)) {
        total = total + pipeline.evaluate(&batch?)?;
        display.show_task("evaluating", done, Some(batches));
    }
    let loss = total.loss().filter(|loss| loss.is_finite());
    let loss = loss.ok_or("the loss is not finite: the weights are damaged, or have diverged")?;
    let perplexity = (loss - total.metrics.get(BALANCE_LOSS).unwrap_or(0.0)).exp();
    let metrics = || total.metrics.iter().filter_map(|(name, metric)| Some((name, metric.mean()?)));
    let (scored, step) = (data.scored_tokens(), job.checkpoint.as_ref().map(|own| own.step()));
    Ok(match args.format {
        _ if !is_first => String::new(),
        Format::Json => {
            let rows = data.rows();
            let mut all =
                json!({ "loss": loss, "perplexity": perplexity, "scored_tokens": scored, "rows": rows, "step": step });
            metrics().for_each(|(name, value)| all[name] = json!(value));
            format!("{all}\n")
        }
        Format::Text => format!(
            "{}loss        {loss:.4}\nperplexity  {perplexity:.2}\nscored      {scored} tokens of {} rows\n{}",
            step.map(|step| format!("step        {step}\n")).unwrap_or_default(),
            data.rows(),
            metrics().map(|(name, value)| format!("{name}  {value:.4}\n")).collect::<String>(),
        ),
    })
}

/// Call it while the process has one thread. An error comes with its exit code.
pub fn eval(args: &EvalArgs) -> Result<String, (String, u8)> {
    let job = Inference::prepare(&args.weights, &args.pipeline).map_err(|refusal| (refusal, 2))?;
    let data = as_trained(args, &job).and_then(|flags| open_data(&flags, &job)).map_err(|refusal| (refusal, 2))?;
    job.run(|pipeline| evaluate(args, &job, &data, pipeline))
}
