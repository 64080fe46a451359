//! Runs one kernel's passes in bf16, and prints the milliseconds of each launch as JSON. `tests/gpu/kernel_checks.py` has the
//! cases, and puts times and values beside PyTorch's.
//!
//! ```text
//! time_kernels cuda|cpu '{"kernel": "norm", "tokens": 4096, "width": 2048}' [FILE.safetensors]
//! ```
//!
//! The file gets the inputs and the results.

use std::collections::HashMap;

use girandole::candle_core::{DType, Device, Result, Tensor, Var, bail, safetensors};
use girandole::{LaunchOptions, Transport};
use girandole_kernels::{
    Activation, AdamWRule, AdamWUpdate, Affine, Attention, Buffer, COMPOSED, Cache, DeltaHeads, DeltaRule, Draw,
    Grouped, Kernels, Key, Law, Norm, NormExtras, Packed, Rotation, Routed, Router, Rows, Sum, fastest, prepare,
    time_launches,
};
use serde_json::Value;

struct Bench {
    case: Value,
    device: Device,
    kernels: &'static dyn Kernels,
    tensors: HashMap<&'static str, Tensor>,
}

/// It runs as a rank does, so that the device is set up as for training.
fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [device, case, file @ ..] = &arguments[..] else { return Err("give a device and a case".into()) };
    let options = LaunchOptions::new(1).transport(if device == "cpu" { Transport::Threads } else { Transport::Nccl });
    girandole::launch(&options.in_process(true), |comm| {
        let mut bench = Bench::new(serde_json::from_str(case)?, comm.device())?;
        bench.run()?;
        file.iter().try_for_each(|file| safetensors::save(&bench.tensors, file))?;
        println!("{}", bench.time()?);
        Ok(())
    })?;
    Ok(())
}

impl Bench {
    fn new(case: Value, device: &Device) -> Result<Self> {
        prepare(device)?;
        Ok(Self { case, device: device.clone(), kernels: fastest(device, DType::BF16), tensors: HashMap::new() })
    }

    /// One of the case's numbers, or 0.
    fn size(&self, name: &str) -> usize {
        self.case[name].as_u64().unwrap_or(0) as usize
    }

    fn normal(&self, name: &str, shape: (usize, usize), factor: f64, dtype: DType) -> Result<Tensor> {
        let draw = Draw { key: Key::new(0).with_text(name), law: Law::Normal, offset: 0.0, factor };
        self.kernels.draw(&draw, &shape.into(), dtype, &self.device)
    }

    /// It is drawn the first time.
    fn input_as(&mut self, name: &'static str, shape: (usize, usize), factor: f64, dtype: DType) -> Result<Buffer> {
        if !self.tensors.contains_key(name) {
            self.tensors.insert(name, self.normal(name, shape, factor, dtype)?);
        }
        Buffer::of(&self.tensors[name])
    }

    /// A row for each token.
    fn input(&mut self, name: &'static str, width: usize) -> Result<Buffer> {
        self.input_as(name, (self.size("tokens"), width), 1.0, DType::BF16)
    }

    /// A map that keeps the size of its input's elements.
    fn map(&mut self) -> Result<Affine> {
        let (inputs, outputs) = (self.size("width"), self.size("outputs"));
        let weight = self.input_as("weight", (outputs, inputs), (inputs as f64).powf(-0.5), DType::BF16)?;
        Ok(Affine::of_weight(weight, false, 0..outputs))
    }

    fn empty_sum(&self, rows: usize, width: usize) -> Result<Sum> {
        Ok(Sum { like: Tensor::zeros((), DType::F32, &self.device)?.broadcast_as((rows, width))?, value: None })
    }

    fn keep<const N: usize>(&mut self, results: [(&'static str, Buffer); N]) -> Result<()> {
        for (name, result) in results {
            let shape = (result.rows(), result.width());
            self.tensors.insert(name, result.into_tensor(shape)?);
        }
        Ok(())
    }

    /// Attention's output and its input's gradient, for one row in slices of this length.
    fn in_slices(&self, [x, dy]: [&Buffer; 2], attention: &Attention, length: usize) -> Result<[Buffer; 2]> {
        let (mut cache, mut slices, mut gradients) = (Cache::new(x.rows(), attention, x)?, Vec::new(), Vec::new());
        for start in (0..x.rows()).step_by(length) {
            let rows = Rows::after(start, [(0, length.min(x.rows() - start))]);
            let part = |all: &Buffer| Buffer::of(&all.to_tensor()?.narrow(0, start, rows.tokens())?);
            let (x, dy) = (part(x)?, part(dy)?);
            slices.push((self.kernels.attention(&x, attention, &rows, Some(&mut cache))?, x, dy, rows));
        }
        for (attended, x, dy, rows) in slices.iter().rev() {
            gradients.insert(0, self.kernels.attention_backward(x, attended, dy, attention, rows, Some(&mut cache))?);
        }
        let join = |parts: Vec<Buffer>| {
            Buffer::of(&Tensor::cat(&parts.iter().map(Buffer::to_tensor).collect::<Result<Vec<_>>>()?, 0)?)
        };
        Ok([join(slices.into_iter().map(|(attended, ..)| attended.output).collect())?, join(gradients)?])
    }

    fn run(&mut self) -> Result<()> {
        let (kernels, tokens, width) = (self.kernels, self.size("tokens"), self.size("width"));
        let length = if self.size("length") > 0 { self.size("length") } else { tokens };
        let rows = Rows::new((0..tokens).step_by(length).map(|start| (start, length.min(tokens - start))));
        match self.case["kernel"].clone().as_str().unwrap_or_default() {
            "attention" => {
                let (heads, key_heads) = (self.size("heads"), self.size("key_heads"));
                let window = Some(self.size("window")).filter(|&window| window > 0);
                let attention = Attention { heads, key_heads, head_width: width, window, mask: None };
                let (x, dy) = (self.input("x", attention.inputs())?, self.input("dy", attention.outputs())?);
                let [y, dx] = match self.size("slice") {
                    0 => {
                        let attended = kernels.attention(&x, &attention, &rows, None)?;
                        let dx = kernels.attention_backward(&x, &attended, &dy, &attention, &rows, None)?;
                        [attended.output, dx]
                    }
                    length => self.in_slices([&x, &dy], &attention, length)?,
                };
                self.keep([("y", y), ("dx", dx)])
            }
            kernel @ ("linear" | "head") => {
                let (x, maps, outputs) = (self.input("x", width)?, [self.map()?], self.size("outputs"));
                let (y, dy) = if kernel == "head" {
                    let targets: Vec<u32> =
                        (0..tokens).map(|token| (outputs - 1 - token * 7 % outputs) as u32).collect();
                    let (loss, slopes) = kernels.linear_cross_entropy(&x, &maps, &targets)?;
                    (Buffer::of(&loss)?, slopes)
                } else {
                    (kernels.linear(&x, &maps)?, self.input("dy", outputs)?)
                };
                let (dx, mut sum) = (kernels.linear_backward(&dy, &maps)?, self.empty_sum(outputs, width)?);
                kernels.add_weight_gradient(&x, &dy, &maps[0], &mut sum)?;
                self.keep([("y", y), ("dx", dx), ("dweight", Buffer::of(sum.or_zeros()?)?)])
            }
            "decode" => {
                let (packed, x) = (
                    Packed { rows: tokens, width, is_nested: true, block: Packed::NF4_BLOCK },
                    self.input("x", width)?,
                );
                if !self.tensors.contains_key("words") {
                    let words = packed.quantize(&x.to_tensor()?)?;
                    let on_host = COMPOSED.decode(&Buffer::of(&words)?, &packed, DType::BF16)?.to_tensor()?;
                    self.tensors.extend([("words", words.to_device(&self.device)?), ("weight", on_host)]);
                }
                self.keep([("y", kernels.decode(&Buffer::of(&self.tensors["words"])?, &packed, DType::BF16)?)])
            }
            "norm" => {
                let weight = self.input_as("weight", (1, width), 1.0, DType::BF16)?;
                let norm = Norm { weight, bias: None, offset: 0.0, epsilon: 1e-5 };
                let ((x, y), mut sum) =
                    (kernels.norm(self.input("x", width)?, None, &norm)?, self.empty_sum(1, width)?);
                let extras = NormExtras { weight_sum: Some(&mut sum), ..NormExtras::default() };
                let (dx, _) = kernels.norm_backward(&x, self.input("dy", width)?, &norm, extras)?;
                self.keep([("y", y), ("dx", dx), ("dweight", Buffer::of(sum.or_zeros()?)?)])
            }
            "rotary" => {
                let (heads, table) = (self.size("heads"), self.input_as("table", (tokens, width), 1.0, DType::F32)?);
                let rotation = Rotation { heads, head_width: width, table, reverse: false };
                let y = kernels.rotate(self.input("x", heads * width)?, &rotation, &rows)?;
                let dx =
                    kernels.rotate(self.input("dy", heads * width)?, &Rotation { reverse: true, ..rotation }, &rows)?;
                self.keep([("y", y), ("dx", dx)])
            }
            "swiglu" => {
                let (x, dy) = (self.input("x", 2 * width)?, self.input("dy", width)?);
                let y = kernels.activate(&x, Activation::SwiGlu)?;
                self.keep([("y", y), ("dx", kernels.activate_backward(x, dy, Activation::SwiGlu)?.0)])
            }
            "experts" => self.experts(&rows),
            "delta" => self.delta_rule(&rows),
            "adamw" => self.update((tokens, width)),
            other => bail!("there is no kernel `{other}`"),
        }
    }

    /// Routing, and one grouped map with its gradients. A slot's rows are in the order of the experts, and then the tokens.
    fn experts(&mut self, rows: &Rows) -> Result<()> {
        let (kernels, [experts, chosen, inputs, outputs]) =
            (self.kernels, ["experts", "chosen", "width", "outputs"].map(|name| self.size(name)));
        let (routing, _) =
            kernels.route(&self.input("logits", experts)?, &Router { experts, chosen, renormalises: true }, rows)?;
        let weight = self.input_as("weight", (experts * outputs, inputs), (inputs as f64).powf(-0.5), DType::BF16)?;
        let (x, dy) = (self.input("x", inputs)?, self.input_as("dy", (routing.count(), outputs), 1.0, DType::BF16)?);
        let map = Grouped { weight, packed: None, inputs, outputs, inputs_first: false };
        let y = kernels.grouped_product(None, Routed::ByToken(&x), &map, &routing)?;
        let dx = kernels
            .collect(&kernels.grouped_product(None, Routed::BySlot(&dy), &map.transposed(), &routing)?, &routing)?;
        let mut sum = self.empty_sum(experts * outputs, inputs)?;
        kernels.add_grouped_gradient(Routed::BySlot(&dy), Routed::ByToken(&x), &routing, &mut sum)?;
        self.keep([("y", y), ("dx", dx), ("dweight", Buffer::of(sum.or_zeros()?)?)])
    }

    /// Its keys are about 1 long.
    fn delta_rule(&mut self, rows: &Rows) -> Result<()> {
        let [heads, key_heads, width] = ["heads", "key_heads", "width"].map(|name| self.size(name));
        let shape = DeltaHeads { heads, key_heads, key_width: width, value_width: width };
        let x = self.input_as("x", (rows.tokens(), shape.inputs()), (width as f64).powf(-0.5), DType::BF16)?;
        let [log_rates, biases] = ["log_rates", "biases"].map(|name| self.input_as(name, (1, heads), 2.0, DType::BF16));
        let (rule, dy) =
            (DeltaRule { shape, log_rates: log_rates?, biases: biases? }, self.input("dy", shape.outputs())?);
        let found = self.kernels.delta_rule(&x, &rule, rows, None)?;
        let dx = self.kernels.delta_rule_backward(&x, &found.states, &dy, &rule, rows, None)?.input;
        self.keep([("y", found.output), ("dx", dx)])
    }

    /// The first step of AdamW with PyTorch's defaults, but a rate of 0.1.
    fn update(&mut self, shape: (usize, usize)) -> Result<()> {
        let (x, gradient) = (self.input_as("x", shape, 1.0, DType::F32)?, self.input_as("dy", shape, 1.0, DType::F32)?);
        let (weight, zeros) = (Var::from_tensor(&x.to_tensor()?)?, |dtype| Var::zeros(shape, dtype, &self.device));
        let (first, second, bf16_copy) = (&zeros(DType::F32)?, &zeros(DType::F32)?, zeros(DType::BF16)?);
        let unbias = 0.001f64.powf(-0.5);
        let rule = AdamWRule { scale: 1.0, beta1: 0.9, beta2: 0.999, keep: 0.999, rate: 1.0, unbias, epsilon: 1e-8 };
        self.kernels.adamw(&[AdamWUpdate {
            weight: &weight,
            bf16_copy: Some(&bf16_copy),
            gradient,
            first,
            second,
            rule,
        }])?;
        self.keep([("y", Buffer::of(&weight)?)])
    }

    /// The name and the median time of each launch.
    fn time(&mut self) -> Result<Value> {
        let (device, mut runs) = (self.device.clone(), Vec::new());
        let mut neighbour = (self.size("held_keys") > 0).then(|| self.neighbour()).transpose()?;
        for _ in 0..self.size("repeats") {
            // The host queues the launches while the GPU draws these.
            self.normal("lead", (1, self.size("lead").max(1)), 1.0, DType::BF16)?;
            neighbour.iter_mut().try_for_each(Self::hold_multiprocessors)?;
            runs.push(time_launches(&device, || self.run())?);
            neighbour.iter().try_for_each(|neighbour| neighbour.device.synchronize())?;
        }
        let median = |launch: usize| {
            let mut seconds: Vec<f64> = runs.iter().map(|run| run[launch].1).collect();
            seconds.sort_by(f64::total_cmp);
            serde_json::json!([runs[0][launch].0, 1e3 * seconds[seconds.len() / 2]])
        };
        Ok((0..runs.first().map_or(0, Vec::len)).map(median).collect())
    }

    /// The same GPU with another stream. Our own products leave it `spared` multiprocessors, as a rank's do for NCCL.
    #[allow(unsafe_code)]
    fn neighbour(&self) -> Result<Self> {
        let other = Device::new_cuda_with_stream(0)?;
        #[cfg(feature = "cuda")]
        {
            use girandole::candle_core::cuda::WrapErr;
            use girandole::candle_core::cuda::cudarc::cublas::sys::cublasSetSmCountTarget;
            use girandole::candle_core::cuda::cudarc::driver::sys::CUdevice_attribute;

            let gpu = self.device.as_cuda_device()?;
            let all =
                gpu.cuda_stream().context().attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
            let left = all.w()? - self.size("spared") as i32;
            // SAFETY: the handle lives as long as the device.
            unsafe { cublasSetSmCountTarget(*gpu.cublas_handle().handle(), left) }.result().w()?;
            // SAFETY: the two streams share no tensor.
            unsafe { other.as_cuda_device()?.disable_event_tracking() };
        }
        Self::new(self.case.clone(), &other)
    }

    /// Two blocks that go through very many keys, and so hold their multiprocessors as NCCL's do while they wait.
    fn hold_multiprocessors(&mut self) -> Result<()> {
        let (attention, keys) =
            (Attention { heads: 2, key_heads: 1, head_width: 128, window: None, mask: None }, self.size("held_keys"));
        let x = self.input_as("x", (1, attention.inputs()), 1.0, DType::BF16)?;
        let mut cache = Cache::new(keys + 1, &attention, &x)?;
        self.kernels.attention(&x, &attention, &Rows::after(keys, [(0, 1)]), Some(&mut cache)).map(drop)
    }
}
