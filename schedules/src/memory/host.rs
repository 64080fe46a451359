//! What offload takes off one rank's device, and what its copies cost.

use serde::{Deserialize, Serialize};

use super::TensorMemory;
use crate::offload::copies;
use crate::{Action, HostCopy, Offload};

/// What a copy that runs beside actions slows them by, as a share of its own time.
const INTERFERENCE: f64 = 0.05;

/// The bytes that a rank keeps in its host's memory at most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HostMemory {
    /// Weights, gradients and the optimizer's state.
    pub parameters: u64,
    /// The inputs of recomputed layers.
    pub activations: u64,
}

impl HostMemory {
    /// All of it.
    pub fn total(&self) -> u64 {
        self.parameters.saturating_add(self.activations)
    }
}

/// What a walk along a rank's actions finds of its copies, in bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    pub copied: f64,
    /// The most activations on the host.
    pub most_activations: f64,
}

/// One rank's offload.
pub(super) struct Offloaded {
    offload: Offload,
    pub copies: Vec<(usize, HostCopy)>,
    /// The weights and the gradients that come and go with each chunk.
    pub chunks: Vec<[f64; 2]>,
    /// The bytes on the host, and those that the update copies.
    pub on_host: f64,
    in_update: f64,
    /// The most that the update holds of those at a time.
    pub update_workspace: f64,
}

impl Offloaded {
    pub fn new(offload: Offload, actions: &[Action], chunks: usize) -> Self {
        let (copies, chunks) = (copies(actions, offload), vec![[0.0; 2]; chunks]);
        Self { offload, copies, chunks, on_host: 0.0, in_update: 0.0, update_workspace: 0.0 }
    }

    /// Takes in some of the rank's tensors, with the `chunk` that alone uses them, if any. Returns the bytes that leave the
    /// device: of weights, of gradients and of the optimizer.
    pub fn add(&mut self, tensors: &TensorMemory, chunk: Option<usize>) -> [f64; 3] {
        let chunk = chunk.filter(|_| self.offload.weights);
        let [weights, gradients] = if chunk.is_some() { tensors.movable } else { [0.0; 2] };
        if let Some(own) = chunk.map(|chunk| &mut self.chunks[chunk]) {
            *own = [own[0] + weights, own[1] + gradients];
        }
        let (state, trains) = (f64::from(self.offload.optimizer), f64::from(gradients > 0.0));
        self.on_host += weights + gradients + state * tensors.optimizer;
        self.in_update += trains * (2.0 * weights + gradients) + 2.0 * state * tensors.optimizer;
        self.update_workspace = self.update_workspace.max(trains * tensors.largest[0] + state * tensors.largest[1]);
        [weights, gradients, state * tensors.optimizer]
    }

    /// What the copies add to a step whose actions take `busy`. The first fetch, the last store and the update's copies
    /// have no action to hide behind.
    pub fn time(&self, traffic: Traffic, busy: f64, copy_time: f64) -> f64 {
        let (beside, [weights, gradients]) = (traffic.copied * copy_time, self.chunks[0]);
        (beside - busy).max(0.0) + INTERFERENCE * beside + (weights + gradients + self.in_update) * copy_time
    }
}
