//! Launches of `cuda/delta_rule.cu`.

use candle_core::{DType, Result};

use super::expect_dtype;
use super::launch::{Arguments, Gpu};
use crate::{Buffer, COMPOSED, DeltaGradients, DeltaHeads, DeltaRule, Recurred, Rows};

/// Each pass, and the KiB of shared memory that its layout there is held to.
const PASSES: [(&str, usize); 4] = [("solve", 52), ("forward", 84), ("backward_states", 84), ("backward_chunks", 96)];

/// Of a kernel of this name, if it is one of the delta rule's.
pub fn shared_bytes(kernel: &str) -> Option<usize> {
    PASSES.iter().find(|(pass, _)| kernel.starts_with("delta_") && kernel.ends_with(pass)).map(|(_, size)| size << 10)
}

/// What the kernels of one pass share.
struct Call<'a> {
    arguments: Arguments<'a>,
    shape: DeltaHeads,
    rows: &'a Rows,
    dtype: DType,
    chunk: usize,
    /// The state after the first row, or the gradient of that before it.
    left: Buffer,
    _solved: [Buffer; 2],
}

impl<'a> Call<'a> {
    /// It has launched the kernel that solves each chunk. `given` is the first state, or the gradient of the last.
    fn new(
        gpu: &'a Gpu,
        [input, states]: [&Buffer; 2],
        rule: &DeltaRule,
        rows: &'a Rows,
        given: Option<&Buffer>,
    ) -> Result<Self> {
        let (dtype, shape @ DeltaHeads { heads, key_heads, key_width, value_width }) = (input.dtype(), rule.shape);
        let chunk = shape.gpu_chunk(dtype).expect("wider keys are composed");
        expect_dtype(dtype, [states, &rule.log_rates, &rule.biases])?;
        expect_dtype(DType::F32, given)?;
        let (count, left) = (states.rows() * heads, gpu.allocate(DType::F32, heads * key_width, value_width)?);
        let solved = [gpu.allocate(dtype, count, 2 * chunk * chunk)?, gpu.allocate(DType::F32, count, chunk)?];
        let mut arguments = gpu.arguments(&[input, &rule.log_rates, &rule.biases, rows, &heads, &key_heads])?;
        arguments.extend(&[&key_width, &value_width, &solved[0], &solved[1], states, &given, &left])?;
        let mut call = Self { arguments, shape, rows, dtype, chunk, left, _solved: solved };
        call.launch("solve", call.chunks()).map(|()| call)
    }

    /// The blocks of a kernel that takes each chunk apart.
    fn chunks(&self) -> usize {
        self.rows.count() * self.rows.longest().div_ceil(self.chunk)
    }

    /// Those of one that goes along a row, with some columns of the state.
    fn strips(&self) -> usize {
        self.rows.count() * self.shape.value_width.div_ceil(self.chunk / 2)
    }

    fn launch(&mut self, pass: &str, blocks: usize) -> Result<()> {
        let widest = if self.dtype == DType::F32 && self.shape.key_width <= 32 { 32 } else { 128 };
        let kernel = format!("delta_{}_{widest}_{pass}", self.dtype.as_str());
        self.arguments.shared_bytes = shared_bytes(&kernel).expect("it is a pass");
        self.arguments.launch(&kernel, [blocks, self.shape.heads], 2 * self.chunk)
    }
}

fn converted(buffer: &Buffer, dtype: DType) -> Result<Buffer> {
    Buffer::of(&buffer.to_tensor()?.to_dtype(dtype)?)
}

/// The input and the rule in f32, if the kernels take them so and they are not.
fn widened(input: &Buffer, rule: &DeltaRule) -> Result<Option<(Buffer, DeltaRule)>> {
    if rule.shape.gpu_dtype(input.dtype()) == input.dtype() {
        return Ok(None);
    }
    let [input, log_rates, biases] = [input, &rule.log_rates, &rule.biases].map(|own| converted(own, DType::F32));
    Ok(Some((input?, DeltaRule { shape: rule.shape, log_rates: log_rates?, biases: biases? })))
}

pub fn forward(gpu: &Gpu, input: &Buffer, rule: &DeltaRule, rows: &Rows, first: Option<&Buffer>) -> Result<Recurred> {
    if let Some((wide, rule)) = widened(input, rule)? {
        let found = forward(gpu, &wide, &rule, rows, first)?;
        return Ok(Recurred { output: converted(&found.output, input.dtype())?, ..found });
    }
    let Some(chunk) = rule.shape.gpu_chunk(input.dtype()) else { return COMPOSED.delta_rule(input, rule, rows, first) };
    let states = gpu.allocate(input.dtype(), input.rows() / chunk + rows.count(), rule.shape.state())?;
    let output = gpu.allocate(input.dtype(), input.rows(), rule.shape.outputs())?;
    let mut call = Call::new(gpu, [input, &states], rule, rows, first)?;
    call.arguments.extend(&[&output])?;
    call.launch("forward", call.strips())?;
    Ok(Recurred { output, states, last: call.left })
}

pub fn backward(
    gpu: &Gpu,
    input: &Buffer,
    states: &Buffer,
    gradient: &Buffer,
    rule: &DeltaRule,
    rows: &Rows,
    of_last: Option<&Buffer>,
) -> Result<DeltaGradients> {
    let (shape, dtype, tokens) = (rule.shape, input.dtype(), input.rows());
    if let Some((wide, rule)) = widened(input, rule)? {
        let found = backward(gpu, &wide, states, &converted(gradient, DType::F32)?, &rule, rows, of_last)?;
        return Ok(DeltaGradients {
            input: converted(&found.input, dtype)?,
            log_rates: converted(&found.log_rates, dtype)?,
            ..found
        });
    }
    if shape.gpu_chunk(dtype).is_none() {
        return COMPOSED.delta_rule_backward(input, states, gradient, rule, rows, of_last);
    }
    expect_dtype(dtype, [gradient])?;
    let (of_input, of_states, width) = (gpu.allocate_like(input)?, gpu.allocate_like(states)?, 2 * shape.keys());
    let (parts, log_rates) =
        (gpu.allocate(DType::F32, shape.group() * tokens, width)?, gpu.allocate(dtype, tokens, shape.heads)?);
    let mut call = Call::new(gpu, [input, states], rule, rows, of_last)?;
    call.arguments.extend(&[gradient, &of_input, &of_states, &log_rates, &parts, &tokens])?;
    call.launch("backward_states", call.strips())?;
    call.launch("backward_chunks", call.chunks())?;
    let arguments = gpu.arguments(&[&parts, &of_input, &shape.group(), &tokens, &width, &input.width()])?;
    arguments.launch_over_rows("add_key_parts", dtype, tokens, &[width, input.width()])?;
    Ok(DeltaGradients { input: of_input, log_rates, first: call.left })
}
