//! Slices of rows, parts of layers, and ranks of different speeds.

use girandole_schedules::{
    ActionKind, Cost, Partition, Parts, Plan, Planner, Profile, Rank, ScheduleKind, Slices, StageId,
};
use proptest::prelude::*;

use crate::{planner, seeded};

/// On each stage, a row's slices go forward in their order and backward in reverse.
fn assert_in_order(plan: &Plan, runs: &[usize]) {
    let placement = plan.schedule().placement();
    for stage in (0..placement.stages()).map(StageId) {
        let (actions, mut start) = (plan.schedule().actions(placement.rank_of(stage)), 0);
        for count in runs {
            let run = start..start + count;
            start = run.end;
            let own = actions.iter().filter(|action| action.stage == stage && run.contains(&action.microbatch.0));
            let passes = own.filter(|action| action.kind != ActionKind::WeightGrad);
            let found: Vec<_> =
                passes.map(|action| (action.kind == ActionKind::Forward, action.microbatch.0)).collect();
            let expected = run.clone().map(|slice| (true, slice)).chain(run.rev().map(|slice| (false, slice)));
            assert_eq!(found, expected.collect::<Vec<_>>(), "{:?}", plan.schedule());
        }
    }
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn every_schedule_gives_a_verified_plan_for_any_slices(
        ranks in 1..6usize,
        runs in proptest::collection::vec(prop_oneof![Just(1usize), 2..7usize], 1..6),
        costs in proptest::array::uniform4(0.1..3.0f64),
    ) {
        let (sizes, slices) = (vec![1; runs.iter().sum()], Slices::new(runs.clone()));
        for kind in ScheduleKind::BUILT_IN.into_iter().chain([ScheduleKind::Auto]) {
            let layout = planner(kind, ranks, costs).layout(None, &sizes).unwrap();
            assert_in_order(&layout.sliced_plan(&sizes, &slices).unwrap(), &runs);
            let file = ScheduleKind::Custom(layout.plan(&sizes).unwrap().schedule().clone());
            let layout = planner(file, ranks, costs).layout(None, &sizes).unwrap();
            assert_in_order(&layout.sliced_plan(&sizes, &slices).unwrap(), &runs);
        }
    }
}

#[test]
fn slices_cost_1f1b_no_time_and_make_it_hold_the_rest_of_a_row() {
    let layout = planner(ScheduleKind::OneFOneB, 4, [1.0, 1.0, 1.0, 0.0]).layout(None, &[]).unwrap();
    let (whole, sliced) = (layout.plan(&[1; 12]).unwrap(), layout.sliced_plan(&[1; 12], &Slices::new([4; 3])).unwrap());
    assert_eq!((sliced.simulate().makespan(), sliced.peak_held()), (whole.simulate().makespan(), 7.0));
    assert!(sliced.simulate().to_trace().contains(r#""args":{"slice":"slice 2 of 4"}"#));
    assert!(!whole.simulate().to_trace().contains("slice"));
}

#[test]
fn slices_that_a_cap_or_a_file_cannot_hold_are_refused() {
    let (slices, costs) = (Slices::new([6]), [1.0, 1.0, 1.0, 0.0]);
    let refusal = |planner: Planner| planner.layout(None, &[1; 4]).unwrap().sliced_plan(&[1; 6], &slices).unwrap_err();
    for kind in [ScheduleKind::OneFOneB, ScheduleKind::Auto] {
        assert_eq!(refusal(planner(kind, 2, costs).max_held(Some(4))).setting(), Some("max-held"));
    }
    let file = crate::even_plan(ScheduleKind::GPipe, (2, 4, costs)).schedule().clone();
    assert!(refusal(planner(ScheduleKind::Custom(file), 2, costs)).to_string().contains("--max-slice"));
}

#[test]
fn a_partition_counts_layers_and_may_end_between_their_parts() {
    let parts = Parts::new([1, 2, 2, 2, 1]).sharing_last();
    let layout = |partition: &str| {
        Planner::of_parts(ScheduleKind::GPipe, 3, parts.clone())
            .partition(partition.parse()?)
            .recompute([2])
            .layout(None, &[])
    };
    let stages = |partition| {
        let layout = layout(partition).unwrap();
        assert_eq!(layout.recomputed_parts().iter().filter(|&&is| is).count(), 2);
        assert!(partition == "uniform" || layout.to_string().ends_with(partition), "{layout}");
        [0, 1, 2].map(|stage| parts.describe(layout.parts_of(StageId(stage))))
    };
    assert_eq!(stages("uniform"), ["0-1", "2", "3-4"]);
    assert_eq!(stages("1,3,1"), ["0", "1-3", "4"]);
    assert_eq!(stages("2.5,1.875,0.625"), ["0-2a", "2b-4c", "4d-4h"]);
    for (partition, problem) in [("0.5,2.5,2", "layer 0 cannot be cut"), ("2.25,1.75,1", "layer 2"), ("2.5,1,1", "4.5")]
    {
        assert!(layout(partition).unwrap_err().to_string().contains(problem), "{partition}");
    }
}

#[test]
fn a_slower_rank_gets_less_and_a_stage_does_not_end_where_many_bytes_would_travel() {
    let auto = |ranks, layers| Planner::new(ScheduleKind::OneFOneB, ranks, layers).partition(Partition::Auto);
    let even = |layers| Profile::new(vec![Cost::new(1.0, 1.0, 1.0); layers], 0.0);
    let layout = auto(4, 28).speeds(vec![1.0, 1.0, 0.5, 1.0]).layout(Some(&even(28)), &[1; 32]).unwrap();
    assert_eq!(layout.partition(), [8.0, 8.0, 4.0, 8.0]);
    let plan = layout.plan(&[1; 32]).unwrap();
    assert!(plan.simulate().idle() < 0.09 && !plan.steps(Rank(2)).is_empty());
    assert_eq!(auto(4, 28).speeds(vec![1.0; 3]).check().unwrap_err().setting(), Some("speeds"));

    let wide = even(60).transfers((0..60).map(|layer| if layer == 29 { 50.0 } else { 0.0 }));
    assert_ne!(auto(2, 60).layout(Some(&wide), &[1; 8]).unwrap().partition(), [30.0; 2]);
}
