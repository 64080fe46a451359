//! How long each action took, by the device's own clock.

use std::collections::HashMap;

use girandole_comm::{Communicator, Mark};
use girandole_schedules::{Action, ActionKind, Microbatch, Rank, StageId, Timeline, Transfer};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::interpreter::Seat;
use crate::sharing::gather;

/// The most spans that a rank keeps for a trace. Later steps are left out.
const TRACE_LIMIT: usize = 50_000;

const KINDS: [ActionKind; 4] =
    [ActionKind::Forward, ActionKind::Backward, ActionKind::InputGrad, ActionKind::WeightGrad];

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

#[derive(Clone, Copy)]
pub(crate) enum Work {
    Action(Action),
    Optimizer,
}

/// A traced piece of work, as ranks send it to each other.
#[derive(Serialize, Deserialize)]
struct Span(Option<(usize, usize, usize)>, u64, f64, f64);

pub(crate) struct Timer {
    origin: Mark,
    /// Counts the batches, since each has actions of the same names.
    batch: u64,
    /// Marks can be read only once the device has passed them.
    pending: Vec<(Work, u64, Mark, Mark)>,
    busy: f64,
    elapsed: f64,
    trace: Option<Vec<Span>>,
}

impl Timer {
    /// All ranks call this together, so that their clocks start at the same moment.
    pub fn start(comm: &Communicator, trace: bool) -> Result<Self> {
        comm.barrier()?;
        let trace = trace.then(Vec::new);
        Ok(Self { origin: comm.mark()?, batch: 0, pending: Vec::new(), busy: 0.0, elapsed: 0.0, trace })
    }

    pub fn add(&mut self, work: Work, start: Mark, end: Mark) {
        self.pending.push((work, self.batch, start, end));
    }

    pub fn next_batch(&mut self) {
        self.batch += 1;
    }

    /// Counts wall time spent in training calls.
    pub fn add_elapsed(&mut self, seconds: f64) {
        self.elapsed += seconds;
    }

    /// Reads the marks. The device must have been synchronized.
    pub fn settle(&mut self) -> Result<Vec<TimedAction>> {
        let mut actions = Vec::new();
        let mut trace = self.trace.as_mut().filter(|trace| trace.len() < TRACE_LIMIT);
        for (work, batch, start, end) in self.pending.drain(..) {
            let (start, seconds) = (start.seconds_since(&self.origin)?, end.seconds_since(&start)?);
            self.busy += seconds;
            let code = match work {
                Work::Action(action) => {
                    actions.push(TimedAction { action, start, seconds });
                    KINDS.iter().position(|&kind| kind == action.kind).map(|k| (k, action.stage.0, action.microbatch.0))
                }
                Work::Optimizer => None,
            };
            if let Some(trace) = &mut trace {
                trace.push(Span(code, batch, start, start + seconds));
            }
        }
        Ok(actions)
    }

    pub fn idle_shares(&mut self, comm: &Communicator) -> Result<Vec<f64>> {
        comm.synchronize()?;
        self.settle()?;
        gather(comm, &if self.elapsed > 0.0 { (1.0 - self.busy / self.elapsed).max(0.0) } else { 0.0 })
    }

    pub fn timeline(&mut self, comm: &Communicator, seat: Seat) -> Result<Timeline> {
        comm.synchronize()?;
        self.settle()?;
        let ranks: Vec<Option<Vec<Span>>> = gather(comm, &self.trace)?;
        let mut timeline = Timeline::new(ranks.len());
        let mut actions = Vec::new();
        for (rank, spans) in ranks.iter().enumerate() {
            for &Span(code, batch, start, end) in spans.iter().flatten() {
                let Some((kind, stage, microbatch)) = code else {
                    timeline.add_span(Rank(rank), "optimizer", start, end);
                    continue;
                };
                let action = Action::new(KINDS[kind], StageId(stage), Microbatch(microbatch));
                timeline.add_action(Rank(rank), action, start, end);
                if action.kind != ActionKind::WeightGrad {
                    let flow = (batch, rank / seat.depth, microbatch, action.kind == ActionKind::Forward);
                    actions.push((flow, Rank(rank), action, start, end));
                }
            }
        }
        // A transfer lasts from the end of its producer until its consumer takes it.
        let starts: HashMap<_, _> = actions
            .iter()
            .map(|&(flow, rank, action, start, _)| ((flow, action.stage.0), (rank, action, start)))
            .collect();
        for &(flow, from, producer, _, sent) in &actions {
            let next = producer.stage.0.wrapping_add_signed(if producer.kind == ActionKind::Forward { 1 } else { -1 });
            if let Some(&(to, consumer, taken)) = starts.get(&(flow, next)).filter(|(to, ..)| *to != from) {
                timeline.add_transfer(Transfer { from, to, producer, consumer }, sent, taken.max(sent));
            }
        }
        Ok(timeline)
    }
}
