//! Runs this process's ranks on threads, and ends the process if one hangs after a failure.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, bounded, never, select};

use super::{Transport, launcher_connection};
use crate::error::TryingTo;
use crate::monitor::{Monitor, ReportedBy, TICK};
use crate::report::{Alarm, JobFailure};
use crate::{Communicator, Result, os};

/// candle walks and drops its graphs by recursion. Untouched pages cost nothing.
const STACK_BYTES: usize = 256 << 20;
/// torchrun sends SIGTERM to all ranks as soon as one is gone, which can be before they have reported it.
const TIME_TO_REPORT: Duration = Duration::from_millis(500);

type AnyError = Box<dyn std::error::Error + Send + Sync>;
pub(super) type Program<'a, T> = &'a (dyn Fn(Communicator) -> Result<T, AnyError> + Sync);
type Join<'a> = &'a (dyn Fn(&Arc<Monitor>) -> Result<Communicator> + Sync);

pub(super) struct LocalRanks {
    pub monitors: Vec<Arc<Monitor>>,
    pub threads: usize,
    /// The alarms of ranks on the `threads` backend, which has no control plane to diagnose them.
    pub alarms: Receiver<Alarm>,
    pub transport: Transport,
}

impl LocalRanks {
    pub fn run<T: Send>(mut self, join: Join, program: Program<T>) -> Result<Vec<T>> {
        let settings = self.monitors[0].settings;
        let _stop_handler = settings.graceful_stop.then(os::StopHandler::install);
        let is_exposed = settings.reported_by == ReportedBy::OneRank && !settings.graceful_stop;
        let mut termination = is_exposed.then(os::DelayedTermination::install).flatten();
        let pools = self.monitors.iter().map(|monitor| {
            let rank = monitor.rank;
            let pool = rayon::ThreadPoolBuilder::new().num_threads(self.threads).stack_size(STACK_BYTES);
            pool.thread_name(move |_| format!("rank {rank}")).build().trying_to("start a rank's threads")
        });
        let pools = pools.collect::<Result<Vec<_>>>()?;
        let monitors = self.monitors.clone();
        let (outcome_sender, outcome_receiver) = bounded(monitors.len());
        let mut outcomes = thread::scope(|scope| {
            for (monitor, pool) in monitors.iter().zip(&pools) {
                let outcome_sender = outcome_sender.clone();
                let work = move || {
                    drop(outcome_sender.send((monitor.rank, pool.install(|| run_rank(monitor, join, program)))))
                };
                if let Err(error) = thread::Builder::new().spawn_scoped(scope, work) {
                    self.fail_all(&JobFailure::new(monitor.rank, &format!("its thread could not start: {error}")));
                }
            }
            drop(outcome_sender);
            self.watch(&outcome_receiver, &mut termination)
        });
        outcomes.sort_by_key(|(rank, _)| *rank);
        let values = outcomes.into_iter().map(|(_, outcome)| outcome).collect::<Result<Vec<_>>>();
        if let (Err(_), Some(failure)) = (&values, monitors[0].failure()) {
            self.deliver_report(failure);
            // It is the caller that prints the report.
            if let Some(termination) = termination {
                let _ = thread::Builder::new().spawn(move || {
                    thread::sleep(TIME_TO_REPORT);
                    drop(termination);
                });
            }
        }
        values
    }

    fn fail_all(&self, failure: &JobFailure) {
        self.monitors.iter().for_each(|monitor| drop(monitor.fail(failure.clone())));
    }

    /// Collects each rank's outcome. Ends the process if a rank does not return soon after the job has failed.
    fn watch<T>(
        &mut self,
        outcome_receiver: &Receiver<(usize, T)>,
        termination: &mut Option<os::DelayedTermination>,
    ) -> Vec<(usize, T)> {
        let (mut outcomes, mut failed_at, mut signals) = (Vec::new(), None, StopSignals::default());
        let (monitor, mut terminated_at) = (self.monitors[0].clone(), None);
        loop {
            select! {
                recv(outcome_receiver) -> outcome => match outcome {
                    Ok(outcome) => outcomes.push(outcome),
                    Err(_) => return outcomes,
                },
                recv(self.alarms) -> alarm => {
                    if let Ok(alarm) = alarm {
                        let statuses = self.monitors.iter().map(|monitor| Some(monitor.status())).collect();
                        self.fail_all(&JobFailure::diagnose(alarm, statuses));
                    } else {
                        self.alarms = never();
                    }
                },
                default(TICK) => {},
            }
            // Our launcher forwards a signal, so a worker may get the same one twice. The launcher itself acts on a
            // real second one.
            let is_our_worker = monitor.settings.reported_by == ReportedBy::Launcher;
            let duplicate_window = if is_our_worker { Duration::from_secs(1) } else { Duration::ZERO };
            if monitor.settings.graceful_stop && signals.is_repeated(duplicate_window) {
                os::exit_now(crate::Error::Interrupted { report: None });
            }
            let Some(failure) = monitor.failure() else {
                termination.take_if(|delayed| {
                    delayed.is_pending() && terminated_at.get_or_insert_with(Instant::now).elapsed() > TIME_TO_REPORT
                });
                continue;
            };
            // With all ranks in this process, wait longer: exiting would kill the program that called `launch`.
            let grace = match monitor.settings.reported_by {
                ReportedBy::ThisProcess if outcomes.iter().any(|(rank, _)| *rank == failure.rank) => {
                    Duration::from_secs(30)
                }
                ReportedBy::ThisProcess => Duration::from_secs(4),
                // The program has returned, and NCCL is slow to abort. Wait, so that `launch` can return its error.
                ReportedBy::OneRank if monitor.has_ended() => Duration::from_secs(10),
                ReportedBy::OneRank | ReportedBy::Launcher => Duration::from_millis(600),
            };
            if failed_at.get_or_insert_with(Instant::now).elapsed() > grace {
                self.deliver_report(failure);
                os::exit_now(monitor.fail(failure.clone()));
            }
        }
    }

    /// Makes sure that the report gets out before this process ends.
    fn deliver_report(&self, failure: &JobFailure) {
        launcher_connection::report(failure);
        // Other launchers kill all ranks when the first exits, so the one with the report must be first. On a GPU it
        // has NCCL to abort before it can report.
        if self.monitors[0].settings.reported_by == ReportedBy::OneRank && failure.reporter != self.monitors[0].rank {
            thread::sleep(Duration::from_millis(if self.transport == Transport::Nccl { 3000 } else { 750 }));
        }
    }
}

/// Detects a second SIGTERM or Ctrl-C.
#[derive(Default)]
pub(super) struct StopSignals {
    /// When any signal first asked to stop.
    pub first: Option<Instant>,
    seen: usize,
}

impl StopSignals {
    /// Whether another signal has come, at least `duplicate_window` after the first. Signals that come between two
    /// calls count as one.
    pub fn is_repeated(&mut self, duplicate_window: Duration) -> bool {
        let before = std::mem::replace(&mut self.seen, os::stop_signals());
        self.first = self.first.or_else(|| os::is_asked_to_stop().then(Instant::now));
        self.seen > before && before > 0 && self.first.is_some_and(|first| first.elapsed() >= duplicate_window)
    }
}

fn run_rank<T>(monitor: &Arc<Monitor>, join: Join, program: Program<T>) -> Result<T> {
    let _span = tracing::info_span!("rank", rank = monitor.rank).entered();
    // The communicator lives until any failure is reported, so that peers learn the cause before a connection closes.
    let mut kept_open = None;
    let attempt = AssertUnwindSafe(|| -> Result<T, AnyError> {
        let communicator = kept_open.insert(join(monitor)?);
        let value = program(communicator.clone())?;
        communicator.finish()?;
        Ok(value)
    });
    let outcome = match catch_unwind(attempt) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(error)) => Err(monitor.abort(&with_sources(&*error))),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Err(monitor.abort(&format!("it panicked: {}", text.unwrap_or("with a value that is not text"))))
        }
    };
    monitor.end();
    outcome
}

fn with_sources(error: &(dyn std::error::Error + 'static)) -> String {
    let sources = std::iter::successors(error.source(), |error| error.source()).map(ToString::to_string);
    sources
        .fold(error.to_string(), |text, source| if text.contains(&source) { text } else { format!("{text}: {source}") })
}
