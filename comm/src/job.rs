//! One rank's view of the job: whether it has failed, what the rank is doing, and the one way to wait.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use parking_lot::Mutex;

use crate::error::{Attempt, require};
use crate::report::{Alarm, Status, Verdict, Wait, shorten};
use crate::{Error, Result};

/// How long a thread sleeps before it looks whether the job has failed or ended.
pub(crate) const TICK: Duration = Duration::from_millis(25);
/// Deadlines are checked every tick, so a gap this long means that the process was suspended.
const SUSPENDED: Duration = Duration::from_secs(1);
/// The most bytes of an activity or a wait's description that a report quotes.
const QUOTED_BYTES: usize = 300;

/// How much of a failure this rank's error tells.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Voice {
    /// All ranks are in this process, which tells everything.
    Sole,
    /// Each rank is a process, and the verdict names the one that tells everything.
    Shared,
    /// Our launcher tells everything.
    Quiet,
}

/// What all ranks in this process are set to.
#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub world_size: usize,
    pub timeout: Duration,
    /// How long a wait keeps its core before it sleeps. Zero when cores are scarce.
    pub spin: Duration,
    pub stash_limit: usize,
    pub graceful_stop: bool,
    pub voice: Voice,
}

pub(crate) struct Job {
    pub rank: usize,
    pub settings: Settings,
    /// Leads to whoever reaches the verdict. Closed when the job ends.
    alarms: Mutex<Option<Sender<Alarm>>>,
    verdict: OnceLock<Verdict>,
    ended: AtomicBool,
    recorder: Mutex<Recorder>,
    services: Mutex<Vec<JoinHandle<()>>>,
}

#[derive(Default)]
struct Recorder {
    activity: String,
    finished: bool,
    /// Several threads of a rank may wait at once.
    waits: Vec<Arc<Waiting>>,
}

impl Recorder {
    fn most_telling(&self) -> Option<&Arc<Waiting>> {
        self.waits.iter().min_by_key(|wait| (wait.peer.is_none(), wait.in_background, wait.since))
    }
}

pub(crate) struct Waiting {
    pub since: Instant,
    pub peer: Option<usize>,
    pub what: String,
    /// A transfer on the GPU, which says what holds the rank up only while the rank waits, too.
    pub in_background: bool,
}

impl Waiting {
    fn snapshot(&self) -> Wait {
        Wait { peer: self.peer, what: shorten(&self.what, QUOTED_BYTES), seconds: self.since.elapsed().as_secs_f64() }
    }
}

/// Shows a wait in reports for as long as it lives.
pub(crate) struct Recorded<'a> {
    job: &'a Job,
    waiting: Arc<Waiting>,
    /// What the timeout counts from.
    start: Instant,
    last_check: Instant,
}

impl Recorded<'_> {
    /// Fails the job if this wait is past its deadline.
    pub fn check_deadline(&mut self) -> Result<()> {
        // After Ctrl-Z the peers were suspended too, so the deadline starts again.
        let now = Instant::now();
        if now - std::mem::replace(&mut self.last_check, now) > SUSPENDED {
            self.start = now;
        }
        if now - self.start <= self.job.settings.timeout {
            return Ok(());
        }
        let wait = self.job.recorder.lock().most_telling().unwrap_or(&self.waiting).snapshot();
        Err(self.job.raise(Alarm::Timeout { rank: self.job.rank, wait }))
    }
}

impl Drop for Recorded<'_> {
    fn drop(&mut self) {
        self.job.recorder.lock().waits.retain(|waiting| !Arc::ptr_eq(waiting, &self.waiting));
    }
}

impl Job {
    pub fn new(rank: usize, settings: Settings, alarms: Sender<Alarm>) -> Arc<Self> {
        Arc::new(Self {
            rank,
            settings,
            alarms: Mutex::new(Some(alarms)),
            verdict: OnceLock::new(),
            ended: AtomicBool::new(false),
            recorder: Mutex::default(),
            services: Mutex::default(),
        })
    }

    pub fn check(&self) -> Result<()> {
        if let Some(verdict) = self.verdict() {
            return Err(self.tell(verdict));
        }
        require!(!self.has_ended(), "the job has ended, and its communicators with it");
        Ok(())
    }

    /// Whether the rank's program has returned. Its services may still be shutting down.
    pub fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Acquire)
    }

    pub fn verdict(&self) -> Option<&Verdict> {
        self.verdict.get()
    }

    /// Fails the job on this rank. The first verdict stands.
    pub fn fail(&self, verdict: Verdict) -> Error {
        self.tell(self.verdict.get_or_init(|| verdict))
    }

    fn tell(&self, verdict: &Verdict) -> Error {
        match self.settings.voice {
            Voice::Quiet => verdict.told_as(format!("rank {} stopped", self.rank)),
            Voice::Shared if verdict.reporter != self.rank => verdict.in_brief(&format!("rank {}", self.rank)),
            Voice::Sole | Voice::Shared => verdict.in_full(),
        }
    }

    /// Fails the job with this rank at fault.
    pub fn abort(&self, cause: &str) -> Error {
        self.blame(self.rank, cause)
    }

    pub fn blame(&self, rank: usize, cause: &str) -> Error {
        self.raise(Alarm::Fault { rank, cause: shorten(cause, 4096) })
    }

    /// Returns the verdict that follows, which may rest on an earlier alarm from another rank.
    fn raise(&self, alarm: Alarm) -> Error {
        let heard = self.alarms.lock().as_ref().is_some_and(|alarms| alarms.send(alarm.clone()).is_ok());
        // Whoever hears an alarm gives a verdict within seconds, even if no other rank answers.
        loop {
            match self.check() {
                Err(error) => return error,
                Ok(()) if heard => thread::sleep(Duration::from_millis(1)),
                Ok(()) => return self.fail(Verdict { reporter: self.rank, ..Verdict::reach(alarm, Vec::new()) }),
            }
        }
    }

    /// Calls `attempt`, with the time that it may block for, until it yields a value, the deadline passes or the job
    /// fails. `what` completes "waited for".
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
        let mut recorded = self.record(Waiting { since: start, peer, what: what(), in_background: false });
        loop {
            if let Some(value) = attempt(TICK)? {
                return Ok(value);
            }
            self.check()?;
            recorded.check_deadline()?;
        }
    }

    pub fn record(&self, waiting: Waiting) -> Recorded<'_> {
        let waiting = Arc::new(waiting);
        self.recorder.lock().waits.push(waiting.clone());
        Recorded { job: self, start: waiting.since, last_check: waiting.since, waiting }
    }

    pub fn set_activity(&self, text: String) {
        self.recorder.lock().activity = text;
    }

    pub fn set_finished(&self) {
        self.recorder.lock().finished = true;
    }

    pub fn status(&self) -> Status {
        let recorder = self.recorder.lock();
        // A wait that names a peer says more than one for the device.
        let is_waiting = recorder.waits.iter().any(|wait| !wait.in_background);
        let wait = recorder.most_telling().filter(|_| is_waiting).map(|wait| wait.snapshot());
        Status { activity: shorten(&recorder.activity, QUOTED_BYTES), wait, finished: recorder.finished }
    }

    /// Starts a thread that ends by itself soon after the job does.
    pub fn spawn(&self, role: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
        thread::Builder::new().name(format!("rank {} {role}", self.rank)).spawn(work).to("start a thread")
    }

    /// Starts a thread that has something to wind up, which [`Job::end`] waits for.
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
