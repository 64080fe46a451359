//! Launches of `cuda/flash_attention.cu`, `cuda/simple_attention.cu` and `cuda/sinks.cu`.

use candle_core::{DType, Result, bail};

use super::copies::{Placement, place};
use super::flash::Pass;
use super::launch::{Arguments, Gpu, Offset};
use super::linear::add_column_sums;
use super::{exclusive, expect_dtype};
use crate::{Attended, Attention, Buffer, COMPOSED, Cache, Rows, Sum};

const THREADS: usize = 128;
const WIDEST_HEAD: usize = 256;
/// The lanes that take one query in `cuda/sinks.cu`.
const SINK_LANES: usize = 8;

/// What all passes on some rows of an input share. A slice has launches of its own, which read the cache.
struct Call<'a> {
    gpu: &'a Gpu,
    input: &'a Buffer,
    attention: &'a Attention,
    rows: &'a Rows,
    /// The first of its rows, and their number.
    own_rows: (usize, usize),
    /// The tokens of the longest of them.
    longest: usize,
    /// For a slice, the keys and values of its row, and the position of its first token.
    cached: Option<(Buffer, usize)>,
}

impl<'a> Call<'a> {
    /// One for the slice if there is a cache, and one for any whole rows.
    fn all(
        gpu: &'a Gpu,
        input: &'a Buffer,
        attention: &'a Attention,
        rows: &'a Rows,
        cache: Option<&Cache>,
    ) -> Result<Vec<Self>> {
        let call = |own_rows: (usize, usize), cached| {
            let longest = rows.spans().skip(own_rows.0).take(own_rows.1).map(|(_, tokens)| tokens.len()).max()?;
            Some(Self { gpu, input, attention, rows, own_rows, longest, cached })
        };
        let cached = cache.map(|cache| Buffer::of(&cache.keys_and_values)).transpose()?;
        let slices = usize::from(cached.is_some());
        let slice = call((0, slices), cached.map(|all| (all, rows.first_positions().start)));
        Ok(slice.into_iter().chain(call((slices, rows.count() - slices), None)).collect())
    }

    fn earlier(&self) -> usize {
        self.cached.as_ref().map_or(0, |(_, earlier)| *earlier)
    }

    fn arguments(&self, attended: &Attended) -> Result<Arguments<'_>> {
        let Self { gpu, input, attention: shape, rows, own_rows, .. } = *self;
        let keys = self.cached.as_ref().map_or(Offset(input, shape.outputs()), |(all, _)| Offset(all, 0));
        let mut arguments = gpu.arguments(&[input, &keys, &keys.0.width(), &self.earlier()])?;
        arguments.extend(&[&attended.output, &attended.log_sums, rows, &own_rows.0, &own_rows.1])?;
        arguments.extend(&[&shape.mask, &shape.heads, &shape.key_heads, &shape.head_width])?;
        arguments.extend(&[&shape.reach(self.earlier() + self.longest), &shape.scale()])?;
        Ok(arguments)
    }

    /// Flash attention takes 16 bytes at a time.
    fn flash_width(&self, arguments: &Arguments) -> Option<usize> {
        self.attention.flash_width(self.input.dtype()).filter(|_| arguments.is_aligned())
    }

    /// `parts` blocks share each tile of keys.
    fn launch(&self, arguments: &mut Arguments, pass: Pass, parts: usize) -> Result<()> {
        let Self { gpu, attention, own_rows, longest, .. } = *self;
        let (heads, positions) = match pass {
            Pass::BackwardKeys => (attention.key_heads, self.earlier() + longest),
            _ => (attention.heads, longest),
        };
        let blocks = |tile: usize| positions.div_ceil(tile) * own_rows.1 * heads;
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

    /// `results` are the input's gradient and the means. A slice adds to the `sums` of its cache.
    fn backward(
        &self,
        attended: &Attended,
        gradient: &Buffer,
        results: [&Buffer; 2],
        sums: Option<Buffer>,
    ) -> Result<()> {
        let Self { gpu, input, attention, rows, own_rows, longest, .. } = *self;
        let (dtype, tokens, width) = (input.dtype(), input.rows(), attention.keys_and_values());
        let mut arguments = self.arguments(attended)?;
        arguments.extend(&[gradient, results[0], results[1]])?;
        let is_slice = sums.is_some();
        let in_parts = self.flash_width(&arguments).filter(|_| !is_slice);
        let count = in_parts.map_or(1, |_| attention.key_parts(dtype, tokens, longest));
        let parts = (count > 1).then(|| gpu.allocate(DType::F32, count * tokens, width)).transpose()?.or(sums);
        arguments.extend(&[&parts.as_ref(), &tokens, &u64::from(is_slice)])?;
        self.launch(&mut arguments, Pass::BackwardQueries, 1)?;
        self.launch(&mut arguments, Pass::BackwardKeys, count)?;
        let Some(parts) = parts else { return Ok(()) };
        let first_token = own_rows.0 * rows.first_positions().len();
        let own_parts = Offset(&parts, (self.earlier() + first_token) * width);
        let of_keys = Offset(results[0], first_token * input.width() + attention.outputs());
        let arguments = gpu.arguments(&[&own_parts, &of_keys, &count, &tokens, &width, &input.width()])?;
        let own_tokens = if is_slice { longest } else { tokens - first_token };
        arguments.launch_over_rows("add_key_parts", dtype, own_tokens, &[width, input.width()])
    }
}

pub fn forward(
    gpu: &Gpu,
    input: &Buffer,
    attention: &Attention,
    rows: &Rows,
    cache: Option<&mut Cache>,
) -> Result<Attended> {
    if attention.head_width > WIDEST_HEAD {
        return COMPOSED.attention(input, attention, rows, cache);
    }
    let output = gpu.allocate(input.dtype(), input.rows(), attention.outputs())?;
    let attended = Attended { output, log_sums: gpu.allocate(DType::F32, input.rows(), attention.heads)? };
    for call in Call::all(gpu, input, attention, rows, cache.as_deref())? {
        if let Some((to, earlier)) = &call.cached {
            let shift = -attention.outputs().cast_signed();
            place(gpu, &[Placement { to, row: *earlier, rows: call.longest, from: input, shift }])?;
        }
        call.launch(&mut call.arguments(&attended)?, Pass::Forward, 1)?;
    }
    Ok(attended)
}

pub fn backward(
    gpu: &Gpu,
    input: &Buffer,
    attended: &Attended,
    gradient: &Buffer,
    attention: &Attention,
    rows: &Rows,
    mut cache: Option<&mut Cache>,
) -> Result<Buffer> {
    if attention.head_width > WIDEST_HEAD {
        return COMPOSED.attention_backward(input, attended, gradient, attention, rows, cache);
    }
    expect_dtype(input.dtype(), [gradient, &attended.output])?;
    let (result, means) = (gpu.allocate_like(input)?, gpu.allocate_like(&attended.log_sums)?);
    let mut sums = cache.as_mut().map(|cache| Buffer::of(&cache.gradients()?)).transpose()?;
    for call in Call::all(gpu, input, attention, rows, cache.as_deref())? {
        call.backward(attended, gradient, [&result, &means], sums.take())?;
    }
    Ok(result)
}

/// With a `gradient`, it writes each query's term of its sink's gradient. With none, it changes `attended`.
fn launch_sinks(gpu: &Gpu, attended: &Attended, sinks: &Buffer, gradient: Option<[&Buffer; 2]>) -> Result<()> {
    let (Attended { output, log_sums }, heads) = (attended, sinks.width());
    expect_dtype(output.dtype(), gradient.iter().map(|[own, _]| *own).chain([sinks]))?;
    let mut arguments =
        gpu.arguments(&[output, log_sums, sinks, &log_sums.count(), &heads, &(output.width() / heads)])?;
    arguments.extend(&[&gradient.map(|own| own[0]), &gradient.map(|own| own[1])])?;
    let kernel = arguments.form(output.dtype(), &[output.width() / heads]).name("sinks");
    arguments.launch(&kernel, [log_sums.count().div_ceil(THREADS / SINK_LANES), 1], THREADS)
}

pub fn add_sinks(gpu: &Gpu, Attended { output, log_sums }: Attended, sinks: &Buffer) -> Result<Attended> {
    let attended = Attended { output: exclusive(output)?, log_sums: exclusive(log_sums)? };
    launch_sinks(gpu, &attended, sinks, None).map(|()| attended)
}

pub fn add_sinks_gradient(
    gpu: &Gpu,
    attended: &Attended,
    gradient: &Buffer,
    sinks: &Buffer,
    sum: &mut Sum,
) -> Result<()> {
    let terms = gpu.allocate_like(&attended.log_sums)?;
    launch_sinks(gpu, attended, sinks, Some([gradient, &terms]))?;
    add_column_sums(gpu, &terms, 0..terms.width(), sum)
}
