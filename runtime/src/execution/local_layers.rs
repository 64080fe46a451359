//! The layers that one rank holds, and the forward pass over a run of their parts.

use std::collections::BTreeMap;
use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor, TensorId, Var, bail};
use girandole_kernels::{Kernels, check_size};
use girandole_schedules::{Parts, StageId};
use parking_lot::Mutex;

use super::candle_advice::with_advice;
use super::coupled_loss::refuse_coupling;
use super::pass::OnDevice;
use super::{Pass, PassInput};
use crate::autograd::{BackwardProgress, Deferred, SavedBytes};
use crate::device::kernels;
use crate::error::{catching, within};
use crate::model::operation::{Node, Operation};
use crate::model::{
    Activations, Carrying, Context, Layer, Loss, LossKind, Model, PassSettings, RowStates, Slicing, build_part,
};
use crate::parameters::{Parameters, Source};

pub(crate) struct LocalLayers<'m> {
    pub model: &'m dyn Model,
    pub parts: Parts,
    pub parameters: Parameters,
    pub saved_bytes: SavedBytes,
    pub progress: BackwardProgress,
    pub row_states: RowStates,
    /// For each stage whose gradients are on the host, their [`sums_of_squares`](Self::sums_of_squares).
    pub stored_squares: Mutex<BTreeMap<StageId, Vec<Tensor>>>,
    /// A variable that attached nodes take as an argument, so that candle never skips them.
    pub(super) anchor: Var,
    pub composed: bool,
    /// By their parts. A stage's shares of the last layer are there once, as the first of them.
    layers: BTreeMap<usize, Box<dyn Layer>>,
}

/// Names the layer in an error or a panic of `work`.
fn in_layer<T>(context: &Context, work: impl FnOnce() -> Result<T>) -> Result<T> {
    catching(work).map_err(|cause| within(format_args!("layer {}", context.layer), with_advice(cause)))
}

impl<'m> LocalLayers<'m> {
    /// Builds the parts `own`, which must ascend.
    pub fn build(parts: &Parts, own: impl Iterator<Item = usize>, source: Source<'_, 'm>) -> Result<Self> {
        let (model, mut parameters) = (source.model, Parameters::default());
        parameters.host = source.host.cloned();
        let build = |part| {
            let layer = parameters.record(source, part, |vb| build_part(model, parts, part, vb));
            parameters.park_weights()?;
            Ok((part, layer.map_err(|cause| within(format_args!("building layer {}", parts.layer_of(part)), cause))?))
        };
        let layers = own.map(build).collect::<Result<_>>()?;
        let anchor = Var::zeros((), DType::F32, source.device)?;
        Ok(Self {
            model,
            parts: parts.clone(),
            row_states: RowStates::default(),
            stored_squares: Mutex::default(),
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

    /// Each with its part, in order.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &dyn Layer)> {
        self.layers.iter().map(|(&index, layer)| (index, &**layer))
    }

    pub fn kernels(&self, dtype: DType) -> &'static dyn Kernels {
        kernels(self.device(), dtype, self.composed)
    }

    /// The sums of the tensors' squares, as f64 scalars on the device: one for each dtype among them.
    pub fn sums_of_squares(&self, tensors: impl Iterator<Item = Tensor>) -> Result<Vec<Tensor>> {
        let mut tensors: Vec<_> = tensors.collect();
        tensors.sort_by_key(|tensor| tensor.dtype().as_str());
        let of_dtype = |tensors: &[Tensor]| self.kernels(tensors[0].dtype()).sum_of_squares(tensors);
        tensors.chunk_by(|a, b| a.dtype() == b.dtype()).map(of_dtype).collect()
    }

    /// Those of the gradients of a stage's own parameters. They are summed apart whether or not they are offloaded, so
    /// that the norm has the same bits either way.
    pub fn squares_of(&self, stage: StageId) -> Result<Vec<Tensor>> {
        let stored = self.stored_squares.lock().remove(&stage);
        stored.map_or_else(
            || self.sums_of_squares(self.parameters.of_stage(stage).filter_map(|own| own.gradient.get())),
            Ok,
        )
    }

    /// Runs `parts` on the input, and then the loss if there are labels.
    pub fn forward(&self, parts: Range<usize>, input: PassInput, settings: PassSettings) -> Result<Pass> {
        let OnDevice { input: mut output, leaves, labels, uploads } = OnDevice::of(input, self.device())?;
        let (deferred, terms, carrying) =
            (Deferred::new(self.saved_bytes.clone()), Mutex::default(), Carrying::default());
        let batch = input.batch.map(send_wrapper::SendWrapper::new);
        let context = |part, host_labels| Context {
            settings,
            rows: input.rows,
            batch: batch.as_ref(),
            layer: self.parts.layer_of(part),
            part,
            row_states: &self.row_states,
            carrying: &carrying,
            gradients: &self.parameters.gradients,
            is_plain_sum: false,
            anchor: &self.anchor,
            composed: self.composed,
            deferred: &deferred,
            terms: &terms,
            host_labels,
            uploads: &uploads,
        };
        let mut own: Vec<_> =
            self.layers.range(parts.clone()).map(|(&part, layer)| (&**layer, context(part, None))).collect();
        let scoring_part =
            own.pop_if(|_| labels.is_some() && self.model.last_layer_has_loss()).map(|(_, own)| own.part);
        let is_generated = input.rows.is_generated() && parts.end == self.parts.count();
        let of_last_position = own.pop_if(|(layer, _)| is_generated && layer.slicing() == Slicing::PerToken);
        for run in own.chunk_by(|(first, _), (second, _)| first.as_operation().and(second.as_operation()).is_some()) {
            output = match run {
                [(layer, context)] => self.run_layer(*layer, output, context)?,
                _ => {
                    let operations: Vec<_> =
                        run.iter().filter_map(|(own, context)| Some((own.as_operation()?, context))).collect();
                    let mut later = self.layers.range(run[0].1.part..parts.end);
                    self.run_as_one_node(&operations, output, later.all(|(_, layer)| layer.as_operation().is_some()))?
                }
            };
        }
        if let Some((layer, context)) = of_last_position {
            let last = output.map(|tensor| tensor.narrow(1, tensor.dim(1)? - 1, 1))?;
            output = self.run_layer(layer, last, &Context { rows: &input.rows.last_position(), ..context })?;
        }
        let has_followers = settings.training && input.rows.slice().is_some_and(|slice| !slice.is_last());
        let (mut ends, mut loss) = (if has_followers { output.clone() } else { Activations::default() }, None);
        if let Some(labels) = labels {
            let (output, context) = (std::mem::take(&mut output), context(self.parts.count(), input.labels));
            let found = catching(|| self.score(scoring_part, output, &labels, context));
            if loss.insert(found.map_err(|cause| within("the loss", with_advice(cause)))?).sum.track_op() {
                ends = Activations::default();
            }
        }
        Ok(Pass { leaves, output, loss, terms: terms.into_inner(), deferred, carrying, ends })
    }

    /// The loss, from the input of `scoring_part` or else from the last layer's output.
    fn score(
        &self,
        scoring_part: Option<usize>,
        mut output: Activations,
        labels: &Activations,
        context: Context,
    ) -> Result<Loss> {
        let (kind, mut is_plain_sum) = (self.model.loss_kind(), false);
        if let Some(part) = scoring_part {
            // A layer around an operation could do anything with that operation's loss.
            is_plain_sum = kind == LossKind::PlainSum && self.layers[&part].as_operation().is_some();
            let own = Context { layer: self.parts.layer_of(part), part, is_plain_sum, ..context };
            let loss = self.layers[&part].run_with_loss(output, labels, &own)?;
            let Some(rows) = loss.rows.clone() else { return Ok(loss) };
            output = rows;
        }
        if context.settings.checks_coupling
            && matches!(kind, LossKind::PerRow | LossKind::PerToken)
            && context.slice().is_none()
        {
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
                let (progress, next) = (self.progress.clone(), context.part + 1);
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
}
