//! The flags that name the data and say how it is read, which `train` and `eval` share.

use std::path::{Path, PathBuf};

use girandole_models::{Columns, DataFormat, DataOptions, Dataset, LanguageModel};

use crate::data_progress::Display;
use crate::flags::{WINDOW, blame, count};

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Model and data")]
pub struct DataFlags {
    /// Files and folders: text, rows in .jsonl, .csv or .parquet, or tokens in .bin; also in gzip or zstd. A row has
    /// `text`, `messages`, `prompt` and `completion`, `instruction` and `output`, or `input_ids`.
    /// Tokens are cached in $GIRANDOLE_CACHE or ~/.cache/girandole
    #[arg(long = "data", id = "data", value_name = "PATH", num_args = 1..)]
    pub paths: Vec<PathBuf>,
    /// What the files hold; u16 or u32 is the width of a .bin file [default: told from each one's name and start]
    #[arg(long, value_name = "text|jsonl|csv|parquet|u16|u32", requires = "data")]
    pub data_format: Option<DataFormat>,
    /// Which columns hold what. `tools=` leaves one out
    #[arg(long, value_name = "prompt=question,completion=answer", requires = "data")]
    pub columns: Option<Columns>,
    /// Inputs in a window of text [default: the model's context, 2048 at most]; rows are cut to it
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 24))]
    pub seq_len: Option<usize>,
    /// End a running text with the end token too, as each `text` row is
    #[arg(long, requires = "data")]
    pub append_eos: bool,
    /// Give `text` rows no end token
    #[arg(long, requires = "data", conflicts_with_all = ["append_eos", "pack"])]
    pub no_append_eos: bool,
    /// Fill rows of --seq-len with whole documents, which attend only to themselves. A longer one goes on in the next
    #[arg(long, requires = "data")]
    pub pack: bool,
}

impl DataFlags {
    pub fn options(&self) -> DataOptions {
        let options = DataOptions::new().length(self.seq_len).window(WINDOW).format(self.data_format);
        let options = options.columns(self.columns.clone().unwrap_or_default());
        options.append_eos(self.append_eos).end_rows(!self.no_append_eos).pack(self.pack).cache(cache_folder())
    }

    /// What the user should know of data that these flags opened.
    pub fn warnings(&self, model: &LanguageModel, data: &Dataset) -> Vec<String> {
        let unscored = format!("{} of {} rows have nothing to score", data.unscored_rows(), data.rows());
        let counts = [self.cut_rows(model, data), (data.unscored_rows() > 0).then_some(unscored)];
        data.warnings().iter().cloned().chain(counts.into_iter().flatten()).collect()
    }

    fn cut_rows(&self, model: &LanguageModel, data: &Dataset) -> Option<String> {
        let length = model.context().min(self.seq_len.map_or(usize::MAX, |inputs| inputs + 1));
        let (rows, tokens) = (data.cut_rows(), data.cut_tokens());
        (rows > 0)
            .then(|| format!("{rows} rows were longer than {length} tokens, and were cut, which lost {tokens} tokens. --pack loses none"))
    }

    /// Why data may have nothing to score, as the end of a sentence.
    pub fn why_unscored(&self, model: &LanguageModel, data: &Dataset) -> String {
        self.cut_rows(model, data).map(|cut| format!(": {cut}, or raise --seq-len")).unwrap_or_default()
    }
}

/// Reads the `paths` of a flag. If `prints`, long work shows its progress.
pub fn open(
    (flag, paths): (&'static str, &[PathBuf]),
    model: &LanguageModel,
    options: DataOptions,
    prints: bool,
) -> Result<Dataset, String> {
    let display = Display::new(flag, prints);
    Dataset::open_all(paths, model, &options.progress(move |progress| display.show(progress))).map_err(blame(flag))
}

/// Refuses a pipe, for a job in which several processes would read it.
pub fn check_rereadable(flag: &str, paths: &[impl AsRef<Path>]) -> Result<(), String> {
    match paths.iter().map(AsRef::as_ref).find(|path| path.exists() && !path.is_file() && !path.is_dir()) {
        Some(path) => Err(format!("--{flag} {} must be a plain file, since each process reads it", path.display())),
        None => Ok(()),
    }
}

/// `GIRANDOLE_CACHE`, or else the usual place.
fn cache_folder() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let caches = || variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    Some(variable("GIRANDOLE_CACHE").or_else(|| Some(caches()?.join("girandole")))?.join("tokens"))
}
