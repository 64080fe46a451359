//! What `girandole plan --format json` prints.

use girandole_runtime::Preview;
use girandole_schedules::{Plan, RankMemory, ScheduleKind};
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use crate::plan::Assumed;

/// The counts that describe a plan.
#[derive(Serialize)]
pub struct Shape {
    pub ranks: usize,
    pub chunks: usize,
    pub stages: usize,
    pub microbatches: usize,
}

impl Shape {
    pub fn of(plan: &Plan) -> Self {
        let (placement, microbatches) = (plan.schedule().placement(), plan.schedule().microbatches());
        let (ranks, stages) = (placement.ranks(), placement.stages());
        Self { ranks, chunks: stages.div_ceil(ranks), stages, microbatches }
    }
}

/// The output of `--format json`.
#[derive(Serialize)]
struct Summary {
    schedule: String,
    #[serde(flatten)]
    shape: Shape,
    makespan: Decimal,
    idle: Decimal,
    bubble: Decimal,
    span_bubble: Decimal,
    peak_held: Decimal,
    #[serde(flatten)]
    memory: Option<Memory>,
}

/// What `--model` adds to it. The last three lists have an entry for each rank of the job, one replica after another.
#[derive(Serialize)]
struct Memory {
    #[serde(flatten)]
    assumed: Assumed,
    replicas: usize,
    slices: usize,
    partition: Vec<Decimal>,
    recomputed_layers: Vec<usize>,
    offload: Vec<&'static str>,
    peak_bytes: Vec<u64>,
    host_bytes: Vec<u64>,
    memory: Vec<RankMemory>,
}

impl Memory {
    fn of(Preview { layout, forecast, .. }: &Preview, assumed: Assumed) -> Self {
        let replicas = forecast.replicas;
        Self {
            assumed,
            replicas,
            slices: forecast.slices,
            partition: layout.partition().into_iter().map(Decimal).collect(),
            recomputed_layers: layout.recomputed().collect(),
            peak_bytes: forecast.peaks().repeat(replicas),
            offload: layout.offload().names(),
            host_bytes: forecast.host_bytes().repeat(replicas),
            memory: forecast.ranks.repeat(replicas),
        }
    }
}

/// A number that is written as `16` or `0.0000001`, where serde_json would write `16.0` or `1e-7`.
struct Decimal(f64);

impl Serialize for Decimal {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        RawValue::from_string(self.0.to_string()).map_err(serde::ser::Error::custom)?.serialize(serializer)
    }
}

pub fn json(kind: &ScheduleKind, plan: &Plan, preview: Option<&(Preview, Assumed)>) -> String {
    let timeline = plan.simulate();
    let summary = Summary {
        schedule: kind.to_string(),
        shape: Shape::of(plan),
        makespan: Decimal(timeline.makespan()),
        idle: Decimal(timeline.idle()),
        bubble: Decimal(timeline.bubble()),
        span_bubble: Decimal(timeline.span_bubble()),
        peak_held: Decimal(plan.peak_held()),
        memory: preview.map(|(preview, assumed)| Memory::of(preview, *assumed)),
    };
    serde_json::to_string_pretty(&summary).expect("the limit on costs keeps every figure finite") + "\n"
}
