//! Layers that candle gets right in f32, but whose weights' gradients it sums in 16 bits under bf16.

use candle_core::{Module, Result, Tensor, bail};
use girandole_runtime::with_backward;

use super::ops::broadcast_add;
use super::{factor, wide_dtype, widen, widened};

wrapper!(
    /// `x Wᵀ + b`, over the last dimension.
    Linear;
    linear(inputs: usize, outputs: usize),
    linear_no_bias(inputs: usize, outputs: usize),
    linear_b(inputs: usize, outputs: usize, bias: bool)
);

impl Linear {
    /// From a weight of `[outputs, inputs]`, and a bias.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self(candle_nn::Linear::new(weight, bias))
    }
}

impl Module for Linear {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let ((outputs, inputs), dtype) = (self.weight().dims2()?, self.weight().dtype());
        let Some((_, leading)) =
            input.dims().split_last().filter(|(width, _)| (**width, input.dtype()) == (inputs, dtype))
        else {
            let (given, dims) = (input.dtype(), input.dims());
            bail!("a linear layer takes {dtype:?} vectors of width {inputs}, but got {given:?} of {dims:?}");
        };
        let rows = factor(input)?.reshape((leading.iter().product::<usize>(), inputs))?;
        let output = rows.matmul(&factor(self.weight())?.contiguous()?.t()?)?.to_dtype(dtype)?;
        let output = self.bias().map_or(Ok(output.clone()), |bias| broadcast_add(&output, bias))?;
        output.reshape([leading, &[outputs]].concat())
    }
}

wrapper!(
    /// A table with a vector for each index.
    Embedding;
    embedding(indices: usize, width: usize)
);

impl Embedding {
    /// From a table of `[indices, width]`.
    pub fn new(table: Tensor, width: usize) -> Self {
        Self(candle_nn::Embedding::new(table, width))
    }
}

impl Module for Embedding {
    fn forward(&self, indices: &Tensor) -> Result<Tensor> {
        let (table, flat) = (self.embeddings().contiguous()?, indices.detach().flatten_all()?.contiguous()?);
        let output =
            with_backward([&table, &flat], table.detach().index_select(&flat, 0)?, |[table, flat], gradient| {
                let zeros = Tensor::zeros(table.shape(), wide_dtype(table.dtype()), table.device())?;
                Ok([Some(zeros.index_add(flat, &widen(gradient)?.contiguous()?, 0)?.to_dtype(table.dtype())?), None])
            })?;
        output.reshape([indices.dims(), &[self.hidden_size()]].concat())
    }
}

wrapper!(
    /// A leaky ReLU whose slope is learned, for all channels or for each.
    PReLU;
    prelu(channels: Option<usize>)
);

impl PReLU {
    /// From one slope, or one for each channel.
    pub fn new(weight: Tensor, is_scalar: bool) -> Self {
        Self(candle_nn::PReLU::new(weight, is_scalar))
    }
}

impl Module for PReLU {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        widened(input, |input| candle_nn::PReLU::new(widen(self.weight())?, self.is_scalar()).forward(&input))
    }
}
