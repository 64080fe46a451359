//! Matrices in 4 bits: bitsandbytes' NF4 and gpt-oss's MXFP4, as one run of 32-bit words.
//!
//! An element is one of 16 values times the scale of its block. A *nested* scale is a byte: one of 256 values, times the
//! scale of its group of blocks, plus an offset.
//!
//! ```text
//! 16 values | offset | rounding | 2 unused | 256 values | codes | scales | if nested, the groups' scales
//! ```

use std::ops::Range;

use candle_core::{DType, Device, Result, Storage, Tensor, WithDType, bail};
use half::{bf16, f16};
use rayon::prelude::*;

use crate::cpu::Element;
use crate::{Buffer, Key};

// Places among the words, as in `cuda/packed.cuh`.
const OFFSET: usize = 16;
const ROUNDING: usize = 17;
const SCALE_VALUES: usize = 20;
const CODES: usize = SCALE_VALUES + 256;

/// By their number in the word `ROUNDING`.
const ROUNDINGS: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

/// The quantiles of a normal distribution that Dettmers et al. give in "QLoRA", appendix E.
const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// The magnitudes of the format E2M1, in the OCP Microscaling Formats specification. A code's high bit is its sign.
const FP4: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// The form of a matrix in 4 bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Packed {
    /// Its rows.
    pub rows: usize,
    /// The elements in a row. Blocks run on from one row to the next.
    pub width: usize,
    /// Whether its scales are quantised again, which makes it 4.13 bits an element in place of 4.5.
    pub is_nested: bool,
    /// The elements that share a scale: a power of two from 8 on.
    pub block: usize,
}

/// The scales of a matrix's blocks.
pub enum Scales {
    /// One for each block.
    Plain(Vec<f32>),
    /// Each is `values[byte] * groups[block / 256] + offset`.
    #[allow(missing_docs)]
    Nested { bytes: Vec<u8>, values: Vec<f32>, groups: Vec<f32>, offset: f32 },
}

/// Calls `read` with the elements of a tensor of this type, on the host.
fn on_host<T: WithDType, R>(tensor: &Tensor, read: impl FnOnce(&[T]) -> R) -> Result<R> {
    let tensor = tensor.to_device(&Device::Cpu)?.to_dtype(T::DTYPE)?.contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { unreachable!("it has just been moved to the host") };
    Ok(read(&storage.as_slice()?[layout.start_offset()..][..tensor.elem_count()]))
}

fn largest(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |most, value| value.abs().max(most))
}

/// The places at which the nearest of some ascending values changes.
fn midpoints(values: &[f32]) -> Vec<f32> {
    values.windows(2).map(|pair| pair[0].midpoint(pair[1])).collect()
}

/// bitsandbytes' "dynamic" bytes: 0, 1, and for each power of ten down to 1e-6 half as many evenly spaced fractions.
fn scale_values() -> Vec<f32> {
    let of_power = |power: i32| {
        let count = 1 << (6 - power);
        (0..count).map(move |at| 10f64.powi(-power) * (0.1 + 0.9 * (f64::from(at) + 0.5) / f64::from(count)))
    };
    let mut all: Vec<_> = (0..=6).flat_map(of_power).flat_map(|x| [x as f32, -x as f32]).chain([0.0, 1.0]).collect();
    all.sort_by(f32::total_cmp);
    all
}

impl Packed {
    /// The block of NF4.
    pub const NF4_BLOCK: usize = 64;
    /// The block of MXFP4.
    pub const MXFP4_BLOCK: usize = 32;
    /// The blocks whose nested scales share one.
    pub const GROUP: usize = 256;

    /// Its elements.
    pub fn count(&self) -> usize {
        self.rows * self.width
    }

    pub(crate) fn blocks(&self) -> usize {
        self.count().div_ceil(self.block)
    }

    fn scales_start(&self) -> usize {
        CODES + self.blocks() * self.block / 8
    }

    fn groups_start(&self) -> usize {
        self.scales_start() + if self.is_nested { self.blocks().div_ceil(4) } else { self.blocks() }
    }

    /// The words that hold it.
    pub fn words(&self) -> usize {
        self.groups_start() + if self.is_nested { self.blocks().div_ceil(Self::GROUP) } else { 0 }
    }

    /// Its words, on the host. A byte of `codes` has two elements, the first in its high half. They choose among `values`,
    /// and are rounded to `stored` once they are scaled, as bitsandbytes does.
    pub fn pack(&self, codes: &[u8], values: &[f32], scales: &Scales, stored: DType) -> Result<Tensor> {
        let (blocks, mut words) = (self.blocks(), vec![0; self.words()]);
        let fits = match scales {
            Scales::Plain(all) => !self.is_nested && all.len() == blocks,
            Scales::Nested { bytes, values, groups, .. } => {
                self.is_nested
                    && [bytes.len(), values.len(), groups.len()] == [blocks, 256, blocks.div_ceil(Self::GROUP)]
            }
        };
        if !fits || values.len() != 16 || codes.len() != self.count().div_ceil(2) {
            bail!("its codes and scales are not those of {} by {} elements in 4 bits", self.rows, self.width);
        }
        let put_floats = |to: &mut [u32], all: &[f32]| to.iter_mut().zip(all).for_each(|(to, x)| *to = x.to_bits());
        let put_bytes = |to: &mut [u32], all: &[u8]| {
            let word = |four: &[u8]| four.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
            to.iter_mut().zip(all.chunks(4)).for_each(|(to, four)| *to = word(four));
        };
        put_floats(&mut words, values);
        words[ROUNDING] = ROUNDINGS.iter().position(|&dtype| dtype == stored).unwrap_or(0) as u32;
        put_bytes(&mut words[CODES..], codes);
        match scales {
            Scales::Plain(all) => put_floats(&mut words[self.scales_start()..], all),
            Scales::Nested { bytes, values, groups, offset } => {
                words[OFFSET] = offset.to_bits();
                put_floats(&mut words[SCALE_VALUES..], values);
                put_bytes(&mut words[self.scales_start()..], bytes);
                put_floats(&mut words[self.groups_start()..], groups);
            }
        }
        Tensor::from_vec(words, self.words(), &Device::Cpu)
    }

    /// [`pack`](Self::pack) for MXFP4, where a byte's first element is in its low half, and a scale is a power of two.
    pub fn pack_mxfp4(&self, mut codes: Vec<u8>, exponents: Vec<u8>) -> Result<Tensor> {
        codes.iter_mut().for_each(|byte| *byte = byte.rotate_left(4));
        let values = (-127..=128).map(|power| 2f64.powi(power) as f32).collect();
        let groups = vec![1.0; exponents.len().div_ceil(Self::GROUP)];
        let scales = Scales::Nested { bytes: exponents, values, groups, offset: 0.0 };
        self.pack(&codes, &[FP4, FP4.map(|value| -value)].concat(), &scales, DType::F32)
    }

    /// The words of a matrix of this shape, on the host.
    pub fn quantize(&self, matrix: &Tensor) -> Result<Tensor> {
        let (mut codes, bounds) = (vec![0; matrix.elem_count().div_ceil(2)], midpoints(&NF4));
        let of_block = |(codes, block): (&mut [u8], &[f32])| {
            let scale = largest(block);
            let factor = scale.max(f32::MIN_POSITIVE).recip();
            let code = |value: f32| bounds.iter().filter(|&&bound| value * factor > bound).count() as u8;
            for (byte, pair) in codes.iter_mut().zip(block.chunks(2)) {
                *byte = code(pair[0]) << 4 | code(pair.get(1).copied().unwrap_or(0.0));
            }
            if block.iter().all(|value| value.is_finite()) { scale } else { f32::NAN }
        };
        let scales: Vec<f32> = on_host(matrix, |all| {
            codes.par_chunks_mut(self.block / 2).zip(all.par_chunks(self.block)).map(of_block).collect()
        })?;
        if scales.iter().any(|scale| scale.is_nan()) {
            bail!("it has an element that is not finite");
        }
        let scales = if self.is_nested { Self::nest(scales) } else { Scales::Plain(scales) };
        self.pack(&codes, &NF4, &scales, matrix.dtype())
    }

    fn nest(mut scales: Vec<f32>) -> Scales {
        let offset = (scales.iter().map(|&scale| f64::from(scale)).sum::<f64>() / scales.len() as f64) as f32;
        scales.iter_mut().for_each(|scale| *scale -= offset);
        let (values, groups) = (scale_values(), Vec::from_iter(scales.chunks(Self::GROUP).map(largest)));
        let bounds = midpoints(&values);
        let byte = |(block, scale): (usize, &f32)| {
            let share = scale / groups[block / Self::GROUP].max(f32::MIN_POSITIVE);
            bounds.partition_point(|&bound| bound < share) as u8
        };
        Scales::Nested { bytes: scales.iter().enumerate().map(byte).collect(), values, groups, offset }
    }

    /// The words of a random matrix with this standard deviation. Only its codes and its blocks' signs are drawn.
    pub fn draw(&self, key: Key, deviation: f64) -> Result<Tensor> {
        let scale = deviation as f32 / (NF4.iter().map(|value| value * value).sum::<f32>() / 16.0).sqrt();
        let signed = |word: u32| (if word.is_multiple_of(2) { scale } else { -scale }).to_bits();
        let mut words: Vec<_> = (0..self.words()).into_par_iter().map(|at| key.with(at as u64).bits() as u32).collect();
        words[..CODES].fill(0);
        words[..16].copy_from_slice(&NF4.map(f32::to_bits));
        (0..256).for_each(|byte| words[SCALE_VALUES + byte as usize] = signed(byte));
        if self.is_nested {
            words[self.groups_start()..].fill(1f32.to_bits());
        } else {
            words[self.scales_start()..].iter_mut().for_each(|word| *word = signed(*word));
        }
        Tensor::from_vec(words, self.words(), &Device::Cpu)
    }

    /// A kernel would read past other words.
    pub(crate) fn check(&self, words: &Buffer) -> Result<()> {
        if (words.dtype(), words.count()) != (DType::U32, self.words()) {
            bail!("{self:?} takes {} words of U32, but got {} of {:?}", self.words(), words.count(), words.dtype());
        }
        Ok(())
    }

    /// The matrix, which is computed on the host.
    pub(crate) fn decode(&self, words: &Buffer, dtype: DType) -> Result<Buffer> {
        self.check(words)?;
        let storage = on_host(&words.to_tensor()?, |words| match dtype {
            DType::BF16 => bf16::to_cpu_storage_owned(self.elements(words, 0..self.count())),
            _ => f32::to_cpu_storage_owned(self.elements(words, 0..self.count())),
        })?;
        let matrix =
            Buffer::owning(Storage::Cpu(storage), self.rows, self.width).into_tensor((self.rows, self.width))?;
        Buffer::of(&matrix.to_dtype(dtype)?.to_device(&words.device())?)
    }

    /// Some of the matrix's elements.
    pub(crate) fn part<T: Element>(&self, words: &Buffer, range: Range<usize>) -> Result<Vec<T>> {
        self.check(words)?;
        on_host(&words.to_tensor()?, |words| self.elements(words, range))
    }

    fn elements<T: Element>(&self, words: &[u32], range: Range<usize>) -> Vec<T> {
        let (float, scales, groups) = (|at: usize| f32::from_bits(words[at]), self.scales_start(), self.groups_start());
        let scale_of = |block: usize| {
            if !self.is_nested {
                return float(scales + block);
            }
            let byte = words[scales + block / 4].to_le_bytes()[block % 4];
            float(SCALE_VALUES + usize::from(byte)) * float(groups + block / Self::GROUP) + float(OFFSET)
        };
        let blocks = range.start / self.block..range.end.div_ceil(self.block);
        let (values, mut all) =
            (std::array::from_fn::<_, 16, _>(float), crate::cpu::unset::<T>(blocks.len() * self.block));
        all.par_chunks_mut(self.block * Self::GROUP).enumerate().for_each(|(group, all)| {
            for (block, elements) in (blocks.start + group * Self::GROUP..).zip(all.chunks_exact_mut(self.block)) {
                let scale = scale_of(block);
                let scaled = match ROUNDINGS.get(words[ROUNDING] as usize) {
                    Some(DType::BF16) => values.map(|value| bf16::narrow(value * scale).widen()),
                    Some(DType::F16) => values.map(|value| f16::from_f32(value * scale).to_f32()),
                    _ => values.map(|value| value * scale),
                };
                let scaled = scaled.map(T::narrow);
                for (eight, word) in elements.chunks_exact_mut(8).zip(&words[CODES + block * self.block / 8..]) {
                    let codes = word.swap_bytes() as usize;
                    (0..8).for_each(|at| eight[at] = scaled[codes >> (28 - 4 * at) & 15]);
                }
            }
        });
        all.drain(..range.start % self.block);
        all.truncate(range.len());
        all
    }
}
