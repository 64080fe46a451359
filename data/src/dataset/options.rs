//! How data files are to be read.

use std::path::PathBuf;
use std::sync::Arc;

use super::{Cursor, Progress};
use crate::{Error, Result, TextModel};

/// The longest window of text unless another is asked for.
const DEFAULT_WINDOW: usize = 256;

/// What a data file holds, once it is unpacked. Parses from `text`, `jsonl`, `csv`, `tsv`, `parquet`, `u16` or `u32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DataFormat {
    /// Running text.
    Text,
    /// JSON Lines, or one JSON array of rows.
    JsonLines,
    /// A table of text with a header, whose cells are parted by commas, semicolons or tabs. `tsv` is the same.
    Csv,
    /// A table whose columns are the keys of rows. It needs the `parquet` feature.
    Parquet,
    /// Tokens of 2 bytes each, the low one first, as in nanoGPT's `.bin` files.
    U16,
    /// Tokens of 4 bytes each, the low one first.
    U32,
}

impl std::str::FromStr for DataFormat {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "text" => Ok(Self::Text),
            "jsonl" => Ok(Self::JsonLines),
            "csv" | "tsv" => Ok(Self::Csv),
            "parquet" => Ok(Self::Parquet),
            "u16" => Ok(Self::U16),
            "u32" => Ok(Self::U32),
            _ => Err(Error::Invalid(format!(
                "the data format {name:?} is not implemented: choose text, jsonl, csv, tsv, parquet, u16 or u32"
            ))),
        }
    }
}

/// Which columns hold what. Parses from `prompt=question,completion=answer`, where `tools=` leaves that key out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Columns(Vec<(String, String)>);

impl std::str::FromStr for Columns {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut all: Vec<(String, String)> = Vec::new();
        for pair in text.split(',').filter(|pair| !pair.trim().is_empty()) {
            let (key, column) = pair.split_once('=').map_or(("", ""), |(key, column)| (key.trim(), column.trim()));
            if !super::read::is_read(key) || all.iter().any(|(earlier, _)| earlier == key) {
                return Err(Error::Invalid(format!(
                    "{pair:?} must be a new key of a row, such as text, messages, prompt, completion, instruction, \
                     input, output, system or tools, then =, and then the file's name for it"
                )));
            }
            all.push((key.into(), column.into()));
        }
        Ok(Self(all))
    }
}

impl Columns {
    /// Each key that has a column, and that column.
    pub(super) fn named(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter(|(_, column)| !column.is_empty()).map(|(key, column)| (&**key, &**column))
    }

    /// Whether a column is not read under its own name.
    pub(super) fn hides(&self, name: &str) -> bool {
        self.0.iter().any(|(key, column)| name == if column.is_empty() { key } else { column })
    }

    /// The key that a column is read as, if any.
    pub(super) fn key_of<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        let own = (!self.hides(name) && super::read::is_read(name)).then_some(name);
        self.named().find(|&(_, column)| column == name).map(|(key, _)| key).or(own)
    }
}

/// The settings of [`Dataset::open_with`](crate::Dataset::open_with) and
/// [`Dataset::open_all`](crate::Dataset::open_all).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DataOptions {
    pub(super) length: Option<usize>,
    pub(super) window: Option<usize>,
    pub(super) format: Option<DataFormat>,
    pub(super) columns: Columns,
    pub(super) left_out: Vec<PathBuf>,
    pub(super) append_eos: bool,
    pub(super) end_rows: bool,
    pub(super) pack: bool,
    pub(super) cache: Option<PathBuf>,
    /// For a chat template, in place of today's.
    pub(super) date: Option<String>,
    pub(super) listener: Listener,
}

impl DataOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    pub(super) fn window_for(&self, model: &dyn TextModel) -> usize {
        model.context().min(self.length.or(self.window).unwrap_or(DEFAULT_WINDOW))
    }

    /// The inputs in a window of text, and the most in a row.
    pub fn length(self, length: impl Into<Option<usize>>) -> Self {
        Self { length: length.into(), ..self }
    }

    /// With no [`length`](Self::length), the most inputs in a window of text: 256 by default. It cuts no row.
    pub fn window(self, window: usize) -> Self {
        Self { window: Some(window.max(1)), ..self }
    }

    /// By default it is told from each file's name and start. A file keeps its own format if both show that it cannot
    /// have this one.
    pub fn format(self, format: impl Into<Option<DataFormat>>) -> Self {
        Self { format: format.into(), ..self }
    }

    /// Reads these columns as other keys.
    pub fn columns(self, columns: Columns) -> Self {
        Self { columns, ..self }
    }

    /// Passes over these files and folders, such as validation data in the folder of the training data.
    pub fn without(self, paths: impl IntoIterator<Item: Into<PathBuf>>) -> Self {
        Self { left_out: paths.into_iter().map(Into::into).collect(), ..self }
    }

    /// Ends each `text` row, or a running text, with the model's end token, unless it ends so already. Off by default.
    pub fn append_eos(self, append_eos: bool) -> Self {
        Self { append_eos, ..self }
    }

    /// [`append_eos`](Self::append_eos) for `text` rows alone, if the model has an end token. Off by default.
    pub fn end_rows(self, end_rows: bool) -> Self {
        Self { end_rows, ..self }
    }

    /// Fills each row with whole documents, each with its end token, which attend only to themselves. One that is longer
    /// than a row goes on in the next. Off by default.
    pub fn pack(self, pack: bool) -> Self {
        Self { pack, ..self }
    }

    /// Keeps the tokens in this folder, for other processes and later runs, if the files have 1 MiB or more. By default
    /// they are kept only as long as the dataset.
    pub fn cache(self, folder: impl Into<Option<PathBuf>>) -> Self {
        Self { cache: folder.into(), ..self }
    }

    /// Reads the data as it was read for a saved cursor: a chat template that writes the date gets the same one.
    pub fn resuming(self, cursor: &Cursor) -> Self {
        Self { date: cursor.date.clone(), ..self }
    }

    /// Is called again and again while the data is opened, or a part of it is held out.
    pub fn progress(self, listener: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { listener: Listener(Some(Arc::new(listener))), ..self }
    }
}

#[derive(Clone, Default)]
pub(super) struct Listener(Option<Arc<dyn Fn(Progress) + Send + Sync>>);

impl Listener {
    pub fn report(&self, progress: Progress) {
        self.0.iter().for_each(|listener| listener(progress));
    }
}

// A listener is only told things, so a panic cannot leave the dataset that holds it half changed.
impl std::panic::UnwindSafe for Listener {}
impl std::panic::RefUnwindSafe for Listener {}

impl std::fmt::Debug for Listener {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if self.0.is_some() { "Some(..)" } else { "None" })
    }
}
