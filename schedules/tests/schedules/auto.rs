use girandole_schedules::{Cost, Partition, Planner, Profile, ScheduleKind};
use proptest::prelude::*;

use crate::{PAPER, Setup, plan, planner, seeded};

fn bubble((ranks, microbatches, costs): Setup, chunks: usize, cap: usize) -> f64 {
    let planner = planner(ScheduleKind::Auto, ranks, costs).chunks(Some(chunks)).max_held(Some(cap));
    let plan = plan(&planner, &vec![1; microbatches]);
    assert!(plan.peak_held() <= cap as f64);
    plan.simulate().bubble()
}

#[test]
fn auto_meets_the_best_known_bubbles() {
    let slow_link = (8, 32, [29.802, 29.428, 19.530, 6.0]);
    for (setup, chunks, cap, most) in [
        (PAPER[0].0, 1, 16, 0.1084),
        (PAPER[0].0, 2, 8, 0.0715),
        (PAPER[0].0, 2, 16, 0.0590),
        (PAPER[3].0, 1, 24, 0.1066),
        (PAPER[2].0, 2, 6, 0.095),
        (slow_link, 2, 16, 0.060),
    ] {
        let bubble = bubble(setup, chunks, cap);
        assert!(bubble <= most, "{setup:?}, {chunks} chunks, cap {cap}: {bubble}");
    }
}

#[test]
fn with_twice_the_memory_of_1f1b_only_the_fill_time_is_lost() {
    for (setup @ (ranks, microbatches, [f, i, w, hop]), _) in PAPER {
        for chunks in [1, 2] {
            let fill = (ranks - 1) as f64 * (f / chunks as f64 + hop);
            let excess = bubble(setup, chunks, 2 * ranks) - fill / (fill + microbatches as f64 * (f + i + w));
            assert!((-1e-9..0.002).contains(&excess), "{setup:?}, {chunks} chunks: {excess}");
        }
    }
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn auto_fits_its_cap_and_is_never_slower_than_a_built_in_that_fits(
        ranks in 1..5_usize,
        sizes in prop::collection::vec(1..4_usize, 1..7),
        layers in prop::collection::vec(prop::array::uniform3(0..9_u8), 8..12),
        hop in 0..4_u8,
        cap in 1..7_usize,
        partition in prop::sample::select(vec![Partition::Uniform, Partition::Auto]),
    ) {
        let costs = layers.iter().map(|cost| Cost::new(cost[0].into(), cost[1].into(), cost[2].into()));
        let profile = Profile::new(costs.collect(), hop.into());
        let layout = |kind| {
            let planner = Planner::new(kind, ranks, layers.len()).max_held(Some(cap)).partition(partition.clone());
            planner.layout(Some(&profile), &sizes)
        };
        if sizes.iter().max().unwrap() * sizes.len() > cap * sizes.iter().sum::<usize>() {
            prop_assert_eq!(layout(ScheduleKind::Auto).unwrap_err().setting(), Some("max-held"));
            return Ok(());
        }
        let auto = layout(ScheduleKind::Auto).unwrap();
        let plan = auto.plan(&sizes).unwrap();
        prop_assert!(plan.peak_held() <= cap as f64 + 1e-9);
        for kind in ScheduleKind::BUILT_IN {
            match layout(kind.clone()).unwrap().plan(&sizes) {
                Ok(other) => prop_assert!(plan.simulate().makespan() <= other.simulate().makespan() + 1e-6, "{}", kind),
                Err(error) => prop_assert_eq!(error.setting(), Some("max-held")),
            }
        }
        // Any short last batch fits too.
        let mut short = sizes[..sizes.len() - 1].to_vec();
        short.push(1);
        prop_assert!(auto.plan(&short).is_ok() && auto.plan(&short[..short.len() / 2]).is_ok());
    }

    #[test]
    fn auto_finishes_with_many_chunks_under_the_tightest_caps(
        ranks in 1..4_usize,
        chunks in 1..5_usize,
        sizes in prop::collection::vec(2..4_usize, 1..5),
        costs in prop::array::uniform4(0..3_u8),
    ) {
        let cap = if sizes.iter().all(|&size| size == sizes[0]) { 1 } else { 2 };
        let planner = planner(ScheduleKind::Auto, ranks, costs.map(f64::from)).chunks(Some(chunks)).max_held(Some(cap));
        let plan = plan(&planner, &sizes);
        prop_assert_eq!(plan.schedule().placement().stages(), ranks * chunks);
        prop_assert!(plan.peak_held() <= cap as f64);
    }
}

#[test]
fn auto_is_deterministic() {
    let planner = planner(ScheduleKind::Auto, 4, [3.0, 2.5, 1.5, 0.4]).max_held(Some(3));
    let sizes = [3, 1, 3, 2, 2, 1, 3, 2];
    let [first, second] = [(); 2].map(|()| planner.layout(None, &sizes).unwrap());
    assert_eq!(format!("{first:?}"), format!("{second:?}"));
    assert_eq!(first.plan(&sizes[..5]).unwrap().schedule(), second.plan(&sizes[..5]).unwrap().schedule());
}

#[test]
fn auto_takes_two_chunks_unless_hops_are_slow_or_layers_few() {
    let stages = |hop, layers| {
        let profile = Profile::new(vec![Cost::new(1.0, 1.0, 1.0); layers], hop);
        Planner::new(ScheduleKind::Auto, 2, layers).layout(Some(&profile), &[1; 4]).unwrap().placement().stages()
    };
    assert_eq!([stages(0.0, 4), stages(10.0, 4), stages(0.0, 3)], [4, 2, 2]);
}

#[test]
fn the_default_cap_is_the_ranks_but_always_holds_the_largest_microbatch() {
    assert!(plan(&planner(ScheduleKind::Auto, 3, [1.0; 4]), &[1; 9]).peak_held() <= 3.0);
    assert_eq!(plan(&planner(ScheduleKind::Auto, 1, [1.0; 4]), &[3, 1]).peak_held(), 1.5);
}
