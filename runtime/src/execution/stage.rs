//! A stage's pass over one microbatch. In training, some of its parts may keep only their input.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::share::Share;
use super::{Boundary, BoundaryGradients, LocalLayers, Pass, PassInput};
use crate::autograd::{Deferred, wants_gradient};
use crate::model::{Activations, Batch, LossSums, MicrobatchRows, PassSettings};
use crate::parameters::Buffers;

/// What a stage keeps of a microbatch for its backward pass, from its first part to its last.
pub(crate) struct StageState {
    runs: Vec<Kept>,
    share: Option<(Share, Vec<Kept>)>,
}

enum Kept {
    /// Of neighbouring parts that are not recomputed.
    Graph(Pass),
    /// The input of a layer's recomputed parts, and their buffers as they were.
    Input { parts: Range<usize>, input: Boundary, buffers: Buffers },
    /// Of parts that no gradient goes through, such as frozen ones with nothing trainable before them.
    Nothing { inputs: usize, is_recomputed: bool },
}

impl StageState {
    /// The inputs of its recomputed layers, but for those that follow other layers, whose graph may hold them too.
    pub fn inputs(&mut self) -> Vec<&mut Tensor> {
        let (mut all, mut follows_graph) = (Vec::new(), false);
        for kept in &mut self.runs {
            let is_held = std::mem::replace(
                &mut follows_graph,
                matches!(kept, Kept::Graph(_) | Kept::Nothing { is_recomputed: false, .. }),
            );
            if let (Kept::Input { input, .. }, false) = (kept, is_held) {
                all.extend(&mut input.tensors);
            }
        }
        all
    }
}

/// One stage and one microbatch.
pub(crate) struct StagePass<'a> {
    pub local_layers: &'a LocalLayers<'a>,
    pub parts: Range<usize>,
    pub rows: &'a MicrobatchRows,
    pub batch: Option<&'a dyn Batch>,
    pub settings: PassSettings,
    /// A stage that has the last layer, or a share of it, can make these.
    pub labels: Option<&'a dyn Fn() -> Result<Activations>>,
}

impl StagePass<'_> {
    /// Returns what is kept, and the output. `recomputed` has an entry for each part of the model. Without it no backward
    /// pass follows, and nothing is kept.
    pub fn forward(
        &self,
        input: Boundary,
        recomputed: Option<&[bool]>,
        scores: &mut LossSums,
    ) -> Result<(StageState, Boundary)> {
        let (runs, mut output) = self.before_share().forward_runs(input, recomputed, scores)?;
        let mut share = None;
        if let Some((own, labels)) = self.share().zip(self.labels) {
            let taken;
            (taken, output) =
                Share::take([own.clone(), self.local_layers.parts.shares()], output, (self.rows, &labels()?))?;
            if let Some((taken, input)) = taken {
                let (kept, _) = self.on_share(&taken, |pass| pass.forward_runs(input, recomputed, scores))?;
                share = Some((taken, kept));
            }
        }
        if recomputed.is_none() {
            self.release_row(false);
        }
        Ok((StageState { runs, share }, output))
    }

    /// Returns the input's gradients and, if `split`, the weight gradients that wait. A recomputed part takes its own
    /// at once: putting them off would hold as much as its activations.
    pub fn backward(
        &self,
        kept: StageState,
        mut gradients: BoundaryGradients,
        split: bool,
    ) -> Result<(BoundaryGradients, Vec<Deferred>)> {
        let mut waiting = Vec::new();
        if let Some((share, kept)) = kept.share {
            let own = self.on_share(&share, |pass| pass.backward_runs(kept, Vec::new(), split, &mut waiting))?;
            gradients = share.join(own, &gradients)?;
        }
        let gradients = self.before_share().backward_runs(kept.runs, gradients, split, &mut waiting)?;
        self.release_row(true);
        Ok((gradients, waiting))
    }

    /// Its shares of the last layer, unless it has none or all. With no labels, the last stage runs that layer alone.
    fn share(&self) -> Option<Range<usize>> {
        let all = self.local_layers.parts.shares();
        let own = self.parts.start.max(all.start)..self.parts.end;
        (!own.is_empty() && own != all && (self.labels.is_some() || own.end < all.end)).then_some(own)
    }

    fn before_share(&self) -> StagePass<'_> {
        match self.share() {
            Some(own) => StagePass { parts: self.parts.start..own.start, labels: None, ..*self },
            None => StagePass { parts: self.parts.clone(), ..*self },
        }
    }

    fn on_share<T>(&self, share: &Share, work: impl FnOnce(&StagePass) -> T) -> T {
        let (parts, labels) = (self.share().unwrap_or_default(), || Ok(share.labels.clone()));
        work(&StagePass { parts, rows: &share.rows, labels: Some(&labels), ..*self })
    }

    fn release_row(&self, is_backward: bool) {
        if let Some(slice) = self.rows.slice() {
            self.local_layers.row_states.release((self.rows.place(0), slice), self.parts.clone(), is_backward);
        }
    }

    fn run(&self, parts: Range<usize>, boundary: &Boundary, needs_gradients: bool) -> Result<Pass> {
        let labels = self.labels.filter(|_| parts.end == self.parts.end).map(|labels| labels()).transpose()?;
        let input = PassInput { boundary, labels: labels.as_ref(), rows: self.rows, batch: self.batch };
        self.local_layers.forward(parts, input, PassSettings { needs_gradients, ..self.settings })
    }

    fn forward_runs(
        &self,
        mut input: Boundary,
        recomputed: Option<&[bool]>,
        scores: &mut LossSums,
    ) -> Result<(Vec<Kept>, Boundary)> {
        let is_recomputed = |part: usize| recomputed.is_some_and(|recomputed| recomputed[part]);
        let layer_of = |part| self.local_layers.parts.layer_of(part);
        let (all, mut runs) = (Vec::from_iter(self.parts.clone()), Vec::new());
        let is_one_run = |&a: &usize, &b: &usize| {
            is_recomputed(a) == is_recomputed(b) && (!is_recomputed(a) || layer_of(a) == layer_of(b))
        };
        for parts in all.chunk_by(is_one_run).map(|run| run[0]..run[0] + run.len()) {
            let snapshot = || self.local_layers.parameters.snapshot_buffers(Some(&parts));
            let buffers = is_recomputed(parts.start).then(snapshot).transpose()?;
            let pass = self.run(parts.clone(), &input, recomputed.is_some() && buffers.is_none())?;
            let input = std::mem::replace(&mut input, pass.boundary());
            scores.add(pass.loss.as_ref(), &pass.terms)?;
            let has_graph = recomputed.is_some() && pass.roots().iter().any(wants_gradient);
            runs.push(match buffers {
                None if has_graph => Kept::Graph(pass),
                Some(buffers) if has_graph || self.may_train(&parts, &input) => Kept::Input { parts, input, buffers },
                _ => Kept::Nothing { inputs: input.tensors.len(), is_recomputed: is_recomputed(parts.start) },
            });
        }
        Ok((runs, input))
    }

    /// A recomputed layer may make a graph only in its second pass, when it is told that a backward pass follows.
    fn may_train(&self, parts: &Range<usize>, input: &Boundary) -> bool {
        let mut users = self.local_layers.parameters.optimized().flat_map(|(_, held)| &held.layers);
        input.wants_gradient.contains(&true) || users.any(|part| parts.contains(part))
    }

    fn backward_runs(
        &self,
        runs: Vec<Kept>,
        mut gradients: BoundaryGradients,
        split: bool,
        waiting: &mut Vec<Deferred>,
    ) -> Result<BoundaryGradients> {
        for kept in runs.into_iter().rev() {
            let deferred;
            (gradients, deferred) = match kept {
                Kept::Nothing { inputs, .. } => {
                    gradients = vec![None; inputs];
                    continue;
                }
                Kept::Graph(pass) => self.local_layers.backward(pass, &gradients, split)?,
                Kept::Input { parts, input, buffers } => {
                    let buffers_now = self.local_layers.parameters.snapshot_buffers(Some(&parts))?;
                    buffers.restore()?;
                    let pass = self.run(parts.clone(), &input, true)?;
                    let result = self.local_layers.backward(pass, &gradients, false)?;
                    buffers_now.restore()?;
                    self.local_layers.progress.report(parts.start)?;
                    result
                }
            };
            waiting.push(deferred);
        }
        Ok(gradients)
    }
}
