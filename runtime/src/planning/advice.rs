//! What would fit, for a job that does not.

use girandole_schedules::ScheduleKind;

use super::forecast::describe;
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

impl Sizing<'_> {
    /// The least memory that a rank needs, or `None` if the settings cannot be used.
    fn least(&self, settings: (&Choices, usize), batch: &dyn Batch, largest: Option<EqualRows>) -> Option<u64> {
        let choices = Choices { memory: Some(0), ..settings.0.clone() };
        self.search((&choices, settings.1), batch, largest, true).ok().map(|(outcome, _)| outcome.best.peak)
    }

    /// For a budget of `bytes` under which the best layout needs `least`.
    pub(super) fn advice(
        &self,
        bytes: u64,
        least: u64,
        batch: &dyn Batch,
        largest: Option<EqualRows>,
    ) -> Result<String> {
        let mut ways = vec![format!("in a budget of {}", at_least(least))];
        let open = self.choices.opened();
        if self.least((&open, self.depth), batch, largest).is_some_and(|least| least <= bytes) {
            ways.push("with the schedule, partition, microbatches and recomputation left open".into());
        } else {
            ways.extend(self.other_jobs(bytes, true, batch, largest));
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
        let open = Choices { memory: Some(bytes), ..self.choices.opened() };
        let Ok((outcome, loads)) = self.search((&open, self.depth), batch, largest, false) else {
            return String::new();
        };
        let (layout, microbatches) = (&outcome.best.layout, loads[outcome.best.load].sizes.len());
        if outcome.best.peak <= bytes {
            let budget = at_least(bytes);
            return format!(
                "It would fit under a memory budget of {budget}: {layout}, {}",
                describe(layout, microbatches)
            );
        }
        let mut ways = vec![format!("with {} for each rank and that as its budget", at_least(outcome.best.peak))];
        ways.extend(self.other_jobs(bytes, ranks_add_memory, batch, largest));
        format!("It would fit {}", ways.join(", or "))
    }

    /// Deeper pipelines and shorter rows that fit `bytes`, with all else left open.
    fn other_jobs(&self, bytes: u64, may_deepen: bool, batch: &dyn Batch, largest: Option<EqualRows>) -> Vec<String> {
        let (open, layers) =
            (Choices { schedule: Some(ScheduleKind::OneFOneB), ..self.choices.opened() }, self.model.layer_count());
        let fits =
            |depth, batch, largest| self.least((&open, depth), batch, largest).is_some_and(|least| least <= bytes);
        let doubled = |&depth: &usize| (may_deepen && depth < layers).then(|| (2 * depth).min(layers));
        let deeper = std::iter::successors(doubled(&self.depth), doubled).find(|&depth| fits(depth, batch, largest));

        let longest =
            largest.map(|rows| rows.length).or((0..batch.rows()).filter_map(|row| batch.row_length(row)).max());
        let halves =
            std::iter::successors(longest, |length| Some(length / 2)).skip(1).take_while(|&length| length >= 16);
        let shorter: Vec<_> = halves.map(|length| EqualRows { rows: batch.rows(), length }).collect();
        let shorter = shorter.iter().find(|&rows| fits(self.depth, rows, None));

        let deeper = deeper.map(|depth| format!("on a pipeline of {depth} ranks"));
        deeper.into_iter().chain(shorter.map(|rows| format!("with rows of {} tokens", rows.length))).collect()
    }
}

#[cfg(test)]
mod tests {
    use bytesize::ByteSize;

    use super::*;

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
