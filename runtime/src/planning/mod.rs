//! How all ranks come to one layout, what it will take in memory, and how a budget is kept.

mod advice;
mod budget;
mod capacity;
mod choices;
mod estimate;
mod forecast;
mod measured;
mod profile;
mod sizing;

use girandole_comm::Communicator;
use girandole_schedules::Layout;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::budget::{BatchFitter, Round};
pub(crate) use self::capacity::Capacity;
pub use self::choices::Choices;
pub use self::estimate::{Estimate, MicrobatchSize, Target, TensorUse};
use self::forecast::Chosen;
pub use self::forecast::{Forecast, Preview, preview};
pub(crate) use self::measured::Measured;
pub(crate) use self::sizing::{EqualRows, Sizing};
use crate::coordinates::Coordinates;
use crate::device::kernels;
use crate::gather::gather;
use crate::parameters::Source;
use crate::splitting::Split;
use crate::{Batch, Error, Result};

/// One rank's side of the planning. All ranks call its methods together.
pub(crate) struct Planning<'a, 'm> {
    pub comm: &'a Communicator,
    pub coordinates: Coordinates,
    pub choices: &'a Choices,
    pub source: Source<'a, 'm>,
    pub sample: Option<&'a dyn Batch>,
    pub largest: Option<EqualRows>,
}

/// What planning gives.
pub(crate) struct Planned<'m> {
    pub layout: Layout,
    /// Both are there under a budget.
    pub forecast: Option<Forecast>,
    pub fitter: Option<BatchFitter<'m>>,
    /// What checkpoints must hold for a resumed run to choose alike.
    pub note: Option<(String, String)>,
    /// Whether training has been compared with the devices' memory.
    pub is_checked: bool,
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
    pub fn plan(&self, capacity: &Capacity) -> Result<Planned<'m>> {
        let (model, depth) = (self.source.model, self.coordinates.depth);
        let planner = self.choices.planner(depth, model.layer_count());
        // Every replica plans for the first one's share, which is the largest.
        let split = |sample| Sizing::splitter(self.choices, depth).split(model, sample, 0);
        let typical = self.sample.map(split).transpose()?.filter(|split| !split.sizes.is_empty());
        let batch = self.sample.filter(|_| typical.is_some()).or(self.largest.as_ref().map(|rows| rows as _));
        if let Some(bytes) = self.choices.memory {
            return self.plan_within(bytes, typical, batch, capacity);
        }
        let sizing = model.estimate().map(|estimate| self.sizing(estimate));
        let training = sizing.as_ref().zip(batch.map(|batch| (batch, self.largest))).filter(|_| self.largest.is_some());
        let layout = if planner.needs_profile() {
            training.map_or(Ok(()), |(sizing, batches)| capacity.check_any_layout(self.comm, sizing, batches))?;
            let (measured, sizes) = self.measure(typical, "an Auto schedule or partition")?;
            let search = || Ok(planner.layout(Some(&measured.times.profile()), &sizes)?.hand_over());
            planner.take_over(&on_first_rank(self.comm, search)?)?
        } else {
            // The costs order the transfers. Under NCCL, one that comes later than planned holds up those after it.
            let profile = sizing.as_ref().map(|sizing| sizing.profile_of_row(self.largest.map(|rows| rows.length)));
            let mut layout = planner.layout(profile.as_ref(), &[])?;
            layout.note_batch(&typical.map_or_else(|| self.choices.microbatches.cover(0), |split| Ok(split.sizes))?);
            layout
        };
        match (training, &sizing) {
            (Some((sizing, batches)), _) => capacity.check_training(self.comm, sizing, batches, &layout)?,
            (None, Some(sizing)) => capacity.check_weights(sizing, &layout)?,
            (None, None) => {}
        }
        Ok(Planned { layout, forecast: None, fitter: None, note: None, is_checked: training.is_some() })
    }

    /// Also returns the sizes of the typical microbatches.
    fn measure(&self, typical: Option<Split>, purpose: &str) -> Result<(Measured, Vec<usize>)> {
        let (sample, typical) = self.sample.zip(typical).ok_or_else(|| needs_sample(purpose))?;
        self.comm.agree("plan", &format!("microbatches {:?}", typical.sizes))?;
        let selection = typical.of_mean_size(self.source.model, sample);
        Ok((profile::measure(self.comm, self.coordinates, self.source, sample, &selection)?, typical.sizes))
    }

    fn plan_within(
        &self,
        bytes: u64,
        typical: Option<Split>,
        batch: Option<&dyn Batch>,
        capacity: &Capacity,
    ) -> Result<Planned<'m>> {
        let model = self.source.model;
        let batch = batch.ok_or_else(|| needs_sample("a memory budget"))?;
        let (estimate, note) = match model.estimate() {
            Some(estimate) => (estimate, None),
            None => {
                let mut measured = self.measure(typical, "a memory budget")?.0;
                let note = measured.keep_times(self.source);
                (Box::new(measured) as _, Some(note))
            }
        };
        let sizing = self.sizing(estimate);
        let (layout, forecast): (String, Forecast) = on_first_rank(self.comm, || {
            let Chosen { layout, forecast, .. } = sizing.choose(bytes, batch, self.largest)?;
            capacity.check_peaks(&sizing, &forecast.peaks(), (batch, self.largest))?;
            Ok((layout.hand_over(), forecast))
        })?;
        let layout = self.choices.planner(sizing.depth, model.layer_count()).take_over(&layout)?;
        let fitter = BatchFitter::new(sizing, bytes, forecast.microbatches, batch)?;
        Ok(Planned { layout, forecast: Some(forecast), fitter: Some(fitter), note, is_checked: true })
    }

    pub fn sizing(&self, estimate: Box<dyn Estimate + 'm>) -> Sizing<'m> {
        let Source { model, dtype, device, composed, .. } = self.source;
        let target = Target { is_gpu: device.is_cuda(), dtype, backend: kernels(device, dtype, composed).backend() };
        Sizing::new(model, estimate, self.choices.clone(), self.coordinates.depth, target)
    }
}
