//! Hand-written backward passes: their nodes in candle's graph, their weight gradients, and what they save.

mod deferred;
mod gradient;
mod graph;
mod progress;
mod saved;

pub use self::deferred::Deferred;
pub use self::gradient::Gradient;
pub(crate) use self::gradient::GradientsById;
pub use self::graph::with_backward;
pub(crate) use self::graph::{node, nodes, storage_of, wants_gradient};
pub(crate) use self::progress::BackwardProgress;
pub use self::saved::Saved;
pub(crate) use self::saved::SavedBytes;
