//! The `--metrics` file.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use girandole::{Outcome, StepReport};
use serde_json::{Value, json};

#[derive(Default)]
pub struct Metrics {
    file: Option<(File, PathBuf)>,
    /// What an earlier run wrote last, so that its evaluation is not written twice.
    last: Value,
}

impl Metrics {
    /// Keeps the lines up to step `resumed_at`. Later ones are of steps that were lost, and will be written again.
    pub fn open(path: Option<&Path>, resumed_at: u64) -> io::Result<Self> {
        let Some(path) = path else { return Ok(Self::default()) };
        let file = File::options().create(true).append(true).open(path).map_err(naming(path))?;
        let mut last = Value::Null;
        if path.is_file() {
            let old = if resumed_at > 0 { std::fs::read(path).map_err(naming(path))? } else { Vec::new() };
            let step = |line: &[u8]| serde_json::from_slice::<Value>(line).ok()?["step"].as_u64();
            let stands = |line: &&[u8]| line.ends_with(b"\n") && step(line).is_none_or(|step| step <= resumed_at);
            let kept: Vec<_> = old.split_inclusive(|&byte| byte == b'\n').take_while(stands).collect();
            file.set_len(kept.iter().map(|line| line.len() as u64).sum()).map_err(naming(path))?;
            last = kept.last().and_then(|line| serde_json::from_slice(line).ok()).unwrap_or_default();
        }
        Ok(Self { file: Some((file, path.into())), last })
    }

    pub fn step(&mut self, report: &StepReport, seconds: f64) -> io::Result<()> {
        let StepReport { step, loss, grad_norm, weight, .. } = report;
        let mut line = json!({ "step": step, "loss": loss, "grad_norm": grad_norm, "scored_tokens": *weight as u64, "seconds": seconds });
        if let Some(reason) = why_skipped(report) {
            line["skipped"] = json!(reason);
        }
        self.write(&line)
    }

    pub fn evaluation(&mut self, step: u64, loss: Option<f64>) -> io::Result<()> {
        let is_written = self.last["step"] == step && self.last.get("eval_loss").is_some();
        if is_written { Ok(()) } else { self.write(&json!({ "step": step, "eval_loss": loss })) }
    }

    fn write(&mut self, line: &Value) -> io::Result<()> {
        let Some((file, path)) = &mut self.file else { return Ok(()) };
        file.write_all(format!("{line}\n").as_bytes()).map_err(naming(path))
    }
}

pub fn why_skipped(report: &StepReport) -> Option<&'static str> {
    match report.outcome {
        Outcome::Applied => None,
        Outcome::NothingScored => Some("the batch has no scored tokens"),
        _ => Some("the loss or a gradient is not finite"),
    }
}

pub fn naming(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
