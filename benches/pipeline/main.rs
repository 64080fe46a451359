//! `cargo bench`, or `cargo bench -- GROUP` for one of `schedules`, `depth`, `links`, `matmul`, `layers` and `planner`.
//!
//! With `--features cuda`, `schedules`, `links` and `layers` run on GPUs 0 and 1 over NCCL. Figures that criterion has
//! no place for are printed on lines that start with `=`.

mod depth;
#[allow(unsafe_code)]
mod heap;
mod layers;
mod links;
mod matmul;
mod schedules;

use std::time::Duration;

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, SamplingMode};
use girandole::schedules::{Cost, Planner};
use girandole::{LaunchOptions, ScheduleKind, Transport};

const ON_GPUS: bool = cfg!(feature = "cuda");

/// Ranks of one thread each, all in this process.
fn ranks(count: usize, transport: Transport) -> LaunchOptions {
    LaunchOptions::new(count).threads(1).transport(transport).in_process(true)
}

/// The transport of benchmarks that compute.
fn computing() -> Transport {
    if ON_GPUS { Transport::Nccl } else { Transport::Threads }
}

fn group<'a>(criterion: &'a mut Criterion, name: &str) -> BenchmarkGroup<'a, WallTime> {
    let mut group = criterion.benchmark_group(name);
    group.sampling_mode(SamplingMode::Flat).sample_size(10);
    group.warm_up_time(Duration::from_millis(200)).measurement_time(Duration::from_secs(1));
    group
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Generating, lowering and verifying.
fn planner(criterion: &mut Criterion) {
    let mut group = group(criterion, "planner");
    let named = [ScheduleKind::OneFOneB, ScheduleKind::Zbv]
        .into_iter()
        .flat_map(|kind| [256, 1024].map(|m| (kind.clone(), 64, m)));
    for (kind, ranks, microbatches) in named.chain([(ScheduleKind::Auto, 8, 24)]) {
        let planner = Planner::without_model(kind.clone(), ranks, Cost::new(18.5, 18.1, 9.3), 0.6);
        let sizes = vec![1; microbatches];
        group.bench_function(format!("{kind}/{ranks}x{microbatches}"), |bencher| {
            bencher.iter(|| planner.layout(None, &sizes).unwrap().plan(&sizes).unwrap());
        });
    }
}

fn main() {
    // Before any benchmark starts a thread. They include the thread count that candle gives to gemm.
    ranks(1, computing()).set_variables().unwrap();
    let mut criterion = Criterion::default().configure_from_args();
    for bench in [schedules::bench, depth::bench, links::bench, matmul::bench, layers::bench, planner] {
        bench(&mut criterion);
    }
    criterion.final_summary();
}
