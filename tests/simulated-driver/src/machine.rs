//! Devices, streams, events and memory.
//!
//! Work runs as soon as it can, but ordering is judged when it is queued, by vector clocks. So a missing wait is found
//! whether or not the timing would have shown it.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::fmt::{Display, Write};
use std::sync::{Condvar, LazyLock, Mutex};
use std::time::{Duration, Instant};

use crate::nccl::Nccl;

pub const DEVICES: usize = 8;
/// Handles count from here, past the numbers of CUDA's default streams.
const FIRST_HANDLE: usize = 16;

thread_local! {
    pub static CURRENT_DEVICE: Cell<Option<usize>> = const { Cell::new(None) };
    pub static THREAD: String = std::fs::read_to_string("/proc/thread-self/comm").unwrap_or_default().trim().into();
}

pub fn violation(what: impl Display) -> ! {
    eprintln!("simulated driver: violation on thread `{}`: {what}", THREAD.with(String::clone));
    std::process::abort()
}

/// For each stream, how many of its operations are known to come before.
#[derive(Clone, Default)]
pub struct Clock(BTreeMap<usize, u64>);

impl Clock {
    pub fn join(&mut self, other: &Self) {
        for (&stream, &tick) in &other.0 {
            self.0.entry(stream).and_modify(|mine| *mine = tick.max(*mine)).or_insert(tick);
        }
    }

    fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|(stream, tick)| self.0.get(stream) >= Some(tick))
    }
}

#[derive(Default)]
pub struct Device {
    pub paused: bool,
    pub users: usize,
    /// What the host has seen finish, which comes before all that it queues later.
    pub seen: Clock,
}

pub struct Stream {
    pub device: usize,
    pub clock: Clock,
    /// NCCL calls that were made for this stream and are not on it yet.
    pub unlaunched: usize,
}

/// One recording of an event.
pub struct Point {
    pub device: usize,
    pub clock: Clock,
    pub reached: Option<Instant>,
}

struct Buffer {
    device: usize,
    bytes: Vec<u8>,
    freed: bool,
    writes: Clock,
    reads: Clock,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Read,
    Write,
    Free,
}

pub enum Work {
    Run(Box<dyn FnOnce(&mut Machine) + Send>),
    WaitFor(usize),
    /// A communicator's next operation.
    Nccl(usize),
}

#[derive(Default)]
pub struct Machine {
    pub devices: [Device; DEVICES],
    pub hidden_devices: usize,
    pub own_device_only: bool,
    pub streams: BTreeMap<usize, Stream>,
    /// Each event's device and latest point.
    pub events: BTreeMap<usize, (usize, Option<usize>)>,
    pub points: BTreeMap<usize, Point>,
    /// Kernels' names, and cuBLAS handles' streams.
    pub kernels: Vec<String>,
    pub blas_streams: BTreeMap<usize, usize>,
    pub nccl: Nccl,
    pub log: String,
    queues: BTreeMap<usize, VecDeque<Work>>,
    buffers: BTreeMap<usize, Buffer>,
    handles: usize,
    allocated: usize,
}

static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(Mutex::default);
static CHANGED: Condvar = Condvar::new();

/// Makes one call into the machine, and then runs whatever can run.
pub fn with<T>(call: impl FnOnce(&mut Machine) -> T) -> T {
    let mut machine = MACHINE.lock().unwrap();
    let result = call(&mut machine);
    while machine.step() {}
    CHANGED.notify_all();
    result
}

/// Blocks the host until a point is reached.
pub fn wait_for(point: usize) {
    let pending = |machine: &mut Machine| !machine.observe(point);
    if CHANGED.wait_timeout_while(MACHINE.lock().unwrap(), Duration::from_secs(60), pending).unwrap().1.timed_out() {
        violation("the host is blocked on a stream that does not move");
    }
}

impl Machine {
    pub fn new_handle(&mut self) -> usize {
        self.handles += 1;
        FIRST_HANDLE + self.handles
    }

    /// Logs a call that acts on the thread's current device, and returns that device.
    pub fn note(&mut self, stream: usize, call: &str, detail: impl Display) -> usize {
        let device = CURRENT_DEVICE.get().unwrap_or_else(|| violation(format!("{call} with no device bound")));
        let _ = THREAD.with(|thread| writeln!(self.log, "{thread}|{device}|{stream}|{call}|{detail}"));
        device
    }

    /// Begins an operation on a stream.
    pub fn begin(&mut self, handle: usize, call: &str, detail: impl Display) {
        let device = self.note(handle, call, detail);
        let stream = self.streams.get_mut(&handle).unwrap_or_else(|| violation(format!("{call} on a default stream")));
        if stream.device != device {
            violation(format!("wrong device: {call} on a stream of device {}, with {device} current", stream.device));
        }
        stream.clock.join(&self.devices[device].seen);
        *stream.clock.0.entry(handle).or_default() += 1;
    }

    pub fn queue(&mut self, stream: usize, work: Work) {
        self.queues.entry(stream).or_default().push_back(work);
    }

    pub fn run(&mut self, stream: usize, work: impl FnOnce(&mut Machine) + Send + 'static) {
        self.queue(stream, Work::Run(Box::new(work)));
    }

    /// A point after all that is on the stream.
    pub fn mark(&mut self, handle: usize) -> usize {
        let (point, stream) = (self.new_handle(), &self.streams[&handle]);
        if stream.unlaunched > 0 {
            violation("an event is recorded before NCCL has put its operation on the stream");
        }
        self.points.insert(point, Point { device: stream.device, clock: stream.clock.clone(), reached: None });
        self.run(handle, move |machine| machine.points.get_mut(&point).unwrap().reached = Some(Instant::now()));
        point
    }

    /// Whether a point is reached. If so, the host knows it from now on.
    pub fn observe(&mut self, point: usize) -> bool {
        let point = &self.points[&point];
        point.reached.inspect(|_| self.devices[point.device].seen.join(&point.clock)).is_some()
    }

    /// Addresses are never used twice, so that a stale one is always caught.
    pub fn allocate(&mut self, stream: usize, size: usize) -> usize {
        let address = (1 << 32) + self.allocated;
        self.allocated += (size + 1).next_multiple_of(256);
        let (device, writes, reads) = (self.streams[&stream].device, Clock::default(), Clock::default());
        self.buffers.insert(address, Buffer { device, bytes: vec![0; size], freed: false, writes, reads });
        self.touch(stream, address, size, Use::Write);
        address
    }

    /// Checks that the stream's latest operation may use this memory.
    pub fn touch(&mut self, handle: usize, address: usize, size: usize, usage: Use) {
        let stream = &self.streams[&handle];
        let found = self.buffers.range_mut(..=address).next_back();
        let Some((_, buffer)) =
            found.filter(|(start, buffer)| address + size <= *start + buffer.bytes.len() && !buffer.freed)
        else {
            violation(format!("{size} bytes at {address:#x} are freed, or not within one buffer"));
        };
        if buffer.device != stream.device {
            violation(format!("wrong device: memory of device {} is used on device {}", buffer.device, stream.device));
        }
        if !stream.clock.covers(&buffer.writes) || (usage != Use::Read && !stream.clock.covers(&buffer.reads)) {
            let verb = ["read", "written", "freed"][usage as usize];
            violation(format!(
                "no ordering event: a buffer is {verb} on stream {handle} while another may still use it"
            ));
        }
        let uses = if usage == Use::Read { &mut buffer.reads } else { &mut buffer.writes };
        uses.0.insert(handle, stream.clock.0[&handle]);
        if usage == Use::Free {
            buffer.freed = true;
            self.run(handle, move |machine| drop(machine.buffers.remove(&address)));
        }
    }

    pub fn bytes(&mut self, address: usize, size: usize) -> &mut [u8] {
        let (start, buffer) = self.buffers.range_mut(..=address).next_back().unwrap();
        &mut buffer.bytes[address - start..][..size]
    }

    pub fn copy(&mut self, to: usize, from: usize, size: usize) {
        let bytes = self.bytes(from, size).to_vec();
        self.bytes(to, size).copy_from_slice(&bytes);
    }

    /// Runs the first operation of each stream that can move, and tells whether any could.
    fn step(&mut self) -> bool {
        let mut moved = false;
        for stream in self.queues.keys().copied().collect::<Vec<_>>() {
            let ready = match self.queues[&stream][0] {
                _ if self.devices[self.streams[&stream].device].paused => false,
                Work::Run(_) => true,
                Work::WaitFor(point) => self.points[&point].reached.is_some(),
                Work::Nccl(comm) => self.meet(comm, stream, &mut moved),
            };
            if ready {
                let mut queue = self.queues.remove(&stream).unwrap();
                let work = queue.pop_front();
                if !queue.is_empty() {
                    self.queues.insert(stream, queue);
                }
                if let Some(Work::Run(work)) = work {
                    work(self);
                }
                moved = true;
            }
        }
        moved
    }
}
