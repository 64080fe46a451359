//! Operations with a sum in their forward or backward pass, which these take in at least f32.

use candle_core::shape::Dim;
use candle_core::{D, Result, Tensor, bail};
use girandole_runtime::with_backward;

use crate::nn::{widen, widened};

/// The softmax over one dimension.
pub fn softmax(input: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let dim = dim.to_index(input.shape(), "softmax")?;
    widened(input, |input| {
        let powers = below_maximum(&input, dim)?.exp()?;
        powers.broadcast_div(&powers.sum_keepdim(dim)?)
    })
}

/// The softmax over the last dimension.
pub fn softmax_last_dim(input: &Tensor) -> Result<Tensor> {
    softmax(input, D::Minus1)
}

/// The logarithm of the softmax over one dimension.
pub fn log_softmax(input: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let dim = dim.to_index(input.shape(), "log_softmax")?;
    widened(input, |input| {
        let shifted = below_maximum(&input, dim)?;
        shifted.broadcast_sub(&shifted.exp()?.sum_keepdim(dim)?.log()?)
    })
}

/// A softmax does not depend on the shift, so that needs no gradient.
fn below_maximum(input: &Tensor, dim: usize) -> Result<Tensor> {
    input.broadcast_sub(&input.detach().max_keepdim(dim)?)
}

/// Layer norm over the last dimension.
pub fn layer_norm(input: &Tensor, weight: &Tensor, bias: &Tensor, epsilon: f32) -> Result<Tensor> {
    normalise(input, weight, Some(bias), true, epsilon.into())
}

/// RMS norm over the last dimension.
pub fn rms_norm(input: &Tensor, weight: &Tensor, epsilon: f32) -> Result<Tensor> {
    normalise(input, weight, None, false, epsilon.into())
}

pub(crate) fn normalise(
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    centres: bool,
    epsilon: f64,
) -> Result<Tensor> {
    let width = input.dim(D::Minus1)?;
    if let Some(odd) = bias.into_iter().chain([weight]).find(|vector| vector.dims() != [width]) {
        bail!("a norm with a tensor of {:?} cannot take vectors of width {width}", odd.dims());
    }
    widened(input, |input| {
        let scaled = broadcast_mul(&standardise(input, centres, epsilon)?, &widen(weight)?)?;
        bias.map_or(Ok(scaled.clone()), |bias| broadcast_add(&scaled, &widen(bias)?))
    })
}

/// Gives each vector a mean square of 1 and, if it `centres`, a mean of 0.
pub(crate) fn standardise(input: Tensor, centres: bool, epsilon: f64) -> Result<Tensor> {
    let input = if centres { input.broadcast_sub(&input.mean_keepdim(D::Minus1)?)? } else { input };
    broadcast_mul(&input, &(input.sqr()?.mean_keepdim(D::Minus1)? + epsilon)?.sqrt()?.recip()?)
}

/// `a + b`, with either broadcast to the other's shape: a bias, or position vectors.
pub fn broadcast_add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    broadcast(a, b, Tensor::broadcast_add, |gradient, _| Ok(gradient))
}

/// `a * b`, with either broadcast to the other's shape: a scale, or a gate.
pub fn broadcast_mul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    broadcast(a, b, Tensor::broadcast_mul, |gradient, other| gradient.broadcast_mul(&widen(other)?))
}

/// `term` turns the output's gradient into one argument's, before the sum, given the other argument.
fn broadcast(
    a: &Tensor,
    b: &Tensor,
    forward: fn(&Tensor, &Tensor) -> Result<Tensor>,
    term: fn(Tensor, &Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let wanted = [a.track_op(), b.track_op()];
    with_backward([a, b], forward(&a.detach(), &b.detach())?, move |[a, b], gradient| {
        let gradient = widen(gradient)?;
        let of = |own: &Tensor, other: &Tensor| sum_like(term(gradient.clone(), other)?, own);
        Ok([wanted[0].then(|| of(a, b)).transpose()?, wanted[1].then(|| of(b, a)).transpose()?])
    })
}

/// Sums over the dimensions along which `like` was broadcast. The last goes first, since candle is fastest there.
fn sum_like(mut terms: Tensor, like: &Tensor) -> Result<Tensor> {
    if terms.elem_count() == 0 {
        return like.zeros_like();
    }
    let added = terms.rank() - like.rank();
    for dim in (0..terms.rank()).rev() {
        if terms.dims()[dim] > 1 && dim.checked_sub(added).is_none_or(|own| like.dims()[own] == 1) {
            terms = terms.sum_keepdim(dim)?;
        }
    }
    terms.reshape(like.shape())?.to_dtype(like.dtype())
}
