//! What the user sees: progress on standard error, and results on standard output. Only rank 0 prints.

use std::fmt::Display;
use std::io::Write;
use std::time::Duration;

use girandole_comm::Communicator;
use girandole_runtime::{StepReport, printable};
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

use super::heartbeat::{Heartbeat, SILENCE};
use super::metrics::why_skipped;

pub struct Console<'a> {
    bar: Option<ProgressBar>,
    heartbeat: &'a Heartbeat,
    last_step: u64,
    /// Of this run.
    steps: u64,
    tokens: usize,
    seconds: f64,
    loss: Option<f64>,
}

impl<'a> Console<'a> {
    pub fn new(prints: bool, steps: std::ops::Range<u64>, heartbeat: &'a Heartbeat) -> Self {
        let style = ProgressStyle::with_template("{bar:30} step {pos}/{len}  {msg}  {eta} left");
        let bar =
            || ProgressBar::new(steps.end).with_style(style.expect("the template is valid")).with_position(steps.start);
        let (bar, last_step) = (prints.then(bar), steps.end);
        Self { bar, heartbeat, last_step, steps: 0, tokens: 0, seconds: 0.0, loss: None }
    }

    /// What a log says if the work takes long.
    pub fn doing(&self, activity: impl Display) {
        self.bar.iter().for_each(|_| self.heartbeat.doing(activity.to_string()));
    }

    // A closed pipe is no reason to stop training, so both of these ignore a failed write.
    pub fn say(&self, line: impl Display) {
        if let Some(bar) = &self.bar {
            let _ = bar.suspend(|| writeln!(std::io::stderr(), "{}", printable(&line.to_string())));
            self.heartbeat.heard();
        }
    }

    pub fn result(&self, line: impl Display) {
        self.bar
            .iter()
            .for_each(|bar| drop(bar.suspend(|| writeln!(std::io::stdout(), "{}", printable(&line.to_string())))));
    }

    /// Says why there is no run.
    pub fn refuse(self, line: impl Display) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
        self.say(line);
    }

    pub fn step(&mut self, report: &StepReport, lr: f64, tokens: usize, seconds: f64) {
        (self.steps, self.tokens, self.seconds) = (self.steps + 1, self.tokens + tokens, self.seconds + seconds);
        if let Some(reason) = why_skipped(report) {
            self.say(format_args!("step {} skipped: {reason}", report.step));
        }
        if report.weight > 0.0 {
            self.loss = Some(report.loss);
        }
        let Some(bar) = &self.bar else { return };
        let state = format!("loss {:.4}  lr {lr:.2e}  {:.0} tokens/s", report.loss, self.tokens as f64 / self.seconds);
        let state = format!("{state}  {}", report.metrics).trim_end().to_string();
        if !bar.is_hidden() {
            bar.set_position(report.step);
            bar.set_message(state);
        } else if report.step.is_multiple_of((self.last_step / 10).clamp(1, 100))
            || self.heartbeat.silence() > SILENCE / 2
        {
            let left = self.seconds / self.steps as f64 * self.last_step.saturating_sub(report.step) as f64;
            let left = HumanDuration(Duration::try_from_secs_f64(left).unwrap_or_default());
            self.say(format_args!("step {}/{}  {state}  {left:#} left", report.step, self.last_step));
        }
    }

    /// All ranks call this together.
    pub fn summary(&self, idle_shares: &[f64], comm: &Communicator) -> girandole_runtime::Result<()> {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let peak = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse::<u64>().ok());
        let own = peak.map(|peak| format!("{} {}", std::process::id(), peak / 1024)).unwrap_or_default();
        let mut processes: Vec<_> =
            comm.all_gather_bytes(own.as_bytes())?.into_iter().flat_map(String::from_utf8).collect();
        // Ranks that are threads share one process.
        processes.dedup_by_key(|process| process.split(' ').next().map(String::from));
        let peaks: Vec<_> = processes.iter().filter_map(|process| process.split(' ').nth(1)).collect();

        let of_gpu = comm.peak_gpu_memory()?.map(|[used, pooled]| format!("{} ({})", used >> 20, pooled >> 20));
        let of_gpus = comm.all_gather_bytes(of_gpu.as_deref().unwrap_or_default().as_bytes())?;

        self.bar.iter().for_each(ProgressBar::finish_and_clear);
        self.loss.iter().for_each(|loss| self.result(format_args!("loss        {loss:.4}")));
        if self.seconds > 0.0 {
            let idle =
                idle_shares.iter().enumerate().map(|(rank, idle)| format!("{:.1}% on rank {rank}", 100.0 * idle));
            self.result(format_args!("throughput  {:.0} tokens/s", self.tokens as f64 / self.seconds));
            self.result(format_args!("idle        {}", idle.collect::<Vec<_>>().join(", ")));
        }
        if !peaks.is_empty() {
            self.result(format_args!("memory      {} MiB at the peak, resident on the host", peaks.join(" + ")));
        }
        if of_gpu.is_some() {
            let each = of_gpus.into_iter().flat_map(String::from_utf8).collect::<Vec<_>>().join(" + ");
            self.result(format_args!("GPU memory  {each} MiB at the peak, in tensors (and in their pools)"));
        }
        Ok(())
    }
}
