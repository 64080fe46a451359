//! The length of a run and its learning rate, where the flags leave them open.

use girandole_models::{Cursor, LanguageModel};
use girandole_runtime::LearningRate;

use super::flags::Flags;
use super::stories;

/// Which defaults a run has. It keeps those that it started with, or it could not go on in the same data.
#[derive(Clone, Copy, PartialEq)]
pub enum Defaults {
    /// Of a run whose checkpoints have no name: 400 steps at a constant rate in f32, windows of 256, no end tokens.
    Version01,
    Present,
}

impl Defaults {
    /// The step to stop after, for a run that has taken `done` steps to `cursor` in data of `rows` rows.
    pub fn last_step(self, flags: &Flags, (done, cursor): (u64, &Cursor), rows: usize, batch_size: usize) -> u64 {
        match (flags.steps, flags.epochs) {
            (Some(steps), _) => steps,
            (None, None) if flags.is_demo() || self == Self::Version01 => stories::STEPS,
            (None, epochs) => done.saturating_add(batches_left(cursor, epochs.unwrap_or(1.0), rows, batch_size)),
        }
    }

    /// The highest learning rate. A larger model needs a lower one, but its adapter does not.
    pub fn peak_rate(self, flags: &Flags, model: &LanguageModel) -> f64 {
        let size = if self == Self::Present { (model.parameter_count() as f64 / 1e8).max(1.0) } else { 1.0 };
        let suited = match (model.is_pretrained(), model.adapter_parameter_count()) {
            _ if flags.is_demo() && !sets_rate(flags) => stories::PEAK_RATE,
            (false, _) => 1e-3 / size.cbrt(),
            (true, None) if model.is_for_pairs() => 1e-6,
            (true, Some(_)) if model.is_for_pairs() => 1e-5,
            (true, None) => 1e-4 / size.sqrt(),
            (true, Some(_)) => 3e-4,
        };
        flags.lr.unwrap_or_else(|| format!("{suited:.0e}").parse().unwrap_or(suited))
    }

    pub fn rate(self, flags: &Flags, model: &LanguageModel, last_step: u64) -> Rate {
        let peak = self.peak_rate(flags, model);
        let (warm_up, decay) = match self {
            _ if sets_rate(flags) => (flags.warmup_steps.unwrap_or(0), flags.min_lr.map(|floor| (floor, last_step))),
            // It does not follow `--steps`, so that the run can be resumed with more of them.
            _ if flags.is_demo() => (stories::WARM_UP, Some((stories::LAST_RATE, stories::STEPS))),
            Self::Version01 => (0, None),
            Self::Present => (last_step.div_ceil(20).min(1000), Some((peak / 10.0, last_step))),
        };
        Rate { peak, warm_up, decay }
    }
}

fn sets_rate(flags: &Flags) -> bool {
    flags.lr.is_some() || flags.min_lr.is_some() || flags.warmup_steps.is_some()
}

/// From the cursor to the end of `epochs` passes over the data. Each whole one ends with a batch of what is left.
fn batches_left(cursor: &Cursor, epochs: f64, rows: usize, size: usize) -> u64 {
    let all_rows = ((epochs * rows as f64).round() as u64).max(1);
    let (rows, size, row) = (rows as u64, size as u64, cursor.row() as u64);
    let (whole, rest) = (all_rows / rows, all_rows % rows);
    match whole.checked_sub(cursor.epoch()) {
        None => 0,
        Some(0) => rest.saturating_sub(row).div_ceil(size),
        Some(more) => (rows - row).div_ceil(size) + (more - 1) * rows.div_ceil(size) + rest.div_ceil(size),
    }
}

/// A learning rate whose parts can be told.
#[derive(Clone, Copy)]
pub struct Rate {
    pub peak: f64,
    warm_up: u64,
    /// The floor, and the step that reaches it.
    decay: Option<(f64, u64)>,
}

impl Rate {
    pub fn schedule(self) -> LearningRate {
        let rate = LearningRate::constant(self.peak).warm_up(self.warm_up);
        self.decay.map_or(rate, |(floor, last)| rate.cosine_to(floor, last))
    }
}

impl std::fmt::Display for Rate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.2e}", self.peak)?;
        if self.warm_up > 1 {
            write!(f, " after a warm-up of {} steps", self.warm_up)?;
        }
        match self.decay.filter(|&(_, last)| last > self.warm_up) {
            Some((floor, last)) => write!(f, ", falling along a cosine to {floor:.2e} at step {last}"),
            None => write!(f, ", constant"),
        }
    }
}
