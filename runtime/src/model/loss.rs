//! A loss, and what it may depend on.

use candle_core::{DType, Result, Tensor, bail};

use super::Activations;

/// Which rows a term of [`Model::loss`](crate::Model::loss) depends on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LossKind {
    /// One row, or one [group](crate::Batch::group). The first step tries that, and refuses a loss that couples rows.
    #[default]
    PerRow,
    /// One position, so that long rows can be cut into [slices](crate::Layer::slicing).
    PerToken,
    /// The loss is [`Loss::of_rows`] of what the last layer gave, unchanged, which is checked. A head then takes its
    /// gradients with its loss, and need not compute its logits again. Rows can be cut into slices, and stages can
    /// share a last layer that is [per token](crate::Slicing::PerToken).
    PlainSum,
    /// All rows of a microbatch, on purpose. Training then depends on how the batch is split.
    PerMicrobatch,
    /// All rows of the batch, as in a contrastive loss. `loss` is called once, with all outputs and labels in the rows'
    /// order, so each output must have the rows as its first dimension and the same shape otherwise.
    ///
    /// A step takes one more forward pass, which keeps nothing but the outputs, and it has only one batch.
    WholeBatch,
}

/// A microbatch's loss, as a sum and the weight of that sum.
///
/// The runtime divides once, by the weight of the whole batch, so microbatches may differ in size.
#[derive(Clone, Debug)]
pub struct Loss {
    pub(crate) sum: Tensor,
    pub(crate) weight: f64,
    /// What [`Self::of_rows`] was given.
    pub(crate) rows: Option<Activations>,
}

impl Loss {
    /// `sum` has one element. `weight` is what the mean would divide by: the rows, or the scored tokens.
    pub fn new(sum: Tensor, weight: f64) -> Result<Self> {
        if sum.elem_count() != 1 {
            bail!("a loss must be summed to one number, but its shape is {:?}", sum.dims());
        }
        if !(weight.is_finite() && weight >= 0.0) {
            bail!("the weight of a loss must be finite and not negative, but it is {weight}");
        }
        Ok(Self { sum, weight, rows: None })
    }

    /// From two vectors: each row's summed loss, with its graph, and each row's weight, in f32 on the host.
    ///
    /// If [`Layer::run_with_loss`](crate::Layer::run_with_loss) returns this, [`Model::loss`](crate::Model::loss) gets
    /// the two as its output, and may compute any function of them.
    pub fn of_rows(rows: &Activations) -> Result<Self> {
        let [losses, weights] = &rows[..] else { bail!("expected losses and weights, but got {} tensors", rows.len()) };
        if losses.dims1()? != weights.dims1()? {
            bail!("there are {} losses of rows, but {} weights", losses.elem_count(), weights.elem_count());
        }
        let sum = if losses.elem_count() == 1 { losses.clone() } else { losses.sum_all()? };
        let weight = weights.to_dtype(DType::F32)?.to_vec1::<f32>()?.into_iter().map(f64::from).sum();
        Ok(Self { rows: Some(rows.clone()), ..Self::new(sum, weight)? })
    }

    /// The sum, with its graph.
    pub fn sum(&self) -> &Tensor {
        &self.sum
    }

    /// What the sum is to be divided by.
    pub fn weight(&self) -> f64 {
        self.weight
    }
}
