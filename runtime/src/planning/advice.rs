//! What would fit, for a job that does not.

use bytesize::ByteSize;
use girandole_schedules::{RankMemory, ScheduleKind};

use super::forecast::describe;
use super::search::Effort;
use super::{Choices, EqualRows, Sizing};
use crate::error::Result;
use crate::model::Batch;

/// Rounded up to three digits, in a form that `--memory` takes.
fn at_least(bytes: u64) -> String {
    let power = bytes.max(1).ilog(1024).min(4);
    let amount = bytes as f64 / 1024f64.powi(power as i32);
    let decimals = 2 - (amount as u64).max(1).ilog10().min(2) as usize;
    let scale = 10f64.powi(decimals as i32);
    // The added part covers the rounding of the parser.
    format!(
        "{:.decimals$}{}",
        (amount * scale + 1e-6).ceil() / scale,
        ["B", "KiB", "MiB", "GiB", "TiB"][power as usize]
    )
}

/// The peak of the rank that is fullest for any budget, and what it is made of, with the largest part first.
pub(super) fn fullest(ranks: &[RankMemory], budgets: &[u64]) -> String {
    let fullness = |&(rank, memory): &(usize, &RankMemory)| {
        memory.total() as f64 / budgets.get(rank).map_or(1.0, |&bytes| bytes as f64)
    };
    let Some((rank, memory)) = ranks.iter().enumerate().max_by(|a, b| fullness(a).total_cmp(&fullness(b))) else {
        return String::new();
    };
    let mut parts = Vec::from_iter(RankMemory::PARTS.into_iter().zip(memory.parts()).filter(|(_, bytes)| *bytes > 0));
    parts.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
    let parts: Vec<_> = parts.iter().map(|(name, bytes)| format!("{name} {}", ByteSize(*bytes))).collect();
    format!("rank {rank} holds {}: {}", ByteSize(memory.total()), parts.join(", "))
}

/// The least of `from..=to` that fits, if all above it do.
fn least_that(mut from: usize, to: usize, fits: impl Fn(usize) -> bool) -> Option<usize> {
    let mut enough = from;
    while !fits(enough) {
        (from, enough) = (enough + 1, Some(enough).filter(|&tried| tried < to).map(|tried| to.min(2 * tried))?);
    }
    while from < enough {
        let middle = from.midpoint(enough);
        if fits(middle) { enough = middle } else { from = middle + 1 }
    }
    Some(enough)
}

impl Sizing<'_> {
    /// For budgets of which the largest would have to be `least`, unless a host had the bytes `of_host`.
    pub(super) fn advice(
        &self,
        (least, of_host): (u64, Option<u64>),
        batch: &dyn Batch,
        largest: Option<EqualRows>,
    ) -> Result<String> {
        let scaled = |bytes: u64| (u128::from(bytes) * u128::from(least)).div_ceil(self.most().max(1).into()) as u64;
        let mut amounts: Vec<_> =
            self.choices.budgets(self.depth)?.into_iter().map(|bytes| at_least(scaled(bytes))).collect();
        amounts.truncate(if amounts.iter().all(|amount| *amount == amounts[0]) { 1 } else { amounts.len() });
        let mut ways = vec![format!("in a budget of {0} (--memory {0})", amounts.join(","))];
        ways.extend(
            of_host
                .map(|bytes| format!("by offload, with {0} of a host's memory (--host-memory {0})", at_least(bytes))),
        );
        let open = self.with(self.choices.opened(), self.depth);
        if open.fits(batch, largest) {
            ways.push("with the schedule, partition, microbatches and recomputation left open".into());
        } else {
            ways.extend(open.other_jobs(
                self.choices.memory.len() == 1 || self.choices.is_memory_found,
                batch,
                largest,
            ));
        }
        Ok(format!("It would fit {}", ways.join(", or ")))
    }

    /// For ranks that have `bytes` each. More ranks help only if each brings memory of its own.
    pub(super) fn advice_for_capacity(
        &self,
        bytes: u64,
        ranks_add_memory: bool,
        batch: &dyn Batch,
        largest: Option<EqualRows>,
    ) -> String {
        // CUDA and NCCL, or the system, need some too.
        let bytes = bytes / 10 * 9;
        let open = self.with(Choices { memory: vec![bytes], ..self.choices.opened() }, self.depth);
        let Ok(((outcome, loads, _), _)) = open.search_with_offload(batch, largest, Effort::Full) else {
            return String::new();
        };
        let (layout, load) = (&outcome.best.layout, &loads[outcome.best.load]);
        if outcome.best.peak <= bytes {
            let budget = at_least(bytes);
            return format!(
                "It would fit under a memory budget of {budget} (--memory {budget}): {layout}, {}",
                describe(layout, load)
            );
        }
        let mut ways = vec![format!("with {} for each rank and that as its budget", at_least(outcome.best.peak))];
        ways.extend(open.other_jobs(ranks_add_memory, batch, largest));
        format!("It would fit {}", ways.join(", or "))
    }

    /// The least depth, and shorter rows, that fit its budget. All else must be left open.
    fn other_jobs(&self, may_deepen: bool, batch: &dyn Batch, largest: Option<EqualRows>) -> Vec<String> {
        let (open, layers) = (&self.choices, self.model.layer_count());
        let quick = Choices { schedule: Some(ScheduleKind::OneFOneB), ..open.clone() };
        let fits = |choices: &Choices, depth, batch: &dyn Batch, largest| {
            let mut choices = choices.clone();
            if depth != self.depth {
                (choices.memory, choices.speeds) = (Vec::from_iter(choices.memory.iter().copied().min()), Vec::new());
            }
            self.with(choices, depth).fits(batch, largest)
        };
        let mut ways = Vec::new();
        if may_deepen && self.depth < layers {
            let deeper = least_that(self.depth + 1, layers, |depth| fits(&quick, depth, batch, largest));
            // Another schedule may take a little less.
            let one_fewer =
                |&depth: &usize| Some(depth - 1).filter(|&n| n > self.depth && fits(open, n, batch, largest));
            let least = std::iter::successors(deeper, one_fewer).last();
            ways.extend(least.map(|depth| format!("on a pipeline of {depth} ranks (--ranks {depth})")));
        }
        let longest =
            largest.map(|rows| rows.length).or((0..batch.rows()).filter_map(|row| batch.row_length(row)).max());
        let halves =
            std::iter::successors(longest, |length| Some(length / 2)).skip(1).take_while(|&length| length >= 16);
        let shorter = Vec::from_iter(halves.map(|length| EqualRows { rows: batch.rows(), length }));
        let shorter = shorter.get(shorter.partition_point(|rows| !fits(&quick, self.depth, rows, None)));
        ways.extend(shorter.map(|rows| format!("with rows of {0} tokens (--seq-len {0})", rows.length)));
        ways
    }
}

#[cfg(test)]
mod tests {
    use bytesize::ByteSize;

    use super::*;

    #[test]
    fn the_least_depth_is_found_between_doublings() {
        for least in 3..=40 {
            assert_eq!(least_that(3, 34, |depth| depth >= least), (least <= 34).then_some(least));
        }
    }

    #[test]
    fn a_suggested_budget_is_enough_and_little_more() {
        for bytes in (0..60).flat_map(|shift| [(1 << shift) - 1, 1 << shift, (1u64 << shift) / 7 * 9 + 300]) {
            let suggested = at_least(bytes).parse::<ByteSize>().unwrap().0;
            assert!(
                suggested >= bytes && suggested as f64 <= 1.011 * bytes as f64 + 1.0,
                "{bytes}: {}",
                at_least(bytes)
            );
        }
    }
}
