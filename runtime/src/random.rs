//! Initial weights, drawn from a key.

use candle_core::{Device, Result, Shape, Tensor};
use candle_nn::init::{Init, NormalOrUniform};
use rayon::prelude::*;

use crate::Key;

fn normal(key: Key) -> f64 {
    let radius = (-2.0 * (1.0 - key.uniform()).ln()).sqrt();
    radius * (std::f64::consts::TAU * key.with(0).uniform()).cos()
}

/// An f32 tensor on the host, drawn as `init` says. candle's own CPU generator cannot be seeded.
pub(crate) fn draw(key: Key, init: Init, shape: &Shape) -> Result<Tensor> {
    let fill = |value: &(dyn Fn(Key) -> f64 + Sync)| {
        let indices = (0..shape.elem_count()).into_par_iter().with_min_len(1 << 14);
        let values: Vec<f32> = indices.map(|index| value(key.with(index as u64)) as f32).collect();
        Tensor::from_vec(values, shape, &Device::Cpu)
    };
    match init {
        Init::Const(value) => fill(&|_| value),
        Init::Randn { mean, stdev } => fill(&|key| mean + stdev * normal(key)),
        Init::Uniform { lo, up } => fill(&|key| lo + (up - lo) * key.uniform()),
        Init::Kaiming { dist, fan, non_linearity } => {
            let stdev = non_linearity.gain() / (fan.for_shape(shape) as f64).sqrt();
            match dist {
                NormalOrUniform::Normal => fill(&|key| stdev * normal(key)),
                NormalOrUniform::Uniform => fill(&|key| stdev * 3f64.sqrt() * (2.0 * key.uniform() - 1.0)),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_have_the_asked_mean_and_spread() -> Result<()> {
        let cases = [
            (Init::Randn { mean: 1.0, stdev: 2.0 }, 1.0, 2.0),
            (Init::Uniform { lo: -1.0, up: 3.0 }, 1.0, 4.0 / 12f32.sqrt()),
            (candle_nn::init::DEFAULT_KAIMING_UNIFORM, 0.0, 0.1),
            (candle_nn::init::DEFAULT_KAIMING_NORMAL, 0.0, 0.1),
        ];
        for (init, mean, stdev) in cases {
            let values = draw(Key::new(7), init, &(500, 200).into())?.flatten_all()?;
            assert!((values.mean(0)?.to_scalar::<f32>()? - mean).abs() < 0.02 * stdev, "{init:?}");
            assert!((values.var(0)?.to_scalar::<f32>()?.sqrt() - stdev).abs() < 0.02 * stdev, "{init:?}");
        }
        Ok(())
    }
}
