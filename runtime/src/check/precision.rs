//! Gradients in bf16 against those in f32.

use crate::execution::Boundary;

use super::subject::{Subject, differing, distance, norm, widen};
use super::wrong_gradient;
use crate::error::Result;
use crate::model::Role;

/// Rounding each value to 8 bits costs a few percent. A long sum in 16 bits stops growing, and loses far more.
const TOLERANCE: f64 = 0.1;

const ADVICE: &str = "candle adds up in 16 bits, in a sum and in the gradient of whatever is broadcast or looked up, such \
                      as a bias. Use the layers of girandole::models::nn, such as linear, conv2d and embedding, and its \
                      ops::broadcast_add, broadcast_mul and softmax, or compute that part in f32. Rounding can \
                      also change which element is a maximum, which matters less with more rows";

/// It leaves `wide` with the rounded weights of `bf16`.
pub(super) fn check(bf16: &Subject, wide: &Subject) -> Result<()> {
    for (name, parameter) in &wide.local_layers.parameters.by_name {
        if let Some(rounded) = bf16.local_layers.parameters.by_name.get(name).filter(|_| parameter.role != Role::Base) {
            parameter.master.variable().set(&rounded.whole().detach().to_dtype(parameter.master.dtype())?)?;
            parameter.refresh()?;
        }
    }
    let (sample, wide_sample) = (bf16.whole()?, wide.whole()?);
    let (found, expected) = (bf16.all_gradients(&sample)?, wide.all_gradients(&wide_sample)?);
    let wrong = differing(wide, &found.of_parameters, &expected.of_parameters, TOLERANCE)?;
    if wrong.is_empty() {
        return Ok(());
    }

    let mut at_fault = 0;
    for (start, input) in bf16.inputs(&sample)?.iter().enumerate().rev() {
        let tensors = input.tensors.iter().map(widen).collect::<candle_core::Result<_>>()?;
        let widened = Boundary { tensors, ..input.clone() };
        let (found, expected) =
            (bf16.gradients(start, input, &sample)?, wide.gradients(start, &widened, &wide_sample)?);
        let mut is_wrong = bf16.names_in(start).any(|name| wrong.contains(name));
        for ((_, found), (_, expected)) in found.of_inputs.iter().zip(&expected.of_inputs) {
            is_wrong |= distance(found, expected)? > TOLERANCE * norm(expected)?;
        }
        if is_wrong {
            at_fault = start;
            break;
        }
    }
    let fault = format!("The fault is in {}. {ADVICE}", bf16.describe(at_fault));
    Err(wrong_gradient(wrong, "that in f32 by more than a tenth, in bf16,", &fault))
}
