//! What can be wrong with a model's folder or a data file.

use std::path::{Path, PathBuf};

/// The result of reading a model or data.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model or a data file cannot be used.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file cannot be read, or holds something that cannot be used.
    #[error("{}{}{}: {reason}", path.display(), place("line", line), place("row", row))]
    #[non_exhaustive]
    File {
        /// The file or folder.
        path: PathBuf,
        /// The line at fault, counted from 1, if there is one.
        line: Option<usize>,
        /// The row at fault in a file that has no lines, counted from 1.
        row: Option<usize>,
        /// What is wrong.
        reason: String,
    },
    /// A model is not a folder, and cannot be had from the hub.
    #[error("{id} is not a folder, and {reason}")]
    #[non_exhaustive]
    Hub {
        /// What was asked for.
        id: String,
        /// Why the hub did not give it.
        reason: String,
    },
    /// An argument cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// A weights file, a checkpoint or the pipeline failed.
    #[error(transparent)]
    Runtime(#[from] girandole_runtime::Error),
    /// A tensor operation failed.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
}

fn place(unit: &str, number: &Option<usize>) -> String {
    number.map(|number| format!(", {unit} {number}")).unwrap_or_default()
}

/// The same as `Display`, since this is what a `main` that returns the error prints.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

impl Error {
    /// An [`Error::Hub`].
    pub fn hub(id: impl ToString, reason: impl ToString) -> Self {
        Self::Hub { id: id.to_string(), reason: reason.to_string() }
    }

    /// An [`Error::File`] about the whole file.
    pub fn file(path: &Path, reason: impl ToString) -> Self {
        Self::File { path: path.into(), line: None, row: None, reason: reason.to_string() }
    }

    pub(crate) fn line(path: &Path, line: usize, reason: impl ToString) -> Self {
        Self::File { path: path.into(), line: Some(line), row: None, reason: reason.to_string() }
    }

    pub(crate) fn row(path: &Path, row: usize, reason: impl ToString) -> Self {
        Self::File { path: path.into(), line: None, row: Some(row), reason: reason.to_string() }
    }
}
