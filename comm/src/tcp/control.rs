//! The control plane: each rank's connection to rank 0, served by threads that never run a user's code.
//!
//! An alarm goes to rank 0, which asks every rank what it is doing and sends the same [`JobFailure`] to all. If
//! rank 0 itself is gone, each of the others blames it on its own.

use std::collections::BTreeMap;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, never, select, unbounded};
use serde::{Deserialize, Serialize};

use super::listener::{read_json, write_json};
use crate::Result;
use crate::error::TryingTo;
use crate::monitor::Monitor;
use crate::report::{Alarm, JobFailure, Status};

const HEARTBEAT: Duration = Duration::from_millis(250);
/// How long rank 0 waits for statuses: briefly if they only fill the report, longer if silence puts a rank at fault.
const STATUS_TIMEOUT_AFTER_FAULT: Duration = Duration::from_millis(300);
const STATUS_TIMEOUT_AFTER_TIMEOUT: Duration = Duration::from_millis(1500);
/// How long another rank waits for rank 0's diagnosis before it blames rank 0.
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
enum ControlMessage {
    Heartbeat,
    Alarm(Alarm),
    #[serde(rename = "Question")]
    StatusRequest,
    Status(Status),
    #[serde(rename = "Verdict")]
    Failure(JobFailure),
    Goodbye,
}

struct Peer {
    stream: Arc<TcpStream>,
    /// Counted in this rank's heartbeats rather than by the clock, so that a rank that was itself suspended does not
    /// blame others.
    missed_heartbeats: u32,
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

/// The state from the first alarm until the rank at fault is known.
struct Diagnosis {
    alarm: Alarm,
    deadline: Instant,
    statuses: Vec<Option<Status>>,
}

struct Control {
    monitor: Arc<Monitor>,
    peers: BTreeMap<usize, Peer>,
    diagnosis: Option<Diagnosis>,
}

pub(super) fn start(
    monitor: &Arc<Monitor>,
    streams: BTreeMap<usize, TcpStream>,
    alarms: Receiver<Alarm>,
) -> Result<()> {
    let (message_sender, messages) = unbounded();
    let mut peers = BTreeMap::new();
    for (rank, stream) in streams {
        stream.set_write_timeout(Some(HEARTBEAT)).trying_to("set up a connection")?;
        let (stream, message_sender) = (Arc::new(stream), message_sender.clone());
        peers.insert(rank, Peer { stream: stream.clone(), missed_heartbeats: 0 });
        monitor.spawn("control reader", move || {
            while let Ok(message) = read_json(&*stream) {
                let _ = message_sender.send((rank, Some(message)));
            }
            let _ = message_sender.send((rank, None));
        })?;
    }
    let mut control = Control { monitor: monitor.clone(), peers, diagnosis: None };
    monitor.spawn_service("control", move || {
        // `alarms` stays open until the failure is set. A rank that found it closed would diagnose by itself.
        if let Some(failure) = control.run(alarms.clone(), messages) {
            // Sent to rank 0 too, so that a resumed rank 0 reports the same failure.
            control.send_to_all(&ControlMessage::Failure(failure.clone()));
            control.monitor.fail(failure);
        }
    })
}

impl Control {
    /// Runs until the job has failed or ended well. A message of `None` stands for a closed connection.
    fn run(
        &mut self,
        mut alarms: Receiver<Alarm>,
        mut messages: Receiver<(usize, Option<ControlMessage>)>,
    ) -> Option<JobFailure> {
        let (mut next_heartbeat, mut ended) = (Instant::now(), false);
        loop {
            let wake =
                self.diagnosis.as_ref().map_or(next_heartbeat, |diagnosis| diagnosis.deadline.min(next_heartbeat));
            select! {
                recv(alarms) -> alarm => match alarm {
                    Ok(alarm) => self.start_diagnosis(alarm),
                    Err(_) => (ended, alarms) = (true, never()),
                },
                recv(messages) -> message => match message {
                    Ok((_, Some(ControlMessage::Failure(failure)))) => return Some(failure),
                    Ok((rank, message)) => self.handle(rank, message),
                    Err(_) => messages = never(),
                },
                default(wake.saturating_duration_since(Instant::now())) => {},
            }
            if Instant::now() >= next_heartbeat {
                next_heartbeat = Instant::now() + HEARTBEAT;
                self.heartbeat();
            }
            if let Some(failure) = self.finish_diagnosis() {
                return Some(failure);
            }
            // Rank 0 disconnects last, so a rank that loses it knows that the job has failed.
            if ended && (self.monitor.rank != 0 || self.peers.is_empty()) {
                self.send_to_all(&ControlMessage::Goodbye);
                return None;
            }
        }
    }

    /// Ignores write errors, since a broken connection is reported by its reader thread.
    fn send_to_all(&self, message: &ControlMessage) {
        self.peers.values().for_each(|peer| drop(write_json(&*peer.stream, message)));
    }

    fn handle(&mut self, rank: usize, message: Option<ControlMessage>) {
        let Some(peer) = self.peers.get_mut(&rank) else { return };
        peer.missed_heartbeats = 0;
        match message {
            None => self.disconnect(rank, "its process ended, or its connection broke".into()),
            Some(ControlMessage::Alarm(alarm)) => self.start_diagnosis(alarm),
            Some(ControlMessage::StatusRequest) => self.send_to_all(&ControlMessage::Status(self.monitor.status())),
            Some(ControlMessage::Status(status)) => {
                if let Some(diagnosis) = &mut self.diagnosis {
                    diagnosis.statuses[rank] = Some(status);
                }
            }
            Some(ControlMessage::Goodbye) => drop(self.peers.remove(&rank)),
            Some(ControlMessage::Heartbeat | ControlMessage::Failure(_)) => {}
        }
    }

    fn heartbeat(&mut self) {
        self.send_to_all(&ControlMessage::Heartbeat);
        let limit = self.monitor.settings.timeout.max(8 * HEARTBEAT);
        self.peers.values_mut().for_each(|peer| peer.missed_heartbeats = peer.missed_heartbeats.saturating_add(1));
        if let Some((&rank, _)) = self.peers.iter().find(|(_, peer)| HEARTBEAT * peer.missed_heartbeats > limit) {
            let cause = format!("it sent no heartbeat for {:.1} s, so it is stopped or cut off", limit.as_secs_f64());
            self.start_diagnosis(Alarm::Fault { rank, cause });
        }
    }

    fn disconnect(&mut self, rank: usize, cause: String) {
        self.peers.remove(&rank);
        self.start_diagnosis(Alarm::Fault { rank, cause });
    }

    fn start_diagnosis(&mut self, alarm: Alarm) {
        if self.diagnosis.is_some() {
            return;
        }
        let (message, max_wait) = match alarm {
            _ if self.monitor.rank != 0 => (ControlMessage::Alarm(alarm.clone()), DIAGNOSIS_TIMEOUT),
            Alarm::Fault { .. } => (ControlMessage::StatusRequest, STATUS_TIMEOUT_AFTER_FAULT),
            Alarm::Timeout { .. } => (ControlMessage::StatusRequest, STATUS_TIMEOUT_AFTER_TIMEOUT),
        };
        self.send_to_all(&message);
        let mut statuses = vec![None; self.monitor.settings.world_size];
        statuses[self.monitor.rank] = Some(self.monitor.status());
        self.diagnosis = Some(Diagnosis { alarm, deadline: Instant::now() + max_wait, statuses });
    }

    fn finish_diagnosis(&mut self) -> Option<JobFailure> {
        let rank_0_is_silent =
            self.peers.get(&0).is_some_and(|peer| HEARTBEAT * peer.missed_heartbeats > DIAGNOSIS_TIMEOUT);
        let is_over = |diagnosis: &mut Diagnosis| {
            rank_0_is_silent
                || Instant::now() >= diagnosis.deadline
                || self.peers.keys().all(|&rank| diagnosis.statuses[rank].is_some())
        };
        let Diagnosis { alarm, statuses, .. } = self.diagnosis.take_if(is_over)?;
        Some(match alarm {
            _ if self.monitor.rank == 0 => JobFailure::diagnose(alarm, statuses),
            Alarm::Fault { rank: 0, cause } => self.blame_rank_0(&cause),
            _ if self.peers.is_empty() => self.blame_rank_0("its process ended, or its connection broke"),
            _ => self.blame_rank_0("it does not answer, so it is stopped or cut off"),
        })
    }

    fn blame_rank_0(&self, cause: &str) -> JobFailure {
        JobFailure::new(0, cause).with_statuses([(self.monitor.rank, Some(&self.monitor.status()))].into_iter())
    }
}
