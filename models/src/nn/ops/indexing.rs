//! Operations that pick or place elements.

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};
use girandole_runtime::with_backward;

use crate::nn::windows::{Window, elements_of_windows, select};
use crate::nn::{wide_dtype, widen, widened};

/// The maximum over one dimension. Equal maxima share its gradient, as with PyTorch's `amax`.
pub fn max(input: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let dim = dim.to_index(input.shape(), "max")?;
    max_keepdim(input, dim)?.squeeze(dim)
}

/// As [`max`], for the minimum.
pub fn min(input: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let dim = dim.to_index(input.shape(), "min")?;
    min_keepdim(input, dim)?.squeeze(dim)
}

/// [`max`], which leaves the dimension with a size of 1.
pub fn max_keepdim(input: &Tensor, dim: impl Dim) -> Result<Tensor> {
    extreme(input, dim.to_index(input.shape(), "max")?, Tensor::max_keepdim)
}

/// [`min`], which leaves the dimension with a size of 1.
pub fn min_keepdim(input: &Tensor, dim: impl Dim) -> Result<Tensor> {
    extreme(input, dim.to_index(input.shape(), "min")?, Tensor::min_keepdim)
}

fn extreme(input: &Tensor, dim: usize, reduce: fn(&Tensor, usize) -> Result<Tensor>) -> Result<Tensor> {
    let output = reduce(&input.detach(), dim)?;
    with_backward([input, &output], output.clone(), move |[input, output], gradient| {
        let chosen = input.broadcast_eq(output)?.to_dtype(wide_dtype(input.dtype()))?;
        let share = (widen(gradient)? / chosen.sum_keepdim(dim)?)?;
        Ok([Some(chosen.broadcast_mul(&share)?.to_dtype(input.dtype())?), None])
    })
}

/// `target`, with each element of `source` written where `indices` says along `dim`.
pub fn scatter(target: &Tensor, indices: &Tensor, source: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let (dim, indices) = (dim.to_index(target.shape(), "scatter")?, indices.detach().contiguous()?);
    let output = target.detach().scatter(&indices, &source.detach().contiguous()?, dim)?;
    with_backward([target, source], output, move |[_, source], gradient| {
        let gradient = gradient.contiguous()?;
        Ok([Some(gradient.scatter(&indices, &source.zeros_like()?, dim)?), Some(gradient.gather(&indices, dim)?)])
    })
}

/// `target`, with each element of `source` added where `indices` says along `dim`.
pub fn scatter_add(target: &Tensor, indices: &Tensor, source: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let (dim, indices) = (dim.to_index(target.shape(), "scatter_add")?, indices.detach().contiguous()?);
    let add = |target: Tensor| target.contiguous()?.scatter_add(&indices, &widen(&source.detach())?.contiguous()?, dim);
    with_backward([target, source], widened(&target.detach(), add)?, move |_, gradient| {
        Ok([Some(gradient.clone()), Some(gradient.contiguous()?.gather(&indices, dim)?)])
    })
}

/// Windows of `size` elements along `dim`, `step` apart. A new last dimension has each window's elements.
pub fn unfold(input: &Tensor, dim: impl Dim, size: usize, step: usize) -> Result<Tensor> {
    let dim = dim.to_index(input.shape(), "unfold")?;
    let (axis, dims) = (Window::plain(size, step).over(input.dims()[dim])?, input.dims());
    let order: Vec<_> = (0..=dims.len()).filter(|&other| other != dim + 1).chain([dim + 1]).collect();
    widened(input, |input| {
        let windows = select(&input, &elements_of_windows(&[axis], input.device())?, dim)?;
        windows.reshape([&dims[..dim], &[axis.windows, size], &dims[dim + 1..]].concat())?.permute(order)
    })
}
