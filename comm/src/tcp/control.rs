//! The control plane: a star around rank 0, served by threads that never run a user's code.
//!
//! An alarm goes to rank 0, which asks every rank what it is doing and hands out one verdict. If rank 0 is the one
//! that is gone, each of the others concludes so by itself.

use std::collections::BTreeMap;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, never, select, unbounded};
use serde::{Deserialize, Serialize};

use super::door::{read_note, write_note};
use crate::Result;
use crate::error::Attempt;
use crate::job::Job;
use crate::report::{Alarm, Status, Verdict};

const HEARTBEAT: Duration = Duration::from_millis(250);
/// How long rank 0 waits for statuses: briefly if they only fill the report, longer if silence puts a rank at fault.
const INQUIRY_AFTER_FAULT: Duration = Duration::from_millis(300);
const INQUIRY_AFTER_TIMEOUT: Duration = Duration::from_millis(1500);
/// How long another rank waits for the verdict before it gives up on rank 0.
const VERDICT_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
enum Note {
    Heartbeat,
    Alarm(Alarm),
    Question,
    Status(Status),
    Verdict(Verdict),
    Goodbye,
}

struct Peer {
    stream: Arc<TcpStream>,
    /// Counted in beats rather than by the clock, so that a rank that was itself stopped does not blame others.
    silent_beats: u32,
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

/// The time between the first alarm and the verdict.
struct Inquiry {
    alarm: Alarm,
    deadline: Instant,
    statuses: Vec<Option<Status>>,
}

struct Control {
    job: Arc<Job>,
    peers: BTreeMap<usize, Peer>,
    inquiry: Option<Inquiry>,
}

pub(super) fn start(job: &Arc<Job>, streams: BTreeMap<usize, TcpStream>, alarms: Receiver<Alarm>) -> Result<()> {
    let (pass_on, notes) = unbounded();
    let mut peers = BTreeMap::new();
    for (rank, stream) in streams {
        stream.set_write_timeout(Some(HEARTBEAT)).to("set up a connection")?;
        let (stream, pass_on) = (Arc::new(stream), pass_on.clone());
        peers.insert(rank, Peer { stream: stream.clone(), silent_beats: 0 });
        job.spawn("listener", move || {
            while let Ok(note) = read_note(&*stream) {
                let _ = pass_on.send((rank, Some(note)));
            }
            let _ = pass_on.send((rank, None));
        })?;
    }
    let mut control = Control { job: job.clone(), peers, inquiry: None };
    job.spawn_service("control", move || {
        if let Some(verdict) = control.run(alarms, notes) {
            // Sent to rank 0 too: should it wake up again, it must not tell another story.
            control.tell_all(&Note::Verdict(verdict.clone()));
            control.job.fail(verdict);
        }
    })
}

impl Control {
    /// Runs until there is a verdict, or the job has ended well. A note of `None` is a closed connection.
    fn run(&mut self, mut alarms: Receiver<Alarm>, mut notes: Receiver<(usize, Option<Note>)>) -> Option<Verdict> {
        let (mut next_beat, mut ended) = (Instant::now(), false);
        loop {
            let wake = self.inquiry.as_ref().map_or(next_beat, |inquiry| inquiry.deadline.min(next_beat));
            select! {
                recv(alarms) -> alarm => match alarm {
                    Ok(alarm) => self.open_inquiry(alarm),
                    Err(_) => (ended, alarms) = (true, never()),
                },
                recv(notes) -> note => match note {
                    Ok((_, Some(Note::Verdict(verdict)))) => return Some(verdict),
                    Ok((rank, note)) => self.hear(rank, note),
                    Err(_) => notes = never(),
                },
                default(wake.saturating_duration_since(Instant::now())) => {},
            }
            if Instant::now() >= next_beat {
                next_beat = Instant::now() + HEARTBEAT;
                self.beat();
            }
            if let Some(verdict) = self.conclude() {
                return Some(verdict);
            }
            // Rank 0 leaves last, so its going always means a failure.
            if ended && (self.job.rank != 0 || self.peers.is_empty()) {
                self.tell_all(&Note::Goodbye);
                return None;
            }
        }
    }

    /// A connection that has broken is reported by its listener.
    fn tell_all(&self, note: &Note) {
        self.peers.values().for_each(|peer| drop(write_note(&*peer.stream, note)));
    }

    fn hear(&mut self, rank: usize, note: Option<Note>) {
        let Some(peer) = self.peers.get_mut(&rank) else { return };
        peer.silent_beats = 0;
        match note {
            None => self.lose(rank, "its process ended, or its connection broke".into()),
            Some(Note::Alarm(alarm)) => self.open_inquiry(alarm),
            Some(Note::Question) => self.tell_all(&Note::Status(self.job.status())),
            Some(Note::Status(status)) => {
                if let Some(inquiry) = &mut self.inquiry {
                    inquiry.statuses[rank] = Some(status);
                }
            }
            Some(Note::Goodbye) => drop(self.peers.remove(&rank)),
            Some(Note::Heartbeat | Note::Verdict(_)) => {}
        }
    }

    fn beat(&mut self) {
        self.tell_all(&Note::Heartbeat);
        let limit = self.job.settings.timeout.max(8 * HEARTBEAT);
        self.peers.values_mut().for_each(|peer| peer.silent_beats = peer.silent_beats.saturating_add(1));
        if let Some((&rank, _)) = self.peers.iter().find(|(_, peer)| HEARTBEAT * peer.silent_beats > limit) {
            let cause = format!("it sent no heartbeat for {:.1} s, so it is stopped or cut off", limit.as_secs_f64());
            self.open_inquiry(Alarm::Fault { rank, cause });
        }
    }

    fn lose(&mut self, rank: usize, cause: String) {
        self.peers.remove(&rank);
        self.open_inquiry(Alarm::Fault { rank, cause });
    }

    fn open_inquiry(&mut self, alarm: Alarm) {
        if self.inquiry.is_some() {
            return;
        }
        let (note, patience) = match alarm {
            _ if self.job.rank != 0 => (Note::Alarm(alarm.clone()), VERDICT_PATIENCE),
            Alarm::Fault { .. } => (Note::Question, INQUIRY_AFTER_FAULT),
            Alarm::Timeout { .. } => (Note::Question, INQUIRY_AFTER_TIMEOUT),
        };
        self.tell_all(&note);
        let mut statuses = vec![None; self.job.settings.world_size];
        statuses[self.job.rank] = Some(self.job.status());
        self.inquiry = Some(Inquiry { alarm, deadline: Instant::now() + patience, statuses });
    }

    fn conclude(&mut self) -> Option<Verdict> {
        let rank_0_is_silent = self.peers.get(&0).is_some_and(|peer| HEARTBEAT * peer.silent_beats > VERDICT_PATIENCE);
        let is_over = |inquiry: &mut Inquiry| {
            rank_0_is_silent
                || Instant::now() >= inquiry.deadline
                || self.peers.keys().all(|&rank| inquiry.statuses[rank].is_some())
        };
        let Inquiry { alarm, statuses, .. } = self.inquiry.take_if(is_over)?;
        Some(match alarm {
            _ if self.job.rank == 0 => Verdict::reach(alarm, statuses),
            Alarm::Fault { rank: 0, cause } => self.without_rank_0(&cause),
            _ if self.peers.is_empty() => self.without_rank_0("its process ended, or its connection broke"),
            _ => self.without_rank_0("it does not answer, so it is stopped or cut off"),
        })
    }

    fn without_rank_0(&self, cause: &str) -> Verdict {
        Verdict::bare(0, cause).with_account([(self.job.rank, Some(&self.job.status()))].into_iter())
    }
}
