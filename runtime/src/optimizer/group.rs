//! Parameters that have a learning rate or a weight decay of their own.

use wildmatch::WildMatch;

use super::LearningRate;

/// Some parameters, chosen by name, and the settings in which they differ from the others. Give it to
/// [`AdamW::group`](super::AdamW::group).
///
/// ```
/// use girandole_runtime::{AdamW, ParameterGroup};
///
/// let optimizer = AdamW::new(3e-3)
///     .group(ParameterGroup::new(["*.router.*"]).learning_rate(1e-3).weight_decay(0.0))
///     .group(ParameterGroup::new(["encoder.*", "embedding.weight"]).rate_factor(0.1));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ParameterGroup {
    pub(super) patterns: Vec<String>,
    rate: Option<LearningRate>,
    factor: f64,
    pub(super) weight_decay: Option<f64>,
}

impl ParameterGroup {
    /// The parameters whose whole name fits one of the patterns, in which `*` stands for any text, dots included, and `?`
    /// for any one character.
    /// A pattern that fits no trained parameter of the model is an error when the pipeline is built.
    pub fn new(patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { patterns: patterns.into_iter().map(Into::into).collect(), rate: None, factor: 1.0, weight_decay: None }
    }

    /// A constant rate, or a [`LearningRate`] schedule, in place of the optimizer's rate and the pipeline's schedule.
    pub fn learning_rate(self, rate: impl Into<LearningRate>) -> Self {
        Self { rate: Some(rate.into()), ..self }
    }

    /// Multiplies the rate that the group would otherwise have, so that it can follow the pipeline's schedule.
    pub fn rate_factor(self, factor: f64) -> Self {
        Self { factor, ..self }
    }

    /// The decay of all its tensors, even those of one dimension, which otherwise do not decay.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay: Some(weight_decay), ..self }
    }

    pub(super) fn holds(&self, name: &str) -> bool {
        self.patterns.iter().any(|pattern| WildMatch::new(pattern).matches(name))
    }

    /// Its rate in a step in which the other parameters have `rate`.
    pub(super) fn rate(&self, step: u64, rate: f64) -> f64 {
        self.factor * self.rate.map_or(rate, |own| own.at(step))
    }

    pub(super) fn amounts(&self) -> impl Iterator<Item = f64> {
        self.rate.iter().flat_map(LearningRate::extremes).chain([self.factor]).chain(self.weight_decay)
    }
}
