//! Generates tokens through the pipeline.

use candle_core::{DType, Device, IndexOp, Tensor};
use girandole_runtime::{Activations, Key, Pipeline, TensorBatch};

use super::LanguageModel;
use crate::{Error, Result};

/// How [`LanguageModel::sample`] draws tokens.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sampling {
    count: usize,
    window: usize,
    temperature: f64,
    seed: u64,
    stop_at_end: bool,
}

impl Sampling {
    /// Draws up to `count` tokens at temperature 1 with seed 0, each given as many earlier ones as the context holds.
    pub fn new(count: usize) -> Self {
        Self { count, window: usize::MAX, temperature: 1.0, seed: 0, stop_at_end: true }
    }

    /// Shows the model at most this many earlier tokens.
    pub fn window(self, window: usize) -> Self {
        Self { window, ..self }
    }

    /// Divides the logits by this. 0 takes the likeliest token.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature, ..self }
    }

    /// Sets the seed of the draws.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Whether one of the model's [end tokens](LanguageModel::end_tokens) is the last to be drawn. On by default.
    pub fn stop_at_end(self, stop_at_end: bool) -> Self {
        Self { stop_at_end, ..self }
    }
}

impl LanguageModel {
    /// Continues `prompt`, and returns the new tokens on every rank. All ranks call this together.
    /// A request to stop, under `LaunchOptions::graceful_stop`, ends it early.
    ///
    /// There is no cache of keys and values: each token costs a forward pass over the window, so this is for a look at
    /// the model, not for serving it.
    pub fn sample(&self, pipeline: &mut Pipeline, prompt: &[u32], sampling: Sampling) -> Result<Vec<u32>> {
        let Sampling { count, window, temperature, seed, stop_at_end } = sampling;
        if prompt.is_empty() || window == 0 || temperature.is_nan() || temperature < 0.0 {
            return Err(Error::Invalid("sampling needs a prompt, a window, and a temperature of 0 or more".into()));
        }
        let mut tokens = prompt.to_vec();
        let ends = if stop_at_end { self.end_tokens() } else { Vec::new() };
        for index in 0..count {
            if tokens[prompt.len()..].last().is_some_and(|last| ends.contains(last)) || pipeline.stop_requested()? {
                break;
            }
            let seen = &tokens[tokens.len().saturating_sub(window.min(self.context()))..];
            let batch = TensorBatch::new(Tensor::new(seen, &Device::Cpu)?.unsqueeze(0)?, Vec::new())?;
            let last = |output: Activations| Ok(output.single()?.i((0, seen.len() - 1))?.to_dtype(DType::F32)?.into());
            let logits = pipeline.predict_with(&batch, last)?[0].single()?.to_vec1::<f32>()?;
            // The largest of the logits plus Gumbel noise is a draw from their softmax.
            let key = Key::new(seed).with_text("sample").with(index as u64);
            let noisy =
                |token: usize| f64::from(logits[token]) - temperature * (-key.with(token as u64).uniform().ln()).ln();
            let best = (0..logits.len()).map(|token| (noisy(token), token)).max_by(|a, b| a.0.total_cmp(&b.0));
            tokens.extend(best.map(|(_, token)| token as u32));
        }
        Ok(tokens.split_off(prompt.len()))
    }
}
