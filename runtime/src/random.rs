//! Randomness with no state, so that no result depends on which rank draws it or when.

use candle_core::{Device, Result, Shape, Tensor};
use candle_nn::init::{Init, NormalOrUniform};
use rayon::prelude::*;

/// Random bits that depend only on the values mixed in. The same values give the same bits in every version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(u64);

impl Key {
    /// The key of a seed.
    pub fn new(seed: u64) -> Self {
        Self(0).with(seed)
    }

    /// An independent key for each `value`.
    #[must_use]
    #[inline]
    pub fn with(self, value: u64) -> Self {
        // One output of SplitMix64, whose stream is this key and whose position is `value`.
        let mut z = self.0.wrapping_add(value.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(z ^ (z >> 31))
    }

    /// An independent key for each `text`.
    #[must_use]
    pub fn with_text(self, text: &str) -> Self {
        text.bytes().fold(self.with(text.len() as u64), |key, byte| key.with(byte.into()))
    }

    /// The 64 random bits.
    pub fn bits(self) -> u64 {
        self.0
    }

    /// A number drawn evenly from `0.0..1.0`.
    pub fn uniform(self) -> f64 {
        (self.0 >> 11) as f64 / (1u64 << 53) as f64
    }

    fn normal(self) -> f64 {
        let radius = (-2.0 * (1.0 - self.uniform()).ln()).sqrt();
        radius * (std::f64::consts::TAU * self.with(0).uniform()).cos()
    }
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
        Init::Randn { mean, stdev } => fill(&|key| mean + stdev * key.normal()),
        Init::Uniform { lo, up } => fill(&|key| lo + (up - lo) * key.uniform()),
        Init::Kaiming { dist, fan, non_linearity } => {
            let stdev = non_linearity.gain() / (fan.for_shape(shape) as f64).sqrt();
            match dist {
                NormalOrUniform::Normal => fill(&|key| stdev * key.normal()),
                NormalOrUniform::Uniform => fill(&|key| stdev * 3f64.sqrt() * (2.0 * key.uniform() - 1.0)),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_follow_splitmix64_so_that_old_runs_resume_alike() {
        assert_eq!(Key::new(0).bits(), 0xe220_a839_7b1d_cdaf);
        assert_eq!(Key::new(1).bits(), 0x6e78_9e6a_a1b9_65f4);
    }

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
