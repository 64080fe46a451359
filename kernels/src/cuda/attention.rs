//! Launches of `cuda/flash_attention.cu` and `cuda/simple_attention.cu`.

use candle_core::{DType, Result};

use super::expect_dtype;
use super::launch::{Arguments, FLASH_ATTENTION, Gpu, SIMPLE_ATTENTION};
use crate::{Attended, Attention, Buffer, COMPOSED, Rows};

const THREADS: usize = 128;
const WIDEST_HEAD: usize = 256;

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Forward,
    BackwardQueries,
    BackwardKeys,
}

/// A flash kernel's `64 * M` and `STEP`: the positions that a block holds, and those that pass it at a time.
const fn flash_tiles(width: usize, pass: Pass, has_dropout: bool) -> (usize, usize) {
    match (width, pass) {
        (64, Pass::Forward) if !has_dropout => (128, 64),
        (64, Pass::Forward | Pass::BackwardQueries) => (128, 32),
        (64, Pass::BackwardKeys) | (_, Pass::Forward) => (64, 64),
        _ => (64, 32),
    }
}

/// What `Layout` takes.
fn flash_shared_bytes(width: usize, pass: Pass, (own, step): (usize, usize)) -> usize {
    let vectors = (if pass == Pass::Forward { own } else { 2 * own }) + 4 * step;
    2 * width * vectors + if pass == Pass::BackwardKeys { 4 * step * size_of::<f32>() } else { 0 }
}

fn arguments<'a>(
    gpu: &'a Gpu,
    input: &Buffer,
    attended: &Attended,
    shape: &Attention,
    rows: &Rows,
) -> Result<Arguments<'a>> {
    let mut arguments = gpu.arguments(&[input, &attended.output, &attended.log_sums, rows, &shape.mask])?;
    arguments.extend(&[
        &shape.heads,
        &shape.key_heads,
        &shape.head_width,
        &shape.reach(rows.longest()),
        &shape.scale(),
    ])?;
    Ok(arguments)
}

fn launch(arguments: &mut Arguments, dtype: DType, attention: &Attention, rows: &Rows, pass: Pass) -> Result<()> {
    let (suffix, heads) = match pass {
        Pass::Forward => ("", attention.heads),
        Pass::BackwardQueries => ("_backward_queries", attention.heads),
        Pass::BackwardKeys => ("_backward_keys", attention.key_heads),
    };
    let grid = |tile: usize| [rows.longest().div_ceil(tile) * rows.count() * heads, 1];
    let width = attention.head_width;
    if dtype == DType::BF16 && width <= 128 && width.is_multiple_of(8) && arguments.is_aligned() {
        let (width, dropout) = (width.next_multiple_of(64), if attention.mask.is_some() { "_dropout" } else { "" });
        let tiles = flash_tiles(width, pass, attention.mask.is_some());
        arguments.shared_bytes = flash_shared_bytes(width, pass, tiles);
        let kernel = format!("flash_{width}{dropout}{suffix}");
        return arguments.launch(FLASH_ATTENTION, &kernel, grid(tiles.0), THREADS);
    }
    let (widest, lanes) = match width {
        ..=16 => (16, 4),
        17..=64 => (64, 8),
        _ => (WIDEST_HEAD, 32),
    };
    let kernel = format!("attention_{}_{widest}{suffix}", dtype.as_str());
    arguments.launch(SIMPLE_ATTENTION, &kernel, grid(THREADS / lanes), THREADS)
}

pub fn forward(gpu: &Gpu, input: &Buffer, attention: &Attention, rows: &Rows) -> Result<Attended> {
    if attention.head_width > WIDEST_HEAD {
        return COMPOSED.attention(input, attention, rows);
    }
    let output = gpu.allocate(input.dtype(), input.rows(), attention.outputs())?;
    let attended = Attended { output, log_sums: gpu.allocate(DType::F32, input.rows(), attention.heads)? };
    launch(&mut arguments(gpu, input, &attended, attention, rows)?, input.dtype(), attention, rows, Pass::Forward)?;
    Ok(attended)
}

pub fn backward(
    gpu: &Gpu,
    input: &Buffer,
    attended: &Attended,
    gradient: &Buffer,
    attention: &Attention,
    rows: &Rows,
) -> Result<Buffer> {
    if attention.head_width > WIDEST_HEAD {
        return COMPOSED.attention_backward(input, attended, gradient, attention, rows);
    }
    expect_dtype(input.dtype(), [gradient, &attended.output])?;
    let (result, means) = (gpu.allocate_like(input)?, gpu.allocate_like(&attended.log_sums)?);
    let mut arguments = arguments(gpu, input, attended, attention, rows)?;
    arguments.extend(&[gradient, &result, &means])?;
    for pass in [Pass::BackwardQueries, Pass::BackwardKeys] {
        launch(&mut arguments, input.dtype(), attention, rows, pass)?;
    }
    Ok(result)
}
