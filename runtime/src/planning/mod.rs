//! How all ranks come to one layout, what it will take in memory, and how a budget is kept.

mod advice;
mod capacity;
mod choices;
mod cost_model;
mod fitter;
mod forecast;
mod measured;
mod profile;
mod sizing;
mod stated;

use girandole_comm::Communicator;
use girandole_schedules::Layout;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::capacity::Capacity;
pub use self::choices::Choices;
use self::cost_model::CostModel;
pub(crate) use self::fitter::BatchFitter;
use self::forecast::Chosen;
pub use self::forecast::{Forecast, Preview, least_memory, preview};
use self::measured::Measured;
pub(crate) use self::sizing::{EqualRows, Sizing};
use self::stated::Stated;
use crate::batching::BatchSplit;
use crate::error::{Error, Result};
use crate::gather::gather;
use crate::model::Batch;
use crate::model::operation::Target;
use crate::parallel::Mesh;
use crate::parameters::Source;
use crate::parameters::TensorUse;

/// One rank's side of the planning. All ranks call its methods together.
pub(crate) struct Planning<'a, 'm> {
    pub comm: &'a Communicator,
    pub mesh: Mesh,
    pub choices: &'a mut Choices,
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
    pub fn plan(&mut self, capacity: &Capacity) -> Result<Planned<'m>> {
        let (model, depth) = (self.source.model, self.mesh.depth);
        // Every rank builds every layer for this, so it is done only where the microbatches' size is of interest.
        let is_wanted = self.choices.memory.is_some() || self.largest.is_some() || model.unpadded_row_cost(1).is_some();
        let stated = is_wanted.then(|| Stated::of(self.source, self.target(), self.sample)).flatten();
        let mut sizing = stated.map(|stated| self.sizing(Box::new(stated)));
        if let Some(sizing) = &mut sizing {
            let smallest = (0..self.comm.world_size()).map(|rank| capacity.of_rank(rank)).fold(u64::MAX, u64::min);
            self.choices.microbatch_tokens = sizing.microbatch_tokens(smallest);
            sizing.choices = self.choices.clone();
        }
        let planner = self.choices.planner(depth, model.layer_count());
        // Every replica plans for the first one's share, which is the largest.
        let split = |sample| Sizing::splitter(self.choices, depth).split(model, sample, 0);
        let typical = self.sample.map(split).transpose()?.filter(|split| !split.sizes.is_empty());
        let batch = self.sample.filter(|_| typical.is_some()).or(self.largest.as_ref().map(|rows| rows as _));
        if let Some(bytes) = self.choices.memory {
            return self.plan_within(bytes, typical, batch, sizing, capacity);
        }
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
        let is_checked = training.is_some();
        Ok(Planned { layout, forecast: None, fitter: None, note: None, is_checked, stated: sizing })
    }

    /// Also returns the sizes of the typical microbatches.
    fn measure(&self, typical: Option<BatchSplit>, purpose: &str) -> Result<(Measured, Vec<usize>)> {
        let (sample, typical) = self.sample.zip(typical).ok_or_else(|| needs_sample(purpose))?;
        self.comm.agree("plan", &format!("microbatches {:?}", typical.sizes))?;
        let rows = typical.of_mean_size(self.source.model, sample);
        Ok((profile::measure(self.comm, self.mesh, self.source, sample, &rows)?, typical.sizes))
    }

    fn plan_within(
        &self,
        bytes: u64,
        typical: Option<BatchSplit>,
        batch: Option<&dyn Batch>,
        stated: Option<Sizing<'m>>,
        capacity: &Capacity,
    ) -> Result<Planned<'m>> {
        let model = self.source.model;
        let batch = batch.ok_or_else(|| needs_sample("a memory budget"))?;
        // A loss of the model's own states nothing, so it is better measured.
        let (sizing, note) = match stated.filter(|_| model.last_layer_has_loss() || typical.is_none()) {
            Some(stated) => (stated, None),
            None => {
                let mut measured = self.measure(typical, "a memory budget")?.0;
                let note = measured.keep_times(self.source);
                (self.sizing(Box::new(measured)), Some(note))
            }
        };
        let (layout, forecast): (String, Forecast) = on_first_rank(self.comm, || {
            let Chosen { layout, forecast, .. } = sizing.choose(bytes, batch, self.largest)?;
            capacity.check_forecast(&sizing, &forecast, (batch, self.largest))?;
            Ok((layout.hand_over(), forecast))
        })?;
        let layout = self.choices.planner(sizing.depth, model.layer_count()).take_over(&layout)?;
        let fitter = BatchFitter::new(sizing, bytes, forecast.microbatches, batch)?;
        Ok(Planned { layout, forecast: Some(forecast), fitter: Some(fitter), note, is_checked: true, stated: None })
    }

    fn target(&self) -> Target {
        self.choices.target(self.source.device.is_cuda())
    }

    fn sizing(&self, costs: Box<dyn CostModel + 'm>) -> Sizing<'m> {
        Sizing::new(self.source.model, costs, self.choices.clone(), self.mesh.depth, self.target())
    }

    /// What is left to check on the first batch. A model that states no costs is judged by its `tensors` alone.
    pub fn size_check(&self, stated: Option<Sizing<'m>>, tensors: Vec<TensorUse>, capacity: Capacity) -> SizeCheck<'m> {
        let (has_activations, layers) = (stated.is_some(), self.source.model.layer_count());
        let sizing = stated.unwrap_or_else(|| self.sizing(Box::new(Measured::without_activations(tensors, layers))));
        SizeCheck { capacity, sizing, has_activations }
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
