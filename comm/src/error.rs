//! What can go wrong.

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a job could not start or go on.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The job has failed, on this rank or another.
    #[error("{report}")]
    #[non_exhaustive]
    Failed {
        /// The rank at fault.
        rank: usize,
        /// In one process of the job, the full report, starting with `rank N failed`. In the others, a short line.
        report: String,
    },
    /// A bad option or environment variable.
    #[error("{0}")]
    Usage(String),
    /// An invalid call, such as a send on a link that was not connected.
    #[error("{0}")]
    Invalid(String),
    /// A signal ended the job.
    #[error("the job was ended by a signal{}", report.as_ref().map_or(String::new(), |report| format!("\n{report}")))]
    #[non_exhaustive]
    Interrupted {
        /// The report of a failure while the job was stopping, such as a save that did not succeed.
        report: Option<String>,
    },
    /// The operating system, the CUDA driver or NCCL refused something.
    #[error("could not {action}: {reason}")]
    #[non_exhaustive]
    System {
        /// What was tried.
        action: String,
        /// Why it was refused.
        reason: String,
    },
    /// A tensor operation failed.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
}

/// The same as `Display`, since this is what a `main` that returns the error prints.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

impl Error {
    /// The rank that made the job fail, if it has failed.
    pub fn rank_at_fault(&self) -> Option<usize> {
        match self {
            Self::Failed { rank, .. } => Some(*rank),
            _ => None,
        }
    }

    /// Whether an option or the environment is wrong, for which a program exits with code 2.
    pub fn is_usage(&self) -> bool {
        matches!(self, Self::Usage(_))
    }
}

/// Turns another library's error into an [`Error::System`] that says what was tried.
pub(crate) trait TryingTo<T> {
    fn trying_to(self, action: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: std::fmt::Display> TryingTo<T> for Result<T, E> {
    fn trying_to(self, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|reason| Error::System { action: action.to_string(), reason: reason.to_string() })
    }
}

/// Returns an [`Error::Invalid`] with the given text unless the condition holds.
macro_rules! require {
    ($condition:expr, $($text:tt)+) => {
        if !$condition {
            return Err($crate::Error::Invalid(format!($($text)+)));
        }
    };
}
pub(crate) use require;
