//! Gradients against finite differences of the loss.

use crate::execution::Boundary;
use candle_core::Tensor;
use candle_nn::Init;

use super::subject::{Gradients, Sample, Subject, norm, projection, total};
use super::{suspects, wrong_gradient};
use girandole_kernels::Key;

use crate::error::{Error, Result};
use crate::parameters::Drawn;

/// Long steps suffer from curvature and kinks, and short ones from rounding, so one that agrees is enough.
const STEPS: [f64; 4] = [1e-2, 5e-2, 2e-3, 4e-4];
/// The error allowed, as a share of the gradient's norm.
const TOLERANCE: f64 = 0.02;
/// What rounding an f32 loss adds to a slope at the first step, as a share of the loss.
const ROUNDING: f64 = 2.0 * f32::EPSILON as f64 / STEPS[0];
/// An error's slope along a random direction of length 1 shrinks with the root of the tensor's elements. So beyond this
/// many, the direction grows with that root.
const FEW_ELEMENTS: f64 = 64.0;
/// One random direction is too often almost at right angles to the error.
const RANDOM_DIRECTIONS: u64 = 3;

pub(super) fn check(subject: &Subject) -> Result<()> {
    let sample = subject.whole()?;
    let gradients = subject.all_gradients(&sample)?;
    if !gradients.loss.is_finite() {
        return Err(Error::Invalid(format!("the loss is {}, so its gradient cannot be checked", gradients.loss)));
    }
    let whole = Tail { subject, sample: &sample, start: 0, input: &sample.input, gradients, is_alone: false };
    let wrong = whole.wrong_parameters(whole.gradients.of_parameters.keys())?;
    if wrong.is_empty() {
        return check_small(subject, &sample, &whole.gradients);
    }
    let fault = find_fault(subject, &sample, &wrong)?;
    Err(wrong_gradient(wrong, "finite differences", &fault))
}

/// The loss's rounding hides a gradient that is small beside it, yet AdamW takes full steps along that. So such a
/// parameter's layer is checked alone, and so are all after a layer that has no others.
fn check_small(subject: &Subject, sample: &Sample, whole: &Gradients) -> Result<()> {
    let mut small = Vec::new();
    for (name, gradient) in &whole.of_parameters {
        small.extend((ROUNDING * whole.loss.abs() > 5.0 * TOLERANCE * norm(gradient)?).then_some(name));
    }
    let trained = |start: usize| subject.names_in(start).filter(|name| whole.of_parameters.contains_key(*name));
    let is_hidden = |&start: &usize| trained(start).count() > 0 && trained(start).all(|name| small.contains(&name));
    let first_hidden = (0..subject.starts()).find(is_hidden);
    for (start, input) in subject.inputs(sample)?.iter().enumerate().rev() {
        let names: Vec<_> = trained(start).filter(|name| small.contains(name)).collect();
        let earlier = first_hidden.filter(|&hidden| hidden < start);
        if names.is_empty() && earlier.is_none() {
            continue;
        }
        let gradients = subject.gradients_alone(start, input, sample)?;
        // An output such as a mask of minus infinity has no slope.
        if !gradients.loss.is_finite() {
            continue;
        }
        let alone = Tail { subject, sample, start, input, gradients, is_alone: true };
        let wrong = match earlier {
            Some(earlier) if alone.has_wrong_input()? => trained(earlier).cloned().collect(),
            _ => alone.wrong_parameters(names.into_iter())?,
        };
        if !wrong.is_empty() {
            let fault = suspects::blame(subject, start, &subject.run_one(start, input, sample)?, &wrong)?;
            return Err(wrong_gradient(wrong, "finite differences", &fault));
        }
    }
    Ok(())
}

/// The fault is in the last layer whose own gradients are wrong, since it spoils those of all before it.
fn find_fault(subject: &Subject, sample: &Sample, wrong: &[String]) -> Result<String> {
    let inputs = subject.inputs(sample)?;
    for (start, input) in inputs.iter().enumerate() {
        if suspects::is_random(subject, start, input, sample)? {
            return Ok(suspects::blame_randomness(subject, start));
        }
    }
    let holds_wrong = |start: usize| subject.names_in(start).filter(|name| wrong.contains(name));
    let mut found = (0..inputs.len()).rfind(|&start| holds_wrong(start).next().is_some()).unwrap_or(0);
    for (start, input) in inputs.iter().enumerate().rev() {
        let gradients = subject.gradients(start, input, sample)?;
        let tail = Tail { subject, sample, start, input, gradients, is_alone: false };
        if tail.has_wrong_input()? || !tail.wrong_parameters(holds_wrong(start))?.is_empty() {
            found = start;
            break;
        }
    }
    suspects::blame(subject, found, &subject.run_one(found, &inputs[found], sample)?, wrong)
}

/// The layers from `start` on, with their input.
struct Tail<'a> {
    subject: &'a Subject<'a>,
    sample: &'a Sample,
    start: usize,
    input: &'a Boundary,
    gradients: Gradients,
    /// Whether only the first runs, with a [`projection`] for its loss.
    is_alone: bool,
}

impl Tail<'_> {
    fn loss(&self, input: &Boundary) -> Result<f64> {
        match self.is_alone {
            true => projection(&self.subject.run_one(self.start, input, self.sample)?),
            false => self.subject.loss(self.start, input, self.sample),
        }
    }

    fn wrong_parameters<'n>(&self, names: impl Iterator<Item = &'n String>) -> Result<Vec<String>> {
        let mut wrong = Vec::new();
        for name in names {
            let parameter = &self.subject.local_layers.parameters.by_name[name];
            let set = |value: &Tensor| parameter.master.variable().set(value).and_then(|()| parameter.refresh());
            let original = parameter.master.detach().copy()?;
            let is_right = self.agrees(name, &self.gradients.of_parameters[name], |change| {
                set(&(&original + change)?)?;
                self.loss(self.input)
            })?;
            set(&original)?;
            wrong.extend((!is_right).then(|| name.clone()));
        }
        Ok(wrong)
    }

    fn has_wrong_input(&self) -> Result<bool> {
        for (index, gradient) in &self.gradients.of_inputs {
            let is_right = self.agrees("input", gradient, |change| {
                let mut tensors = self.input.tensors.clone();
                tensors[*index] = (&tensors[*index] + change)?;
                self.loss(&Boundary::constant(&tensors))
            })?;
            if !is_right {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the loss has the slope that `gradient` says, along the gradient and along random directions.
    fn agrees(&self, name: &str, gradient: &Tensor, loss_with: impl Fn(&Tensor) -> Result<f64>) -> Result<bool> {
        let random_length = (gradient.elem_count() as f64 / FEW_ELEMENTS).sqrt().max(1.0);
        let allowed = TOLERANCE * norm(gradient)? + ROUNDING * self.gradients.loss.abs();
        let mut is_right = allowed.is_finite();
        let random = (1..=RANDOM_DIRECTIONS).map(|seed| {
            let drawn =
                Drawn::new(Key::new(seed).with_text(name), Init::Randn { mean: 0.0, stdev: 1.0 }, gradient.shape())
                    .on_host()?;
            Ok((drawn.to_dtype(gradient.dtype())?.to_device(gradient.device())?, random_length))
        });
        for next in std::iter::once(candle_core::Result::Ok((gradient.clone(), 1.0))).chain(random) {
            let (direction, length) = next?;
            let own_length = norm(&direction)?;
            if !is_right || own_length == 0.0 {
                continue;
            }
            let direction = ((direction / own_length)? * length)?;
            let (slope, loss_at) = (total(&(gradient * &direction)?)?, |step: f64| loss_with(&(&direction * step)?));
            is_right = false;
            for step in STEPS {
                is_right = is_right || ((loss_at(step)? - loss_at(-step)?) / (2.0 * step) - slope).abs() <= allowed;
            }
        }
        Ok(is_right)
    }
}
