//! The cross-entropy loss over scored positions.

use candle_core::{DType, Result, Shape, Storage, Tensor, bail};
use girandole_kernels::{Buffer, NONE};
use girandole_runtime::operation::Call;
use girandole_runtime::{Context, Loss};

use super::IGNORED;

/// Cross-entropy, summed in at least f32, and weighted by the number of scored positions.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct CrossEntropy;

impl CrossEntropy {
    /// The loss, on the fastest kernels.
    pub fn new() -> Self {
        Self
    }

    /// Scores `logits` of `[rows, .., classes]` against one label for each vector: a class, or [`IGNORED`].
    ///
    /// The labels are read on the host, which on a GPU waits for the device unless they are the batch's own.
    pub fn apply(&self, logits: &Tensor, labels: &Tensor, context: &Context) -> Result<Loss> {
        let (call, values) = (Call::on(logits, context)?, Buffer::of(logits)?);
        let targets = read_targets(labels, logits, values.width(), &call)?;
        let (sum, slopes) = call.kernels.cross_entropy(values, &targets)?;
        let (slopes, shape) = (context.save(slopes), logits.shape().clone());
        let sum = context.attach(logits, storage(&sum)?, false, move |factor, _| {
            let slopes = slopes.into_buffer().into_tensor(shape)?;
            let is_one = factor.device().is_cpu() && factor.to_dtype(DType::F64)?.to_scalar::<f64>()? == 1.0;
            if is_one { Ok(slopes) } else { slopes.broadcast_mul(&factor.to_dtype(slopes.dtype())?) }.map(Some)
        })?;
        Loss::new(sum, targets.iter().filter(|&&target| target != NONE).count() as f64)
    }
}

/// The class of each vector of `input`, or `NONE`.
pub(super) fn read_targets(labels: &Tensor, input: &Tensor, classes: usize, call: &Call) -> Result<Vec<u32>> {
    let tokens = &input.dims()[..input.rank() - 1];
    if labels.dims() != tokens {
        bail!("labels of {:?} do not fit logits of {:?}", labels.dims(), [tokens, &[classes]].concat());
    }
    let target = |(token, label): (usize, i64)| match u32::try_from(label) {
        Ok(class) if (class as usize) < classes => Ok(class),
        _ if label == IGNORED => Ok(NONE),
        _ => bail!(
            "the label {label} is neither one of the {classes} classes nor {IGNORED}, {}",
            call.describe_token(token)
        ),
    };
    let labels = call.context.to_host(labels)?.flatten_all()?.to_dtype(DType::I64)?.to_vec1::<i64>()?;
    labels.into_iter().enumerate().map(target).collect()
}

/// A new tensor, as `Context::attach` takes it.
pub(super) fn storage(sum: &Tensor) -> Result<(Storage, Shape)> {
    let (storage, layout) = sum.storage_and_layout();
    Ok((storage.try_clone(layout)?, sum.shape().clone()))
}
