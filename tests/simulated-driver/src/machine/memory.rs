//! A device's allocations. Each use of one must be ordered after its last write, and a write after every use.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::clock::{Clock, Stamp};
use crate::floats::poison;
use crate::ptx::{self, Executed, Kernel, Launch, Region};
use crate::violation;

/// The bits of an address above these are its device's number, plus one.
const DEVICE_SHIFT: u32 = 53;

pub fn first_address(device: usize) -> u64 {
    (device as u64 + 1) << DEVICE_SHIFT
}

pub fn device_of(address: u64) -> Option<usize> {
    ((address >> DEVICE_SHIFT) as usize).checked_sub(1)
}

/// What the threads of each kernel have done, by its name.
pub static EXECUTED: Mutex<BTreeMap<String, Executed>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Read,
    Write,
    Free,
}

struct Allocation {
    size: usize,
    /// Empty while a kernel has borrowed them.
    bytes: Vec<u8>,
    writes: Clock,
    reads: Clock,
}

impl Allocation {
    fn check_order(&mut self, by: &Stamp, what: &str, usage: Use) {
        if !by.clock.covers(&self.writes) || (usage != Use::Read && !by.clock.covers(&self.reads)) {
            let (verb, stream) = (["read", "written", "freed"][usage as usize], by.stream);
            violation(format_args!(
                "no ordering event: a buffer is {verb} by {what} on stream {stream} while another may still use it"
            ));
        }
        if usage == Use::Read { &mut self.reads } else { &mut self.writes }.add(by);
    }
}

#[derive(Clone, Default)]
pub struct Memory(Arc<Mutex<BTreeMap<u64, Allocation>>>);

/// A device's memory, as one operation sees it.
pub struct Access {
    pub device: usize,
    pub memory: Memory,
    pub stamp: Stamp,
    /// The operation's name.
    pub what: &'static str,
}

impl Access {
    pub fn allocate(&self, address: u64, size: usize) {
        let mut allocation =
            Allocation { size, bytes: poison(size), writes: Clock::default(), reads: Clock::default() };
        allocation.writes.add(&self.stamp);
        self.memory.0.lock().insert(address, allocation);
    }

    pub fn free(&self, address: u64) {
        self.with(address, 0, Use::Free, |_| ());
        self.memory.0.lock().remove(&address);
    }

    pub fn read(&self, address: u64, size: usize) -> Vec<u8> {
        self.with(address, size, Use::Read, |bytes| bytes.to_vec())
    }

    pub fn modify(&self, address: u64, size: usize, change: impl FnOnce(&mut [u8])) {
        self.with(address, size, Use::Write, change);
    }

    pub fn write(&self, address: u64, values: &[u8]) {
        self.modify(address, values.len(), |bytes| bytes.copy_from_slice(values));
    }

    fn with<T>(&self, address: u64, size: usize, usage: Use, f: impl FnOnce(&mut [u8]) -> T) -> T {
        let Self { device, what, .. } = *self;
        if size == 0 && usage != Use::Free {
            return f(&mut []);
        }
        if let Some(owner) = device_of(address).filter(|&owner| owner != device) {
            violation(format_args!("wrong device: {what} on device {device} uses memory of device {owner}"));
        }
        let mut allocations = self.memory.0.lock();
        let found = allocations.range_mut(..=address).next_back();
        let found = found.map(|(start, allocation)| ((address - start) as usize, allocation));
        let Some((offset, allocation)) = found.filter(|(offset, allocation)| offset + size <= allocation.size) else {
            violation(format_args!("{what} is out of bounds, or its buffer is freed: {size} bytes at {address:#x}"));
        };
        allocation.check_order(&self.stamp, what, usage);
        f(&mut allocation.bytes[offset..][..size])
    }

    /// What the kernel did read and write is what is checked for its order.
    pub fn run_kernel(&self, kernel: &Kernel, launch: &Launch) {
        let mut allocations = self.memory.0.lock();
        let mut lend = |address| {
            let (&start, allocation) = allocations.range_mut(..=address).next_back()?;
            let is_inside = address - start < allocation.size as u64;
            is_inside.then(|| Region { start, bytes: std::mem::take(&mut allocation.bytes), was_written: false })
        };
        let what = format!("kernel {}", kernel.name);
        let (regions, executed) = ptx::run(kernel, launch, &mut lend).unwrap_or_else(|error| violation(error));
        EXECUTED.lock().entry(kernel.name.clone()).and_modify(|all| *all = *all + executed).or_insert(executed);
        for Region { start, bytes, was_written } in regions {
            let allocation = allocations.get_mut(&start).expect("the lock was held throughout");
            allocation.bytes = bytes;
            allocation.check_order(&self.stamp, &what, if was_written { Use::Write } else { Use::Read });
        }
    }
}
