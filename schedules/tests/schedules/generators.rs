use std::collections::{HashMap, HashSet};

use girandole_schedules::{Action, ActionKind, Microbatch, Plan, Planner, Rank, Schedule, ScheduleKind, StageId, Step};
use proptest::prelude::*;

use crate::{PAPER, even_plan, plan, planner, seeded};

fn rows(schedule: &Schedule) -> Vec<Vec<Action>> {
    (0..schedule.placement().ranks()).map(|rank| schedule.actions(Rank(rank)).to_vec()).collect()
}

fn with_chunks(kind: &ScheduleKind, chunks: usize) -> Option<usize> {
    matches!(kind, ScheduleKind::Interleaved | ScheduleKind::LoopedBfs | ScheduleKind::InterleavedZb).then_some(chunks)
}

/// Times a plan's steps, which unlike the simulator's actions make a transfer wait until its receive is posted.
fn makespan_of_steps(plan: &Plan, duration: impl Fn(Action) -> f64, hop: f64) -> f64 {
    let ranks = plan.schedule().placement().ranks();
    let (mut at, mut clock) = (vec![0; ranks], vec![0.0_f64; ranks]);
    let mut arrivals: HashMap<Action, f64> = HashMap::new();
    let next = |at: &[usize], rank: usize| plan.steps(Rank(rank)).get(at[rank]).copied();
    while (0..ranks).any(|rank| next(&at, rank).is_some()) {
        let before = at.clone();
        for rank in 0..ranks {
            match next(&at, rank) {
                Some(Step::Compute(action)) => {
                    clock[rank] = clock[rank].max(arrivals.remove(&action).unwrap_or(0.0)) + duration(action);
                }
                Some(Step::Send(transfer)) if next(&at, transfer.to.0) == Some(Step::Recv(transfer)) => {
                    arrivals.insert(transfer.consumer, clock[rank].max(clock[transfer.to.0]) + hop);
                    at[transfer.to.0] += 1;
                }
                _ => continue,
            }
            at[rank] += 1;
        }
        assert_ne!(at, before, "deadlock");
    }
    clock.into_iter().fold(0.0, f64::max)
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn every_generator_gives_a_whole_plan_that_loses_no_time_to_its_order_of_transfers(
        kind in prop::sample::select(ScheduleKind::BUILT_IN.to_vec()),
        ranks in 1..10_usize,
        chunks in 1..5_usize,
        sizes in prop::collection::vec(1..5_usize, 1..40),
        costs in prop::array::uniform4(0..4_u8),
    ) {
        let costs @ [f, i, w, hop] = costs.map(f64::from);
        let layout = planner(kind.clone(), ranks, costs).chunks(with_chunks(&kind, chunks)).layout(None, &[]).unwrap();
        let plan = layout.plan(&sizes).unwrap();
        prop_assert_eq!(&Schedule::new(rows(plan.schedule())).unwrap(), plan.schedule());
        prop_assert_eq!(plan.schedule().microbatches(), sizes.len());

        let steps = (0..ranks).flat_map(|rank| plan.steps(Rank(rank)));
        let link = |step: &Step| if let Step::Send(sent) = step { Some((sent.from, sent.to)) } else { None };
        let used: HashSet<_> = steps.filter_map(link).collect();
        prop_assert_eq!(used, layout.links().into_iter().collect());

        let share = (ranks * sizes.len()) as f64 / (layout.placement().stages() * sizes.iter().sum::<usize>()) as f64;
        let costs = [f, i + w, i, w].map(|cost| cost * share);
        let duration = |action: Action| costs[action.kind as usize] * sizes[action.microbatch.0] as f64;
        prop_assert!((makespan_of_steps(&plan, duration, hop) - plan.simulate().makespan()).abs() < 1e-9);
    }

    #[test]
    fn any_valid_schedule_lowers_to_a_plan_that_finishes(
        more_ranks in prop::collection::vec(0..4_usize, 0..5),
        choices in prop::collection::vec((0..4_usize, any::<bool>(), any::<bool>()), 200),
    ) {
        let rank_of: Vec<usize> = (0..4).chain(more_ranks).collect();
        let (stages, mut rows) = (rank_of.len(), vec![Vec::new(); 4]);
        let (mut done, mut deferred) = ([0; 4], Vec::new());
        let rest = (0..4).flat_map(|microbatch| vec![(microbatch, false, true); 2 * stages]);
        for (microbatch, split, flush) in choices.into_iter().take(6 * stages).chain(rest) {
            let (kind, stage) = match done[microbatch] {
                step if step < stages => (ActionKind::Forward, step),
                step if step == 2 * stages => continue,
                step => (if split { ActionKind::InputGrad } else { ActionKind::Backward }, 2 * stages - 1 - step),
            };
            done[microbatch] += 1;
            let action = |kind| Action::new(kind, StageId(stage), Microbatch(microbatch));
            rows[rank_of[stage]].push(action(kind));
            deferred.extend((kind == ActionKind::InputGrad).then(|| action(ActionKind::WeightGrad)));
            if let Some(weight) = deferred.pop_if(|_| flush) {
                rows[rank_of[weight.stage.0]].push(weight);
            }
        }
        deferred.into_iter().for_each(|weight| rows[rank_of[weight.stage.0]].push(weight));

        let kind = ScheduleKind::Custom(Schedule::new(rows).unwrap());
        let layout = Planner::new(kind, 4, stages).layout(None, &[]).unwrap();
        for microbatches in 1..=4 {
            let plan = layout.plan(&vec![1; microbatches]).unwrap();
            let duration = |action: Action| if action.kind == ActionKind::Backward { 2.0 } else { 1.0 };
            prop_assert_eq!(makespan_of_steps(&plan, duration, 0.0), plan.simulate().makespan());
        }
    }
}

#[test]
fn every_generator_takes_every_count_of_microbatches() {
    for kind in ScheduleKind::BUILT_IN {
        for ranks in 1..=6 {
            let layout = Planner::new(kind.clone(), ranks, 12).layout(None, &[]).unwrap();
            for microbatches in 0..=3 * ranks + 1 {
                let plan = layout.plan(&vec![1; microbatches]).unwrap();
                let forwards = rows(plan.schedule()).concat().iter().filter(|a| a.kind == ActionKind::Forward).count();
                assert_eq!(forwards, layout.placement().stages() * microbatches, "{kind} {ranks} x {microbatches}");
            }
        }
    }
}

#[test]
fn the_simulator_reproduces_the_bubble_rates_of_the_zero_bubble_paper() {
    for (setup, expected) in PAPER {
        let timeline = |kind| even_plan(kind, setup).simulate();
        let bubbles = [
            timeline(ScheduleKind::OneFOneB).bubble(),
            timeline(ScheduleKind::ZbH1).bubble(),
            timeline(ScheduleKind::ZbH2).span_bubble(),
        ];
        assert_eq!(format!("{bubbles:.4?}"), format!("{expected:.4?}"), "{setup:?}");
    }
}

#[test]
fn no_generator_has_a_larger_bubble_than_pytorchs() {
    let pytorch = [
        ("interleaved", 0.1396),
        ("looped-bfs", 0.1331),
        ("interleaved-zb", 0.0960),
        ("zbv", 0.0729),
        ("dualpipe-v", 0.0925),
    ];
    for (name, theirs) in pytorch {
        let ours = even_plan(name.parse().unwrap(), PAPER[0].0).simulate().bubble();
        assert!(ours <= theirs, "{name}: {ours}");
    }
}

#[test]
fn only_breadth_first_schedules_hold_more_as_microbatches_grow() {
    let peaks =
        |microbatches| ScheduleKind::BUILT_IN.map(|kind| even_plan(kind, (4, microbatches, [1.0; 4])).peak_held());
    assert_eq!(peaks(16), [16.0, 4.0, 5.5, 16.0, 4.0, 7.0, 4.0, 4.0, 4.5]);
    assert_eq!(peaks(64), [64.0, 4.0, 5.5, 64.0, 4.0, 7.0, 4.0, 4.0, 4.5]);
}

#[test]
fn what_is_held_counts_by_size() {
    // The mean size is 2, and the first rank holds two microbatches at once.
    assert_eq!(plan(&planner(ScheduleKind::OneFOneB, 2, [1.0; 4]), &[1, 3, 3, 1]).peak_held(), 3.0);
}

#[test]
fn a_forward_plan_keeps_ranks_busy_and_few_microbatches_under_way() {
    for kind in [ScheduleKind::OneFOneB, ScheduleKind::LoopedBfs, ScheduleKind::Zbv] {
        let layout = planner(kind.clone(), 4, [1.0, 1.0, 1.0, 0.1]).layout(None, &[]).unwrap();
        let plan = layout.forward_plan(100, &Default::default()).unwrap();
        assert!(plan.simulate().bubble() < 0.06, "{kind}: {}", plan.simulate().bubble());
        for row in rows(plan.schedule()) {
            assert_eq!(row.len(), 25 * layout.placement().stages());
            assert!(row.iter().all(|action| action.kind == ActionKind::Forward));
            assert!(row.windows(2).all(|pair| pair[0].microbatch.0.abs_diff(pair[1].microbatch.0) <= 8));
        }
    }
}

#[test]
fn reductions_are_planned_in_one_order_for_any_batch_and_start_as_soon_as_gradients_are_final() {
    use girandole_schedules::{Planner, Rank, StageId, Step};

    for (kind, ranks) in
        ScheduleKind::BUILT_IN.into_iter().flat_map(|kind| [1, 2, 5].map(|ranks| (kind.clone(), ranks)))
    {
        let mut layout = Planner::new(kind.clone(), ranks, 10).layout(None, &[]).unwrap();
        let stages = layout.placement().stages();
        let of_each = (0..stages).rev().map(|stage| vec![StageId(stage)]);
        layout.set_reductions(of_each.chain([vec![StageId(0), StageId(stages - 1)]]).collect());
        for sizes in [&[][..], &[1], &[3, 1, 3], &[1; 12]] {
            let plan = layout.plan(sizes).unwrap();
            for rank in (0..ranks).map(Rank) {
                let (steps, chunks) = (plan.steps(rank), layout.placement().stages_of(rank).count());
                let index = |step: &Step| if let Step::Reduce(index) = step { Some(*index) } else { None };
                let reductions: Vec<_> = steps.iter().filter_map(index).collect();
                assert!(reductions.len() >= chunks && reductions.is_sorted());
                let overlaps =
                    steps.iter().skip_while(|step| index(step).is_none()).any(|step| matches!(step, Step::Compute(_)));
                assert!(overlaps || chunks == 1 || sizes.len() < 12, "{kind} on {ranks} ranks");
            }
        }
    }
}
