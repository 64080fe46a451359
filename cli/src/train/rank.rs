//! What each rank runs.

use std::time::Instant;

use girandole_comm::Communicator;
use girandole_models::{Cursor, Dataset, Sampling, TokenBatch};
use girandole_runtime::{AdamW, Checkpoint, Error, Evaluation, Outcome, Pipeline};

use super::console::Console;
use super::flags::Flags;
use super::job::Job;
use super::metrics::MetricsWriter;
use super::settings::Settings;
use super::tensorboard::Events;
use super::trace;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// After this many steps in a row that exploded or were not finite, the weights are taken to be ruined.
const DIVERGED: u64 = 20;

/// How a rank's run ended, if the job did not fail.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Complete,
    /// The metrics, the events or the trace could not be written, which stopped nothing else.
    OutputMissing,
    /// The job does not fit, or its checkpoint is of another base model, and rank 0 has said so.
    Refused,
}

pub fn train(job: &Job, comm: Communicator) -> Result<Ending> {
    let (Settings { flags, model, .. }, is_first) = (&job.settings, comm.rank() == 0);
    agree(job, &comm)?;
    let pipeline = match build(job, comm) {
        Err(Error::TooLarge { reason, .. }) => {
            let flag = if flags.layout.memory.is_some() { "--memory: " } else { "" };
            Console::new(is_first, 0..0).refuse(format_args!("error: {flag}{reason}"));
            return Ok(Ending::Refused);
        }
        Err(foreign @ Error::Foreign { .. }) => {
            Console::new(is_first, 0..0).refuse(format_args!("error: --checkpoint: {foreign}"));
            return Ok(Ending::Refused);
        }
        built => built?,
    };
    let console = Console::new(is_first, pipeline.steps()..flags.steps);
    let adapter = model.adapter_parameter_count().map(|count| format!(" and {count} in the adapter"));
    let (count, adapter) = (model.parameter_count(), adapter.unwrap_or_default());
    console.say(format_args!("{count} parameters{adapter}, {} rows of data", job.data.rows()));
    console.say(pipeline.layout());
    pipeline.forecast().iter().for_each(|forecast| console.say(forecast));
    job.notices.iter().for_each(|notice| console.say(notice));
    let mut trainer = Trainer {
        job,
        flags,
        pipeline,
        console,
        metrics: MetricsWriter::default(),
        events: Events::default(),
        cursor: job.cursor.clone(),
        last_scored: None,
        steps: Counts::default(),
        wrote_all: true,
    };
    if let Some(file) = job.metrics.as_ref().filter(|_| is_first) {
        let started = trainer.metrics.start(file, trainer.pipeline.steps());
        trainer.note_output("metrics", started);
    }
    if let Some(folder) = flags.tensorboard.as_ref().filter(|_| is_first) {
        let started = trainer.events.start(folder, trainer.pipeline.steps());
        trainer.note_output("tensorboard", started);
    }

    let end = trainer.take_steps()?;
    if let Some(folder) = flags.export.as_ref().filter(|_| matches!(end, End::Finished)) {
        model.export(&mut trainer.pipeline, folder)?;
    }
    trainer.console.summary(&trainer.pipeline.idle_shares()?, trainer.pipeline.comm())?;
    if let Some(path) = &flags.trace {
        let timeline = trainer.pipeline.timeline()?;
        trainer.note_output("trace", if is_first { trace::write(path, &timeline) } else { Ok(()) });
    }
    let step = trainer.pipeline.steps();
    match end {
        End::Finished => {
            flags
                .export
                .iter()
                .for_each(|folder| trainer.console.result(format_args!("exported    {}", folder.display())));
            trainer.sample()?;
        }
        End::Stopped => {
            trainer.console.say(format_args!("stopped after step {step}, which is saved: add --resume to go on"))
        }
        End::Failed(reason) => {
            trainer.pipeline.comm().barrier()?;
            return Err(format!("{reason}, so step {step} is neither saved nor exported").into());
        }
    }
    Ok(if trainer.wrote_all { Ending::Complete } else { Ending::OutputMissing })
}

/// Each process has read its own flags and files. The pipeline compares the rest.
fn agree(job: &Job, comm: &Communicator) -> Result<()> {
    let Settings { flags, batch_size, .. } = &job.settings;
    let describe = |data: &Dataset| format!("{} rows with the hash {:016x}", data.rows(), data.digest());
    comm.agree("data", &format!("{}, held out {:?}", describe(&job.data), job.held_out.as_ref().map(describe)))?;
    comm.agree("order of rows", &format!("batches of {batch_size} from {}", job.cursor))?;
    let Flags { steps, eval_every, checkpoint_every, sample, seq_len, .. } = flags;
    let outputs = [flags.checkpoint.is_some(), flags.export.is_some(), flags.trace.is_some(), flags.merge];
    let run = format!(
        "--steps {steps}, --eval-every {eval_every:?}, --checkpoint-every {checkpoint_every:?}, --sample {sample:?}, \
         --seq-len {seq_len:?}, --checkpoint, --export, --trace and --merge {outputs:?}, prompt {:?}",
        job.prompt
    );
    Ok(comm.agree("run", &run)?)
}

fn build(job: &Job, comm: Communicator) -> girandole_runtime::Result<Pipeline<'_>> {
    let Settings { flags, model, choices, batch_size, lr, .. } = &job.settings;
    let trains = job.checkpoint.as_ref().map_or(0, Checkpoint::step) < flags.steps;
    let longest = job.held_out.iter().chain([&job.data]).map(Dataset::longest_row).max().unwrap_or(0);
    Pipeline::builder(model, comm)
        .choices(choices.clone())
        .profile_with(&job.typical)
        .largest_batch(if trains { job.data.rows().min(*batch_size) } else { 0 }, longest)
        .optimizer(AdamW::new(*lr).betas(0.9, flags.beta2).weight_decay(flags.weight_decay))
        .learning_rate(job.settings.learning_rate())
        .clip((flags.clip > 0.0).then_some(flags.clip))
        .seed(flags.seed)
        .resume(job.checkpoint.as_ref())
        .keep(flags.keep)
        .folder_lock(job.lock.as_ref())
        .trace(flags.trace.is_some())
        .build()
}

enum End {
    Finished,
    /// By a signal.
    Stopped,
    Failed(String),
}

/// Of this process's steps.
#[derive(Default)]
struct Counts {
    applied: u64,
    not_finite: u64,
    bad_in_a_row: u64,
}

struct Trainer<'j> {
    job: &'j Job,
    flags: &'j Flags,
    pipeline: Pipeline<'j>,
    console: Console,
    metrics: MetricsWriter<'j>,
    events: Events,
    cursor: Cursor,
    last_scored: Option<TokenBatch>,
    steps: Counts,
    wrote_all: bool,
}

impl Trainer<'_> {
    /// Trains to `--steps`, saving and evaluating on the way.
    fn take_steps(&mut self) -> Result<End> {
        let (flags, first_step, mut stopped) = (self.flags, self.pipeline.steps(), false);
        let diverged = |sign: &str| End::Failed(format!("training has diverged (try a lower --lr): {sign}"));
        loop {
            // This also runs before the first step, in case a stop cut short the evaluation of the saved step.
            let step = self.pipeline.steps();
            let is_last = step >= flags.steps;
            let is_due = |every: Option<u64>| step > 0 && every.is_some_and(|every| step.is_multiple_of(every));
            if is_last || stopped {
                if is_last && self.steps.applied == 0 && self.steps.not_finite > 0 {
                    return Ok(diverged("no step was finite, and nothing was trained"));
                }
                if self.has_diverged()? {
                    return Ok(diverged("the loss has exploded"));
                }
                self.save()?;
            } else if step > first_step && is_due(flags.checkpoint_every) && !self.has_diverged()? {
                self.save()?;
            }
            if stopped {
                return Ok(End::Stopped);
            }
            stopped = (is_last || is_due(flags.eval_every)) && !self.evaluate()?;
            if stopped {
                continue;
            }
            if is_last {
                return Ok(End::Finished);
            }
            stopped = self.step()?;
            if self.steps.bad_in_a_row == DIVERGED {
                return Ok(diverged(&format!("{DIVERGED} steps in a row exploded or were not finite")));
            }
        }
    }

    /// Returns whether a signal asks to stop.
    fn step(&mut self) -> Result<bool> {
        let (settings, start) = (&self.job.settings, Instant::now());
        let batch = self.job.data.next_batch(&mut self.cursor, settings.batch_size)?;
        let report = self.pipeline.train_step(&batch)?;
        let (tokens, seconds) =
            (batch.tokens().map(|row| row.len().saturating_sub(1)).sum(), start.elapsed().as_secs_f64());
        let lr = settings.learning_rate().at(report.step);
        let written = self.metrics.step(&report, lr, tokens, seconds);
        self.note_output("metrics", written);
        if report.weight > 0.0 {
            let (loss, norm, rate) = (report.loss, report.grad_norm, tokens as f64 / seconds);
            let scalars =
                [("train/loss", loss), ("train/grad_norm", norm), ("train/lr", lr), ("train/tokens_per_second", rate)];
            let written = self.events.scalars(report.step, &scalars);
            self.note_output("tensorboard", written);
        }
        self.console.step(&report, lr, tokens, seconds);
        if report.outcome != Outcome::NothingScored {
            let is_applied = report.outcome == Outcome::Applied;
            *if is_applied { &mut self.steps.applied } else { &mut self.steps.not_finite } += 1;
            self.steps.bad_in_a_row = if is_applied && !report.exploded { 0 } else { self.steps.bad_in_a_row + 1 };
            self.last_scored = Some(batch);
        }
        Ok(report.stop_requested)
    }

    /// Tries the weights as the last update left them. One hard batch is no divergence, so up to three are tried.
    fn has_diverged(&mut self) -> Result<bool> {
        if self.pipeline.steps() == 0 {
            return Ok(false);
        }
        let (job, mut cursor, mut has_diverged) = (self.job, self.cursor.clone(), false);
        let next = std::iter::repeat_with(|| job.data.next_batch(&mut cursor, job.settings.batch_size));
        for batch in self.last_scored.clone().map(Ok).into_iter().chain(next).take(3) {
            match self.pipeline.has_diverged(&batch?)? {
                Some(false) => return Ok(false),
                found => has_diverged |= found.is_some(),
            }
        }
        Ok(has_diverged)
    }

    fn save(&mut self) -> Result<()> {
        let Some(folder) = &self.flags.checkpoint else { return Ok(()) };
        Ok(self.pipeline.save(folder, &self.job.notes(&self.cursor))?)
    }

    /// Returns false if a signal cut it short.
    fn evaluate(&mut self) -> Result<bool> {
        let Some(data) = &self.job.held_out else { return Ok(true) };
        let (mut total, step) = (Evaluation::default(), self.pipeline.steps());
        for batch in data.batches(self.job.settings.batch_size) {
            if self.pipeline.stop_requested()? {
                return Ok(false);
            }
            total = total + self.pipeline.evaluate(&batch?)?;
        }
        match total.loss() {
            Some(loss) => self.console.result(format_args!("held out    loss {loss:.4} after step {step}")),
            None => self.console.say("warning: the held-out rows have no scored tokens"),
        }
        let written = self.metrics.evaluation(step, total.loss());
        self.note_output("metrics", written);
        let written = total.loss().map_or(Ok(()), |loss| self.events.scalars(step, &[("eval/loss", loss)]));
        self.note_output("tensorboard", written);
        Ok(true)
    }

    fn sample(&mut self) -> Result<()> {
        let (Job { settings: Settings { model, .. }, prompt, .. }, flags) = (self.job, self.flags);
        let count = flags.sample.unwrap_or(if flags.model.is_some() { 40 } else { 240 });
        if count == 0 {
            return Ok(());
        }
        if let Err(error) = model.tokenizer().decode(prompt) {
            self.console.say(format_args!("there is no sample, for lack of a tokenizer: {error}"));
            return Ok(());
        }
        // Positions past the training window have learned nothing. The built-in model's end token is a line break.
        let sampling = Sampling::new(count).window(flags.seq_len.unwrap_or(256)).stop_at_end(flags.model.is_some());
        let sampling = sampling.temperature(0.8).min_p(if self.job.uses_stories { 0.1 } else { 0.0 });
        let tokens = model.sample(&mut self.pipeline, prompt, sampling.seed(flags.seed))?;
        let text = model.tokenizer().decode(&[&prompt[..], &tokens].concat())?;
        self.console
            .result(format_args!("sample\n{}", text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")));
        Ok(())
    }

    fn note_output(&mut self, flag: &str, written: std::io::Result<()>) {
        if let Err(error) = written {
            self.console.say(format_args!("warning: --{flag} cannot be written, and the run goes on without: {error}"));
            self.wrote_all = false;
        }
    }
}
