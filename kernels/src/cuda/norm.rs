//! Launches of `cuda/norm.cu`.

use candle_core::{DType, Result};

use super::expect_dtype;
use super::launch::{Argument, Arguments, Gpu, block_size};
use super::linear::add_parts;
use crate::{Buffer, COMPOSED, Norm, NormExtras};

const MOST_THREADS: usize = 512;
const ROWS_PER_BLOCK: usize = 16;

/// The widest row of the kernel for this norm, if there is one. A row must fit in a block's registers.
fn capacity<'a>(gpu: &Gpu, norm: &'a Norm, given: impl IntoIterator<Item = &'a Buffer>) -> Result<Option<usize>> {
    let given: Vec<&Buffer> = given.into_iter().chain([&norm.weight]).chain(&norm.bias).collect();
    expect_dtype(norm.weight.dtype(), given.iter().copied())?;
    let (width, fields): (_, Vec<_>) = (norm.weight.width(), given.iter().map(|&buffer| buffer as _).collect());
    Ok(match width {
        ..=4096 => Some(4096),
        ..=8192 if norm.bias.is_none() && gpu.arguments(&fields)?.form(DType::F32, &[width]).is_wide() => Some(8192),
        _ => None,
    })
}

fn arguments<'a>(gpu: &'a Gpu, norm: &Norm, rows: usize, rest: &[&dyn Argument]) -> Result<Arguments<'a>> {
    let mut arguments =
        gpu.arguments(&[&norm.weight, &norm.bias.as_ref(), &norm.offset, &norm.epsilon, &rows, &norm.weight.width()])?;
    arguments.extend(rest)?;
    Ok(arguments)
}

fn launch(arguments: &Arguments, norm: &Norm, capacity: usize, pass: &str, rows: usize) -> Result<()> {
    let (kind, width) = (if norm.bias.is_some() { "layer" } else { "rms" }, norm.weight.width());
    let kernel = arguments.form(norm.weight.dtype(), &[width]).name(&format!("{kind}_norm_{capacity}{pass}"));
    let threads = block_size(width.div_ceil(capacity / MOST_THREADS), MOST_THREADS);
    arguments.launch(&kernel, [rows.div_ceil(ROWS_PER_BLOCK), 1], threads)
}

pub fn forward(gpu: &Gpu, mut input: Buffer, addend: Option<&Buffer>, norm: &Norm) -> Result<(Buffer, Buffer)> {
    let Some(capacity) = capacity(gpu, norm, addend.into_iter().chain([&input]))? else {
        return COMPOSED.norm(input, addend, norm);
    };
    let sum = if addend.is_some() { gpu.reuse(&mut input)? } else { input.clone() };
    let output = gpu.allocate_like(&input)?;
    launch(&arguments(gpu, norm, input.rows(), &[&input, &addend, &sum, &output])?, norm, capacity, "", input.rows())?;
    Ok((sum, output))
}

pub fn backward(
    gpu: &Gpu,
    input: &Buffer,
    mut gradient: Buffer,
    norm: &Norm,
    extras: NormExtras,
) -> Result<(Buffer, Option<Buffer>)> {
    let Some(capacity) = capacity(gpu, norm, extras.addend.into_iter().chain([input, &gradient]))? else {
        return COMPOSED.norm_backward(input, gradient, norm, extras);
    };
    let (NormExtras { addend, weight_sum, bias_sum, rebuild }, rows) = (extras, input.rows());
    let (result, output) = (gpu.reuse(&mut gradient)?, rebuild.then(|| gpu.allocate_like(input)).transpose()?);
    let parts = |is_wanted: bool| {
        is_wanted.then(|| gpu.allocate(DType::F32, rows.div_ceil(ROWS_PER_BLOCK), input.width())).transpose()
    };
    let (weight_parts, bias_parts) = (parts(weight_sum.is_some())?, parts(bias_sum.is_some())?);
    let fields: [&dyn Argument; 7] =
        [input, &gradient, &addend, &result, &output.as_ref(), &weight_parts.as_ref(), &bias_parts.as_ref()];
    launch(&arguments(gpu, norm, rows, &fields)?, norm, capacity, "_backward", rows)?;
    for (parts, sum) in [weight_parts.zip(weight_sum), bias_parts.zip(bias_sum)].into_iter().flatten() {
        add_parts(gpu, &parts, sum)?;
    }
    Ok((result, output))
}
