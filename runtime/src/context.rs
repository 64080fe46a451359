//! What a layer is told about its microbatch, and how it joins candle's graph with a backward pass of its own.

use std::sync::Arc;

use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp2, Device, Layout, MetalStorage, Result, Shape, Storage, Tensor, TensorId, bail,
};
use parking_lot::Mutex;

use crate::device::check_size;
use crate::parameters::Parameters;
use crate::{Activations, Gradient, Key};

/// Which microbatch of which step is being computed. A recomputed forward pass gets the same one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Site {
    pub training: bool,
    pub seed: u64,
    pub step: u64,
    pub first_row: usize,
}

/// What a layer or a loss knows of the microbatch that it computes.
pub struct Context<'a> {
    pub(crate) site: Site,
    pub(crate) layer: usize,
    pub(crate) parameters: &'a Parameters,
    pub(crate) anchor: &'a Tensor,
    pub(crate) deferred: &'a Deferred,
    pub(crate) host_labels: Option<&'a Activations>,
    /// The microbatch's inputs and labels on the device, each with the tensor that it was copied from.
    pub(crate) uploads: &'a [(TensorId, Tensor)],
}

impl Context<'_> {
    /// False in evaluation and prediction.
    pub fn is_training(&self) -> bool {
        self.site.training
    }

    /// The step that this microbatch is part of, counted from 1.
    pub fn step(&self) -> u64 {
        self.site.step
    }

    /// The place of the microbatch's first row among all the rows of the step.
    pub fn first_row(&self) -> usize {
        self.site.first_row
    }

    /// Randomness for this seed, step and layer. Mix in [`first_row`](Self::first_row) plus the row, and the result
    /// does not depend on how the batch was split.
    pub fn key(&self) -> Key {
        Key::new(self.site.seed).with(self.site.step).with(self.layer as u64)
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

    /// The gradient sum of a tensor that came from the layer's `VarBuilder`, or `None` if it is not being trained.
    pub fn gradient(&self, parameter: &Tensor) -> Option<Gradient> {
        self.parameters.gradient(parameter.id()).filter(|_| self.site.training).cloned()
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
        if !(self.site.training && (has_weights || input.track_op())) {
            return Ok(Tensor::from_storage(output, shape, BackpropOp::none(), false));
        }
        let deferred = self.deferred.clone();
        node(input, self.anchor, (output, shape), move |gradient| backward(gradient, &deferred))
    }
}

type Job = Box<dyn FnOnce() -> Result<()> + Send>;

/// The weight gradients of one microbatch on one stage. See [`Context::attach`].
#[derive(Clone)]
pub struct Deferred(Arc<Mutex<Option<Vec<Job>>>>);

impl Deferred {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    /// Runs `job` when the schedule asks for the weight gradient: at once in a full backward pass, later in a split
    /// one. It should hold only detached tensors, or the whole graph lives as long as it does.
    pub fn push(&self, job: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        if let Some(jobs) = self.0.lock().as_mut() {
            jobs.push(Box::new(job));
            return Ok(());
        }
        job()
    }

    /// From now on, jobs wait for [`run`](Self::run).
    pub(crate) fn hold(&self) {
        *self.0.lock() = Some(Vec::new());
    }

    pub(crate) fn run(self) -> Result<()> {
        let jobs = self.0.lock().take();
        jobs.into_iter().flatten().try_for_each(|job| job())
    }
}

/// Puts a finished result into candle's graph. candle skips an operation none of whose arguments leads to a variable,
/// so `anchor`, a variable, is its second argument.
pub(crate) fn node(
    input: &Tensor,
    anchor: &Tensor,
    (output, shape): (Storage, Shape),
    backward: impl FnOnce(&Tensor) -> Result<Option<Tensor>> + Send + 'static,
) -> Result<Tensor> {
    let node = Node { output: Mutex::new(Some(output)), shape, backward: Mutex::new(Some(Box::new(backward))) };
    if input.track_op() { input } else { anchor }.apply_op2(anchor, node)
}

type Backward = Box<dyn FnOnce(&Tensor) -> Result<Option<Tensor>> + Send>;

struct Node {
    output: Mutex<Option<Storage>>,
    shape: Shape,
    backward: Mutex<Option<Backward>>,
}

macro_rules! hand_over {
    ($method:ident, $storage:ty, $device:ident) => {
        fn $method(&self, _: &$storage, _: &Layout, _: &$storage, _: &Layout) -> Result<($storage, Shape)> {
            match self.output.lock().take() {
                Some(Storage::$device(output)) => Ok((output, self.shape.clone())),
                _ => bail!("an attached output must be on the rank's device"),
            }
        }
    };
}

impl CustomOp2 for Node {
    fn name(&self) -> &'static str {
        "attached"
    }

    hand_over!(cpu_fwd, CpuStorage, Cpu);
    hand_over!(cuda_fwd, CudaStorage, Cuda);
    hand_over!(metal_fwd, MetalStorage, Metal);

    fn bwd(
        &self,
        input: &Tensor,
        anchor: &Tensor,
        _: &Tensor,
        grad: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let Some(backward) = self.backward.lock().take() else {
            bail!("an attached backward pass can run only once");
        };
        match backward(grad)? {
            _ if input.id() == anchor.id() => Ok((None, None)),
            // candle panics on a tracked tensor that is left with no gradient.
            None => Ok((Some(input.zeros_like()?), None)),
            gradient => Ok((gradient, None)),
        }
    }
}
