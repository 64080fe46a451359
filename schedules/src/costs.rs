//! How long things take, in any one unit of time.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::{Result, refuse};
use crate::{Action, ActionKind, Microbatch, Parts, limits};

/// The time that a layer, a stage or a rank spends on one microbatch. A full backward costs both gradients.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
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

pub(crate) fn check_costs(costs: &[Cost], hops: &[f64]) -> Result<()> {
    let mut times =
        costs.iter().flat_map(|cost| [cost.forward, cost.input_grad, cost.weight_grad]).chain(hops.iter().copied());
    if let Some(time) = times.find(|time| !(0.0..=limits::COST).contains(time)) {
        refuse!("costs", "a cost must be a number from 0 to {:e}, not {time:?}", limits::COST);
    }
    Ok(())
}

/// The costs of a model's [parts](Parts), for one microbatch on a rank of speed 1.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub(crate) layers: Vec<Cost>,
    /// The transfer of each part's output to another rank.
    pub(crate) hops: Vec<f64>,
    /// Each part's forward when no backward follows it.
    bare_forwards: Vec<f64>,
    /// What a stage that starts at each part spends beyond its parts' costs.
    restarts: Vec<f64>,
}

impl Profile {
    /// One cost for each part, and the time of any transfer between two ranks.
    pub fn new(layers: Vec<Cost>, hop: f64) -> Self {
        let (bare_forwards, count) = (layers.iter().map(|cost| cost.forward).collect(), layers.len());
        Self { bare_forwards, layers, hops: vec![hop; count], restarts: vec![0.0; count] }
    }

    /// Adds to each transfer the time that the bytes of that part's output take.
    #[must_use]
    pub fn transfers(mut self, times: impl IntoIterator<Item = f64>) -> Self {
        self.hops.iter_mut().zip(times).for_each(|(hop, time)| *hop += time);
        self
    }

    /// For a last layer that takes its gradients in the forward: its time when no backward follows.
    #[must_use]
    pub fn bare_last_forward(mut self, time: f64) -> Self {
        self.bare_forwards.iter_mut().rev().take(1).for_each(|last| *last = time);
        self
    }

    /// Turns the last layer into its [shares](Parts::shares). Each stage that has any spends `fixed` of its forward.
    #[must_use]
    pub fn sharing_last(mut self, fixed: f64) -> Self {
        let Some((whole, bare)) = self.layers.pop().zip(self.bare_forwards.pop()) else { return self };
        let (first, each, fixed) = (self.layers.len(), 1.0 / Parts::SHARES as f64, fixed.min(whole.forward));
        self.layers.extend([Cost { forward: whole.forward - fixed, ..whole }.scaled(each); Parts::SHARES]);
        self.layers[first].forward += fixed;
        self.bare_forwards.extend([bare * each; Parts::SHARES]);
        self.restarts.extend([fixed; Parts::SHARES - 1]);
        let input = self.hops[first.saturating_sub(1)];
        self.hops.splice(first.., (0..Parts::SHARES).rev().map(|left| input * left as f64 * each));
        self
    }

    /// A recomputed part runs its forward again and then its whole backward, all in the input gradient.
    pub(crate) fn cost(&self, part: usize, is_recomputed: bool) -> Cost {
        let cost = self.layers[part];
        if is_recomputed { Cost::new(self.bare_forwards[part], cost.total(), 0.0) } else { cost }
    }

    pub(crate) fn part_costs(&self, recomputed: &[bool]) -> Vec<Cost> {
        recomputed.iter().enumerate().map(|(part, &is)| self.cost(part, is)).collect()
    }

    pub(crate) fn of_stage(&self, parts: Range<usize>, recomputed: &[bool]) -> Cost {
        let restart = Cost::new(self.restarts[parts.start], 0.0, 0.0);
        parts.fold(restart, |sum, part| Cost::sum(&[sum, self.cost(part, recomputed[part])]))
    }

    /// `speeds` are those of the stages' ranks.
    pub(crate) fn times(&self, cuts: &[usize], recomputed: &[bool], speeds: &[f64]) -> Times {
        let of_stage = |(cut, speed): (&[usize], &f64)| self.of_stage(cut[0]..cut[1], recomputed).scaled(speed.recip());
        let stages = cuts.windows(2).zip(speeds).map(of_stage).collect();
        Times { stages, hops: cuts[1..].iter().map(|cut| self.hops[cut - 1]).collect() }
    }
}

/// What one microbatch takes on each stage, and from each stage to the next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Times {
    pub stages: Vec<Cost>,
    pub hops: Vec<f64>,
}

/// All that the simulator needs to time a schedule.
#[derive(Clone, Debug, PartialEq)]
pub struct Costs {
    /// Of each different microbatch, or else only of the mean one.
    pub(crate) shapes: Vec<Times>,
    /// The index of each microbatch in `shapes`. If it is empty, compute is proportional to size.
    shape_of: Vec<usize>,
    /// Rows of each microbatch; empty when they are all alike.
    sizes: Vec<usize>,
    /// The microbatch size, in rows, that costs and memory caps are given for.
    pub(crate) unit: f64,
}

impl Costs {
    /// One cost for each stage, and the latency of a transfer between two ranks, for microbatches of equal size.
    pub fn per_stage(stages: Vec<Cost>, hop: f64) -> Self {
        Self::of_mean(Times { hops: vec![hop; stages.len()], stages })
    }

    pub(crate) fn of_mean(times: Times) -> Self {
        Self::of_each(vec![times], Vec::new())
    }

    pub(crate) fn of_each(shapes: Vec<Times>, shape_of: Vec<usize>) -> Self {
        Self { shapes, shape_of, sizes: Vec::new(), unit: 1.0 }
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

    fn times(&self, microbatch: Microbatch) -> &Times {
        &self.shapes[self.shape_of.get(microbatch.0).copied().unwrap_or(0)]
    }

    /// The time that an action's input takes to come from another rank.
    pub(crate) fn hop_to(&self, action: Action) -> f64 {
        self.times(action.microbatch).hops[action.stage.0 - usize::from(action.kind == ActionKind::Forward)]
    }

    pub(crate) fn duration(&self, action: Action) -> f64 {
        let cost = self.times(action.microbatch).stages[action.stage.0];
        let time = match action.kind {
            ActionKind::Forward => cost.forward,
            ActionKind::Backward => cost.input_grad + cost.weight_grad,
            ActionKind::InputGrad => cost.input_grad,
            ActionKind::WeightGrad => cost.weight_grad,
        };
        if self.shape_of.is_empty() { time * (self.rows(action.microbatch) as f64 / self.unit) } else { time }
    }

    pub(crate) fn check(&self, stages: usize, microbatches: usize) -> Result<()> {
        let Times { stages: costs, hops } = &self.shapes[0];
        if costs.len() != stages {
            refuse!("costs", "there are {} costs for {stages} stages", costs.len());
        }
        if !self.sizes.is_empty() && self.sizes.len() != microbatches {
            refuse!("microbatches", "there are {} sizes for {microbatches} microbatches", self.sizes.len());
        }
        limits::check_sizes(&self.sizes)?;
        check_costs(costs, hops)
    }
}
