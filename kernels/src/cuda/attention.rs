//! Launches of `cuda/flash_attention.cu` and `cuda/simple_attention.cu`.

use candle_core::{DType, Result, bail};

use super::copies::{Placement, place};
use super::flash::Pass;
use super::launch::{Arguments, Gpu, Offset};
use super::{exclusive, expect_dtype};
use crate::{Attended, Attention, Buffer, COMPOSED, Rows};

const THREADS: usize = 128;
const WIDEST_HEAD: usize = 256;

/// What all passes on one input share.
struct Call<'a> {
    gpu: &'a Gpu,
    input: &'a Buffer,
    attention: &'a Attention,
    rows: &'a Rows,
    /// The keys and values if they are not those of the input, and their positions before its first token.
    cache: Option<(&'a Buffer, usize)>,
}

impl Call<'_> {
    fn arguments(&self, attended: &Attended) -> Result<Arguments<'_>> {
        let Self { gpu, input, attention: shape, rows, cache } = *self;
        let (keys, earlier) =
            cache.map_or((Offset(input, shape.outputs()), 0), |(all, earlier)| (Offset(all, 0), earlier));
        let mut arguments = gpu.arguments(&[input, &keys, &keys.0.width(), &earlier])?;
        arguments.extend(&[&attended.output, &attended.log_sums, rows, &shape.mask, &shape.heads, &shape.key_heads])?;
        arguments.extend(&[&shape.head_width, &shape.reach(earlier + rows.longest()), &shape.scale()])?;
        Ok(arguments)
    }

    /// Flash attention takes 16 bytes at a time.
    fn flash_width(&self, arguments: &Arguments) -> Option<usize> {
        self.attention.flash_width(self.input.dtype()).filter(|_| arguments.is_aligned())
    }

    /// `parts` blocks share each tile of keys.
    fn launch(&self, arguments: &mut Arguments, pass: Pass, parts: usize) -> Result<()> {
        let Self { gpu, attention, rows, .. } = *self;
        let heads = if pass == Pass::BackwardKeys { attention.key_heads } else { attention.heads };
        let blocks = |tile: usize| rows.longest().div_ceil(tile) * rows.count() * heads;
        if let Some(width) = self.flash_width(arguments) {
            let wanted = (width, attention.mask.is_some(), pass);
            let Some(kernel) = gpu.modules.flash.iter().find(|kernel| kernel.serves == wanted) else {
                bail!("flash attention is not built with {} for heads of {width}", pass.name());
            };
            // The widest keys and their values have a block each.
            let halves = if pass == Pass::BackwardKeys && width > 128 { 2 } else { 1 };
            arguments.shared_bytes = kernel.shared_bytes();
            return arguments.launch(&kernel.name, [blocks(kernel.own), halves * parts], THREADS);
        }
        let (widest, lanes) = match attention.head_width {
            ..=16 => (16, 4),
            17..=64 => (64, 8),
            _ => (WIDEST_HEAD, 32),
        };
        let kernel = format!("attention_{}_{widest}_{}", self.input.dtype().as_str(), pass.name());
        arguments.launch(&kernel, [blocks(THREADS / lanes), 1], THREADS)
    }

    fn forward(&self) -> Result<Attended> {
        let Self { gpu, input, attention, .. } = *self;
        let output = gpu.allocate(input.dtype(), input.rows(), attention.outputs())?;
        let attended = Attended { output, log_sums: gpu.allocate(DType::F32, input.rows(), attention.heads)? };
        self.launch(&mut self.arguments(&attended)?, Pass::Forward, 1)?;
        Ok(attended)
    }
}

pub fn forward(gpu: &Gpu, input: &Buffer, attention: &Attention, rows: &Rows) -> Result<Attended> {
    if attention.head_width > WIDEST_HEAD {
        return COMPOSED.attention(input, attention, rows);
    }
    Call { gpu, input, attention, rows, cache: None }.forward()
}

pub fn with_cache(
    gpu: &Gpu,
    input: &Buffer,
    attention: &Attention,
    rows: &Rows,
    cache: Buffer,
    earlier: usize,
) -> Result<(Buffer, Buffer)> {
    if attention.head_width > WIDEST_HEAD {
        return COMPOSED.attention_with_cache(input, attention, rows, cache, earlier);
    }
    let (cache, shift) = (exclusive(cache)?, -attention.outputs().cast_signed());
    place(gpu, &[Placement { to: &cache, row: earlier, rows: input.rows(), from: input, shift }])?;
    Ok((Call { gpu, input, attention, rows, cache: Some((&cache, earlier)) }.forward()?.output, cache))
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
    let (call, dtype, tokens) = (Call { gpu, input, attention, rows, cache: None }, input.dtype(), input.rows());
    expect_dtype(dtype, [gradient, &attended.output])?;
    let (result, means) = (gpu.allocate_like(input)?, gpu.allocate_like(&attended.log_sums)?);
    let mut arguments = call.arguments(attended)?;
    arguments.extend(&[gradient, &result, &means])?;
    let count = call.flash_width(&arguments).map_or(1, |_| attention.key_parts(dtype, tokens, rows.longest()));
    let width = attention.keys_and_values();
    let parts = (count > 1).then(|| gpu.allocate(DType::F32, count * tokens, width)).transpose()?;
    arguments.extend(&[&parts.as_ref(), &tokens])?;
    call.launch(&mut arguments, Pass::BackwardQueries, 1)?;
    call.launch(&mut arguments, Pass::BackwardKeys, count)?;
    if let Some(parts) = parts {
        let of_keys = Offset(&result, attention.outputs());
        let arguments = gpu.arguments(&[&parts, &of_keys, &count, &tokens, &width, &result.width()])?;
        arguments.launch_over_rows("add_key_parts", dtype, tokens, &[width])?;
    }
    Ok(result)
}
