//! Deep pipelines on a small machine. The runtime and the TCP transport are real, but **the stages only sleep**.

use std::cell::Cell;
use std::time::Duration;

use criterion::Criterion;
use girandole::candle_core::{DType, Device, Result, Tensor};
use girandole::candle_nn::VarBuilder;
use girandole::schedules::{Cost, Costs, Planner, Rank, Timeline};
use girandole::{Activations, Context, Layer, Loss, Model, Partition, Pipeline, ScheduleKind, TensorBatch, Transport};

use crate::{group, median, ranks};

/// One rank's seconds for each of a microbatch's forward, input gradient and weight gradient.
const COST: f64 = 0.008;

thread_local! {
    /// That of the rank whose thread this is.
    static SPEED: Cell<f64> = const { Cell::new(1.0) };
}

#[derive(Clone, Copy)]
struct Sleeper {
    layers: usize,
    nap: Duration,
}

impl Model for Sleeper {
    fn layer_count(&self) -> usize {
        self.layers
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
        let (input, nap) = (input.single()?, self.nap.div_f64(SPEED.get()));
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

        let (model, mut bubbles) = (Sleeper { layers: stages, nap: Duration::from_secs_f64(cost) }, Vec::new());
        group.bench_function(format!("sleeping/{depth}-ranks/{kind}"), |bencher| {
            bencher.iter_custom(|steps| {
                let timelines = run(&model, &vec![1.0; depth], (&kind, Partition::Uniform, sizes.len()), steps);
                bubbles.extend(timelines.iter().map(Timeline::bubble));
                Duration::from_secs_f64(timelines.iter().map(Timeline::makespan).sum())
            });
        });
        if !bubbles.is_empty() {
            let (measured, simulated) = (100.0 * median(bubbles), 100.0 * simulated.bubble());
            println!("= {depth} sleeping ranks, {kind}: bubble {measured:.1}% measured, {simulated:.1}% simulated");
        }
    }

    let (model, speeds, microbatches) =
        (Sleeper { layers: 28, nap: Duration::from_millis(2) }, [1.0, 1.0, 0.5, 1.0], 16);
    let ideal = 3.0 * model.nap.as_secs_f64() * (model.layers * microbatches) as f64 / speeds.iter().sum::<f64>();
    for (kind, partition) in [(ScheduleKind::OneFOneB, Partition::Uniform), (ScheduleKind::Auto, Partition::Auto)] {
        let mut shares = Vec::new();
        group.bench_function(format!("unequal/{kind}"), |bencher| {
            bencher.iter_custom(|steps| {
                let timelines = run(&model, &speeds, (&kind, partition.clone(), microbatches), steps);
                shares.extend(timelines.iter().map(|timeline| ideal / timeline.makespan()));
                Duration::from_secs_f64(timelines.iter().map(Timeline::makespan).sum())
            });
        });
        if !shares.is_empty() {
            println!("= 4 sleeping ranks, one at half speed, {kind}: {:.2} of the ideal speed", median(shares));
        }
    }
}

fn run(model: &Sleeper, speeds: &[f64], layout: (&ScheduleKind, Partition, usize), steps: u64) -> Vec<Timeline> {
    let (depth, (kind, partition, microbatches)) = (speeds.len(), layout);
    let rows = Tensor::zeros((microbatches, 4096), DType::F32, &Device::Cpu).unwrap();
    let batch = TensorBatch::new(rows, Vec::new()).unwrap();
    let reports = girandole::launch(&ranks(depth, Transport::Tcp), |comm| {
        SPEED.set(speeds[comm.rank()]);
        let builder = Pipeline::builder(model, comm).schedule(kind.clone()).partition(partition.clone());
        let mut pipeline = builder.microbatches(microbatches).speeds(speeds.to_vec()).profile_with(&batch).build()?;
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
