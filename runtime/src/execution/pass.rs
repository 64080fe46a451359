//! A forward pass over a run of parts: what it is given, what it holds, and its backward pass.

use candle_core::{DType, Device, Result, Tensor, TensorId, Var, bail};

use super::candle_advice::with_advice;
use super::{Boundary, BoundaryGradients, LocalLayers};
use crate::autograd::{Deferred, node, storage_of, wants_gradient};
use crate::device::upload;
use crate::error::catching;
use crate::model::{Activations, Batch, Carrying, Loss, MicrobatchRows, Term, with_auxiliary_losses};

/// What a forward pass is given.
#[derive(Clone, Copy)]
pub(crate) struct PassInput<'a> {
    pub boundary: &'a Boundary,
    /// With these, the pass ends in the loss.
    pub labels: Option<&'a Activations>,
    pub rows: &'a MicrobatchRows,
    /// That of the rows, if a loss follows on any rank.
    pub batch: Option<&'a dyn Batch>,
}

/// A forward pass, holding what its backward pass needs.
pub(crate) struct Pass {
    /// The inputs whose gradients the previous stage wants.
    pub(super) leaves: Vec<Option<Tensor>>,
    /// Empty if there is a loss.
    pub output: Activations,
    pub loss: Option<Loss>,
    pub terms: Vec<Term>,
    pub(super) deferred: Deferred,
    pub(super) carrying: Carrying,
    /// For a slice that others follow, where its layers end. Their backward passes must run even if no gradient comes
    /// from there, since those of the later slices wait in the row's state.
    pub(super) ends: Activations,
}

impl Pass {
    /// The output as the next stage gets it.
    pub fn boundary(&self) -> Boundary {
        Boundary::of_graph(&self.output)
    }

    /// The tensors at which its graph ends.
    pub fn roots(&self) -> Vec<Tensor> {
        let losses = self.loss.iter().map(|loss| &loss.sum).chain(self.terms.iter().map(|term| &term.sum));
        let carried = self.carrying.left().into_iter().map(|(state, _)| state);
        self.output.iter().chain(losses).chain(self.ends.iter()).cloned().chain(carried).collect()
    }
}

/// A pass's input and labels on the rank's device.
pub(super) struct OnDevice {
    pub input: Activations,
    pub leaves: Vec<Option<Tensor>>,
    pub labels: Option<Activations>,
    pub uploads: Vec<(TensorId, Tensor)>,
}

impl OnDevice {
    pub fn of(PassInput { boundary, labels, .. }: PassInput, device: &Device) -> Result<Self> {
        let (mut leaves, mut tensors, mut uploads) = (Vec::new(), Vec::new(), Vec::new());
        let mut on_device = |what, tensor: &Tensor| {
            let copy = upload(what, tensor, device)?;
            uploads.push((copy.id(), tensor.clone()));
            Ok(copy)
        };
        for (tensor, wanted) in boundary.tensors.iter().zip(&boundary.wants_gradient) {
            let leaf = wanted.then(|| Var::from_tensor(tensor).map(Var::into_inner)).transpose()?;
            // Made contiguous here because only some transports do so, and layers must not see the difference.
            tensors.push(leaf.clone().map_or_else(|| on_device("an input", &tensor.contiguous()?), Ok)?);
            leaves.push(leaf);
        }
        let labels = labels.map(|labels| labels.map(|tensor| on_device("a label", tensor))).transpose()?;
        Ok(Self { input: tensors.into(), leaves, labels, uploads })
    }
}

impl LocalLayers<'_> {
    /// Runs the backward pass from the loss, or else from the `gradients` of the output, and returns the gradients of
    /// the input. With `split`, the weight gradients that can wait are left in the returned queue.
    pub fn backward(
        &self,
        pass: Pass,
        gradients: &[Option<Tensor>],
        split: bool,
    ) -> Result<(BoundaryGradients, Deferred)> {
        if split {
            pass.deferred.hold();
        }
        if pass.loss.is_none() && pass.output.len() != gradients.len() {
            bail!("{} gradients came back for {} outputs", gradients.len(), pass.output.len());
        }
        let mut seeds = pass.carrying.left();
        seeds.extend(pass.output.iter().cloned().zip(gradients.iter().cloned()));
        for (index, end) in pass.ends.iter().enumerate() {
            if gradients.get(index).is_none_or(Option::is_none) {
                seeds.push((end.clone(), Some(end.zeros_like()?)));
            }
        }
        let root = match (&pass.loss, self.seed(seeds)?) {
            (Some(Loss { sum, .. }), Some(seeded)) => Some((sum.reshape(())?.to_dtype(DType::F32)? + seeded)?),
            (loss, seeded) => loss.as_ref().map(|loss| loss.sum.clone()).or(seeded),
        };
        let root = with_auxiliary_losses(root, &pass.terms)?;
        let run = || root.map(|root| catching(|| root.backward()).map_err(with_advice)).transpose();
        // An auxiliary loss may reach a weight through candle's graph, whose gradients come only at the end.
        let has_auxiliary = pass.terms.iter().any(|term| term.sum.track_op());
        let found = if has_auxiliary { self.progress.listen(None, run) } else { run() }?.unwrap_or_default();
        self.parameters.add_gradients(&found)?;
        let of_leaf = |leaf: &Option<Tensor>| found.get(leaf.as_ref()?).map(Tensor::detach);
        Ok((pass.leaves.iter().map(of_leaf).collect(), pass.deferred))
    }

    /// A scalar whose backward pass hands each output its gradient, since `Tensor::backward` takes none.
    fn seed(&self, seeds: Vec<(Tensor, Option<Tensor>)>) -> Result<Option<Tensor>> {
        let mut root: Option<Tensor> = None;
        for (output, gradient) in seeds {
            let Some(gradient) = gradient.filter(|_| wants_gradient(&output)) else { continue };
            let term = node(&output, &self.anchor, storage_of(&self.anchor)?, |_| Ok(Some(gradient)))?;
            root = Some(root.map_or(Ok(term.clone()), |root| root + term)?);
        }
        Ok(root)
    }
}
