//! Reads and checks the data, the checkpoint and the outputs, so that bad input is refused before any rank starts.

use girandole_models::layers::IGNORED;
use girandole_models::{Cursor, Dataset, LanguageModel, TokenBatch};
use girandole_runtime::{Batch, Checkpoint, FolderLock};

use super::data::{Data, check_scored};
use super::flags::Flags;
use super::metrics::MetricsFile;
use super::outputs;
use super::settings::{Settings, blame};
use super::stories;

/// The name of the checkpoint's note that holds the position in the data.
const POSITION: &str = "data_position";

pub struct Job {
    pub settings: Settings,
    pub data: Dataset,
    pub held_out: Option<Dataset>,
    /// Whether the data is the default run's.
    pub uses_stories: bool,
    /// A batch to time the layers on, and to size microbatches by.
    pub typical: TokenBatch,
    pub checkpoint: Option<Checkpoint>,
    pub cursor: Cursor,
    pub prompt: Vec<u32>,
    /// Only rank 0's process has these two.
    pub lock: Option<FolderLock>,
    pub metrics: Option<MetricsFile>,
    /// What the user should know before the first step.
    pub notices: Vec<String>,
}

impl Job {
    pub fn prepare(mut settings: Settings) -> Result<Self, String> {
        let lock = settings.is_first().then(|| outputs::lock_checkpoints(&settings.flags)).transpose()?.flatten();
        let checkpoint = checkpoint(&settings)?;
        let mut cursor = match &checkpoint {
            None => Cursor::new((!settings.flags.no_shuffle).then_some(settings.flags.seed)),
            Some(checkpoint) => {
                let foreign =
                    || format!("--checkpoint: {} is foreign: it has no {POSITION}", checkpoint.path().display());
                checkpoint.note(POSITION).ok_or_else(foreign)?.parse().map_err(blame("checkpoint"))?
            }
        };
        let uses_stories = settings.flags.data.paths.is_empty() && settings.flags.model.is_none();
        let Data { training: data, held_out, warnings } = Data::open(&settings, uses_stories, &mut cursor)?;
        if uses_stories {
            suit_stories(&mut settings);
        }
        if let Some(epochs) = settings.flags.epochs {
            let done = checkpoint.as_ref().map_or(0, Checkpoint::step);
            settings.flags.steps = done + batches_left(&cursor, epochs as u64, data.rows(), settings.batch_size);
        }
        let Settings { flags, model, .. } = &settings;
        let mut notices = notices(&settings, checkpoint.as_ref());
        notices.extend(warnings.iter().map(|warning| format!("warning: {warning}")));

        let typical = data.next_batch(&mut Cursor::new(Some(0)), settings.batch_size).map_err(blame("data"))?;
        check_batches(&settings, &data, &cursor, &typical)?;
        check_scored(&settings, &data, checkpoint.is_none().then_some(&cursor))?;
        let prompt = prompt(flags, model, &data)?;
        let metrics = if settings.is_first() { outputs::check(flags, model, checkpoint.is_some())? } else { None };
        Ok(Self { settings, data, held_out, uses_stories, typical, checkpoint, cursor, prompt, lock, metrics, notices })
    }

    /// What a checkpoint holds beside the pipeline's state.
    pub fn notes(&self, cursor: &Cursor) -> Vec<(&'static str, String)> {
        [changeable(&self.settings), vec![(POSITION, cursor.to_string())]].concat()
    }
}

/// Fills in what the flags leave open.
fn suit_stories(settings: &mut Settings) {
    let flags = &mut settings.flags;
    if !flags.data.evaluates() {
        flags.eval_every.get_or_insert(stories::EVALUATE_EVERY);
    }
    if (flags.lr, flags.min_lr, flags.warmup_steps) == (None, None, 0) {
        (settings.lr, settings.own_rate) = (stories::PEAK_RATE, Some(stories::learning_rate()));
    }
}

/// From the cursor to the end of an epoch, counted from 1. Each epoch ends with a batch of what is left.
fn batches_left(cursor: &Cursor, last_epoch: u64, rows: usize, size: usize) -> u64 {
    let Some(whole_epochs) = last_epoch.checked_sub(cursor.epoch() + 1) else { return 0 };
    (rows - cursor.row()).div_ceil(size) as u64 + whole_epochs * rows.div_ceil(size) as u64
}

/// The settings that a resumed run may change, by their flags.
fn changeable(Settings { flags, lr, batch_size, .. }: &Settings) -> Vec<(&'static str, String)> {
    let optional = |value: Option<f64>| value.map_or("none".into(), |value| value.to_string());
    vec![
        ("--lr", lr.to_string()),
        ("--min-lr", optional(flags.min_lr)),
        ("--warmup-steps", flags.warmup_steps.to_string()),
        ("--beta2", flags.beta2.to_string()),
        ("--weight-decay", flags.weight_decay.to_string()),
        ("--clip", flags.clip.to_string()),
        ("--dropout", optional(flags.dropout)),
        ("--lora-dropout", optional(flags.adapter.lora_dropout)),
        ("--batch-size", batch_size.to_string()),
    ]
}

fn notices(settings: &Settings, checkpoint: Option<&Checkpoint>) -> Vec<String> {
    let (Settings { flags, model, .. }, mut notices) = (settings, Vec::new());
    if let Some(checkpoint) = checkpoint {
        let rest = if checkpoint.step() < flags.steps { "" } else { ", so --steps leaves nothing to train" };
        notices.push(format!("resuming after step {}{rest}", checkpoint.step()));
        for (flag, value) in changeable(settings) {
            let saved = checkpoint.note(flag).filter(|&saved| saved != value);
            notices.extend(saved.map(|saved| format!("{flag} changes from {saved} to {value}")));
        }
    } else {
        notices.extend(flags.resume.then(|| "there is no checkpoint to resume from, so training starts afresh".into()));
        if let Some(folder) = flags.model.as_ref().filter(|_| !model.is_pretrained()) {
            notices.push(format!("warning: {} has no weights, so training starts from random ones", folder.display()));
        }
    }
    if flags.export.is_some() && !flags.merge && model.adapter_parameter_count().is_some() && !model.is_pretrained() {
        notices.push("warning: the adapter's base is random, so its export fits only this --seed: add --merge".into());
    }
    if model.lacks_tokenizer() {
        notices.push("warning: the model has weights but no tokenizer, so any text is read as bytes".into());
    }
    notices
}

fn checkpoint(Settings { flags, model, launched, .. }: &Settings) -> Result<Option<Checkpoint>, String> {
    let Some(folder) = &flags.checkpoint else { return Ok(None) };
    let Some(checkpoint) = Checkpoint::newest(folder).map_err(blame("checkpoint"))? else { return Ok(None) };
    if !flags.resume {
        let (folder, step) = (folder.display(), checkpoint.step());
        return Err(format!("--checkpoint {folder} holds step {step} of a run: add --resume, or give another folder"));
    }
    model.check_checkpoint(&checkpoint).map_err(blame("checkpoint"))?;
    let (rank, ranks) = launched.unwrap_or((0, 1));
    checkpoint.verify_share(rank, ranks).map_err(blame("checkpoint"))?;
    Ok(Some(checkpoint))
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
