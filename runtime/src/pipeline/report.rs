//! What a step did.

use crate::model::Metrics;
use crate::telemetry::TimedAction;

/// What a step did. All ranks get the same, except for `seconds`, `actions` and `saved_bytes`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepReport {
    /// The step's number, from 1.
    pub step: u64,
    /// Whether the weights changed.
    pub outcome: Outcome,
    /// The sum of the losses, auxiliary ones included, over their total weight, or 0 if that weight is zero.
    pub loss: f64,
    /// Each metric and auxiliary loss, by name.
    pub metrics: Metrics,
    /// The norm of the gradient of `loss` over the whole model, before clipping.
    pub grad_norm: f64,
    /// Whether the loss is not finite, or so far above that of the run's first step that the weights look ruined.
    /// `docs/checkpoints.md` has the limits. Such a step does not show a checkpoint to be good.
    pub exploded: bool,
    /// The total weight of the losses: for language models, the scored tokens.
    pub weight: f64,
    /// Whether any rank has been asked to stop, under `LaunchOptions::graceful_stop`.
    pub stop_requested: bool,
    /// The wall time of this step's calls on this rank.
    pub seconds: f64,
    /// This rank's actions, in order.
    pub actions: Vec<TimedAction>,
    /// The most bytes that Girandole's own layers held at once on this rank for their backward passes.
    pub saved_bytes: usize,
}

/// Whether a step was applied. A skipped step is skipped on every rank, and leaves weights, buffers and the
/// optimizer as they were.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The optimizer ran.
    Applied,
    /// Skipped: the loss or a gradient was NaN or infinite.
    NotFinite,
    /// Skipped: the losses had no weight.
    NothingScored,
}
