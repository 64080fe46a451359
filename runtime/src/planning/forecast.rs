//! What each rank will hold under a layout, and how that is told.

use std::fmt;

use bytesize::ByteSize;
use girandole_schedules::memory::{HostMemory, Load};
use girandole_schedules::{Layout, Plan, RankMemory};
use serde::{Deserialize, Serialize};

use super::Sizing;

/// What the planner chose for the typical batch. `Display` says what and why.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Forecast {
    /// How many microbatches a replica's share is cut into.
    pub microbatches: usize,
    /// The most slices that one of its rows is cut into, or 1.
    pub slices: usize,
    /// The copies of the pipeline.
    pub replicas: usize,
    /// The peak of each rank of a replica.
    pub ranks: Vec<RankMemory>,
    /// What each has offloaded at most.
    pub hosts: Vec<HostMemory>,
    is_gpu: bool,
    pub(super) explanation: String,
}

impl Forecast {
    /// The total of each of [`ranks`](Self::ranks).
    pub fn peaks(&self) -> Vec<u64> {
        self.ranks.iter().map(RankMemory::total).collect()
    }

    /// What the tensors of each rank of a replica take of its host's memory. On the CPU that is its peak.
    pub fn host_bytes(&self) -> Vec<u64> {
        if self.is_gpu { self.hosts.iter().map(HostMemory::total).collect() } else { self.peaks() }
    }
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.explanation)
    }
}

/// As in `16 microbatches, recomputing layers 1-4,9a`.
pub(super) fn describe(layout: &Layout, load: &Load) -> String {
    let (flags, microbatches) = (layout.recomputed_parts(), load.sizes.len());
    let parts = Vec::from_iter((0..flags.len()).filter(|&part| flags[part]));
    let runs = parts.chunk_by(|a, b| a + 1 == *b).map(|run| layout.parts().describe(run[0]..run[0] + run.len()));
    let recomputing = match layout.recomputed().count() {
        0 => "no recomputation".into(),
        count => {
            format!("recomputing layer{} {}", if count == 1 { "" } else { "s" }, runs.collect::<Vec<_>>().join(","))
        }
    };
    let slices = (!load.slices.is_empty()).then(|| format!(", rows in up to {} slices", load.slices.longest()));
    format!(
        "{microbatches} microbatch{}{}, {recomputing}",
        if microbatches == 1 { "" } else { "es" },
        slices.unwrap_or_default()
    )
}

impl Sizing<'_> {
    pub(crate) fn forecast(&self, layout: &Layout, plan: &Plan, load: &Load) -> Forecast {
        let ranks = self.memory.peaks(layout, plan.schedule(), load);
        let peak = ranks.iter().map(RankMemory::total).max().unwrap_or(0);
        let mut explanation = format!("{}, at most {:.2} a rank", describe(layout, load), ByteSize(peak));
        let hosts = self.memory.on_hosts(layout, plan.schedule(), load);
        if !layout.offload().is_none() {
            let (names, replicas) = (layout.offload().names().join(","), self.choices.replicas as u64);
            let all = hosts.iter().map(HostMemory::total).fold(0, u64::saturating_add).saturating_mul(replicas);
            explanation += &format!("\noffloading {names}, to {:.2} of host memory in all", ByteSize(all));
        }
        let (microbatches, slices) = (load.sizes.len(), load.slices.longest());
        Forecast {
            microbatches,
            slices,
            replicas: self.choices.replicas,
            ranks,
            hosts,
            is_gpu: self.target.is_gpu,
            explanation,
        }
    }
}
