//! Linear layers: cuBLAS's products, and sums for the biases.

use std::ops::Range;

use candle_core::{DType, Result};

use super::copies::{Placement, place};
use super::driver::{self, Operand};
use super::launch::{Gpu, Offset, THREADS};
use super::timing::timed;
use super::{ROWS_PER_THREAD, exclusive, expect_dtype};
use crate::workspace::ALIGNMENT;
use crate::{Affine, Buffer, Sum};

/// The rows that one block of `column_sums` adds up.
const ROWS_PER_PART: usize = 64;

/// A buffer from one of its elements on.
fn operand(buffer: &Buffer, start: usize, is_transposed: bool) -> Result<Operand> {
    Ok(Operand {
        address: Offset(buffer, start).address()?,
        dtype: buffer.dtype(),
        stride: buffer.width(),
        is_transposed,
    })
}

fn product(gpu: &Gpu, sizes: [usize; 3], operands: [Operand; 3], scale: f64, adds: bool) -> Result<()> {
    timed(&gpu.device, "product", || driver::product(&gpu.device, sizes, operands, scale as f32, adds))
}

/// Some of a map's outputs, which one product computes.
struct Run {
    /// Their first column in the layer's output.
    column: usize,
    outputs: usize,
    /// Where their weights start.
    start: usize,
}

/// cuBLAS's fast kernels want aligned sizes as well as strides. So where the rows of `outputs` are padded, the few
/// outputs of a map that are left over get a product of their own.
fn runs(map: &Affine, outputs: &Buffer) -> impl Iterator<Item = Run> + use<> {
    let (all, is_padded) = (map.columns.len(), outputs.width().is_multiple_of(ALIGNMENT));
    let first = if is_padded && !map.inputs_first { all - all % ALIGNMENT } else { all };
    let run = |outputs: Range<usize>| Run {
        column: map.columns.start + outputs.start,
        outputs: outputs.len(),
        start: outputs.start * map.inputs(),
    };
    [0..first, first..all].map(run).into_iter().filter(|run| run.outputs > 0)
}

/// Writes a map's product, times `scale`, to its columns of `output`, or adds it to them.
fn apply(gpu: &Gpu, output: &Buffer, input: &Buffer, map: &Affine, scale: f64, adds: bool) -> Result<()> {
    expect_dtype(input.dtype(), [output, &map.weight])?;
    runs(map, output).try_for_each(|Run { column, outputs, start }| {
        let operands = [
            operand(input, 0, false)?,
            operand(&map.weight, start, !map.inputs_first)?,
            operand(output, column, false)?,
        ];
        product(gpu, [input.rows(), outputs, input.width()], operands, scale, adds)
    })
}

pub fn outputs(maps: &[Affine]) -> usize {
    maps.last().map_or(0, |map| map.columns.end)
}

/// The outputs, in rows that are padded to be aligned. The padding is left as it was.
pub fn padded_forward(gpu: &Gpu, input: &Buffer, maps: &[Affine], scale: f64) -> Result<Buffer> {
    let (rows, dtype, stride) = (input.rows(), input.dtype(), outputs(maps).next_multiple_of(ALIGNMENT));
    let output = gpu.allocate(dtype, rows, stride)?;
    for map @ Affine { bias, columns, .. } in maps {
        if let Some(bias) = bias {
            expect_dtype(dtype, [bias])?;
            let arguments = gpu.arguments(&[bias, &Offset(&output, columns.start), &rows, &columns.len(), &stride])?;
            arguments.launch_over_rows("repeat_row", dtype, rows.div_ceil(ROWS_PER_THREAD), &[columns.len()])?;
        }
        apply(gpu, &output, input, map, scale, bias.is_some())?;
    }
    Ok(output)
}

pub fn forward(gpu: &Gpu, input: &Buffer, maps: &[Affine], scale: f64) -> Result<Buffer> {
    let padded = padded_forward(gpu, input, maps, scale)?;
    if padded.width() == outputs(maps) {
        return Ok(padded);
    }
    let output = gpu.allocate(input.dtype(), input.rows(), outputs(maps))?;
    place(gpu, &[Placement { to: &output, row: 0, rows: input.rows(), from: &padded, shift: 0 }])?;
    Ok(output)
}

pub fn add_product(gpu: &Gpu, output: Buffer, input: &Buffer, map: &Affine) -> Result<Buffer> {
    let output = exclusive(output)?;
    apply(gpu, &output, input, map, 1.0, true).map(|()| output)
}

pub fn backward(gpu: &Gpu, gradient: &Buffer, maps: &[Affine], scale: f64) -> Result<Buffer> {
    expect_dtype(gradient.dtype(), maps.iter().map(|map| &map.weight))?;
    let result = gpu.allocate(gradient.dtype(), gradient.rows(), maps[0].inputs())?;
    let all = maps.iter().flat_map(|map| runs(map, gradient).map(move |run| (map, run)));
    for (index, (map, Run { column, outputs, start })) in all.enumerate() {
        let operands = [
            operand(gradient, column, false)?,
            operand(&map.weight, start, map.inputs_first)?,
            operand(&result, 0, false)?,
        ];
        product(gpu, [result.rows(), result.width(), outputs], operands, scale, index > 0)?;
    }
    Ok(result)
}

/// The product goes straight into the f32 sum, with no rounding to bf16 between.
pub fn add_weight_gradient(gpu: &Gpu, input: &Buffer, gradient: &Buffer, map: &Affine, sum: &mut Sum) -> Result<()> {
    expect_dtype(input.dtype(), [gradient])?;
    let ((sum, is_first), (tokens, inputs)) = (gpu.target(sum)?, (input.rows(), input.width()));
    runs(map, gradient).try_for_each(|Run { column, outputs, start }| {
        let (x, dy) = (operand(input, 0, map.inputs_first)?, operand(gradient, column, !map.inputs_first)?);
        let (sizes, left, right) =
            if map.inputs_first { ([inputs, outputs, tokens], x, dy) } else { ([outputs, inputs, tokens], dy, x) };
        product(gpu, sizes, [left, right, operand(&sum, start, false)?], 1.0, !is_first)
    })
}

pub fn add_column_sums(gpu: &Gpu, values: &Buffer, columns: Range<usize>, sum: &mut Sum) -> Result<()> {
    let (rows, width, stride) = (values.rows(), columns.len(), values.width());
    let parts = gpu.allocate(DType::F32, rows.div_ceil(ROWS_PER_PART), width)?;
    let arguments = gpu.arguments(&[&Offset(values, columns.start), &parts, &rows, &width, &stride, &ROWS_PER_PART])?;
    arguments.launch_over_rows("column_sums", values.dtype(), parts.rows(), &[width, stride])?;
    add_parts(gpu, &parts, sum)
}

/// Adds every row of `parts` to the sum.
pub fn add_parts(gpu: &Gpu, parts: &Buffer, sum: &mut Sum) -> Result<()> {
    let (sum, is_first) = gpu.target(sum)?;
    let arguments = gpu.arguments(&[parts, &sum, &parts.rows(), &parts.width(), &u64::from(is_first)])?;
    arguments.launch("add_parts", [parts.width().div_ceil(32), 1], THREADS)
}
