//! A mixture of experts learns to add two numbers modulo 11, with a balance loss, two learning rates and a metric.
//!
//! `cargo run --example experts -- [SCHEDULE] [TRANSPORT] [STEPS]`, by default `1f1b threads 400`.

use girandole::candle_core::{DType, Device, Module, Result, Tensor};
use girandole::candle_nn::{Activation, Init, Sequential, VarBuilder, loss, seq};
use girandole::models::layers::Embedding;
use girandole::models::nn;
use girandole::{Activations, AdamW, Context, GradientCheck, Key, LaunchOptions, Layer, Loss, Model};
use girandole::{ParameterGroup, Pipeline, TensorBatch};

const NUMBERS: usize = 11;
const WIDTH: usize = 24;
const EXPERTS: usize = 4;
const BALANCE: f64 = 0.01;

/// Adds to each row the outputs of the two experts that its router likes best.
struct Mixture {
    router: nn::Linear,
    experts: Vec<Sequential>,
}

impl Mixture {
    fn new(vb: VarBuilder) -> Result<Self> {
        let expert = |vb: VarBuilder| {
            let (up, down) = (nn::linear(WIDTH, WIDTH, vb.pp("up"))?, nn::linear(WIDTH, WIDTH, vb.pp("down"))?);
            Ok(seq().add(up).add(Activation::Silu).add(down))
        };
        let experts = (0..EXPERTS).map(|index| expert(vb.pp("experts").pp(index))).collect::<Result<_>>()?;
        Ok(Self { router: nn::linear(WIDTH, EXPERTS, vb.pp("router"))?, experts })
    }
}

impl Layer for Mixture {
    fn run(&self, input: Activations, context: &Context) -> Result<Activations> {
        let x = input.single()?.flatten_from(1)?;
        let shares = nn::ops::softmax_last_dim(&self.router.forward(&x)?.to_dtype(DType::F32)?)?;
        let better = shares.detach().unsqueeze(1)?.broadcast_gt(&shares.detach().unsqueeze(2)?)?.sum(2)?;
        let chosen = better.lt(2u8)?.to_dtype(DType::F32)?;

        // Each expert's part of the choices, times its mean share. These are means over one microbatch. A loss is a sum
        // over the rows, so it is multiplied by their count.
        let balance = ((chosen.mean(0)? / 2.0)? * shares.mean(0)?)?;
        context.add_loss("balance", &(balance * (BALANCE * (EXPERTS * x.dim(0)?) as f64))?)?;

        // Every expert sees every row, with a gate of 0 for most. Picking out its rows would read from the device.
        let (gates, mut output) = ((shares * chosen)?.to_dtype(x.dtype())?, x.clone());
        for (index, expert) in self.experts.iter().enumerate() {
            output = (output + nn::ops::broadcast_mul(&expert.forward(&x)?, &gates.narrow(1, index, 1)?)?)?;
        }
        Ok(output.into())
    }
}

/// Pairs of numbers in, and a logit for each possible sum out.
pub struct Adder;

impl Model for Adder {
    fn layer_count(&self) -> usize {
        4
    }

    fn build_layer(&self, index: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        let (vb, normal) = (vb.pp(index), Init::Randn { mean: 0.0, stdev: 0.5 });
        Ok(match index {
            0 => Box::new(Embedding::new(vb.get_with_hints((NUMBERS, WIDTH / 2), "weight", normal)?, None)?),
            1 | 2 => Box::new(Mixture::new(vb)?),
            _ => Box::new(nn::linear(WIDTH, NUMBERS, vb)?),
        })
    }

    fn loss(&self, output: &Activations, labels: &Activations, context: &Context) -> Result<Loss> {
        let (logits, sums) = (output.single()?.to_dtype(DType::F32)?, labels.single()?);
        let rows = sums.dim(0)? as f64;
        context.add_metric("accuracy", &logits.argmax(1)?.eq(sums)?, rows)?;
        Loss::new((loss::cross_entropy(&logits, sums)? * rows)?, rows)
    }
}

/// The routers learn more slowly than the rest, and do not decay.
pub fn optimizer() -> AdamW {
    AdamW::new(0.01).weight_decay(0.1).group(ParameterGroup::new(["*.router.*"]).learning_rate(0.002).weight_decay(0.0))
}

/// Pairs of numbers, and their sums. Every rank makes the same ones from a seed.
fn sums(rows: usize, seed: u64) -> Result<TensorBatch> {
    let number = |index: usize| (Key::new(seed).with(index as u64).bits() % NUMBERS as u64) as u32;
    let pairs = Tensor::from_iter((0..2 * rows).map(number), &Device::Cpu)?.reshape((rows, 2))?;
    let sums = (0..rows).map(|row| (number(2 * row) + number(2 * row + 1)) % NUMBERS as u32);
    TensorBatch::new(pairs, Tensor::from_iter(sums, &Device::Cpu)?)
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let argument = |index, default: &str| std::env::args().nth(index).unwrap_or(default.into());
    let (schedule, steps): (girandole::ScheduleKind, u64) = (argument(1, "1f1b").parse()?, argument(3, "400").parse()?);

    // The balance loss depends on how the rows are split, which `check_gradients` would refuse.
    GradientCheck::new().allow_mixed_rows(true).run(&Adder, &sums(8, 0)?)?;
    girandole::launch(&LaunchOptions::new(2).transport(argument(2, "threads").parse()?), |comm| {
        let builder = Pipeline::builder(&Adder, comm).schedule(schedule.clone()).microbatches(vec![24, 12, 28]);
        let mut pipeline = builder.optimizer(optimizer()).build()?;
        let is_first = pipeline.comm().rank() == 0;
        for step in 1..=steps {
            let report = pipeline.train_step(&sums(64, step)?)?;
            if is_first && (step == 1 || step % 50 == 0) {
                println!("step {step:3}  loss {:.4}  {}", report.loss, report.metrics);
            }
        }
        let new_batch = pipeline.evaluate(&sums(64, 0)?)?;
        if is_first {
            println!("new batch: {}", new_batch.metrics);
        }
        Ok(())
    })?;
    Ok(())
}
