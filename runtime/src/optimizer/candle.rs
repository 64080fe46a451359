//! Any of candle's optimizers as one of ours.

use candle_core::Result;
use candle_core::backprop::GradStore;

use super::{Optimizer, Update};

/// Wraps a `candle_nn::Optimizer`. Those hide their state, so a pipeline that uses one cannot write checkpoints.
pub struct CandleOptimizer<O: candle_nn::Optimizer> {
    config: Option<O::Config>,
    /// Made at the first step, which is when the weights are known.
    inner: Option<O>,
    rate: Option<f64>,
}

impl<O: candle_nn::Optimizer> CandleOptimizer<O> {
    /// For example, `CandleOptimizer::<candle_nn::SGD>::new(0.1)`.
    pub fn new(config: O::Config) -> Self {
        Self { config: Some(config), inner: None, rate: None }
    }
}

impl<O: candle_nn::Optimizer> Optimizer for CandleOptimizer<O> {
    fn step(&mut self, updates: &[Update]) -> Result<()> {
        if let Some(config) = self.config.take() {
            self.inner = Some(O::new(updates.iter().map(|update| update.weight.clone()).collect(), config)?);
        }
        let Some(inner) = &mut self.inner else { candle_core::bail!("the optimizer could not be made") };
        let mut gradients = GradStore::default();
        for update in updates {
            if let Some(sum) = &update.gradient {
                gradients.insert(update.weight, (sum * update.scale)?);
            }
        }
        if let Some(rate) = self.rate {
            inner.set_learning_rate(rate);
        }
        inner.step(&gradients)
    }

    fn set_learning_rate(&mut self, rate: f64) {
        self.rate = Some(rate);
    }
}
