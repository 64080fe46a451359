//! The loop of steps, and the evaluations and saves between them.

use std::time::Instant;

use girandole_models::{Cursor, Reference, Sampling, TokenBatch};
use girandole_runtime::{Batch, Evaluation, Outcome, Pipeline};

use super::console::Console;
use super::job::Job;
use super::metrics::MetricsWriter;
use super::run_folder::Places;
use super::saving::Saves;
use super::settings::Settings;
use super::tensorboard::Events;

pub type Result<T> = std::result::Result<T, crate::inference::Failure>;

/// After this many steps in a row that exploded or were not finite, the weights are taken to be ruined.
const DIVERGED: u64 = 20;
/// One hard batch is no divergence, so up to this many are tried.
pub const TRIED_BATCHES: usize = 3;

pub enum End {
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

pub struct Trainer<'j> {
    pub job: &'j Job,
    pub places: Places,
    pub pipeline: Pipeline<'j>,
    pub console: Console<'j>,
    pub cursor: Cursor,
    pub reference: Option<Reference>,
    pub saves: Saves,
    pub wrote_all: bool,
    metrics: MetricsWriter<'j>,
    events: Events,
    last_scored: Option<TokenBatch>,
    steps: Counts,
}

impl<'j> Trainer<'j> {
    pub fn start(
        job: &'j Job,
        places: Places,
        pipeline: Pipeline<'j>,
        console: Console<'j>,
        reference: Option<Reference>,
    ) -> Self {
        let (is_first, (metrics, events, last_scored, steps)) = (pipeline.comm().rank() == 0, Default::default());
        let (cursor, saves, resumed_at) =
            (job.cursor.clone(), Saves::new(job), job.checkpoint.as_ref().map(|own| own.step()));
        let mut this = Self {
            job,
            places,
            pipeline,
            console,
            cursor,
            reference,
            saves,
            wrote_all: true,
            metrics,
            events,
            last_scored,
            steps,
        };
        if let Some(file) = job.metrics.as_ref().filter(|_| is_first) {
            let started = this.metrics.start(file, resumed_at);
            this.note_output("metrics", started);
        }
        if let Some(folder) = job.flags().tensorboard.as_ref().filter(|_| is_first) {
            let started = this.events.start(folder, resumed_at.map_or(0, |step| step + 1));
            this.note_output("tensorboard", started);
        }
        this
    }

    /// Trains to the last step, saving and evaluating on the way.
    pub fn take_steps(&mut self) -> Result<End> {
        let (job, mut stopped) = (self.job, false);
        let diverged = |sign: &str| End::Failed(format!("training has diverged (try a lower --lr): {sign}"));
        loop {
            // This also runs before the first step, in case a stop cut short the evaluation of the saved step.
            let step = self.pipeline.steps();
            let is_last = step >= job.steps;
            let is_due = |every: Option<u64>| step > 0 && every.is_some_and(|every| step.is_multiple_of(every));
            if is_last || stopped {
                if is_last && self.steps.applied == 0 && self.steps.not_finite > 0 {
                    return Ok(diverged("no step was finite, and nothing was trained"));
                }
                if self.has_diverged()? {
                    return Ok(diverged("the loss has exploded"));
                }
                self.save(true)?;
            } else if step > job.first_step()
                && (is_due(job.flags().checkpoint_every) || self.is_time_to_save()?)
                && !self.has_diverged()?
            {
                self.save(false)?;
            }
            let is_reported = !stopped && (is_last || step == 0 || is_due(job.eval_every()));
            let is_whole = self.measure(is_reported)?;
            match (stopped, is_whole) {
                (true, _) => return Ok(End::Stopped),
                (false, false) => stopped = true,
                (false, true) if is_last => return Ok(End::Finished),
                (false, true) => {
                    stopped = self.step()?;
                    self.publish(false)?;
                }
            }
            if self.steps.bad_in_a_row == DIVERGED {
                return Ok(diverged(&format!("{DIVERGED} steps in a row exploded or were not finite")));
            }
        }
    }

    fn ready(&self, batch: TokenBatch) -> Result<Box<dyn Batch>> {
        Ok(crate::pairs::ready(batch, self.reference.as_ref())?)
    }

    /// Returns whether a signal asks to stop.
    fn step(&mut self) -> Result<bool> {
        let (settings, start) = (&self.job.settings, Instant::now());
        self.console.doing(format_args!("in step {}", self.pipeline.steps() + 1));
        let batch = self.job.data.next_batch(&mut self.cursor, settings.batch_size)?;
        let report = self.pipeline.train_step(&*self.ready(batch.clone())?)?;
        let (tokens, seconds) = (batch.input_tokens(), start.elapsed().as_secs_f64());
        let lr = self.job.rate.schedule().at(report.step);
        let written = self.metrics.step(&report, lr, [tokens, batch.scored_tokens()], seconds);
        self.note_output("metrics", written);
        if report.weight > 0.0 {
            let (loss, norm, rate) = (report.loss, report.grad_norm, tokens as f64 / seconds);
            let scalars = [("loss", loss), ("grad_norm", norm), ("lr", lr), ("tokens_per_second", rate)];
            let written = self.events.scalars(report.step, "train", &scalars, &report.metrics);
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

    /// Tries the weights as the last update left them.
    pub fn has_diverged(&mut self) -> Result<bool> {
        if self.pipeline.steps() == 0 {
            return Ok(false);
        }
        let (job, mut cursor, mut has_diverged) = (self.job, self.cursor.clone(), false);
        let next = std::iter::repeat_with(|| job.data.next_batch(&mut cursor, job.settings.batch_size));
        for batch in self.last_scored.clone().map(Ok).into_iter().chain(next).take(TRIED_BATCHES) {
            match self.pipeline.has_diverged(&*self.ready(batch?)?)? {
                Some(false) => return Ok(false),
                found => has_diverged |= found.is_some(),
            }
        }
        Ok(has_diverged)
    }

    /// Finds the loss by which a checkpoint of this step is ranked, and the held-out loss if that `is_reported`.
    /// Returns false if a signal cut it short.
    fn measure(&mut self, is_reported: bool) -> Result<bool> {
        let (job, step) = (self.job, self.pipeline.steps());
        let Some(data) = &job.held_out else {
            if self.needs_rating()? {
                let loss = self.pipeline.evaluate(&*self.ready(job.typical.clone())?)?.loss();
                self.rate(loss)?;
            }
            return Ok(true);
        };
        if !is_reported && !self.needs_rating()? {
            return Ok(true);
        }
        self.console.doing(format_args!("evaluating step {step}"));
        let (mut total, start) = (Evaluation::default(), Instant::now());
        for batch in data.batches(job.settings.batch_size) {
            if self.pipeline.stop_requested()? {
                return Ok(false);
            }
            total = total + self.pipeline.evaluate(&*self.ready(batch?)?)?;
        }
        self.saves.evaluated(start);
        if is_reported {
            self.report(step, &total);
        }
        self.save_if_best(total.loss())?;
        self.rate(total.loss()).map(|()| true)
    }

    fn report(&mut self, step: u64, evaluation: &Evaluation) {
        let (loss, metrics) = (evaluation.loss(), &evaluation.metrics);
        let when = if step == 0 { "before step 1".into() } else { format!("after step {step}") };
        match loss {
            Some(loss) => self.console.result(format!("held out    loss {loss:.4} {when}  {metrics}").trim_end()),
            None => self.console.say("warning: the held-out rows have no scored tokens"),
        }
        let written = self.metrics.evaluation(step, evaluation);
        self.note_output("metrics", written);
        let written = loss.map_or(Ok(()), |loss| self.events.scalars(step, "eval", &[("loss", loss)], metrics));
        self.note_output("tensorboard", written);
    }

    pub fn sample(&mut self) -> Result<()> {
        let (Job { settings: Settings { model, .. }, prompt, .. }, flags) = (self.job, self.job.flags());
        let count = flags.sample.unwrap_or(if flags.model.name.is_some() { 40 } else { 240 });
        if count == 0 {
            return Ok(());
        }
        if let Err(error) = model.tokenizer().decode(prompt) {
            self.console.say(format_args!("there is no sample, for lack of a tokenizer: {error}"));
            return Ok(());
        }
        self.console.doing("generating the sample");
        // Positions past the training window have learned nothing. The built-in model's end token is a line break.
        let sampling = Sampling::new(count)
            .window(self.job.data.longest_row().max(flags.data.seq_len.unwrap_or(256)))
            .stop_at_end(flags.model.name.is_some());
        let sampling = sampling.temperature(0.8).min_p(if flags.is_demo() { 0.1 } else { 0.0 });
        let tokens = model.sample(&mut self.pipeline, prompt, sampling.seed(flags.seed))?;
        let text = model.tokenizer().decode(&[&prompt[..], &tokens].concat())?;
        self.console
            .result(format_args!("sample\n{}", text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")));
        Ok(())
    }

    pub fn note_output(&mut self, flag: &str, written: std::io::Result<()>) {
        if let Err(error) = written {
            self.console.say(format_args!("warning: --{flag} cannot be written, and the run goes on without: {error}"));
            self.wrote_all = false;
        }
    }
}
