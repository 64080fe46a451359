//! Joins a finished result to candle's graph, with a backward pass of its own.

use candle_core::{CpuStorage, CudaStorage, CustomOp2, Layout, MetalStorage, Result, Shape, Storage, Tensor, bail};
use parking_lot::Mutex;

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
