//! Named figures in a step's or an evaluation's report.

use std::collections::BTreeMap;
use std::fmt;

/// One named figure, added up over all layers, microbatches and replicas that gave it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Metric {
    /// The sum of its values.
    pub sum: f64,
    /// The sum of their weights. An auxiliary loss has the weight of the model's loss.
    pub weight: f64,
}

impl Metric {
    /// The sum over the weight, or `None` if that is zero.
    pub fn mean(&self) -> Option<f64> {
        (self.weight > 0.0).then(|| self.sum / self.weight)
    }
}

/// What layers and the loss gave to [`Context::add_metric`](crate::Context::add_metric) and
/// [`Context::add_loss`](crate::Context::add_loss), by name. It prints as `accuracy 0.9375  balance 0.0101`.
#[derive(Clone, Default, PartialEq)]
pub struct Metrics(BTreeMap<String, Metric>);

impl Metrics {
    /// The mean of the named figure, or `None` if nothing gave it any weight.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.0.get(name)?.mean()
    }

    /// Each name with its sum and weight, in the order of the names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Metric)> {
        self.0.iter().map(|(name, &metric)| (name.as_str(), metric))
    }

    pub(crate) fn include(&mut self, name: &str, Metric { sum, weight }: Metric) {
        let total = self.0.entry(name.into()).or_default();
        (total.sum, total.weight) = (total.sum + sum, total.weight + weight);
    }
}

impl std::ops::Add for Metrics {
    type Output = Self;

    fn add(mut self, other: Self) -> Self {
        other.iter().for_each(|(name, metric)| self.include(name, metric));
        self
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = f.precision().unwrap_or(4);
        let show = |(name, metric): (&str, Metric)| Some(format!("{name} {:.digits$}", metric.mean()?));
        f.write_str(&self.iter().filter_map(show).collect::<Vec<_>>().join("  "))
    }
}
