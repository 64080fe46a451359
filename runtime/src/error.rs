//! What can go wrong in the runtime.

use std::borrow::Borrow;
use std::path::{Path, PathBuf};

/// The result of a runtime call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a runtime call failed.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The job has failed, here or on another rank. Errors and panics in layers arrive this way.
    #[error(transparent)]
    Comm(#[from] girandole_comm::Error),
    /// The schedule, the partition or the microbatch sizes cannot be used.
    #[error(transparent)]
    Schedule(#[from] girandole_schedules::Error),
    /// A tensor operation failed.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
    /// A setting or an argument cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// The job does not fit its budget or its devices.
    #[error("{reason}")]
    #[non_exhaustive]
    TooLarge {
        /// What it needs, and what would fit.
        reason: String,
    },
    /// These trainable parameters got no gradient in a whole step.
    #[error(
        "no gradient reached {}. candle_nn's LayerNorm, RmsNorm, softmax_last_dim and fused rotary embeddings cut \
         the graph: use those of girandole::models::nn, or candle_nn::ops::layer_norm_slow, rms_norm_slow and \
         softmax. check_gradients names the layer. In Model::role, a parameter that is never to be trained needs \
         Role::Frozen, and running statistics Role::Buffer. Role::Optional is only for one that some batches do not \
         reach, and mends no cut graph",
        some_of(.0)
    )]
    NoGradient(Vec<String>),
    /// [`check_gradients`](crate::check_gradients) found some parameters' gradients to be wrong.
    #[error("{reason}")]
    #[non_exhaustive]
    WrongGradient {
        /// The parameters.
        names: Vec<String>,
        /// The layer at fault, and what to use instead.
        reason: String,
    },
    /// [`check_gradients`](crate::check_gradients) found that training would depend on how the rows are split into
    /// microbatches and among replicas.
    #[error("{reason}")]
    #[non_exhaustive]
    DependsOnSplit {
        /// The first layer whose result does, or `None` if only the loss or the gradients show it.
        layer: Option<usize>,
        /// What differs, and what to do.
        reason: String,
    },
    /// A file or folder could not be read or written.
    #[error("{}: {source}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        source: std::io::Error,
    },
    /// A checkpoint or an export could not be written. It comes on every rank, and leaves the job running.
    #[error("{reason}")]
    #[non_exhaustive]
    NotWritten {
        /// The file, and what went wrong with it.
        reason: String,
    },
    /// A checkpoint or a weights file is not as it was written.
    #[error("{} is damaged: {reason}", path.display())]
    #[non_exhaustive]
    Damaged {
        /// The damaged file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// A checkpoint belongs to another model, run or program.
    #[error("{} is a foreign checkpoint: {reason}", path.display())]
    #[non_exhaustive]
    Foreign {
        /// The checkpoint.
        path: PathBuf,
        /// How it differs.
        reason: String,
    },
    /// Another job is writing to a folder.
    #[error("{} is in use by another job: wait for it to end, or give another folder", path.display())]
    #[non_exhaustive]
    InUse {
        /// The folder.
        path: PathBuf,
    },
    /// A checkpoint was written by a later version.
    #[error("{} has the newer checkpoint format {version}: upgrade Girandole to open it", path.display())]
    #[non_exhaustive]
    NewerFormat {
        /// The checkpoint.
        path: PathBuf,
        /// Its format version.
        version: u64,
    },
}

/// The same as `Display`, since this is what a `main` that returns the error prints.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |source| Self::Io { path: path.into(), source }
    }

    pub(crate) fn damaged(path: &Path, reason: impl ToString) -> Self {
        Self::Damaged { path: path.into(), reason: reason.to_string() }
    }

    pub(crate) fn foreign(path: &Path, reason: impl ToString) -> Self {
        Self::Foreign { path: path.into(), reason: reason.to_string() }
    }
}

pub(crate) fn some_of(names: &[impl Borrow<str>]) -> String {
    const SHOWN: usize = 12;
    match names.split_at_checked(SHOWN) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

/// Runs a user's code, and turns a panic in it into an error.
pub(crate) fn catching<T>(code: impl FnOnce() -> candle_core::Result<T>) -> candle_core::Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(code)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(candle_core::Error::Msg(format!("panicked: {}", text.unwrap_or("with no message"))))
    })
}

/// Says where an error happened, on the same line as its cause.
pub(crate) fn within(place: impl std::fmt::Display, cause: candle_core::Error) -> candle_core::Error {
    candle_core::Error::Msg(format!("{place}: {cause}"))
}
