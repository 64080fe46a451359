//! Linear layers: cuBLAS's products, and sums for the biases.

use std::ops::Range;

use candle_core::{DType, Result};

use super::driver::{Operand, product};
use super::launch::{ELEMENTWISE, Gpu, Offset, SUMS, THREADS};
use super::{ROWS_PER_THREAD, exclusive, expect_dtype};
use crate::{Affine, Buffer, Sum};

/// The rows that one block of `column_sums` adds up.
const ROWS_PER_PART: usize = 64;

/// A buffer from one of its columns on.
fn operand(buffer: &Buffer, column: usize, is_transposed: bool) -> Result<Operand> {
    Ok(Operand {
        address: Offset(buffer, column).address()?,
        dtype: buffer.dtype(),
        stride: buffer.width(),
        is_transposed,
    })
}

pub fn forward(gpu: &Gpu, input: &Buffer, maps: &[Affine]) -> Result<Buffer> {
    let (rows, dtype, outputs) = (input.rows(), input.dtype(), maps.last().map_or(0, |map| map.columns.end));
    let output = gpu.allocate(dtype, rows, outputs)?;
    for Affine { weight, inputs_first, bias, columns } in maps {
        expect_dtype(dtype, bias.iter().chain([weight]))?;
        if let Some(bias) = bias {
            let arguments = gpu.arguments(&[bias, &Offset(&output, columns.start), &rows, &columns.len(), &outputs])?;
            let blocks = rows.div_ceil(ROWS_PER_THREAD);
            arguments.launch_over_rows(ELEMENTWISE, "repeat_row", dtype, blocks, &[columns.len(), outputs])?;
        }
        let operands =
            [operand(input, 0, false)?, operand(weight, 0, !inputs_first)?, operand(&output, columns.start, false)?];
        product(&gpu.0, [rows, columns.len(), input.width()], operands, bias.is_some())?;
    }
    Ok(output)
}

pub fn add_product(gpu: &Gpu, output: Buffer, input: &Buffer, map: &Affine) -> Result<Buffer> {
    expect_dtype(input.dtype(), [&output, &map.weight])?;
    let output = exclusive(output)?;
    let (weight, columns) = (operand(&map.weight, 0, !map.inputs_first)?, &map.columns);
    let operands = [operand(input, 0, false)?, weight, operand(&output, columns.start, false)?];
    product(&gpu.0, [input.rows(), columns.len(), input.width()], operands, true)?;
    Ok(output)
}

pub fn backward(gpu: &Gpu, gradient: &Buffer, maps: &[Affine]) -> Result<Buffer> {
    let result = gpu.allocate(gradient.dtype(), gradient.rows(), maps[0].inputs())?;
    for (index, Affine { weight, inputs_first, columns, .. }) in maps.iter().enumerate() {
        expect_dtype(gradient.dtype(), [weight])?;
        let operands =
            [operand(gradient, columns.start, false)?, operand(weight, 0, *inputs_first)?, operand(&result, 0, false)?];
        product(&gpu.0, [result.rows(), result.width(), columns.len()], operands, index > 0)?;
    }
    Ok(result)
}

/// The product goes straight into the f32 sum, with no rounding to bf16 between.
pub fn add_weight_gradient(gpu: &Gpu, input: &Buffer, gradient: &Buffer, map: &Affine, sum: &mut Sum) -> Result<()> {
    expect_dtype(input.dtype(), [gradient])?;
    let (sum, is_first) = gpu.target(sum)?;
    let (x, dy) = (operand(input, 0, map.inputs_first)?, operand(gradient, map.columns.start, !map.inputs_first)?);
    let (left, right) = if map.inputs_first { (x, dy) } else { (dy, x) };
    product(&gpu.0, [sum.rows(), sum.width(), input.rows()], [left, right, operand(&sum, 0, false)?], !is_first)
}

pub fn add_column_sums(gpu: &Gpu, values: &Buffer, columns: Range<usize>, sum: &mut Sum) -> Result<()> {
    let (rows, width, stride) = (values.rows(), columns.len(), values.width());
    let parts = gpu.allocate(DType::F32, rows.div_ceil(ROWS_PER_PART), width)?;
    let arguments = gpu.arguments(&[&Offset(values, columns.start), &parts, &rows, &width, &stride, &ROWS_PER_PART])?;
    arguments.launch_over_rows(SUMS, "column_sums", values.dtype(), parts.rows(), &[width, stride])?;
    add_parts(gpu, &parts, sum)
}

/// Adds every row of `parts` to the sum.
pub fn add_parts(gpu: &Gpu, parts: &Buffer, sum: &mut Sum) -> Result<()> {
    let (sum, is_first) = gpu.target(sum)?;
    let arguments = gpu.arguments(&[parts, &sum, &parts.rows(), &parts.width(), &u64::from(is_first)])?;
    arguments.launch(SUMS, "add_parts", [parts.width().div_ceil(32), 1], THREADS)
}
