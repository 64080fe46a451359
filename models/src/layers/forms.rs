//! The two forms that every operation has, and what they share.

use candle_core::{CpuStorage, DType, Result, Shape, Storage, Tensor, bail};
use girandole_runtime::{Context, Deferred};

use crate::kernels::zeros;

/// Activations between fused operations: `rows` sequences of `length` vectors of `width`.
pub struct Hidden {
    pub values: Vec<f32>,
    pub rows: usize,
    pub length: usize,
    pub width: usize,
}

impl Hidden {
    /// Zeros for the same sequences.
    pub fn zeros(&self, width: usize) -> Self {
        Self { values: zeros(self.rows * self.length * width), width, ..*self }
    }

    pub fn expect_width(&self, width: usize, layer: &str) -> Result<()> {
        if self.width != width {
            bail!("{layer} takes vectors of width {width}, but got {}", self.width);
        }
        Ok(())
    }
}

/// Turns the output's gradient into the input's.
pub type Pullback = Box<dyn FnOnce(Vec<f32>, &Deferred) -> Result<Vec<f32>> + Send>;

pub trait Forms {
    fn fused(&self, input: Hidden, context: &Context) -> Result<(Hidden, Pullback)>;

    fn composed(&self, input: &Tensor, context: &Context) -> Result<Tensor>;

    fn is_trainable(&self) -> bool {
        false
    }
}

pub fn can_fuse(tensor: &Tensor) -> bool {
    tensor.device().is_cpu() && tensor.dtype() == DType::F32 && tensor.elem_count() > 0
}

/// The tensor in at least f32. Sums and softmaxes lose too much in 16 bits.
pub fn widen(tensor: &Tensor) -> Result<Tensor> {
    tensor.to_dtype(if tensor.dtype() == DType::F64 { DType::F64 } else { DType::F32 })
}

/// A fused result, as `Context::attach` takes it.
pub fn on_cpu(values: Vec<f32>, shape: impl Into<Shape>) -> (Storage, Shape) {
    (Storage::Cpu(CpuStorage::F32(values)), shape.into())
}

/// The rows, length and width of a tensor: its first dimension, the product of those between, and its last.
pub fn extent(tensor: &Tensor) -> Result<(usize, usize, usize)> {
    match tensor.dims() {
        [rows, between @ .., width] => Ok((*rows, between.iter().product(), *width)),
        dims => bail!("a layer takes rows of vectors, but got the shape {dims:?}"),
    }
}

/// The tensor's shape with another last dimension.
pub fn with_width(tensor: &Tensor, width: usize) -> Shape {
    [&tensor.dims()[..tensor.rank() - 1], &[width]].concat().into()
}

/// Where a microbatch's element `index` is, for an error message, if each row has `length` elements.
pub fn place(index: usize, length: usize, context: &Context) -> String {
    format!("at position {} of row {} of the batch", index % length, context.first_row() + index / length)
}

/// Gradients are found by a parameter's identity, so a view or a function of one would silently get none.
pub fn refuse_derived<'a>(weights: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
    match weights.into_iter().find(|weight| weight.track_op() && !weight.is_variable()) {
        Some(weight) => bail!("the weight {weight:?} is computed from a parameter: give it as the VarBuilder gave it"),
        None => Ok(()),
    }
}
