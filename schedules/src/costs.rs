//! How long things take, in any one unit of time.

use crate::error::{Result, refuse};
use crate::{Action, ActionKind, Microbatch, limits};

/// The time that a layer, a stage or a rank spends on one microbatch. A full backward costs both gradients.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Cost {
    /// The forward.
    pub forward: f64,
    /// The gradient of the input.
    pub input_grad: f64,
    /// The gradients of the weights.
    pub weight_grad: f64,
}

impl Cost {
    /// A cost from its three parts.
    pub fn new(forward: f64, input_grad: f64, weight_grad: f64) -> Self {
        Self { forward, input_grad, weight_grad }
    }

    pub(crate) fn total(self) -> f64 {
        self.forward + self.input_grad + self.weight_grad
    }

    pub(crate) fn scaled(self, factor: f64) -> Self {
        Self::new(self.forward * factor, self.input_grad * factor, self.weight_grad * factor)
    }

    /// Of work that is done one after another.
    pub fn sum(costs: &[Self]) -> Self {
        let sum = |part: fn(&Self) -> f64| costs.iter().map(part).sum();
        Self::new(sum(|cost| cost.forward), sum(|cost| cost.input_grad), sum(|cost| cost.weight_grad))
    }
}

pub(crate) fn check_costs(costs: &[Cost], hop: f64) -> Result<()> {
    let mut times = costs.iter().flat_map(|cost| [cost.forward, cost.input_grad, cost.weight_grad]).chain([hop]);
    if let Some(time) = times.find(|time| !(0.0..=limits::COST).contains(time)) {
        refuse!("costs", "a cost must be a number from 0 to {:e}, not {time:?}", limits::COST);
    }
    Ok(())
}

/// The measured costs of a model's layers, for a microbatch of the mean size.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub(crate) layers: Vec<Cost>,
    pub(crate) hop: f64,
    /// Each layer's forward when no backward follows it.
    bare_forwards: Vec<f64>,
}

impl Profile {
    /// One cost for each layer, and the latency of a transfer between two ranks.
    pub fn new(layers: Vec<Cost>, hop: f64) -> Self {
        Self { bare_forwards: layers.iter().map(|cost| cost.forward).collect(), layers, hop }
    }

    /// For a last layer that takes its gradients in the forward: its time when no backward follows.
    #[must_use]
    pub fn bare_last_forward(mut self, time: f64) -> Self {
        self.bare_forwards.iter_mut().rev().take(1).for_each(|last| *last = time);
        self
    }

    /// A recomputed layer runs its forward again and then its whole backward, all in the input gradient.
    pub(crate) fn cost(&self, layer: usize, is_recomputed: bool) -> Cost {
        let cost = self.layers[layer];
        if is_recomputed { Cost::new(self.bare_forwards[layer], cost.total(), 0.0) } else { cost }
    }

    pub(crate) fn recomputing(&self, recomputed: &[bool]) -> Self {
        Self::new(recomputed.iter().enumerate().map(|(layer, &is)| self.cost(layer, is)).collect(), self.hop)
    }

    pub(crate) fn costs(&self, cuts: &[usize]) -> Costs {
        Costs::per_stage(cuts.windows(2).map(|cut| Cost::sum(&self.layers[cut[0]..cut[1]])).collect(), self.hop)
    }
}

/// All that the simulator needs to time a schedule.
#[derive(Clone, Debug, PartialEq)]
pub struct Costs {
    pub(crate) stages: Vec<Cost>,
    pub(crate) hop: f64,
    /// Rows of each microbatch; empty when they are all alike.
    sizes: Vec<usize>,
    /// The microbatch size, in rows, that costs and memory caps are given for.
    pub(crate) unit: f64,
}

impl Costs {
    /// One cost for each stage, and the latency of a transfer between two ranks, for microbatches of equal size.
    pub fn per_stage(stages: Vec<Cost>, hop: f64) -> Self {
        Self { stages, hop, sizes: Vec::new(), unit: 1.0 }
    }

    /// The same for microbatches of these sizes. The costs are those of the mean size, and compute is
    /// proportional to size.
    #[must_use]
    pub fn sizes(self, sizes: &[usize]) -> Self {
        let rows: f64 = sizes.iter().map(|&size| size as f64).sum();
        Self { sizes: sizes.to_vec(), unit: (rows / sizes.len().max(1) as f64).max(1.0), ..self }
    }

    /// The same for another batch. A short batch keeps the unit, so that its microbatches do not count as
    /// larger against the cap.
    pub(crate) fn for_batch(&self, sizes: &[usize]) -> Self {
        let costs = self.clone().sizes(sizes);
        Self { unit: costs.unit.max(self.unit), ..costs }
    }

    pub(crate) fn rows(&self, microbatch: Microbatch) -> usize {
        self.sizes.get(microbatch.0).copied().unwrap_or(1)
    }

    pub(crate) fn duration(&self, action: Action) -> f64 {
        let cost = self.stages[action.stage.0];
        let time = match action.kind {
            ActionKind::Forward => cost.forward,
            ActionKind::Backward => cost.input_grad + cost.weight_grad,
            ActionKind::InputGrad => cost.input_grad,
            ActionKind::WeightGrad => cost.weight_grad,
        };
        time * (self.rows(action.microbatch) as f64 / self.unit)
    }

    pub(crate) fn check(&self, stages: usize, microbatches: usize) -> Result<()> {
        if self.stages.len() != stages {
            refuse!("costs", "there are {} costs for {stages} stages", self.stages.len());
        }
        if !self.sizes.is_empty() && self.sizes.len() != microbatches {
            refuse!("microbatches", "there are {} sizes for {microbatches} microbatches", self.sizes.len());
        }
        limits::check_sizes(&self.sizes)?;
        check_costs(&self.stages, self.hop)
    }
}
