//! Keeps each batch within the budget, whatever its rows.

use bytesize::ByteSize;
use girandole_schedules::Layout;

use super::Sizing;
use super::sizing::Lengths;
use crate::batching::{BatchSplit, PlanCache, Round, Splitter};
use crate::error::{Error, Result};
use crate::model::Batch;

/// Chooses a batch's microbatches and recomputed layers. Every rank of a replica comes to the same ones.
pub(crate) struct BatchFitter<'m> {
    sizing: Sizing<'m>,
    bytes: u64,
    /// Of the typical batch.
    microbatches: usize,
    tokens: f64,
}

/// The search for one batch.
struct Fitting<'a, 'm> {
    fitter: &'a BatchFitter<'m>,
    lengths: Lengths,
    has_gradients: bool,
    layout: &'a mut Layout,
    plans: &'a mut PlanCache,
    /// The least that anything tried needs.
    least: u64,
}

impl<'m> BatchFitter<'m> {
    pub fn new(sizing: Sizing<'m>, bytes: u64, microbatches: usize, typical: &dyn Batch) -> Result<Self> {
        Ok(Self { tokens: Lengths::of(sizing.model, typical)?.total().max(1.0), sizing, bytes, microbatches })
    }

    /// For forward passes alone: microbatches of no more tokens than in training, as far as the rows allow.
    pub fn for_inference(&self, splitter: &Splitter, batch: &dyn Batch) -> Result<Splitter> {
        let scale = Lengths::of(self.sizing.model, batch)?.total() / self.tokens;
        Ok(splitter.with_count((self.microbatches as f64 * scale.max(1.0)).ceil() as usize))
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
        let mut fitting = Fitting { fitter: self, lengths, has_gradients, layout, plans, least: u64::MAX };
        let split = |splitter: Splitter| splitter.split(model, batch, earlier_rows);
        if let Some(rounds) = fitting.in_one_round(splitter.is_open(), |count| split(splitter.with_count(count)))? {
            return Ok(rounds);
        }
        for finer in [splitter.with_count(usize::MAX), splitter.finest(model)] {
            let split = split(finer)?;
            let mut lengths = std::iter::successors(Some(split.sizes.len()), |&n| (n > 1).then_some(n.div_ceil(2)));
            if let Some((rounds, _)) = lengths.find_map(|length| fitting.in_rounds(&split, length)) {
                return Ok(rounds);
            }
        }
        let (least, bytes) = (ByteSize(fitting.least), ByteSize(self.bytes));
        let reason = format!("this batch needs {least:.2} on a rank, over the budget of {bytes:.2}");
        Err(Error::TooLarge { reason: format!("{reason}: it is larger than any that the layout was planned for") })
    }
}

impl Fitting<'_, '_> {
    /// The planned count if it needs no more recomputation than planned, and otherwise the fastest of it and its doubles.
    fn in_one_round(
        &mut self,
        is_open: bool,
        split: impl Fn(usize) -> Result<BatchSplit>,
    ) -> Result<Option<Vec<Round>>> {
        let (planned, mut count) = (self.layout.recomputed().count(), self.fitter.microbatches);
        let mut best: Option<(Vec<Round>, f64)> = None;
        loop {
            let split = split(count)?;
            let found = self.in_rounds(&split, split.sizes.len().max(1));
            let is_as_planned = |round: &Round| round.recomputed.iter().filter(|&&is| is).count() <= planned;
            let is_good = found.as_ref().is_some_and(|(rounds, _)| rounds.iter().all(is_as_planned));
            best = best.into_iter().chain(found).min_by(|a, b| a.1.total_cmp(&b.1));
            if is_good || !is_open || split.sizes.len() < count {
                return Ok(best.map(|(rounds, _)| rounds));
            }
            count *= 2;
        }
    }

    /// Rounds of `length` microbatches and their time, if the schedule can run them and they fit.
    fn in_rounds(&mut self, split: &BatchSplit, length: usize) -> Option<(Vec<Round>, f64)> {
        let BatchFitter { sizing, bytes, .. } = self.fitter;
        let (mut rounds, mut total) = (Vec::new(), 0.0);
        for split in split.chunks(length) {
            let mut load = sizing.load(&split, &self.lengths);
            load.has_gradients = self.has_gradients || !rounds.is_empty();
            let schedule = self.plans.get(self.layout, true, &split.sizes).ok()?.schedule();
            let fit =
                sizing.memory.fit(self.layout, schedule, &load, *bytes, sizing.choices.recompute_layers.is_none());
            let (recomputed, time) = fit.map_err(|needed| self.least = self.least.min(needed)).ok()?;
            rounds.push(Round { split, recomputed });
            total += time;
        }
        Some((rounds, total))
    }
}
