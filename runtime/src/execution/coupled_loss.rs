//! Tells a loss that couples rows, which would train on another objective in microbatches.

use candle_core::{DType, Result, Tensor, bail};

use crate::error::catching;
use crate::model::{Activations, Loss, MicrobatchRows, join};

/// What the order of f32 sums can change, as a share of the losses.
const TOLERANCE: f64 = 1e-3;

/// Compares the loss of the first group of rows twice over, and beside the second group, with their losses alone.
/// It says nothing of a loss that is random, or that fails on those rows, or of tensors that do not start with the rows.
pub(super) fn refuse_coupling(
    rows: &MicrobatchRows,
    [output, labels]: [&Activations; 2],
    loss: impl Fn(&MicrobatchRows, &Activations, &Activations) -> Result<Loss>,
) -> Result<()> {
    let (spans, places) = (rows.spans(), Vec::from_iter(0..rows.spans().len()));
    let groups: Vec<_> = places.chunk_by(|&a, &b| spans[a].group == spans[b].group).take(2).collect();
    let tokens: Vec<_> = rows.unpadded().iter().flat_map(|rows| rows.spans()).map(|(_, tokens)| tokens).collect();
    let row_of = |tensor: &Tensor, place: usize| {
        let part = match tensor.dim(0)? {
            size if size == spans.len() => place..place + 1,
            size if tokens.last().is_some_and(|last| last.end == size) => tokens[place].clone(),
            _ => bail!("its first dimension is not the rows"),
        };
        let row = tensor.detach().narrow(0, part.start, part.len())?;
        // A sum in 16 bits depends on its length.
        if row.dtype() == DType::BF16 { row.to_dtype(DType::F32) } else { Ok(row) }
    };
    let score = |groups: &[&[usize]]| {
        let places = groups.concat();
        let take = |all: &Activations| {
            join(&places.iter().map(|&place| all.map(|tensor| row_of(tensor, place))).collect::<Result<Vec<_>>>()?)
        };
        let found = catching(|| loss(&rows.select(groups), &take(output)?, &take(labels)?)).ok()?;
        Some((found.sum.flatten_all().ok()?.to_dtype(DType::F64).ok()?.to_vec1::<f64>().ok()?[0], found.weight))
    };
    let Some(first) = score(&groups[..1]).filter(|&first| score(&groups[..1]) == Some(first)) else { return Ok(()) };
    for other in &groups {
        let Some((second, (sum, weight))) = score(&[other]).zip(score(&[groups[0], other])) else { continue };
        let (together, weights) = (sum / weight, first.1 + second.1);
        let apart = (first.0 + second.0) / weights;
        if (together - apart).abs() > TOLERANCE * (first.0.abs() + second.0.abs()) / weights + 1e-6 {
            bail!(
                "it couples rows, so microbatches would train on another objective: the mean loss of two rows is \
                 {together:.4} together, but {apart:.4} apart. If it compares all the rows of a batch, as a contrastive \
                 loss does, return LossKind::WholeBatch from Model::loss_kind. If it compares only some, give those one \
                 Batch::group. If it is a mean, give the sum. To train on it as it is, return LossKind::PerMicrobatch"
            );
        }
    }
    Ok(())
}
