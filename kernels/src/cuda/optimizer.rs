//! Launches of `cuda/optimizer.cu`.

use candle_core::{DType, Result, Tensor};

use super::launch::{Gpu, OPTIMIZER, Offset, THREADS};
use super::{expect_dtype, total};
use crate::{AdamWUpdate, Buffer};

/// The elements that a block takes.
const PIECE: usize = 16 * THREADS;
/// The tensors in one launch of each kernel.
const MOST_UPDATES: usize = 42;
const MOST_SQUARED: usize = 170;

pub fn adamw(gpu: &Gpu, updates: &[AdamWUpdate]) -> Result<()> {
    let of = Buffer::of;
    for updates in updates.chunks(MOST_UPDATES) {
        let (mut arguments, mut blocks) = (gpu.arguments(&[&updates.len()])?, 0usize);
        for AdamWUpdate { weight, narrow, gradient, first, second, rule } in updates {
            let (weight, first, second, narrow) = (of(weight)?, of(first)?, of(second)?, narrow.map(of).transpose()?);
            expect_dtype(DType::F32, [gradient, &weight, &first, &second])?;
            expect_dtype(DType::BF16, &narrow)?;
            arguments.extend(&[&blocks, &weight.count(), gradient, &weight, &first, &second, &narrow.as_ref()])?;
            for pair in rule.to_f32().chunks(2) {
                arguments.extend(&[&[pair[0], pair[pair.len() - 1]]])?;
            }
            blocks += weight.count().div_ceil(PIECE);
        }
        arguments.launch(OPTIMIZER, "adamw", [blocks, 1], THREADS)?;
    }
    Ok(())
}

pub fn sum_of_squares(gpu: &Gpu, tensors: &[Tensor]) -> Result<Tensor> {
    let buffers = tensors.iter().map(Buffer::of).collect::<Result<Vec<_>>>()?;
    expect_dtype(DType::F32, &buffers)?;
    let sums = gpu.allocate(DType::F64, buffers.iter().map(|buffer| buffer.count().div_ceil(PIECE)).sum(), 1)?;
    let mut earlier_blocks = 0;
    for buffers in buffers.chunks(MOST_SQUARED) {
        let (mut arguments, mut blocks) = (gpu.arguments(&[&Offset(&sums, earlier_blocks), &buffers.len()])?, 0usize);
        for buffer in buffers {
            arguments.extend(&[&blocks, &buffer.count(), buffer])?;
            blocks += buffer.count().div_ceil(PIECE);
        }
        arguments.launch(OPTIMIZER, "sum_of_squares", [blocks, 1], THREADS)?;
        earlier_blocks += blocks;
    }
    total(gpu, &sums, DType::F64)
}
