//! Sums the gradients of tensors that several ranks hold, a layer at a time and beside the rest of the step.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use candle_core::Tensor;
use girandole_comm::{CollectiveHandle, Communicator, Group, InPlace};
use girandole_schedules::{Layout, StageId};
use parking_lot::Mutex;

use super::{Mesh, Ownership};
use crate::autograd::Gradient;
use crate::error::{Error, Result};
use crate::parameters::Parameters;
use crate::telemetry::{Timer, Work};

/// The trained tensors that have the same first layer, and that the same stages use.
struct Reduction {
    /// That layer's first part on its stage.
    first_layer: usize,
    stages: Vec<StageId>,
    owners: Group,
    collective: InPlace,
    /// None, unless this rank is among the owners.
    tensors: Vec<(String, Gradient)>,
}

struct Started {
    index: usize,
    handle: CollectiveHandle,
    sums: Vec<Tensor>,
    /// The tensors to whose sums this rank added nothing.
    without_gradient: Vec<String>,
}

/// The job's reductions, in the one order in which all ranks start theirs. Clones are handles on the same step.
#[derive(Clone)]
pub(crate) struct GradientSync {
    comm: Communicator,
    all: Arc<[Reduction]>,
    /// This step's, on this rank.
    started: Arc<Mutex<Vec<Started>>>,
}

impl GradientSync {
    /// Later layers go first, since their gradients are final sooner. With `scatters`, a replica gets only its shard of a
    /// sum, unless the tensor is also tied across ranks.
    pub fn new(
        (comm, mesh): (&Communicator, Mesh),
        ownership: &Ownership,
        parameters: &Parameters,
        layout: &Layout,
        scatters: bool,
    ) -> Self {
        let stages = || (0..layout.placement().stages()).map(StageId);
        let stage_of: Vec<_> = stages().flat_map(|stage| layout.parts_of(stage).map(move |_| stage)).collect();
        let mut all = BTreeMap::new();
        for (name, entry) in &ownership.entries {
            if entry.usage.is_optimized && entry.owners.ranks().len() > 1 {
                let mut stages: Vec<_> = entry.usage.layers.iter().map(|&layer| stage_of[layer]).collect();
                stages.dedup();
                let (first, parts, owners) = (entry.usage.layers[0], layout.parts(), entry.owners.clone());
                let first_layer = parts.of_layer(parts.layer_of(first)).start.max(layout.parts_of(stages[0]).start);
                let collective =
                    if scatters && owners == mesh.own_replicas() { InPlace::ReduceScatter } else { InPlace::Sum };
                let key = (Reverse(first_layer), stages.clone());
                let new = Reduction { first_layer, stages, owners, collective, tensors: Vec::new() };
                let own = parameters.by_name.get(name).map(|parameter| (name.clone(), parameter.gradient.clone()));
                all.entry(key).or_insert(new).tensors.extend(own);
            }
        }
        Self { comm: comm.clone(), all: all.into_values().collect(), started: Arc::default() }
    }

    /// For `Layout::set_reductions`.
    pub fn stages(&self) -> Vec<Vec<StageId>> {
        self.all.iter().map(|reduction| reduction.stages.clone()).collect()
    }

    /// Unless it has started. It takes the gradients from their parameters, until [`finish`](Self::finish).
    pub fn start(&self, index: usize) -> Result<()> {
        let (Reduction { owners, collective, tensors, .. }, mut started) = (&self.all[index], self.started.lock());
        if tensors.is_empty() || started.last().is_some_and(|last| last.index >= index) {
            return Ok(());
        }
        let empty = tensors.iter().filter(|(_, gradient)| gradient.is_empty());
        let without_gradient = empty.map(|(name, _)| name.clone()).collect();
        let sums = tensors.iter().map(|(_, gradient)| gradient.take_or_zero()?.contiguous());
        let sums = sums.collect::<candle_core::Result<Vec<_>>>()?;
        let handle = self.comm.start_in_place(*collective, &sums, owners)?;
        started.push(Started { index, handle, sums, without_gradient });
        Ok(())
    }

    /// Starts as many of `due` as are final, once a backward pass has finished this part and those after it.
    pub fn start_final(&self, due: &[usize], first_finished: usize) -> Result<()> {
        let mut finished = due.iter().take_while(|&&index| self.all[index].first_layer >= first_finished);
        finished.try_for_each(|&index| self.start(index))
    }

    /// Starts those that no plan has. Returns the names of all parameters that got no gradient on this rank.
    pub fn start_rest(&self, parameters: &Parameters) -> Result<Vec<String>> {
        (0..self.all.len()).try_for_each(|index| self.start(index))?;
        let reduced: BTreeSet<_> = self.all.iter().flat_map(|own| &own.tensors).map(|(name, _)| name).collect();
        let empty = parameters.optimized().filter(|(name, held)| held.gradient.is_empty() && !reduced.contains(name));
        let started = self.started.lock();
        Ok(started.iter().flat_map(|own| &own.without_gradient).chain(empty.map(|(name, _)| name)).cloned().collect())
    }

    /// Gives each parameter its sum, unless its name is among the sorted `unused`.
    pub fn finish(&self, unused: &[&str], timer: &mut Timer) -> Result<()> {
        let mut spans = BTreeMap::new();
        for Started { index, handle, sums, .. } in std::mem::take(&mut *self.started.lock()) {
            let (Reduction { stages, tensors, .. }, [start, end]) = (&self.all[index], handle.wait()?);
            let start = spans.remove(stages).map_or(start, |(first, _)| first);
            spans.insert(stages, (start, end));
            for ((name, gradient), sum) in tensors.iter().zip(sums) {
                if !gradient.is_empty() {
                    return Err(Error::Invalid(format!(
                        "{name} got a gradient from a layer that did not take it from its VarBuilder"
                    )));
                }
                if unused.binary_search(&name.as_str()).is_err() {
                    gradient.set(sum);
                }
            }
        }
        spans.into_iter().for_each(|(stages, (start, end))| timer.add(Work::Reduction(stages.clone()), start, end));
        Ok(())
    }
}
