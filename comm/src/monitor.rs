//! Each rank's monitor: whether the job has failed, what the rank is doing, and waiting with a deadline.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use parking_lot::Mutex;

use crate::error::{TryingTo, require};
use crate::report::{Alarm, JobFailure, Status, WaitSnapshot, shorten};
use crate::{Error, Result};

/// How long a thread sleeps before it checks whether the job has failed or ended.
pub(crate) const TICK: Duration = Duration::from_millis(25);
/// Deadlines are checked every tick, so a gap this long means that the process was suspended.
const SUSPENDED: Duration = Duration::from_secs(1);
/// The most bytes of an activity or a wait's description that a report quotes.
const QUOTED_BYTES: usize = 300;

thread_local! {
    static IS_BACKGROUND: Cell<bool> = const { Cell::new(false) };
}

/// From now on this thread's waits do not count as the rank's own, which may be computing meanwhile.
pub(crate) fn wait_in_background() {
    IS_BACKGROUND.set(true);
}

/// Which process prints the full report of a failure. The others get a short error.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ReportedBy {
    /// This one, since it runs all ranks.
    ThisProcess,
    /// That of the rank in [`JobFailure::reporter`]. For processes that another launcher started.
    OneRank,
    /// Our launcher, which started this process.
    Launcher,
}

/// The settings that all ranks in this process share.
#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub world_size: usize,
    pub timeout: Duration,
    /// How long a wait spins before it sleeps. Zero when the host has fewer cores than compute threads.
    pub spin: Duration,
    pub stash_limit: usize,
    pub graceful_stop: bool,
    pub reported_by: ReportedBy,
}

/// Shared by all threads of one rank. A wait that goes through it has a deadline, and ends when the job fails.
pub(crate) struct Monitor {
    pub rank: usize,
    pub settings: Settings,
    /// To the thread that diagnoses failures: the control plane's, or the one that watches rank threads. Closed when
    /// the job ends.
    alarms: Mutex<Option<Sender<Alarm>>>,
    failure: OnceLock<JobFailure>,
    ended: AtomicBool,
    live_status: Mutex<LiveStatus>,
    /// The threads that [`Monitor::end`] joins.
    services: Mutex<Vec<JoinHandle<()>>>,
}

/// What the rank is doing now. A [`Status`] is a snapshot of it.
#[derive(Default)]
struct LiveStatus {
    activity: String,
    finished: bool,
    /// Several threads of a rank may wait at once.
    waits: Vec<Arc<ActiveWait>>,
}

impl LiveStatus {
    /// Prefers a wait that names a peer, then one that blocks a thread, then the oldest.
    fn wait_to_report(&self) -> Option<&Arc<ActiveWait>> {
        self.waits.iter().min_by_key(|wait| (wait.peer.is_none(), wait.in_background, wait.since))
    }
}

pub(crate) struct ActiveWait {
    pub since: Instant,
    pub peer: Option<usize>,
    pub what: String,
    /// An operation that runs beside the rank's work. A [`Status`] shows it only while the rank waits too.
    pub in_background: bool,
}

impl ActiveWait {
    fn snapshot(&self) -> WaitSnapshot {
        WaitSnapshot {
            peer: self.peer,
            what: shorten(&self.what, QUOTED_BYTES),
            seconds: self.since.elapsed().as_secs_f64(),
        }
    }
}

/// Keeps a wait in the rank's status until it is dropped, and checks the wait's deadline.
pub(crate) struct WaitGuard<'a> {
    monitor: &'a Monitor,
    active: Arc<ActiveWait>,
    /// What the timeout counts from.
    start: Instant,
    last_check: Instant,
}

impl WaitGuard<'_> {
    /// Fails the job if this wait is past its deadline.
    pub fn check_deadline(&mut self) -> Result<()> {
        // After Ctrl-Z the peers were suspended too, so the deadline starts again.
        let now = Instant::now();
        if now - std::mem::replace(&mut self.last_check, now) > SUSPENDED {
            self.start = now;
        }
        if now - self.start <= self.monitor.settings.timeout {
            return Ok(());
        }
        let wait = self.monitor.live_status.lock().wait_to_report().unwrap_or(&self.active).snapshot();
        Err(self.monitor.raise_alarm(Alarm::Timeout { rank: self.monitor.rank, wait }))
    }
}

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        self.monitor.live_status.lock().waits.retain(|active| !Arc::ptr_eq(active, &self.active));
    }
}

impl Monitor {
    pub fn new(rank: usize, settings: Settings, alarms: Sender<Alarm>) -> Arc<Self> {
        Arc::new(Self {
            rank,
            settings,
            alarms: Mutex::new(Some(alarms)),
            failure: OnceLock::new(),
            ended: AtomicBool::new(false),
            live_status: Mutex::default(),
            services: Mutex::default(),
        })
    }

    pub fn check(&self) -> Result<()> {
        if let Some(failure) = self.failure() {
            return Err(self.error_for(failure));
        }
        require!(!self.has_ended(), "the job has ended, and its communicators with it");
        Ok(())
    }

    /// Whether the rank's program has returned. Its services may still be shutting down.
    pub fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Acquire)
    }

    pub fn failure(&self) -> Option<&JobFailure> {
        self.failure.get()
    }

    /// Fails the job on this rank. If it has failed already, the earlier failure is kept.
    pub fn fail(&self, failure: JobFailure) -> Error {
        self.error_for(self.failure.get_or_init(|| failure))
    }

    fn error_for(&self, failure: &JobFailure) -> Error {
        match self.settings.reported_by {
            ReportedBy::Launcher => failure.error_with(format!("rank {} stopped", self.rank)),
            ReportedBy::OneRank if failure.reporter != self.rank => failure.brief_error(&format!("rank {}", self.rank)),
            ReportedBy::ThisProcess | ReportedBy::OneRank => failure.full_error(),
        }
    }

    /// Fails the job with this rank at fault.
    pub fn abort(&self, cause: &str) -> Error {
        self.blame(self.rank, cause)
    }

    /// Fails the job with `rank` at fault.
    pub fn blame(&self, rank: usize, cause: &str) -> Error {
        self.raise_alarm(Alarm::Fault { rank, cause: shorten(cause, 4096) })
    }

    /// Sends the alarm and waits until the job has failed. The error may stem from another rank's earlier alarm.
    fn raise_alarm(&self, alarm: Alarm) -> Error {
        let is_sent = self.alarms.lock().as_ref().is_some_and(|alarms| alarms.send(alarm.clone()).is_ok());
        // This loop ends: an alarm's receiver fails the job within seconds, even if no other rank answers.
        loop {
            match self.check() {
                Err(error) => return error,
                Ok(()) if is_sent => thread::sleep(Duration::from_millis(1)),
                Ok(()) => {
                    return self.fail(JobFailure { reporter: self.rank, ..JobFailure::diagnose(alarm, Vec::new()) });
                }
            }
        }
    }

    /// Calls `attempt`, with the time that it may block for, until it yields a value, the deadline passes or the job
    /// fails. `what` is the text after "waited for" in a report.
    pub fn wait<T>(
        &self,
        peer: Option<usize>,
        what: impl FnOnce() -> String,
        mut attempt: impl FnMut(Duration) -> Result<Option<T>>,
    ) -> Result<T> {
        self.check()?;
        let start = Instant::now();
        loop {
            if let Some(value) = attempt(Duration::ZERO)? {
                return Ok(value);
            }
            if start.elapsed() >= self.settings.spin {
                break;
            }
            thread::yield_now();
        }
        let in_background = IS_BACKGROUND.get();
        let mut guard = self.record_wait(ActiveWait { since: start, peer, what: what(), in_background });
        loop {
            if let Some(value) = attempt(TICK)? {
                return Ok(value);
            }
            self.check()?;
            guard.check_deadline()?;
        }
    }

    pub fn record_wait(&self, active: ActiveWait) -> WaitGuard<'_> {
        let active = Arc::new(active);
        self.live_status.lock().waits.push(active.clone());
        WaitGuard { monitor: self, start: active.since, last_check: active.since, active }
    }

    pub fn set_activity(&self, text: String) {
        self.live_status.lock().activity = text;
    }

    pub fn set_finished(&self) {
        self.live_status.lock().finished = true;
    }

    pub fn status(&self) -> Status {
        let live_status = self.live_status.lock();
        let is_waiting = live_status.waits.iter().any(|wait| !wait.in_background);
        let wait = live_status.wait_to_report().filter(|_| is_waiting).map(|wait| wait.snapshot());
        Status { activity: shorten(&live_status.activity, QUOTED_BYTES), wait, finished: live_status.finished }
    }

    /// Starts a thread that ends by itself soon after the job does.
    pub fn spawn(&self, role: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
        thread::Builder::new().name(format!("rank {} {role}", self.rank)).spawn(work).trying_to("start a thread")
    }

    /// Starts a thread that must finish its clean-up, so [`Monitor::end`] joins it.
    pub fn spawn_service(&self, role: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
        self.services.lock().push(self.spawn(role, work)?);
        Ok(())
    }

    pub fn end(&self) {
        self.ended.store(true, Ordering::Release);
        self.alarms.lock().take();
        for service in std::mem::take(&mut *self.services.lock()) {
            let _ = service.join();
        }
    }
}
