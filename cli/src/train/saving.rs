//! When the trainer saves, how it ranks its checkpoints, and its export. One that cannot be written stops no other.

use std::time::{Duration, Instant};

use girandole_runtime::{self as runtime, Checkpoint, Export};

use super::job::Job;
use super::resume;
use super::trainer::{Result, Trainer};
use crate::export::merged_base;
use crate::paths::quoted;

/// An evaluation that only ranks a checkpoint may take this long, or a tenth of the time since the last one.
const SHORT_EVALUATION: Duration = Duration::from_secs(10);

pub struct Saves {
    /// The step of the newest checkpoint, and whether it has its loss. Only rank 0 is sure of the latter.
    newest: Option<(u64, bool)>,
    last_tried: Instant,
    /// When the last evaluation ended, and how long it took.
    last_evaluation: (Instant, Duration),
    /// What a checkpoint's loss is of: the held-out data, or else one batch of the training data.
    measure: String,
}

impl Saves {
    pub fn new(job: &Job) -> Self {
        let measure = match &job.held_out {
            Some(data) => format!("held-out data {:016x}", data.digest()),
            None => format!("{} rows of training data {:016x}", job.settings.batch_size, job.data.digest()),
        };
        let newest = job.checkpoint.as_ref().map(|own| (own.step(), own.loss(&measure).is_some()));
        Self { newest, last_tried: Instant::now(), last_evaluation: (Instant::now(), Duration::ZERO), measure }
    }

    pub fn evaluated(&mut self, start: Instant) {
        self.last_evaluation = (Instant::now(), start.elapsed());
    }
}

/// The reason, if the files could not be written and the job can go on.
fn unwritten(written: girandole_models::Result<()>) -> Result<Option<String>> {
    match written {
        Err(girandole_models::Error::Runtime(runtime::Error::NotWritten { reason, .. })) => Ok(Some(reason)),
        other => Ok(other.map(|()| None)?),
    }
}

impl Trainer<'_> {
    /// Rank 0's answer, since clocks and views of a folder differ between ranks.
    fn by_first_rank(&self, answer: bool) -> Result<bool> {
        Ok(self.pipeline.comm().all_gather_bytes(&[answer.into()])?[0][..] == [1])
    }

    /// Whether a checkpoint holds the present weights, or will once it is written.
    pub fn is_saved(&self) -> bool {
        self.saves.newest.is_some_and(|(step, _)| step == self.pipeline.steps())
    }

    pub fn is_time_to_save(&self) -> Result<bool> {
        let minutes = self.saves.last_tried.elapsed().as_secs_f64() / 60.0;
        Ok(self.places.checkpoints.is_some() && self.by_first_rank(minutes >= self.job.flags().checkpoint_minutes)?)
    }

    /// Saves this step, after any earlier one. Unless the run `ends`, training goes on while it is written.
    pub fn save(&mut self, ends: bool) -> Result<()> {
        if ends || !self.is_saved() {
            self.publish(true)?;
        }
        let Some(place) = self.places.checkpoints.as_ref().filter(|_| !self.is_saved()) else { return Ok(()) };
        let step = self.pipeline.steps();
        self.console.doing(format_args!("saving step {step}"));
        let mut notes = resume::notes(self.job, step, &self.cursor);
        notes.extend(self.reference.as_ref().map(|reference| reference.note()));
        let saved =
            if ends { self.pipeline.save(&place.path, &notes) } else { self.pipeline.start_save(&place.path, &notes) };
        self.saves.newest = Some((step, false));
        self.note_save(step, saved)
    }

    /// Publishes a checkpoint that is being written, if it is on disk or this `waits` for that.
    pub fn publish(&mut self, waits: bool) -> Result<()> {
        let Some(step) = self.pipeline.saving() else { return Ok(()) };
        if waits {
            self.console.doing(format_args!("saving step {step}"));
        }
        let saved = if waits { self.pipeline.finish_save() } else { self.pipeline.poll_save() };
        self.note_save(step, saved)
    }

    fn note_save(&mut self, step: u64, saved: runtime::Result<()>) -> Result<()> {
        self.saves.last_tried = Instant::now();
        if let Some((reason, place)) = unwritten(saved.map_err(Into::into))?.zip(self.places.checkpoints.as_ref()) {
            self.console.say(format_args!("warning: step {step} is not saved in {place}: {reason}"));
            self.saves.newest = None;
            return Ok(());
        }
        let is_first = self.pipeline.comm().rank() == 0;
        if let Some(path) = self.places.settings().filter(|path| is_first && !path.exists()) {
            // The run's folder has been moved, and the save has made it anew.
            let written = self.places.write_settings(&self.job.settings.request, &[]);
            let outcome = written.map_or_else(|error| error.to_string(), |()| "it is written again".into());
            self.console.say(format_args!("warning: {} was gone: {outcome}", path.display()));
        }
        Ok(())
    }

    /// Saves weights whose held-out loss is less than any checkpoint's, unless `--checkpoint-every` names the steps.
    pub fn save_if_best(&mut self, loss: Option<f64>) -> Result<()> {
        let is_open = self.job.flags().checkpoint_every.is_none() && self.pipeline.steps() > 0 && !self.is_saved();
        if is_open {
            // Its loss is recorded only then.
            self.publish(true)?;
        }
        let Some((place, loss)) = self.places.checkpoints.as_ref().zip(loss).filter(|_| is_open) else { return Ok(()) };
        let is_best = Checkpoint::best_loss(&place.path, &self.saves.measure).is_none_or(|best| loss < best);
        if self.by_first_rank(is_best)? && !self.has_diverged()? { self.save(false) } else { Ok(()) }
    }

    /// Whether this step's checkpoint lacks its loss, and there is time to find that.
    pub fn needs_rating(&self) -> Result<bool> {
        let (ended, took) = self.saves.last_evaluation;
        let has_time = took <= SHORT_EVALUATION.max(ended.elapsed() / 10);
        Ok(self.is_saved()
            && self.by_first_rank(has_time && self.saves.newest.is_some_and(|(_, has_loss)| !has_loss))?)
    }

    /// Records the loss of this step's checkpoint, if there is one.
    pub fn rate(&mut self, loss: Option<f64>) -> Result<()> {
        let Some((place, loss)) = self.places.checkpoints.as_ref().zip(loss).filter(|_| self.is_saved()) else {
            return Ok(());
        };
        let rated = self.pipeline.rate_checkpoint(&place.path, &self.saves.measure, loss);
        if let Some(reason) = unwritten(rated.map_err(Into::into))? {
            self.console.say(format_args!("warning: the checkpoint's loss is not recorded: {reason}"));
        }
        self.saves.newest = Some((self.pipeline.steps(), true));
        Ok(())
    }

    /// Returns the line that says what was exported. If a merge fails, the adapter alone is.
    pub fn export(&mut self) -> Result<Option<String>> {
        let (Some(place), model) = (self.places.export.clone(), &self.job.settings.model) else { return Ok(None) };
        self.console.doing("exporting");
        let (comm, refusal) = (self.pipeline.comm().clone(), || model.check_export(&place.path).err());
        let refusal = (comm.rank() == 0).then(refusal).flatten().map(|error| error.to_string());
        let reason = match self.by_first_rank(refusal.is_some())? {
            true => Some(refusal.unwrap_or_default()),
            false => unwritten(model.export(&mut self.pipeline, &place.path))?,
        };
        let Some(reason) = reason else {
            let is_only_copy = comm.rank() == 0 && self.places.checkpoints.is_some() && !self.is_saved();
            if let Some(Err(error)) = is_only_copy.then(|| Export::protect(&place.path)) {
                self.console.say(format_args!("warning: a later export would replace these weights: {error}"));
            }
            return Ok(Some(format!("exported    {}{}", place.path.display(), merged_base(model))));
        };
        self.wrote_all = false;
        self.console.say(format_args!("error: {place} cannot be written: {reason}"));
        if let Some(saved) = self.places.checkpoints.as_ref().filter(|_| self.is_saved()) {
            let from = quoted(self.places.run.as_ref().unwrap_or(&saved.path));
            self.console.say(format_args!("the weights are saved, for girandole export --checkpoint {from}"));
        }
        if !self.job.flags().merge {
            return Ok(None);
        }
        let folder = place.path.join("adapter");
        let reason = unwritten(model.export_adapter(&mut self.pipeline, &folder))?;
        reason.iter().for_each(|reason| self.console.say(format_args!("error: nor can the adapter: {reason}")));
        Ok(reason.is_none().then(|| format!("exported    {}, the adapter alone", folder.display())))
    }
}
