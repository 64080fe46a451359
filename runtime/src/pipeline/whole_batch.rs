//! A loss over the outputs of the whole batch, with the memory of microbatches.
//!
//! ```text
//! forward passes that keep only outputs -> the loss, and each output's gradient -> the usual plan, from those gradients
//! ```
//!
//! Dropout has no state, so the plan's forward passes give the same outputs again.

use candle_core::{Device, Tensor};
use girandole_schedules::StageId;

use super::Pipeline;
use crate::batching::BatchSplit;
use crate::device::upload;
use crate::error::{Error, Result, within};
use crate::execution::{Boundary, BoundaryGradients, Goal, PassInput};
use crate::gather::gather;
use crate::model::{Activations, Batch, LossSums, MicrobatchRows, PassSettings, join};

/// It is empty but on the last stage's ranks.
#[derive(Default)]
pub(super) struct WholeBatchLoss {
    /// Only the first replica has any, so that they count once.
    pub scores: LossSums,
    /// Of the outputs of all rows, in their order.
    gradients: BoundaryGradients,
}

impl WholeBatchLoss {
    pub fn gradients_of(&self, rows: &MicrobatchRows) -> candle_core::Result<BoundaryGradients> {
        self.gradients.iter().map(|all| all.as_ref().map(|all| take_rows(all, rows.rows())).transpose()).collect()
    }
}

fn take_rows(tensor: &Tensor, rows: impl Iterator<Item = usize>) -> candle_core::Result<Tensor> {
    let rows = Tensor::from_iter(rows.map(|row| row as u32), &Device::Cpu)?;
    tensor.contiguous()?.index_select(&upload("the rows", &rows, tensor.device())?, 0)
}

fn join_outputs(parts: &[Activations]) -> Result<Activations> {
    Ok(join(parts)
        .map_err(|cause| within("a loss over the whole batch needs outputs of one shape, with no padding", cause))?)
}

impl Pipeline<'_> {
    /// `splits` have all of this replica's rows. All ranks call this together.
    pub(super) fn whole_batch_loss(
        &mut self,
        batch: &dyn Batch,
        splits: &[&BatchSplit],
        settings: PassSettings,
    ) -> Result<WholeBatchLoss> {
        let buffers = self.local_layers.parameters.snapshot_buffers(None)?;
        let (mut rows, mut outputs) = (Vec::new(), Vec::new());
        for split in splits {
            let own = self.run(batch, split, (Goal::Predict(&Ok), settings), false)?.predictions;
            for (output, microbatch) in own.into_iter().zip(&split.microbatches) {
                let count = microbatch.rows().len();
                if let Some(odd) = output.iter().find(|tensor| tensor.dims().first() != Some(&count)) {
                    return Err(Error::Invalid(format!(
                        "a loss over the whole batch needs outputs that start with the rows, but {count} rows gave {:?}",
                        odd.dims()
                    )));
                }
                rows.extend(microbatch.rows());
                outputs.push(output);
            }
        }
        buffers.restore()?;
        let Some(output) = self.gather_outputs(&rows, join_outputs(&outputs)?)? else {
            return Ok(WholeBatchLoss::default());
        };
        drop(outputs);

        let wants_gradient = output.iter().map(|tensor| settings.training && tensor.dtype().is_float()).collect();
        let (boundary, rows) = (
            Boundary { tensors: output.to_vec(), wants_gradient },
            MicrobatchRows::new(batch, 0..batch.rows(), 0, None),
        );
        let (labels, end) = (rows.labels(batch)?, self.layout.parts().count());
        let input = PassInput { boundary: &boundary, labels: Some(&labels), rows: &rows, batch: None };
        let pass = self.local_layers.forward(
            end..end,
            input,
            PassSettings { needs_gradients: settings.training, ..settings },
        )?;
        let mut loss = WholeBatchLoss::default();
        if self.mesh.replica == 0 {
            loss.scores.add(pass.loss.as_ref(), &pass.terms)?;
        }
        if settings.training {
            loss.gradients = self.local_layers.backward(pass, &[], false)?.0;
        }
        Ok(loss)
    }

    /// The outputs of all replicas in the order of the rows, if there are any and this rank has the last stage.
    fn gather_outputs(&self, rows: &[usize], own: Activations) -> Result<Option<Activations>> {
        let ranks: Vec<(Vec<usize>, usize)> = gather(&self.comm, &(rows, own.len()))?;
        let (placement, replicas) = (self.layout.placement(), self.mesh.own_replicas());
        if placement.rank_of(StageId(placement.stages() - 1)) != self.mesh.rank {
            return Ok(None);
        }
        let (mut parts, mut order) = (Vec::new(), Vec::<usize>::new());
        for &root in replicas.ranks().iter().filter(|&&root| !ranks[root].0.is_empty()) {
            let share =
                |index: usize| self.comm.broadcast((root == self.comm.rank()).then(|| &own[index]), root, &replicas);
            parts.push((0..ranks[root].1).map(share).collect::<Result<Activations, _>>()?);
            order.extend(&ranks[root].0);
        }
        let mut places: Vec<_> = (0..order.len()).collect();
        places.sort_by_key(|&place| order[place]);
        let in_order = join_outputs(&parts)?.map(|tensor| take_rows(tensor, places.iter().copied()))?;
        Ok((!order.is_empty()).then_some(in_order))
    }
}
