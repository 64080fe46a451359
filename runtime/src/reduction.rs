//! Sums the gradients of tensors that several ranks hold. Each sum starts where the plan says, and runs beside the rest.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use candle_core::Tensor;
use girandole_comm::{CollectiveHandle, Communicator, Group, InPlace};
use girandole_schedules::{Layout, StageId};

use crate::directory::Directory;
use crate::parameters::Parameters;
use crate::timing::{Timer, Work};
use crate::{Error, Result};

/// The trained tensors that the same stages use.
struct Reduction {
    stages: Vec<StageId>,
    owners: Group,
    names: Vec<String>,
}

struct Started {
    index: usize,
    handle: CollectiveHandle,
    sums: Vec<Tensor>,
}

/// The job's reductions, in the one order in which all ranks start theirs.
pub(crate) struct Reducer {
    all: Vec<Reduction>,
    /// This step's, on this rank.
    started: Vec<Started>,
    /// The tensors among those to whose sums this rank added nothing.
    without_gradient: Vec<String>,
}

impl Reducer {
    /// Later stages go first, since their gradients are final sooner.
    pub fn new(directory: &Directory, layout: &Layout) -> Self {
        let stages = || (0..layout.placement().stages()).map(StageId);
        let stage_of: Vec<_> = stages().flat_map(|stage| layout.layers(stage).map(move |_| stage)).collect();
        let mut all = BTreeMap::new();
        for (name, entry) in &directory.entries {
            if entry.usage.is_optimized && entry.owners.ranks().len() > 1 {
                let mut stages: Vec<_> = entry.usage.layers.iter().map(|&layer| stage_of[layer]).collect();
                stages.dedup();
                let key = (Reverse(stages[0]), stages.clone());
                let new = || Reduction { stages, owners: entry.owners.clone(), names: Vec::new() };
                all.entry(key).or_insert_with(new).names.push(name.clone());
            }
        }
        Self { all: all.into_values().collect(), started: Vec::new(), without_gradient: Vec::new() }
    }

    /// For `Layout::set_reductions`.
    pub fn stages(&self) -> Vec<Vec<StageId>> {
        self.all.iter().map(|reduction| reduction.stages.clone()).collect()
    }

    /// Takes the gradients from their parameters, until [`finish`](Self::finish).
    pub fn start(&mut self, index: usize, comm: &Communicator, parameters: &Parameters) -> Result<()> {
        let Reduction { owners, names, .. } = &self.all[index];
        let gradient = |name: &String| &parameters.by_name[name].gradient;
        self.without_gradient.extend(names.iter().filter(|name| gradient(name).is_empty()).cloned());
        let sums = names.iter().map(|name| gradient(name).take_or_zero()?.contiguous());
        let sums = sums.collect::<candle_core::Result<Vec<_>>>()?;
        self.started.push(Started { index, handle: comm.start_in_place(InPlace::Sum, &sums, owners)?, sums });
        Ok(())
    }

    /// Starts those that no plan has. Returns the names of all parameters that got no gradient on this rank.
    pub fn start_rest(&mut self, comm: &Communicator, parameters: &Parameters) -> Result<Vec<String>> {
        for index in self.started.last().map_or(0, |last| last.index + 1)..self.all.len() {
            if self.all[index].owners.contains(comm.rank()) {
                self.start(index, comm, parameters)?;
            }
        }
        let reduced: Vec<_> = self.started.iter().flat_map(|started| &self.all[started.index].names).collect();
        let empty = parameters.optimized().filter(|(_, parameter)| parameter.gradient.is_empty());
        let mut names = std::mem::take(&mut self.without_gradient);
        let reduced = std::collections::BTreeSet::from_iter(reduced);
        names.extend(empty.map(|(name, _)| name).filter(|name| !reduced.contains(name)).cloned());
        Ok(names)
    }

    /// Gives each parameter its sum, unless its name is among the sorted `unused`.
    pub fn finish(&mut self, parameters: &Parameters, unused: &[&str], timer: &mut Timer) -> Result<()> {
        for Started { index, handle, sums } in self.started.drain(..) {
            let (Reduction { stages, names, .. }, [start, end]) = (&self.all[index], handle.wait()?);
            timer.add(Work::Reduction(stages.clone()), start, end);
            for (name, sum) in names.iter().zip(sums) {
                let gradient = &parameters.by_name[name].gradient;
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
        Ok(())
    }
}
