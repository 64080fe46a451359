//! Launches of `cuda/convolution.cu`.

use candle_core::{DType, Result};

use super::launch::Gpu;
use super::linear::add_parts;
use super::{exclusive, expect_dtype};
use crate::{Buffer, COMPOSED, Rows, Sum};

const MOST_TAPS: usize = 4;
const ROWS_PER_THREAD: usize = 32;

fn launch(
    gpu: &Gpu,
    kernel: &str,
    [input, output, weight]: [&Buffer; 3],
    rows: &Rows,
    parts: Option<&Buffer>,
) -> Result<()> {
    expect_dtype(input.dtype(), [output, weight])?;
    let (tokens, width, channels) = (input.rows(), input.width(), weight.rows());
    let arguments =
        gpu.arguments(&[input, output, weight, rows, &tokens, &width, &channels, &weight.width(), &parts])?;
    arguments.launch_over_rows(kernel, input.dtype(), tokens.div_ceil(ROWS_PER_THREAD), &[width, channels])
}

pub fn forward(gpu: &Gpu, input: &Buffer, weight: &Buffer, rows: &Rows) -> Result<Buffer> {
    if weight.width() > MOST_TAPS {
        return COMPOSED.convolve(input, weight, rows);
    }
    let output = gpu.allocate_like(input)?;
    launch(gpu, "convolve", [input, &output, weight], rows, None).map(|()| output)
}

pub fn backward(
    gpu: &Gpu,
    input: &Buffer,
    gradient: Buffer,
    weight: &Buffer,
    rows: &Rows,
    sum: Option<&mut Sum>,
) -> Result<Buffer> {
    if weight.width() > MOST_TAPS {
        return COMPOSED.convolve_backward(input, gradient, weight, rows, sum);
    }
    let (gradient, blocks) = (exclusive(gradient)?, input.rows().div_ceil(ROWS_PER_THREAD));
    let parts = sum.is_some().then(|| gpu.allocate(DType::F32, blocks, weight.count())).transpose()?;
    launch(gpu, "convolve_slopes", [input, &gradient, weight], rows, parts.as_ref())?;
    parts.zip(sum).map_or(Ok(()), |(parts, sum)| add_parts(gpu, &parts, sum))?;
    let result = gpu.allocate_like(input)?;
    launch(gpu, "convolve_transposed", [&gradient, &result, weight], rows, None).map(|()| result)
}
