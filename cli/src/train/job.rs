//! Reads and checks the data, the checkpoint and the outputs, so that bad input is refused before any rank starts.

use girandole_models::layers::IGNORED;
use girandole_models::{Cursor, Dataset, LanguageModel, Reference, TokenBatch};
use girandole_runtime::{Batch, Checkpoint, FolderLock};

use super::data::{Data, check_scored, typical_batch};
use super::defaults::{Defaults, Rate};
use super::flags::Flags;
use super::metrics::MetricsFile;
use super::run_folder::{NewFolder, Places};
use super::settings::Settings;
use super::{outputs, reference, resume, space, stories};
use crate::flags::blame;

const AFRESH: &str = "there is no checkpoint to resume from, so training starts afresh";

pub struct Job {
    pub settings: Settings,
    pub defaults: Defaults,
    /// The run's name in its checkpoints and exports. Rank 0's counts.
    pub run: Option<String>,
    pub data: Dataset,
    pub held_out: Option<Dataset>,
    /// A batch to time the layers on, and to size microbatches by.
    pub typical: TokenBatch,
    pub checkpoint: Option<Checkpoint>,
    /// For preference pairs: what an earlier start has found of it.
    pub reference: Option<Reference>,
    /// Whether the starting weights must add to that.
    pub lacks_reference: bool,
    pub cursor: Cursor,
    /// The step to stop after.
    pub steps: u64,
    pub rate: Rate,
    pub prompt: Vec<u32>,
    /// Only rank 0's process knows those in a new folder.
    pub places: Places,
    /// Only rank 0's process has these three.
    pub lock: Option<FolderLock>,
    pub metrics: Option<MetricsFile>,
    new_folder: Option<NewFolder>,
    /// What the user should know before the first step.
    pub notices: Vec<String>,
}

impl Job {
    pub fn prepare(mut settings: Settings) -> Result<Self, String> {
        let places = Places::of(settings.flags(), settings.flags().output.clone());
        outputs::check_apart(&places)?;
        let lock = if settings.is_first() { outputs::lock_checkpoints(&places, settings.flags())? } else { None };
        let checkpoint =
            places.checkpoints.as_ref().map(|place| resume::find(settings.flags(), place)).transpose()?.flatten();
        if let Some(checkpoint) = &checkpoint {
            settings.model = settings.model.as_trained(checkpoint).map_err(blame("resume"))?;
        }
        let cursor = checkpoint.as_ref().map(|checkpoint| resume::check(&settings, checkpoint)).transpose()?;
        let run = checkpoint.as_ref().map_or_else(|| Some(format!("{:016x}", rand::random::<u64>())), resume::run_of);
        let defaults = if run.is_some() { Defaults::Present } else { Defaults::Version01 };
        settings.model = settings.model.of_run(run.clone());

        let (flags, batch_size) = (settings.flags(), settings.batch_size);
        let check_floor = |settings: &Settings| {
            let peak = defaults.peak_rate(settings.flags(), &settings.model);
            let floor = settings.flags().min_lr.filter(|&floor| floor > peak);
            floor.map_or(Ok(()), |floor| Err(format!("--min-lr {floor} is above --lr {peak}")))
        };
        check_floor(&settings)?;
        let mut cursor = cursor.unwrap_or_else(|| Cursor::new((!flags.no_shuffle).then_some(flags.seed)));
        let Data { training: data, held_out, warnings } = Data::open(&settings, defaults, &mut cursor)?;
        reference::check(flags, &data, held_out.as_ref())?;
        if data.has_pairs() {
            settings.model = settings.model.for_pairs();
            // Their default rate is lower.
            check_floor(&settings)?;
        }
        // A resumed run cannot add to the weights that it trains.
        settings.model = match checkpoint {
            Some(_) => settings.model.stop_at(data.stop_tokens()),
            None => settings.model.learn_to_stop(&data.stop_tokens()).map_err(blame("model"))?,
        };
        let (flags, model) = (settings.flags(), &settings.model);
        let done = checkpoint.as_ref().map_or(0, Checkpoint::step);
        let steps = defaults.last_step(flags, (done, &cursor), data.rows(), batch_size);
        let typical = typical_batch(&data, batch_size)?;
        check_batches(&settings, &data, &cursor, &typical)?;
        check_scored(&settings, &data, steps, checkpoint.is_none().then_some(&cursor))?;
        let (rate, prompt) = (defaults.rate(flags, model, steps), prompt(flags, model, &data)?);

        let mut job = Self {
            settings,
            defaults,
            run,
            data,
            held_out,
            typical,
            checkpoint,
            reference: None,
            lacks_reference: false,
            cursor,
            steps,
            rate,
            prompt,
            places,
            lock,
            metrics: None,
            new_folder: None,
            notices: Vec::new(),
        };
        if job.data.has_pairs() {
            (job.reference, job.lacks_reference) = reference::open(&job).map(|(own, lacks)| (Some(own), lacks))?;
        }
        let lack_of_space = if job.settings.is_first() { job.open_outputs()? } else { None };
        job.notices = job.checkpoint.as_ref().map(|checkpoint| resume::notices(&job, checkpoint)).unwrap_or_default();
        job.notices.extend((job.flags().resume && job.checkpoint.is_none()).then(|| AFRESH.into()));
        let cut_off = job.places.checkpoints.as_ref().filter(|place| Checkpoint::was_cut_off(&place.path));
        job.notices.extend(cut_off.map(|place| format!("a save in {place} was cut off, and is not used")));
        let warnings = job.warnings().into_iter().chain(warnings).chain(lack_of_space);
        job.notices.extend(warnings.map(|warning| format!("warning: {warning}")));
        Ok(job)
    }

    /// It comes last, so that a refusal of the input leaves no folder behind. Returns a warning if space is short.
    fn open_outputs(&mut self) -> Result<Option<String>, String> {
        let flags = &self.settings.request.flags;
        if flags.needs_folder() {
            self.places = Places::of(flags, Some(self.new_folder.insert(NewFolder::create(flags)?).0.clone()));
            self.lock = outputs::lock_checkpoints(&self.places, flags)?;
        }
        if self.settings.request.earlier.is_none() {
            self.places.check_settings()?;
        }
        self.metrics = outputs::check(&self.places, flags, &self.settings.model, self.checkpoint.is_some())?;
        space::check(self)
    }

    pub fn flags(&self) -> &Flags {
        self.settings.flags()
    }

    /// For preference pairs.
    pub fn beta(&self) -> Option<f64> {
        self.data.has_pairs().then(|| self.flags().beta.unwrap_or(crate::pairs::DEFAULT_BETA))
    }

    /// The steps that the run has taken before this start.
    pub fn first_step(&self) -> u64 {
        self.checkpoint.as_ref().map_or(0, Checkpoint::step)
    }

    pub fn eval_every(&self) -> Option<u64> {
        let flags = self.flags();
        flags.eval_every.or((flags.is_demo() && !flags.evaluates()).then_some(stories::EVALUATE_EVERY))
    }

    fn warnings(&self) -> Vec<String> {
        let (model, mut warnings) = (&self.settings.model, Vec::new());
        if let Some(name) =
            self.flags().model.name.as_ref().filter(|_| !model.is_pretrained() && self.checkpoint.is_none())
        {
            warnings.push(format!("{} has no weights, so training starts from random ones", name.display()));
        }
        if self.places.export.is_some() && !model.exports_whole() && !model.is_pretrained() {
            warnings.push("the adapter's base is random, so its export fits only this --seed: add --merge".into());
        }
        warnings
    }
}

/// Refuses settings that fit the first batch, but not the short one at the end of an epoch or a large packed one.
fn check_batches(settings: &Settings, data: &Dataset, cursor: &Cursor, typical: &TokenBatch) -> Result<(), String> {
    let (size, documents) = (settings.batch_size, data.most_documents());
    if let Some(cap) = settings.choices.max_held.filter(|_| documents > 1) {
        return Err(format!("--max-held {cap} cannot be kept with packed rows, whose batches differ in size"));
    }
    // After a resume with another batch size, the first epoch ends with a batch of its own size.
    let short = [data.rows(), data.rows() - cursor.row()].map(|rows| rows % size);
    settings.dry_run(typical.rows(), &[short[0], short[1], size.min(data.rows()).saturating_mul(documents)])
}

fn prompt(flags: &Flags, model: &LanguageModel, data: &Dataset) -> Result<Vec<u32>, String> {
    let Some(text) = &flags.prompt else {
        // It stops short of an end token, unless that is also the start token.
        let ends = model.end_tokens();
        let goes_on = |&(at, token): &(usize, &u32)| at < 8 && (at == 0 || !ends.contains(token));
        let start = |batch: TokenBatch| {
            let (tokens, labels) = (batch.tokens().next()?, batch.labels(0..1).ok()?);
            let labels = labels.first()?.flatten_all().and_then(|labels| labels.to_vec1::<i64>()).ok()?;
            match labels.iter().position(|&label| label != IGNORED) {
                // A question, say, with its answer left to the model.
                Some(last @ 8..) => Some(tokens[..=last].to_vec()),
                _ => Some(tokens.iter().enumerate().take_while(goes_on).map(|(_, &token)| token).collect()),
            }
        };
        let mut starts = data.batches(1).map_while(Result::ok).filter_map(start);
        return Ok(starts.find(|tokens: &Vec<u32>| !tokens.is_empty()).unwrap_or(vec![0]));
    };
    let tokens = model.tokenizer().encode(text).map_err(blame("prompt"))?;
    if tokens.is_empty() || tokens.iter().any(|&token| token as usize >= model.vocabulary()) {
        return Err(format!("--prompt {text:?} is empty, or has tokens beyond the model's vocabulary"));
    }
    Ok(tokens)
}
