//! Which rows of a batch, and which slices of them, go into which microbatch of which replica.

use std::ops::Range;

use girandole_schedules::{MaxSlice, Microbatches, ScheduleKind};
use serde::{Deserialize, Serialize};

use super::BatchSplit;
use super::packing::{at_most, balance, deal, equal_slices};
use crate::error::{Error, Result};
use crate::model::{Batch, MicrobatchRows, Model, groups, unpadded_lengths};
use crate::parallel::Mesh;
use crate::ranges::share;

/// `Auto` makes more microbatches rather than let the mean one pass this many tokens, since larger ones take more
/// memory and run no faster.
const MOST_TOKENS: usize = 8192;
/// It keeps plans within their limit of stages times microbatches.
const MOST_MICROBATCHES: usize = 1024;

/// How finely `Auto` cuts a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Grain {
    /// Of microbatches. Slices may make a few more, and few rows fewer.
    pub count: usize,
    /// Whether a row that costs more than a microbatch should is cut.
    pub cuts_rows: bool,
}

/// How a rank cuts batches.
#[derive(Clone, Debug)]
pub(crate) struct Splitter {
    microbatches: Microbatches,
    /// Whether a schedule file or a cap on held microbatches leaves no choice of the grain.
    is_fixed: bool,
    grain: Grain,
    /// The count doubles until the mean microbatch has at most this many tokens.
    most_tokens: Option<usize>,
    /// For a model that takes slices, the least mean length of those that are cut for their cost.
    least_slice: Option<usize>,
    /// The most tokens of a slice.
    most_slice: usize,
    mesh: Mesh,
}

impl Splitter {
    /// Four microbatches for each rank keep the bubble of 1F1B below a fifth.
    pub fn new(microbatches: Microbatches, schedule: &ScheduleKind, is_capped: bool, mesh: Mesh) -> Self {
        let fixed_count = match schedule {
            ScheduleKind::Custom(file) => Some(file.microbatches()),
            _ => is_capped.then_some(Microbatches::DEFAULT_COUNT),
        };
        let (is_fixed, count) = (fixed_count.is_some(), Microbatches::DEFAULT_COUNT.max(4 * mesh.depth));
        let grain = Grain { count: fixed_count.unwrap_or(count), cuts_rows: !is_fixed && mesh.depth > 1 };
        let most_tokens = (!is_fixed).then_some(MOST_TOKENS);
        Self { microbatches, is_fixed, grain, most_tokens, least_slice: None, most_slice: usize::MAX, mesh }
    }

    /// One rank has no bubble to hide, so it can take as few microbatches as keep them within this many tokens.
    pub fn filling(self, tokens: Option<usize>) -> Self {
        match tokens.filter(|_| self.mesh.depth == 1 && !self.is_fixed) {
            None => self,
            most_tokens => Self { most_tokens, grain: Grain { count: 1, ..self.grain }, ..self },
        }
    }

    /// `least` is `None` if the model takes no slices.
    pub fn slicing(self, most: MaxSlice, least: Option<usize>) -> Self {
        let most_slice = if let MaxSlice::Tokens(tokens) = most { tokens.max(1) } else { usize::MAX };
        Self { least_slice: least.filter(|_| most != MaxSlice::None), most_slice, ..self }
    }

    /// The same with no slices at all.
    pub fn whole_rows(&self) -> Self {
        Self { least_slice: None, ..self.clone() }
    }

    /// Whether the grain is left to choose.
    pub fn is_open(&self) -> bool {
        self.microbatches == Microbatches::Auto && !self.is_fixed
    }

    /// The same with this grain, if that is open. Larger batches still get more microbatches.
    pub fn at_least(&self, Grain { count, cuts_rows }: Grain) -> Self {
        let grain = Grain { count: count.clamp(1, MOST_MICROBATCHES), cuts_rows };
        Self { grain: if self.is_open() { grain } else { self.grain }, ..self.clone() }
    }

    /// The same with this grain for all batches, if that is open.
    pub fn with(&self, grain: Grain) -> Self {
        Self { most_tokens: None, ..self.at_least(grain) }
    }

    /// The smallest microbatches that a budget may fall back on. Given ones are cut further only for a model that takes
    /// unpadded rows, since its layers cannot mix rows.
    pub fn finest(&self, model: &dyn Model, cuts_rows: bool) -> Self {
        let opened = Self { microbatches: Microbatches::Auto, is_fixed: false, ..*self };
        if model.unpadded_row_cost(1).is_some() { &opened } else { self }.with(Grain { count: usize::MAX, cuts_rows })
    }

    /// The grain that it gives to a replica's share of this many tokens. The count grows by doubling, so that batches of
    /// other sizes need few other plans.
    pub fn grain(&self, tokens: usize) -> Grain {
        let (least, is_filling) = (self.grain.count, self.most_tokens.is_some_and(|most| most != MOST_TOKENS));
        let count = match self.most_tokens {
            Some(_) if is_filling && tokens == 0 => Microbatches::DEFAULT_COUNT,
            Some(most) => (least * tokens.div_ceil(least * most).next_power_of_two()).min(MOST_MICROBATCHES),
            None => least,
        };
        Grain { count, ..self.grain }
    }

    /// The groups of rows and the tokens in this replica's share of a batch.
    pub fn share(&self, model: &dyn Model, batch: &dyn Batch) -> Result<[usize; 2]> {
        let all = self.whole_rows().split(model, batch, 0)?.microbatches;
        let groups = all.iter().map(|own| own.spans().chunk_by(|a, b| a.group == b.group).count()).sum::<usize>();
        Ok([groups.max(1), all.iter().filter_map(|own| Some(own.unpadded()?.tokens())).sum()])
    }

    /// The grains that a search chooses among for a replica's share of a batch, the likeliest first. With no budget they
    /// are its own and a few finer ones. A budget starts with those that take least memory.
    pub fn choices(&self, [rows, tokens]: [usize; 2], has_budget: bool) -> Vec<Grain> {
        let own = self.grain(tokens);
        let most = self.least_slice.map_or(0, |least| tokens / least).max(rows).min(MOST_MICROBATCHES);
        let steps = (0..16).map(|power| 1usize << power).flat_map(|step| [step, step + step / 2]);
        let mut all = vec![own];
        if self.is_open() && has_budget {
            // Microbatches of about 1, 2, 3, 4, 6, 8 or 12 rows and so on, and then rows in that many slices.
            let counts = steps.flat_map(|step| [rows.div_ceil(step), (rows * step).min(most)]);
            all = counts.map(|count| Grain { count, cuts_rows: own.cuts_rows || count > rows }).collect();
            all.sort_by_key(|grain| (16 * grain.count.max(own.count) / grain.count.min(own.count), grain.count));
            all.splice(..0, [Grain { count: rows, cuts_rows: false }, Grain { count: most, cuts_rows: true }]);
        } else if self.is_open() && own.cuts_rows {
            all.extend([2, 4, 8].map(|factor| Grain { count: (own.count * factor).min(most.max(own.count)), ..own }));
        }
        all.dedup();
        all
    }

    /// Microbatches for training or evaluation. `earlier_rows` came before this batch in the step.
    pub fn split(&self, model: &dyn Model, batch: &dyn Batch, earlier_rows: usize) -> Result<BatchSplit> {
        let lengths = unpadded_lengths(model, batch);
        let cost = |row| batch.row_cost(row).or_else(|| model.unpadded_row_cost(lengths.as_ref()?[row]));
        let costs = (self.microbatches == Microbatches::Auto).then(|| (0..batch.rows()).map(cost).collect());
        let Some(costs): Option<Vec<f64>> = costs.flatten() else {
            return self.in_order(batch, earlier_rows, lengths.as_deref());
        };
        if let Some(row) = costs.iter().position(|cost| !(cost.is_finite() && *cost >= 0.0)) {
            return Err(Error::Invalid(format!("the cost of row {row} is {}, not a number of 0 or more", costs[row])));
        }
        let (groups, lengths) = (groups(batch), lengths.as_deref());
        let costs: Vec<f64> = groups.iter().map(|group| costs[group.clone()].iter().sum()).collect();
        let mut own =
            balance(&Vec::from_iter(0..groups.len()), &costs, self.mesh.replicas).swap_remove(self.mesh.replica);
        let rows_of = |own: &[usize]| own.iter().flat_map(|&group| groups[group].clone()).collect::<Vec<_>>();
        let Grain { count, cuts_rows } =
            self.grain(lengths.map_or(0, |all| rows_of(&own).iter().map(|&row| all[row]).sum()));
        let cost_of = |own: &[usize]| own.iter().map(|&group| costs[group]).sum::<f64>();
        let (each, mut slices, mut held) = (cost_of(&own) / count as f64, Vec::new(), Vec::new());

        let up_to = |end: usize| model.unpadded_row_cost(end).filter(|cost| cost.is_finite()).unwrap_or(0.0).max(0.0);
        own.retain(|&group| {
            let wanted = if cuts_rows { (costs[group] / each).round() as usize } else { 1 };
            let Some(cut) = self.cut(&groups[group], lengths, wanted, up_to) else { return true };
            let whole = up_to(cut[cut.len() - 1].end).max(f64::MIN_POSITIVE);
            held.extend(cut.iter().map(|own| costs[group] * (up_to(own.end) - up_to(own.start)).max(0.0) / whole));
            slices.extend(cut.into_iter().map(|positions| (groups[group].start, positions)));
            false
        });
        let piles = if slices.is_empty() {
            balance(&own, &costs, count.min(own.len()))
        } else {
            let more = count.saturating_sub(slices.len()).max((cost_of(&own) / each) as usize).min(own.len());
            deal(&own, &costs, &[held, vec![0.0; more]].concat())
        };
        let (mut split, mut slices) = (BatchSplit::default(), slices.into_iter());
        for pile in piles {
            let (first, positions) = slices.next().unzip();
            if first.is_some() || !pile.is_empty() {
                let rows = MicrobatchRows::new(batch, first.into_iter().chain(rows_of(&pile)), earlier_rows, lengths);
                // As their costs are equal, one plan serves every batch with as many microbatches and slices.
                split.push(positions.into_iter().fold(rows, MicrobatchRows::sliced), 1);
            }
        }
        Ok(split)
    }

    /// Microbatches of neighbouring rows, in the batch's order. A row that is too long gets its own, ahead of those.
    pub fn in_order(&self, batch: &dyn Batch, earlier_rows: usize, lengths: Option<&[usize]>) -> Result<BatchSplit> {
        let groups = groups(batch);
        let mut own = groups[share(groups.len(), self.mesh.replicas, self.mesh.replica)].iter().cloned();
        let sizes = match (&self.microbatches, self.most_tokens) {
            (Microbatches::Auto, None) => Microbatches::Count(self.grain.count).cover(own.len()),
            (microbatches, _) => microbatches.cover(own.len()),
        }?;
        let mut split = BatchSplit::default();
        for size in sizes {
            let mut whole = Vec::new();
            for group in own.by_ref().take(size) {
                let Some(cut) = self.cut(&group, lengths, 1, |_| 0.0) else {
                    whole.push(group);
                    continue;
                };
                let row = MicrobatchRows::new(batch, group, earlier_rows, lengths);
                cut.into_iter().for_each(|positions| split.push(row.clone().sliced(positions), 1));
            }
            if !whole.is_empty() {
                split.push(
                    MicrobatchRows::new(batch, whole.iter().cloned().flatten(), earlier_rows, lengths),
                    whole.len(),
                );
            }
        }
        Ok(split)
    }

    /// The slices of a row that is alone in its group, if it gets several. It should get `wanted` for its cost.
    fn cut(
        &self,
        group: &Range<usize>,
        lengths: Option<&[usize]>,
        wanted: usize,
        cost: impl Fn(usize) -> f64,
    ) -> Option<Vec<Range<usize>>> {
        let (least, length) = (self.least_slice?, lengths.filter(|_| group.len() == 1)?[group.start]);
        let count = wanted.min(length / least).max(1);
        if count == 1 && length <= self.most_slice {
            return None;
        }
        let slices = equal_slices(length, count, cost).into_iter().flat_map(|slice| at_most(slice, self.most_slice));
        Some(slices.collect::<Vec<_>>()).filter(|slices| slices.len() > 1)
    }
}
