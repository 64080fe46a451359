//! The memory that the job's devices and hosts have, and the refusal of a job that clearly needs more.

use std::collections::BTreeMap;

use bytesize::ByteSize;
use girandole_comm::Communicator;
use girandole_schedules::{Layout, Rank};

use super::advice::fullest;
use super::hosts::{self, Pool};
use super::sizing::Lengths;
use super::{EqualRows, Forecast, Sizing, on_first_rank};
use crate::error::{Error, Result};
use crate::gather::gather;
use crate::model::Batch;

/// A job is refused only if it would still not fit with this share of its forecast.
const CERTAIN_SHARE: f64 = 0.9;

/// The typical batch, and the largest if it is known.
type Batches<'a> = (&'a dyn Batch, Option<EqualRows>);

/// Each pool of the job, and its ranks. Hosts other than Linux have none.
pub(crate) struct Capacity {
    pools: BTreeMap<Pool, Vec<usize>>,
    is_gpu: bool,
}

impl Capacity {
    pub fn gather(comm: &Communicator) -> Result<Self> {
        let gpu = comm.gpu()?.map(|gpu| vec![Pool { kind: "GPU".into(), identity: gpu.uuid, bytes: gpu.total_bytes }]);
        let of_host = || hosts::pools().unwrap_or_default().into_iter().map(|(pool, _)| pool).collect();
        let mut pools: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (rank, own) in gather::<Vec<Pool>>(comm, &gpu.unwrap_or_else(of_host))?.into_iter().enumerate() {
            own.into_iter().for_each(|pool| pools.entry(pool).or_default().push(rank));
        }
        Ok(Self { pools, is_gpu: comm.device().is_cuda() })
    }

    /// The most that a rank could get if the others took nothing.
    pub fn of_rank(&self, rank: usize) -> u64 {
        let own = self.pools.iter().filter(|(_, ranks)| ranks.contains(&rank));
        own.map(|(pool, _)| pool.bytes).min().unwrap_or(u64::MAX)
    }

    /// The same for the rank that could get least.
    pub fn smallest(&self) -> u64 {
        self.pools.keys().map(|pool| pool.bytes).min().unwrap_or(u64::MAX)
    }

    /// Refuses a layout whose weights alone do not fit. All ranks call this together.
    pub fn check_weights(&self, sizing: &Sizing, layout: &Layout) -> Result<()> {
        let of_rank = |rank: usize| {
            let layers: Vec<_> = layout.placement().stages_of(Rank(rank)).map(|stage| layout.parts_of(stage)).collect();
            let is_own = |layer: &usize| layers.iter().any(|range| range.contains(layer));
            let own = sizing.memory.tensors.iter().filter(|tensors| tensors.layers.iter().any(is_own));
            own.map(|tensors| tensors.weights).sum::<f64>() as u64
        };
        let Some((problem, _)) = self.overfull(&(0..sizing.depth).map(of_rank).collect::<Vec<_>>()) else {
            return Ok(());
        };
        if layout.offload().weights {
            return Ok(());
        }
        let reason = format!("for the weights alone, {problem}. Give the pipeline more {}", self.units());
        Err(Error::TooLarge { reason })
    }

    /// Refuses a job whose weights, gradients and state do not fit under any partition. All ranks call this together.
    pub fn check_any_layout(&self, comm: &Communicator, sizing: &Sizing, batches: Batches) -> Result<()> {
        if sizing.choices.offload.is_some_and(|offload| offload.optimizer || offload.weights) {
            return Ok(());
        }
        let all = sizing.memory.tensors.iter().map(|tensors| tensors.weights + tensors.gradients + tensors.optimizer);
        let peaks = vec![all.sum::<f64>() as u64 / sizing.depth as u64; sizing.depth];
        on_first_rank(comm, || {
            self.check_peaks(sizing, &peaks, "That is for weights, gradients and optimizer alone", batches)
        })
    }

    /// Refuses a layout that cannot train on the typical batch. All ranks call this together.
    pub fn check_training(
        &self,
        comm: &Communicator,
        sizing: &Sizing,
        batches: Batches,
        layout: &Layout,
    ) -> Result<()> {
        on_first_rank(comm, || {
            let (batch, mut layout) = (batches.0, layout.clone());
            let split = sizing.splitter().split(sizing.model, batch, 0)?;
            if split.sizes.is_empty() {
                return Ok(());
            }
            layout.note_batch(&split.sizes);
            let load = sizing.load(&split, &Lengths::of(sizing.model, batch)?);
            let forecast = sizing.forecast(&layout, &load.plan(&layout)?, &load);
            sizing.check_hosts(&forecast).and_then(|()| self.check_forecast(sizing, &forecast, batches))
        })
    }

    pub fn check_forecast(&self, sizing: &Sizing, forecast: &Forecast, batches: Batches) -> Result<()> {
        self.check_peaks(
            sizing,
            &forecast.peaks(),
            &format!("In this layout, {}", fullest(&forecast.ranks, &[])),
            batches,
        )
    }

    /// `peaks` are those of one replica's ranks.
    fn check_peaks(&self, sizing: &Sizing, peaks: &[u64], parts: &str, (batch, largest): Batches) -> Result<()> {
        let Some((problem, bytes)) = self.overfull(peaks) else { return Ok(()) };
        let advice = sizing.advice_for_capacity(bytes, self.is_gpu, batch, largest);
        Err(Error::TooLarge { reason: format!("to train, {problem}.\n{parts}.\n{advice}") })
    }

    fn units(&self) -> &str {
        if self.is_gpu { "GPUs" } else { "hosts" }
    }

    /// What is wrong with the fullest pool, if it is too full, and what each rank may take so that none is.
    fn overfull(&self, peaks: &[u64]) -> Option<(String, u64)> {
        let need = |ranks: &[usize]| ranks.iter().map(|rank| peaks[rank % peaks.len()] as f64).sum::<f64>();
        let fullness = |(pool, ranks): &(&Pool, &Vec<usize>)| need(ranks) / pool.bytes as f64;
        let fullest = self.pools.iter().max_by(|a, b| fullness(a).total_cmp(&fullness(b)));
        let (Pool { kind, bytes, .. }, ranks) = fullest.filter(|pool| fullness(pool) * CERTAIN_SHARE > 1.0)?;
        let who = match ranks[..] {
            [rank] => format!("rank {rank} needs"),
            _ => format!("the {} ranks that share rank {}'s memory need", ranks.len(), ranks[0]),
        };
        let problem = format!("{who} {}, but the {kind} has {}", ByteSize(need(ranks) as u64), ByteSize(*bytes));
        Some((problem, self.pools.iter().map(|(pool, ranks)| pool.bytes / ranks.len() as u64).min()?))
    }
}
