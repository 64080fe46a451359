//! A plain candle model in a pipeline: a small network learns to tell three spiral arms apart.

use girandole::candle_core::{D, Device, Result, Tensor};
use girandole::candle_nn::{Activation, VarBuilder, linear, loss, seq};
use girandole::{Activations, AdamW, Context, LaunchOptions, Layer, Loss, Model, Pipeline, TensorBatch};

const WIDTHS: [usize; 5] = [2, 64, 64, 64, 3];

struct Classifier;

impl Model for Classifier {
    fn layer_count(&self) -> usize {
        WIDTHS.len() - 1
    }

    fn build_layer(&self, index: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        let map = linear(WIDTHS[index], WIDTHS[index + 1], vb.pp(index))?;
        Ok(if index == 0 { Box::new(map) } else { Box::new(seq().add(Activation::Silu).add(map)) })
    }

    fn loss(&self, output: &Activations, labels: &Activations, _: &Context) -> Result<Loss> {
        let rows = labels.single()?.dim(0)? as f64;
        Loss::new((loss::cross_entropy(output.single()?, labels.single()?)? * rows)?, rows)
    }
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let arms = Tensor::from_iter((0..300u32).map(|point| point % 3), &Device::Cpu)?;
    let radius = Tensor::arange_step(0f32, 300.0, 1.0, &Device::Cpu)?.affine(0.01, 0.1)?;
    let angle = ((arms.to_dtype(radius.dtype())? * (std::f64::consts::TAU / 3.0))? + (&radius * 1.5)?)?;
    let points = Tensor::stack(&[(angle.cos()? * &radius)?, (angle.sin()? * &radius)?], D::Minus1)?;
    let batch = TensorBatch::new(points, arms)?;

    girandole::check_gradients(&Classifier, &batch)?;
    girandole::launch(&LaunchOptions::new(2), |comm| {
        let builder = Pipeline::builder(&Classifier, comm).microbatches(vec![120, 60, 120]);
        let mut pipeline = builder.optimizer(AdamW::new(0.01)).build()?;
        for _ in 0..200 {
            let report = pipeline.train_step(&batch)?;
            if pipeline.comm().rank() == 0 && (report.step == 1 || report.step % 50 == 0) {
                println!("step {:3}  loss {:.4}", report.step, report.loss);
            }
        }
        Ok(())
    })?;
    Ok(())
}
