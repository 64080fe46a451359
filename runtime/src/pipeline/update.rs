//! The optimizer's part of a step.

use std::collections::BTreeMap;

use super::{Pipeline, StepReport};
use crate::error::{Error, Result, catching};
use crate::gather::gather;
use crate::optimizer::{OptimizerKind, Update};
use crate::parallel::zero1;
use crate::parameters::{Parameter, view};
use crate::telemetry::Work;

impl Pipeline<'_> {
    pub(super) fn update_weights(&mut self, report: &StepReport, had_rows: bool) -> Result<()> {
        let start = self.comm.mark()?;
        let clipping = self.settings.clip.map_or(1.0, |clip| (clip / (report.grad_norm + 1e-6)).min(1.0));
        let (layers, optimizer) = (&self.local_layers, &mut self.optimizer);
        if let Some(schedule) = self.settings.learning_rate {
            optimizer.set_learning_rate(schedule.at(report.step));
        }
        let mut update = |all: &[(&String, &Parameter)]| {
            let mut updates = Vec::new();
            for (name, parameter) in all {
                updates.push(Update {
                    name,
                    weight: parameter.master.variable(),
                    gradient: parameter.gradient.take().map(|sum| view(&sum, parameter.shard())).transpose()?,
                    scale: clipping / report.weight,
                    step: report.step,
                    shape: parameter.whole().shape(),
                    master: parameter.own_master()?,
                    bf16_copy: parameter.own_bf16_copy()?,
                    kernels: layers.kernels(parameter.master.dtype()),
                });
            }
            catching(|| optimizer.step(&updates))?;
            drop(updates);
            let is_fused = optimizer.kind() == OptimizerKind::Fused;
            all.iter().filter(|_| !is_fused).try_for_each(|(_, parameter)| parameter.refresh())
        };
        let parameters = &layers.parameters;
        let (resident, parked): (Vec<_>, Vec<_>) = parameters.optimized().partition(|(_, own)| own.parking.is_empty());
        update(&resident)?;
        // The copies take far longer than the kernel, so little would be gained by running it beside them.
        parked.into_iter().try_for_each(|own| own.1.on_device(own.0, || update(&[own])))?;
        zero1::all_gather(&self.comm, self.mesh, parameters, |parameter| Some(parameter.whole().detach()))?;
        self.timer.add(Work::Optimizer, start, self.comm.mark()?);
        self.ownership.average_buffers(&self.comm, parameters, had_rows)?;
        if std::mem::take(&mut self.unchecked.optimizer) { self.compare_copies() } else { Ok(()) }
    }

    /// Fails if the ranks' optimizers have made different updates to their copies of a weight.
    fn compare_copies(&self) -> Result<()> {
        self.comm.synchronize()?;
        let mut own = BTreeMap::new();
        for (name, parameter) in self.local_layers.parameters.optimized() {
            if self.ownership.entries[name].owners.ranks().len() > 1 {
                let squares =
                    self.local_layers.sums_of_squares([parameter.parking.read(&parameter.master)?].into_iter())?;
                own.insert(name, squares[0].to_scalar::<f64>()?.to_bits());
            }
        }
        let ranks: Vec<BTreeMap<String, u64>> = gather(&self.comm, &own)?;
        for (rank, (name, bits)) in ranks.iter().enumerate().flat_map(|(rank, all)| all.iter().map(move |x| (rank, x)))
        {
            let leader = self.ownership.entries[name].leader;
            if ranks[leader].get(name) != Some(bits) {
                return Err(Error::Invalid(format!(
                    "ranks {leader} and {rank} updated their copies of {name} differently: give all ranks the same \
                     optimizer settings"
                )));
            }
        }
        Ok(())
    }
}
