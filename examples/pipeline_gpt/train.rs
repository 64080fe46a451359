//! What each rank runs.

use std::time::Instant;

use girandole::candle_core::DType;
use girandole::models::{Cursor, Dataset, Sampling, TokenBatch};
use girandole::{AdamW, Communicator, Evaluation, LearningRate, Pipeline};

use crate::console::Console;
use crate::flags::Precision;
use crate::job::{Job, POSITION};
use crate::metrics::{Metrics, naming};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub fn train(job: &Job, comm: Communicator) -> Result<()> {
    let (flags, is_first) = (&job.flags, comm.rank() == 0);
    let typical = job.data.next_batch(&mut Cursor::new(Some(0)), job.batch_size)?;
    let mut pipeline = build(job, comm, &typical)?;
    let mut metrics = Metrics::open(flags.metrics.as_deref().filter(|_| is_first), pipeline.steps())?;
    let mut console = Console::new(is_first, pipeline.steps()..flags.steps);
    introduce(job, &pipeline, &console);

    let (mut cursor, mut stopped) = (job.cursor.clone(), false);
    if let Some(held_out) = job.held_out.as_ref().filter(|_| flags.steps == 0) {
        evaluate(job, held_out, &mut pipeline, &mut metrics, &console)?;
    }
    while pipeline.steps() < flags.steps && !stopped {
        let start = Instant::now();
        let batch = job.data.next_batch(&mut cursor, job.batch_size)?;
        let report = pipeline.train_step(&batch)?;
        let seconds = start.elapsed().as_secs_f64();
        metrics.step(&report, seconds)?;
        console.step(&report, batch.tokens().map(|row| row.len().saturating_sub(1)).sum(), seconds);

        stopped = report.stop_requested && report.step < flags.steps;
        let is_due =
            |every: Option<u64>| report.step == flags.steps || every.is_some_and(|n| report.step.is_multiple_of(n));
        if let Some(held_out) = job.held_out.as_ref().filter(|_| is_due(flags.eval_every)) {
            evaluate(job, held_out, &mut pipeline, &mut metrics, &console)?;
        }
        if let Some(folder) = flags.checkpoint.as_ref().filter(|_| stopped || is_due(flags.checkpoint_every)) {
            pipeline.save(folder, &[(POSITION, cursor.to_string()), job.model.checkpoint_note()])?;
        }
    }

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

fn build<'m>(job: &'m Job, comm: Communicator, typical: &'m TokenBatch) -> girandole::Result<Pipeline<'m>> {
    let flags = &job.flags;
    let peak = flags.lr.unwrap_or(if job.model.is_pretrained() { 1e-4 } else { 1e-3 });
    let rate = LearningRate::constant(peak).warm_up(flags.warmup_steps);
    Pipeline::builder(&job.model, comm)
        .schedule(job.schedule.clone())
        .chunks(flags.chunks)
        .max_held(flags.max_held)
        .partition(flags.partition.clone())
        .profile_with(typical)
        .microbatches(job.microbatches.clone())
        .replicas(flags.replicas)
        .optimizer(AdamW::new(peak).betas(0.9, flags.beta2).weight_decay(flags.weight_decay))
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
        let length = job.flags.seq_len.unwrap_or(job.model.context());
        console
            .say(format_args!("warning: {} rows were longer than {length} tokens, and were cut", job.data.cut_rows()));
    }
    if job.checkpoint.is_some() {
        console.say(format_args!("resuming after step {}", pipeline.steps()));
    }
}

fn evaluate(
    job: &Job,
    data: &Dataset,
    pipeline: &mut Pipeline,
    metrics: &mut Metrics,
    console: &Console,
) -> Result<()> {
    let mut total = Evaluation::default();
    for batch in data.batches(job.batch_size) {
        total = total + pipeline.evaluate(&batch)?;
    }
    match total.loss() {
        Some(loss) => console.result(format_args!("held out    loss {loss:.4} after step {}", pipeline.steps())),
        None => console.say("warning: the held-out rows have no scored tokens"),
    }
    Ok(metrics.evaluation(pipeline.steps(), total.loss())?)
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
