//! `girandole eval`: a model's loss on some data.

use girandole_models::layers::BALANCE_LOSS;
use girandole_models::{Dataset, LanguageModel, Pairwise, Reference};
use girandole_runtime::{Evaluation, Pipeline};
use serde_json::json;

use crate::data_flags::{self, DataFlags};
use crate::data_progress::Display;
use crate::flags::{blame, check_length, count, number};
use crate::inference::{Failure, Inference, PipelineFlags};
use crate::paths::quoted;
use crate::saved::WeightsFlags;
use crate::{pairs, train};

#[derive(clap::Args)]
#[command(args_override_self = true, mut_arg("data", |data| data.required(true)))]
pub struct EvalArgs {
    /// What to print
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
    /// Rows in one pass
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = count(1..=1 << 20))]
    batch_size: usize,
    /// For rows with chosen and rejected [default: the run's, or 0.1]
    #[arg(long, value_name = "B", value_parser = number(f64::MIN_POSITIVE..=f64::MAX))]
    beta: Option<f64>,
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
fn evaluate(
    args: &EvalArgs,
    job: &Inference,
    (data, reference): (&Dataset, Option<&Reference>),
    pipeline: &mut Pipeline,
) -> Result<String, Failure> {
    pipeline.comm().agree("data", &format!("the hash {:016x} in batches of {}", data.digest(), args.batch_size))?;
    let (is_first, mut total) = (pipeline.comm().rank() == 0, Evaluation::default());
    let (display, batches) = (Display::new("data", is_first), data.rows().div_ceil(args.batch_size) as u64);
    for (done, batch) in (1..).zip(data.batches(args.batch_size)) {
        total = total + pipeline.evaluate(&*pairs::ready(batch?, reference)?)?;
        display.show_task("evaluating", done, Some(batches));
    }
    let loss = total.loss().filter(|loss| loss.is_finite());
    let loss = loss.ok_or("the loss is not finite: the weights are damaged, or have diverged")?;
    let perplexity = reference.is_none().then(|| (loss - total.metrics.get(BALANCE_LOSS).unwrap_or(0.0)).exp());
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
            "{}loss        {loss:.4}\n{}scored      {scored} tokens of {} rows\n{}",
            step.map(|step| format!("step        {step}\n")).unwrap_or_default(),
            perplexity.map(|perplexity| format!("perplexity  {perplexity:.2}\n")).unwrap_or_default(),
            data.rows(),
            metrics().map(|(name, value)| format!("{name}  {value:.4}\n")).collect::<String>(),
        ),
    })
}

/// What pairs are judged against: a run's starting weights, or the model with no `--adapter`.
fn starting_weights(args: &EvalArgs, job: &Inference) -> Result<LanguageModel, String> {
    let run = args.weights.checkpoint.as_deref().map(train::saved_run).transpose()?.flatten();
    let adapter = args.weights.adapter.clone().or(run.and_then(|run| run.adapter)).filter(|_| job.checkpoint.is_some());
    if job.checkpoint.is_none() && args.weights.adapter.is_none() {
        job.say("warning: with no --checkpoint or --adapter the model is its own reference, so every margin is 0");
    }
    Ok(WeightsFlags { adapter, ..args.weights.clone() }.open(None)?.0.for_pairs().frozen())
}

fn evaluate_pairs(args: &EvalArgs, mut job: Inference, data: &Dataset) -> Result<String, (String, u8)> {
    let (refused, batches) = (|refusal| (refusal, 2), || data.batches(args.batch_size));
    let start = starting_weights(args, &job).map_err(refused)?;
    let reference = pairs::saved_reference(&start, job.checkpoint.as_ref()).map_err(refused)?;
    let lacks_pairs = pairs::lacks_any(&reference, batches(), "checkpoint").map_err(refused)?;
    let of_run = job.checkpoint.as_ref().and_then(|checkpoint| checkpoint.note(pairs::BETA)?.parse().ok());
    job.model = job.model.for_pairs();
    let [start, trained] =
        [&start, &job.model].map(|model| Pairwise::dpo(model, args.beta.or(of_run).unwrap_or(pairs::DEFAULT_BETA)));
    job.run_ranks(|comm| {
        let mut reference = reference.clone();
        match lacks_pairs.then(|| job.build(&start, None, comm.clone())).transpose()? {
            Some(Ok(mut built)) => batches().try_for_each(|batch| reference.measure(&mut built, &batch?))?,
            Some(Err(refusal)) => return Ok(Err(refusal)),
            None => {}
        }
        match job.build(&trained, job.checkpoint.as_ref(), comm)? {
            Ok(mut built) => evaluate(args, &job, (data, Some(&reference)), &mut built).map(Ok),
            Err(refusal) => Ok(Err(refusal)),
        }
    })
}

/// Call it while the process has one thread. An error comes with its exit code.
pub fn eval(args: &EvalArgs) -> Result<String, (String, u8)> {
    let job = Inference::prepare(&args.weights, &args.pipeline).map_err(|refusal| (refusal, 2))?;
    let data = as_trained(args, &job).and_then(|flags| open_data(&flags, &job)).map_err(|refusal| (refusal, 2))?;
    match (data.has_pairs(), args.beta) {
        (true, _) => evaluate_pairs(args, job, &data),
        (false, Some(_)) => Err((pairs::NEEDLESS_BETA.into(), 2)),
        (false, None) => job.run(|pipeline| evaluate(args, &job, (&data, None), pipeline)),
    }
}
