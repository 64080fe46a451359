use girandole_schedules::{Cost, Layout, Partition, Placement, Planner, Profile, ScheduleKind, StageId};
use proptest::prelude::*;

use crate::seeded;

fn counts(layout: &Layout) -> Vec<usize> {
    (0..layout.placement().stages()).map(|stage| layout.layers(StageId(stage)).len()).collect()
}

fn balanced(kind: ScheduleKind, ranks: usize, times: &[u32]) -> Layout {
    let profile = Profile::new(times.iter().map(|&time| Cost::new(time.into(), 0.0, 0.0)).collect(), 0.0);
    Planner::new(kind, ranks, times.len()).partition(Partition::Auto).layout(Some(&profile), &[]).unwrap()
}

fn busiest(placement: &Placement, times: &[u32], counts: &[usize]) -> u32 {
    let (mut loads, mut times) = (vec![0; placement.ranks()], times.iter());
    for (stage, &count) in counts.iter().enumerate() {
        loads[placement.rank_of(StageId(stage)).0] += times.by_ref().take(count).sum::<u32>();
    }
    loads.into_iter().max().unwrap()
}

fn all_splits(layers: usize, stages: usize) -> Vec<Vec<usize>> {
    if stages == 1 {
        return vec![vec![layers]];
    }
    let ending_in =
        |last| all_splits(layers - last, stages - 1).into_iter().map(move |rest| [rest, vec![last]].concat());
    (1..=layers - (stages - 1)).flat_map(ending_in).collect()
}

#[test]
fn uniform_gives_spare_layers_to_the_outermost_stages_first() {
    let uniform = |layers, ranks| counts(&Planner::new(ScheduleKind::GPipe, ranks, layers).layout(None, &[]).unwrap());
    assert_eq!(uniform(10, 4), [3, 2, 2, 3]);
    assert_eq!(uniform(11, 4), [3, 3, 2, 3]);
    assert_eq!(uniform(6, 5), [2, 1, 1, 1, 1]);
    assert_eq!(uniform(7, 1), [7]);
}

#[test]
fn given_counts_are_kept_and_tell_auto_its_chunks() {
    let profile = Profile::new(vec![Cost::new(1.0, 1.0, 1.0); 10], 0.0);
    for (kind, partition, line) in [
        (ScheduleKind::OneFOneB, "3,7", "1f1b on 2 ranks, layers per stage 3,7"),
        (ScheduleKind::Auto, "3,7", "auto on 2 ranks, layers per stage 3,7"),
        (ScheduleKind::Zbv, "1,2,3,4", "zbv on 2 ranks of 2 chunks in a V, layers per stage 1,2,3,4"),
    ] {
        let planner = Planner::new(kind, 2, 10).partition(partition.parse().unwrap());
        assert_eq!(planner.layout(Some(&profile), &[1, 1]).unwrap().to_string(), line);
    }
}

#[test]
fn a_heavy_head_gets_a_rank_with_fewer_layers() {
    let times = [1, 10, 10, 10, 10, 10, 10, 10, 10, 39];
    assert_eq!(counts(&balanced(ScheduleKind::OneFOneB, 2, &times)), [7, 3]);
    assert_eq!(counts(&balanced(ScheduleKind::Zbv, 2, &times)), [3, 3, 3, 1]);
}

#[test]
fn noise_in_the_profile_does_not_lead_to_uneven_chunks() {
    let times = [5, 98, 102, 101, 99, 97, 103, 100, 102, 10];
    let profile =
        Profile::new(times.iter().map(|&time| Cost::new(time.into(), time.into(), time.into())).collect(), 1.0);
    for kind in [ScheduleKind::Interleaved, ScheduleKind::InterleavedZb, ScheduleKind::Zbv] {
        let makespan = |partition, typical: &[usize]| {
            let layout =
                Planner::new(kind.clone(), 2, 10).partition(partition).layout(Some(&profile), typical).unwrap();
            layout.plan(&[1; 8]).unwrap().simulate().makespan()
        };
        let by_hand = all_splits(10, 4).into_iter().map(|split| makespan(Partition::Layers(split), &[]));
        let best = by_hand.fold(f64::INFINITY, f64::min);
        assert!(makespan(Partition::Auto, &[1; 8]) <= 1.01 * best, "{kind}");
        assert!(makespan(Partition::Auto, &[]) > 1.01 * best, "{kind}: the busiest rank alone is no guide here");
    }
}

#[test]
fn a_deep_model_is_balanced_within_a_layer_of_the_mean() {
    let times: Vec<u32> = (0..126).map(|layer| 1000 + layer * 37 % 23).chain([3500]).collect();
    for kind in [ScheduleKind::OneFOneB, ScheduleKind::Interleaved, ScheduleKind::Zbv] {
        let layout = balanced(kind, 16, &times);
        assert!(busiest(layout.placement(), &times, &counts(&layout)) < times.iter().sum::<u32>() / 16 + 1023);
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn auto_finds_the_split_with_the_least_busy_rank(
        kind in prop::sample::select(vec![ScheduleKind::OneFOneB, ScheduleKind::Interleaved, ScheduleKind::Zbv]),
        ranks in 1..5_usize,
        times in prop::collection::vec(prop_oneof![0..4_u32, 0..100_u32], 8..14),
    ) {
        let layout = balanced(kind, ranks, &times);
        let (placement, counts) = (layout.placement(), counts(&layout));
        let splits = all_splits(times.len(), placement.stages());
        prop_assert!(splits.contains(&counts));
        let least = splits.iter().map(|split| busiest(placement, &times, split)).min();
        prop_assert_eq!(Some(busiest(placement, &times, &counts)), least);
    }
}
