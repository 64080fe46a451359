//! Checks of a user's model that do not share autograd's faults.

mod differences;
mod precision;
mod split;
mod standalone;
mod subject;
mod suspects;

use candle_core::{DType, Device};

pub use self::standalone::Standalone;
use self::subject::Subject;
use crate::error::{Error, Result, some_of};
use crate::model::{Batch, Model};

/// Checks that training `model` gives the gradients of its loss, however the rows are split. Call it once, on a small
/// version of your model: it builds all the layers on the CPU in f32, and runs them some ten times for each parameter.
///
/// Some of candle's operations have a wrong backward pass, or none, and raise no error. This compares every trained
/// parameter's gradient with finite differences of the loss on `batch`, auxiliary losses included. It then compares the
/// whole batch with two parts of it, and with its shortest row alone. Give it several rows. Dropout that draws from
/// [`Context::key`](crate::Context::key) may stay on. [`GradientCheck`] has options.
///
/// # Errors
///
/// [`Error::WrongGradient`] has the parameters whose gradient is wrong. Its message names the last layer at fault, and
/// the replacement. [`Error::DependsOnSplit`] names the first layer that mixes rows, as BatchNorm does.
pub fn check_gradients(model: &dyn Model, batch: &dyn Batch) -> Result<()> {
    GradientCheck::new().run(model, batch)
}

/// [`check_gradients`] with options.
///
/// ```
/// # use girandole_runtime::{Batch, GradientCheck, Model, Result};
/// # fn check(model: &dyn Model, batch: &dyn Batch) -> Result<()> {
/// GradientCheck::new().dtype(candle_core::DType::BF16).allow_mixed_rows(true).run(model, batch)
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct GradientCheck {
    dtype: DType,
    device: Device,
    allows_mixed_rows: bool,
}

impl Default for GradientCheck {
    fn default() -> Self {
        Self { dtype: DType::F32, device: Device::Cpu, allows_mixed_rows: false }
    }
}

impl GradientCheck {
    /// The check that [`check_gradients`] runs.
    pub fn new() -> Self {
        Self::default()
    }

    /// The run's [dtype](crate::PipelineBuilder::dtype). `BF16` is too coarse for finite differences, so the model is
    /// checked in f32, with the batch's bf16 tensors widened, and its gradients in bf16 must then be within a tenth of
    /// those. A sum in 16 bits goes wrong only when it is long, so give a batch as large as a microbatch of the run.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// Where the layers run. The default is the CPU.
    pub fn device(self, device: &Device) -> Self {
        Self { device: device.clone(), ..self }
    }

    /// Accepts a result that depends on how the rows are split, as with BatchNorm or a balance loss. A loss that is a
    /// mean, and not a sum, is still refused.
    pub fn allow_mixed_rows(self, allows_mixed_rows: bool) -> Self {
        Self { allows_mixed_rows, ..self }
    }

    /// Runs the check.
    pub fn run(&self, model: &dyn Model, batch: &dyn Batch) -> Result<()> {
        let wide_dtype = match self.dtype {
            DType::F32 | DType::BF16 => DType::F32,
            DType::F64 => DType::F64,
            dtype => return Err(Error::Invalid(format!("{dtype:?} cannot be checked: use F32, F64 or BF16"))),
        };
        let widens = self.dtype != wide_dtype;
        let wide = Subject::build(model, batch, wide_dtype, &self.device, widens)?;
        differences::check(&wide)?;
        if widens {
            precision::check(&Subject::build(model, batch, self.dtype, &self.device, false)?, &wide)?;
        }
        split::check(&wide, self.allows_mixed_rows)
    }
}

fn wrong_gradient(names: Vec<String>, compared_with: &str, fault: &str) -> Error {
    let reason = format!("the gradient differs from {compared_with} for {}. {fault}", some_of(&names));
    Error::WrongGradient { names, reason }
}
