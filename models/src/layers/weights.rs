//! What operations with weights share.

use candle_core::{Result, Tensor, bail};
use girandole_kernels::Sum;
use girandole_runtime::Gradient;

/// Calls `change` with the parameter's sum, if it is being trained.
pub fn with_sum<T>(gradient: Option<&Gradient>, change: impl FnOnce(Option<&mut Sum>) -> Result<T>) -> Result<T> {
    match gradient {
        Some(gradient) => gradient.update(|sum| change(Some(sum))),
        None => change(None),
    }
}

/// Gradients are found by a parameter's identity, so a view or a function of one would silently get none.
pub fn refuse_derived<'a>(weights: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
    match weights.into_iter().find(|weight| weight.track_op() && !weight.is_variable()) {
        Some(weight) => bail!("the weight {weight:?} is computed from a parameter: give it as the VarBuilder gave it"),
        None => Ok(()),
    }
}
