//! A stage's training pass over one microbatch, in which some layers keep only their input.

use std::ops::Range;

use candle_core::Result;

use super::{Boundary, BoundaryGradients, LocalLayers, Pass, PassInput};
use crate::autograd::{Deferred, wants_gradient};
use crate::model::{Activations, LossSums, MicrobatchRows, PassSettings};
use crate::parameters::Buffers;

/// What a stage keeps of a microbatch for its backward pass, from its first layer to its last.
pub(crate) struct StageState(Vec<Part>);

enum Part {
    /// Of neighbouring layers that are not recomputed.
    Graph(Pass),
    /// The input of a recomputed layer, and its buffers as they were.
    Input { layer: usize, input: Boundary, buffers: Buffers },
    /// Of layers that no gradient goes through, such as frozen ones with nothing trainable before them.
    Nothing { inputs: usize },
}

/// One stage and one microbatch.
pub(crate) struct StagePass<'a> {
    pub local_layers: &'a LocalLayers<'a>,
    pub layers: Range<usize>,
    pub rows: &'a MicrobatchRows,
    pub settings: PassSettings,
    /// The last stage can make these.
    pub labels: Option<&'a dyn Fn() -> Result<Activations>>,
}

impl StagePass<'_> {
    pub fn run(&self, layers: Range<usize>, boundary: &Boundary, needs_gradients: bool) -> Result<Pass> {
        let labels = self.labels.filter(|_| layers.end == self.layers.end).map(|labels| labels()).transpose()?;
        let input = PassInput { boundary, labels: labels.as_ref(), rows: self.rows };
        self.local_layers.forward(layers, input, PassSettings { needs_gradients, ..self.settings })
    }

    /// Returns what is kept, and the output. `recomputed` has an entry for each layer of the model.
    pub fn forward(
        &self,
        mut input: Boundary,
        recomputed: &[bool],
        scores: &mut LossSums,
    ) -> Result<(StageState, Boundary)> {
        let (mut parts, mut layer) = (Vec::new(), self.layers.start);
        while layer < self.layers.end {
            let kept = (layer..self.layers.end).take_while(|&layer| !recomputed[layer]).count();
            let buffers =
                (kept == 0).then(|| self.local_layers.parameters.snapshot_buffers(Some(layer))).transpose()?;
            let pass = self.run(layer..layer + kept.max(1), &input, kept > 0)?;
            let input = std::mem::replace(&mut input, pass.boundary());
            scores.add(pass.loss.as_ref(), &pass.terms)?;
            let has_graph = pass.roots().any(wants_gradient);
            parts.push(match buffers {
                None if has_graph => Part::Graph(pass),
                Some(buffers) if has_graph || self.may_train(layer, &input) => Part::Input { layer, input, buffers },
                _ => Part::Nothing { inputs: input.tensors.len() },
            });
            layer += kept.max(1);
        }
        Ok((StageState(parts), input))
    }

    /// A recomputed layer may make a graph only in its second pass, when it is told that a backward pass follows.
    fn may_train(&self, layer: usize, input: &Boundary) -> bool {
        input.wants_gradient.contains(&true)
            || self.local_layers.parameters.optimized().any(|(_, held)| held.layers.contains(&layer))
    }

    /// Returns the input's gradients and, if `split`, the weight gradients that wait. A recomputed layer takes its own
    /// at once: putting them off would hold as much as its activations.
    pub fn backward(
        &self,
        kept: StageState,
        mut gradients: BoundaryGradients,
        split: bool,
    ) -> Result<(BoundaryGradients, Vec<Deferred>)> {
        let mut waiting = Vec::new();
        for part in kept.0.into_iter().rev() {
            let deferred;
            (gradients, deferred) = match part {
                Part::Nothing { inputs } => {
                    gradients = vec![None; inputs];
                    continue;
                }
                Part::Graph(pass) => self.local_layers.backward(pass, &gradients, split)?,
                Part::Input { layer, input, buffers } => {
                    let buffers_now = self.local_layers.parameters.snapshot_buffers(Some(layer))?;
                    buffers.restore()?;
                    let pass = self.run(layer..layer + 1, &input, true)?;
                    let result = self.local_layers.backward(pass, &gradients, false)?;
                    buffers_now.restore()?;
                    self.local_layers.progress.report(layer)?;
                    result
                }
            };
            waiting.push(deferred);
        }
        Ok((gradients, waiting))
    }
}
