//! From the ranks' timed work to one timeline.

use std::collections::HashMap;

use girandole_schedules::{Action, ActionKind, Microbatch, Rank, StageId, Timeline, Transfer};
use serde::{Deserialize, Serialize};

pub(crate) enum Work {
    /// With words for any slice that its microbatch has.
    Action(Action, Option<String>),
    Optimizer,
    /// Of these stages' gradients. It runs beside the other work.
    Reduction(Vec<StageId>),
    /// Between the device and the host, beside the other work too.
    Copy(String),
}

/// In the order of their declaration.
const KINDS: [ActionKind; 4] =
    [ActionKind::Forward, ActionKind::Backward, ActionKind::InputGrad, ActionKind::WeightGrad];

/// A traced piece of work, as ranks send it to each other.
#[derive(Serialize, Deserialize)]
pub(crate) struct TracedSpan {
    work: TracedWork,
    batch: u64,
    start: f64,
    end: f64,
}

#[derive(Serialize, Deserialize)]
enum TracedWork {
    /// Its place in `KINDS`, its stage and its microbatch.
    Action([usize; 3], Option<String>),
    Optimizer,
    Reduction(Vec<usize>),
    Copy(String),
}

impl TracedSpan {
    pub fn new(work: Work, batch: u64, start: f64, end: f64) -> Self {
        let work = match work {
            Work::Action(Action { kind, stage, microbatch }, slice) => {
                TracedWork::Action([kind as usize, stage.0, microbatch.0], slice)
            }
            Work::Optimizer => TracedWork::Optimizer,
            Work::Copy(name) => TracedWork::Copy(name),
            Work::Reduction(stages) => TracedWork::Reduction(stages.iter().map(|stage| stage.0).collect()),
        };
        Self { work, batch, start, end }
    }
}

/// Identifies an action that takes its input from a neighbouring stage and passes its output on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PassId {
    batch: u64,
    replica: usize,
    microbatch: Microbatch,
    forward: bool,
    stage: usize,
}

impl PassId {
    /// The pass that takes this one's output.
    fn next(self) -> Self {
        Self { stage: self.stage.wrapping_add_signed(if self.forward { 1 } else { -1 }), ..self }
    }
}

struct TimedPass<'a> {
    id: PassId,
    rank: Rank,
    action: Action,
    span: &'a TracedSpan,
}

/// `ranks` has each rank's spans, and each replica has `depth` ranks.
pub(crate) fn timeline(ranks: &[Vec<TracedSpan>], depth: usize) -> Timeline {
    let (mut timeline, mut passes) = (Timeline::new(ranks.len()), Vec::new());
    for (rank, span) in ranks.iter().enumerate().flat_map(|(rank, spans)| spans.iter().map(move |span| (rank, span))) {
        let (action, slice) = match &span.work {
            TracedWork::Action([kind, stage, index], slice) => {
                (Action::new(KINDS[*kind], StageId(*stage), Microbatch(*index)), slice.clone())
            }
            TracedWork::Optimizer => {
                timeline.add_span(Rank(rank), "optimizer", span.start, span.end);
                continue;
            }
            TracedWork::Copy(name) => {
                timeline.add_copy(Rank(rank), name, span.start, span.end);
                continue;
            }
            TracedWork::Reduction(stages) => {
                let stages: Vec<_> = stages.iter().copied().map(StageId).collect();
                timeline.add_reduction(Rank(rank), &stages, span.start, span.end);
                continue;
            }
        };
        timeline.add_slice(Rank(rank), (action, slice), span.start, span.end);
        if action.kind != ActionKind::WeightGrad {
            let (forward, microbatch) = (action.kind == ActionKind::Forward, action.microbatch);
            let id = PassId { batch: span.batch, replica: rank / depth, microbatch, forward, stage: action.stage.0 };
            passes.push(TimedPass { id, rank: Rank(rank), action, span });
        }
    }
    add_transfers(&mut timeline, &passes);
    timeline
}

/// A transfer lasts from the end of its producer until its consumer takes it.
fn add_transfers(timeline: &mut Timeline, passes: &[TimedPass]) {
    let by_id: HashMap<PassId, &TimedPass> = passes.iter().map(|pass| (pass.id, pass)).collect();
    for from in passes {
        let Some(to) = by_id.get(&from.id.next()).filter(|to| to.rank != from.rank) else { continue };
        let transfer = Transfer { from: from.rank, to: to.rank, producer: from.action, consumer: to.action };
        timeline.add_transfer(transfer, from.span.end, to.span.start.max(from.span.end));
    }
}
