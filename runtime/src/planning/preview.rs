//! Planning with no weights and no device.

use std::rc::Rc;

use candle_core::Device;
use girandole_schedules::memory::Usage;
use girandole_schedules::{Layout, Plan};

use super::search::Chosen;
use super::sizing::Lengths;
use super::{Choices, EqualRows, Forecast, Outline, Sizing};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::parameters::Source;

/// What training would do.
#[non_exhaustive]
pub struct Preview {
    /// The schedule and the partition.
    pub layout: Layout,
    /// Of one step.
    pub plan: Plan,
    /// Each rank's peak.
    pub forecast: Forecast,
    /// Each rank's memory over the step.
    pub usage: Usage,
    /// Each rank's budget, if there is any.
    pub budgets: Vec<u64>,
}

fn stated_sizing<'m>(model: &'m dyn Model, choices: &Choices, (depth, is_gpu): (usize, bool)) -> Result<Sizing<'m>> {
    let (source, target) = (Source::fresh(model, 0, choices.dtype, &Device::Cpu), choices.target(is_gpu));
    let Outline { parts, least_slice, stated: Some(stated), .. } = Outline::of(source, target, None, true) else {
        return Err(Error::Invalid(
            "not all layers of this model state their cost, so only a run tells its memory".into(),
        ));
    };
    let mut choices = Choices { least_slice, ..choices.clone() };
    choices.settle_offload(model, is_gpu);
    Ok(Sizing::new((model, parts), Rc::new(stated), (choices.clone(), depth), (target, u64::MAX)).with(choices, depth))
}

/// Whether [`preview`] would find a layout within the budget. It is much quicker than that.
pub fn fits_budget(
    model: &dyn Model,
    choices: &Choices,
    devices: (usize, bool),
    (rows, length): (usize, usize),
) -> bool {
    let fits = |sizing: Sizing| sizing.fits(&EqualRows { rows, length }, None);
    rows > 0 && choices.replicas > 0 && stated_sizing(model, choices, devices).is_ok_and(fits)
}

/// Plans batches of `rows` rows of `length` tokens on a pipeline of `depth` ranks, with no weights and no device.
/// Every layer must [state its cost](crate::Layer::layer_cost). The optimizer is taken to be AdamW.
pub fn preview(
    model: &dyn Model,
    choices: &Choices,
    (depth, is_gpu): (usize, bool),
    (rows, length): (usize, usize),
) -> Result<Preview> {
    if rows == 0 || choices.replicas == 0 {
        return Err(Error::Invalid("a preview needs at least one row and one replica".into()));
    }
    let (mut sizing, batch) = (stated_sizing(model, choices, (depth, is_gpu))?, EqualRows { rows, length });
    let (layout, load, forecast) = if sizing.searches() {
        let Chosen { layout, load, forecast, .. } = sizing.choose(&batch, None)?;
        sizing = sizing.divided(forecast.replicas);
        (layout, load, Some(forecast))
    } else {
        let load = sizing.load(&sizing.splitter().split(model, &batch, 0)?, &Lengths::of(model, &batch)?);
        (sizing.planner().layout(Some(&load.profile), &load.sizes)?, load, None)
    };
    let plan = load.plan(&layout)?;
    let forecast = forecast.unwrap_or_else(|| sizing.forecast(&layout, &plan, &load));
    sizing.check_hosts(&forecast)?;
    let (usage, budgets) = (sizing.memory.usage(&layout, &plan, &load), sizing.choices.budgets(sizing.depth)?);
    Ok(Preview { usage, budgets, layout, plan, forecast })
}
