//! The layers that one rank holds, and the forward and backward passes over a run of them.

use std::collections::BTreeMap;
use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor, TensorId, Var, bail};
use girandole_kernels::{Kernels, check_size};
use parking_lot::Mutex;

use super::candle_advice::with_advice;
use super::coupled_loss::refuse_coupling;
use super::{Boundary, BoundaryGradients};
use crate::autograd::{BackwardProgress, Deferred, SavedBytes, node, storage_of, wants_gradient};
use crate::device::{kernels, upload};
use crate::error::{catching, within};
use crate::model::operation::{Node, Operation};
use crate::model::{
    Activations, Context, Layer, Loss, LossKind, MicrobatchRows, Model, PassSettings, Term, with_auxiliary_losses,
};
use crate::parameters::{Parameters, Source};

pub(crate) struct LocalLayers<'m> {
    pub model: &'m dyn Model,
    pub parameters: Parameters,
    pub saved_bytes: SavedBytes,
    pub progress: BackwardProgress,
    /// A variable that attached nodes take as an argument, so that candle never skips them.
    anchor: Var,
    pub composed: bool,
    layers: BTreeMap<usize, Box<dyn Layer>>,
}

/// What a forward pass is given.
#[derive(Clone, Copy)]
pub(crate) struct PassInput<'a> {
    pub boundary: &'a Boundary,
    /// With these, the pass ends in the loss.
    pub labels: Option<&'a Activations>,
    pub rows: &'a MicrobatchRows,
}

/// A forward pass, holding what its backward pass needs.
pub(crate) struct Pass {
    /// The inputs whose gradients the previous stage wants.
    leaves: Vec<Option<Tensor>>,
    /// Empty if there is a loss.
    pub output: Activations,
    pub loss: Option<Loss>,
    pub terms: Vec<Term>,
    deferred: Deferred,
}

impl Pass {
    /// The output as the next stage gets it.
    pub fn boundary(&self) -> Boundary {
        Boundary::of_graph(&self.output)
    }

    /// The tensors at which its graph ends.
    pub fn roots(&self) -> impl Iterator<Item = &Tensor> {
        let losses = self.loss.iter().map(|loss| &loss.sum).chain(self.terms.iter().map(|term| &term.sum));
        self.output.iter().chain(losses)
    }
}

/// Names the layer in an error or a panic of `work`.
fn in_layer<T>(context: &Context, work: impl FnOnce() -> Result<T>) -> Result<T> {
    catching(work).map_err(|cause| within(format_args!("layer {}", context.layer), with_advice(cause)))
}

/// A pass's input and labels on the rank's device.
struct OnDevice {
    input: Activations,
    leaves: Vec<Option<Tensor>>,
    labels: Option<Activations>,
    uploads: Vec<(TensorId, Tensor)>,
}

impl OnDevice {
    fn of(PassInput { boundary, labels, .. }: PassInput, device: &Device) -> Result<Self> {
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

impl<'m> LocalLayers<'m> {
    /// Builds `layers`, which must ascend.
    pub fn build(model: &'m dyn Model, layers: impl Iterator<Item = usize>, source: Source) -> Result<Self> {
        let mut parameters = Parameters::default();
        let build = |index| {
            let layer = parameters.record(source, index, |vb| catching(|| model.build_layer(index, vb)));
            Ok((index, layer.map_err(|cause| within(format_args!("building layer {index}"), cause))?))
        };
        let layers = layers.map(build).collect::<Result<_>>()?;
        let anchor = Var::zeros((), DType::F32, source.device)?;
        Ok(Self {
            model,
            parameters,
            saved_bytes: SavedBytes::default(),
            progress: BackwardProgress::default(),
            anchor,
            composed: source.composed,
            layers,
        })
    }

    fn device(&self) -> &Device {
        self.anchor.device()
    }

    pub fn layer(&self, index: usize) -> Option<&dyn Layer> {
        self.layers.get(&index).map(|layer| &**layer)
    }

    /// Each with its index, in order.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &dyn Layer)> {
        self.layers.iter().map(|(&index, layer)| (index, &**layer))
    }

    pub fn kernels(&self, dtype: DType) -> &'static dyn Kernels {
        kernels(self.device(), dtype, self.composed)
    }

    /// Runs `layers` on the input, and then the loss if there are labels.
    pub fn forward(&self, layers: Range<usize>, input: PassInput, settings: PassSettings) -> Result<Pass> {
        let OnDevice { input: mut output, leaves, labels, uploads } = OnDevice::of(input, self.device())?;
        let (deferred, terms) = (Deferred::new(self.saved_bytes.clone()), Mutex::default());
        let context = |layer, host_labels| Context {
            settings,
            rows: input.rows,
            layer,
            gradients: &self.parameters.gradients,
            is_plain_sum: false,
            anchor: &self.anchor,
            composed: self.composed,
            deferred: &deferred,
            terms: &terms,
            host_labels,
            uploads: &uploads,
        };
        let scoring_layer = (labels.is_some() && self.model.last_layer_has_loss()).then(|| layers.end - 1);
        let own = self.layers.range(layers.start..scoring_layer.unwrap_or(layers.end));
        // In generation, the last layer gives only the last position.
        let is_generating = input.rows.spans()[0].earlier_positions.is_some();
        let may_join = |index: usize| !is_generating || index + 1 < self.model.layer_count();
        let own = own
            .map(|(&index, layer)| (&**layer, layer.as_operation().filter(|_| may_join(index)), context(index, None)));
        let own: Vec<_> = own.collect();
        for run in own.chunk_by(|(_, first, _), (_, second, _)| first.is_some() && second.is_some()) {
            output = match run {
                [(layer, _, context)] => self.run_layer(*layer, output, context)?,
                _ => {
                    let operations: Vec<_> =
                        run.iter().filter_map(|(_, own, context)| Some(((*own)?, context))).collect();
                    let mut later = self.layers.range(run[0].2.layer..layers.end);
                    self.run_as_one_node(&operations, output, later.all(|(_, layer)| layer.as_operation().is_some()))?
                }
            };
        }
        let Some(labels) = labels else {
            return Ok(Pass { leaves, output, loss: None, terms: terms.into_inner(), deferred });
        };
        let loss = catching(|| self.score(scoring_layer, output, &labels, context(layers.end, input.labels)));
        let loss = loss.map_err(|cause| within("the loss", with_advice(cause)))?;
        Ok(Pass { leaves, output: Activations::default(), loss: Some(loss), terms: terms.into_inner(), deferred })
    }

    /// The loss, from the input of `scoring_layer` or else from the last layer's output.
    fn score(
        &self,
        scoring_layer: Option<usize>,
        mut output: Activations,
        labels: &Activations,
        context: Context,
    ) -> Result<Loss> {
        let (kind, mut is_plain_sum) = (self.model.loss_kind(), false);
        if let Some(layer) = scoring_layer {
            // A layer around an operation could do anything with that operation's loss.
            is_plain_sum = kind == LossKind::PlainSum && self.layers[&layer].as_operation().is_some();
            let loss =
                self.layers[&layer].run_with_loss(output, labels, &Context { layer, is_plain_sum, ..context })?;
            let Some(rows) = loss.rows.clone() else { return Ok(loss) };
            output = rows;
        }
        if context.settings.checks_coupling && kind == LossKind::PerRow {
            refuse_coupling(context.rows, [&output, labels], |rows, output, labels| {
                let host_labels = labels.map(|labels| labels.to_device(&Device::Cpu))?;
                let settings = PassSettings { needs_gradients: false, ..context.settings };
                let (terms, host_labels) = (&Mutex::default(), Some(&host_labels));
                self.model.loss(output, labels, &Context { settings, rows, terms, host_labels, ..context })
            })?;
        }
        let loss = self.model.loss(&output, labels, &context)?;
        if is_plain_sum && loss.rows.as_ref().map_or(&loss.sum, |rows| &rows[0]).id() != output[0].id() {
            bail!("it changes the last layer's losses, so Model::loss_kind must not be LossKind::PlainSum");
        }
        Ok(loss)
    }

    fn run_layer(&self, layer: &dyn Layer, input: Activations, context: &Context) -> Result<Activations> {
        let run = || {
            let had_graph = input.iter().any(Tensor::track_op);
            let output = layer.run(input, context)?;
            output.iter().try_for_each(|tensor| check_size("its output", tensor.dims(), self.device()))?;
            // candle records a graph for whatever is computed from a variable, even a buffer. Cutting it frees it.
            let is_needed = |tensor: &Tensor| context.is_training() && (had_graph || self.has_trained_source(tensor));
            Ok(output.iter().map(|tensor| if is_needed(tensor) { tensor.clone() } else { tensor.detach() }).collect())
        };
        in_layer(context, run)
    }

    /// There is at least one operation. If the pass has only operations from here on, the backward pass is a plain chain,
    /// and can tell which layers it has finished.
    fn run_as_one_node(
        &self,
        operations: &[(&dyn Operation, &Context)],
        input: Activations,
        is_chain: bool,
    ) -> Result<Activations> {
        let mut node = in_layer(operations[0].1, || Node::new(input.single()?))?;
        for (operation, context) in operations {
            node = in_layer(context, || {
                let node = node.then(*operation, context)?;
                check_size("its output", &node.dims(), self.device()).map(|()| node)
            })?;
            if is_chain {
                let (progress, next) = (self.progress.clone(), context.layer + 1);
                node.on_reaching(move || progress.report(next));
            }
        }
        let (_, last) = operations[operations.len() - 1];
        in_layer(last, || node.finish(last).map(Into::into))
    }

    /// Whether the tensor's graph holds a trained weight or an attached backward pass.
    fn has_trained_source(&self, tensor: &Tensor) -> bool {
        let is_trained = |id: TensorId| id == self.anchor.id() || self.parameters.gradient(id).is_some();
        tensor.sorted_nodes().iter().any(|node| is_trained(node.id()))
    }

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
        let root = match &pass.loss {
            Some(loss) => Some(loss.sum.clone()),
            None => self.seed(&pass.output, gradients)?,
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
    fn seed(&self, outputs: &[Tensor], gradients: &[Option<Tensor>]) -> Result<Option<Tensor>> {
        if outputs.len() != gradients.len() {
            bail!("{} gradients came back for {} outputs", gradients.len(), outputs.len());
        }
        let mut root: Option<Tensor> = None;
        for (output, gradient) in outputs.iter().zip(gradients) {
            let Some(gradient) = gradient.clone().filter(|_| wants_gradient(output)) else { continue };
            let term = node(output, &self.anchor, storage_of(&self.anchor)?, |_| Ok(Some(gradient)))?;
            root = Some(root.map_or(Ok(term.clone()), |root| root + term)?);
        }
        Ok(root)
    }
}
