//! Warnings that must reach the user.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::Mutex;

/// Gives a warning to the program's `tracing` subscriber or, if none takes it, prints it on standard error. A process
/// gives each warning once.
pub fn warn(message: impl std::fmt::Display) {
    static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let message = printable(&message.to_string());
    if GIVEN.lock().is_ok_and(|mut given| !given.insert(message.clone())) {
        return;
    }
    if tracing::enabled!(tracing::Level::WARN) {
        tracing::warn!("{message}");
    } else {
        let _ = std::io::stderr().write_all(format!("warning: {message}\n").as_bytes());
    }
}

/// A message with nothing in it that a terminal would obey. Each control character but a line break becomes its escape.
pub fn printable(message: &str) -> String {
    let shown = |c: char| if c.is_control() && c != '\n' { c.escape_default().to_string() } else { c.to_string() };
    message.chars().map(shown).collect()
}
