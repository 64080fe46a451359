use girandole_schedules::ScheduleKind::{Auto, Custom, Interleaved, OneFOneB, Zbv};
use girandole_schedules::{Cost, Costs, Microbatches, Partition, Planner, Profile, Result, Schedule, ScheduleKind};

#[track_caller]
fn assert_refused<T>(result: Result<T>, setting: &str, value: &str) {
    let error = result.err().expect("accepted");
    assert_eq!(error.setting(), Some(setting), "{error}");
    assert!(error.to_string().contains(value), "{error}");
}

#[test]
fn a_batch_is_split_by_count_or_fills_the_sizes_in_order() {
    let split = |text: &str, rows| text.parse::<Microbatches>().and_then(|microbatches| microbatches.split(rows));
    assert_eq!(split("3", 8).unwrap(), [3, 3, 2]);
    assert_eq!(split("4", 2).unwrap(), [1, 1]);
    assert_eq!(split("3,1,3", 7).unwrap(), [3, 1, 3]);
    assert_eq!(split("3, 1, 3", 5).unwrap(), [3, 1, 1]);
    assert!(split("4", 0).unwrap().is_empty() && split("3,1", 0).unwrap().is_empty());
    assert_refused(split("3,1,3", 8), "microbatches", "3,1,3 add up to 7, but the batch has 8");
    for text in ["0", "3,0", "", "3,", "-1", "2.5", "99999999999"] {
        assert_refused(split(text, 1), "microbatches", "");
    }
    assert_refused(Microbatches::from(0).split(4), "microbatches", "not 0");
}

#[test]
fn names_parse_as_they_print() {
    for kind in ScheduleKind::BUILT_IN.into_iter().chain([Auto]) {
        assert_eq!(kind.to_string().parse::<ScheduleKind>().unwrap(), kind);
    }
    for text in ["uniform", "auto", "3,5,2"] {
        assert_eq!(text.parse::<Partition>().unwrap().to_string(), text);
    }
    assert_refused("even".parse::<Partition>(), "partition", "\"even\"");
}

#[test]
fn settings_at_odds_are_refused_before_profiling() {
    let split = |kind, text: &str| Planner::new(kind, 2, 6).partition(text.parse().unwrap()).check();
    let file = Custom(Schedule::from_csv(b"0F0,0B0").unwrap());
    assert_refused(Planner::new(OneFOneB, 0, 6).check(), "ranks", "not 0");
    assert_refused(Planner::new(Auto, 7, 6).check(), "ranks", "7 stages");
    assert_refused(Planner::new(Zbv, 4, 6).check(), "chunks", "8 stages");
    assert_refused(Planner::new(Zbv, 2, 6).chunks(Some(3)).check(), "chunks", "not 3");
    assert_refused(Planner::new(OneFOneB, 2, 6).chunks(Some(2)).check(), "chunks", "not 2");
    assert_refused(Planner::new(Interleaved, 2, 6).chunks(Some(0)).check(), "chunks", "not 0");
    assert_refused(Planner::new(Auto, 2, 6).max_held(Some(0)).check(), "max-held", "not 0");
    assert_refused(Planner::new(file, 2, 6).check(), "ranks", "not 2");
    assert_refused(split(OneFOneB, "3,4"), "partition", "3,4 adds up to 7");
    assert_refused(split(OneFOneB, "6,0"), "partition", "stage 1");
    assert_refused(split(OneFOneB, "2,2,2"), "partition", "3 stages");
    assert_refused(split(Auto, "1,1,1,1"), "partition", "adds up to 4");
    assert_refused(split(OneFOneB, &format!("{0},{0}", usize::MAX)), "partition", "adds up");
}

#[test]
fn sizes_past_the_limits_are_refused() {
    assert_refused(Planner::new(OneFOneB, usize::MAX, usize::MAX).check(), "ranks", "1024");
    assert_refused(Planner::new(OneFOneB, 2, usize::MAX).check(), "partition", "1048576");
    assert_refused(Planner::new(Interleaved, 2, 999).chunks(Some(usize::MAX)).check(), "chunks", "64");
    assert_refused(Planner::new(Interleaved, 1024, 9999).chunks(Some(5)).check(), "chunks", "4096");
    let layout = Planner::new(OneFOneB, 1024, 1024).layout(None, &[]).unwrap();
    assert_refused(layout.plan(&[1; 513]), "microbatches", "524288");
    assert_refused(layout.forward_plan(usize::MAX, &Default::default()), "microbatches", "524288");
    assert_refused(layout.plan(&[usize::MAX]), "microbatches", "rows");
}

#[test]
fn missing_or_senseless_costs_are_refused() {
    let cost = Cost::new(1.0, 1.0, 1.0);
    let layout = |profile: Option<Profile>| Planner::new(Auto, 2, 2).layout(profile.as_ref(), &[1]);
    assert_refused(layout(None), "costs", "profile");
    assert_refused(layout(Some(Profile::new(vec![cost], 0.0))), "costs", "1 layers");
    for bad in [f64::NAN, f64::INFINITY, -1.0] {
        assert_refused(layout(Some(Profile::new(vec![cost; 2], bad))), "costs", &format!("{bad:?}"));
    }
    let schedule = Schedule::from_csv(b"0F0,0B0").unwrap();
    assert_refused(schedule.simulate(&Costs::per_stage(vec![cost; 2], 0.0)), "costs", "2 costs");
    assert_refused(schedule.simulate(&Costs::per_stage(vec![cost], 0.0).sizes(&[1, 2])), "microbatches", "2 sizes");
}

#[test]
fn a_named_schedule_over_the_cap_is_refused() {
    let plan = |cap| Planner::new(OneFOneB, 4, 4).max_held(Some(cap)).layout(None, &[])?.plan(&[1; 8]);
    assert_refused(plan(3), "max-held", "holds 4.00");
    assert!(plan(4).is_ok());
}
