//! The whole batch against two parts of it.

use candle_core::Tensor;

use super::subject::{Sample, Subject, differing, distance, norm, sum_of_losses};
use crate::error::some_of;
use crate::{Error, Result};

/// What the order of f32 sums can change, as a share of a loss, and of a tensor's norm.
const LOSS_TOLERANCE: f64 = 1e-4;
const TOLERANCE: f64 = 2e-3;

const IF_MEANT: &str = "If that is meant, as with BatchNorm or a balance loss, use GradientCheck::allow_mixed_rows";

pub(super) fn check(subject: &Subject) -> Result<()> {
    let rows = subject.batch.rows();
    if rows < 2 {
        return Ok(());
    }
    // The parts differ in size where they can, or a mean of means would pass.
    let cut = (rows - 1).div_euclid(2).max(1);
    let samples = [subject.whole()?, subject.sample(0..cut)?, subject.sample(cut..rows)?];
    let [whole, first, second] = samples.each_ref().map(|sample| subject.gradients(0, &sample.input, sample));
    let (whole, first, second) = (whole?, first?, second?);

    let (mean, weight) = (whole.loss / whole.weight, first.weight + second.weight);
    let mean_of_parts = (first.loss + second.loss) / weight;
    let mut of_parts = first.of_parameters;
    for (name, sum) in &mut of_parts {
        *sum = ((&*sum + &second.of_parameters[name])? * (whole.weight / weight))?;
    }
    let names = differing(subject, &of_parts, &whole.of_parameters, TOLERANCE)?;
    // The parts' losses may have opposite signs, and cancel.
    let is_same_loss = (mean - mean_of_parts).abs() <= LOSS_TOLERANCE * (first.loss.abs() + second.loss.abs()) / weight;
    if is_same_loss && names.is_empty() {
        return Ok(());
    }

    let effect = match is_same_loss {
        true => format!("the gradient of {} changes", some_of(&names)),
        false => format!("the loss goes from {mean:.6} to {mean_of_parts:.6}"),
    };
    let effect = format!("when {rows} rows are split into {cut} and {}, {effect}", rows - cut);
    let (layer, cause) = match first_to_mix_rows(subject, &samples)? {
        Some((layer, what)) => {
            (Some(layer), format!("{what} of {} depends on the other rows", subject.describe(layer)))
        }
        None if is_same_loss => (None, "A backward pass depends on the other rows".into()),
        None => (None, "The loss must be a sum over the rows, with their count as its weight, and not a mean".into()),
    };
    let reason = format!(
        "training would depend on the microbatches: {effect}. {cause}. Use group_norm or layer_norm of \
         girandole::models::nn for a norm, and Context::row for a row's place. {IF_MEANT}"
    );
    Err(Error::DependsOnSplit { layer, reason })
}

/// The first layer whose output or auxiliary losses differ between the whole and the parts, and which of those it is.
fn first_to_mix_rows(subject: &Subject, samples: &[Sample; 3]) -> Result<Option<(usize, &'static str)>> {
    let inputs = samples.iter().map(|sample| subject.inputs(sample)).collect::<Result<Vec<_>>>()?;
    for layer in 0..inputs[0].len() - 1 {
        let [whole, first, second] = [0, 1, 2].map(|at| subject.run_one(layer, &inputs[at][layer], &samples[at]));
        let (whole, first, second) = (whole?, first?, second?);
        for ((whole, first), second) in whole.output.iter().zip(&*first.output).zip(&*second.output) {
            if differs(whole, [first, second])? {
                return Ok(Some((layer, "The output")));
            }
        }
        let [whole, first, second] = [sum_of_losses(&whole)?, sum_of_losses(&first)?, sum_of_losses(&second)?];
        if (whole - first - second).abs() > LOSS_TOLERANCE * (first.abs() + second.abs()) {
            return Ok(Some((layer, "An auxiliary loss")));
        }
    }
    Ok(None)
}

/// Whether the parts can be lined up with the whole, and then differ from it. A tensor's rows may lie along any
/// dimension, and a part may have less padding.
fn differs(whole: &Tensor, parts: [&Tensor; 2]) -> Result<bool> {
    let fits =
        |part: &&Tensor| part.rank() == whole.rank() && part.dims().iter().zip(whole.dims()).all(|(a, b)| a <= b);
    if !parts.iter().all(fits) {
        return Ok(false);
    }
    let is_far = |found: &Tensor, expected: &Tensor| -> Result<bool> {
        let size = norm(expected)?;
        Ok(distance(found, expected)? > if size.is_finite() { TOLERANCE * size } else { 0.0 })
    };
    let Some(along) = (0..whole.rank()).find(|&dim| parts[0].dims()[dim] + parts[1].dims()[dim] == whole.dims()[dim])
    else {
        // It has no rows. It may be the same for all, or a sum over them.
        let is_alike = parts.iter().all(|part| part.shape() == whole.shape());
        return Ok(is_alike && is_far(parts[0], whole)? && is_far(&(parts[0] + parts[1])?, whole)?);
    };
    for (part, offset) in parts.into_iter().zip([0, parts[0].dims()[along]]) {
        let mut dims = part.dims().iter().enumerate();
        let same_rows = dims.try_fold(whole.detach(), |rest, (dim, &size)| {
            rest.narrow(dim, if dim == along { offset } else { 0 }, size)
        })?;
        if is_far(part, &same_rows)? {
            return Ok(true);
        }
    }
    Ok(false)
}
