//! The failure report: finds the rank at fault, and the cause, from what each rank was doing.

use serde::{Deserialize, Serialize};

use crate::Error;

/// A report lists this many ranks, besides the one at fault.
const LISTED_RANKS: usize = 64;

/// A wait that has not ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct WaitSnapshot {
    /// The rank that is waited for. It is the waiting rank itself if its own GPU is behind, and `None` if the GPU may
    /// be waiting for any member of a collective.
    pub peer: Option<usize>,
    /// The text after "waited for" in a report. It names the peer.
    pub what: String,
    pub seconds: f64,
}

/// What one rank is doing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Status {
    pub activity: String,
    pub wait: Option<WaitSnapshot>,
    pub finished: bool,
}

/// A rank's notice that the job cannot go on. The first one is diagnosed, which gives the [`JobFailure`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Alarm {
    Fault {
        rank: usize,
        cause: String,
    },
    /// The rank that timed out is seldom the one at fault.
    Timeout {
        rank: usize,
        wait: WaitSnapshot,
    },
}

/// Which rank made the job fail, and why. All ranks get the same one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct JobFailure {
    pub rank: usize,
    pub cause: String,
    /// A line for each rank, saying what it was doing.
    #[serde(rename = "account")]
    pub rank_lines: String,
    /// The rank whose process prints the full report, so that it is printed once.
    pub reporter: usize,
}

impl JobFailure {
    /// A failure without the ranks' statuses, for when they cannot be asked.
    pub fn new(rank: usize, cause: &str) -> Self {
        // Later lines of the cause are indented, so that none looks like the first line of a report.
        let cause = shorten(cause.trim_end(), 4096).replace('\n', "\n    ");
        Self { rank, cause, rank_lines: String::new(), reporter: usize::from(rank == 0) }
    }

    /// Decides who is at fault. `statuses` has `None` for each rank that did not answer.
    pub fn diagnose(alarm: Alarm, mut statuses: Vec<Option<Status>>) -> Self {
        let (rank, cause) = match alarm {
            Alarm::Fault { rank, cause } => (rank, cause),
            Alarm::Timeout { rank, wait } => {
                let symptom = format!("rank {rank} waited {:.1} s for {}", wait.seconds, wait.what);
                if let Some(status) = statuses.get_mut(rank) {
                    status.get_or_insert_default().wait = Some(wait);
                }
                let (culprit, reason) = follow_waits(rank, &statuses);
                (culprit, format!("{reason}; {symptom}"))
            }
        };
        let listed = statuses.iter().map(Option::as_ref).enumerate();
        let listed = listed.filter(|&(other, _)| other < LISTED_RANKS || other == rank);
        Self { reporter: 0, ..Self::new(rank, &cause) }.with_statuses(listed)
    }

    pub fn with_statuses<'a>(self, statuses: impl Iterator<Item = (usize, Option<&'a Status>)>) -> Self {
        Self {
            rank_lines: statuses.map(|(rank, status)| format!("\n  rank {rank} {}", describe(status))).collect(),
            ..self
        }
    }

    /// The error with the full report.
    pub fn full_error(&self) -> Error {
        self.error_with(format!("rank {} failed: {}{}", self.rank, self.cause, self.rank_lines))
    }

    /// The short error of a process that does not print the report.
    pub fn brief_error(&self, this_process: &str) -> Error {
        self.error_with(format!("{this_process} stopped because of rank {}: {}", self.rank, self.cause))
    }

    pub fn error_with(&self, report: String) -> Error {
        Error::Failed { rank: self.rank, report }
    }
}

/// Follows the waits from a rank that timed out to the first rank that waits for nobody. Returns that rank, and why it
/// is at fault.
fn follow_waits(start: usize, statuses: &[Option<Status>]) -> (usize, String) {
    let status_of = |rank: usize| statuses.get(rank).and_then(Option::as_ref);
    let mut path = Vec::new();
    let mut rank = start;
    loop {
        let Some(status) = status_of(rank) else {
            return (rank, "it does not answer, so it is stopped or cut off".into());
        };
        if status.finished && path.iter().any(|&waiter| status_of(waiter).is_some_and(|waiter| !waiter.finished)) {
            return (rank, "it finished while another rank still needed it".into());
        }
        if path.contains(&rank) {
            break;
        }
        let Some(wait) = &status.wait else {
            return (rank, format!("it is stuck, or slower than the timeout allows, in {}", activity(status)));
        };
        path.push(rank);
        // A device can be held up by any rank that shares a collective with it.
        let waits_for_no_other = |&other: &usize| {
            status_of(other).and_then(|status| status.wait.as_ref()).is_none_or(|wait| wait.peer == Some(other))
        };
        match wait.peer.or_else(|| (0..statuses.len()).find(waits_for_no_other)) {
            Some(peer) if peer != rank => rank = peer,
            _ => return (rank, "its GPU does not finish its work".into()),
        }
    }
    let cycle: Vec<_> = path.iter().skip_while(|&&member| member != rank).map(usize::to_string).collect();
    (rank, format!("ranks wait for each other ({} -> {rank}), or the link between them is cut", cycle.join(" -> ")))
}

fn activity(status: &Status) -> &str {
    if status.activity.is_empty() { "its own code" } else { &status.activity }
}

fn describe(status: Option<&Status>) -> String {
    match status {
        None => "did not answer".into(),
        Some(Status { finished: true, .. }) => "had finished".into(),
        Some(status @ Status { wait: None, .. }) => format!("was in {}", activity(status)),
        Some(status @ Status { wait: Some(wait), .. }) => {
            format!("had waited {:.1} s for {}, in {}", wait.seconds, wait.what, activity(status))
        }
    }
}

/// Keeps a user's text within what a control message may hold.
pub(crate) fn shorten(text: &str, bytes: usize) -> String {
    if text.len() <= bytes { text.into() } else { format!("{}...", &text[..text.floor_char_boundary(bytes)]) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_that_left_early_is_blamed_whichever_rank_times_out_first() {
        let wait = |peer| WaitSnapshot { peer: Some(peer), what: String::new(), seconds: 1.0 };
        let status = |peer, finished| Some(Status { wait: Some(wait(peer)), finished, ..Status::default() });
        for (rank, peer) in [(0, 2), (1, 0), (2, 0)] {
            let statuses = vec![status(2, false), status(0, false), status(0, true)];
            let failure = JobFailure::diagnose(Alarm::Timeout { rank, wait: wait(peer) }, statuses);
            assert!(failure.rank == 2 && failure.cause.starts_with("it finished while"), "{failure:?}");
        }
    }
}
