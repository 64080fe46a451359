//! Which microbatches hold the slices of one row, and the order that this puts on their actions.
//!
//! ```text
//! on each stage:  F0 -> F1 -> F2 -> B2 -> B1 -> B0
//! ```

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::{Result, refuse};
use crate::{Action, ActionKind, Microbatch};

/// The rows of a batch that are cut, each as the run of microbatches that hold its slices. The default is none.
///
/// On each stage, a slice's forward follows that of the slice before it, and its backward that of the slice after it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Slices(Vec<Range<usize>>);

impl Slices {
    /// From the number of microbatches in each run, starting at microbatch 0. A run of 1 has only whole rows.
    pub fn new(runs: impl IntoIterator<Item = usize>) -> Self {
        let ranges = runs.into_iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count)..*end));
        Self(ranges.filter(|run| run.len() > 1).collect())
    }

    /// Whether no row is cut.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The most slices of one row, or 1.
    pub fn longest(&self) -> usize {
        self.0.iter().map(Range::len).max().unwrap_or(1)
    }

    /// The microbatches that have the slices of this one's row, or else itself alone.
    pub fn run_of(&self, Microbatch(microbatch): Microbatch) -> Range<usize> {
        let next = self.0.get(self.0.partition_point(|run| run.end <= microbatch));
        next.filter(|run| run.start <= microbatch).cloned().unwrap_or(microbatch..microbatch + 1)
    }

    /// As in `slice 2 of 8`, if the microbatch has one.
    pub fn describe(&self, microbatch: Microbatch) -> Option<String> {
        let run = Some(self.run_of(microbatch)).filter(|run| run.len() > 1)?;
        Some(format!("slice {} of {}", microbatch.0 - run.start + 1, run.len()))
    }

    /// A microbatch's place in the order of backward passes, or the microbatch that has this place.
    pub(crate) fn reversed(&self, microbatch: Microbatch) -> Microbatch {
        let run = self.run_of(microbatch);
        Microbatch(run.start + (run.end - 1 - microbatch.0))
    }

    /// The action of the same kind and stage that must come before this one.
    #[inline]
    pub(crate) fn before(&self, action: Action) -> Option<Action> {
        let neighbour = match action.kind {
            _ if self.is_empty() => return None,
            ActionKind::Forward => action.microbatch.0.checked_sub(1)?,
            ActionKind::Backward | ActionKind::InputGrad => action.microbatch.0 + 1,
            ActionKind::WeightGrad => return None,
        };
        self.run_of(action.microbatch)
            .contains(&neighbour)
            .then_some(Action { microbatch: Microbatch(neighbour), ..action })
    }

    pub(crate) fn check(&self, microbatches: usize) -> Result<()> {
        if let Some(last) = self.0.last().filter(|last| last.end > microbatches) {
            refuse!("microbatches", "the slices take {} microbatches, but there are {microbatches}", last.end);
        }
        Ok(())
    }
}
