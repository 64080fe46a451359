//! Draws from a key on the host: initial weights, and a generated token. `cuda/random.cu` does the same on a GPU.

use rayon::prelude::*;

use crate::{Key, NONE};

/// A distribution with no parameters.
#[derive(Clone, Copy, Debug)]
pub enum Law {
    /// Even from 0 to 1.
    Uniform,
    /// Even from -1 to 1.
    Symmetric,
    /// The standard normal one.
    Normal,
}

/// Independent values of `offset + factor * x`. Each depends on the key and on its index alone.
///
/// They are computed in f64 and rounded to f32. A GPU's logarithm and cosine may differ from the host's in the last bit,
/// which rarely shows in the last bit of a normal value.
#[derive(Clone, Copy, Debug)]
pub struct Draw {
    /// Of the whole tensor.
    pub key: Key,
    /// That of `x`.
    pub law: Law,
    /// Added last.
    pub offset: f64,
    /// What `x` is multiplied by.
    pub factor: f64,
}

impl Draw {
    pub(crate) fn values(&self, count: usize) -> Vec<f32> {
        let value = |index: usize| {
            let key = self.key.with(index as u64);
            let x = match self.law {
                Law::Uniform => key.uniform(),
                Law::Symmetric => 2.0 * key.uniform() - 1.0,
                Law::Normal => {
                    (-2.0 * (1.0 - key.uniform()).ln()).sqrt() * (std::f64::consts::TAU * key.with(0).uniform()).cos()
                }
            };
            (self.offset + self.factor * x) as f32
        };
        (0..count).into_par_iter().with_min_len(1 << 14).map(value).collect()
    }
}

/// How a token is drawn from its logits.
#[derive(Clone, Copy, Debug)]
pub struct Sampler {
    /// Of this token.
    pub key: Key,
    /// What the logits are divided by. 0 takes the likeliest token.
    pub temperature: f64,
    /// No token is drawn that is less than this many times as likely as the likeliest.
    pub min_p: f64,
}

impl Sampler {
    /// From the largest logit to the least that may be drawn.
    pub(crate) fn reach(&self) -> f64 {
        self.temperature * self.min_p.ln()
    }

    /// The largest of the logits plus Gumbel noise is a draw from their softmax. Of equals it takes the first.
    pub(crate) fn token(&self, logits: &[f32]) -> u32 {
        if logits.iter().any(|logit| logit.is_nan() || *logit == f32::INFINITY) {
            return NONE;
        }
        let least = f64::from(logits.iter().copied().fold(f32::MIN, f32::max)) + self.reach();
        let noisy = |token: usize| match f64::from(logits[token]) {
            logit if self.temperature == 0.0 => logit,
            logit if logit < least => f64::NEG_INFINITY,
            logit => logit - self.temperature * (-self.key.with(token as u64).uniform().ln()).ln(),
        };
        let best = (0..logits.len()).rev().map(|token| (noisy(token), token)).max_by(|a, b| a.0.total_cmp(&b.0));
        best.map_or(0, |(_, token)| token as u32)
    }
}
