//! Deep pipelines on a small machine. The runtime and the TCP transport are real, but **the stages only sleep**.

use std::time::Duration;

use criterion::Criterion;
use girandole::candle_core::{DType, Device, Result, Tensor};
use girandole::candle_nn::VarBuilder;
use girandole::schedules::{Cost, Costs, Planner, Rank, Timeline};
use girandole::{Activations, Context, Layer, Loss, Model, Pipeline, ScheduleKind, TensorBatch, Transport};

use crate::{group, median, ranks};

/// One rank's seconds for each of a microbatch's forward, input gradient and weight gradient.
const COST: f64 = 0.008;

#[derive(Clone, Copy)]
struct Sleeper {
    stages: usize,
    nap: Duration,
}

impl Model for Sleeper {
    fn layer_count(&self) -> usize {
        self.stages
    }

    fn build_layer(&self, _: usize, _: VarBuilder) -> Result<Box<dyn Layer>> {
        Ok(Box::new(*self))
    }

    fn loss(&self, output: &Activations, _: &Activations, _: &Context) -> Result<Loss> {
        Loss::new(output.single()?.sum_all()?, 1.0)
    }
}

impl Layer for Sleeper {
    fn run(&self, input: Activations, context: &Context) -> Result<Activations> {
        let (input, nap) = (input.single()?, self.nap);
        std::thread::sleep(nap);
        let zeros = input.zeros_like()?;
        let (storage, layout) = zeros.storage_and_layout();
        let output = (storage.try_clone(layout)?, input.shape().clone());
        let output = context.attach(input, output, true, move |gradient, deferred| {
            std::thread::sleep(nap);
            deferred.push(move || {
                std::thread::sleep(nap);
                Ok(())
            })?;
            Ok(Some(gradient.clone()))
        });
        Ok(output?.into())
    }
}

pub fn bench(criterion: &mut Criterion) {
    let mut group = group(criterion, "depth");
    for (depth, kind) in [4, 8, 16].into_iter().flat_map(|depth| ScheduleKind::BUILT_IN.map(|kind| (depth, kind))) {
        let sizes = vec![1; 2 * depth];
        let stages = Planner::new(kind.clone(), depth, 2 * depth).layout(None, &[]).unwrap().placement().stages();
        let cost = COST * depth as f64 / stages as f64;
        let plan = Planner::new(kind.clone(), depth, stages).layout(None, &[]).unwrap().plan(&sizes).unwrap();
        let simulated =
            plan.schedule().simulate(&Costs::per_stage(vec![Cost::new(cost, cost, cost); stages], 0.0)).unwrap();

        let (model, mut bubbles) = (Sleeper { stages, nap: Duration::from_secs_f64(cost) }, Vec::new());
        group.bench_function(format!("sleeping/{depth}-ranks/{kind}"), |bencher| {
            bencher.iter_custom(|steps| {
                let timelines = run(&model, depth, &kind, steps);
                bubbles.extend(timelines.iter().map(Timeline::bubble));
                Duration::from_secs_f64(timelines.iter().map(Timeline::makespan).sum())
            });
        });
        if !bubbles.is_empty() {
            let (measured, simulated) = (100.0 * median(bubbles), 100.0 * simulated.bubble());
            println!("= {depth} sleeping ranks, {kind}: bubble {measured:.1}% measured, {simulated:.1}% simulated");
        }
    }
}

fn run(model: &Sleeper, depth: usize, kind: &ScheduleKind, steps: u64) -> Vec<Timeline> {
    let rows = Tensor::zeros((2 * depth, 4096), DType::F32, &Device::Cpu).unwrap();
    let batch = TensorBatch::new(rows, Vec::new()).unwrap();
    let reports = girandole::launch(&ranks(depth, Transport::Tcp), |comm| {
        let mut pipeline = Pipeline::builder(model, comm).schedule(kind.clone()).microbatches(2 * depth).build()?;
        Ok((0..steps).map(|_| pipeline.train_step(&batch)).collect::<girandole::Result<Vec<_>>>()?)
    })
    .unwrap();
    let of_step = |step: usize| {
        let mut timeline = Timeline::new(depth);
        for (rank, reports) in reports.iter().enumerate() {
            for timed in &reports[step].actions {
                timeline.add_action(Rank(rank), timed.action, timed.start, timed.start + timed.seconds);
            }
        }
        timeline
    };
    (0..steps as usize).map(of_step).collect()
}
