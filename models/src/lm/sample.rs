//! Generates tokens through the pipeline.

use std::ops::{ControlFlow, Range};

use candle_core::{Device, IndexOp, Tensor};
use girandole_kernels::{Buffer, NONE, Sampler, fastest};
use girandole_runtime::{Activations, Batch, Key, Pipeline};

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
    min_p: f64,
}

impl Sampling {
    /// Draws up to `count` tokens at temperature 1 with seed 0, each given as many earlier ones as the context holds.
    pub fn new(count: usize) -> Self {
        Self { count, window: usize::MAX, temperature: 1.0, seed: 0, stop_at_end: true, min_p: 0.0 }
    }

    /// Shows the model at most this many earlier tokens.
    pub fn window(self, window: usize) -> Self {
        Self { window, ..self }
    }

    /// Divides the logits by this. 0 takes the likeliest token.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature, ..self }
    }

    /// Never draws a token that is less than `share` times as likely as the likeliest.
    pub fn min_p(self, share: f64) -> Self {
        Self { min_p: share, ..self }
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

/// One row's tokens from some position on.
struct Continuation<'a> {
    tokens: &'a [u32],
    earlier_positions: Option<usize>,
}

impl Batch for Continuation<'_> {
    fn rows(&self) -> usize {
        1
    }

    fn inputs(&self, _: Range<usize>) -> candle_core::Result<Activations> {
        Ok(Tensor::new(self.tokens, &Device::Cpu)?.unsqueeze(0)?.into())
    }

    fn labels(&self, _: Range<usize>) -> candle_core::Result<Activations> {
        Ok(Activations::default())
    }

    fn row_length(&self, _: usize) -> Option<usize> {
        Some(self.tokens.len())
    }

    fn earlier_positions(&self, _: usize) -> Option<usize> {
        self.earlier_positions
    }
}

impl LanguageModel {
    /// Continues `prompt`, and returns the new tokens on every rank. All ranks call this together.
    /// A request to stop, under `LaunchOptions::graceful_stop`, ends it early.
    ///
    /// Each rank keeps its layers' keys and values, until the pipeline's next pass. Once the tokens outgrow the window,
    /// and in a model of your own that takes no slices, each new token takes a pass over the whole window instead.
    pub fn sample(&self, pipeline: &mut Pipeline, prompt: &[u32], sampling: Sampling) -> Result<Vec<u32>> {
        self.sample_with(pipeline, prompt, sampling, |_| ControlFlow::Continue(()))
    }

    /// [`sample`](Self::sample), which hands each token to `each` as it is drawn. If that breaks on any rank, all stop.
    pub fn sample_with(
        &self,
        pipeline: &mut Pipeline,
        prompt: &[u32],
        sampling: Sampling,
        mut each: impl FnMut(u32) -> ControlFlow<()>,
    ) -> Result<Vec<u32>> {
        let Sampling { count, window, temperature, seed, min_p, .. } = sampling;
        if prompt.is_empty() || window == 0 || temperature.is_nan() || temperature < 0.0 {
            return Err(Error::Invalid("sampling needs a prompt, a window, and a temperature of 0 or more".into()));
        }
        if !(0.0..=1.0).contains(&min_p) {
            return Err(Error::Invalid(format!("min_p must be from 0 to 1, but it is {min_p}")));
        }
        let (mut tokens, mut is_done, window) = (prompt.to_vec(), false, window.min(self.context()));
        let ends = if sampling.stop_at_end { self.end_tokens() } else { Vec::new() };
        for index in 0..count {
            let wants_to_stop = is_done || pipeline.comm().stop_requested();
            let answers = pipeline.comm().all_gather_bytes(&[u8::from(wants_to_stop)]);
            if answers.map_err(girandole_runtime::Error::from)?.iter().any(|answer| answer[..] == [1]) {
                break;
            }
            let (seen, continues) = (&tokens[tokens.len().saturating_sub(window)..], pipeline.takes_slices());
            let earlier = if continues && index > 0 && tokens.len() <= window { seen.len() - 1 } else { 0 };
            let batch = Continuation { tokens: &seen[earlier..], earlier_positions: continues.then_some(earlier) };
            let sampler = Sampler { key: Key::new(seed).with_text("sample").with(index as u64), temperature, min_p };
            let draw = |output: Activations| {
                let logits = output.single()?;
                let last = Buffer::of(&logits.i((0, logits.dim(1)? - 1))?)?;
                Ok(fastest(logits.device(), logits.dtype()).sample(&last, &sampler)?.into())
            };
            let token = pipeline.predict_with(&batch, draw)?[0].single()?.to_vec1::<u32>()?[0];
            if token == NONE {
                return Err(Error::Invalid(
                    "the logits are not finite: the weights are damaged, or have diverged".into(),
                ));
            }
            tokens.push(token);
            is_done = each(token).is_break() || ends.contains(&token);
        }
        Ok(tokens.split_off(prompt.len()))
    }
}
