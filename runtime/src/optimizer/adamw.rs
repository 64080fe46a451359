//! AdamW with state that can be saved.

use std::collections::{BTreeMap, HashMap};

use candle_core::{Device, Result, Tensor, Var, bail};
use rayon::prelude::*;

use super::{Optimizer, Update};
use crate::cpu::{self, CHUNK};

/// AdamW as in PyTorch, except that tensors of fewer than two dimensions do not decay.
#[derive(Debug)]
pub struct AdamW {
    rate: f64,
    betas: (f64, f64),
    epsilon: f64,
    weight_decay: f64,
    moments: HashMap<String, Moments>,
}

#[derive(Debug)]
struct Moments {
    first: Tensor,
    second: Tensor,
    /// Counted per parameter, since an optional one sits some steps out.
    steps: i64,
}

/// The numbers of one update. The gradient is `scale` times its sum, and
/// `weight = keep * weight - stride * first / (sqrt(second) * unbias + epsilon)`.
#[derive(Clone, Copy)]
struct Rule {
    beta1: f64,
    beta2: f64,
    scale: f64,
    keep: f64,
    stride: f64,
    unbias: f64,
    epsilon: f64,
}

impl AdamW {
    /// Betas 0.9 and 0.999, epsilon 1e-8 and weight decay 0.01.
    pub fn new(learning_rate: f64) -> Self {
        Self { rate: learning_rate, betas: (0.9, 0.999), epsilon: 1e-8, weight_decay: 0.01, moments: HashMap::new() }
    }

    /// Sets the decay rates of the two moments.
    #[must_use]
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        Self { betas: (beta1, beta2), ..self }
    }

    /// Sets what is added to the denominator.
    #[must_use]
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Sets the decoupled weight decay.
    #[must_use]
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }
}

impl Optimizer for AdamW {
    fn step(&mut self, updates: &[Update]) -> Result<()> {
        let (beta1, beta2) = self.betas;
        let is_amount = |value: &f64| value.is_finite() && *value >= 0.0;
        if ![beta1, beta2].iter().all(|beta| (0.0..1.0).contains(beta))
            || ![self.rate, self.epsilon, self.weight_decay].iter().all(is_amount)
        {
            bail!("AdamW cannot use {}", self.settings().unwrap_or_default());
        }
        for Update { name, weight, gradient, scale } in updates {
            let Some(sum) = gradient else { continue };
            if !self.moments.contains_key(*name) {
                let moments = Moments { first: weight.zeros_like()?, second: weight.zeros_like()?, steps: 0 };
                self.moments.insert(name.to_string(), moments);
            }
            let moments = self.moments.get_mut(*name).expect("it was just inserted");
            moments.steps += 1;
            let rule = Rule {
                beta1,
                beta2,
                scale: *scale,
                keep: if weight.rank() < 2 { 1.0 } else { 1.0 - self.rate * self.weight_decay },
                stride: self.rate / (1.0 - beta1.powf(moments.steps as f64)),
                unbias: (1.0 - beta2.powf(moments.steps as f64)).sqrt().recip(),
                epsilon: self.epsilon,
            };
            if cpu::is_plain(sum) { rule.fused(weight, sum, moments) } else { rule.composed(weight, sum, moments) }?;
        }
        Ok(())
    }

    fn set_learning_rate(&mut self, rate: f64) {
        self.rate = rate;
    }

    fn settings(&self) -> Option<String> {
        let Self { rate, betas, epsilon, weight_decay, .. } = self;
        Some(format!("rate {rate}, betas {betas:?}, epsilon {epsilon} and weight decay {weight_decay}"))
    }

    fn state(&self, name: &str) -> Result<BTreeMap<String, Tensor>> {
        let Some(Moments { first, second, steps }) = self.moments.get(name) else { return Ok(BTreeMap::new()) };
        let state = [first.clone(), second.clone(), Tensor::new(*steps, &Device::Cpu)?];
        Ok(STATE.map(String::from).into_iter().zip(state).collect())
    }

    fn restore(&mut self, name: &str, weight: &Var, mut state: BTreeMap<String, Tensor>) -> Result<()> {
        match STATE.map(|key| state.remove(key)) {
            [None, None, None] if state.is_empty() => Ok(()),
            [Some(first), Some(second), Some(steps)] if [first.shape(), second.shape()] == [weight.shape(); 2] => {
                let place = |moment: Tensor| moment.to_device(weight.device())?.to_dtype(weight.dtype());
                let moments = Moments { first: place(first)?, second: place(second)?, steps: steps.to_scalar()? };
                self.moments.insert(name.into(), moments);
                Ok(())
            }
            _ => bail!("the saved state of {name} is not AdamW's"),
        }
    }
}

/// The names of a parameter's state in checkpoints.
const STATE: [&str; 3] = ["exp_avg", "exp_avg_sq", "step"];

impl Rule {
    fn composed(self, weight: &Var, sum: &Tensor, moments: &mut Moments) -> Result<()> {
        let gradient = (sum * self.scale)?;
        moments.first = ((&moments.first * self.beta1)? + (&gradient * (1.0 - self.beta1))?)?;
        moments.second = ((&moments.second * self.beta2)? + (gradient.sqr()? * (1.0 - self.beta2))?)?;
        let change = ((&moments.first * self.stride)? / moments.second.sqrt()?.affine(self.unbias, self.epsilon)?)?;
        weight.set(&((weight.as_detached_tensor() * self.keep)? - change)?)
    }

    fn fused(self, weight: &Var, sum: &Tensor, moments: &Moments) -> Result<()> {
        let Self { beta1, beta2, scale, keep, stride, unbias, epsilon } = self;
        let [beta1, gain1, beta2, gain2, scale, keep, stride, unbias, epsilon] =
            [beta1, 1.0 - beta1, beta2, 1.0 - beta2, scale, keep, stride, unbias, epsilon].map(|x| x as f32);
        let update = |weights: &mut [f32], firsts: &mut [f32], seconds: &mut [f32], sums: &[f32]| {
            pulp::Arch::new().dispatch(
                #[inline(always)]
                move || {
                    for (((weight, first), second), sum) in weights.iter_mut().zip(firsts).zip(seconds).zip(sums) {
                        let gradient = sum * scale;
                        *first = beta1 * *first + gain1 * gradient;
                        *second = beta2 * *second + gain2 * gradient * gradient;
                        *weight = keep * *weight - stride * *first / (second.sqrt() * unbias + epsilon);
                    }
                },
            );
        };
        cpu::write(weight, |weights| {
            cpu::write(&moments.first, |firsts| {
                cpu::write(&moments.second, |seconds| {
                    cpu::read(sum, |sums| {
                        let (firsts, seconds) = (firsts.par_chunks_mut(CHUNK), seconds.par_chunks_mut(CHUNK));
                        let chunks = (weights.par_chunks_mut(CHUNK), firsts, seconds, sums.par_chunks(CHUNK));
                        chunks.into_par_iter().for_each(|(w, first, second, sum)| update(w, first, second, sum));
                    })
                })?
            })?
        })?
    }
}

#[cfg(test)]
mod tests {
    use candle_core::DType;
    use candle_nn::Optimizer as _;

    use super::*;

    /// f32 takes the fused loop, and f64 the composed form that GPUs run.
    #[test]
    fn both_forms_agree_with_candles_adamw() -> Result<()> {
        for dtype in [DType::F32, DType::F64] {
            let start = Tensor::arange(0f32, 35.0, &Device::Cpu)?.sin()?.reshape((5, 7))?.to_dtype(dtype)?;
            let (ours, theirs) = (Var::from_tensor(&start)?, Var::from_tensor(&start)?);
            let mut adamw = AdamW::new(0.1).weight_decay(0.2);
            let config = candle_nn::ParamsAdamW { lr: 0.1, weight_decay: 0.2, ..Default::default() };
            let mut reference = candle_nn::AdamW::new(vec![theirs.clone()], config)?;
            for _ in 0..5 {
                let gradient = Some((ours.as_detached_tensor() * 8.0)?);
                adamw.step(&[Update { name: "w", weight: &ours, gradient, scale: 0.25 }])?;
                reference.backward_step(&theirs.sqr()?.sum_all()?)?;
            }
            let gap = (ours.as_tensor() - theirs.as_tensor())?.abs()?.max_all()?.to_dtype(DType::F64)?;
            assert!(gap.to_scalar::<f64>()? < 1e-5, "{dtype:?}: {gap}");
        }
        Ok(())
    }
}
