//! The layout that a budget chooses, and what each rank will hold under a layout.

use std::fmt;

use bytesize::ByteSize;
use candle_core::Device;
use girandole_schedules::memory::{Budget, Load, SearchResult, Usage};
use girandole_schedules::{Layout, Plan, RankMemory};
use serde::{Deserialize, Serialize};

use super::advice::fullest;
use super::sizing::Lengths;
use super::{Choices, EqualRows, Sizing, Stated};
use crate::batching::Splitter;
use crate::error::{Error, Result};
use crate::model::{Batch, Model};
use crate::parameters::Source;

/// What a [memory budget](crate::PipelineBuilder::memory) chose for the typical batch. `Display` says what and why.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Forecast {
    /// How many microbatches a replica's share is cut into.
    pub microbatches: usize,
    /// The peak of each rank of a replica.
    pub ranks: Vec<RankMemory>,
    explanation: String,
}

impl Forecast {
    /// The total of each of [`ranks`](Self::ranks).
    pub fn peaks(&self) -> Vec<u64> {
        self.ranks.iter().map(RankMemory::total).collect()
    }
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.explanation)
    }
}

/// A layout, with the way in which it cuts the typical batch.
pub(super) struct Chosen {
    pub layout: Layout,
    pub load: Load,
    pub forecast: Forecast,
}

/// As in `16 microbatches, recomputing layers 1-4,9`.
pub(super) fn describe(layout: &Layout, microbatches: usize) -> String {
    let layers: Vec<_> = layout.recomputed().collect();
    let runs = layers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let recomputing = match layers.len() {
        0 => "no recomputation".into(),
        count => {
            format!("recomputing layer{} {}", if count == 1 { "" } else { "s" }, runs.collect::<Vec<_>>().join(","))
        }
    };
    format!("{microbatches} microbatch{}, {recomputing}", if microbatches == 1 { "" } else { "es" })
}

impl Sizing<'_> {
    /// The search for these choices and this depth, and the ways to cut `batch` that it chose among. With
    /// `finest_only` it tries only the one that takes least memory.
    pub(super) fn search(
        &self,
        (choices, depth): (&Choices, usize),
        batch: &dyn Batch,
        largest: Option<EqualRows>,
        finest_only: bool,
    ) -> Result<(SearchResult, Vec<Load>)> {
        let (splitter, lengths) = (Self::splitter(choices, depth), Lengths::of(self.model, batch)?);
        let splitters = splitter.choices(batch.rows());
        let load = |splitter: &Splitter| Ok(self.load(&splitter.split(self.model, batch, 0)?, &lengths));
        let loads = splitters[if finest_only { splitters.len() - 1 } else { 0 }..].iter().map(load);
        let loads = loads.collect::<Result<Vec<_>>>()?;

        let largest = largest.unwrap_or_else(|| lengths.largest());
        let finest = splitter.finest(self.model).split(self.model, &largest, 0)?;
        let alone = finest.chunks(1).max_by_key(|alone| alone.microbatches[0].rows().len()).expect("it has rows");
        let largest =
            Load { has_gradients: finest.sizes.len() > 1, ..self.load(&alone, &Lengths::of(self.model, &largest)?) };
        let budget = Budget {
            bytes: choices.memory.unwrap_or(u64::MAX),
            model: &self.memory,
            loads: &loads,
            largest: &largest,
            may_recompute: choices.recompute_layers.is_none(),
        };
        Ok((choices.planner(depth, self.model.layer_count()).within(&budget)?, loads))
    }

    /// The fastest layout for `batch` within `bytes`, under which the largest batch fits too.
    pub(super) fn choose(&self, bytes: u64, batch: &dyn Batch, largest: Option<EqualRows>) -> Result<Chosen> {
        let (outcome, mut loads) = self.search((&self.choices, self.depth), batch, largest, false)?;
        let SearchResult { best, unlimited, candidates } = outcome;
        if best.peak > bytes {
            let advice = self.advice(bytes, best.peak, batch, largest)?;
            let (layout, load) = (&best.layout, &loads[best.load]);
            let fullest = fullest(&self.forecast(layout, &layout.plan(&load.sizes)?, load).ranks);
            let reason = format!("nothing fits in {:.2} a rank.\nAt best, {fullest}.\n{advice}", ByteSize(bytes));
            return Err(Error::TooLarge { reason });
        }
        let (layout, load) = (best.layout, loads.swap_remove(best.load));
        let mut forecast = self.forecast(&layout, &layout.plan(&load.sizes)?, &load);
        let cost = match 100.0 * (best.time / unlimited.time - 1.0) {
            slower if slower >= 1.0 && unlimited.peak > bytes => {
                format!("With {} a step would be about {slower:.0}% faster", ByteSize(unlimited.peak))
            }
            _ => "More memory would not make it faster".into(),
        };
        forecast.explanation += &format!(
            "\nThis is the fastest that fits in {:.2}, of {candidates} combination{} of schedule and microbatches. {cost}.",
            ByteSize(bytes),
            if candidates == 1 { "" } else { "s" }
        );
        Ok(Chosen { layout, load, forecast })
    }

    pub(crate) fn forecast(&self, layout: &Layout, plan: &Plan, load: &Load) -> Forecast {
        let (ranks, microbatches) = (self.memory.peaks(layout, plan.schedule(), load), load.sizes.len());
        let peak = ranks.iter().map(RankMemory::total).max().unwrap_or(0);
        let explanation = format!("{}, at most {:.2} a rank", describe(layout, microbatches), ByteSize(peak));
        Forecast { microbatches, ranks, explanation }
    }
}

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
}

fn stated_sizing<'m>(model: &'m dyn Model, choices: &Choices, (depth, is_gpu): (usize, bool)) -> Result<Sizing<'m>> {
    let target = choices.target(is_gpu);
    let Some(stated) = Stated::of(Source::fresh(model, 0, choices.dtype, &Device::Cpu), target, None) else {
        return Err(Error::Invalid(
            "not all layers of this model state their cost, so only a run tells its memory".into(),
        ));
    };
    Ok(Sizing::new(model, Box::new(stated), choices.clone(), depth, target))
}

/// The least budget under which [`preview`] finds a layout, or `None` if it refuses these settings under any.
pub fn least_memory(
    model: &dyn Model,
    choices: &Choices,
    (depth, is_gpu): (usize, bool),
    (rows, length): (usize, usize),
) -> Option<u64> {
    let sizing = (rows > 0 && choices.replicas > 0).then(|| stated_sizing(model, choices, (depth, is_gpu)))?.ok()?;
    sizing.least((choices, depth), &EqualRows { rows, length }, None)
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
    let mut sizing = stated_sizing(model, choices, (depth, is_gpu))?;
    sizing.choices.microbatch_tokens = sizing.microbatch_tokens(u64::MAX);
    let choices = &sizing.choices;
    let (batch, planner) = (EqualRows { rows, length }, choices.planner(depth, model.layer_count()));
    planner.check()?;
    let (layout, load, forecast) = if let Some(bytes) = choices.memory {
        let Chosen { layout, load, forecast } = sizing.choose(bytes, &batch, None)?;
        (layout, load, Some(forecast))
    } else {
        let split = Sizing::splitter(choices, depth).split(model, &batch, 0)?;
        let load = sizing.load(&split, &Lengths::of(model, &batch)?);
        (planner.layout(Some(&load.profile), &load.sizes)?, load, None)
    };
    let plan = layout.plan(&load.sizes)?;
    let forecast = forecast.unwrap_or_else(|| sizing.forecast(&layout, &plan, &load));
    Ok(Preview { usage: sizing.memory.usage(&layout, &plan, &load), layout, plan, forecast })
}
