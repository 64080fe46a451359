//! Keeps each batch within the budget, whatever its rows.

use bytesize::ByteSize;
use girandole_schedules::{Layout, Rank};

use super::Sizing;
use super::sizing::Lengths;
use crate::batching::{BatchSplit, Grain, PlanCache, Round, Splitter};
use crate::error::{Error, Result};
use crate::model::Batch;

/// Chooses a batch's microbatches and recomputed layers. Every rank of a replica comes to the same ones.
pub(crate) struct BatchFitter<'m> {
    sizing: Sizing<'m>,
    budgets: Vec<u64>,
    /// Of the typical batch.
    grain: Grain,
    tokens: f64,
}

/// The search for one batch.
struct Fitting<'a, 'm> {
    fitter: &'a BatchFitter<'m>,
    lengths: Lengths,
    has_gradients: bool,
    layout: &'a mut Layout,
    plans: &'a mut PlanCache,
    /// Of all that was tried, the rank that came closest, and what it needs.
    least: Option<(Rank, u64)>,
}

impl<'m> BatchFitter<'m> {
    pub fn new(sizing: Sizing<'m>, grain: Grain, typical: &dyn Batch) -> Result<Self> {
        let (tokens, budgets) =
            (Lengths::of(sizing.model, typical)?.total().max(1.0), sizing.choices.budgets(sizing.depth)?);
        Ok(Self { tokens, sizing, budgets, grain })
    }

    pub fn budget(&self, rank: Rank) -> u64 {
        self.budgets[rank.0]
    }

    /// For forward passes alone: microbatches of no more tokens than in training, as far as the rows allow.
    pub fn for_inference(&self, splitter: &Splitter, batch: &dyn Batch) -> Result<Splitter> {
        let scale = Lengths::of(self.sizing.model, batch)?.total() / self.tokens;
        Ok(splitter.with(Grain { count: (self.grain.count as f64 * scale.max(1.0)).ceil() as usize, ..self.grain }))
    }

    /// One round if any fits. Otherwise ever shorter ones, down to a microbatch at a time, and then of finer microbatches.
    pub fn for_training(
        &self,
        splitter: &Splitter,
        (batch, earlier_rows): (&dyn Batch, usize),
        layout: &mut Layout,
        plans: &mut PlanCache,
    ) -> Result<Vec<Round>> {
        let (model, has_gradients) = (self.sizing.model, earlier_rows > 0);
        let lengths = Lengths::of(model, batch)?;
        let mut fitting = Fitting { fitter: self, lengths, has_gradients, layout, plans, least: None };
        let split = |splitter: Splitter| splitter.split(model, batch, earlier_rows);
        if let Some(rounds) = fitting.in_one_round(splitter.is_open(), |grain| split(splitter.with(grain)))? {
            return Ok(rounds);
        }
        let own = splitter.with(Grain { count: usize::MAX, cuts_rows: false });
        for finer in [own, splitter.finest(model, false), splitter.finest(model, true)] {
            let split = split(finer)?;
            let mut lengths = std::iter::successors(Some(split.sizes.len()), |&n| (n > 1).then_some(n.div_ceil(2)));
            if let Some((rounds, _)) = lengths.find_map(|length| fitting.in_rounds(&split, length)) {
                return Ok(rounds);
            }
        }
        let Some((rank, least)) = fitting.least else {
            // The schedule can run none of them, and says why.
            return Ok(vec![Round { split: split(splitter.clone())?, recomputed: layout.recomputed_parts().to_vec() }]);
        };
        let (least, bytes) = (ByteSize(least), ByteSize(self.budgets[rank.0]));
        let reason = format!("this batch needs {least:.2} on rank {rank}, over the budget of {bytes:.2}");
        Err(Error::TooLarge { reason: format!("{reason}: it is larger than any that the layout was planned for") })
    }
}

impl Fitting<'_, '_> {
    /// The planned grain if it needs no more recomputation than planned, and otherwise the fastest of its count and its
    /// doubles, with rows cut or whole.
    fn in_one_round(
        &mut self,
        is_open: bool,
        split: impl Fn(Grain) -> Result<BatchSplit>,
    ) -> Result<Option<Vec<Round>>> {
        let recomputed = |flags: &[bool]| flags.iter().filter(|&&is| is).count();
        let (planned, Grain { mut count, cuts_rows }) = (recomputed(self.layout.recomputed_parts()), self.fitter.grain);
        let mut best: Option<(Vec<Round>, f64)> = None;
        loop {
            let mut splits = vec![split(Grain { count, cuts_rows })?, split(Grain { count, cuts_rows: !cuts_rows })?];
            splits.dedup_by_key(|split| split.slices());
            for split in &splits {
                let found = self.in_rounds(split, split.sizes.len().max(1));
                let is_as_planned = |round: &Round| recomputed(&round.recomputed) <= planned;
                let is_good = found.as_ref().is_some_and(|(rounds, _)| rounds.iter().all(is_as_planned));
                best = best.into_iter().chain(found).min_by(|a, b| a.1.total_cmp(&b.1));
                if is_good {
                    return Ok(best.map(|(rounds, _)| rounds));
                }
            }
            count *= 2;
            if !is_open || splits.iter().all(|split| 2 * split.sizes.len() < count) {
                return Ok(best.map(|(rounds, _)| rounds));
            }
        }
    }

    /// Rounds of `length` microbatches and their time, if the schedule can run them and they fit.
    fn in_rounds(&mut self, split: &BatchSplit, length: usize) -> Option<(Vec<Round>, f64)> {
        let BatchFitter { sizing, budgets, .. } = self.fitter;
        let (mut rounds, mut total) = (Vec::new(), 0.0);
        for split in split.chunks(length) {
            let mut load = sizing.load(&split, &self.lengths);
            load.has_gradients = self.has_gradients || !rounds.is_empty();
            let schedule = self.plans.get(self.layout, true, &split).ok()?.schedule();
            let fit =
                sizing.memory.fit(self.layout, schedule, &load, budgets, sizing.choices.recompute_layers.is_none());
            let closest = |over| {
                self.least.into_iter().chain([over]).min_by_key(|&(rank, peak): &(Rank, u64)| peak - budgets[rank.0])
            };
            let (recomputed, time) = fit.map_err(closest).map_err(|least| self.least = least).ok()?;
            rounds.push(Round { split, recomputed });
            total += time;
        }
        Some((rounds, total))
    }
}
