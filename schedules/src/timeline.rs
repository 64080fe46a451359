//! What ran when: simulated or measured.

use std::fmt;

use serde::Serialize;

use crate::microbatches::comma_separated;
use crate::{Action, ActionKind, Rank, StageId, Transfer};

#[derive(Clone, Debug)]
pub(crate) struct Span<T> {
    pub what: T,
    pub start: f64,
    pub end: f64,
}

/// One rank's part of a timeline. A transfer belongs to its sender.
#[derive(Clone, Debug, Default)]
pub(crate) struct Lane {
    pub actions: Vec<Span<Action>>,
    /// For each of those, the slice of a row that its microbatch has.
    pub slices: Vec<Option<String>>,
    pub transfers: Vec<Span<Transfer>>,
    pub others: Vec<Span<String>>,
    /// Reductions and copies, each with its category.
    pub beside: Vec<Span<(String, &'static str)>>,
}

impl Lane {
    fn work(&self) -> f64 {
        intervals(&self.actions).map(|(start, end)| end - start).sum()
    }
}

/// The actions and transfers of all ranks with their times, from the simulator or from measurements in seconds.
///
/// Its figures count actions only. Transfers and other spans are only drawn. Adding to a rank that the timeline does
/// not have panics.
#[derive(Clone, Debug)]
pub struct Timeline {
    pub(crate) lanes: Vec<Lane>,
}

impl Timeline {
    /// An empty timeline.
    pub fn new(ranks: usize) -> Self {
        Self { lanes: vec![Lane::default(); ranks] }
    }

    /// Records an action.
    pub fn add_action(&mut self, rank: Rank, action: Action, start: f64, end: f64) {
        self.add_slice(rank, (action, None), start, end);
    }

    /// The same, with words for any slice of a row that its microbatch has.
    pub fn add_slice(&mut self, rank: Rank, (action, slice): (Action, Option<String>), start: f64, end: f64) {
        self.lanes[rank.0].actions.push(Span { what: action, start, end: end.max(start) });
        self.lanes[rank.0].slices.push(slice);
    }

    /// Records a transfer.
    pub fn add_transfer(&mut self, transfer: Transfer, start: f64, end: f64) {
        self.lanes[transfer.from.0].transfers.push(Span { what: transfer, start, end: end.max(start) });
    }

    /// Records other work of a rank, such as the optimizer.
    pub fn add_span(&mut self, rank: Rank, name: &str, start: f64, end: f64) {
        self.lanes[rank.0].others.push(Span { what: name.into(), start, end: end.max(start) });
    }

    /// Records a sum of gradients over ranks, which runs beside the rank's actions.
    pub fn add_reduction(&mut self, rank: Rank, stages: &[StageId], start: f64, end: f64) {
        let what = format!("gradients of stage {}", comma_separated(stages));
        self.lanes[rank.0].beside.push(Span { what: (what, "reduction"), start, end: end.max(start) });
    }

    /// Records a copy between a rank's device and its host, which runs beside its actions.
    pub fn add_copy(&mut self, rank: Rank, name: &str, start: f64, end: f64) {
        self.lanes[rank.0].beside.push(Span { what: (name.into(), "copy"), start, end: end.max(start) });
    }

    /// The time from the start of the first action to the end of the last.
    pub fn makespan(&self) -> f64 {
        extent(self.lanes.iter().flat_map(|lane| intervals(&lane.actions))).1
    }

    /// The share of all ranks' time within the makespan in which they run no action.
    pub fn idle(&self) -> f64 {
        let available = self.lanes.len() as f64 * self.makespan();
        if available > 0.0 { (1.0 - self.lanes.iter().map(Lane::work).sum::<f64>() / available).max(0.0) } else { 0.0 }
    }

    /// The share of the makespan in which the busiest rank is idle.
    pub fn bubble(&self) -> f64 {
        self.idle_share(self.makespan())
    }

    /// The same as a share of the longest time between one rank's first and last action: the bubble if ranks did not
    /// wait for each other between steps.
    pub fn span_bubble(&self) -> f64 {
        self.idle_share(self.lanes.iter().map(|lane| extent(intervals(&lane.actions)).1).fold(0.0, f64::max))
    }

    fn idle_share(&self, of: f64) -> f64 {
        let busiest = self.lanes.iter().map(Lane::work).fold(0.0, f64::max);
        if of > 0.0 { (1.0 - busiest / of).max(0.0) } else { 0.0 }
    }

    /// The timeline in Chrome's trace format, which Perfetto opens. A process is a rank, an action is named as its
    /// CSV cell, any slice is among its `args`, and times are taken as seconds.
    pub fn to_trace(&self) -> String {
        let mut events = Vec::new();
        for (rank, lane) in self.lanes.iter().enumerate() {
            let args = ProcessName { name: format!("rank {rank}") };
            events.push(TraceEvent::Metadata { name: "process_name", ph: 'M', pid: rank, args });
            let mut add =
                |name: &dyn fmt::Display, category: &'static str, track: usize, [start, end]: [f64; 2], args| {
                    let (name, ts, dur) = (name.to_string(), start * 1e6, (end - start) * 1e6);
                    events.push(TraceEvent::Complete {
                        name,
                        cat: category,
                        ph: 'X',
                        pid: rank,
                        tid: track,
                        ts,
                        dur,
                        args,
                    });
                };
            for (span, slice) in lane.actions.iter().zip(&lane.slices) {
                let args = slice.clone().map(|slice| SliceName { slice });
                add(&span.what, span.what.kind.describe(), 0, [span.start, span.end], args);
            }
            for span in &lane.others {
                add(&span.what, "other", 0, [span.start, span.end], None);
            }
            let transfers = lane.transfers.iter().map(|Span { what, start, end }| {
                let payload = if what.producer.kind == ActionKind::Forward { "output" } else { "gradient" };
                (format!("{payload} of {} to rank {}", what.producer, what.to), "transfer", *start, *end)
            });
            let others = lane.beside.iter().map(|span| (span.what.0.clone(), span.what.1, span.start, span.end));
            let mut beside_actions: Vec<_> = transfers.chain(others).collect();
            beside_actions.sort_by(|a, b| a.2.total_cmp(&b.2));
            // Viewers drop events that overlap on one track, so each takes the first track that is free.
            let mut busy_until = [f64::NEG_INFINITY; 32];
            for (name, category, start, end) in beside_actions {
                let track = busy_until.iter().position(|&until| until <= start).unwrap_or(0);
                busy_until[track] = end;
                add(&name, category, track + 1, [start, end], None);
            }
        }
        // One event on each line, which neither of serde_json's styles gives.
        let line = |event| serde_json::to_string(event).expect("an event holds only strings and numbers");
        let lines: Vec<_> = events.iter().map(line).collect();
        format!("{{\"traceEvents\":[\n{}\n]}}\n", lines.join(",\n"))
    }
}

/// An event of Chrome's trace format, with that format's field names. `ph` is the kind of event, and the start `ts`
/// and the duration `dur` are in microseconds.
#[derive(Serialize)]
#[serde(untagged)]
enum TraceEvent {
    Metadata {
        name: &'static str,
        ph: char,
        pid: usize,
        args: ProcessName,
    },
    Complete {
        name: String,
        cat: &'static str,
        ph: char,
        pid: usize,
        tid: usize,
        ts: f64,
        dur: f64,
        #[serde(skip_serializing_if = "Option::is_none")]
        args: Option<SliceName>,
    },
}

#[derive(Serialize)]
struct SliceName {
    slice: String,
}

#[derive(Serialize)]
struct ProcessName {
    name: String,
}

pub(crate) fn intervals<T>(spans: &[Span<T>]) -> impl Iterator<Item = (f64, f64)> {
    spans.iter().map(|span| (span.start, span.end))
}

/// The earliest start, and the time from there to the latest end.
pub(crate) fn extent(intervals: impl Iterator<Item = (f64, f64)>) -> (f64, f64) {
    let (start, end) = intervals.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or_default();
    (start, end - start)
}
