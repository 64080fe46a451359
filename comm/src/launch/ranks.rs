//! Runs this process's ranks on threads, and watches over them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, bounded, never, select};

use super::{Transport, lifeline};
use crate::error::Attempt;
use crate::job::{Job, TICK, Voice};
use crate::report::{Alarm, Verdict};
use crate::{Communicator, Result, os};

/// candle walks and drops its graphs by recursion. Untouched pages cost nothing.
const STACK_BYTES: usize = 256 << 20;

type AnyError = Box<dyn std::error::Error + Send + Sync>;
pub(super) type Program<'a, T> = &'a (dyn Fn(Communicator) -> Result<T, AnyError> + Sync);
type Join<'a> = &'a (dyn Fn(&Arc<Job>) -> Result<Communicator> + Sync);

pub(super) struct Ranks {
    pub jobs: Vec<Arc<Job>>,
    pub threads: usize,
    /// The alarms of ranks that have no control plane to take them to.
    pub alarms: Receiver<Alarm>,
    pub transport: Transport,
}

impl Ranks {
    pub fn run<T: Send>(mut self, join: Join, program: Program<T>) -> Result<Vec<T>> {
        let settings = self.jobs[0].settings;
        let _trap = settings.graceful_stop.then(os::SignalTrap::set);
        let pools = self.jobs.iter().map(|job| {
            let rank = job.rank;
            let pool = rayon::ThreadPoolBuilder::new().num_threads(self.threads).stack_size(STACK_BYTES);
            pool.thread_name(move |_| format!("rank {rank}")).build().to("start a rank's threads")
        });
        let pools = pools.collect::<Result<Vec<_>>>()?;
        let (jobs, (leave, left)) = (self.jobs.clone(), bounded(self.jobs.len()));
        let mut outcomes = thread::scope(|scope| {
            for (job, pool) in jobs.iter().zip(&pools) {
                let leave = leave.clone();
                let work = move || drop(leave.send((job.rank, pool.install(|| run_rank(job, join, program)))));
                if let Err(error) = thread::Builder::new().spawn_scoped(scope, work) {
                    self.fail_all(&Verdict::bare(job.rank, &format!("its thread could not start: {error}")));
                }
            }
            drop(leave);
            self.watch(&left)
        });
        outcomes.sort_by_key(|(rank, _)| *rank);
        let values = outcomes.into_iter().map(|(_, outcome)| outcome).collect::<Result<Vec<_>>>();
        if let (Err(_), Some(verdict)) = (&values, jobs[0].verdict()) {
            self.hand_over(verdict);
        }
        values
    }

    fn fail_all(&self, verdict: &Verdict) {
        self.jobs.iter().for_each(|job| drop(job.fail(verdict.clone())));
    }

    /// Collects what the ranks leave, and ends the process if one never does.
    fn watch<T>(&mut self, left: &Receiver<(usize, T)>) -> Vec<(usize, T)> {
        let (mut outcomes, mut failed_at, mut signals) = (Vec::new(), None, StopSignals::default());
        let job = self.jobs[0].clone();
        loop {
            select! {
                recv(left) -> outcome => match outcome {
                    Ok(outcome) => outcomes.push(outcome),
                    Err(_) => return outcomes,
                },
                recv(self.alarms) -> alarm => {
                    if let Ok(alarm) = alarm {
                        self.fail_all(&Verdict::reach(alarm, self.jobs.iter().map(|job| Some(job.status())).collect()));
                    } else {
                        self.alarms = never();
                    }
                },
                default(TICK) => {},
            }
            // Our launcher passes a signal on, so its workers may get one twice, and leave the counting to it.
            let echo = if job.settings.voice == Voice::Quiet { Duration::from_secs(1) } else { Duration::ZERO };
            if job.settings.graceful_stop && signals.insist(echo) {
                os::exit_now(crate::Error::Interrupted { report: None });
            }
            let Some(verdict) = job.verdict() else { continue };
            // A whole job in one process may be a guest in a larger program, which deserves more patience.
            let grace = match job.settings.voice {
                Voice::Sole if outcomes.iter().any(|(rank, _)| *rank == verdict.rank) => Duration::from_secs(30),
                Voice::Sole => Duration::from_secs(4),
                // The program has returned, and NCCL is slow to abort. Wait, so that `launch` can return its error.
                Voice::Shared if job.has_ended() => Duration::from_secs(10),
                Voice::Shared | Voice::Quiet => Duration::from_millis(600),
            };
            if failed_at.get_or_insert_with(Instant::now).elapsed() > grace {
                self.hand_over(verdict);
                os::exit_now(job.fail(verdict.clone()));
            }
        }
    }

    /// Makes sure that the report gets out before this process ends.
    fn hand_over(&self, verdict: &Verdict) {
        lifeline::report(verdict);
        // Other launchers kill all ranks when the first exits, so the one with the report must be first. On a GPU it
        // has NCCL to abort before it can report.
        if self.jobs[0].settings.voice == Voice::Shared && verdict.reporter != self.jobs[0].rank {
            thread::sleep(Duration::from_millis(if self.transport == Transport::Nccl { 3000 } else { 750 }));
        }
    }
}

/// Tells the first request to stop from a second.
#[derive(Default)]
pub(super) struct StopSignals {
    pub first: Option<Instant>,
    seen: usize,
}

impl StopSignals {
    /// Whether another signal has come, more than `echo` after the first. Signals that come together count once.
    pub fn insist(&mut self, echo: Duration) -> bool {
        let before = std::mem::replace(&mut self.seen, os::stop_signals());
        self.seen > before && self.first.get_or_insert_with(Instant::now).elapsed() >= echo && before > 0
    }
}

fn run_rank<T>(job: &Arc<Job>, join: Join, program: Program<T>) -> Result<T> {
    let _span = tracing::info_span!("rank", rank = job.rank).entered();
    // Kept until the job has heard of any failure, so that no peer sees a connection close before it knows why.
    let mut kept = None;
    let attempt = AssertUnwindSafe(|| -> Result<T, AnyError> {
        let communicator = kept.insert(join(job)?);
        let value = program(communicator.clone())?;
        communicator.finish()?;
        Ok(value)
    });
    let outcome = match catch_unwind(attempt) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(error)) => Err(job.abort(&with_sources(&*error))),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Err(job.abort(&format!("it panicked: {}", text.unwrap_or("with a value that is not text"))))
        }
    };
    job.end();
    outcome
}

fn with_sources(error: &(dyn std::error::Error + 'static)) -> String {
    let sources = std::iter::successors(error.source(), |error| error.source()).map(ToString::to_string);
    sources
        .fold(error.to_string(), |text, source| if text.contains(&source) { text } else { format!("{text}: {source}") })
}
