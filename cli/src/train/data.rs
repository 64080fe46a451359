//! The flags that name the data, and opening and checking it.

use std::path::{Path, PathBuf};

use crate::flags::share;
use girandole_models::{Cursor, DataFormat, DataOptions, Dataset};

use super::data_progress::Display;
use super::flags::Flags;
use super::settings::{Settings, blame};
use super::stories;

#[derive(clap::Args)]
#[command(next_help_heading = "Model and data")]
pub struct DataFlags {
    /// Files and folders: text, rows in .jsonl or .parquet, or tokens in .bin; also in gzip or zstd. A row has `text`,
    /// `messages`, `prompt` and `completion`, or `input_ids`. Tokens are cached in $GIRANDOLE_CACHE or ~/.cache/girandole
    #[arg(long = "data", id = "data", value_name = "PATH", num_args = 1.., action = clap::ArgAction::Set)]
    pub paths: Vec<PathBuf>,
    /// What the files hold; u16 or u32 is the width of a .bin file [default: told from each one's name and start]
    #[arg(long, value_name = "text|jsonl|parquet|u16|u32", requires = "data")]
    pub data_format: Option<DataFormat>,
    /// End each `text` row, or a running text, with the end token
    #[arg(long, requires = "data")]
    pub append_eos: bool,
    /// Join all documents, each with its end token, and cut them into rows of --seq-len, so that no token is lost
    #[arg(long, requires = "data")]
    pub pack: bool,
    /// Files and folders to evaluate after the last step, read as --data is
    #[arg(long, value_name = "PATH", num_args = 1.., action = clap::ArgAction::Set, conflicts_with = "eval_fraction")]
    pub eval_data: Vec<PathBuf>,
    /// Hold out this share of the end of the data, and evaluate it after the last step [default: 0, or 0.05 of the
    /// built-in stories]
    #[arg(long, value_name = "F", value_parser = share)]
    pub eval_fraction: Option<f64>,
}

impl DataFlags {
    /// Whether they ask for an evaluation.
    pub fn evaluates(&self) -> bool {
        self.eval_fraction.is_some_and(|fraction| fraction > 0.0) || !self.eval_data.is_empty()
    }

    /// Refuses a pipe, for a job in which several processes would read it.
    pub fn check_rereadable(&self) -> Result<(), String> {
        let is_pipe = |path: &&PathBuf| path.exists() && !path.is_file() && !path.is_dir();
        for (flag, paths) in [("data", &self.paths), ("eval-data", &self.eval_data)] {
            if let Some(path) = paths.iter().find(is_pipe) {
                return Err(format!("--{flag} {} must be a plain file, since each process reads it", path.display()));
            }
        }
        Ok(())
    }
}

pub struct Data {
    pub training: Dataset,
    pub held_out: Option<Dataset>,
    pub warnings: Vec<String>,
}

impl Data {
    /// Moves `cursor`, which may be a checkpoint's, into the training data.
    pub fn open(settings: &Settings, uses_stories: bool, cursor: &mut Cursor) -> Result<Self, String> {
        let Settings { flags: all, model, .. } = settings;
        let flags = &all.data;
        let by_default = if uses_stories && flags.eval_data.is_empty() { stories::HELD_OUT } else { 0.0 };
        let fraction = flags.eval_fraction.unwrap_or(by_default);
        let evaluates = fraction > 0.0 || flags.evaluates();
        if let Some(every) = all.eval_every.filter(|&every| every > 0 && !evaluates) {
            return Err(format!("--eval-every {every} needs --eval-data, or an --eval-fraction above 0"));
        }
        check_outputs(all)?;
        // Before the long work on --data.
        for path in &flags.eval_data {
            path.metadata().map_err(|error| format!("--eval-data: {}: {error}", path.display()))?;
        }
        let options = DataOptions::new().length(all.seq_len).format(flags.data_format).cache(cache_folder());
        let options = options.append_eos(flags.append_eos).pack(flags.pack).resuming(cursor);
        let mut warnings = Vec::new();
        let mut open = |flag: &'static str, paths: &[PathBuf]| {
            let display = Display::new(flag, settings.is_first());
            let options = options.clone().progress(move |progress| display.show(progress));
            let data = Dataset::open_all(paths, model, &options).map_err(blame(flag))?;
            warnings.extend(warnings_of(settings, &data).into_iter().map(|warning| format!("--{flag}: {warning}")));
            Ok::<_, String>(data)
        };

        let whole = match flags.paths.is_empty() {
            false => open("data", &flags.paths)?,
            true => Dataset::from_text(&stories::text(), model, all.seq_len).map_err(|error| {
                format!("--data is needed, since the bundled text does not fit this model: {error}")
            })?,
        };
        let (training, held_out) = if fraction > 0.0 {
            let (training, held_out) = whole.hold_out(fraction).map_err(blame("eval-fraction"))?;
            (training, Some(held_out))
        } else {
            (whole, evaluates.then(|| open("eval-data", &flags.eval_data)).transpose()?)
        };
        if let Some(data) = held_out.as_ref().filter(|data| !flags.eval_data.is_empty() && is_unscored(data)) {
            return Err(format!(
                "--eval-data has no scored tokens, so there is nothing to evaluate{}",
                cause(settings, data)
            ));
        }
        warnings.extend(overlap(flags));
        let other_data = |error| {
            format!("--resume: {error}. Give the same --data, --seq-len, --append-eos, --pack and --eval-fraction")
        };
        warnings.extend(training.resume(cursor).map_err(other_data)?);
        Ok(Self { training, held_out, warnings })
    }
}

/// `GIRANDOLE_CACHE`, or else the usual place.
fn cache_folder() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let caches = || variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    Some(variable("GIRANDOLE_CACHE").or_else(|| Some(caches()?.join("girandole")))?.join("tokens"))
}

fn warnings_of(settings: &Settings, data: &Dataset) -> Vec<String> {
    let unscored = format!("{} of {} rows have nothing to score", data.unscored_rows(), data.rows());
    let counts = [cut_rows(settings, data), (data.unscored_rows() > 0).then_some(unscored)];
    data.warnings().iter().cloned().chain(counts.into_iter().flatten()).collect()
}

fn cut_rows(Settings { flags, model, .. }: &Settings, data: &Dataset) -> Option<String> {
    let length = model.context().min(flags.seq_len.map_or(usize::MAX, |inputs| inputs + 1));
    let (rows, tokens) = (data.cut_rows(), data.cut_tokens());
    (rows > 0)
        .then(|| format!("{rows} rows were longer than {length} tokens, and were cut, which lost {tokens} tokens"))
}

/// Why data may have nothing to score.
fn cause(settings: &Settings, data: &Dataset) -> String {
    cut_rows(settings, data).map(|cut| format!(": {cut}. Raise --seq-len, or add --pack")).unwrap_or_default()
}

fn is_unscored(data: &Dataset) -> bool {
    data.unscored_rows() == data.rows()
}

/// Refuses an output in a folder of data, where the next start would read it.
fn check_outputs(flags: &Flags) -> Result<(), String> {
    let Flags { data, metrics, trace, tensorboard, checkpoint, export, .. } = flags;
    let outputs = [
        ("metrics", metrics),
        ("trace", trace),
        ("tensorboard", tensorboard),
        ("checkpoint", checkpoint),
        ("export", export),
    ];
    let folders: Vec<_> = data.paths.iter().chain(&data.eval_data).filter(|path| path.is_dir()).collect();
    for (flag, output) in outputs.into_iter().filter_map(|(flag, path)| Some((flag, path.as_ref()?))) {
        let is_hidden = |part: &std::ffi::OsStr| part.as_encoded_bytes().starts_with(b".");
        let is_read = |folder: &&&PathBuf| within(output, folder).is_some_and(|rest| !rest.iter().any(is_hidden));
        if let Some(folder) = folders.iter().find(is_read) {
            let (output, folder) = (output.display(), folder.display());
            return Err(format!("--{flag} {output} is in {folder}, all of which is read as data: put it elsewhere"));
        }
    }
    Ok(())
}

/// The rest of `inner`, which need not exist yet, if it is `outer` or is in it.
fn within(inner: &Path, outer: &Path) -> Option<PathBuf> {
    let inner = std::path::absolute(inner).ok()?;
    let resolve = |start: &Path| Some(start.canonicalize().ok()?.join(inner.strip_prefix(start).ok()?));
    Some(inner.ancestors().find_map(resolve)?.strip_prefix(outer.canonicalize().ok()?).ok()?.into())
}

/// A warning if a folder of training data holds the validation file, say.
fn overlap(flags: &DataFlags) -> Option<String> {
    let is_trained =
        |held: &&PathBuf| flags.paths.iter().any(|path| within(held, path).or(within(path, held)).is_some());
    let path = flags.eval_data.iter().find(is_trained)?;
    Some(format!("--eval-data {} shares files with --data, so they are not held out", path.display()))
}

/// Refuses data in which nothing is scored or, for a run that starts at `fresh`, nothing that it would reach.
pub fn check_scored(settings: &Settings, data: &Dataset, fresh: Option<&Cursor>) -> Result<(), String> {
    let (steps, cause) = (settings.flags.steps, cause(settings, data));
    if steps > 0 && is_unscored(data) {
        return Err(format!("--data has no scored tokens, so there is nothing to train on{cause}"));
    }
    let Some(mut cursor) = fresh.filter(|_| steps > 0).cloned() else { return Ok(()) };
    for _ in 0..steps {
        if data.next_batch(&mut cursor, settings.batch_size).map_err(blame("data"))?.scored_tokens() > 0 {
            return Ok(());
        }
    }
    Err(format!("--steps {steps} reaches no scored tokens, so there is nothing to train on{cause}"))
}
