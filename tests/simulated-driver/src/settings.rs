//! What the environment says about the simulated host. `docs/gpus.md` lists the variables.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::LazyLock;

use crate::violation;

pub const DEVICES: usize = 64;

pub struct Settings {
    /// Where each device's totals are written at exit. With it no kernel runs, and memory has no contents.
    pub count_into: Option<PathBuf>,
    /// Of each device, over and over.
    memory_bytes: Vec<usize>,
    /// What another process holds of them.
    pub taken_bytes: usize,
    /// As in `sm_80`.
    pub compute_capability: i32,
    /// As `cuDriverGetVersion` gives it: 12020 for 12.2.
    pub cuda_version: i32,
    /// As `ncclGetVersion` gives it: 22809 for 2.28.9.
    pub nccl_version: i32,
    /// Kernels whose names start with this do nothing, as a fault to be found.
    pub broken_kernel: Option<String>,
    /// The waits that do nothing, as a fault to be found: those for a copy stream's "pinned upload" or "pinned download",
    /// or its own before it may "start".
    pub lost_wait: Option<String>,
    /// The devices that the process sees, in the order of their ordinals.
    pub visible: Vec<usize>,
}

fn parse<T: FromStr>(name: &str, text: &str) -> T {
    text.parse().unwrap_or_else(|_| violation(format_args!("{name} holds `{text}`, which is not a number")))
}

fn number<T: FromStr>(name: &str, default: T) -> T {
    std::env::var(name).map_or(default, |text| parse(name, &text))
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let count_into = std::env::var_os("SIMULATED_COUNT_INTO").map(PathBuf::from);
    let devices = number("SIMULATED_GPUS", DEVICES).max(number("LOCAL_WORLD_SIZE", 0)).min(DEVICES);
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").map_or((0..devices).collect(), |list| {
        let devices = list.split_terminator(',').map(|device| parse("CUDA_VISIBLE_DEVICES", device));
        devices.take_while(|&device| device < DEVICES).collect()
    });
    let by_default = if count_into.is_some() { usize::MAX } else { 80 << 30 };
    Settings {
        memory_bytes: std::env::var("SIMULATED_MEMORY_BYTES").map_or(vec![by_default], |list| {
            list.split(',').map(|bytes| parse("SIMULATED_MEMORY_BYTES", bytes)).collect()
        }),
        taken_bytes: number("SIMULATED_TAKEN_BYTES", 0),
        compute_capability: number("SIMULATED_COMPUTE_CAP", 80),
        cuda_version: number("SIMULATED_CUDA_VERSION", 13000),
        nccl_version: number("SIMULATED_NCCL_VERSION", 22809),
        broken_kernel: std::env::var("SIMULATED_BROKEN_KERNEL").ok(),
        lost_wait: std::env::var("SIMULATED_LOST_WAIT").ok(),
        count_into,
        visible,
    }
});

impl Settings {
    pub fn memory_bytes(&self, device: usize) -> usize {
        self.memory_bytes[device % self.memory_bytes.len()]
    }

    /// The multiprocessors of a common card of this capability, and the bytes of shared memory in each.
    pub fn card(&self) -> (i32, i32) {
        match self.compute_capability {
            ..80 => (40, 64 << 10),
            80 => (108, 164 << 10),
            90 => (132, 228 << 10),
            _ => (128, 100 << 10),
        }
    }
}

/// Whether a variable of NCCL's has this value.
pub fn is_set(name: &str, value: &str) -> bool {
    std::env::var_os(name).is_some_and(|found| found == value)
}

pub fn only_counts() -> bool {
    SETTINGS.count_into.is_some()
}
