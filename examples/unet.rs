//! A U-Net learns to find a disc in noise. It has convolutions, and skip connections that cross stages.
//!
//! `cargo run --example unet -- [SCHEDULE] [TRANSPORT] [STEPS]`, by default `1f1b threads 120`.

use girandole::candle_core::{DType, Device, Module, Result, Tensor};
use girandole::candle_nn::{Activation, Conv2dConfig, ConvTranspose2dConfig, Sequential, VarBuilder, seq};
use girandole::models::nn;
use girandole::{Activations, AdamW, Context, Key, LaunchOptions, Layer, Loss, Model, Pipeline, TensorBatch};

const SIDE: usize = 16;

fn block(inputs: usize, outputs: usize, vb: &VarBuilder) -> Result<Sequential> {
    let conv = nn::conv2d(inputs, outputs, 3, Conv2dConfig { padding: 1, ..Default::default() }, vb.pp("conv"))?;
    Ok(seq().add(conv).add(nn::group_norm(2, outputs, 1e-5, vb.pp("norm"))?).add(Activation::Silu))
}

/// Layers pass on a stack of tensors. The last is the image, and those before it wait for their `Up`.
struct Down(Sequential);

impl Layer for Down {
    fn run(&self, input: Activations, _: &Context) -> Result<Activations> {
        let [waiting @ .., image] = &input[..] else { girandole::candle_core::bail!("there is no image") };
        let features = self.0.forward(image)?;
        let smaller = nn::ops::max_pool2d(&features, 2)?;
        Ok([waiting, &[features, smaller]].concat().into())
    }
}

struct Up {
    enlarge: Sequential,
    block: Sequential,
}

impl Layer for Up {
    fn run(&self, input: Activations, _: &Context) -> Result<Activations> {
        let [waiting @ .., skipped, image] = &input[..] else { girandole::candle_core::bail!("there is no skip") };
        let joined = Tensor::cat(&[skipped, &self.enlarge.forward(image)?], 1)?;
        Ok([waiting, &[self.block.forward(&joined)?]].concat().into())
    }
}

/// Images of `[rows, 1, height, width]` in, and a logit for each pixel out.
pub struct UNet;

impl Model for UNet {
    fn layer_count(&self) -> usize {
        5
    }

    fn build_layer(&self, index: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        let vb = vb.pp(index);
        Ok(match index {
            0 => Box::new(Down(block(1, 8, &vb)?)),
            1 => Box::new(Down(block(8, 12, &vb)?)),
            2 => {
                let twice = ConvTranspose2dConfig { stride: 2, ..Default::default() };
                let enlarge = block(12, 12, &vb.pp("middle"))?.add(nn::conv_transpose2d(12, 8, 2, twice, vb.pp("up"))?);
                Box::new(Up { enlarge, block: block(12 + 8, 8, &vb)? })
            }
            3 => {
                let enlarge = seq().add_fn(|x| nn::ops::upsample_nearest2d(x, 2 * x.dim(2)?, 2 * x.dim(3)?));
                Box::new(Up { enlarge, block: block(8 + 8, 8, &vb)? })
            }
            _ => Box::new(nn::conv2d(8, 1, 1, Default::default(), vb)?),
        })
    }

    fn loss(&self, output: &Activations, labels: &Activations, context: &Context) -> Result<Loss> {
        let (logits, mask) = (output.single()?.to_dtype(DType::F32)?, labels.single()?);
        let pixels = mask.elem_count() as f64;
        context.add_metric("accuracy", &logits.gt(0.0)?.eq(&mask.gt(0.5)?)?, pixels)?;
        Loss::new((nn::loss::binary_cross_entropy_with_logit(&logits, mask)? * pixels)?, pixels)
    }
}

/// Noisy images of a disc, and their masks. Every rank makes the same ones from a seed.
fn discs(rows: usize, seed: u64) -> Result<TensorBatch> {
    let (mut images, mut masks) = (Vec::new(), Vec::new());
    for key in (0..rows as u64).map(|row| Key::new(seed).with(row)) {
        let [x, y, size] = ["x", "y", "size"].map(|name| key.with_text(name).uniform() * SIDE as f64);
        for pixel in 0..SIDE * SIDE {
            let is_inside = ((pixel % SIDE) as f64 - x).hypot((pixel / SIDE) as f64 - y) < 4.0 + size / 4.0;
            masks.push(f32::from(is_inside));
            images.push(f32::from(is_inside) + 3.0 * (key.with(pixel as u64).uniform() as f32 - 0.5));
        }
    }
    let tensor = |values| Tensor::from_vec(values, (rows, 1, SIDE, SIDE), &Device::Cpu);
    TensorBatch::new(tensor(images)?, tensor(masks)?)
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let argument = |index, default: &str| std::env::args().nth(index).unwrap_or(default.into());
    let (schedule, steps): (girandole::ScheduleKind, u64) = (argument(1, "1f1b").parse()?, argument(3, "120").parse()?);

    girandole::check_gradients(&UNet, &discs(3, 0)?)?;
    girandole::launch(&LaunchOptions::new(2).transport(argument(2, "threads").parse()?), |comm| {
        let builder = Pipeline::builder(&UNet, comm).schedule(schedule.clone()).microbatches(vec![3, 1, 4]);
        let mut pipeline = builder.optimizer(AdamW::new(0.01)).build()?;
        let is_first = pipeline.comm().rank() == 0;
        for step in 1..=steps {
            let report = pipeline.train_step(&discs(8, step)?)?;
            if is_first && (step == 1 || step % 20 == 0) {
                println!("step {step:3}  loss {:.4}  {}", report.loss, report.metrics);
            }
        }
        let new_images = pipeline.evaluate(&discs(8, 0)?)?;
        if is_first {
            println!("new images: {}", new_images.metrics);
        }
        Ok(())
    })?;
    Ok(())
}
