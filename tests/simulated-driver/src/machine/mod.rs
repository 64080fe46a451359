//! The host's side of all devices: calls are checked and stamped here, and then queued on their streams.
//!
//! An operation's stamp says what is known to come before it when it is queued. Its uses of memory are judged by that
//! stamp when it runs, so a missing wait is found whether or not the timing would have shown it.

mod clock;
mod device;
mod memory;
mod pool;
mod stream;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use self::clock::{Clock, Stamp};
use self::device::Device;
pub use self::memory::{Access, EXECUTED};
pub use self::pool::Pool;
pub use self::stream::{Point, Stream, Watched};
use crate::settings::{DEVICES, SETTINGS, only_counts};
use crate::violation;

/// Handles count from here, past the numbers of CUDA's default streams and of the devices' own pools.
const FIRST_HANDLE: usize = DEVICES;

thread_local! {
    pub static CURRENT_DEVICE: Cell<Option<usize>> = const { Cell::new(None) };
    /// Whether the thread calls NCCL. Its polls of events are a watchdog's, and hold up no work.
    pub static IS_WATCHDOG: Cell<bool> = const { Cell::new(false) };
    /// What this thread has seen finish, which comes before all that it queues later. What another thread saw does not
    /// count, or a watchdog's lucky poll would excuse a missing wait.
    static SEEN: RefCell<Clock> = RefCell::default();
}

/// This library has its own copy of the standard library, which does not know the program's names for its threads.
pub fn thread_name() -> String {
    thread_local!(static NAME: String = std::fs::read_to_string("/proc/thread-self/comm").unwrap_or_default());
    NAME.with(|name| name.trim().into())
}

pub struct Event {
    pub device: usize,
    pub latest: Option<Arc<Point>>,
}

pub struct Machine {
    pub devices: Vec<Device>,
    /// The devices that the process sees, in the order of their ordinals.
    pub visible: Vec<usize>,
    /// Whether each rank's threads see just the device with its number, as Slurm's tasks can.
    pub own_device_only: bool,
    pub streams: BTreeMap<usize, Stream>,
    pub events: BTreeMap<usize, Event>,
    /// The handle of a device's own pool is its number plus one.
    pub pools: BTreeMap<usize, Pool>,
    /// The addresses of pinned host memory.
    pub pinned: Vec<std::ops::Range<usize>>,
    /// Kept only once a test has asked for it.
    pub log: Option<String>,
    handles: usize,
}

pub fn machine() -> MutexGuard<'static, Machine> {
    static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(|| {
        Mutex::new(Machine {
            devices: (0..DEVICES).map(|_| Device::default()).collect(),
            visible: SETTINGS.visible.clone(),
            own_device_only: false,
            streams: BTreeMap::new(),
            events: BTreeMap::new(),
            pools: (0..DEVICES).map(|device| (device + 1, Pool::new(device))).collect(),
            pinned: Vec::new(),
            log: None,
            handles: FIRST_HANDLE,
        })
    });
    MACHINE.lock()
}

/// Blocks the host until the stream has done all that is on it.
pub fn synchronize(stream: usize) {
    let point = machine().mark(stream);
    wait_for(&point);
}

pub fn wait_for(point: &Point) {
    point.block_host();
    machine().observe(point, true);
}

impl Machine {
    pub fn new_handle(&mut self) -> usize {
        self.handles += 1;
        self.handles
    }

    /// Logs a call that acts on the thread's current device, and returns that device.
    pub fn note(&mut self, stream: usize, call: &str, detail: impl Display) -> usize {
        let device = CURRENT_DEVICE.get().unwrap_or_else(|| violation(format_args!("{call} with no device bound")));
        if let Some(log) = &mut self.log {
            let _ = writeln!(log, "{}|{device}|{stream}|{call}|{detail}", thread_name());
        }
        device
    }

    pub fn is_pinned(&self, start: usize, size: usize) -> bool {
        self.pinned.iter().any(|range| range.start <= start && start + size <= range.end)
    }

    pub fn stream(&mut self, handle: usize) -> &mut Stream {
        self.streams.get_mut(&handle).unwrap_or_else(|| violation("a default or destroyed stream is used"))
    }

    pub fn pool(&mut self, handle: usize) -> &mut Pool {
        self.pools.get_mut(&handle).unwrap_or_else(|| violation("an unknown pool is used"))
    }

    /// Makes the call the stream's next operation, and returns what it may use memory with.
    pub fn begin(&mut self, handle: usize, call: &'static str, detail: impl Display) -> Access {
        let (device, owner) = (self.note(handle, call, detail), self.stream(handle).device);
        if owner != device {
            violation(format_args!("wrong device: {call} on a stream of device {owner}, with {device} current"));
        }
        let memory = self.devices[device].memory.clone();
        let Stream { clock, last_work, has_stored, .. } = self.stream(handle);
        *has_stored |= call == "pinned download";
        *last_work = if ["record", "wait"].contains(&call) { *last_work } else { call };
        let _ = SEEN.try_with(|seen| clock.join(&seen.borrow()));
        clock.tick(handle);
        Access { device, memory, stamp: Stamp { stream: handle, clock: clock.clone() }, what: call }
    }

    /// A buffer is freed by whichever thread lets go of it last, so what any thread has seen comes before that.
    pub fn begin_free(&mut self, stream: usize) -> Access {
        let mut access = self.begin(stream, "free", "");
        access.stamp.clock.join(&self.devices[access.device].seen);
        access
    }

    /// Queues work on memory, unless calls are only counted.
    pub fn run(&mut self, access: Access, work: impl FnOnce(&Access) + Send + 'static) {
        if !only_counts() {
            self.stream(access.stamp.stream).queue(move || work(&access));
        }
    }

    /// Begins, counts and queues an operation that a GPU would run as a kernel.
    pub fn launch(
        &mut self,
        stream: usize,
        call: &'static str,
        detail: impl Display,
        work: impl FnOnce(&Access) + Send + 'static,
    ) {
        let access = self.begin(stream, call, detail);
        self.devices[access.device].totals.launches += 1;
        self.run(access, work);
    }

    /// A point after all that is on the stream.
    pub fn mark(&mut self, handle: usize) -> Arc<Point> {
        let stream = self.stream(handle);
        if stream.unlaunched > 0 {
            violation("an event is recorded before NCCL has put its operation on the stream");
        }
        let (device, clock) = (stream.device, stream.clock.clone());
        let after = if stream.has_stored { stream.last_work } else { "" };
        let point = Arc::new(Point { device, clock, after, reached: Watched::default(), is_awaited: false.into() });
        let queued = point.clone();
        stream.queue(move || queued.reached.set(Some(Instant::now())));
        point
    }

    pub fn point_of(&self, event: usize) -> Arc<Point> {
        self.events[&event].latest.clone().unwrap_or_else(|| violation("an event is used before it is recorded"))
    }

    /// Whether a point is reached. If so, this thread knows it from now on.
    pub fn observe(&mut self, point: &Point, holds_up_work: bool) -> bool {
        let device = &mut self.devices[point.device];
        SEEN.with_borrow_mut(|seen| {
            if holds_up_work && !seen.covers(&point.clock) && !point.is_awaited.swap(true, Ordering::Relaxed) {
                device.totals.synchronisations += 1;
            }
            let is_reached = point.reached.get().is_some();
            if is_reached {
                seen.join(&point.clock);
                device.seen.join(&point.clock);
            }
            is_reached
        })
    }

    /// Writes a file for each device that was used, named by its number.
    pub fn write_totals(&self) -> std::io::Result<()> {
        let Some(folder) = &SETTINGS.count_into else { return Ok(()) };
        let mut used = self.devices.iter().enumerate().filter(|(_, device)| device.totals.peak_bytes > 0);
        used.try_for_each(|(number, device)| {
            std::fs::write(folder.join(format!("{number:02}.json")), serde_json::to_string(&device.totals)?)
        })
    }
}
