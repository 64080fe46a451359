//! How all ranks come to one layout, what it will take in memory, and how a budget is kept.

mod advice;
mod capacity;
mod choices;
mod cost_model;
mod devices;
mod fitter;
mod forecast;
pub(crate) mod hosts;
mod measured;
mod offloading;
mod outline;
mod preview;
mod profile;
mod search;
mod sizing;
mod stated;

use std::rc::Rc;

use girandole_comm::Communicator;
use girandole_schedules::{Layout, Parts};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::capacity::Capacity;
pub use self::choices::Choices;
use self::cost_model::CostModel;
pub(crate) use self::fitter::BatchFitter;
pub use self::forecast::Forecast;
use self::measured::Measured;
use self::outline::Outline;
pub use self::preview::{Preview, fits_budget, preview};
use self::search::Chosen;
pub(crate) use self::sizing::{EqualRows, Sizing};
use self::stated::Stated;
use crate::batching::{BatchSplit, Grain};
use crate::error::{Error, Result};
use crate::gather::gather;
use crate::model::Batch;
use crate::parallel::Mesh;
use crate::parameters::{Source, TensorUse};

/// One rank's side of the planning. All ranks call its methods together.
pub(crate) struct Planning<'a, 'm> {
    pub comm: &'a Communicator,
    /// Before the planner has chosen any replicas.
    pub mesh: Mesh,
    /// Planning fills in what it finds and chooses.
    pub choices: &'a mut Choices,
    pub source: Source<'a, 'm>,
    pub sample: Option<&'a dyn Batch>,
    pub largest: Option<EqualRows>,
    pub capacity: Capacity,
    /// What checkpoints must hold for a resumed run to choose alike.
    pub notes: Vec<(String, String)>,
}

/// What planning gives.
pub(crate) struct Planned<'m> {
    pub layout: Layout,
    /// It is there if the planner searched by stated costs or within a budget.
    pub forecast: Option<Forecast>,
    pub fitter: Option<BatchFitter<'m>>,
    /// Whether training has been compared with the devices' memory.
    pub is_checked: bool,
    /// For that comparison, if the layers state their costs.
    pub stated: Option<Sizing<'m>>,
}

/// Rank 0 alone runs `search`, and all ranks get its result. A job that is too large is refused on all of them alike.
fn on_first_rank<T: Serialize + DeserializeOwned>(
    comm: &Communicator,
    search: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let own = match (comm.rank() == 0).then(search) {
        Some(Err(Error::TooLarge { reason })) => Some(Err(reason)),
        found => found.transpose()?.map(Ok),
    };
    let first: Option<std::result::Result<T, String>> = gather(comm, &own)?.swap_remove(0);
    let lost = || Error::Invalid("the ranks are not making the same calls".into());
    first.ok_or_else(lost)?.map_err(|reason| Error::TooLarge { reason })
}

fn needs_sample(purpose: &str) -> Error {
    Error::Invalid(format!("{purpose} needs a batch to time: call profile_with"))
}

impl<'m> Planning<'_, 'm> {
    /// Also tells whether the model's layers take slices.
    pub fn plan(&mut self) -> Result<(Planned<'m>, bool)> {
        self.notes.extend(devices::fit(self.comm, self.choices, self.source.checkpoint)?);
        self.choices.settle_offload(self.source.model, self.source.device.is_cuda());
        self.choices.hosts = hosts::limits(self.comm, self.choices.host_memory)?;
        let is_limited = self.choices.has_budget() || self.choices.offload.is_some_and(|own| !own.is_none());
        let (is_wanted, target) =
            (is_limited || self.largest.is_some(), self.choices.target(self.source.device.is_cuda()));
        let Outline { parts, takes_slices, least_slice, stated } =
            Outline::of(self.source, target, self.sample, is_wanted);
        self.choices.least_slice = least_slice;
        let stated =
            stated.map(|stated| self.sizing(&parts, Rc::new(stated)).with(self.choices.clone(), self.mesh.depth));
        self.choices.microbatch_tokens = stated.as_ref().and_then(|sizing| sizing.choices.microbatch_tokens);
        let sample = self.sample.filter(|batch| batch.rows() > 0);
        let largest = self.largest;
        let batch = sample.or(largest.as_ref().map(|rows| rows as _));

        // A loss of the model's own states nothing, so it is better measured.
        let counted = stated.clone().filter(|_| self.source.model.last_layer_has_loss() || sample.is_none());
        let planned = match (counted.filter(Sizing::searches), batch) {
            (Some(sizing), Some(batch)) => self.search(sizing, batch),
            _ if self.choices.has_budget() => {
                // What a layer keeps of a sliced row is not measured.
                self.choices.least_slice = None;
                let (mut measured, _) = self.measure(&parts, "a memory budget")?;
                self.notes.push(measured.keep_times(self.source));
                self.choices.choose_replicas = false;
                self.search(self.sizing(&parts, Rc::new(measured)), sample.expect("it was measured"))
            }
            _ => self.without_search(&parts, stated, batch),
        }?;
        Ok((planned, takes_slices))
    }

    /// The given layout, or one from measured times.
    fn without_search(
        &self,
        parts: &Parts,
        stated: Option<Sizing<'m>>,
        batch: Option<&dyn Batch>,
    ) -> Result<Planned<'m>> {
        let (planner, capacity) = (self.choices.planner_of(parts, self.mesh.depth), &self.capacity);
        let training = stated.as_ref().zip(batch.map(|batch| (batch, self.largest))).filter(|_| self.largest.is_some());
        let layout = if planner.needs_profile() {
            training.map_or(Ok(()), |(sizing, batches)| capacity.check_any_layout(self.comm, sizing, batches))?;
            let (measured, sizes) = self.measure(parts, "an Auto schedule or partition")?;
            let search = || Ok(planner.layout(Some(&measured.profile()), &sizes)?.hand_over());
            planner.take_over(&on_first_rank(self.comm, search)?)?
        } else {
            // The costs order the transfers. Under NCCL, one that comes later than planned holds up those after it.
            let profile = stated.as_ref().map(|sizing| sizing.profile_of_row(self.largest.map(|rows| rows.length)));
            let mut layout = planner.layout(profile.as_ref(), &[])?;
            layout.note_batch(
                &self.typical()?.map_or_else(|| self.choices.microbatches.cover(0), |split| Ok(split.sizes))?,
            );
            layout
        };
        match (training, &stated) {
            (Some((sizing, batches)), _) => capacity.check_training(self.comm, sizing, batches, &layout)?,
            (None, Some(sizing)) => capacity.check_weights(sizing, &layout)?,
            (None, None) => {}
        }
        let is_checked = training.is_some();
        Ok(Planned { layout, forecast: None, fitter: None, is_checked, stated })
    }

    /// The sample's microbatches, with whole rows. Every replica plans for the first one's share, which is the largest.
    fn typical(&self) -> Result<Option<BatchSplit>> {
        let splitter = self.choices.splitter(Mesh::first(self.mesh.depth, self.mesh.replicas)).whole_rows();
        let split = self.sample.map(|sample| splitter.split(self.source.model, sample, 0)).transpose()?;
        Ok(split.filter(|split| !split.sizes.is_empty()))
    }

    /// Also returns the sizes of the typical microbatches.
    fn measure(&self, parts: &Parts, purpose: &str) -> Result<(Measured, Vec<usize>)> {
        let (sample, typical) = self.sample.zip(self.typical()?).ok_or_else(|| needs_sample(purpose))?;
        self.comm.agree("plan", &format!("microbatches {:?}", typical.sizes))?;
        let (rows, speeds) = (typical.of_mean_size(self.source.model, sample), &self.choices.speeds);
        let own = (self.mesh, speeds.get(self.comm.rank() % speeds.len().max(1)).copied().unwrap_or(1.0));
        Ok((profile::measure(self.comm, own, (self.source, parts), sample, &rows)?, typical.sizes))
    }

    fn search(&mut self, sizing: Sizing<'m>, batch: &dyn Batch) -> Result<Planned<'m>> {
        let (batches, capacity, has_budget) = ((batch, self.largest), &self.capacity, self.choices.has_budget());
        let is_checked = has_budget || self.largest.is_some();
        if is_checked && !has_budget {
            capacity.check_any_layout(self.comm, &sizing, batches)?;
        }
        let (layout, forecast, grain): (String, Forecast, Grain) = on_first_rank(self.comm, || {
            let Chosen { layout, forecast, grain, .. } = sizing.choose(batch, self.largest)?;
            sizing.divided(forecast.replicas).check_hosts(&forecast)?;
            if is_checked {
                capacity.check_forecast(&sizing.divided(forecast.replicas), &forecast, batches)?;
            }
            Ok((layout.hand_over(), forecast, grain))
        })?;
        let mut sizing = sizing.divided(forecast.replicas);
        let (layout, splitter) = (sizing.planner().take_over(&layout)?, sizing.splitter());
        let by_default = splitter.grain(splitter.share(sizing.model, batch)?[1]);
        sizing.choices.grain = (grain != by_default && !has_budget).then_some(grain);
        if !is_checked {
            capacity.check_weights(&sizing, &layout)?;
        }
        *self.choices = sizing.choices.clone();
        let fitter = has_budget.then(|| BatchFitter::new(sizing.clone(), grain, batch)).transpose()?;
        Ok(Planned { layout, forecast: Some(forecast), fitter, is_checked, stated: Some(sizing) })
    }

    fn sizing(&self, parts: &Parts, costs: Rc<dyn CostModel + 'm>) -> Sizing<'m> {
        let devices = (self.choices.target(self.source.device.is_cuda()), self.capacity.smallest());
        Sizing::new((self.source.model, parts.clone()), costs, (self.choices.clone(), self.mesh.depth), devices)
    }

    /// What is left to check on the first batch. A model that states no costs is judged by its `tensors` alone.
    pub fn size_check(self, stated: Option<Sizing<'m>>, (parts, tensors): (&Parts, Vec<TensorUse>)) -> SizeCheck<'m> {
        let (has_activations, unknown) = (stated.is_some(), Measured::without_activations(tensors, parts.count()));
        let sizing = stated.unwrap_or_else(|| self.sizing(parts, Rc::new(unknown)));
        SizeCheck { capacity: self.capacity, sizing, has_activations }
    }
}

/// Compares training with the devices' memory.
pub(crate) struct SizeCheck<'m> {
    capacity: Capacity,
    sizing: Sizing<'m>,
    has_activations: bool,
}

impl SizeCheck<'_> {
    /// All ranks call this together.
    pub fn run(self, comm: &Communicator, batch: &dyn Batch, layout: &Layout) -> Result<()> {
        let only_rows = EqualRows { rows: batch.rows(), length: 1 };
        let batch = if self.has_activations { batch } else { &only_rows };
        self.capacity.check_training(comm, &self.sizing, (batch, None), layout)
    }
}
