//! The whole batch against two parts of it.

use candle_core::Tensor;
use girandole_comm::Message;

use super::subject::{Sample, Subject, differing, distance, norm, sum_of_losses};
use crate::error::some_of;
use crate::{Error, Result};

/// What the order of f32 sums can change, as a share of a loss, and of a tensor's norm.
const LOSS_TOLERANCE: f64 = 1e-4;
const TOLERANCE: f64 = 2e-3;

const IF_MEANT: &str = "If that is meant, as with BatchNorm or a balance loss, use GradientCheck::allow_mixed_rows";

const MEAN: &str = "The loss must be a sum over the rows, with their count as its weight, and not a mean";

pub(super) fn check(subject: &Subject, allows_mixed_rows: bool) -> Result<()> {
    let rows = subject.batch.rows();
    if rows < 2 {
        return Ok(());
    }
    // Parts of different sizes show more, but BatchNorm needs two rows.
    let cut = if rows < 4 { 1 } else { (rows / 4).max(2) };
    let samples = [subject.whole()?, subject.sample(0..cut)?, subject.sample(cut..rows)?];
    let refusal = |layer, what: String| {
        let split = format!("when {rows} rows are split into {cut} and {}", rows - cut);
        Err(Error::DependsOnSplit {
            layer,
            reason: format!("training would depend on the microbatches: {split}, {what}"),
        })
    };
    if is_a_mean(subject, &samples, cut)? {
        return refusal(None, format!("their losses do not add up. {MEAN}"));
    }
    if allows_mixed_rows {
        return Ok(());
    }
    let [whole, first, second] = samples.each_ref().map(|sample| subject.gradients(0, &sample.input, sample));
    let (whole, first, second) = match (whole?, first, second) {
        (whole, Ok(first), Ok(second)) => (whole, first, second),
        (_, Err(cause), _) | (.., Err(cause)) => return refusal(None, format!("a part fails: {cause}. {IF_MEANT}")),
    };

    let (mean, weight) = (whole.loss / whole.weight, first.weight + second.weight);
    let mean_of_parts = (first.loss + second.loss) / weight;
    let mut of_parts = first.of_parameters;
    for (name, sum) in &mut of_parts {
        *sum = ((&*sum + &second.of_parameters[name])? * (whole.weight / weight))?;
    }
    let names = differing(subject, &of_parts, &whole.of_parameters, TOLERANCE)?;
    // The parts' losses may have opposite signs, and cancel.
    let is_same_loss = (mean - mean_of_parts).abs() <= LOSS_TOLERANCE * (first.loss.abs() + second.loss.abs()) / weight;
    let (is_same, mixing) = (is_same_loss && names.is_empty(), first_to_mix_rows(subject, &samples)?);
    // An auxiliary loss may be too small a part of the whole to show there.
    if is_same && !matches!(mixing, Some((_, Mixed::AuxiliaryLoss))) {
        return Ok(());
    }

    let effect = match is_same_loss {
        true if is_same => "the loss changes a little".into(),
        true => format!("the gradient of {} changes", some_of(&names)),
        false => format!("the loss goes from {mean:.6} to {mean_of_parts:.6}"),
    };
    let cause = match mixing.map(|(layer, what)| (subject.describe(layer), what)) {
        Some((layer, Mixed::Output)) => format!(
            "The output of {layer} depends on the other rows. Use group_norm or layer_norm of girandole::models::nn for \
             a norm, and Context::row for a row's place"
        ),
        Some((layer, Mixed::AuxiliaryLoss)) => format!("An auxiliary loss of {layer} depends on the other rows"),
        None if is_same_loss => "A backward pass depends on the other rows".into(),
        None => MEAN.into(),
    };
    refusal(mixing.map(|(layer, _)| layer), format!("{effect}. {cause}. {IF_MEANT}"))
}

/// Whether the loss of the whole batch's output is the mean of its parts' losses, and not their sum. That can be told
/// only if the output's first dimension has the rows.
fn is_a_mean(subject: &Subject, samples: &[Sample; 3], cut: usize) -> Result<bool> {
    let (start, rows) = (subject.layer_count(), subject.batch.rows());
    let Some(output) = subject.inputs(&samples[0])?.into_iter().nth(start) else { return Ok(false) };
    if !output.tensors.iter().flatten().all(|tensor| tensor.dims().first() == Some(&rows)) {
        return Ok(false);
    }
    let loss = |(first, count): (usize, usize), sample| {
        let part = output.tensors.iter().flatten().map(|tensor| tensor.narrow(0, first, count).map(Some));
        subject.loss(start, &Message::new(part.collect::<candle_core::Result<_>>()?), sample)
    };
    // A part's labels may have less padding than the output.
    let (Ok(first), Ok(second)) = (loss((0, cut), &samples[1]), loss((cut, rows - cut), &samples[2])) else {
        return Ok(false);
    };
    let (whole, mean) =
        (loss((0, rows), &samples[0])?, (cut as f64 * first + (rows - cut) as f64 * second) / rows as f64);
    let is_near = |other: f64| (whole - other).abs() <= LOSS_TOLERANCE * (first.abs() + second.abs());
    Ok(is_near(mean) && !is_near(first + second))
}

#[derive(Clone, Copy)]
enum Mixed {
    Output,
    AuxiliaryLoss,
}

/// The first layer whose output or auxiliary losses differ between the whole and the parts, and which of those it is.
fn first_to_mix_rows(subject: &Subject, samples: &[Sample; 3]) -> Result<Option<(usize, Mixed)>> {
    let mut inputs = samples.each_ref().map(|sample| Message::new(sample.input.tensors.clone()));
    for layer in 0..subject.starts() - 1 {
        let [whole, first, second] = [0, 1, 2].map(|at| subject.run_one(layer, &inputs[at], &samples[at]));
        let (whole, first, second) = (whole?, first?, second?);
        inputs = [whole.message(), first.message(), second.message()];
        for ((whole, first), second) in whole.output.iter().zip(&*first.output).zip(&*second.output) {
            if differs(whole, [first, second])? {
                return Ok(Some((layer, Mixed::Output)));
            }
        }
        let [whole, first, second] = [sum_of_losses(&whole)?, sum_of_losses(&first)?, sum_of_losses(&second)?];
        if (whole - first - second).abs() > LOSS_TOLERANCE * (first.abs() + second.abs()) {
            return Ok(Some((layer, Mixed::AuxiliaryLoss)));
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
