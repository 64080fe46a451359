//! Warnings that must reach the user.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::Mutex;

/// Gives a warning to the program's `tracing` subscriber or, if none takes it, prints it on standard error. A process
/// gives each warning once.
pub fn warn(message: impl std::fmt::Display) {
    static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let message = message.to_string();
    if GIVEN.lock().is_ok_and(|mut given| !given.insert(message.clone())) {
        return;
    }
    if tracing::enabled!(tracing::Level::WARN) {
        tracing::warn!("{message}");
    } else {
        let _ = std::io::stderr().write_all(format!("warning: {message}\n").as_bytes());
    }
}
