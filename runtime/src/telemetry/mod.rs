//! How long a rank's work took, and traces of all ranks.

mod timer;
mod trace;

pub use self::timer::TimedAction;
pub(crate) use self::timer::Timer;
pub(crate) use self::trace::Work;
