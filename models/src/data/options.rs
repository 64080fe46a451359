//! How a data file is to be read.

use std::path::Path;

use crate::{Error, Result};

/// What a data file holds. Parses from `text` or `jsonl`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DataFormat {
    /// Running text.
    Text,
    /// JSON Lines, or one JSON array of rows.
    JsonLines,
}

impl std::str::FromStr for DataFormat {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "text" => Ok(Self::Text),
            "jsonl" => Ok(Self::JsonLines),
            _ => Err(Error::Invalid(format!("the data format {name:?} is not implemented: choose text or jsonl"))),
        }
    }
}

impl DataFormat {
    /// The format that the end of a file's name stands for, if any does.
    pub(super) fn of_name(path: &Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "jsonl" | "ndjson" | "json" => Some(Self::JsonLines),
            "txt" | "md" => Some(Self::Text),
            _ => None,
        }
    }

    /// Rows that are trained on as text give no error, so whatever looks like rows is taken for them.
    pub(super) fn guess(path: &Path, text: &str) -> Self {
        let opens_object =
            |text: &str| text.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'));
        let opens_rows = |text: &str| opens_object(text.trim_start().strip_prefix('[').unwrap_or(text));
        let is_row = |line: &str| opens_rows(line) && (line.contains("\"text\"") || line.contains("\"input_ids\""));
        let mut first_lines = text.lines().filter(|line| !line.trim().is_empty()).take(3);
        let is_rows = match Self::of_name(path) {
            Some(Self::JsonLines) => true,
            Some(Self::Text) => first_lines.all(is_row),
            // A part that `split` cut from a larger file may start in the middle of a row.
            None => opens_rows(text) || first_lines.any(is_row),
        };
        if is_rows { Self::JsonLines } else { Self::Text }
    }
}

/// The settings of [`Dataset::open_with`](crate::Dataset::open_with).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DataOptions {
    pub(super) length: Option<usize>,
    pub(super) format: Option<DataFormat>,
    pub(super) append_eos: bool,
}

impl DataOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The inputs in a window of text, and the most in a row.
    pub fn length(self, length: impl Into<Option<usize>>) -> Self {
        Self { length: length.into(), ..self }
    }

    /// By default it is told from the file's name and its first lines.
    pub fn format(self, format: impl Into<Option<DataFormat>>) -> Self {
        Self { format: format.into(), ..self }
    }

    /// Ends each `text` row, or a running text, with the model's end token, unless it ends so already. Off by default.
    pub fn append_eos(self, append_eos: bool) -> Self {
        Self { append_eos, ..self }
    }
}
