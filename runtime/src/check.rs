//! Finite differences, the one check that does not share autograd's faults.

use candle_core::{DType, Device, Tensor};
use candle_nn::Init;

use crate::context::PassSettings;
use crate::microbatch::{Selection, unpadded_lengths};
use crate::parameters::Source;
use crate::random::draw;
use crate::shard::{Pass, PassInput, Shard, boundary};
use crate::{Batch, Error, Key, Model, Result};

/// Long steps suffer from curvature and kinks, and short ones from rounding, so one that agrees is enough.
const STEPS: [f64; 4] = [1e-2, 5e-2, 2e-3, 4e-4];
/// The error allowed, as a share of the gradient's norm.
const TOLERANCE: f64 = 0.02;
/// What rounding an f32 loss adds to a slope at the first step, as a share of the loss.
const ROUNDING: f64 = 2.0 * f32::EPSILON as f64 / STEPS[0];

/// Checks every trainable parameter's gradient against finite differences of the loss on `batch`.
///
/// Training notices a parameter that gets no gradient at all. This also finds one that gets only a part, as when
/// candle's graph is cut beside a skip connection. It builds the whole model on the CPU in f32, so give it a small
/// version of yours. Dropout that draws from [`Context::key`](crate::Context::key) may stay on.
///
/// # Errors
///
/// [`Error::WrongGradient`] names the parameters whose slope is off by more than 2% of their gradient's norm, along
/// the gradient or along a random direction.
pub fn check_gradients(model: &dyn Model, batch: &dyn Batch) -> Result<()> {
    let nothing_scored = || Error::Invalid("the batch has a loss weight of zero, so there is nothing to check".into());
    if batch.rows() == 0 {
        return Err(nothing_scored());
    }
    let layers = 0..model.layer_count();
    let (dtype, device) = (DType::F32, &Device::Cpu);
    let source = Source { model, checkpoint: None, seed: 0, dtype, device, composed: false, capacity: u64::MAX };
    let shard = Shard::build(model, layers.clone(), source)?;
    let selection = Selection::new((0..batch.rows()).collect(), 0, unpadded_lengths(model, batch).as_deref());
    let (message, labels) = (boundary(&selection.inputs(batch)?), selection.labels(batch)?);
    let input = PassInput { message: &message, labels: Some(&labels), selection: &selection };
    let buffers = shard.parameters.snapshot_buffers(None)?;
    let forward = |needs_gradients| -> Result<(Pass, f64)> {
        buffers.restore()?;
        let pass =
            shard.forward(layers.clone(), input, PassSettings { needs_gradients, ..PassSettings::training(0, 1) })?;
        match pass.loss.as_ref().filter(|loss| loss.weight > 0.0).map(|loss| total(&loss.sum)).transpose()? {
            Some(loss) => Ok((pass, loss)),
            None => Err(nothing_scored()),
        }
    };
    let (pass, loss) = forward(true)?;
    shard.backward(pass, &[], false)?;

    let mut wrong = Vec::new();
    for (name, parameter) in shard.parameters.optimized() {
        let (weight, gradient) = (&parameter.master, parameter.gradient.take_or_zero()?);
        let original = weight.as_detached_tensor().copy()?;
        let random = draw(Key::new(1).with_text(name), Init::Randn { mean: 0.0, stdev: 1.0 }, weight.shape())?;
        let allowed = TOLERANCE * norm(&gradient)? + ROUNDING * loss.abs();
        let mut right = allowed.is_finite();
        for direction in [gradient.clone(), random.to_dtype(gradient.dtype())?] {
            let length = norm(&direction)?;
            if length == 0.0 {
                continue;
            }
            let direction = (direction / length)?;
            let loss_at = |step: f64| -> Result<f64> {
                weight.set(&(&original + (&direction * step)?)?)?;
                parameter.refresh()?;
                Ok(forward(false)?.1)
            };
            let slope = total(&(&gradient * &direction)?)?;
            let mut agrees = false;
            for step in STEPS {
                agrees = agrees || ((loss_at(step)? - loss_at(-step)?) / (2.0 * step) - slope).abs() <= allowed;
            }
            right &= agrees;
        }
        weight.set(&original)?;
        parameter.refresh()?;
        if !right {
            wrong.push(name.clone());
        }
    }
    if wrong.is_empty() { Ok(()) } else { Err(Error::WrongGradient(wrong)) }
}

fn total(tensor: &Tensor) -> Result<f64> {
    Ok(tensor.detach().to_dtype(DType::F64)?.sum_all()?.to_scalar()?)
}

fn norm(tensor: &Tensor) -> Result<f64> {
    Ok(total(&tensor.sqr()?)?.sqrt())
}
