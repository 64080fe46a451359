//! What a layer is told about its microbatch.

use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Result, Shape, Storage, Tensor, TensorId};
use girandole_kernels::{Buffer, Kernels, Key, Rows, check_size};
use parking_lot::Mutex;
use send_wrapper::SendWrapper;

use super::{Activations, Batch, Carrying, Kind, MicrobatchRows, RowStates, Span, Term};
use crate::autograd::{Deferred, Gradient, GradientsById, Saved, node, nodes, wants_gradient};
use crate::device::kernels;

/// What a forward pass is for. A recomputed one gets the same seed, step and rows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PassSettings {
    pub training: bool,
    /// Whether a backward pass will follow.
    pub needs_gradients: bool,
    /// Whether the gradients are to be compared with finite differences.
    pub is_checked: bool,
    /// Whether the loss is first to be tried on single rows.
    pub checks_coupling: bool,
    pub seed: u64,
    pub step: u64,
}

impl PassSettings {
    pub fn training(seed: u64, step: u64) -> Self {
        Self { training: true, needs_gradients: true, is_checked: false, checks_coupling: false, seed, step }
    }
}

/// What a layer or a loss knows of the microbatch that it computes. Outside a pipeline,
/// [`Standalone`](crate::Standalone) makes one.
pub struct Context<'a> {
    pub(crate) settings: PassSettings,
    pub(crate) rows: &'a MicrobatchRows,
    /// A context may be shared between threads, but a batch need not be `Sync`.
    pub(crate) batch: Option<&'a SendWrapper<&'a dyn Batch>>,
    pub(crate) layer: usize,
    pub(crate) part: usize,
    pub(crate) row_states: &'a RowStates,
    pub(crate) carrying: &'a Carrying,
    pub(crate) gradients: &'a GradientsById,
    pub(crate) anchor: &'a Tensor,
    pub(crate) composed: bool,
    pub(crate) is_plain_sum: bool,
    pub(crate) deferred: &'a Deferred,
    /// The pass's auxiliary losses and metrics.
    pub(crate) terms: &'a Mutex<Vec<Term>>,
    pub(crate) host_labels: Option<&'a Activations>,
    /// The microbatch's inputs and labels on the device, each with the tensor that it was copied from.
    pub(crate) uploads: &'a [(TensorId, Tensor)],
}

impl Context<'_> {
    /// False in evaluation and prediction.
    pub fn is_training(&self) -> bool {
        self.settings.training
    }

    /// Whether a backward pass will follow this forward pass. Under recomputation, only the second of the two has one.
    pub fn needs_gradients(&self) -> bool {
        self.settings.needs_gradients
    }

    /// The step that this microbatch is part of, counted from 1.
    pub fn step(&self) -> u64 {
        self.settings.step
    }

    /// The place of the microbatch's first row among all the rows of the step. The others follow it, unless rows are
    /// [grouped by cost](crate::Batch::row_cost).
    pub fn first_row(&self) -> usize {
        self.row(0)
    }

    /// The place of the microbatch's row `index` among all the rows of the step.
    pub fn row(&self, index: usize) -> usize {
        self.rows.place(index)
    }

    /// The length of each row or [slice](Self::slice), if the rows lie [end to end](crate::Model::unpadded_row_cost).
    pub fn row_lengths(&self) -> Option<Vec<usize>> {
        Some(self.unpadded_rows()?.spans().map(|(_, tokens)| tokens.len()).collect())
    }

    /// The batch, and the number there of each of the microbatch's [spans](Self::spans)' rows, so that any layer can see a
    /// whole row's labels. It is `None` where no loss follows, as in prediction, and outside a pipeline.
    ///
    /// # Panics
    /// On another thread than the one that runs the layer.
    pub fn batch(&self) -> Option<(&dyn Batch, Vec<usize>)> {
        Some((**self.batch?, self.rows.rows().collect()))
    }

    /// Randomness for this seed, step and layer. Mix in each [`row`](Self::row), and the result does not depend on how
    /// the batch was split.
    pub fn key(&self) -> Key {
        Key::new(self.settings.seed).with(self.settings.step).with(self.layer as u64)
    }

    /// In a loss, the labels as the batch gave them. Counting scored labels here avoids a read from the GPU.
    pub fn host_labels(&self) -> Option<&Activations> {
        self.host_labels
    }

    /// The tensor in host memory. For an input or a label of the batch that is free. Any other is read from the GPU,
    /// which waits for all the work before it.
    pub fn to_host(&self, tensor: &Tensor) -> Result<Tensor> {
        let source = self.uploads.iter().find(|(id, _)| *id == tensor.id()).map_or(tensor, |(_, source)| source);
        source.detach().to_device(&Device::Cpu)
    }

    /// Refuses a tensor of these dimensions if the rank's device cannot compute it: on a GPU, past 2³¹ elements. The
    /// runtime checks weights and layers' outputs. Call this before you make a larger tensor inside a layer.
    pub fn check_size(&self, what: &str, dims: &[usize]) -> Result<()> {
        check_size(what, dims, self.anchor.device())
    }

    /// Adds the sum of `values`, of any shape, to the microbatch's [loss](crate::Loss). Any layer may call it.
    ///
    /// Like that loss it is a sum, which is divided by the whole batch's loss weight. So multiply a mean by the rows or
    /// tokens that the weight counts, and by your coefficient. The report's loss includes it, in training and in
    /// evaluation, and its [metrics](crate::Metrics) have it under `name`. Terms of one name are added up.
    ///
    /// A loss over statistics of several rows sees one microbatch at a time, so it depends on how the batch is split.
    ///
    /// ```
    /// # fn run(logits: &candle_core::Tensor, context: &girandole_runtime::Context) -> candle_core::Result<()> {
    /// context.add_loss("small logits", &(logits.sqr()? * 1e-3)?)?;
    /// # Ok(()) }
    /// ```
    pub fn add_loss(&self, name: &str, values: &Tensor) -> Result<()> {
        self.add_term(name, values, Kind::Loss)
    }

    /// Adds the sum of `values`, of any shape and dtype, to a figure in the report's [metrics](crate::Metrics), and
    /// `weight` to what that is divided by. Any layer may call it, as may the loss.
    ///
    /// Both are added up over layers, microbatches and replicas, the values in f64. A recomputed pass counts once.
    /// Nothing is read from the device for it.
    ///
    /// ```
    /// # use candle_core::Tensor;
    /// # fn run(logits: &Tensor, labels: &Tensor, context: &girandole_runtime::Context) -> candle_core::Result<()> {
    /// context.add_metric("accuracy", &logits.argmax(1)?.eq(labels)?, labels.elem_count() as f64)?;
    /// # Ok(()) }
    /// ```
    pub fn add_metric(&self, name: &str, values: &Tensor, weight: f64) -> Result<()> {
        self.add_term(name, &values.detach(), Kind::Metric { weight })
    }

    fn add_term(&self, name: &str, values: &Tensor, kind: Kind) -> Result<()> {
        let values = if self.settings.training { values } else { &values.detach() };
        let term = Term::new(name, values, kind, self.anchor.device())?;
        self.terms.lock().push(term);
        Ok(())
    }

    /// The gradient sum of a tensor that came from the layer's `VarBuilder`, or `None` if it is not being trained.
    pub fn gradient(&self, parameter: &Tensor) -> Option<Gradient> {
        self.gradients.get(&parameter.id()).filter(|_| self.settings.training).cloned()
    }

    /// Makes `output` a tensor computed from `input`, with a hand-written backward pass.
    ///
    /// `backward` gets the output's gradient and returns the input's. It gives its weights' gradients to
    /// [`Deferred::push`], which lets zero-bubble schedules run them later. Set `has_weights` if there are any: it then
    /// runs even when `input` needs no gradient, and may return `None` in that case.
    pub fn attach(
        &self,
        input: &Tensor,
        (output, shape): (Storage, Shape),
        has_weights: bool,
        backward: impl FnOnce(&Tensor, &Deferred) -> Result<Option<Tensor>> + Send + 'static,
    ) -> Result<Tensor> {
        if !(self.settings.training && (has_weights || input.track_op())) {
            return Ok(Tensor::from_storage(output, shape, BackpropOp::none(), false));
        }
        let deferred = self.deferred.clone();
        node(input, self.anchor, (output, shape), move |gradient| backward(gradient, &deferred))
    }

    /// [`attach`](Self::attach) for any number of inputs and outputs. It returns copies of `outputs` that are part of
    /// the graph. Compute those from detached tensors, and let `backward` hold only detached ones.
    ///
    /// `backward` runs once, with a gradient for each output: zeros for one that nothing used. It returns an entry for
    /// each input, of that input's shape and dtype, or `None` for zeros.
    ///
    /// ```
    /// use candle_core::{Result, Tensor};
    /// use girandole_runtime::{Activations, Context, Layer};
    ///
    /// /// Turns `[a, b]` into `[a W + b, b]`.
    /// struct Coupling(Tensor);
    ///
    /// impl Layer for Coupling {
    ///     fn run(&self, input: Activations, context: &Context) -> Result<Activations> {
    ///         let (a, b, weight) = (input[0].detach(), input[1].detach(), self.0.detach());
    ///         let outputs = [(a.matmul(&weight)? + &b)?, b];
    ///         // `None` if the weight is frozen, and in evaluation.
    ///         let sum = context.gradient(&self.0);
    ///         context.attach_many(&[&input[0], &input[1]], &outputs, sum.is_some(), move |gradients, deferred| {
    ///             if let Some(sum) = sum {
    ///                 let first = gradients[0].clone();
    ///                 deferred.push(move || sum.add(&a.t()?.matmul(&first)?))?;
    ///             }
    ///             Ok(vec![Some(gradients[0].matmul(&weight.t()?)?), Some((&gradients[0] + &gradients[1])?)])
    ///         })
    ///     }
    /// }
    /// ```
    pub fn attach_many(
        &self,
        inputs: &[&Tensor],
        outputs: &[Tensor],
        has_weights: bool,
        backward: impl FnOnce(&[Tensor], &Deferred) -> Result<Vec<Option<Tensor>>> + Send + 'static,
    ) -> Result<Activations> {
        if !(self.settings.training && (has_weights || inputs.iter().any(|input| wants_gradient(input)))) {
            return Ok(outputs.iter().map(Tensor::detach).collect());
        }
        let deferred = self.deferred.clone();
        nodes(inputs, self.anchor, outputs, move |gradients| backward(gradients, &deferred)).map(Into::into)
    }
}

/// What [operations](crate::operation) need.
impl Context<'_> {
    /// The fastest kernels for the rank's device, unless the pipeline is
    /// [to run candle's](crate::PipelineBuilder::force_composed).
    pub fn kernels(&self, dtype: DType) -> &'static dyn Kernels {
        kernels(self.anchor.device(), dtype, self.composed)
    }

    /// Whether gradients are being compared with finite differences. If so, a layer must hold none back on purpose.
    pub fn is_checked(&self) -> bool {
        self.settings.is_checked
    }

    /// In [`run_with_loss`](crate::Layer::run_with_loss), whether each row's loss is certain to get a gradient of 1. See
    /// [`LossKind::PlainSum`](crate::LossKind::PlainSum).
    pub fn is_plain_sum(&self) -> bool {
        self.is_plain_sum
    }

    /// The parts of rows that the microbatch has, in their order.
    pub fn spans(&self) -> &[Span] {
        self.rows.spans()
    }

    /// The [fork](Batch::fork) of a span's whole row.
    pub fn fork(&self, span: &Span) -> Option<super::Fork> {
        self.rows.fork(span)
    }

    /// Those as kernels take them, if they lie [end to end](crate::Model::unpadded_row_cost).
    pub fn unpadded_rows(&self) -> Option<&Rows> {
        self.rows.unpadded()
    }

    /// Keeps a buffer for the backward pass, and counts its bytes.
    pub fn save(&self, buffer: Buffer) -> Saved {
        self.deferred.save(buffer)
    }
}
