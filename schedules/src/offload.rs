//! What waits in the host's memory, and the copies that take it there and back.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, quote, refuse};
use crate::{Action, ActionKind, Microbatch, StageId, Step};

/// What a GPU's rank keeps in the host's memory while it does not need it. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Offload {
    /// The inputs of recomputed layers, from a forward pass to its backward pass.
    pub activations: bool,
    /// The masters of bf16 weights and the optimizer's state, which pass through the GPU to be updated.
    pub optimizer: bool,
    /// A stage's weights and their gradients, while the rank works on other stages.
    pub weights: bool,
}

impl Offload {
    /// The names of what it has.
    pub fn names(self) -> Vec<&'static str> {
        let all = [("activations", self.activations), ("optimizer", self.optimizer), ("weights", self.weights)];
        all.into_iter().filter_map(|(name, is)| is.then_some(name)).collect()
    }

    /// Whether it has nothing.
    pub fn is_none(self) -> bool {
        self == Self::default()
    }
}

impl FromStr for Offload {
    type Err = Error;

    /// `none`, or a list such as `activations,optimizer,weights`.
    fn from_str(text: &str) -> Result<Self> {
        let mut offload = Self::default();
        for name in text.split(',').map(str::trim).filter(|_| text != "none") {
            *match name {
                "activations" => &mut offload.activations,
                "optimizer" => &mut offload.optimizer,
                "weights" => &mut offload.weights,
                _ => refuse!("offload", "{} is none of activations, optimizer and weights", quote(name)),
            } = true;
        }
        Ok(offload)
    }
}

/// What one copy carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cargo {
    /// A stage's weights, and any gradients that they have.
    Weights(StageId),
    /// What a stage has kept of a microbatch.
    Activations(StageId, Microbatch),
}

impl fmt::Display for Cargo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Weights(stage) => write!(f, "the weights and gradients of stage {stage}"),
            Self::Activations(stage, microbatch) => write!(f, "the activations of {stage}F{microbatch}"),
        }
    }
}

/// A step of a copy, which runs beside the rank's actions and waits for no other rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostCopy {
    /// Wait until it is stored, and free its memory on the device.
    Free(Cargo),
    /// Start to copy it to the host. Weights do not change in a plan, so they need no copy and are freed at once.
    Store(Cargo),
    /// Start to copy it to the device. The first action that needs it waits for it.
    Fetch(Cargo),
}

impl fmt::Display for HostCopy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Free(cargo) => write!(f, "free {cargo}"),
            Self::Store(cargo) => write!(f, "store {cargo}"),
            Self::Fetch(cargo) => write!(f, "fetch {cargo}"),
        }
    }
}

/// A rank's copies in their order, each with the number of its actions that come before it.
///
/// Activations are fetched one action ahead, and weights one run of a stage's actions ahead. Each store has as long
/// before it is waited for. What would be fetched again by then stays.
pub(crate) fn copies(actions: &[Action], offload: Offload) -> Vec<(usize, HostCopy)> {
    let (mut all, end) = (Vec::new(), actions.len());
    let mut forwards = HashMap::new();
    for (at, &Action { kind, stage, microbatch }) in actions.iter().enumerate().filter(|_| offload.activations) {
        let cargo = Cargo::Activations(stage, microbatch);
        if kind == ActionKind::Forward {
            forwards.insert(cargo, at);
        } else if let Some(forward) = forwards.remove(&cargo).filter(|forward| at - forward > 3) {
            all.extend([(forward + 1, HostCopy::Store(cargo)), (forward + 2, HostCopy::Free(cargo))]);
            all.push((at - 1, HostCopy::Fetch(cargo)));
        }
    }
    let starts_run = |&at: &usize| at == 0 || actions[at - 1].stage != actions[at].stage;
    let starts: Vec<_> = if offload.weights { (0..end).filter(starts_run).collect() } else { Vec::new() };
    let start = |run: usize| starts.get(run).copied().unwrap_or_else(|| end + run - starts.len());
    let cargo_of = |run: usize| starts.get(run).map(|&at| Cargo::Weights(actions[at].stage));
    for (run, cargo) in (0..).map_while(cargo_of).enumerate() {
        if run.checked_sub(2).and_then(cargo_of) != Some(cargo) {
            all.push((start(run.saturating_sub(1)), HostCopy::Fetch(cargo)));
        }
        if cargo_of(run + 2) != Some(cargo) {
            all.extend([(start(run + 1), HostCopy::Store(cargo)), (start(run + 2), HostCopy::Free(cargo))]);
        }
    }
    all.sort_by_key(|&(at, copy)| (at, matches!(copy, HostCopy::Fetch(_)), matches!(copy, HostCopy::Store(_))));
    all.into_iter().map(|(at, copy)| (at.min(end), copy)).collect()
}

/// Puts the copies into a rank's steps, each right before the action that follows it.
pub(crate) fn lower(row: Vec<Step>, actions: &[Action], offload: Offload) -> Vec<Step> {
    if offload.is_none() {
        return row;
    }
    let (mut copies, mut steps, mut done) = (copies(actions, offload).into_iter().peekable(), Vec::new(), 0);
    for step in row {
        if matches!(step, Step::Compute(_)) {
            steps
                .extend(std::iter::from_fn(|| copies.next_if(|&(at, _)| at == done)).map(|(_, copy)| Step::Copy(copy)));
            done += 1;
        }
        steps.push(step);
    }
    steps.extend(copies.map(|(_, copy)| Step::Copy(copy)));
    steps
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Host,
    Arriving,
    Device,
    Leaving,
}

/// Proves that each action of a rank's steps has what it needs on the device, that nothing is freed before it is stored,
/// and that the weights end on the host.
pub(crate) fn verify(row: &[Step], offload: Offload) -> std::result::Result<(), String> {
    let mut places = HashMap::new();
    let place = |places: &HashMap<Cargo, Place>, cargo| match cargo {
        Cargo::Weights(_) if offload.weights => Some(places.get(&cargo).copied().unwrap_or(Place::Host)),
        _ => places.get(&cargo).copied(),
    };
    let has_copies = !offload.is_none() || row.iter().any(|step| matches!(step, Step::Copy(_)));
    for &step in row.iter().filter(|_| has_copies) {
        let (cargo, from, to) = match step {
            Step::Copy(HostCopy::Store(cargo)) => (cargo, Place::Device, Place::Leaving),
            Step::Copy(HostCopy::Free(cargo)) => (cargo, Place::Leaving, Place::Host),
            Step::Copy(HostCopy::Fetch(cargo)) => (cargo, Place::Host, Place::Arriving),
            Step::Compute(Action { kind, stage, microbatch }) => {
                let (weights, kept) = (Cargo::Weights(stage), Cargo::Activations(stage, microbatch));
                let is_away = |&cargo: &Cargo| matches!(place(&places, cargo), Some(Place::Host | Place::Leaving));
                if let Some(away) = [weights, kept].into_iter().find(is_away) {
                    return Err(format!("would {step} without {away}"));
                }
                places.remove(&kept);
                places.extend((kind == ActionKind::Forward).then_some((kept, Place::Device)));
                places.extend(offload.weights.then_some((weights, Place::Device)));
                continue;
            }
            _ => continue,
        };
        if place(&places, cargo) != Some(from) {
            return Err(format!("cannot {step} at that point"));
        }
        places.insert(cargo, to);
    }
    let is_left = |(cargo, place): &(Cargo, Place)| matches!(cargo, Cargo::Weights(_)) && *place != Place::Host;
    places.into_iter().find(is_left).map_or(Ok(()), |(cargo, _)| Err(format!("leaves {cargo} on its device")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Planner, Rank, ScheduleKind};

    #[test]
    fn under_every_schedule_a_plan_with_any_copy_dropped_or_doubled_is_rejected() {
        let offload = "activations,weights".parse().unwrap();
        for kind in ScheduleKind::BUILT_IN {
            let chunks = [ScheduleKind::LoopedBfs, ScheduleKind::InterleavedZb].contains(&kind).then_some(4);
            let layout = Planner::new(kind, 3, 12).chunks(chunks).offload(offload).layout(None, &[]).unwrap();
            let row = layout.plan(&[1; 7]).unwrap().steps(Rank(0)).to_vec();
            let copies: Vec<_> = (0..row.len()).filter(|&at| matches!(row[at], Step::Copy(_))).collect();
            assert!(copies.len() > 6);
            for at in copies {
                let (mut dropped, mut doubled) = (row.clone(), row.clone());
                doubled.insert(at, dropped.remove(at));
                assert!(verify(&dropped, offload).is_err() && verify(&doubled, offload).is_err(), "{}", row[at]);
            }
            layout.forward_plan(5, &Default::default()).unwrap();
        }
    }

    #[test]
    fn breadth_first_fetches_weights_twice_at_most_whatever_the_microbatches() {
        let planner = Planner::new(ScheduleKind::LoopedBfs, 2, 16).chunks(Some(8)).offload("weights".parse().unwrap());
        for microbatches in [1, 4, 32] {
            let plan = planner.layout(None, &[]).unwrap().plan(&vec![1; microbatches]).unwrap();
            let fetches = plan.steps(Rank(1)).iter().filter(|step| matches!(step, Step::Copy(HostCopy::Fetch(_))));
            assert_eq!(fetches.count(), 2 * 8 - 2);
        }
    }
}
