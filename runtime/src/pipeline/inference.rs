//! Forward passes alone: evaluation and prediction.

use girandole_comm::Group;

use super::Pipeline;
use crate::batching::Splitter;
use crate::error::Result;
use crate::execution::Goal;
use crate::gather::gather;
use crate::model::{Activations, Batch, LossKind, LossNames, Metrics};

/// The loss and the metrics of some batches. Add evaluations with `+` to get that of all their rows.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// The sum of the losses, auxiliary ones included.
    pub sum: f64,
    /// Their total weight.
    pub weight: f64,
    /// Each metric and auxiliary loss, by name.
    pub metrics: Metrics,
}

impl Evaluation {
    /// The mean loss, or `None` if nothing was scored.
    pub fn loss(&self) -> Option<f64> {
        (self.weight > 0.0).then(|| self.sum / self.weight)
    }
}

impl std::ops::Add for Evaluation {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { sum: self.sum + other.sum, weight: self.weight + other.weight, metrics: self.metrics + other.metrics }
    }
}

impl Pipeline<'_> {
    fn inference_splitter(&self, batch: &dyn Batch) -> Result<Splitter> {
        self.fitter.as_ref().map_or(Ok(self.splitter.clone()), |fitter| fitter.for_inference(&self.splitter, batch))
    }

    /// The loss of a batch, on every rank, with layers told that they are not training.
    pub fn evaluate(&mut self, batch: &dyn Batch) -> Result<Evaluation> {
        self.or_abort("evaluating", |this| {
            let (splitter, settings) = (this.inference_splitter(batch)?, this.pass_settings(false));
            let split = splitter.split(this.model(), batch, 0)?;
            let scores = match this.model().loss_kind() {
                LossKind::WholeBatch => this.whole_batch_loss(batch, &[&split], settings)?.scores,
                _ => this.run(batch, &split, (Goal::Evaluate, settings), false)?.scores,
            };
            let names = LossNames::of_ranks(&gather(&this.comm, scores.names())?)?;
            let (sum, metrics) = names.report(&this.totals(&scores.lists(&names))?);
            Ok(Evaluation { sum, weight: names.weight, metrics })
        })
    }

    /// The last layer's output for each microbatch, in the order of the rows, on every rank.
    pub fn predict(&mut self, batch: &dyn Batch) -> Result<Vec<Activations>> {
        self.predict_with(batch, Ok)
    }

    /// [`predict`](Self::predict), with each output first cut down by `select` on the rank that computed it.
    pub fn predict_with(
        &mut self,
        batch: &dyn Batch,
        select: impl Fn(Activations) -> candle_core::Result<Activations>,
    ) -> Result<Vec<Activations>> {
        self.or_abort("predicting", |this| {
            let (split, settings) =
                (this.inference_splitter(batch)?.in_order(batch, 0, None)?, this.pass_settings(false));
            let own = this.run(batch, &split, (Goal::Predict(&select), settings), false)?.predictions;
            let (comm, world) = (&this.comm, Group::world(this.comm.world_size()));
            let counts: Vec<Vec<usize>> = gather(comm, &own.iter().map(|output| output.len()).collect::<Vec<_>>())?;
            let mut outputs = Vec::new();
            for (root, counts) in counts.iter().enumerate() {
                for (microbatch, &count) in counts.iter().enumerate() {
                    let share =
                        |index| comm.broadcast((root == comm.rank()).then(|| &own[microbatch][index]), root, &world);
                    outputs.push((0..count).map(share).collect::<Result<Activations, _>>()?);
                }
            }
            this.wait_for_device()?;
            Ok(outputs)
        })
    }
}
