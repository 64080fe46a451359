//! The cross-entropy loss over scored positions.

use candle_core::{D, DType, Device, Result, Tensor, bail};
use girandole_runtime::{Context, Loss};
use rayon::prelude::*;

use super::forms::{can_fuse, extent, on_cpu, place, widen};
use crate::kernels::{rows_per_task, softmax, vectorized, with_values};

/// The label of a position that is not scored.
pub const IGNORED: i64 = -100;

/// Cross-entropy, summed in at least f32, and weighted by the number of scored positions.
#[derive(Clone, Copy, Debug, Default)]
pub struct CrossEntropy {
    composed: bool,
}

impl CrossEntropy {
    /// The loss, in its fastest form.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs the composed form even where the fused one could run.
    #[must_use]
    pub fn force_composed(self, composed: bool) -> Self {
        Self { composed }
    }

    /// Scores `logits` of `[rows, .., classes]` against one label for each vector: a class, or [`IGNORED`].
    ///
    /// The labels are read on the host, which on a GPU waits for the device unless they are the batch's own.
    pub fn apply(&self, logits: &Tensor, labels: &Tensor, context: &Context) -> Result<Loss> {
        let (_, length, classes) = extent(logits)?;
        if labels.dims() != &logits.dims()[..logits.rank() - 1] {
            bail!("labels of {:?} do not fit logits of {:?}", labels.dims(), logits.dims());
        }
        let class = |(at, label): (usize, i64)| match usize::try_from(label) {
            Ok(class) if class < classes => Ok(Some(class)),
            _ if label == IGNORED => Ok(None),
            _ => bail!(
                "the label {label} is neither one of the {classes} classes nor {IGNORED}, {}",
                place(at, length, context)
            ),
        };
        let labels = context.to_host(labels)?.flatten_all()?.to_dtype(DType::I64)?.to_vec1::<i64>()?;
        let targets = labels.into_iter().enumerate().map(class).collect::<Result<Vec<_>>>()?;
        let sum = match self.composed || !can_fuse(logits) {
            true => composed(&logits.reshape((targets.len(), classes))?, &targets)?,
            false => fused(logits, &targets, classes, context)?,
        };
        Loss::new(sum, targets.iter().flatten().count() as f64)
    }
}

fn fused(logits: &Tensor, targets: &[Option<usize>], classes: usize, context: &Context) -> Result<Tensor> {
    let (mut slopes, task) = (with_values(logits, <[f32]>::to_vec)?, rows_per_task(classes));
    let of_task = |(vectors, targets): (&mut [f32], &[Option<usize>])| {
        let mut loss = 0.0;
        vectorized!(for (vector, target) in vectors.chunks_exact_mut(classes).zip(targets) {
            let Some(target) = *target else {
                vector.fill(0.0);
                continue;
            };
            let chosen = vector[target];
            let (shift, total) = softmax(vector, 1.0);
            loss += f64::from(shift - chosen + total.ln());
            vector[target] -= 1.0;
        });
        loss
    };
    let losses: Vec<f64> = slopes.par_chunks_mut(task * classes).zip(targets.par_chunks(task)).map(of_task).collect();
    let shape = logits.shape().clone();
    context.attach(logits, on_cpu(vec![losses.iter().sum::<f64>() as f32], ()), false, move |gradient, _| {
        let (slopes, factor) = (Tensor::from_vec(slopes, shape, &Device::Cpu)?, gradient.to_scalar::<f32>()?);
        if factor == 1.0 { Ok(slopes) } else { slopes * f64::from(factor) }.map(Some)
    })
}

fn composed(logits: &Tensor, targets: &[Option<usize>]) -> Result<Tensor> {
    let (logits, device) = (widen(logits)?, logits.device());
    let classes = Tensor::from_iter(targets.iter().map(|target| target.unwrap_or(0) as u32), device)?;
    let scored = Tensor::from_iter(targets.iter().map(|target| u8::from(target.is_some())), device)?;
    let shifted = logits.broadcast_sub(&logits.detach().max_keepdim(D::Minus1)?)?;
    let losses = (shifted.exp()?.sum(1)?.log()? - shifted.gather(&classes.unsqueeze(1)?, 1)?.squeeze(1)?)?;
    scored.where_cond(&losses, &losses.zeros_like()?)?.sum_all()
}
