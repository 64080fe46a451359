//! Any of candle's optimizers as one of ours.

use std::any::{Any, TypeId};

use candle_core::Result;
use candle_core::backprop::GradStore;
use candle_nn::{AdamW, ParamsAdamW, SGD};

use super::{Optimizer, OptimizerKind, Update};

/// Wraps a `candle_nn::Optimizer`. Those hide their state, so a pipeline that uses one cannot write checkpoints.
/// Replicas divide the work and the state of candle's own two.
pub struct CandleOptimizer<O: candle_nn::Optimizer> {
    config: Option<O::Config>,
    /// Made at the first step, which is when the weights are known.
    inner: Option<O>,
    rate: Option<f64>,
    /// Only those of candle's own optimizers are known.
    settings: Option<String>,
}

impl<O: candle_nn::Optimizer + 'static> CandleOptimizer<O> {
    /// For example, `CandleOptimizer::<candle_nn::SGD>::new(0.1)`.
    pub fn new(config: O::Config) -> Self {
        let any: &dyn Any = &config;
        let of_sgd = any.downcast_ref::<f64>().map(|rate| format!("SGD with the rate {rate}"));
        let settings = of_sgd.or_else(|| Some(format!("{:?}", any.downcast_ref::<ParamsAdamW>()?)));
        let is_candles = [TypeId::of::<SGD>(), TypeId::of::<AdamW>()].contains(&TypeId::of::<O>());
        Self { config: Some(config), inner: None, rate: None, settings: settings.filter(|_| is_candles) }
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

    fn settings(&self) -> Option<String> {
        self.settings.clone()
    }

    fn kind(&self) -> OptimizerKind {
        if self.settings.is_some() { OptimizerKind::Elementwise } else { OptimizerKind::WholeTensors }
    }

    fn set_learning_rate(&mut self, rate: f64) {
        self.rate = Some(rate);
    }
}
