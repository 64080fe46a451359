//! The crate through its public interface.

mod auto;
mod files;
mod generators;
mod partitions;
mod settings;
mod slices;
mod timelines;

use girandole_schedules::{Cost, Plan, Planner, ScheduleKind};
use proptest::test_runner::{Config, RngSeed};

/// Ranks, microbatches, and one rank's F, I, W and hop.
type Setup = (usize, usize, [f64; 4]);

/// Profiled costs from tables 5 and 9 of Qi et al., "Zero Bubble Pipeline Parallelism" (arXiv 2401.10241), with the
/// bubbles that follow from them: of 1F1B, of ZB-H1, and of ZB-H2 by span.
const PAPER: [(Setup, [f64; 3]); 6] = [
    ((8, 24, [18.522, 18.086, 9.337, 0.601]), [0.2431, 0.1585, 0.1083]),
    ((8, 64, [18.546, 18.097, 9.321, 0.762]), [0.1240, 0.0674, 0.0444]),
    ((8, 32, [29.802, 29.428, 19.530, 0.577]), [0.1898, 0.1045, 0.0559]),
    ((16, 48, [11.347, 11.248, 8.132, 0.377]), [0.2552, 0.1397, 0.0672]),
    ((16, 128, [11.325, 11.308, 8.109, 0.378]), [0.1251, 0.0576, 0.0266]),
    ((32, 128, [10.408, 10.204, 7.703, 0.408]), [0.2168, 0.1106, 0.0490]),
];

fn planner(kind: ScheduleKind, ranks: usize, [f, i, w, hop]: [f64; 4]) -> Planner {
    Planner::without_model(kind, ranks, Cost::new(f, i, w), hop)
}

fn plan(planner: &Planner, sizes: &[usize]) -> Plan {
    planner.layout(None, sizes).unwrap().plan(sizes).unwrap()
}

fn even_plan(kind: ScheduleKind, (ranks, microbatches, costs): Setup) -> Plan {
    plan(&planner(kind, ranks, costs), &vec![1; microbatches])
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
