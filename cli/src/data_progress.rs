//! Shows how far the data has been read.

use std::io::Write;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use girandole_models::Progress;

/// Progress on standard error: a bar on a terminal, and otherwise a line now and then. Short work shows nothing.
pub struct Display {
    flag: &'static str,
    prints: bool,
    /// When to show anything next, and the bar.
    state: Mutex<(Instant, Option<ProgressBar>)>,
}

impl Display {
    pub fn new(flag: &'static str, prints: bool) -> Self {
        Self { flag, prints, state: Mutex::new((Instant::now() + Duration::from_millis(500), None)) }
    }

    pub fn show(&self, Progress { task, done, total, .. }: Progress) {
        self.show_task(task, done, total);
    }

    pub fn show_task(&self, task: &'static str, done: u64, total: Option<u64>) {
        let Some(mut state) = self.state.lock().ok().filter(|_| self.prints) else { return };
        let (next, bar) = &mut *state;
        // A bar that is dropped clears itself.
        bar.take_if(|bar| total == Some(done) || bar.prefix() != task);
        if Instant::now() < *next || total == Some(done) {
            return;
        }
        let bar = bar.get_or_insert_with(|| {
            let template = if total.is_some() { "{bar:30} {prefix} {msg}  {eta} left" } else { "{prefix} {msg}" };
            let style = ProgressStyle::with_template(template).expect("the template is valid");
            let bar = ProgressBar::new(total.unwrap_or(0)).with_style(style).with_finish(ProgressFinish::AndClear);
            bar.with_prefix(task).with_position(done)
        });
        let amount = match total {
            Some(total) => format!("{:.0}%", 100.0 * done as f64 / total as f64),
            None => bytesize::ByteSize(done).to_string(),
        };
        bar.set_position(done);
        bar.set_message(format!("--{}: {amount}", self.flag));
        if bar.is_hidden() {
            let _ = writeln!(std::io::stderr(), "{task} {}", bar.message());
            *next = Instant::now() + Duration::from_secs(10);
        }
    }
}
