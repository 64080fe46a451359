//! Prints the milliseconds of each kernel's forward and backward pass in bf16, at Llama-3.2-1B's sizes, as JSON.
//! `benches/compare.py --device cuda` puts them beside PyTorch's. The one argument is `cuda` or `cpu`.

use std::time::Instant;

use girandole::candle_core::{DType, Device, Result, Tensor, Var};
use girandole::{LaunchOptions, Transport};
use girandole_kernels::{
    Activation, AdamWRule, AdamWUpdate, Attention, Buffer, Norm, NormExtras, Rotation, Rows, Sum, fastest, prepare,
};

const TOKENS: usize = 4096;
const WIDTH: usize = 2048;
const INNER: usize = 8192;
const VOCABULARY: usize = 128_256;
const REPEATS: usize = 20;

struct Timer {
    device: Device,
    figures: serde_json::Map<String, serde_json::Value>,
}

impl Timer {
    /// `run` turns each state into the next, so that it can pass on buffers that kernels overwrite.
    fn time<S>(&mut self, name: &str, state: S, mut run: impl FnMut(S) -> Result<S>) -> Result<()> {
        let state = (0..3).try_fold(state, |state, _| run(state))?;
        self.device.synchronize()?;
        let start = Instant::now();
        (0..REPEATS).try_fold(state, |state, _| run(state))?;
        self.device.synchronize()?;
        self.figures.insert(name.into(), (start.elapsed().as_secs_f64() * 1e3 / REPEATS as f64).into());
        Ok(())
    }
}

/// It runs as a rank does, so that the device is set up as for training.
fn main() -> girandole::comm::Result<()> {
    let on_gpu = std::env::args().nth(1).is_none_or(|device| device != "cpu");
    let options = LaunchOptions::new(1).transport(if on_gpu { Transport::Nccl } else { Transport::Threads });
    girandole::launch(&options.in_process(true), |comm| Ok(time_all(comm.device())?)).map(drop)
}

fn time_all(device: &Device) -> Result<()> {
    prepare(device)?;
    let (kernels, rows) = (fastest(device, DType::BF16), Rows::new([(0, TOKENS)]));
    let random = |rows, width| Tensor::randn(0f32, 1.0, (rows, width), device);
    let new = |rows, width| Buffer::of(&random(rows, width)?.to_dtype(DType::BF16)?);
    let mut timer = Timer { device: device.clone(), figures: serde_json::Map::new() };

    for head_width in [64, 128] {
        let attention = Attention { heads: 32, key_heads: 8, head_width, window: None, mask: None };
        let (input, gradient) = (new(TOKENS, attention.inputs())?, new(TOKENS, attention.outputs())?);
        timer.time(&format!("attention {head_width}"), (), |()| {
            let attended = kernels.attention(&input, &attention, &rows)?;
            kernels.attention_backward(&input, &attended, &gradient, &attention, &rows).map(drop)
        })?;
    }
    let (norm, input) = (Norm { weight: new(1, WIDTH)?, bias: None, epsilon: 1e-5 }, new(TOKENS, WIDTH)?);
    let mut sum = Sum { like: random(1, WIDTH)?, value: None };
    timer.time("rms norm", (), |()| {
        let (input, output) = kernels.norm(input.clone(), None, &norm)?;
        let extras = NormExtras { weight_sum: Some(&mut sum), ..NormExtras::default() };
        kernels.norm_backward(&input, output, &norm, extras).map(drop)
    })?;
    let rotation = Rotation { heads: 40, table: Buffer::of(&random(TOKENS, 64)?.sin()?)?, reverse: false };
    timer.time("rotary", new(TOKENS, 40 * 64)?, |x| {
        kernels.rotate(kernels.rotate(x, &rotation, &rows)?, &rotation, &rows)
    })?;
    timer.time("swiglu", new(TOKENS, 2 * INNER)?, |input| {
        let output = kernels.activate(&input, Activation::SwiGlu)?;
        Ok(kernels.activate_backward(input, output, Activation::SwiGlu)?.0)
    })?;
    let targets: Vec<u32> = (0..1024).collect();
    timer
        .time("cross-entropy 1024", new(1024, VOCABULARY)?, |logits| Ok(kernels.cross_entropy(logits, &targets)?.1))?;

    let variable = || Var::from_tensor(&random(4 * INNER, WIDTH)?.abs()?);
    let (weight, first, second, gradient) = (variable()?, variable()?, variable()?, variable()?);
    let rule = AdamWRule { scale: 1.0, beta1: 0.9, beta2: 0.999, keep: 1.0, rate: 1e-3, unbias: 1.0, epsilon: 1e-8 };
    let (weight, first, second, gradient) = (&weight, &first, &second, Buffer::of(&gradient)?);
    let updates = [AdamWUpdate { weight, narrow: None, gradient, first, second, rule }];
    timer.time("adamw 64M", (), |()| kernels.adamw(&updates))?;
    println!("{}", serde_json::Value::Object(timer.figures));
    Ok(())
}
