//! What replaces `candle_nn::loss`. Its other losses are right in f32, so convert bf16 logits to that first.

use candle_core::{Result, Tensor};

use super::widen;

/// The mean over all elements, in at least f32. candle's takes the logarithm of a sigmoid, which is infinite for a
/// logit above about 17 in f32.
pub fn binary_cross_entropy_with_logit(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    let logits = widen(logits)?;
    // log(1 + eˣ) = m + log(e⁻ᵐ + eˣ⁻ᵐ) for any constant m, and with m = max(x, 0) nothing overflows.
    let shift = logits.detach().relu()?;
    let softplus = ((shift.neg()?.exp()? + (&logits - &shift)?.exp()?)?.log()? + shift)?;
    (softplus - (&logits * targets.to_dtype(logits.dtype())?)?)?.mean_all()
}
