//! The planner's choice for a model: its replicas, its layout, and how a batch is cut.

use bytesize::ByteSize;
use girandole_schedules::memory::{Budget, Load, SearchResult};
use girandole_schedules::{Layout, Partition};

use super::advice::fullest;
use super::sizing::Lengths;
use super::{Choices, EqualRows, Forecast, Sizing};
use crate::batching::Grain;
use crate::error::{Error, Result};
use crate::model::Batch;

/// More replicas or more offload are chosen only if they are this many times as fast, since the price of a byte is a guess.
pub(super) const CLEARLY_FASTER: f64 = 1.01;

/// A layout, with the way in which it cuts the typical batch.
pub(super) struct Chosen {
    pub layout: Layout,
    pub load: Load,
    pub grain: Grain,
    pub forecast: Forecast,
}

/// A search, and the ways to cut the batch that it chose among.
pub(super) type Found = (SearchResult, Vec<Load>, Vec<Grain>);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effort {
    /// Only the ways to cut a batch that take least memory.
    LeastMemory,
    Rough,
    Full,
}

impl Sizing<'_> {
    /// Whether the settings leave anything to [`choose`](Self::choose).
    pub(super) fn searches(&self) -> bool {
        let offloads = self.choices.offload.is_some_and(|own| !own.is_none());
        self.choices.has_budget() || self.choices.choose_replicas || offloads || self.planner().needs_profile()
    }

    /// The same devices as this many replicas.
    pub(super) fn divided(&self, replicas: usize) -> Self {
        let choices = Choices { replicas, choose_replicas: false, ..self.choices.clone() };
        self.with(choices, self.depth * self.choices.replicas / replicas)
    }

    /// The ways in which the longest row can run alone: whole, and in slices.
    fn largest_loads(&self, batch: &dyn Batch, largest: Option<EqualRows>) -> Result<Vec<Load>> {
        let largest = largest.map_or_else(|| Lengths::of(self.model, batch).map(|all| all.largest()), Ok)?;
        let (lengths, mut loads) = (Lengths::of(self.model, &largest)?, Vec::<Load>::new());
        for cuts_rows in [false, true] {
            let finest = self.splitter().finest(self.model, cuts_rows).split(self.model, &largest, 0)?;
            let chunks = finest.chunks(1);
            let alone = chunks.iter().max_by_key(|alone| alone.microbatches[0].rows().len()).expect("it has rows");
            if loads.last().is_none_or(|whole| whole.sizes != alone.sizes) {
                loads.push(Load { has_gradients: chunks.len() > 1, ..self.load(alone, &lengths) });
            }
        }
        Ok(loads)
    }

    /// With the offload that is given, or none.
    pub(super) fn search(&self, batch: &dyn Batch, largest: Option<EqualRows>, effort: Effort) -> Result<Found> {
        let (splitter, lengths, planner) = (self.splitter(), Lengths::of(self.model, batch)?, self.planner());
        planner.check()?;
        let (mut loads, mut grains) = (Vec::<Load>::new(), Vec::<Grain>::new());
        let most = match effort {
            Effort::LeastMemory => Budget::SMALLEST_LOADS,
            _ if self.choices.has_budget() || planner.needs_profile() => usize::MAX,
            _ => 1,
        };
        let share = splitter.share(self.model, batch)?;
        for grain in splitter.choices(share, self.choices.has_budget()).into_iter().take(most) {
            let split = splitter.with(grain).split(self.model, batch, 0)?;
            match loads.iter().position(|known| known.sizes == split.sizes && known.slices == split.slices()) {
                // Another batch may have a row that is worth cutting.
                Some(known) => {
                    grains[known].cuts_rows |= grain.cuts_rows && grain.count == grains[known].count && self.depth > 1
                }
                None => {
                    loads.push(self.load(&split, &lengths));
                    grains.push(grain);
                }
            }
        }
        let has_budget = self.choices.has_budget();
        let budget = Budget {
            bytes: &self.choices.budgets(self.depth)?,
            model: &self.memory,
            loads: &loads,
            largest: &if has_budget { self.largest_loads(batch, largest)? } else { loads[..1].to_vec() },
            may_recompute: has_budget && self.choices.recompute_layers.is_none(),
            is_rough: effort != Effort::Full,
        };
        Ok((planner.within(&budget)?, loads, grains))
    }

    /// The largest of its ranks' budgets.
    pub(super) fn most(&self) -> u64 {
        self.choices.budgets(self.depth).ok().and_then(|all| all.into_iter().max()).unwrap_or(u64::MAX)
    }

    /// Whether any layout keeps the budget.
    pub(super) fn fits(&self, batch: &dyn Batch, largest: Option<EqualRows>) -> bool {
        self.search_with_offload(batch, largest, Effort::LeastMemory)
            .is_ok_and(|((outcome, ..), _)| outcome.best.peak <= self.most())
    }

    /// The fastest layout for `batch` within any budget, under which the largest batch fits too. What GPUs have free
    /// changes from start to start, so it counts only if the layout that needs no budget does not fit.
    pub(super) fn choose(&self, batch: &dyn Batch, largest: Option<EqualRows>) -> Result<Chosen> {
        if self.choices.is_memory_found {
            let (schedule, partition) =
                (Some(self.choices.schedule()), self.choices.partition.clone().or(Some(Partition::Auto)));
            let free =
                Choices { memory: Vec::new(), is_memory_found: false, schedule, partition, ..self.choices.clone() };
            let chosen = self.with(free, self.depth).choose(batch, largest)?;
            if self.divided(chosen.forecast.replicas).holds(&chosen, batch, largest)? {
                return Ok(chosen);
            }
        }
        if !self.choices.choose_replicas {
            return self.choose_layout(batch, largest);
        }
        let devices = self.depth * self.choices.replicas;
        let mut chosen = self.divided(self.fastest_replicas(batch, largest)).choose_layout(batch, largest)?;
        let replicas = chosen.forecast.replicas;
        let flags = format!("--ranks {} --replicas {replicas}", devices / replicas);
        chosen.forecast.explanation += &format!("\nOf the ways to divide {devices} devices, {flags} is the fastest.");
        Ok(chosen)
    }

    /// If no division fits, it is the deepest pipeline.
    fn fastest_replicas(&self, batch: &dyn Batch, largest: Option<EqualRows>) -> usize {
        let devices = self.depth * self.choices.replicas;
        let state: f64 = self.memory.tensors.iter().map(|own| own.weights + own.gradients).sum();
        let mut best: Option<(usize, f64)> = None;
        for replicas in (1..=devices).filter(|&replicas| devices.is_multiple_of(replicas)) {
            let own = self.divided(replicas);
            if best.is_some() && (state > own.most() as f64 * own.depth as f64 || replicas > batch.rows()) {
                break;
            }
            let Ok((SearchResult { best: fit, .. }, ..)) = own.search(batch, largest, Effort::Rough) else { continue };
            let time = if fit.peak <= own.most() { fit.time } else { f64::INFINITY };
            if best.is_none_or(|(_, fastest)| time * CLEARLY_FASTER < fastest) {
                best = Some((replicas, time));
            }
        }
        best.map_or(1, |(replicas, _)| replicas)
    }

    /// Whether a choice that was made with no budget keeps this one.
    fn holds(
        &self,
        Chosen { layout, forecast, .. }: &Chosen,
        batch: &dyn Batch,
        largest: Option<EqualRows>,
    ) -> Result<bool> {
        let (budgets, is_open) = (self.choices.budgets(self.depth)?, self.choices.recompute_layers.is_none());
        let fits = |load: &Load| {
            load.plan(layout)
                .is_ok_and(|plan| self.memory.fit(layout, plan.schedule(), load, &budgets, is_open).is_ok())
        };
        let typical_fits = forecast.peaks().iter().zip(&budgets).all(|(peak, budget)| peak <= budget);
        Ok(typical_fits && self.largest_loads(batch, largest)?.iter().any(fits))
    }

    fn choose_layout(&self, batch: &dyn Batch, largest: Option<EqualRows>) -> Result<Chosen> {
        let ((SearchResult { best, unlimited, candidates }, mut loads, grains), lacking) =
            self.search_with_offload(batch, largest, Effort::Full)?;
        let (layout, load, grain) = (best.layout, loads.swap_remove(best.load), grains[best.load]);
        let (mut forecast, budgets) =
            (self.forecast(&layout, &load.plan(&layout)?, &load), self.choices.budgets(self.depth)?);
        let mut amounts: Vec<_> = budgets.iter().map(|&bytes| format!("{:.2}", ByteSize(bytes))).collect();
        amounts.truncate(if budgets.iter().all(|&bytes| bytes == budgets[0]) { 1 } else { budgets.len() });
        let whose = if self.choices.is_memory_found { ", which the GPUs have free beyond a margin" } else { "" };
        if best.peak > self.most() {
            let (fullest, advice) =
                (fullest(&forecast.ranks, &budgets), self.advice((best.peak, lacking), batch, largest)?);
            let each = if amounts.len() == 1 { " a rank" } else { "" };
            let reason =
                format!("nothing fits in {}{each}{whose}.\nAt best, {fullest}.\n{advice}", amounts.join(" + "));
            return Err(Error::TooLarge { reason });
        }
        let cost = match 100.0 * (best.time / unlimited.time - 1.0) {
            slower if slower >= 1.0 && unlimited.peak > self.most() && amounts.len() > 1 => {
                format!("With more memory a step would be about {slower:.0}% faster")
            }
            slower if slower >= 1.0 && unlimited.peak > self.most() => {
                format!("With {} a step would be about {slower:.0}% faster", ByteSize(unlimited.peak))
            }
            _ => "More memory would not make it faster".into(),
        };
        if self.choices.has_budget() {
            forecast.explanation += &format!(
                "\nThis is the fastest that fits in {}{whose}, of {candidates} combination{} of schedule and microbatches. {cost}.",
                amounts.join(" + "),
                if candidates == 1 { "" } else { "s" }
            );
        }
        Ok(Chosen { layout, load, grain, forecast })
    }
}
