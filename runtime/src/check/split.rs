//! The whole batch against parts of it.

use std::ops::Range;

use crate::execution::Boundary;
use candle_core::Tensor;

use super::subject::{Sample, Subject, differing, distance, norm, sum_of_losses};
use crate::error::{Error, Result, some_of};
use crate::model::{LossKind, groups};

/// What the order of f32 sums can change, as a share of a loss, and of a tensor's norm.
const LOSS_TOLERANCE: f64 = 1e-4;
const TOLERANCE: f64 = 2e-3;

const IF_MEANT: &str = "If that is meant, as with BatchNorm or a balance loss, use GradientCheck::allow_mixed_rows";

const MEAN: &str = "The loss must be a sum over the rows, with their count as its weight, and not a mean";

pub(super) fn check(subject: &Subject, allows_mixed_rows: bool) -> Result<()> {
    let (groups, rows) = (groups(subject.batch), subject.batch.rows());
    if groups.len() < 2 {
        return Ok(());
    }
    // Parts of different sizes show more, but BatchNorm needs two rows.
    let cut = groups[if groups.len() < 4 { 1 } else { (groups.len() / 4).max(2) }].start;
    compare(subject, &[0..cut, cut..rows], allows_mixed_rows)?;

    // Only a row that has less padding alone shows what depends on the padding.
    let size = |group: &Range<usize>| {
        Ok(subject.batch.inputs(group.clone())?.iter().map(Tensor::elem_count).sum::<usize>() / group.len())
    };
    let sizes = groups.iter().map(size).collect::<Result<Vec<_>>>()?;
    let shortest = (0..groups.len()).min_by_key(|&group| sizes[group]).unwrap_or(0);
    if allows_mixed_rows || sizes.iter().all(|&size| size == sizes[0]) {
        return Ok(());
    }
    let alone = groups[shortest].clone();
    let parts: Vec<_> =
        [0..alone.start, alone.clone(), alone.end..rows].into_iter().filter(|part| !part.is_empty()).collect();
    compare(subject, &parts, false)
}

/// `ranges` cover the batch, in order.
fn compare(subject: &Subject, ranges: &[Range<usize>], allows_mixed_rows: bool) -> Result<()> {
    let (all, parts) = (subject.whole()?, ranges.iter().map(|rows| subject.sample(rows.clone())));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    let refusal = |layer, what: String| {
        let sizes = ranges.iter().map(|rows| rows.len().to_string()).collect::<Vec<_>>().join(" and ");
        let split = format!("when {} rows are split into {sizes}", subject.batch.rows());
        Err(Error::DependsOnSplit {
            layer,
            reason: format!("training would depend on the microbatches: {split}, {what}"),
        })
    };
    let is_per_row = matches!(subject.local_layers.model.loss_kind(), LossKind::PerRow | LossKind::PlainSum);
    if is_per_row && is_a_mean(subject, &all, &parts, ranges)? {
        return refusal(None, format!("their losses do not add up. {MEAN}"));
    }
    if allows_mixed_rows {
        return Ok(());
    }
    if !is_per_row {
        let Some(mixing) = first_to_mix_rows(subject, &all, &parts)? else { return Ok(()) };
        return refusal(Some(mixing.0), format!("a layer's result changes. {}. {IF_MEANT}", blame(subject, mixing)));
    }
    let whole = subject.gradients(0, &all.input, &all)?;
    let found = match parts.iter().map(|part| subject.gradients(0, &part.input, part)).collect::<Result<Vec<_>>>() {
        Ok(found) => found,
        Err(cause) => return refusal(None, format!("a part fails: {cause}. {IF_MEANT}")),
    };

    let (mean, weight) = (whole.loss / whole.weight, found.iter().map(|part| part.weight).sum::<f64>());
    let mean_of_parts = found.iter().map(|part| part.loss).sum::<f64>() / weight;
    let mut of_parts = found[0].of_parameters.clone();
    for (name, sum) in &mut of_parts {
        let total = found[1..].iter().try_fold(sum.clone(), |total, part| total + &part.of_parameters[name])?;
        *sum = (total * (whole.weight / weight))?;
    }
    let names = differing(subject, &of_parts, &whole.of_parameters, TOLERANCE)?;
    // The parts' losses may have opposite signs, and cancel.
    let scale = found.iter().map(|part| part.loss.abs()).sum::<f64>() / weight;
    let is_same_loss = (mean - mean_of_parts).abs() <= LOSS_TOLERANCE * scale;
    let (is_same, mixing) = (is_same_loss && names.is_empty(), first_to_mix_rows(subject, &all, &parts)?);
    // An auxiliary loss may be too small a part of the whole to show there.
    if is_same && !matches!(mixing, Some((_, Mixed::AuxiliaryLoss))) {
        return Ok(());
    }

    let effect = match is_same_loss {
        true if is_same => "the loss changes a little".into(),
        true => format!("the gradient of {} changes", some_of(&names)),
        false => format!("the loss goes from {mean:.6} to {mean_of_parts:.6}"),
    };
    let cause = match mixing {
        Some(mixing) => blame(subject, mixing),
        None if is_same_loss => "A backward pass depends on the other rows".into(),
        None => format!("{MEAN}. One that compares rows needs Model::loss_kind, or Batch::group"),
    };
    refusal(mixing.map(|(layer, _)| layer), format!("{effect}. {cause}. {IF_MEANT}"))
}

fn blame(subject: &Subject, (layer, what): (usize, Mixed)) -> String {
    let layer = subject.describe(layer);
    match what {
        Mixed::Output => format!(
            "The output of {layer} depends on the other rows, or on the padding. Use group_norm or layer_norm of \
             girandole::models::nn for a norm, and Context::row for a row's place"
        ),
        Mixed::AuxiliaryLoss => format!("An auxiliary loss of {layer} depends on the other rows"),
    }
}

/// Whether the loss of the whole batch's output is the mean of its parts' losses, and not their sum. That can be told
/// only if the output's first dimension has the rows.
fn is_a_mean(subject: &Subject, all: &Sample, parts: &[Sample], ranges: &[Range<usize>]) -> Result<bool> {
    let (start, rows) = (subject.layer_count(), subject.batch.rows());
    let Some(output) = subject.inputs(all)?.into_iter().nth(start) else { return Ok(false) };
    if !output.tensors.iter().all(|tensor| tensor.dims().first() == Some(&rows)) {
        return Ok(false);
    }
    let loss = |(range, sample): (&Range<usize>, &Sample)| {
        let part = output.tensors.iter().map(|tensor| tensor.narrow(0, range.start, range.len()));
        subject.loss(start, &Boundary::constant(&part.collect::<candle_core::Result<Vec<_>>>()?), sample)
    };
    // A part's labels may have less padding than the output.
    let Ok(losses) = ranges.iter().zip(parts).map(loss).collect::<Result<Vec<_>>>() else { return Ok(false) };
    let mean = losses.iter().zip(ranges).map(|(loss, range)| loss * range.len() as f64).sum::<f64>() / rows as f64;
    let (whole, scale) = (loss((&(0..rows), all))?, losses.iter().map(|loss| loss.abs()).sum::<f64>());
    let is_near = |other: f64| (whole - other).abs() <= LOSS_TOLERANCE * scale;
    Ok(is_near(mean) && !is_near(losses.iter().sum()))
}

#[derive(Clone, Copy)]
enum Mixed {
    Output,
    AuxiliaryLoss,
}

/// The first layer whose output or auxiliary losses differ between the whole and the parts, and which of those it is.
fn first_to_mix_rows(subject: &Subject, all: &Sample, parts: &[Sample]) -> Result<Option<(usize, Mixed)>> {
    let samples: Vec<_> = [all].into_iter().chain(parts).collect();
    let mut inputs: Vec<_> = samples.iter().map(|sample| sample.input.clone()).collect();
    for layer in 0..subject.starts() - 1 {
        let passes = inputs.iter().zip(&samples).map(|(input, sample)| subject.run_one(layer, input, sample));
        let passes = passes.collect::<Result<Vec<_>>>()?;
        inputs = passes.iter().map(|pass| pass.boundary()).collect();
        for (index, whole) in passes[0].output.iter().enumerate() {
            let parts: Option<Vec<_>> = passes[1..].iter().map(|part| part.output.get(index)).collect();
            if parts.map_or(Ok(false), |parts| differs(whole, &parts))? {
                return Ok(Some((layer, Mixed::Output)));
            }
        }
        let losses = passes.iter().map(sum_of_losses).collect::<Result<Vec<_>>>()?;
        let scale: f64 = losses[1..].iter().map(|loss| loss.abs()).sum();
        if (losses[0] - losses[1..].iter().sum::<f64>()).abs() > LOSS_TOLERANCE * scale {
            return Ok(Some((layer, Mixed::AuxiliaryLoss)));
        }
    }
    Ok(None)
}

/// Whether the parts can be lined up with the whole, and then differ from it. A tensor's rows may lie along any
/// dimension, and a part may have less padding.
fn differs(whole: &Tensor, parts: &[&Tensor]) -> Result<bool> {
    let fits =
        |part: &&Tensor| part.rank() == whole.rank() && part.dims().iter().zip(whole.dims()).all(|(a, b)| a <= b);
    if !parts.iter().all(fits) {
        return Ok(false);
    }
    let is_far = |found: &Tensor, expected: &Tensor| -> Result<bool> {
        let size = norm(expected)?;
        Ok(distance(found, expected)? > if size.is_finite() { TOLERANCE * size } else { 0.0 })
    };
    let Some(along) =
        (0..whole.rank()).find(|&dim| parts.iter().map(|part| part.dims()[dim]).sum::<usize>() == whole.dims()[dim])
    else {
        // It has no rows. It may be the same for all, or a sum over them.
        let is_alike = parts.iter().all(|part| part.shape() == whole.shape());
        return Ok(is_alike
            && is_far(parts[0], whole)?
            && is_far(&parts[1..].iter().try_fold(parts[0].clone(), |sum, &part| sum + part)?, whole)?);
    };
    let mut offset = 0;
    for part in parts {
        let mut dims = part.dims().iter().enumerate();
        let same_rows = dims.try_fold(whole.detach(), |rest, (dim, &size)| {
            rest.narrow(dim, if dim == along { offset } else { 0 }, size)
        })?;
        if is_far(part, &same_rows)? {
            return Ok(true);
        }
        offset += part.dims()[along];
    }
    Ok(false)
}
