//! Losses and metrics on their way from layers to a report. Their sums stay on the device until the report is made.

use std::collections::BTreeMap;

use candle_core::{DType, Device, Result, Tensor, bail};
use serde::{Deserialize, Serialize};

use super::{Loss, Metric, Metrics};
use crate::device::upload;

/// An auxiliary loss or a metric, as one layer gave it for one microbatch.
pub(crate) struct Term {
    pub name: String,
    /// A scalar on the rank's device. That of a loss is part of the graph.
    pub sum: Tensor,
    pub kind: Kind,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Kind {
    Loss,
    Metric { weight: f64 },
}

impl Kind {
    fn add(&mut self, other: Self, name: &str) -> Result<()> {
        match (self, other) {
            (Self::Loss, Self::Loss) => {}
            (Self::Metric { weight }, Self::Metric { weight: more }) => *weight += more,
            _ => bail!("{name:?} names both an auxiliary loss and a metric: rename one"),
        }
        Ok(())
    }
}

impl Term {
    pub fn new(name: &str, values: &Tensor, kind: Kind, device: &Device) -> Result<Self> {
        let dtype = match (kind, values.dtype()) {
            (Kind::Metric { weight }, _) if !(weight.is_finite() && weight >= 0.0) => {
                bail!("the weight of the metric {name:?} must be finite and not negative, but it is {weight}")
            }
            (Kind::Loss, dtype) if !dtype.is_float() => bail!("the auxiliary loss {name:?} is {dtype:?}, not a float"),
            (Kind::Metric { .. }, _) | (_, DType::F64) => DType::F64,
            _ => DType::F32,
        };
        let values = values.to_dtype(dtype)?;
        let sum = match values.elem_count() {
            0 => Tensor::zeros((), dtype, values.device())?,
            1 => values.reshape(())?,
            _ => values.sum_all()?,
        };
        let sum = if sum.track_op() { sum.to_device(device)? } else { upload(name, &sum, device)? };
        Ok(Self { name: name.into(), sum, kind })
    }

    pub fn is_loss(&self) -> bool {
        matches!(self.kind, Kind::Loss)
    }
}

/// The scalar whose backward pass is that of `root` and of all the auxiliary losses.
pub(crate) fn with_auxiliary_losses(root: Option<Tensor>, terms: &[Term]) -> Result<Option<Tensor>> {
    let mut losses = terms.iter().map(|term| &term.sum).filter(|sum| sum.track_op());
    losses.try_fold(root, |root, sum| match root {
        Some(root) => Ok(Some((root.reshape(())?.to_dtype(sum.dtype())? + sum)?)),
        None => Ok(Some(sum.clone())),
    })
}

/// What one rank has scored of some microbatches.
#[derive(Default)]
pub(crate) struct LossSums {
    /// Detached sums of the model's own loss. Only the last stage has any.
    losses: Vec<Tensor>,
    names: LossNames,
    /// For each name, an f64 scalar.
    sums: BTreeMap<String, Tensor>,
}

/// The part of [`LossSums`] that is on the host, which ranks tell each other.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct LossNames {
    /// Of the model's loss.
    pub weight: f64,
    kinds: BTreeMap<String, Kind>,
}

impl LossSums {
    pub fn add(&mut self, loss: Option<&Loss>, terms: &[Term]) -> Result<()> {
        if let Some(Loss { sum, weight, .. }) = loss {
            self.losses.push(sum.detach());
            self.names.weight += weight;
        }
        for Term { name, sum, kind, .. } in terms {
            self.names.add(name, *kind)?;
            self.add_sum(name, sum.detach().to_dtype(DType::F64)?)?;
        }
        Ok(())
    }

    pub fn merge(&mut self, other: Self) -> Result<()> {
        self.losses.extend(other.losses);
        self.names.merge(&other.names)?;
        other.sums.into_iter().try_for_each(|(name, sum)| self.add_sum(&name, sum))
    }

    fn add_sum(&mut self, name: &str, sum: Tensor) -> Result<()> {
        let sum = self.sums.get(name).map_or(Ok(sum.clone()), |earlier| earlier + sum)?;
        self.sums.insert(name.into(), sum);
        Ok(())
    }

    pub fn names(&self) -> &LossNames {
        &self.names
    }

    /// This rank's terms of each total: the model's loss, and then each of `all` ranks' names.
    pub fn lists(&self, all: &LossNames) -> Vec<&[Tensor]> {
        let of_name = |name| self.sums.get(name).map_or(&[][..], std::slice::from_ref);
        std::iter::once(&self.losses[..]).chain(all.kinds.keys().map(of_name)).collect()
    }
}

impl LossNames {
    pub fn of_ranks<'a>(ranks: impl IntoIterator<Item = &'a Self>) -> Result<Self> {
        let mut all = Self::default();
        ranks.into_iter().try_for_each(|rank| all.merge(rank))?;
        Ok(all)
    }

    pub fn is_empty(&self) -> bool {
        self.kinds.is_empty()
    }

    fn merge(&mut self, other: &Self) -> Result<()> {
        self.weight += other.weight;
        other.kinds.iter().try_for_each(|(name, kind)| self.add(name, *kind))
    }

    fn add(&mut self, name: &str, kind: Kind) -> Result<()> {
        if let Some(earlier) = self.kinds.get_mut(name) {
            return earlier.add(kind, name);
        }
        self.kinds.insert(name.into(), kind);
        Ok(())
    }

    /// From the totals of [`LossSums::lists`]: the sum of all losses, and the metrics.
    pub fn report(&self, totals: &[f64]) -> (f64, Metrics) {
        let (mut loss, mut metrics) = (totals[0], Metrics::default());
        for ((name, kind), &sum) in self.kinds.iter().zip(&totals[1..]) {
            let weight = match *kind {
                Kind::Metric { weight } => weight,
                Kind::Loss => {
                    loss += sum;
                    self.weight
                }
            };
            metrics.include(name, Metric { sum, weight });
        }
        (loss, metrics)
    }
}
