//! Each layer's forward and backward pass on a microbatch of `gpt2-bench`, timed as the actions of a one-rank pipeline.
//!
//! An element is a FLOP where the layer is mostly matrix products, to compare with `matmul`, and else an input value.
//! `nothing` is what every figure includes for handing the input in and the gradient out.

use std::time::Duration;

use criterion::{Criterion, Throughput};
use girandole::candle_core::{Device, Result, Tensor};
use girandole::candle_nn::{Init, VarBuilder};
use girandole::models::layers::*;
use girandole::{Activations, Context, Layer, Loss, Model, Pipeline, TensorBatch};

use crate::{computing, group, ranks};

const ROWS: usize = 2;
const LENGTH: usize = 128;
const WIDTH: usize = 256;

type Build = fn(VarBuilder) -> Result<Sequence>;

/// The name, the input's width, the FLOPs per token if they are what counts, and the layer.
const LAYERS: [(&str, usize, Option<usize>, Build); 9] = [
    ("nothing", WIDTH, None, |_| Ok(Sequence::new())),
    ("linear", WIDTH, Some(6 * WIDTH * 4 * WIDTH), |vb| {
        Ok(Sequence::new().then(Linear::new(WIDTH, 4 * WIDTH, true, vb)?))
    }),
    ("attention", 3 * WIDTH, Some(6 * LENGTH * WIDTH), |_| {
        Ok(Sequence::new().then(CausalAttention::new(4, 4, WIDTH / 4)?))
    }),
    ("layer-norm", WIDTH, None, |vb| Ok(Sequence::new().then(Norm::layer(WIDTH, 1e-5, vb)?))),
    ("rms-norm", WIDTH, None, |vb| Ok(Sequence::new().then(Norm::rms(WIDTH, 1e-5, vb)?))),
    ("gelu", 4 * WIDTH, None, |_| Ok(Sequence::new().then(Gelu))),
    ("swiglu", 4 * WIDTH, None, |_| Ok(Sequence::new().then(SwiGlu))),
    ("rotary", 3 * WIDTH, None, |_| Ok(Sequence::new().then(Rotary::new(8, vec![0.1; WIDTH / 8])?))),
    ("dropout", WIDTH, None, |_| Ok(Sequence::new().then(Dropout::new(0.1, "")?))),
];

/// Three stages: an embedding, the layer, and the loss.
struct Rig(usize, Build);

impl Model for Rig {
    fn layer_count(&self) -> usize {
        3
    }

    fn build_layer(&self, index: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        struct Lookup(Embedding);

        impl Layer for Lookup {
            fn run(&self, ids: Activations, context: &Context) -> Result<Activations> {
                Ok(self.0.apply(ids.single()?, context)?.into())
            }
        }

        let table = || vb.get_with_hints((WIDTH, self.0), "table", Init::Randn { mean: 0.0, stdev: 1.0 });
        Ok(match index {
            0 => Box::new(Lookup(Embedding::new(table()?, None)?)),
            1 => Box::new(self.1(vb)?),
            _ => Box::new(|x: &Tensor| Ok(x.clone())),
        })
    }

    fn loss(&self, output: &Activations, labels: &Activations, context: &Context) -> Result<Loss> {
        CrossEntropy::new().apply(output.single()?, context.host_labels().unwrap_or(labels).single()?, context)
    }
}

pub fn bench(criterion: &mut Criterion) {
    let mut group = group(criterion, "layers");
    let ends = [("embedding", 0), ("cross-entropy", 2)].map(|(name, stage)| ((name, WIDTH, None, LAYERS[0].3), stage));
    for ((name, width, flops, build), stage) in LAYERS.map(|layer| (layer, 1)).into_iter().chain(ends) {
        group.throughput(Throughput::Elements((ROWS * LENGTH * flops.unwrap_or(width)) as u64));
        group.bench_function(name, |bencher| bencher.iter_custom(|steps| run(&Rig(width, build), stage, steps)));
    }
}

fn run(model: &Rig, stage: usize, steps: u64) -> Duration {
    let ids = Tensor::arange(0, (ROWS * LENGTH) as u32, &Device::Cpu).unwrap().reshape((ROWS, LENGTH)).unwrap();
    let batch = TensorBatch::new(ids.clone(), ids).unwrap();
    let seconds = girandole::launch(&ranks(1, computing()), |comm| {
        let builder = Pipeline::builder(model, comm).schedule(girandole::ScheduleKind::LoopedBfs).chunks(3);
        let (mut pipeline, mut seconds) = (builder.microbatches(1).build()?, 0.0);
        pipeline.train_step(&batch)?;
        for _ in 0..steps {
            let actions = pipeline.train_step(&batch)?.actions;
            seconds +=
                actions.iter().filter(|timed| timed.action.stage.0 == stage).map(|timed| timed.seconds).sum::<f64>();
        }
        Ok(seconds)
    });
    Duration::from_secs_f64(seconds.unwrap()[0])
}
