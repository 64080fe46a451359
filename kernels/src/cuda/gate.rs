//! Launches of `cuda/gate.cu`.

use candle_core::Result;

use super::launch::{Gpu, THREADS, block_size};
use super::{exclusive, expect_dtype};
use crate::{Buffer, Columns, Gate};

fn copy_columns(gpu: &Gpu, kernel: &str, [whole, picked, rest]: [&Buffer; 3], columns: &Columns) -> Result<()> {
    expect_dtype(whole.dtype(), [picked, rest])?;
    let Columns { start, run, stride, count } = *columns;
    let arguments = gpu.arguments(&[whole, picked, rest, &whole.width(), &start, &run, &stride, &count])?;
    arguments.launch_over_rows(kernel, whole.dtype(), whole.rows(), &[whole.width(), start, run, stride])
}

pub fn split(gpu: &Gpu, values: &Buffer, columns: &Columns) -> Result<[Buffer; 2]> {
    let allocate = |width| gpu.allocate(values.dtype(), values.rows(), width);
    let (picked, rest) = (allocate(columns.width())?, allocate(values.width() - columns.width())?);
    copy_columns(gpu, "split", [values, &picked, &rest], columns).map(|()| [picked, rest])
}

pub fn merge(gpu: &Gpu, [picked, rest]: [&Buffer; 2], columns: &Columns) -> Result<Buffer> {
    let whole = gpu.allocate(rest.dtype(), rest.rows(), picked.width() + rest.width())?;
    copy_columns(gpu, "merge", [&whole, picked, rest], columns).map(|()| whole)
}

/// With a `gradient`, that and the gates are replaced by the gradients of the values and of the gates.
fn launch(gpu: &Gpu, mut values: Buffer, gates: &Buffer, gradient: Option<&Buffer>, gate: Gate) -> Result<Buffer> {
    expect_dtype(values.dtype(), gradient.into_iter().chain([gates]))?;
    let (output, width) = (gpu.reuse(&mut values)?, values.width());
    let arguments = gpu.arguments(&[&values, gates, &output, &gradient, &width, &gates.width(), &(gate as u64)])?;
    let form = arguments.form(values.dtype(), &[width]);
    arguments.launch(&form.name("gate"), [values.rows(), 1], block_size(width / form.run, THREADS)).map(|()| output)
}

pub fn forward(gpu: &Gpu, values: Buffer, gates: &Buffer, gate: Gate) -> Result<Buffer> {
    launch(gpu, values, gates, None, gate)
}

pub fn backward(gpu: &Gpu, values: Buffer, gates: Buffer, gradient: Buffer, gate: Gate) -> Result<[Buffer; 3]> {
    let (gates, gradient) = (exclusive(gates)?, exclusive(gradient)?);
    launch(gpu, values, &gates, Some(&gradient), gate).map(|output| [gradient, gates, output])
}
