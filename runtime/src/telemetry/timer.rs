//! How long each action took, by the device's own clock.

use std::sync::Arc;

use girandole_comm::{Communicator, Mark};
use girandole_kernels::HostLink;
use girandole_schedules::{Action, Timeline};

use super::trace::{TracedSpan, Work, timeline};
use crate::error::Result;
use crate::gather::gather;

/// The most spans that a rank keeps for a trace. Later steps are left out.
const TRACE_LIMIT: usize = 50_000;

/// One action of this rank, and when it ran.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TimedAction {
    /// What ran.
    pub action: Action,
    /// Its start, in seconds since the pipeline was built.
    pub start: f64,
    /// Its length, without the wait for its input.
    pub seconds: f64,
}

/// Work whose marks can be read only once the device has passed them.
struct Pending {
    work: Work,
    batch: u64,
    start: Mark,
    end: Mark,
}

pub(crate) struct Timer {
    origin: Mark,
    /// Counts the batches, since each has actions of the same names.
    batch: u64,
    pending: Vec<Pending>,
    busy: f64,
    elapsed: f64,
    trace: Option<Vec<TracedSpan>>,
    /// Whose copies are traced.
    link: Option<Arc<dyn HostLink>>,
}

impl Timer {
    /// All ranks call this together, so that their clocks start at the same moment.
    pub fn start(comm: &Communicator, trace: bool, link: Option<Arc<dyn HostLink>>) -> Result<Self> {
        comm.barrier()?;
        let (link, trace) = (link.filter(|_| trace), trace.then(Vec::new));
        link.iter().try_for_each(|link| link.start_clock())?;
        Ok(Self { origin: comm.mark()?, batch: 0, pending: Vec::new(), busy: 0.0, elapsed: 0.0, trace, link })
    }

    pub fn add(&mut self, work: Work, start: Mark, end: Mark) {
        self.pending.push(Pending { work, batch: self.batch, start, end });
    }

    pub fn next_batch(&mut self) {
        self.batch += 1;
    }

    /// Counts wall time spent in training calls.
    pub fn add_elapsed(&mut self, seconds: f64) {
        self.elapsed += seconds;
    }

    /// Reads the marks, and returns the actions among them. The device must have been synchronized.
    pub fn read_marks(&mut self) -> Result<Vec<TimedAction>> {
        let mut actions = Vec::new();
        let mut trace = self.trace.as_mut().filter(|trace| trace.len() < TRACE_LIMIT);
        for Pending { work, batch, start, end } in self.pending.drain(..) {
            let (start, seconds) = (start.seconds_since(&self.origin)?, end.seconds_since(&start)?);
            self.busy += if matches!(work, Work::Reduction(_)) { 0.0 } else { seconds };
            if let Work::Action(action, _) = work {
                actions.push(TimedAction { action, start, seconds });
            }
            if let Some(trace) = &mut trace {
                trace.push(TracedSpan::new(work, batch, start, start + seconds));
            }
        }
        for (name, [start, end]) in self.link.as_ref().map_or(Ok(Vec::new()), |link| link.take_times())? {
            trace
                .iter_mut()
                .for_each(|trace| trace.push(TracedSpan::new(Work::Copy(name.clone()), self.batch, start, end)));
        }
        Ok(actions)
    }

    pub fn idle_shares(&mut self, comm: &Communicator) -> Result<Vec<f64>> {
        comm.synchronize()?;
        self.read_marks()?;
        gather(comm, &if self.elapsed > 0.0 { (1.0 - self.busy / self.elapsed).max(0.0) } else { 0.0 })
    }

    /// All ranks' traces, where each replica has `depth` ranks.
    pub fn timeline(&mut self, comm: &Communicator, depth: usize) -> Result<Timeline> {
        comm.synchronize()?;
        self.read_marks()?;
        Ok(timeline(&gather(comm, &self.trace.as_deref().unwrap_or_default())?, depth))
    }
}
