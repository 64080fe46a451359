//! Streams, each a thread that does its work in order, and the points on them that events record.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::clock::Clock;
use crate::violation;

/// The host never waits this long for a stream, unless it would wait for ever.
const STUCK: Duration = Duration::from_secs(600);

/// A value that threads can wait for.
#[derive(Default)]
pub struct Watched<T> {
    value: Mutex<T>,
    changed: Condvar,
}

impl<T: Copy> Watched<T> {
    pub fn get(&self) -> T {
        *self.value.lock()
    }

    pub fn set(&self, value: T) {
        *self.value.lock() = value;
        self.changed.notify_all();
    }

    pub fn wait_until(&self, condition: impl Fn(T) -> bool) {
        self.changed.wait_while(&mut self.value.lock(), |value| !condition(*value));
    }
}

/// One recording of an event.
pub struct Point {
    pub device: usize,
    pub clock: Clock,
    /// The call that it follows, if its stream is one that copies to pinned memory.
    pub after: &'static str,
    pub reached: Watched<Option<Instant>>,
    /// Whether the host has begun to wait for it. Polling counts as one wait.
    pub is_awaited: AtomicBool,
}

impl Point {
    pub fn block_host(&self) {
        let Watched { value, changed } = &self.reached;
        if changed.wait_while_for(&mut value.lock(), |reached| reached.is_none(), STUCK).timed_out() {
            violation("the host is blocked on a stream that does not move");
        }
    }
}

type Work = Box<dyn FnOnce() + Send>;

pub struct Stream {
    pub device: usize,
    pub clock: Clock,
    /// NCCL calls that were made for this stream and are not on it yet.
    pub unlaunched: usize,
    /// Its latest call that is no event's, and whether any has copied to pinned memory.
    pub last_work: &'static str,
    pub has_stored: bool,
    queue: mpsc::Sender<Work>,
}

impl Stream {
    pub fn start(device: usize, is_paused: Arc<Watched<bool>>) -> Self {
        let (queue, queued) = mpsc::channel::<Work>();
        let serve = move || {
            for work in queued {
                is_paused.wait_until(|is_paused| !is_paused);
                if std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err() {
                    violation("the simulation itself has failed");
                }
            }
        };
        std::thread::Builder::new().name(format!("device {device}")).spawn(serve).expect("a thread can start");
        Self { device, clock: Clock::default(), unlaunched: 0, last_work: "", has_stored: false, queue }
    }

    pub fn queue(&self, work: impl FnOnce() + Send + 'static) {
        self.queue.send(Box::new(work)).expect("the thread lives as long as its stream");
    }
}
