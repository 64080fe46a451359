//! Named figures in a step's or an evaluation's report.

use std::collections::BTreeSet;
use std::fmt;

use parking_lot::Mutex;

/// [`Evaluation`](crate::Evaluation) is `Copy`, so its metrics are an array.
pub(crate) const MOST_METRICS: usize = 128;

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
///
/// It holds at most 128 names. A step or an evaluation with more is an error. Adding with `+` keeps all the names on
/// its left, and as many from its right as fit.
#[derive(Clone, Copy, PartialEq)]
pub struct Metrics {
    /// The first `count` are in use, in the order of their names.
    entries: [(&'static str, Metric); MOST_METRICS],
    count: usize,
}

impl Metrics {
    /// The mean of the named figure, or `None` if nothing gave it any weight.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.iter().find(|(own, _)| *own == name)?.1.mean()
    }

    /// Each name with its sum and weight, in the order of the names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Metric)> {
        self.entries[..self.count].iter().copied()
    }

    pub(crate) fn include(&mut self, name: &str, Metric { sum, weight }: Metric) {
        match self.entries[..self.count].binary_search_by(|(own, _)| (*own).cmp(name)) {
            Ok(at) => {
                self.entries[at].1.sum += sum;
                self.entries[at].1.weight += weight;
            }
            Err(at) if self.count < MOST_METRICS => {
                self.entries.copy_within(at..self.count, at + 1);
                self.entries[at] = (intern(name), Metric { sum, weight });
                self.count += 1;
            }
            Err(_) => {}
        }
    }
}

/// The process keeps one copy of each name that it has seen.
fn intern(name: &str) -> &'static str {
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock();
    let kept = names.get(name).copied().unwrap_or_else(|| name.to_string().leak());
    names.insert(kept);
    kept
}

impl Default for Metrics {
    fn default() -> Self {
        Self { entries: [("", Metric::default()); MOST_METRICS], count: 0 }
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
