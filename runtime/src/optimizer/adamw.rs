//! AdamW with state that can be saved.

use std::collections::{BTreeMap, HashMap};

use candle_core::{Device, Result, Tensor, Var, bail};
use girandole_kernels::{AdamWRule, AdamWUpdate, Buffer};
use wildmatch::WildMatch;

use super::{Optimizer, OptimizerKind, ParameterGroup, Update};
use crate::error::some_of;

/// AdamW as in PyTorch, except that tensors of fewer than two dimensions do not decay.
#[derive(Debug)]
pub struct AdamW {
    rate: f64,
    betas: (f64, f64),
    epsilon: f64,
    weight_decay: f64,
    groups: Vec<ParameterGroup>,
    moments: HashMap<String, Moments>,
}

#[derive(Debug)]
struct Moments {
    first: Tensor,
    second: Tensor,
    /// Counted per parameter, since an optional one sits some steps out.
    steps: i64,
}

impl AdamW {
    /// Betas 0.9 and 0.999, epsilon 1e-8 and weight decay 0.01.
    pub fn new(learning_rate: f64) -> Self {
        let (groups, moments) = Default::default();
        Self { rate: learning_rate, betas: (0.9, 0.999), epsilon: 1e-8, weight_decay: 0.01, groups, moments }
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

    /// Gives some parameters a rate or a decay of their own. A parameter belongs to the first group that names it.
    ///
    /// Like the other settings, groups are not part of a checkpoint: give them again when you resume.
    #[must_use]
    pub fn group(mut self, group: ParameterGroup) -> Self {
        self.groups.push(group);
        self
    }

    /// What the kernels need for a parameter whose step has been counted.
    fn for_kernels<'a>(&'a self, update: &'a Update, gradient: &Tensor) -> Result<AdamWUpdate<'a>> {
        let (Moments { first, second, steps }, (beta1, beta2)) = (&self.moments[update.name], self.betas);
        let group = self.groups.iter().find(|group| group.holds(update.name));
        let rate = group.map_or(self.rate, |group| group.rate(update.step, self.rate));
        let decay =
            group.and_then(|group| group.weight_decay).or((update.shape.rank() >= 2).then_some(self.weight_decay));
        let rule = AdamWRule {
            scale: update.scale,
            beta1,
            beta2,
            keep: 1.0 - rate * decay.unwrap_or(0.0),
            rate: rate / (1.0 - beta1.powf(*steps as f64)),
            unbias: (1.0 - beta2.powf(*steps as f64)).sqrt().recip(),
            epsilon: self.epsilon,
        };
        let (weight, bf16_copy) = (&update.master, update.bf16_copy.as_ref());
        Ok(AdamWUpdate { weight, bf16_copy, gradient: Buffer::of(gradient)?, first, second, rule })
    }
}

fn is_amount(value: &f64) -> bool {
    value.is_finite() && *value >= 0.0
}

impl Optimizer for AdamW {
    fn step(&mut self, updates: &[Update]) -> Result<()> {
        let (beta1, beta2) = self.betas;
        if ![beta1, beta2].iter().all(|beta| (0.0..1.0).contains(beta))
            || ![self.rate, self.epsilon, self.weight_decay].iter().all(is_amount)
        {
            bail!("AdamW cannot use {}", self.settings().unwrap_or_default());
        }
        let mut used: Vec<_> = updates.iter().filter_map(|update| Some((update, update.gradient.as_ref()?))).collect();
        for (update, _) in &used {
            self.allocate(update.name, &update.master)?;
            self.moments.get_mut(update.name).expect("they were just allocated").steps += 1;
        }
        used.sort_by_key(|(update, _)| update.master.dtype().as_str());
        for of_dtype in used.chunk_by(|(a, _), (b, _)| a.master.dtype() == b.master.dtype()) {
            let all = of_dtype.iter().map(|(update, gradient)| self.for_kernels(update, gradient));
            of_dtype[0].0.kernels.adamw(&all.collect::<Result<Vec<_>>>()?)?;
        }
        Ok(())
    }

    fn kind(&self) -> OptimizerKind {
        OptimizerKind::Fused
    }

    /// Refuses groups that would do nothing or harm.
    fn check_names(&self, names: &[&str]) -> Result<()> {
        for (index, group) in self.groups.iter().enumerate() {
            let patterns = &group.patterns;
            if let Some(odd) = group.amounts().find(|amount| !is_amount(amount)) {
                bail!("the parameter group {patterns:?} has a rate, a factor or a decay of {odd}");
            }
            if let Some(odd) =
                patterns.iter().find(|pattern| !names.iter().any(|name| WildMatch::new(pattern).matches(name)))
            {
                let known = some_of(names);
                bail!("the group's pattern {odd:?} fits the whole name of no trained parameter. There are {known}");
            }
            if !names.iter().any(|name| self.groups.iter().position(|group| group.holds(name)) == Some(index)) {
                bail!(
                    "the parameter group {patterns:?} is empty: a parameter belongs to the first group that names it"
                );
            }
        }
        Ok(())
    }

    fn allocate(&mut self, name: &str, master: &Tensor) -> Result<()> {
        if !self.moments.contains_key(name) {
            self.moments
                .insert(name.into(), Moments { first: master.zeros_like()?, second: master.zeros_like()?, steps: 0 });
        }
        Ok(())
    }

    fn tensors(&self, name: &str) -> Option<Vec<Tensor>> {
        Some(self.moments.get(name).map_or(Vec::new(), |own| vec![own.first.clone(), own.second.clone()]))
    }

    fn set_learning_rate(&mut self, rate: f64) {
        self.rate = rate;
    }

    fn settings(&self) -> Option<String> {
        let Self { rate, betas, epsilon, weight_decay, groups, .. } = self;
        let groups = if groups.is_empty() { String::new() } else { format!(", with {groups:?}") };
        Some(format!("rate {rate}, betas {betas:?}, epsilon {epsilon} and weight decay {weight_decay}{groups}"))
    }

    fn state(&self, name: &str) -> Result<BTreeMap<String, Tensor>> {
        let used = self.moments.get(name).filter(|moments| moments.steps > 0);
        let Some(Moments { first, second, steps }) = used else { return Ok(BTreeMap::new()) };
        let state = [first.clone(), second.clone(), Tensor::new(*steps, &Device::Cpu)?];
        Ok(STATE.map(String::from).into_iter().zip(state).collect())
    }

    fn restore(&mut self, name: &str, weight: &Var, mut state: BTreeMap<String, Tensor>) -> Result<()> {
        match STATE.map(|key| state.remove(key)) {
            [None, None, None] if state.is_empty() => Ok(()),
            [Some(first), Some(second), Some(steps)] if [first.shape(), second.shape()] == [weight.shape(); 2] => {
                // A copy, since it will be changed in place.
                let place = |moment: Tensor| {
                    moment.detach().force_contiguous()?.to_device(weight.device())?.to_dtype(weight.dtype())
                };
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

#[cfg(test)]
mod tests {
    use candle_core::DType;
    use candle_nn::Optimizer as _;

    use super::*;

    /// f32 takes the CPU kernels, and f64 the composed ones.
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
                adamw.step(&[Update {
                    name: "w",
                    weight: &ours,
                    gradient,
                    scale: 0.25,
                    step: 1,
                    shape: start.shape(),
                    master: ours.as_detached_tensor(),
                    bf16_copy: None,
                    kernels: girandole_kernels::fastest(&Device::Cpu, dtype),
                }])?;
                reference.backward_step(&theirs.sqr()?.sum_all()?)?;
            }
            let gap = (ours.as_tensor() - theirs.as_tensor())?.abs()?.max_all()?.to_dtype(DType::F64)?;
            assert!(gap.to_scalar::<f64>()? < 1e-5, "{dtype:?}: {gap}");
        }
        Ok(())
    }
}
