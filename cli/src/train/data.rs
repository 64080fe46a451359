//! Opens and checks the data to train on, and what is held out.

use std::path::{Path, PathBuf};

use girandole_models::{Cursor, Dataset, TokenBatch};

use super::defaults::Defaults;
use super::flags::Flags;
use super::run_folder::{Places, RUNS};
use super::settings::Settings;
use super::stories;
use crate::data_flags;
use crate::flags::blame;
use crate::paths::within;

pub struct Data {
    pub training: Dataset,
    pub held_out: Option<Dataset>,
    pub warnings: Vec<String>,
}

impl Data {
    /// Moves `cursor`, which may be a checkpoint's, into the training data.
    pub fn open(settings: &Settings, defaults: Defaults, cursor: &mut Cursor) -> Result<Self, String> {
        let (flags, model) = (settings.flags(), &settings.model);
        let by_default = if flags.is_demo() && flags.eval_data.is_empty() { stories::HELD_OUT } else { 0.0 };
        let fraction = flags.eval_fraction.unwrap_or(by_default);
        let evaluates = fraction > 0.0 || flags.evaluates();
        if let Some(every) = flags.eval_every.filter(|&every| every > 0 && !evaluates) {
            return Err(format!("--eval-every {every} needs --eval-data, or an --eval-fraction above 0"));
        }
        check_outputs(flags)?;
        check_held_out(flags)?;
        // Before the long work on --data.
        for path in &flags.eval_data {
            path.metadata().map_err(|error| format!("--eval-data: {}: {error}", path.display()))?;
        }
        let options = match defaults {
            Defaults::Present => flags.data.options().resuming(cursor),
            Defaults::Version01 => flags.data.options().resuming(cursor).window(256).end_rows(false),
        };
        let mut warnings = Vec::new();
        let mut open = |flag: &'static str, paths: &[PathBuf]| {
            settings.heartbeat.doing(format!("reading --{flag}"));
            let options = options.clone().without(flags.eval_data.iter().filter(|_| flag == "data"));
            let data = data_flags::open((flag, paths), model, options, settings.is_first())?;
            warnings.extend(flags.data.warnings(model, &data).iter().map(|warning| format!("--{flag}: {warning}")));
            Ok::<_, String>(data)
        };

        let whole = match flags.data.paths.is_empty() {
            false => open("data", &flags.data.paths)?,
            true => Dataset::from_text(&stories::text(), model, flags.data.seq_len).map_err(blame("seq-len"))?,
        };
        let (training, held_out) = if fraction > 0.0 {
            let (training, held_out) = whole.hold_out(fraction).map_err(blame("eval-fraction"))?;
            (training, Some(held_out))
        } else {
            (whole, evaluates.then(|| open("eval-data", &flags.eval_data)).transpose()?)
        };
        if let Some(data) = held_out.as_ref().filter(|data| !flags.eval_data.is_empty() && data.scored_tokens() == 0) {
            let cause = flags.data.why_unscored(model, data);
            return Err(format!("--eval-data has no scored tokens, so there is nothing to evaluate{cause}"));
        }
        let other_data = |error| {
            let deciding = "--data, --columns, --seq-len, --append-eos, --no-append-eos, --pack and --eval-fraction";
            format!("--resume: {error}. Give the same {deciding}")
        };
        warnings.extend(training.resume(cursor).map_err(other_data)?);
        Ok(Self { training, held_out, warnings })
    }
}

/// The batch that the layout is chosen for: the median of a few, so that one odd batch does not decide it. It is the
/// same whatever the seed and the step.
pub fn typical_batch(data: &Dataset, batch_size: usize) -> Result<TokenBatch, String> {
    let mut cursor = Cursor::new(Some(0));
    let batches: Result<Vec<_>, _> = (0..5).map(|_| data.next_batch(&mut cursor, batch_size)).collect();
    let mut batches = batches.map_err(blame("data"))?;
    batches.sort_by_key(|batch| batch.tokens().map(<[u32]>::len).sum::<usize>());
    Ok(batches.swap_remove(batches.len() / 2))
}

/// Refuses an output in a folder of data, where the next start would read it.
fn check_outputs(flags: &Flags) -> Result<(), String> {
    let new = flags.needs_folder().then(|| Path::new(RUNS).join("NAME"));
    let folders: Vec<_> = flags.data.paths.iter().chain(&flags.eval_data).filter(|path| path.is_dir()).collect();
    for place in Places::of(flags, flags.output.clone().or(new)).all() {
        let is_hidden = |part: &std::ffi::OsStr| part.as_encoded_bytes().starts_with(b".");
        let is_read = |folder: &&&PathBuf| within(&place.path, folder).is_some_and(|rest| !rest.iter().any(is_hidden));
        if let Some(folder) = folders.iter().find(is_read) {
            return Err(format!("{place} is in {}, all of which is read as data: put it elsewhere", folder.display()));
        }
    }
    Ok(())
}

/// What `--eval-data` names in a folder of `--data` is left out of that. The reverse is refused.
fn check_held_out(flags: &Flags) -> Result<(), String> {
    let holder = |path: &PathBuf| flags.eval_data.iter().find(|held| within(path, held).is_some());
    match flags.data.paths.iter().find_map(|path| Some((path, holder(path)?))) {
        Some((path, held)) => Err(format!(
            "--eval-data {} has --data {} in it, which is then not held out: give other files, or --eval-fraction",
            held.display(),
            path.display()
        )),
        None => Ok(()),
    }
}

/// Refuses data in which nothing is scored or, for a run that starts at `fresh`, nothing that its `steps` would reach.
pub fn check_scored(settings: &Settings, data: &Dataset, steps: u64, fresh: Option<&Cursor>) -> Result<(), String> {
    let cause = settings.flags().data.why_unscored(&settings.model, data);
    if steps > 0 && data.scored_tokens() == 0 {
        return Err(format!("--data has no scored tokens, so there is nothing to train on{cause}"));
    }
    let Some(mut cursor) = fresh.filter(|_| steps > 0).cloned() else { return Ok(()) };
    for _ in 0..steps {
        if data.next_batch(&mut cursor, settings.batch_size).map_err(blame("data"))?.scored_tokens() > 0 {
            return Ok(());
        }
    }
    let length = settings.flags().epochs.map_or(format!("--steps {steps}"), |epochs| format!("--epochs {epochs}"));
    Err(format!("{length} reaches no scored tokens, so there is nothing to train on{cause}"))
}
