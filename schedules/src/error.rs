//! What can be wrong with settings, schedules and plans.

/// The result of this crate's fallible functions.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a setting, a schedule or a plan was refused.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is malformed, past a limit, or at odds with another.
    #[error("{problem}")]
    #[non_exhaustive]
    Setting {
        /// See [`Error::setting`].
        setting: &'static str,
        /// What is wrong, with the value.
        problem: String,
    },
    /// The ranks of a schedule wait for each other.
    #[error("the schedule deadlocks: {cycle}")]
    #[non_exhaustive]
    Deadlock {
        /// Who waits for whom.
        cycle: String,
    },
    /// A schedule file is unreadable or invalid.
    #[error("{path}: {problem}")]
    #[non_exhaustive]
    File {
        /// The file as it was named.
        path: String,
        /// What is wrong with it, and in which cell.
        problem: String,
    },
    /// The verifier rejected a lowered plan, which is a fault of this crate.
    #[error("the plan is unsafe to run: {problem}")]
    #[non_exhaustive]
    Plan {
        /// The step at fault, or who waits for whom.
        problem: String,
    },
}

/// The same as `Display`, since this is what a `main` that returns the error prints.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

impl Error {
    /// The setting at fault, named as its flag without dashes: `ranks`, `partition`, `chunks`, `microbatches`,
    /// `schedule`, `max-held`, `max-slice`, `recompute-layers`, `speeds`, `memory` or `costs`.
    pub fn setting(&self) -> Option<&'static str> {
        match self {
            Self::Setting { setting, .. } => Some(setting),
            Self::Deadlock { .. } | Self::File { .. } => Some("schedule"),
            Self::Plan { .. } => None,
        }
    }
}

/// Returns an [`Error::Setting`] with a formatted message.
macro_rules! refuse {
    ($setting:expr, $($message:tt)+) => {
        return Err($crate::Error::Setting { setting: $setting, problem: format!($($message)+) })
    };
}
pub(crate) use refuse;

/// A user's text as it appears in a message: quoted, escaped and short.
pub(crate) fn quote(text: &str) -> String {
    const LONGEST: usize = 60;
    match text.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
