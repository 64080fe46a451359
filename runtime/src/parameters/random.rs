//! Initial weights, drawn from a key. candle's own CPU generator cannot be seeded.

use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_nn::init::{Init, NormalOrUniform};
use girandole_kernels::{COMPOSED, Draw, Key, Law};

/// How a tensor is drawn.
pub(crate) struct Drawn<'a> {
    pub draw: Draw,
    pub shape: &'a Shape,
}

impl<'a> Drawn<'a> {
    /// The tensor of this name in a run with this seed.
    pub fn named(seed: u64, name: &str, (shape, init): (&'a Shape, Init)) -> Self {
        Self::new(Key::new(seed).with_text(name), init, shape)
    }

    pub fn new(key: Key, init: Init, shape: &'a Shape) -> Self {
        let (law, offset, factor) = match init {
            Init::Const(value) => (Law::Uniform, value, 0.0),
            Init::Randn { mean, stdev } => (Law::Normal, mean, stdev),
            Init::Uniform { lo, up } => (Law::Uniform, lo, up - lo),
            Init::Kaiming { dist, fan, non_linearity } => {
                let stdev = non_linearity.gain() / (fan.for_shape(shape) as f64).sqrt();
                match dist {
                    NormalOrUniform::Normal => (Law::Normal, 0.0, stdev),
                    NormalOrUniform::Uniform => (Law::Symmetric, 0.0, stdev * 3f64.sqrt()),
                }
            }
        };
        Self { draw: Draw { key, law, offset, factor }, shape }
    }

    /// In f32.
    pub fn on_host(&self) -> Result<Tensor> {
        COMPOSED.draw(&self.draw, self.shape, DType::F32, &Device::Cpu)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_have_the_asked_mean_and_standard_deviation() -> Result<()> {
        let cases = [
            (Init::Randn { mean: 1.0, stdev: 2.0 }, 1.0, 2.0),
            (Init::Uniform { lo: -1.0, up: 3.0 }, 1.0, 4.0 / 12f32.sqrt()),
            (candle_nn::init::DEFAULT_KAIMING_UNIFORM, 0.0, 0.1),
            (candle_nn::init::DEFAULT_KAIMING_NORMAL, 0.0, 0.1),
        ];
        for (init, mean, stdev) in cases {
            let values = Drawn::new(Key::new(7), init, &(500, 200).into()).on_host()?.flatten_all()?;
            assert!((values.mean(0)?.to_scalar::<f32>()? - mean).abs() < 0.02 * stdev, "{init:?}");
            assert!((values.var(0)?.to_scalar::<f32>()?.sqrt() - stdev).abs() < 0.02 * stdev, "{init:?}");
        }
        Ok(())
    }
}
