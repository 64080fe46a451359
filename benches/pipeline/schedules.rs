//! Training steps of `gpt2-bench` on 2 ranks: tokens per second, idle share, memory, and the simulator's prediction.

use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput};
use girandole::models::{Dataset, LanguageModel, TokenBatch};
use girandole::schedules::{ActionKind, Cost, Costs, Layout};
use girandole::{Microbatches, Pipeline, ScheduleKind, StepReport};

use crate::{computing, group, heap, median, ranks};

const LENGTH: usize = 128;

/// The rows of a batch, and how they are split. The last has ten times the microbatches of the second.
const SPLITS: [(usize, &str); 4] = [(16, "4"), (16, "8"), (16, "4,1,3,1,2,1,3,1"), (160, "80")];

struct Sample {
    elapsed: Duration,
    idle: f64,
    peak_mib: usize,
    /// The simulated time of a step over the measured one.
    prediction: f64,
}

pub fn bench(criterion: &mut Criterion) {
    let model = LanguageModel::from_config(include_str!("../configs/gpt2-bench/config.json")).unwrap();
    let text = include_str!("../../tests/data/prose.txt").repeat(4);
    let data = Dataset::from_text(&text, &model, Some(LENGTH)).unwrap();
    let mut group = group(criterion, "schedules");
    for kind in ScheduleKind::BUILT_IN.into_iter().chain([ScheduleKind::Auto]) {
        for (rows, split) in SPLITS.into_iter().filter(|&(rows, _)| rows == 16 || kind == ScheduleKind::OneFOneB) {
            let (batch, mut samples) = (data.batches(rows).next().unwrap().unwrap(), Vec::new());
            group.throughput(Throughput::Elements((rows * LENGTH) as u64));
            group.bench_function(format!("{kind}/{split}"), |bencher| {
                bencher.iter_custom(|steps| {
                    samples.push(run(&model, &batch, &kind, &split.parse().unwrap(), steps));
                    samples[samples.len() - 1].elapsed
                });
            });
            if let Some(peak) = samples.iter().map(|sample| sample.peak_mib).max() {
                let idle = 100.0 * median(samples.iter().map(|sample| sample.idle));
                let prediction = median(samples.iter().map(|sample| sample.prediction));
                println!(
                    "= {kind}/{split}: idle {idle:.1}%, host heap {peak} MiB, simulated / measured {prediction:.3}"
                );
            }
        }
    }
}

fn run(model: &LanguageModel, batch: &TokenBatch, kind: &ScheduleKind, split: &Microbatches, steps: u64) -> Sample {
    heap::take_peak();
    let results = girandole::launch(&ranks(2, computing()), |comm| {
        let builder = Pipeline::builder(model, comm).schedule(kind.clone()).microbatches(split.clone());
        let mut pipeline = builder.profile_with(batch).build()?;
        pipeline.train_step(batch)?;
        pipeline.comm().barrier()?;
        let start = Instant::now();
        let reports = (0..steps).map(|_| pipeline.train_step(batch)).collect::<Result<Vec<_>, _>>()?;
        pipeline.comm().synchronize()?;
        Ok((start.elapsed(), reports, pipeline.layout().clone()))
    })
    .unwrap();
    let (elapsed, _, layout) = &results[0];
    let reports: Vec<_> = results.iter().flat_map(|(_, reports, _)| reports).collect();
    let sizes = split.split(girandole::Batch::rows(batch)).unwrap();
    let busy: f64 = reports.iter().flat_map(|report| &report.actions).map(|action| action.seconds).sum();
    Sample {
        elapsed: *elapsed,
        idle: 1.0 - busy / (2.0 * elapsed.as_secs_f64()),
        peak_mib: heap::take_peak() >> 20,
        prediction: predict(layout, &sizes, &reports, steps) * steps as f64 / elapsed.as_secs_f64(),
    }
}

/// Simulates a step with each stage's mean measured costs.
fn predict(layout: &Layout, sizes: &[usize], reports: &[&StepReport], steps: u64) -> f64 {
    let mut stages = vec![Cost::new(0.0, 0.0, 0.0); layout.placement().stages()];
    for timed in reports.iter().flat_map(|report| &report.actions) {
        let (cost, share) = (&mut stages[timed.action.stage.0], timed.seconds / (steps as f64 * sizes.len() as f64));
        match timed.action.kind {
            ActionKind::Forward => cost.forward += share,
            ActionKind::Backward | ActionKind::InputGrad => cost.input_grad += share,
            ActionKind::WeightGrad => cost.weight_grad += share,
        }
    }
    let costs = Costs::per_stage(stages, 0.0).sizes(sizes);
    layout.plan(sizes).unwrap().schedule().simulate(&costs).unwrap().makespan()
}
