//! The budget and the speed of each rank's GPU, where they are not given.

use candle_core::{DType, Tensor};
use girandole_comm::Communicator;
use girandole_kernels::{Affine, Buffer};
use serde::{Deserialize, Serialize};

use super::Choices;
use crate::device::kernels;
use crate::error::Result;
use crate::gather::gather;
use crate::storage::Checkpoint;

/// The checkpoint's note that holds what a run found.
const NOTE: &str = "girandole.devices";

#[derive(Clone, Serialize, Deserialize)]
struct Card {
    name: String,
    /// What it had free.
    bytes: u64,
    speed: f64,
}

/// Of the free memory, NCCL and cuBLAS will take up to 1 GiB, and the pool's rounding about 4%. The rest is rounded down
/// to between 64 and 128 steps, so that equal cards get equal budgets.
fn budget(free: u64) -> u64 {
    let left = (free - (free / 10).min(1 << 30) - free / 25).max(1);
    let step = 1 << left.ilog2().saturating_sub(6);
    left / step * step
}

/// Fills in the budgets and the speeds. Returns the note by which a resumed run takes the same ones, as long as it has
/// the same cards and they have about as much free. All ranks call this together.
pub(super) fn fit(
    comm: &Communicator,
    choices: &mut Choices,
    checkpoint: Option<&Checkpoint>,
) -> Result<Option<(String, String)>> {
    let Some(gpu) = comm.gpu()?.filter(|_| choices.fit_devices) else { return Ok(None) };
    let mut cards: Vec<Card> = gather(comm, &Card { name: gpu.name, bytes: gpu.free_bytes, speed: 1.0 })?;
    let saved = checkpoint.and_then(|checkpoint| serde_json::from_str::<Vec<Card>>(checkpoint.note(NOTE)?).ok());
    let is_as_good = |(now, then): (&Card, &Card)| now.name == then.name && now.bytes >= then.bytes - then.bytes / 50;
    if let Some(saved) = saved.filter(|saved| saved.len() == cards.len() && cards.iter().zip(saved).all(is_as_good)) {
        cards = saved;
    } else if cards.iter().any(|card| card.name != cards[0].name) {
        let rates: Vec<f64> = gather(comm, &product_rate(comm, choices)?)?;
        let best_of = |name: Option<&String>| {
            let own = cards.iter().zip(&rates).filter(|(card, _)| name.is_none_or(|name| card.name == *name));
            own.map(|(_, &rate)| rate).fold(f64::MIN_POSITIVE, f64::max)
        };
        // In steps of 5%, so that noise seldom changes the layout.
        let speed = |card: &Card| (20.0 * best_of(Some(&card.name)) / best_of(None)).round().max(1.0) / 20.0;
        cards = cards.iter().map(|card| Card { speed: speed(card), ..card.clone() }).collect();
    }
    if !choices.has_budget() {
        (choices.memory, choices.is_memory_found) = (cards.iter().map(|card| budget(card.bytes)).collect(), true);
    }
    if choices.speeds.is_empty() && cards.iter().any(|card| card.speed != 1.0) {
        choices.speeds = cards.iter().map(|card| card.speed).collect();
    }
    Ok(Some((NOTE.into(), serde_json::to_string(&cards).expect("they are only text and numbers"))))
}

/// Multiply-adds a second, in the largest square product of up to 4,096 that does not take long.
fn product_rate(comm: &Communicator, choices: &Choices) -> Result<f64> {
    const RUNS: usize = 32;
    let dtype = if choices.dtype == DType::BF16 { DType::BF16 } else { DType::F32 };
    let (kernels, mut rate) = (kernels(comm.device(), dtype, choices.force_composed), 0.0);
    for size in [64, 256, 1024, 4096, 4096, 4096] {
        let square = Buffer::of(&Tensor::ones((size, size), dtype, comm.device())?)?;
        let (maps, start) = ([Affine::of_weight(square.clone(), false, 0..size)], comm.mark()?);
        (0..RUNS).try_for_each(|_| kernels.linear(&square, &maps).map(drop))?;
        let end = comm.mark()?;
        comm.synchronize()?;
        let seconds = end.seconds_since(&start)?.max(1e-9);
        rate = (RUNS as f64 * (size as f64).powi(3) / seconds).max(rate);
        // The first product also loads the library.
        if size > 64 && seconds > 0.1 {
            break;
        }
    }
    Ok(rate)
}
