//! Compares a device's kernels with the composed ones on the CPU. Tests do so on many cases, and a GPU on a small one
//! before it trains.

mod delta;
mod experts;
mod runner;

use std::ops::Range;

use candle_core::{DType, Device, Error, Result, Tensor};

pub use self::runner::run;
use crate::{Attention, COMPOSED, DeltaHeads, Key, Mask, Router, fastest};

/// The sizes of the kernels' inputs.
#[derive(Clone, Debug)]
pub struct Case {
    /// The tokens of each row. At least one row is not empty.
    pub lengths: Vec<usize>,
    /// The positions of one more row that attention takes as a slice. There is at least one.
    pub slice: Range<usize>,
    /// The width of the vectors outside attention.
    pub width: usize,
    /// The attention kernels to run. Their heads have even widths, since they are also rotated.
    pub attentions: Vec<Attention>,
    /// The delta rules to run.
    pub deltas: Vec<DeltaHeads>,
    /// The mixtures of experts to run, each with the width of its experts' outputs.
    pub routers: Vec<(Router, usize)>,
    /// Of the values.
    pub seed: u64,
}

impl Case {
    /// Reaches the kernels that most models use, with rows that cross a tile, in a few million operations.
    pub fn small() -> Self {
        let causal = |heads, head_width| Attention { heads, key_heads: 1, head_width, window: None, mask: None };
        let dropped = Attention { window: Some(20), mask: Some(Mask::new(Key::new(0), 0.25)), ..causal(1, 64) };
        let attentions = vec![causal(2, 64), causal(1, 128), causal(1, 256), dropped];
        let deltas = vec![DeltaHeads { heads: 2, key_heads: 1, key_width: 96, value_width: 96 }];
        let routers = vec![(Router { experts: 3, chosen: 2, renormalises: true }, 24)];
        Self { attentions, deltas, routers, ..Self::plain(vec![66, 3], 17..20, 40) }
    }

    /// With no attention, delta rule or experts.
    pub fn plain(lengths: Vec<usize>, slice: Range<usize>, width: usize) -> Self {
        Self { lengths, slice, width, attentions: Vec::new(), deltas: Vec::new(), routers: Vec::new(), seed: 0 }
    }
}

/// One result of a kernel.
pub struct Found {
    /// The kernel's, for a message.
    pub name: String,
    /// Flat, and in f32.
    pub values: Tensor,
    /// The length of its vectors, such as a token's or a head's. The elements of one are sums of terms of like size.
    pub vector: usize,
}

fn root_mean_square(values: &[f32]) -> f32 {
    (values.iter().map(|x| x * x).sum::<f32>() / values.len() as f32).sqrt()
}

/// How far rounding may move each element. Its own size counts, and that of its vector, since terms may have cancelled.
/// The size of other vectors counts for little, or it would hide a fault in a small one, such as a late key's gradient.
fn allowances(expected: &[f32], vector: usize, dtype: DType) -> Vec<f32> {
    let (of_largest, of_own) = if dtype == DType::BF16 { (2e-2, 1.5e-2) } else { (1e-4, 5e-5) };
    let most = of_largest * expected.iter().fold(0.1, |largest, x| x.abs().max(largest));
    let floor = 0.5 * root_mean_square(expected).max(0.1);
    let of_vector = |vector: &[f32]| {
        let size = root_mean_square(vector) + floor;
        vector.iter().map(|x| (of_own * (x.abs() + size)).min(most)).collect::<Vec<_>>()
    };
    expected.chunks(vector).flat_map(of_vector).collect()
}

/// Fails with the name of the first kernel whose result differs by more than its dtype's rounding.
pub fn compare(device: &Device, dtype: DType, case: &Case) -> Result<()> {
    let found = run(fastest(device, dtype), device, dtype, case)?;
    let expected = run(COMPOSED, &Device::Cpu, dtype, case)?;
    // Subtracted on the device, so that it is read once, and halved there to save memory.
    let subtract = |(own, other): (Found, &Found)| (own.values - other.values.to_device(device)?)?.to_dtype(DType::F16);
    let gaps = Tensor::cat(&found.into_iter().zip(&expected).map(subtract).collect::<Result<Vec<_>>>()?, 0)?;
    let mut gaps = gaps.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.to_vec1::<f32>()?.into_iter();
    for Found { name, values, vector } in expected {
        let mut pairs = allowances(&values.to_vec1()?, vector, dtype).into_iter().zip(&mut gaps);
        if let Some((allowed, gap)) = pairs.find(|(allowed, gap)| gap.is_nan() || gap.abs() > *allowed) {
            let reason =
                format!("the {dtype:?} kernel for {name} is off by {gap:e}, where rounding explains {allowed:.1e}");
            return Err(Error::Msg(reason));
        }
    }
    Ok(())
}
