//! What each rank runs.

use std::time::Instant;

use girandole::candle_core::DType;
use girandole::models::{Cursor, Sampling, TokenBatch};
use girandole::{AdamW, Communicator, Evaluation, LearningRate, Outcome, Pipeline};

use crate::console::Console;
use crate::flags::Precision;
use crate::job::{Job, POSITION};
use crate::metrics::{Metrics, naming};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// After this many steps in a row that are not finite, the weights themselves are taken to be ruined.
const DIVERGED: u64 = 20;

pub fn train(job: &Job, comm: Communicator) -> Result<()> {
    let (flags, is_first) = (&job.flags, comm.rank() == 0);
    let typical = job.data.next_batch(&mut Cursor::new(Some(0)), job.batch_size)?;
    let mut pipeline = build(job, comm, &typical)?;
    let mut metrics = Metrics::open(flags.metrics.as_deref().filter(|_| is_first), pipeline.steps())?;
    let mut console = Console::new(is_first, pipeline.steps()..flags.steps);
    introduce(job, &pipeline, &console);

    let stopped = take_steps(job, &mut pipeline, &mut metrics, &mut console)?;
    console.summary(&pipeline.idle_shares()?, pipeline.comm())?;
    if let Some(path) = &flags.trace {
        let timeline = pipeline.timeline()?;
        let is_picture = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg"));
        if is_first {
            std::fs::write(path, if is_picture { timeline.to_svg() } else { timeline.to_trace() })
                .map_err(naming(path))?;
        }
    }
    if stopped {
        console.say(format_args!("stopped after step {}, which is saved: add --resume to go on", pipeline.steps()));
        return Ok(());
    }
    if let Some(folder) = &flags.export {
        job.model.export(&mut pipeline, folder)?;
        console.result(format_args!("exported    {}", folder.display()));
    }
    sample(job, &mut pipeline, &console)
}

/// Trains to `--steps`, evaluating and saving on the way. Returns whether a signal stopped it first.
fn take_steps(job: &Job, pipeline: &mut Pipeline, metrics: &mut Metrics, console: &mut Console) -> Result<bool> {
    let (flags, mut cursor, mut not_finite, mut stopped) = (&job.flags, job.cursor.clone(), 0, false);
    loop {
        // This also runs before the first step, in case a stop cut short the evaluation of the saved step.
        let step = pipeline.steps();
        let is_last = step >= flags.steps;
        let is_due = |every: Option<u64>| step > 0 && every.is_some_and(|every| step.is_multiple_of(every));
        if !stopped && (is_last || is_due(flags.eval_every)) {
            stopped = !evaluate(job, pipeline, metrics, console)?;
        }
        // While steps are not finite, the previous checkpoint may be the last good one.
        let must_save = is_last || stopped || (is_due(flags.checkpoint_every) && not_finite == 0);
        if let Some(folder) = flags.checkpoint.as_ref().filter(|_| must_save) {
            pipeline.save(folder, &[job.model.checkpoint_notes(), vec![(POSITION, cursor.to_string())]].concat())?;
        }
        if is_last || stopped {
            return Ok(stopped);
        }

        let start = Instant::now();
        let batch = job.data.next_batch(&mut cursor, job.batch_size)?;
        let report = pipeline.train_step(&batch)?;
        let seconds = start.elapsed().as_secs_f64();
        metrics.step(&report, seconds)?;
        console.step(&report, batch.tokens().map(|row| row.len().saturating_sub(1)).sum(), seconds);
        stopped = report.stop_requested;
        not_finite = match report.outcome {
            Outcome::Applied => 0,
            Outcome::NotFinite => not_finite + 1,
            _ => not_finite,
        };
        if not_finite == DIVERGED {
            pipeline.comm().barrier()?;
            return Err(
                format!("training has diverged: {DIVERGED} steps in a row were not finite. Try a lower --lr").into()
            );
        }
    }
}

fn build<'m>(job: &'m Job, comm: Communicator, typical: &'m TokenBatch) -> girandole::Result<Pipeline<'m>> {
    let flags = &job.flags;
    let rate = LearningRate::constant(job.lr).warm_up(flags.warmup_steps);
    Pipeline::builder(&job.model, comm)
        .schedule(job.schedule.clone())
        .chunks(flags.chunks)
        .max_held(flags.max_held)
        .partition(flags.partition.clone())
        .profile_with(typical)
        .microbatches(job.microbatches.clone())
        .replicas(flags.replicas)
        .optimizer(AdamW::new(job.lr).betas(0.9, flags.beta2).weight_decay(flags.weight_decay))
        .learning_rate(flags.min_lr.map_or(rate, |floor| rate.cosine_to(floor, flags.steps)))
        .clip((flags.clip > 0.0).then_some(flags.clip))
        .seed(flags.seed)
        .dtype(match flags.dtype {
            Precision::F32 => DType::F32,
            Precision::Bf16 => DType::BF16,
        })
        .recompute(flags.recompute)
        .resume(job.checkpoint.as_ref())
        .trace(flags.trace.is_some())
        .build()
}

fn introduce(job: &Job, pipeline: &Pipeline, console: &Console) {
    console.say(format_args!("{} parameters, {} rows of data", job.model.parameter_count(), job.data.rows()));
    console.say(pipeline.layout());
    if job.data.cut_rows() > 0 {
        let length = job.model.context().min(job.flags.seq_len.map_or(usize::MAX, |inputs| inputs + 1));
        console
            .say(format_args!("warning: {} rows were longer than {length} tokens, and were cut", job.data.cut_rows()));
    }
    if job.checkpoint.is_some() {
        console.say(format_args!("resuming after step {}", pipeline.steps()));
    } else if job.flags.resume {
        console.say("there is no checkpoint to resume from, so training starts afresh");
    }
    if job.model.lacks_tokenizer() {
        console.say("warning: the model has weights but no tokenizer.json, so any text is read as bytes");
    }
}

/// Returns false if a signal cut it short.
fn evaluate(job: &Job, pipeline: &mut Pipeline, metrics: &mut Metrics, console: &Console) -> Result<bool> {
    let Some(data) = &job.held_out else { return Ok(true) };
    let mut total = Evaluation::default();
    for batch in data.batches(job.batch_size) {
        let comm = pipeline.comm();
        if comm.all_gather_bytes(&[comm.stop_requested().into()])?.concat().contains(&1) {
            return Ok(false);
        }
        total = total + pipeline.evaluate(&batch)?;
    }
    match total.loss() {
        Some(loss) => console.result(format_args!("held out    loss {loss:.4} after step {}", pipeline.steps())),
        None => console.say("warning: the held-out rows have no scored tokens"),
    }
    metrics.evaluation(pipeline.steps(), total.loss())?;
    Ok(true)
}

fn sample(job: &Job, pipeline: &mut Pipeline, console: &Console) -> Result<()> {
    let flags = &job.flags;
    let count = flags.sample.unwrap_or(if flags.model.is_some() { 40 } else { 240 });
    if count > 0 {
        // Positions past the training window have learned nothing.
        let sampling = Sampling::new(count).window(flags.seq_len.unwrap_or(256)).temperature(0.8).seed(flags.seed);
        let tokens = job.model.sample(pipeline, &job.prompt, sampling)?;
        let text = job.model.tokenizer().decode(&[&job.prompt[..], &tokens].concat())?;
        console.result(format_args!("sample\n{}", text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")));
    }
    Ok(())
}
