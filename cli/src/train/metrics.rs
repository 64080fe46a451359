//! The `--metrics` file.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use girandole_runtime::{Evaluation, Outcome, StepReport};
use serde_json::{Value, json};

use super::outputs::{is_stream, replace};
use crate::paths::naming;

/// The file, opened and checked but not yet changed.
pub struct MetricsFile {
    file: File,
    path: PathBuf,
}

/// The step of a line that this program wrote.
fn step_of(line: &[u8]) -> Option<u64> {
    let line: Value = serde_json::from_slice(line).ok()?;
    let is_evaluation = line.as_object()?.keys().all(|key| key == "step" || key.starts_with("eval_"));
    let is_ours = line.get("scored_tokens").is_some() || (line.get("eval_loss").is_some() && is_evaluation);
    line["step"].as_u64().filter(|_| is_ours)
}

/// Whether this program wrote a line, or began to when the disk filled up.
fn is_ours(line: &[u8]) -> bool {
    let starts_as = |start: &[u8]| line.iter().zip(start).all(|(a, b)| a == b);
    step_of(line).is_some()
        || (!line.ends_with(b"\n") && (starts_as(b"{\"grad_norm\":") || starts_as(b"{\"eval_loss\":")))
}

/// The first line of a plain file, or its start if it is far longer than ours.
fn first_line(path: &Path) -> Vec<u8> {
    let mut line = Vec::new();
    if let Some(Ok(file)) = (!is_stream(path)).then(|| File::open(path)) {
        let _ = BufReader::new(file.take(4096)).read_until(b'\n', &mut line);
    }
    line
}

pub fn has_steps(path: &Path) -> bool {
    step_of(&first_line(path)).is_some()
}

fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split_inclusive(|&byte| byte == b'\n')
}

/// Where the file is copied before lines are dropped from it. A name that is taken may hold the user's own backup.
fn backup_of(path: &Path) -> PathBuf {
    let (mut backup, mut number) = (path.with_added_extension("old"), 1);
    while backup.symlink_metadata().is_ok() {
        number += 1;
        backup = path.with_added_extension(format!("old.{number}"));
    }
    backup
}

impl MetricsFile {
    /// Refuses a file that another job is writing, or that holds something else than metrics.
    pub fn open(path: &Path, resumes: bool) -> io::Result<Self> {
        let file = File::options().create(true).append(true).open(path).map_err(naming(path))?;
        let refuse =
            |path: &Path, reason: &str| Err(naming(path)(io::Error::other(format!("{reason}: give another file"))));
        if !is_stream(path) {
            if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
                return refuse(path, "it is in use by another job");
            }
            // A resumed run appends, so the user may have put notes among its lines.
            let has_ours =
                is_ours(&first_line(path)) || (resumes && lines(&fs::read(path)?).any(|line| step_of(line).is_some()));
            if !has_ours {
                return refuse(path, "it does not hold metrics, and would be lost");
            }
        }
        Ok(Self { file, path: path.into() })
    }

    /// Drops the lines after step `resumed_at`, or all, since their steps will run again. Returns the last line that stays.
    fn rewind(&self, resumed_at: Option<u64>) -> io::Result<Value> {
        let old = if is_stream(&self.path) { Vec::new() } else { fs::read(&self.path)? };
        let stays = |line: &&[u8]| step_of(line).map_or(!is_ours(line), |step| Some(step) <= resumed_at);
        let (kept, unchanged): (Vec<_>, usize) =
            (lines(&old).filter(stays).collect(), lines(&old).take_while(stays).count());
        let length: usize = kept[..unchanged].iter().map(|line| line.len()).sum();
        if length < old.len() {
            replace(&backup_of(&self.path), &old)?;
            self.file.set_len(length as u64)?;
            (&self.file).write_all(&kept[unchanged..].concat())?;
        }
        if kept.last().is_some_and(|line| !line.ends_with(b"\n")) {
            (&self.file).write_all(b"\n")?;
        }
        Ok(kept.last().and_then(|line| serde_json::from_slice(line).ok()).unwrap_or_default())
    }
}

/// Writes the lines. After a failure it writes no more, since training matters more than its record.
#[derive(Default)]
pub struct MetricsWriter<'a> {
    file: Option<&'a MetricsFile>,
    /// What an earlier run wrote last, so that its evaluation is not written twice.
    last: Value,
}

impl<'a> MetricsWriter<'a> {
    pub fn start(&mut self, file: &'a MetricsFile, resumed_at: Option<u64>) -> io::Result<()> {
        *self = Self { last: file.rewind(resumed_at).map_err(naming(&file.path))?, file: Some(file) };
        Ok(())
    }

    pub fn step(&mut self, report: &StepReport, lr: f64, [tokens, scored]: [usize; 2], seconds: f64) -> io::Result<()> {
        let StepReport { step, loss, grad_norm, .. } = report;
        let mut line = json!({
            "step": step, "loss": loss, "grad_norm": grad_norm, "lr": lr,
            "tokens": tokens, "scored_tokens": scored, "seconds": seconds,
        });
        report.metrics.iter().for_each(|(name, metric)| line[name] = json!(metric.mean()));
        if let Some(reason) = why_skipped(report) {
            line["skipped"] = json!(reason);
        }
        self.write(&line)
    }

    pub fn evaluation(&mut self, step: u64, evaluation: &Evaluation) -> io::Result<()> {
        let mut line = json!({ "step": step, "eval_loss": evaluation.loss() });
        evaluation.metrics.iter().for_each(|(name, metric)| line[format!("eval_{name}")] = json!(metric.mean()));
        let is_written = self.last["step"] == step && self.last.get("eval_loss").is_some();
        if is_written { Ok(()) } else { self.write(&line) }
    }

    fn write(&mut self, line: &Value) -> io::Result<()> {
        let Some(MetricsFile { file, path }) = self.file else { return Ok(()) };
        // Every line starts with one of two keys, by which a torn one is known.
        let mut entries: Vec<_> = line.as_object().into_iter().flatten().collect();
        entries.sort_by_key(|(key, _)| !["grad_norm", "eval_loss"].contains(&key.as_str()));
        let entries: Vec<_> = entries.into_iter().map(|(key, value)| format!("{}:{value}", json!(key))).collect();
        (&*file)
            .write_all(format!("{{{}}}\n", entries.join(",")).as_bytes())
            .map_err(naming(path))
            .inspect_err(|_| self.file = None)
    }
}

pub fn why_skipped(report: &StepReport) -> Option<&'static str> {
    match report.outcome {
        Outcome::Applied => None,
        Outcome::NothingScored => Some("the batch has no scored tokens"),
        _ => Some("the loss or a gradient is not finite"),
    }
}
