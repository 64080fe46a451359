//! The kernels of `kernels/cuda`, and cuBLAS, for f32 and bf16 on GPUs of compute capability 8.0 or later.
//!
//! Nothing here waits for the device, and nothing adds with atomics, so results repeat bit for bit.

mod attention;
mod convolution;
mod copies;
mod delta;
#[allow(unsafe_code)]
mod driver;
mod experts;
mod flash;
mod gate;
mod head_norm;
mod launch;
mod linear;
mod link;
mod modules;
mod norm;
mod optimizer;
mod staging;
mod timing;

use std::ops::Range;

use candle_core::cuda::WrapErr;
use candle_core::{CudaDevice, DType, Device, Result, Shape, Tensor, bail};

use self::launch::{Gpu, Offset, THREADS, block_size};
pub(crate) use self::link::Link;
use self::modules::Modules;
pub(crate) use self::staging::{is_open, reset, upload, upload_pieces};
pub(crate) use self::timing::time_launches;
use crate::{
    Activation, AdamWUpdate, Affine, Attended, Attention, Backend, Buffer, Cache, Columns, DeltaGradients, DeltaRule,
    Draw, Gate, Grouped, HeadNorm, Kernels, Mask, NONE, Norm, NormExtras, Packed, Placed, Recurred, Rotation, Routed,
    Router, Routing, Rows, Sampler, Stack, Sum, Tally,
};

/// As in `cuda/elementwise.cu`.
const ROWS_PER_THREAD: usize = 16;
/// A thread of `rotate` reads its angles once for at least this many heads, where there are as many.
const HEADS_PER_THREAD: usize = 12;

pub(crate) struct Cuda;

/// Loads the kernels and pins memory for uploads, unless the GPU is too old for them.
pub(crate) fn open(device: &CudaDevice) -> Result<()> {
    if device.cuda_stream().context().compute_capability().w()?.0 < 8 {
        return Ok(());
    }
    Modules::of(device)?;
    driver::sum_products_in_f32(device)?;
    staging::open(device)
}

/// A kernel would read any other dtype as this one.
fn expect_dtype<'a>(dtype: DType, buffers: impl IntoIterator<Item = &'a Buffer>) -> Result<()> {
    match buffers.into_iter().find(|buffer| buffer.dtype() != dtype) {
        Some(odd) => bail!("expected {dtype:?}, but got {:?}", odd.dtype()),
        None => Ok(()),
    }
}

/// The buffer, copied if anything else holds it, so that a kernel may change it.
fn exclusive(mut buffer: Buffer) -> Result<Buffer> {
    let (rows, width) = (buffer.rows(), buffer.width());
    if buffer.storage_mut().is_some() { Ok(buffer) } else { Ok(Buffer::owning(buffer.into_storage()?, rows, width)) }
}

/// The sum of f64 terms, as a scalar.
fn total(gpu: &Gpu, terms: &Buffer, dtype: DType) -> Result<Tensor> {
    let (total, kernel) = (gpu.allocate(dtype, 1, 1)?, format!("total_{}", dtype.as_str()));
    let threads = block_size(terms.count().max(1), 1024);
    gpu.arguments(&[terms, &total, &terms.count()])?.launch(&kernel, [1, 1], threads)?;
    total.into_tensor(())
}

/// Of the first `classes` columns.
fn cross_entropy(gpu: &Gpu, logits: Buffer, classes: usize, targets: &[u32]) -> Result<(Tensor, Buffer)> {
    let (targets, losses) = (gpu.upload(targets)?, gpu.allocate(DType::F64, logits.rows(), 1)?);
    let arguments = gpu.arguments(&[&logits, &targets, &losses, &classes, &logits.width()])?;
    let form = arguments.form(logits.dtype(), &[logits.width()]);
    let threads = block_size(classes.div_ceil(4 * form.run), 1024);
    arguments.launch(&form.name("cross_entropy"), [logits.rows(), 1], threads)?;
    Ok((total(gpu, &losses, DType::F32)?, logits))
}

/// Its name, and the numbers that it takes.
fn activation_kernel(activation: Activation) -> (&'static str, [f32; 2]) {
    match activation {
        Activation::Gelu => ("gelu", [0.0; 2]),
        Activation::ExactGelu => ("exact_gelu", [0.0; 2]),
        Activation::SwiGlu => ("swiglu", [0.0; 2]),
        Activation::GeGlu => ("geglu", [0.0; 2]),
        Activation::ClampedSwiGlu { alpha, limit } => ("clamped_swiglu", [alpha, limit]),
    }
}

impl Kernels for Cuda {
    fn add(&self, mut a: Buffer, b: &Buffer) -> Result<Buffer> {
        expect_dtype(a.dtype(), [b])?;
        let gpu = Gpu::of(&a.device())?;
        let (sum, width) = (gpu.reuse(&mut a)?, a.width());
        gpu.arguments(&[&a, b, &sum, &width])?.launch_over_rows("add", a.dtype(), a.rows(), &[width])?;
        Ok(sum)
    }

    fn decode(&self, words: &Buffer, packed: &Packed, dtype: DType) -> Result<Buffer> {
        packed.check(words)?;
        let (gpu, count) = (Gpu::of(&words.device())?, packed.count());
        let matrix = gpu.allocate(dtype, packed.rows, packed.width)?;
        let arguments = gpu.arguments(&[words, &Some(*packed), &matrix])?;
        let form = arguments.form(dtype, &[count]);
        arguments.launch(&form.name("decode"), [count.div_ceil(form.run * THREADS), 1], THREADS)?;
        Ok(matrix)
    }

    fn linear(&self, input: &Buffer, maps: &[Affine]) -> Result<Buffer> {
        linear::forward(&Gpu::of(&input.device())?, input, maps, 1.0)
    }

    fn add_product(&self, output: Buffer, input: &Buffer, map: &Affine) -> Result<Buffer> {
        linear::add_product(&Gpu::of(&input.device())?, output, input, map)
    }

    fn linear_backward(&self, gradient: &Buffer, maps: &[Affine]) -> Result<Buffer> {
        linear::backward(&Gpu::of(&gradient.device())?, gradient, maps, 1.0)
    }

    fn scaled_linear(&self, input: &Buffer, map: &Affine, scale: f64) -> Result<Buffer> {
        linear::forward(&Gpu::of(&input.device())?, input, std::slice::from_ref(map), scale)
    }

    fn scaled_linear_backward(&self, gradient: &Buffer, map: &Affine, scale: f64) -> Result<Buffer> {
        linear::backward(&Gpu::of(&gradient.device())?, gradient, std::slice::from_ref(map), scale)
    }

    fn add_weight_gradient(&self, input: &Buffer, gradient: &Buffer, map: &Affine, sum: &mut Sum) -> Result<()> {
        linear::add_weight_gradient(&Gpu::of(&input.device())?, input, gradient, map, sum)
    }

    fn add_column_sums(&self, values: &Buffer, columns: Range<usize>, sum: &mut Sum) -> Result<()> {
        linear::add_column_sums(&Gpu::of(&values.device())?, values, columns, sum)
    }

    fn stack(&self, stacks: &[Stack]) -> Result<Vec<Buffer>> {
        let Some(first) = stacks.first() else { return Ok(Vec::new()) };
        copies::stack(&Gpu::of(&first.blocks[0].values.device())?, stacks)
    }

    fn unstack(&self, blocks: &[Placed], sums: &mut [Sum]) -> Result<()> {
        blocks.first().map_or(Ok(()), |first| copies::unstack(&Gpu::of(&first.values.device())?, blocks, sums))
    }

    fn norm(&self, input: Buffer, addend: Option<&Buffer>, norm: &Norm) -> Result<(Buffer, Buffer)> {
        norm::forward(&Gpu::of(&input.device())?, input, addend, norm)
    }

    fn norm_backward(
        &self,
        input: &Buffer,
        gradient: Buffer,
        norm: &Norm,
        extras: NormExtras,
    ) -> Result<(Buffer, Option<Buffer>)> {
        norm::backward(&Gpu::of(&input.device())?, input, gradient, norm, extras)
    }

    fn norm_heads(&self, values: Buffer, norm: &HeadNorm) -> Result<Buffer> {
        head_norm::forward(&Gpu::of(&values.device())?, values, norm)
    }

    fn norm_heads_backward(
        &self,
        input: &Buffer,
        gradient: Buffer,
        norm: &HeadNorm,
        sum: Option<&mut Sum>,
    ) -> Result<Buffer> {
        head_norm::backward(&Gpu::of(&input.device())?, input, gradient, norm, sum)
    }

    fn activate(&self, input: &Buffer, activation: Activation) -> Result<Buffer> {
        let (gpu, width) = (Gpu::of(&input.device())?, activation.outputs(input.width()));
        let output = gpu.allocate(input.dtype(), input.rows(), width)?;
        let (kernel, numbers) = activation_kernel(activation);
        gpu.arguments(&[input, &output, &width, &numbers])?.launch_over_rows(
            kernel,
            input.dtype(),
            input.rows(),
            &[width],
        )?;
        Ok(output)
    }

    fn activate_backward(&self, input: Buffer, gradient: Buffer, activation: Activation) -> Result<(Buffer, Buffer)> {
        expect_dtype(input.dtype(), [&gradient])?;
        let (gpu, input, gradient) = (Gpu::of(&input.device())?, exclusive(input)?, exclusive(gradient)?);
        let ((kernel, numbers), width) = (activation_kernel(activation), gradient.width());
        let arguments = gpu.arguments(&[&input, &gradient, &width, &numbers])?;
        arguments.launch_over_rows(&format!("{kernel}_backward"), input.dtype(), input.rows(), &[width])?;
        Ok((input, gradient))
    }

    fn split(&self, values: &Buffer, columns: &Columns) -> Result<[Buffer; 2]> {
        gate::split(&Gpu::of(&values.device())?, values, columns)
    }

    fn merge(&self, parts: [&Buffer; 2], columns: &Columns) -> Result<Buffer> {
        gate::merge(&Gpu::of(&parts[0].device())?, parts, columns)
    }

    fn gate(&self, values: Buffer, gates: &Buffer, gate: Gate) -> Result<Buffer> {
        gate::forward(&Gpu::of(&values.device())?, values, gates, gate)
    }

    fn gate_backward(&self, values: Buffer, gates: Buffer, gradient: Buffer, gate: Gate) -> Result<[Buffer; 3]> {
        gate::backward(&Gpu::of(&values.device())?, values, gates, gradient, gate)
    }

    fn rotate(&self, values: Buffer, rotation: &Rotation, rows: &Rows) -> Result<Buffer> {
        let Rotation { heads, head_width, table, reverse } = rotation;
        expect_dtype(DType::F32, [table])?;
        let (gpu, values, half) = (Gpu::of(&values.device())?, exclusive(values)?, table.width() / 2);
        let (runs, direction) = ((heads / HEADS_PER_THREAD).max(1), if *reverse { -1f64 } else { 1f64 });
        let mut arguments = gpu.arguments(&[&values, table, rows, &values.rows(), &values.width(), heads, &half])?;
        arguments.extend(&[head_width, &heads.div_ceil(runs), &direction])?;
        let form = arguments.form(values.dtype(), &[half, *head_width, values.width()]);
        let blocks = (values.rows() * half / form.run).div_ceil(THREADS);
        arguments.launch(&form.name("rotate"), [blocks, runs], THREADS)?;
        Ok(values)
    }

    fn dropout(&self, mut values: Buffer, mask: Mask, rows: &Rows) -> Result<Buffer> {
        let (gpu, tokens, width) = (Gpu::of(&values.device())?, values.rows(), values.width());
        let output = gpu.reuse(&mut values)?;
        let arguments = gpu.arguments(&[&values, &output, rows, &Some(mask), &tokens, &width])?;
        arguments.launch_over_rows("dropout", values.dtype(), tokens.div_ceil(ROWS_PER_THREAD), &[width])?;
        Ok(output)
    }

    fn attention(
        &self,
        input: &Buffer,
        attention: &Attention,
        rows: &Rows,
        cache: Option<&mut Cache>,
    ) -> Result<Attended> {
        attention::forward(&Gpu::of(&input.device())?, input, attention, rows, cache)
    }

    fn attention_backward(
        &self,
        input: &Buffer,
        attended: &Attended,
        gradient: &Buffer,
        attention: &Attention,
        rows: &Rows,
        cache: Option<&mut Cache>,
    ) -> Result<Buffer> {
        attention::backward(&Gpu::of(&input.device())?, input, attended, gradient, attention, rows, cache)
    }

    fn add_sinks(&self, attended: Attended, sinks: &Buffer) -> Result<Attended> {
        attention::add_sinks(&Gpu::of(&sinks.device())?, attended, sinks)
    }

    fn add_sinks_gradient(&self, attended: &Attended, gradient: &Buffer, sinks: &Buffer, sum: &mut Sum) -> Result<()> {
        attention::add_sinks_gradient(&Gpu::of(&sinks.device())?, attended, gradient, sinks, sum)
    }

    fn convolve(&self, input: &Buffer, weight: &Buffer, rows: &Rows) -> Result<Buffer> {
        convolution::forward(&Gpu::of(&input.device())?, input, weight, rows)
    }

    fn convolve_backward(
        &self,
        input: &Buffer,
        gradient: Buffer,
        weight: &Buffer,
        rows: &Rows,
        sum: Option<&mut Sum>,
    ) -> Result<Buffer> {
        convolution::backward(&Gpu::of(&input.device())?, input, gradient, weight, rows, sum)
    }

    fn delta_rule(&self, input: &Buffer, rule: &DeltaRule, rows: &Rows, first: Option<&Buffer>) -> Result<Recurred> {
        delta::forward(&Gpu::of(&input.device())?, input, rule, rows, first)
    }

    fn delta_rule_backward(
        &self,
        input: &Buffer,
        states: &Buffer,
        gradient: &Buffer,
        rule: &DeltaRule,
        rows: &Rows,
        of_last: Option<&Buffer>,
    ) -> Result<DeltaGradients> {
        delta::backward(&Gpu::of(&input.device())?, input, states, gradient, rule, rows, of_last)
    }

    fn route(&self, logits: &Buffer, router: &Router, rows: &Rows) -> Result<(Routing, Tally)> {
        experts::route(&Gpu::of(&logits.device())?, logits, router, rows)
    }

    fn route_backward(&self, routing: &Routing, of_weights: &Buffer, of_tally: &Buffer, rows: &Rows) -> Result<Buffer> {
        experts::route_backward(&Gpu::of(&of_weights.device())?, routing, of_weights, of_tally, rows)
    }

    fn grouped_product(&self, onto: Option<Buffer>, input: Routed, map: &Grouped, routing: &Routing) -> Result<Buffer> {
        experts::multiply(&Gpu::of(&routing.weights.device())?, onto, input, map, routing)
    }

    fn add_grouped_gradient(&self, left: Routed, right: Routed, routing: &Routing, sum: &mut Sum) -> Result<()> {
        experts::add_gradient(&Gpu::of(&routing.weights.device())?, left, right, routing, sum)
    }

    fn collect(&self, values: &Buffer, routing: &Routing) -> Result<Buffer> {
        experts::collect(&Gpu::of(&values.device())?, values, routing)
    }

    fn gather(&self, table: &Buffer, indices: &[u32]) -> Result<Buffer> {
        let (gpu, width) = (Gpu::of(&table.device())?, table.width());
        let (output, indices) = (gpu.allocate(table.dtype(), indices.len(), width)?, gpu.upload(indices)?);
        let arguments = gpu.arguments(&[table, &output, &indices, &width])?;
        arguments.launch_over_rows("gather", table.dtype(), output.rows(), &[width])?;
        Ok(output)
    }

    fn scatter(&self, target: Buffer, indices: &[u32], values: &Buffer) -> Result<Buffer> {
        expect_dtype(target.dtype(), [values])?;
        let (gpu, target, width) = (Gpu::of(&values.device())?, exclusive(target)?, values.width());
        let indices = gpu.upload(indices)?;
        let arguments = gpu.arguments(&[values, &target, &indices, &width])?;
        arguments.launch_over_rows("scatter", values.dtype(), values.rows(), &[width])?;
        Ok(target)
    }

    /// The host sorts the tokens by their index, so that one thread adds up all that go to an element.
    fn add_to_rows(&self, values: &Buffer, indices: &[u32], sum: &mut Sum) -> Result<()> {
        let mut tokens: Vec<u32> = (0..indices.len() as u32).filter(|&token| indices[token as usize] != NONE).collect();
        tokens.sort_by_key(|&token| indices[token as usize]);
        let (mut rows, mut starts) = (Vec::new(), vec![0]);
        for run in tokens.chunk_by(|&a, &b| indices[a as usize] == indices[b as usize]) {
            starts.push(starts[rows.len()] + run.len() as u32);
            rows.push(indices[run[0] as usize]);
        }
        let (gpu, count, width) = (Gpu::of(&values.device())?, rows.len(), values.width());
        let (sum, lists) = (Buffer::of(sum.or_zeros()?)?, gpu.upload(&[rows, starts, tokens].concat())?);
        expect_dtype(DType::F32, [&sum])?;
        let arguments =
            gpu.arguments(&[values, &sum, &lists, &Offset(&lists, count), &Offset(&lists, 2 * count + 1), &width])?;
        arguments.launch_over_rows("add_to_rows", values.dtype(), count, &[width])
    }

    fn cross_entropy(&self, logits: Buffer, targets: &[u32]) -> Result<(Tensor, Buffer)> {
        let (gpu, classes) = (Gpu::of(&logits.device())?, logits.width());
        cross_entropy(&gpu, exclusive(logits)?, classes, targets)
    }

    fn linear_cross_entropy(&self, input: &Buffer, maps: &[Affine], targets: &[u32]) -> Result<(Tensor, Buffer)> {
        let gpu = Gpu::of(&input.device())?;
        cross_entropy(&gpu, linear::padded_forward(&gpu, input, maps, 1.0)?, linear::outputs(maps), targets)
    }

    fn sample(&self, logits: &Buffer, sampler: &Sampler) -> Result<Tensor> {
        let (gpu, classes) = (Gpu::of(&logits.device())?, logits.width());
        let (token, kernel) = (gpu.allocate(DType::U32, 1, 1)?, format!("sample_{}", logits.dtype().as_str()));
        let arguments =
            gpu.arguments(&[logits, &token, &classes, &sampler.key.bits(), &sampler.temperature, &sampler.reach()])?;
        arguments.launch(&kernel, [1, 1], block_size(classes, 1024))?;
        token.into_tensor(1)
    }

    fn draw(
        &self,
        Draw { key, law, offset, factor }: &Draw,
        shape: &Shape,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let (gpu, count) = (Gpu::of(device)?, shape.elem_count());
        let values = gpu.allocate(dtype, 1, count)?;
        let arguments = gpu.arguments(&[&values, &count, &key.bits(), &(*law as u64), offset, factor])?;
        arguments.launch(&format!("draw_{}", dtype.as_str()), [count.div_ceil(THREADS), 1], THREADS)?;
        values.into_tensor(shape)
    }

    fn backend(&self) -> Backend {
        Backend::Cuda
    }

    fn adamw(&self, updates: &[AdamWUpdate]) -> Result<()> {
        updates.first().map_or(Ok(()), |first| optimizer::adamw(&Gpu::of(first.weight.device())?, updates))
    }

    fn sum_of_squares(&self, tensors: &[Tensor]) -> Result<Tensor> {
        optimizer::sum_of_squares(&Gpu::of(tensors[0].device())?, tensors)
    }
}
