//! What the host knows of one device: its pool of memory, and the totals of its calls.

use std::collections::HashMap;
use std::sync::Arc;

use super::clock::Clock;
use super::memory::{Memory, device_of, first_address};
use super::stream::Watched;
use crate::settings::SETTINGS;
use crate::violation;

/// Allocations lie this far apart, so that an access out of bounds does not land in another.
const GAP: u64 = 1 << 26;
/// What CUDA promises, and no more.
const ALIGNMENT: u64 = 256;

#[derive(Default)]
pub struct Device {
    /// How many hold its context.
    pub users: usize,
    pub is_paused: Arc<Watched<bool>>,
    /// What any of the host's threads has seen finish.
    pub seen: Clock,
    pub memory: Memory,
    pub totals: Totals,
    /// Set once NCCL's next launch may start.
    pub nccl_turn: Option<Arc<Watched<bool>>>,
    /// The size and the pool of each allocation whose release is not queued yet.
    allocations: HashMap<u64, (usize, usize)>,
    used_bytes: usize,
    /// Addresses are never used twice, so that a stale one is always caught.
    used_addresses: u64,
}

#[derive(Default, serde::Serialize)]
pub struct Totals {
    pub launches: u64,
    pub unaligned_products: u64,
    pub synchronisations: u64,
    pub uploaded_bytes: usize,
    pub downloaded_bytes: usize,
    pub nccl_bytes: usize,
    pub peak_bytes: usize,
}

impl Device {
    pub fn free_bytes(&self, number: usize) -> usize {
        SETTINGS.memory_bytes(number).saturating_sub(SETTINGS.taken_bytes + self.used_bytes)
    }

    /// Gives `None` if the memory is full.
    pub fn reserve(&mut self, number: usize, size: usize, pool: usize) -> Option<u64> {
        self.used_bytes += Some(size).filter(|&size| size <= self.free_bytes(number))?;
        self.totals.peak_bytes = self.totals.peak_bytes.max(self.used_bytes);
        let address = first_address(number) + self.used_addresses + ALIGNMENT;
        self.used_addresses += (size as u64).next_multiple_of(GAP) + GAP;
        if device_of(address + size as u64) != Some(number) {
            violation("the run is too long to simulate: the device has no addresses left");
        }
        self.allocations.insert(address, (size, pool));
        Some(address)
    }

    /// Returns the pool that it goes back to.
    pub fn release(&mut self, address: u64) -> usize {
        let found = self.allocations.remove(&address);
        let (size, pool) = found.unwrap_or_else(|| violation("a buffer is freed twice, or on the wrong device"));
        self.used_bytes -= size;
        pool
    }
}
