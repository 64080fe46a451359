//! Joins finished results to candle's graph, with a backward pass of their own.

use std::sync::Arc;

use candle_core::{CpuStorage, CudaStorage, CustomOp2, Layout, MetalStorage, Result, Shape, Storage, Tensor, bail};
use parking_lot::Mutex;

/// `output`, as computed from two arguments, with a hand-written backward pass. Unlike
/// [`Context::attach`](crate::Context::attach) it needs no context, so it serves a plain candle `Module`.
///
/// `backward` gets the arguments and the output's gradient, all detached, and must return a gradient for each argument
/// that `track_op` held for.
pub fn with_backward(
    [first, second]: [&Tensor; 2],
    output: Tensor,
    backward: impl Fn([&Tensor; 2], &Tensor) -> Result<[Option<Tensor>; 2]> + Send + Sync + 'static,
) -> Result<Tensor> {
    if !(first.track_op() || second.track_op()) {
        return Ok(output);
    }
    let (output, shape) = storage_of(&output)?;
    let backward =
        move |arguments: [&Tensor; 2], gradient: &Tensor| backward(arguments.map(Tensor::detach).each_ref(), gradient);
    first.apply_op2(second, Node { output: Mutex::new(Some(output)), shape, backward })
}

/// A copy of a tensor's elements. candle cannot give a tensor's own storage to another node.
pub(crate) fn storage_of(tensor: &Tensor) -> Result<(Storage, Shape)> {
    let is_at_start = tensor.is_contiguous() && tensor.layout().start_offset() == 0;
    let tensor = if is_at_start { tensor.clone() } else { tensor.detach().force_contiguous()? };
    let (storage, layout) = tensor.storage_and_layout();
    Ok((storage.try_clone(layout)?, layout.shape().clone()))
}

/// Puts a finished result into candle's graph. candle skips an operation none of whose arguments leads to a variable,
/// so `anchor`, which does, is its second argument.
pub(crate) fn node(
    input: &Tensor,
    anchor: &Tensor,
    (output, shape): (Storage, Shape),
    backward: impl FnOnce(&Tensor) -> Result<Option<Tensor>> + Send + 'static,
) -> Result<Tensor> {
    let backward = Mutex::new(Some(backward));
    let backward = move |[input, anchor]: [&Tensor; 2], gradient: &Tensor| {
        let Some(backward) = backward.lock().take() else { bail!("an attached backward pass can run only once") };
        // candle panics on a tracked tensor that is left with no gradient, unless that is a variable.
        let of_anchor = (!anchor.is_variable()).then(|| anchor.zeros_like()).transpose()?;
        match backward(gradient)? {
            _ if input.id() == anchor.id() => Ok([None, of_anchor]),
            None => Ok([Some(input.zeros_like()?), of_anchor]),
            gradient => Ok([gradient, of_anchor]),
        }
    };
    let node = Node { output: Mutex::new(Some(output)), shape, backward };
    if input.track_op() { input } else { anchor }.apply_op2(anchor, node)
}

/// [`node`] for any number of inputs and outputs, since candle's operations have at most three and one.
///
/// ```text
/// anchor -> link -> link -> middle -> output 0
///            ^       ^        '-----> output 1
///         input 0  input 1
/// ```
///
/// The links and the middle are scalars. candle goes backward through a node only after all that use it, so the outputs
/// leave their gradients first, the middle then runs `backward`, and each link hands its input the result.
pub(crate) fn nodes(
    inputs: &[&Tensor],
    anchor: &Tensor,
    outputs: &[Tensor],
    backward: impl FnOnce(&[Tensor]) -> Result<Vec<Option<Tensor>>> + Send + 'static,
) -> Result<Vec<Tensor>> {
    let [of_inputs, of_outputs] = [inputs.len(), outputs.len()].map(|count| Arc::new(Mutex::new(vec![None; count])));
    let mut last = anchor.clone();
    for (index, input) in inputs.iter().enumerate().filter(|(_, input)| wants_gradient(input)) {
        let of_inputs = of_inputs.clone();
        last = node(input, &last, storage_of(anchor)?, move |_| Ok(of_inputs.lock()[index].take()))?;
    }

    let form = |tensor: &Tensor| (tensor.shape().clone(), tensor.dtype());
    let input_forms: Vec<_> = inputs.iter().map(|input| form(input)).collect();
    let (output_forms, arrived) = (outputs.iter().map(form).collect::<Vec<_>>(), of_outputs.clone());
    let middle = node(&last, anchor, storage_of(anchor)?, move |scalar| {
        let arrived = std::mem::take(&mut *arrived.lock()).into_iter().zip(output_forms);
        let or_zeros = |(gradient, (shape, dtype)): (Option<Tensor>, _)| {
            gradient.map_or_else(|| Tensor::zeros(shape, dtype, scalar.device()), Ok)
        };
        let gradients = backward(&arrived.map(or_zeros).collect::<Result<Vec<_>>>()?)?;
        check_forms(&gradients, &input_forms)?;
        *of_inputs.lock() = gradients;
        Ok(None)
    })?;

    let attach = |(index, output): (usize, &Tensor)| {
        if !output.dtype().is_float() {
            return Ok(output.detach());
        }
        let of_outputs = of_outputs.clone();
        node(&middle, anchor, storage_of(output)?, move |gradient| {
            let mut of_outputs = of_outputs.lock();
            let Some(slot) = of_outputs.get_mut(index) else { bail!("an attached backward pass can run only once") };
            *slot = Some(gradient.clone());
            Ok(None)
        })
    };
    outputs.iter().enumerate().map(attach).collect()
}

fn check_forms(gradients: &[Option<Tensor>], inputs: &[(Shape, candle_core::DType)]) -> Result<()> {
    if gradients.len() != inputs.len() {
        bail!("an attached backward pass returned {} gradients for {} inputs", gradients.len(), inputs.len());
    }
    for (index, (gradient, (shape, dtype))) in gradients.iter().zip(inputs).enumerate() {
        if let Some(odd) = gradient.as_ref().filter(|found| (found.shape(), found.dtype()) != (shape, *dtype)) {
            let found = (odd.shape(), odd.dtype());
            bail!("an attached backward pass returned {found:?} for input {index}, which is {:?}", (shape, dtype));
        }
    }
    Ok(())
}

pub(crate) fn wants_gradient(tensor: &Tensor) -> bool {
    tensor.track_op() && tensor.dtype().is_float()
}

struct Node<F> {
    output: Mutex<Option<Storage>>,
    shape: Shape,
    backward: F,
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

impl<F: Fn([&Tensor; 2], &Tensor) -> Result<[Option<Tensor>; 2]>> CustomOp2 for Node<F> {
    fn name(&self) -> &'static str {
        "attached"
    }

    hand_over!(cpu_fwd, CpuStorage, Cpu);
    hand_over!(cuda_fwd, CudaStorage, Cuda);
    hand_over!(metal_fwd, MetalStorage, Metal);

    fn bwd(&self, a: &Tensor, b: &Tensor, _: &Tensor, grad: &Tensor) -> Result<(Option<Tensor>, Option<Tensor>)> {
        (self.backward)([a, b], grad).map(Into::into)
    }
}
