//! Which rows of a batch go into which microbatch of which replica.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use girandole_schedules::{Microbatches, ScheduleKind};

use crate::batch::share;
use crate::coordinates::Coordinates;
use crate::microbatch::{Selection, unpadded_lengths};
use crate::{Batch, Error, Model, Result};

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
    coordinates: Coordinates,
}

/// One replica's microbatches.
pub(crate) struct Split {
    pub selections: Vec<Selection>,
    /// What the planner takes their sizes to be.
    pub sizes: Vec<usize>,
}

impl Split {
    /// Runs of this many microbatches.
    pub fn chunks(&self, length: usize) -> impl Iterator<Item = Self> {
        let runs = self.selections.chunks(length).zip(self.sizes.chunks(length));
        runs.map(|(selections, sizes)| Self { selections: selections.to_vec(), sizes: sizes.to_vec() })
    }

    /// A microbatch to time the layers on. There must be at least one.
    pub fn of_mean_size(&self, model: &dyn Model, batch: &dyn Batch) -> Selection {
        let rows = match self.sizes.iter().sum::<usize>().div_ceil(self.sizes.len()) {
            1 => self.selections[self.selections.len() / 2].rows().to_vec(),
            mean => (0..mean).collect(),
        };
        Selection::new(rows, 0, unpadded_lengths(model, batch).as_deref())
    }
}

impl Splitter {
    pub fn new(microbatches: Microbatches, schedule: &ScheduleKind, is_capped: bool, coordinates: Coordinates) -> Self {
        let fixed_count = match schedule {
            ScheduleKind::Custom(file) => Some(file.microbatches()),
            _ => is_capped.then_some(Microbatches::DEFAULT_COUNT),
        };
        Self { microbatches, fixed_count, microbatch_tokens: None, coordinates }
    }

    /// One rank has no bubble to hide, so it can take as few microbatches as keep them within this many tokens.
    pub fn filling(self, tokens: Option<usize>) -> Self {
        Self { microbatch_tokens: tokens.filter(|_| self.coordinates.depth == 1), ..self }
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
        let own = rows.div_ceil(self.coordinates.replicas).max(1);
        let sizes = (0..usize::BITS).map(|power| 1 << power).take_while(|&size| size / 2 < own);
        let mut counts: Vec<_> =
            sizes.flat_map(|size| [size, size + size / 2]).map(|size| own.div_ceil(size)).collect();
        counts.reverse();
        let mut all: Vec<_> = counts.into_iter().map(|count| self.with_count(count)).collect();
        all.dedup_by_key(|splitter| splitter.fixed_count);
        all
    }

    /// Microbatches for training or evaluation. `earlier_rows` came before this batch in the step.
    pub fn split(&self, model: &dyn Model, batch: &dyn Batch, earlier_rows: usize) -> Result<Split> {
        let lengths = unpadded_lengths(model, batch);
        let cost = |row| batch.row_cost(row).or_else(|| model.unpadded_row_cost(lengths.as_ref()?[row]));
        let costs = (self.microbatches == Microbatches::Auto).then(|| (0..batch.rows()).map(cost).collect());
        let Some(costs): Option<Vec<f64>> = costs.flatten() else {
            return self.in_order(batch.rows(), earlier_rows, lengths.as_deref());
        };
        if let Some(row) = costs.iter().position(|cost| !(cost.is_finite() && *cost >= 0.0)) {
            return Err(Error::Invalid(format!("the cost of row {row} is {}, not a number of 0 or more", costs[row])));
        }
        let all: Vec<usize> = (0..batch.rows()).collect();
        let own = balance(&all, &costs, self.coordinates.replicas).swap_remove(self.coordinates.replica);
        let tokens = lengths.as_ref().map_or(0, |lengths| own.iter().map(|&row| lengths[row]).sum());
        let groups = balance(&own, &costs, self.auto_count(tokens).min(own.len()));
        let select = |rows| Selection::new(rows, earlier_rows, lengths.as_deref());
        // As their costs are equal, one plan serves every batch with as many microbatches.
        Ok(Split { sizes: vec![1; groups.len()], selections: groups.into_iter().map(select).collect() })
    }

    /// Microbatches of neighbouring rows, in the batch's order.
    pub fn in_order(&self, rows: usize, earlier_rows: usize, lengths: Option<&[usize]>) -> Result<Split> {
        let mut own = share(rows, self.coordinates.replicas, self.coordinates.replica);
        let sizes = match (&self.microbatches, self.fixed_count) {
            (Microbatches::Auto, Some(count)) => Microbatches::Count(count).cover(own.len()),
            (microbatches, _) => microbatches.cover(own.len()),
        }?;
        let select = |&size: &usize| Selection::new(own.by_ref().take(size).collect(), earlier_rows, lengths);
        Ok(Split { selections: sizes.iter().map(select).collect(), sizes })
    }

    /// Four microbatches for each rank keep the bubble of 1F1B below a fifth. The count grows by doubling, so that
    /// batches of other sizes need few other plans.
    fn auto_count(&self, tokens: usize) -> usize {
        let (least, most_tokens) = match self.microbatch_tokens {
            Some(most_tokens) if tokens > 0 => (1, most_tokens),
            _ => (Microbatches::DEFAULT_COUNT.max(4 * self.coordinates.depth), MOST_TOKENS),
        };
        let count = least * tokens.div_ceil(least * most_tokens).next_power_of_two();
        self.fixed_count.unwrap_or(count.min(MOST_MICROBATCHES))
    }
}

/// Deals `rows` into `count` groups of about equal cost, the costliest group first. Each row goes, costliest first, to
/// the group that costs least so far. Rows of one cost stay in their order.
fn balance(rows: &[usize], costs: &[f64], count: usize) -> Vec<Vec<usize>> {
    if rows.iter().all(|&row| costs[row] == costs[rows[0]]) {
        return (0..count).map(|group| rows[share(rows.len(), count, group)].to_vec()).collect();
    }
    let mut order = rows.to_vec();
    order.sort_by(|&a, &b| costs[b].total_cmp(&costs[a]));
    // Floats that are not negative order as their bits do. Among groups of one cost, an empty one comes first.
    let mut lightest: BinaryHeap<_> = (0..count).map(|_| Reverse((0f64.to_bits(), Vec::new()))).collect();
    for row in order {
        let Reverse((cost, mut group)) = lightest.pop().expect("rows are dealt to at least one group");
        group.push(row);
        lightest.push(Reverse(((f64::from_bits(cost) + costs[row]).to_bits(), group)));
    }
    let mut groups: Vec<_> = lightest.into_sorted_vec().into_iter().map(|Reverse((_, group))| group).collect();
    groups.iter_mut().for_each(|group| group.sort_unstable());
    groups
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Key;

    #[test]
    fn groups_hold_each_row_once_and_cost_about_the_same() {
        let costs: Vec<f64> = (0..64).map(|row| (4.0 * Key::new(row).uniform()).exp()).collect();
        let groups = balance(&(0..64).collect::<Vec<_>>(), &costs, 8);
        let totals: Vec<f64> = groups.iter().map(|group| group.iter().map(|&row| costs[row]).sum()).collect();
        assert!(totals.is_sorted_by(|a, b| a + 1e-9 >= *b) && totals[0] < 1.02 * totals[7], "{totals:?}");
        let mut rows = groups.concat();
        rows.sort_unstable();
        assert_eq!(rows, (0..64).collect::<Vec<_>>());
    }

    #[test]
    fn rows_that_cost_nothing_leave_no_group_empty_and_equal_rows_stay_in_order() {
        assert!(balance(&[0, 1, 2, 3], &[0.0, 5.0, 0.0, 0.0], 4).iter().all(|group| group.len() == 1));
        assert_eq!(balance(&[0, 1, 2], &[2.0; 3], 2), [vec![0, 1], vec![2]]);
    }
}
