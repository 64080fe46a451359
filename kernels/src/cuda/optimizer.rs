//! Launches of `cuda/optimizer.cu`.

use candle_core::{DType, Result, Tensor};

use super::launch::{Arguments, Gpu, Offset, PIECE};
use super::{expect_dtype, total};
use crate::{AdamWUpdate, Buffer};

/// Each kernel, and the tensors in one launch of it.
const ADAMW: (&str, usize) = ("adamw", 42);
const SUM_OF_SQUARES: (&str, usize) = ("sum_of_squares", 170);

pub fn adamw(gpu: &Gpu, updates: &[AdamWUpdate]) -> Result<()> {
    let extend = |arguments: &mut Arguments, update: &AdamWUpdate| {
        let (AdamWUpdate { weight, bf16_copy, gradient, first, second, rule }, of) = (update, Buffer::of);
        let (weight, first, second, bf16_copy) = (of(weight)?, of(first)?, of(second)?, bf16_copy.map(of).transpose()?);
        expect_dtype(DType::F32, [gradient, &weight, &first, &second])?;
        expect_dtype(DType::BF16, &bf16_copy)?;
        arguments.extend(&[gradient, &weight, &first, &second, &bf16_copy.as_ref()])?;
        rule.to_f32().chunks(2).try_for_each(|pair| arguments.extend(&[&[pair[0], pair[pair.len() - 1]]]))
    };
    gpu.launch_over_pieces(ADAMW, updates, |_, _| Ok(()), |update| update.weight.elem_count(), extend)
}

pub fn sum_of_squares(gpu: &Gpu, tensors: &[Tensor]) -> Result<Tensor> {
    let buffers = tensors.iter().map(Buffer::of).collect::<Result<Vec<_>>>()?;
    expect_dtype(DType::F32, &buffers)?;
    let sums = gpu.allocate(DType::F64, buffers.iter().map(|buffer| buffer.count().div_ceil(PIECE)).sum(), 1)?;
    let start = |arguments: &mut Arguments, earlier_blocks| arguments.extend(&[&Offset(&sums, earlier_blocks)]);
    gpu.launch_over_pieces(SUM_OF_SQUARES, &buffers, start, Buffer::count, |arguments, own| arguments.extend(&[own]))?;
    total(gpu, &sums, DType::F64)
}
