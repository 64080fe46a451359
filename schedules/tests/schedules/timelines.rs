use girandole_schedules::{Cost, Costs, Rank, Schedule, Timeline};
use serde_json::Value;

fn simulated(hop: f64, sizes: &[usize]) -> Timeline {
    let schedule = Schedule::from_csv(b"0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1I1,1W1").unwrap();
    schedule.simulate(&Costs::per_stage(vec![Cost::new(1.0, 1.0, 1.0); 2], hop).sizes(sizes)).unwrap()
}

#[test]
fn compute_scales_with_size_and_a_hop_does_not() {
    // Rank 1 runs from 1.5 + 1 to 8.5; the gradient of microbatch 0 leaves at 7 and takes rank 0 from 8 to 11.
    let timeline = simulated(1.0, &[3, 1]);
    assert_eq!((timeline.makespan(), timeline.bubble()), (12.0, 0.5));
}

#[test]
fn text_has_a_line_for_each_rank_and_escapes_only_in_colour() {
    let timeline = simulated(0.0, &[]);
    assert_eq!(
        timeline.to_text(39, false),
        "rank 0 F0--F1--........B0------B1------\n\
         rank 1 ....F0--B0------F1--I1--W1--....\n\
         F forward  B backward  I input gradient  W weight gradient  . idle\n"
    );
    assert_eq!(timeline.to_text(39, true).matches("\x1b[0m").count(), 9 + 4);
}

#[test]
fn a_trace_has_ranks_as_processes_and_times_in_microseconds() {
    let trace: Value = serde_json::from_str(&simulated(1.0, &[]).to_trace()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let event = events.iter().find(|event| event["name"] == "1B0").unwrap();
    assert!(event["ph"] == "X" && event["pid"] == 1 && event["ts"] == 3e6 && event["dur"] == 2e6, "{event}");
    assert_eq!(events.iter().filter(|event| event["cat"] == "transfer").count(), 4);
}

#[test]
fn a_span_is_drawn_as_text_and_leaves_the_figures_alone() {
    let (mut timeline, name) = (simulated(0.0, &[]), "<b>&\"\x1b");
    timeline.add_span(Rank(0), name, 8.0, 16.0);
    assert_eq!((timeline.makespan(), timeline.bubble()), (8.0, 0.25));
    assert!(timeline.to_svg().contains("<title>&lt;b&gt;&amp;\" </title>"));
    assert!(timeline.to_text(80, false).contains("<b>&\" "));
    let trace: Value = serde_json::from_str(&timeline.to_trace()).unwrap();
    assert!(trace["traceEvents"].as_array().unwrap().iter().any(|event| event["name"] == name));
}

#[test]
fn an_empty_timeline_has_no_bubble_and_still_draws() {
    let timeline = Timeline::new(2);
    assert_eq!([timeline.makespan(), timeline.bubble(), timeline.span_bubble()], [0.0; 3]);
    assert!(timeline.to_text(0, false).starts_with("rank 0 ....") && !timeline.to_svg().contains("NaN"));
}
