//! Launches of `cuda/head_norm.cu`.

use candle_core::{DType, Result};

use super::launch::{Gpu, Offset, THREADS};
use super::linear::add_parts;
use super::{exclusive, expect_dtype};
use crate::{Buffer, COMPOSED, HeadNorm, Sum};

const WIDEST_HEAD: usize = 256;
const HEADS_PER_BLOCK: usize = 256;

fn blocks(values: &Buffer, norm: &HeadNorm) -> usize {
    (values.rows() * norm.heads()).div_ceil(HEADS_PER_BLOCK)
}

fn launch(
    gpu: &Gpu,
    kernel: &str,
    [input, values]: [&Buffer; 2],
    norm: &HeadNorm,
    parts: Option<&Buffer>,
) -> Result<()> {
    expect_dtype(values.dtype(), [input, &norm.weight])?;
    let (first, width, stride) = (norm.columns.start, norm.weight.width(), values.width());
    let mut arguments = gpu.arguments(&[&Offset(input, first), &Offset(values, first), &norm.weight, &norm.offset])?;
    arguments.extend(&[&norm.epsilon, &values.rows(), &stride, &norm.heads(), &width, &parts])?;
    let kernel = arguments
        .form(values.dtype(), &[width, stride])
        .name(&format!("{kernel}_{}", width.next_power_of_two().max(128)));
    arguments.launch(&kernel, [blocks(values, norm), 1], THREADS)
}

pub fn forward(gpu: &Gpu, values: Buffer, norm: &HeadNorm) -> Result<Buffer> {
    if norm.weight.width() > WIDEST_HEAD {
        return COMPOSED.norm_heads(values, norm);
    }
    let values = exclusive(values)?;
    launch(gpu, "head_norm", [&values, &values], norm, None).map(|()| values)
}

pub fn backward(gpu: &Gpu, input: &Buffer, gradient: Buffer, norm: &HeadNorm, sum: Option<&mut Sum>) -> Result<Buffer> {
    if norm.weight.width() > WIDEST_HEAD {
        return COMPOSED.norm_heads_backward(input, gradient, norm, sum);
    }
    let gradient = exclusive(gradient)?;
    let parts =
        sum.is_some().then(|| gpu.allocate(DType::F32, blocks(input, norm), norm.weight.width())).transpose()?;
    launch(gpu, "head_norm_backward", [input, &gradient], norm, parts.as_ref())?;
    parts.zip(sum).map_or(Ok(()), |(parts, sum)| add_parts(gpu, &parts, sum))?;
    Ok(gradient)
}
