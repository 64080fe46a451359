//! Which rows of a batch go into which microbatch of which replica.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use girandole_schedules::{Microbatches, ScheduleKind};

use crate::error::{Error, Result};
use crate::model::{Batch, MicrobatchRows, Model, groups, unpadded_lengths};
use crate::parallel::Mesh;
use crate::ranges::share;

/// `Auto` makes more microbatches rather than let the mean one pass this many tokens, since larger ones take more
/// memory and run no faster.
const MOST_TOKENS: usize = 8192;
/// It keeps plans within their limit of stages times microbatches.
const MOST_MICROBATCHES: usize = 1024;

/// How a rank cuts batches.
#[derive(Clone, Debug)]
pub(crate) struct Splitter {
    microbatches: Microbatches,
    /// The count for `Auto`, where a schedule file or a cap on held microbatches leaves no choice.
    fixed_count: Option<usize>,
    /// In place of a least count, for one rank.
    microbatch_tokens: Option<usize>,
    mesh: Mesh,
}

/// One replica's microbatches.
pub(crate) struct BatchSplit {
    pub microbatches: Vec<MicrobatchRows>,
    /// What the planner takes their sizes to be.
    pub sizes: Vec<usize>,
}

impl BatchSplit {
    /// Runs of this many microbatches.
    pub fn chunks(&self, length: usize) -> impl Iterator<Item = Self> {
        let runs = self.microbatches.chunks(length).zip(self.sizes.chunks(length));
        runs.map(|(microbatches, sizes)| Self { microbatches: microbatches.to_vec(), sizes: sizes.to_vec() })
    }

    /// A microbatch to time the layers on. There must be at least one.
    pub fn of_mean_size(&self, model: &dyn Model, batch: &dyn Batch) -> MicrobatchRows {
        let mean = self.sizes.iter().sum::<usize>().div_ceil(self.sizes.len());
        if mean == 1 {
            return self.microbatches[self.microbatches.len() / 2].clone();
        }
        MicrobatchRows::new(batch, 0..groups(batch)[mean - 1].end, 0, unpadded_lengths(model, batch).as_deref())
    }
}

impl Splitter {
    pub fn new(microbatches: Microbatches, schedule: &ScheduleKind, is_capped: bool, mesh: Mesh) -> Self {
        let fixed_count = match schedule {
            ScheduleKind::Custom(file) => Some(file.microbatches()),
            _ => is_capped.then_some(Microbatches::DEFAULT_COUNT),
        };
        Self { microbatches, fixed_count, microbatch_tokens: None, mesh }
    }

    /// One rank has no bubble to hide, so it can take as few microbatches as keep them within this many tokens.
    pub fn filling(self, tokens: Option<usize>) -> Self {
        Self { microbatch_tokens: tokens.filter(|_| self.mesh.depth == 1), ..self }
    }

    /// Whether the count is left to choose.
    pub fn is_open(&self) -> bool {
        self.microbatches == Microbatches::Auto && self.fixed_count.is_none()
    }

    /// The same with this count, if that is open.
    pub fn with_count(&self, count: usize) -> Self {
        let fixed_count = if self.is_open() { Some(count.clamp(1, MOST_MICROBATCHES)) } else { self.fixed_count };
        Self { fixed_count, ..self.clone() }
    }

    /// The smallest microbatches that a budget may fall back on. Given ones are cut further only for a model that takes
    /// unpadded rows, since its layers cannot mix rows.
    pub fn finest(&self, model: &dyn Model) -> Self {
        let opened = Self { microbatches: Microbatches::Auto, fixed_count: None, ..*self };
        if model.unpadded_row_cost(1).is_some() { &opened } else { self }.with_count(usize::MAX)
    }

    /// The splitters that a budget chooses among for a batch, with ever more microbatches: those of about 1, 2, 3, 4,
    /// 6, 8 or 12 rows, and so on.
    pub fn choices(&self, rows: usize) -> Vec<Self> {
        let own = rows.div_ceil(self.mesh.replicas).max(1);
        let sizes = (0..usize::BITS).map(|power| 1 << power).take_while(|&size| size / 2 < own);
        let mut counts: Vec<_> =
            sizes.flat_map(|size| [size, size + size / 2]).map(|size| own.div_ceil(size)).collect();
        counts.reverse();
        let mut all: Vec<_> = counts.into_iter().map(|count| self.with_count(count)).collect();
        all.dedup_by_key(|splitter| splitter.fixed_count);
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
        let groups = groups(batch);
        let costs: Vec<f64> = groups.iter().map(|group| costs[group.clone()].iter().sum()).collect();
        let all: Vec<usize> = (0..groups.len()).collect();
        let own = balance(&all, &costs, self.mesh.replicas).swap_remove(self.mesh.replica);
        let rows_of = |own: &[usize]| own.iter().flat_map(|&group| groups[group].clone()).collect::<Vec<_>>();
        let tokens = lengths.as_ref().map_or(0, |lengths| rows_of(&own).into_iter().map(|row| lengths[row]).sum());
        let dealt = balance(&own, &costs, self.auto_count(tokens).min(own.len()));
        let select = |own: &Vec<usize>| MicrobatchRows::new(batch, rows_of(own), earlier_rows, lengths.as_deref());
        // As their costs are equal, one plan serves every batch with as many microbatches.
        Ok(BatchSplit { sizes: vec![1; dealt.len()], microbatches: dealt.iter().map(select).collect() })
    }

    /// Microbatches of neighbouring rows, in the batch's order.
    pub fn in_order(&self, batch: &dyn Batch, earlier_rows: usize, lengths: Option<&[usize]>) -> Result<BatchSplit> {
        let groups = groups(batch);
        let mut own = groups[share(groups.len(), self.mesh.replicas, self.mesh.replica)].iter().cloned();
        let sizes = match (&self.microbatches, self.fixed_count) {
            (Microbatches::Auto, Some(count)) => Microbatches::Count(count).cover(own.len()),
            (microbatches, _) => microbatches.cover(own.len()),
        }?;
        let select =
            |&size: &usize| MicrobatchRows::new(batch, own.by_ref().take(size).flatten(), earlier_rows, lengths);
        Ok(BatchSplit { microbatches: sizes.iter().map(select).collect(), sizes })
    }

    /// Four microbatches for each rank keep the bubble of 1F1B below a fifth. The count grows by doubling, so that
    /// batches of other sizes need few other plans.
    fn auto_count(&self, tokens: usize) -> usize {
        let (least, most_tokens) = match self.microbatch_tokens {
            Some(most_tokens) if tokens > 0 => (1, most_tokens),
            _ => (Microbatches::DEFAULT_COUNT.max(4 * self.mesh.depth), MOST_TOKENS),
        };
        let count = least * tokens.div_ceil(least * most_tokens).next_power_of_two();
        self.fixed_count.unwrap_or(count.min(MOST_MICROBATCHES))
    }
}

/// Deals rows, or groups that count as one, into `count` piles of about equal cost, the costliest pile first. Each row
/// goes, costliest first, to the pile that costs least so far. Rows of one cost stay in their order.
fn balance(rows: &[usize], costs: &[f64], count: usize) -> Vec<Vec<usize>> {
    if rows.iter().all(|&row| costs[row] == costs[rows[0]]) {
        return (0..count).map(|pile| rows[share(rows.len(), count, pile)].to_vec()).collect();
    }
    let mut order = rows.to_vec();
    order.sort_by(|&a, &b| costs[b].total_cmp(&costs[a]));
    // Floats that are not negative order as their bits do. Among piles of one cost, an empty one comes first.
    let mut lightest: BinaryHeap<_> = (0..count).map(|_| Reverse((0f64.to_bits(), Vec::new()))).collect();
    for row in order {
        let Reverse((cost, mut pile)) = lightest.pop().expect("rows are dealt to at least one pile");
        pile.push(row);
        lightest.push(Reverse(((f64::from_bits(cost) + costs[row]).to_bits(), pile)));
    }
    let mut piles: Vec<_> = lightest.into_sorted_vec().into_iter().map(|Reverse((_, pile))| pile).collect();
    piles.iter_mut().for_each(|pile| pile.sort_unstable());
    piles
}

#[cfg(test)]
mod tests {
    use super::*;
    use girandole_kernels::Key;

    #[test]
    fn piles_hold_each_row_once_and_cost_about_the_same() {
        let costs: Vec<f64> = (0..64).map(|row| (4.0 * Key::new(row).uniform()).exp()).collect();
        let piles = balance(&(0..64).collect::<Vec<_>>(), &costs, 8);
        let totals: Vec<f64> = piles.iter().map(|pile| pile.iter().map(|&row| costs[row]).sum()).collect();
        assert!(totals.is_sorted_by(|a, b| a + 1e-9 >= *b) && totals[0] < 1.02 * totals[7], "{totals:?}");
        let mut rows = piles.concat();
        rows.sort_unstable();
        assert_eq!(rows, (0..64).collect::<Vec<_>>());
    }

    #[test]
    fn rows_that_cost_nothing_leave_no_pile_empty_and_equal_rows_stay_in_order() {
        assert!(balance(&[0, 1, 2, 3], &[0.0, 5.0, 0.0, 0.0], 4).iter().all(|pile| pile.len() == 1));
        assert_eq!(balance(&[0, 1, 2], &[2.0; 3], 2), [vec![0, 1], vec![2]]);
    }
}
