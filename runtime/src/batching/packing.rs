//! Cutting long rows and packing short ones, so that microbatches cost the same.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use crate::ranges::share;

/// Slices of equal cost end at multiples of this, which suits attention's tiles.
const SLICE_ALIGNMENT: usize = 64;

/// The positions of up to `count` slices of equal cost, given the cost of a row's first so many. Later positions attend
/// to more, so their slices are shorter.
pub(super) fn equal_slices(length: usize, count: usize, cost: impl Fn(usize) -> f64) -> Vec<Range<usize>> {
    let (places, whole) = (Vec::from_iter((0..length).step_by(SLICE_ALIGNMENT)), cost(length));
    let start = |slice: usize| {
        let reached = |&at: &usize| cost(length.min(at + SLICE_ALIGNMENT / 2)) * count as f64 >= whole * slice as f64;
        places.get(places.partition_point(|at| !reached(at))).copied()
    };
    let mut bounds: Vec<_> = [0].into_iter().chain((1..count).filter_map(start)).chain([length]).collect();
    bounds.sort_unstable();
    bounds.dedup();
    bounds.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

/// `positions` in as few even pieces as have at most `most` each.
pub(super) fn at_most(positions: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let count = positions.len().div_ceil(most);
    let pieces = (0..count).map(move |piece| share(positions.end - positions.start, count, piece));
    pieces.map(move |piece| positions.start + piece.start..positions.start + piece.end)
}

/// Deals rows, or groups that count as one, into `count` piles of about equal cost, the costliest pile first. Rows of one
/// cost stay in their order.
pub(super) fn balance(rows: &[usize], costs: &[f64], count: usize) -> Vec<Vec<usize>> {
    if rows.iter().all(|&row| costs[row] == costs[rows[0]]) {
        return (0..count).map(|pile| rows[share(rows.len(), count, pile)].to_vec()).collect();
    }
    let mut piles = deal(rows, costs, &vec![0.0; count]);
    let cost = |pile: &Vec<usize>| pile.iter().map(|&row| costs[row]).sum::<f64>();
    piles.sort_by(|a, b| cost(b).total_cmp(&cost(a)));
    piles
}

/// Each row goes, costliest first, to the pile that costs least so far. The piles start at the costs `held`.
pub(super) fn deal(rows: &[usize], costs: &[f64], held: &[f64]) -> Vec<Vec<usize>> {
    let (mut order, mut piles) = (rows.to_vec(), vec![Vec::new(); held.len()]);
    order.sort_by(|&a, &b| costs[b].total_cmp(&costs[a]));
    // Floats that are not negative order as their bits do. Among piles of one cost, an empty one comes first.
    let mut lightest: BinaryHeap<_> =
        held.iter().zip(0..).map(|(cost, pile)| Reverse((cost.to_bits(), 0, pile))).collect();
    for row in order {
        let Reverse((cost, count, pile)): Reverse<(u64, usize, usize)> = lightest.pop().expect("there is a pile");
        piles[pile].push(row);
        lightest.push(Reverse(((f64::from_bits(cost) + costs[row]).to_bits(), count + 1, pile)));
    }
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

    #[test]
    fn slices_cover_their_row_cost_the_same_and_get_shorter() {
        let cost = |end: usize| (end * (end + 2500)) as f64;
        let slices = equal_slices(65_000, 16, cost);
        assert!(slices.iter().cloned().flatten().eq(0..65_000) && slices[0].len() > 4 * slices[15].len());
        let mean = cost(65_000) / 16.0;
        assert!(slices.iter().all(|slice| ((cost(slice.end) - cost(slice.start)) / mean - 1.0).abs() < 0.04));
        assert_eq!(Vec::from_iter(at_most(10..21, 5)), [10..14, 14..18, 18..21]);
    }
}
