//! Keeps a log from falling silent during long work.

use std::io::{IsTerminal, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// The longest that a log goes without a line.
pub const SILENCE: Duration = Duration::from_secs(25);

/// Says what the run is doing if nothing else has been said for a while, until it is dropped.
pub struct Heartbeat(Arc<Mutex<State>>);

struct State {
    last_line: Instant,
    activity: String,
    since: Instant,
}

impl Heartbeat {
    /// It stays silent on a terminal, which has the progress bar, and unless this process `prints`.
    pub fn start(prints: bool, activity: &str) -> Self {
        let now = Instant::now();
        let state = Arc::new(Mutex::new(State { last_line: now, activity: activity.into(), since: now }));
        let watched = Arc::downgrade(&state);
        let beat = move || {
            while let Some(wait) = watched.upgrade().map(|state| Self(state).beat()) {
                std::thread::sleep(wait);
            }
        };
        if prints && !std::io::stderr().is_terminal() {
            let _ = std::thread::Builder::new().spawn(beat);
        }
        Self(state)
    }

    /// Returns how long it is until the next line is due.
    fn beat(&self) -> Duration {
        if self.silence() >= SILENCE {
            let line =
                self.with(|state| format!("still {}, for {} s\n", state.activity, state.since.elapsed().as_secs()));
            let _ = std::io::stderr().write_all(line.as_bytes());
            self.heard();
        }
        SILENCE.saturating_sub(self.silence())
    }

    fn with<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        action(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn doing(&self, activity: impl Into<String>) {
        self.with(|state| (state.activity, state.since) = (activity.into(), Instant::now()));
    }

    /// Notes that a line was written.
    pub fn heard(&self) {
        self.with(|state| state.last_line = Instant::now());
    }

    pub fn silence(&self) -> Duration {
        self.with(|state| state.last_line.elapsed())
    }
}
