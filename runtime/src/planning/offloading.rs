//! Choosing what waits in the host's memory, and whether the hosts have room for that.

use bytesize::ByteSize;
use girandole_schedules::memory::Fit;
use girandole_schedules::{Offload, ScheduleKind};

use super::search::{CLEARLY_FASTER, Effort, Found};
use super::{Choices, EqualRows, Forecast, Sizing};
use crate::error::{Error, Result};
use crate::model::Batch;

/// A step that is no slower than this, beside one with unlimited memory, leaves offload too little to gain.
const NEARLY_AS_FAST: f64 = 1.1;

/// A deeper pipeline has time to try offload under one schedule only, and until one way fits.
const DEEP: usize = 16;

/// What is tried, from what copies least to what copies most.
const WAYS: [&str; 5] =
    ["activations", "optimizer", "activations,optimizer", "optimizer,weights", "activations,optimizer,weights"];

impl Sizing<'_> {
    /// [`search`](Self::search), with any offload that is left open. Also returns the least that a host would need for a
    /// layout which fits the budget and not the hosts.
    pub(super) fn search_with_offload(
        &self,
        batch: &dyn Batch,
        largest: Option<EqualRows>,
        effort: Effort,
    ) -> Result<(Found, Option<u64>)> {
        if self.choices.offload.is_some() || !self.choices.has_budget() {
            return Ok((self.search(batch, largest, effort)?, None));
        }
        // If nothing can fit with no offload, only what unlimited memory would give is of use, and that is found sooner.
        let is_hopeless = !self.may_fit(Offload::default());
        let memory = if is_hopeless { vec![u64::MAX] } else { self.choices.memory.clone() };
        let first = self.with(Choices { memory, ..self.choices.clone() }, self.depth);
        let rough = if is_hopeless && effort == Effort::Full { Effort::Rough } else { effort };
        let (mut best, mut lacking) = (first.search(batch, largest, rough)?, None::<u64>);
        best.0.best.peak = if is_hopeless { u64::MAX } else { best.0.best.peak };
        let (fits, unlimited) = (|fit: &Fit| fit.peak <= self.most(), best.0.unlimited.time);
        let ways = WAYS.map(|way| way.parse::<Offload>().expect("these are its names"));
        let mut ways = Vec::from_iter(ways.into_iter().filter(|way| self.choices.can_offload_state || !way.optimizer));
        if effort == Effort::LeastMemory {
            ways.reverse();
        } else if self.has_large_state() {
            ways.sort_by_key(|way| (way.weights, !way.optimizer));
        }
        for way in ways {
            let fit = &best.0.best;
            let is_settled = effort == Effort::LeastMemory || fit.time <= NEARLY_AS_FAST * unlimited;
            if (fits(fit) && (is_settled || !self.may_gain(way, fit))) || !self.may_fit(way) {
                continue;
            }
            let schedule = self.only_schedule(way, fit).or(self.choices.schedule.clone());
            let own = self.with(Choices { offload: Some(way), schedule, ..self.choices.clone() }, self.depth);
            let Ok((mut found, loads, grains)) = own.search(batch, largest, effort) else { continue };
            let (other, load) = (&found.best, &loads[found.best.load]);
            if let Some((need, _)) = own.overfull_host(&own.forecast(&other.layout, &load.plan(&other.layout)?, load)) {
                lacking = lacking.into_iter().chain(fits(other).then_some(need)).min();
                continue;
            }
            let is_last = effort == Effort::LeastMemory || (self.depth > DEEP && fits(other));
            if if fits(fit) { fits(other) && other.time * CLEARLY_FASTER < fit.time } else { other.peak < fit.peak } {
                std::mem::swap(&mut found.unlimited, &mut best.0.unlimited);
                best = (found, loads, grains);
            }
            if is_last {
                break;
            }
        }
        let has_none = is_hopeless && best.0.best.layout.offload().is_none();
        Ok((if has_none { self.search(batch, largest, effort)? } else { best }, lacking))
    }

    /// The one schedule that a deep pipeline tries a way under, if that is open. It has as many chunks as `fit`.
    fn only_schedule(&self, way: Offload, fit: &Fit) -> Option<ScheduleKind> {
        let (Choices { chunks, max_held, .. }, stages) = (&self.choices, fit.layout.placement().stages());
        let is_open = self.choices.schedule() == ScheduleKind::Auto && chunks.or(*max_held).is_none();
        let kind = if stages > self.depth { ScheduleKind::DualPipeV } else { ScheduleKind::OneFOneB };
        (is_open && self.depth > DEEP && !way.weights).then_some(kind)
    }

    /// Whether a way could be faster than a layout that fits. Offloaded activations help only where most is recomputed,
    /// the optimizer only if it takes a good part of the budget, and weights travel too much.
    fn may_gain(&self, way: Offload, fit: &Fit) -> bool {
        let flags = fit.layout.recomputed_parts();
        let is_mostly_recomputed = 2 * flags.iter().filter(|&&is| is).count() > flags.len();
        !way.weights && (is_mostly_recomputed || !way.activations) && (self.has_large_state() || !way.optimizer)
    }

    fn has_large_state(&self) -> bool {
        self.memory.tensors.iter().map(|own| own.optimizer).sum::<f64>() / self.depth as f64 > 0.1 * self.most() as f64
    }

    /// Whether what a way leaves on the devices for good could fit. Those that offload weights are always tried, for the
    /// least budget that a refusal names.
    fn may_fit(&self, way: Offload) -> bool {
        let state = f64::from(!way.optimizer);
        let all = self.memory.tensors.iter().map(|own| own.weights + own.gradients + state * own.optimizer);
        way.weights || all.sum::<f64>() <= self.most() as f64 * self.depth as f64
    }

    /// The bytes that the fullest host needs and those that it has, if it has too few.
    fn overfull_host(&self, forecast: &Forecast) -> Option<(u64, u64)> {
        let (bytes, all) = (forecast.host_bytes(), Vec::from_iter(0..self.depth * self.choices.replicas));
        let given = self.choices.host_memory.filter(|_| self.choices.hosts.is_empty()).map(|limit| (limit, all));
        let need = |ranks: &[usize]| ranks.iter().map(|rank| bytes[rank % bytes.len()]).fold(0, u64::saturating_add);
        let hosts = self.choices.hosts.iter().chain(&given).map(|(limit, ranks)| (need(ranks), *limit));
        hosts.filter(|(need, limit)| need > limit).max()
    }

    /// Refuses a layout that needs more of a host's memory than it has for the job.
    pub(super) fn check_hosts(&self, forecast: &Forecast) -> Result<()> {
        let Some([need, limit]) = self.overfull_host(forecast).map(|(need, limit)| [need, limit].map(ByteSize)) else {
            return Ok(());
        };
        let has = if self.choices.host_memory.is_some() { "--host-memory is" } else { "it has free about" };
        let advice =
            if self.target.is_gpu { "Offload less (--offload)" } else { "Give each rank a smaller budget (--memory)" };
        let reason =
            format!("the ranks of one host need {need} of its memory, but {has} {limit}. {advice}, or use more hosts");
        Err(Error::TooLarge { reason })
    }
}
