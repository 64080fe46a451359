//! Training gives what transformers gives, whatever the layout.

use girandole::candle_core::{DType, Device, Tensor, safetensors};
use girandole::schedules::{Action, ActionKind, Microbatch, Schedule, StageId};
use girandole::{LaunchOptions, MaxSlice, Microbatches, Partition, Pipeline, ScheduleKind, Transport};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::Value;

use crate::schedule_files::schedule_files;
use crate::support::*;

const CASES: [&str; 2] = ["gpt2-tiny", "llama-tiny"];

#[derive(Clone, Debug, Default)]
struct Setup {
    schedule: ScheduleKind,
    partition: Partition,
    microbatches: &'static str,
    replicas: Option<usize>,
    composed: bool,
    recompute: bool,
    max_slice: MaxSlice,
}

fn assert_matches(case: &str, options: &LaunchOptions, setup: &Setup) {
    let what = format!("{case} on {options:?} with {setup:?}");
    let (model, batches) = open_case(case, 6);
    let run = train(options, &model, &batches, |builder| {
        let builder = builder.schedule(setup.schedule.clone()).partition(setup.partition.clone()).clip(1.0);
        let builder = builder.microbatches(setup.microbatches.parse::<Microbatches>().unwrap());
        let builder = builder.max_slice(setup.max_slice);
        builder.replicas(setup.replicas.unwrap_or(1)).recompute(setup.recompute).force_composed(setup.composed)
    });
    let expected: Value =
        serde_json::from_slice(&std::fs::read(reference(case).join("expected.json")).unwrap()).unwrap();
    for (index, report) in run.reports.iter().enumerate() {
        let figure = |key: &str| expected["steps"][index][key].as_f64().unwrap();
        assert_eq!((report.step as f64, report.weight), (figure("step"), figure("scored_tokens")), "{what}");
        assert_near(report.loss, figure("loss"), 1e-4, &what);
        assert_near(report.grad_norm, figure("grad_norm"), 1e-3, &what);
    }
    if CASES.contains(&case) {
        let gradients = safetensors::load(reference(case).join("gradients.safetensors"), &Device::Cpu).unwrap();
        assert_tensors_near(&run.gradients, &gradients.into_iter().collect(), 1e-4, &what);
    }
}

#[test]
fn automatic_microbatches_match_also_with_rows_that_cross_attentions_tiles() {
    for case in CASES.into_iter().chain(["llama-long"]) {
        let setup = Setup { microbatches: "auto", ..Setup::default() };
        assert_matches(case, &threads(3), &setup);
        assert_matches(case, &threads(2), &Setup { microbatches: "3,1,3", composed: true, ..setup.clone() });
        assert_matches(
            case,
            &tcp(4),
            &Setup { schedule: ScheduleKind::Zbv, replicas: Some(2), recompute: true, ..setup },
        );
    }
}

#[test]
fn qwen2_qwen3_mistral_lora_and_nf4_match_under_several_layouts() {
    for case in ["qwen2-tiny", "qwen3-tiny", "mistral-tiny", "qwen3-yarn-tiny", "llama-lora", "llama-nf4"] {
        let setup = Setup { microbatches: "auto", ..Setup::default() };
        let ranks = if case == "llama-nf4" { 2 } else { 3 };
        assert_matches(case, &threads(ranks), &Setup { schedule: ScheduleKind::Zbv, ..setup.clone() });
        assert_matches(case, &threads(2), &Setup { microbatches: "3,1,3", composed: true, ..setup.clone() });
        assert_matches(case, &tcp(4), &Setup { replicas: Some(2), recompute: true, ..setup });
    }
}

#[test]
fn experts_gemma_gpt_oss_and_delta_net_match_whole_and_in_slices_under_several_layouts() {
    for (case, schedule) in NEWER_CASES.into_iter().zip(ScheduleKind::BUILT_IN.into_iter().cycle()) {
        let setup = Setup { microbatches: "auto", ..Setup::default() };
        assert_matches(case, &threads(2), &Setup { schedule, partition: Partition::Auto, ..setup.clone() });
        assert_matches(case, &threads(3), &Setup { microbatches: "3,1,3", composed: true, ..setup.clone() });
        assert_matches(
            case,
            &threads(2),
            &Setup { schedule: ScheduleKind::ZbH1, max_slice: 2.into(), ..setup.clone() },
        );
        let setup = Setup { schedule: ScheduleKind::Zbv, replicas: Some(2), recompute: true, ..setup };
        assert_matches(case, &tcp(4), &Setup { microbatches: "2", max_slice: 37.into(), ..setup });
    }
}

#[test]
fn every_case_matches_in_slices_of_five() {
    let cases =
        ["llama-long", "qwen2-tiny", "qwen3-tiny", "mistral-tiny", "qwen3-yarn-tiny", "llama-lora", "llama-nf4"];
    for case in CASES.into_iter().chain(cases) {
        let setup = Setup { microbatches: "auto", max_slice: 5.into(), ..Setup::default() };
        assert_matches(case, &threads(3), &setup);
        let setup = Setup { schedule: ScheduleKind::Zbv, replicas: Some(2), recompute: true, ..setup };
        assert_matches(case, &tcp(4), &Setup { microbatches: "2", composed: case != "llama-long", ..setup });
    }
}

#[test]
fn every_schedule_matches_in_slices_around_the_kernels_tiles() {
    let schedules = ScheduleKind::BUILT_IN.into_iter().chain([ScheduleKind::Auto]);
    for (schedule, tokens) in schedules.zip([15, 17, 47, 49, 63, 65, 95, 97, 127, 129]) {
        let setup = Setup { schedule, microbatches: "auto", max_slice: tokens.into(), ..Setup::default() };
        assert_matches("llama-long", &threads(2), &Setup { partition: Partition::Auto, ..setup });
    }
    let single = Setup { microbatches: "auto", max_slice: 1.into(), ..Setup::default() };
    assert_matches("mistral-tiny", &threads(2), &single);
}

#[test]
fn half_blocks_and_a_shared_head_match() {
    for case in CASES.into_iter().chain(["llama-lora"]) {
        let blocks = girandole::Model::layer_count(&open_case(case, 0).0) - 2;
        let partition = format!("1.5,{}.75,0.125,0.625", blocks - 1).parse::<Partition>().unwrap();
        let setup = Setup { partition, microbatches: "3,1,3", ..Setup::default() };
        assert_matches(case, &threads(4), &setup);
        assert_matches(case, &tcp(4), &Setup { schedule: ScheduleKind::ZbH1, recompute: true, ..setup.clone() });
        let in_a_v = Setup { schedule: ScheduleKind::Zbv, replicas: Some(2), microbatches: "auto", ..setup };
        assert_matches(case, &threads(4), &Setup { max_slice: 5.into(), ..in_a_v });
    }
}

fn tcp(ranks: usize) -> LaunchOptions {
    LaunchOptions::new(ranks).threads(1).transport(Transport::Tcp).in_process(true)
}

fn assert_gpipe_and_1f1b_match(composed: bool) {
    for schedule in [ScheduleKind::GPipe, ScheduleKind::OneFOneB] {
        for (ranks, microbatches) in (1..=5).flat_map(|ranks| ["1", "3", "7", "3,1,3"].map(|sizes| (ranks, sizes))) {
            let setup = Setup { schedule: schedule.clone(), microbatches, composed, ..Setup::default() };
            assert_matches("gpt2-tiny", &threads(ranks), &setup);
        }
    }
}

#[test]
fn gpipe_and_1f1b_match_on_every_depth_and_split() {
    assert_gpipe_and_1f1b_match(false);
}

#[test]
fn composed_layers_match_on_every_depth_and_split() {
    assert_gpipe_and_1f1b_match(true);
}

fn assert_schedule_matches(schedule: ScheduleKind, ranks: usize, microbatches: &'static str) {
    let setup = Setup { schedule, microbatches, ..Setup::default() };
    for case in CASES {
        assert_matches(case, &threads(ranks), &setup);
        assert_matches(case, &tcp(ranks), &setup);
        assert_matches(case, &threads(ranks), &Setup { composed: true, ..setup.clone() });
        assert_matches(case, &threads(ranks), &Setup { recompute: true, ..setup.clone() });
    }
}

#[test]
fn every_schedule_matches_on_threads_on_tcp_composed_and_recomputed() {
    for schedule in ScheduleKind::BUILT_IN.into_iter().chain([ScheduleKind::Auto]) {
        assert_schedule_matches(schedule.clone(), 2, "3,1,3");
        assert_schedule_matches(schedule, 4, "7");
    }
}

#[test]
fn schedule_files_match_and_shrink_for_the_short_last_batch() {
    schedule_files().for_each(|schedule| assert_schedule_matches(schedule, 2, "4"));
}

#[test]
fn the_automatic_partition_matches() {
    for (schedule, ranks) in
        [(ScheduleKind::OneFOneB, 3), (ScheduleKind::Zbv, 2), (ScheduleKind::Auto, 1), (ScheduleKind::Auto, 3)]
    {
        let setup = Setup { schedule, partition: Partition::Auto, microbatches: "3", ..Setup::default() };
        assert_matches("gpt2-tiny", &threads(ranks), &setup);
    }
}

#[test]
fn replicas_match_with_uneven_shares_and_with_none() {
    // The last batch has 3 rows, so the fourth replica gets none.
    for (case, replicas) in CASES.into_iter().flat_map(|case| [2, 3, 4].map(|replicas| (case, replicas))) {
        let setup = Setup { replicas: Some(replicas), microbatches: "2", ..Setup::default() };
        assert_matches(case, &threads(replicas), &setup);
        assert_matches(case, &tcp(2 * replicas), &setup);
        assert_matches(case, &threads(2 * replicas), &Setup { schedule: ScheduleKind::Zbv, recompute: true, ..setup });
    }
}

#[test]
fn bf16_stays_close_and_keeps_f32_weights_and_gradients() {
    for case in CASES.into_iter().chain(["llama-long", "qwen3-tiny", "llama-lora", "gemma3-tiny", "qwen3.5-tiny"]) {
        let (model, batches) = open_case(case, 3);
        let full = unsplit(&model, &batches);
        let half =
            train(&threads(2), &model, &batches, |builder| builder.dtype(DType::BF16).schedule(ScheduleKind::ZbH1));
        for (half, full) in half.reports.iter().zip(&full.reports) {
            assert_ne!(half.loss, full.loss);
            assert_near(half.loss, full.loss, 0.01, case);
        }
        assert_tensors_near(&half.gradients, &full.gradients, 0.1, case);
        let is_wide = |(name, gradient): (&String, &Tensor)| {
            [&half.weights[name], gradient].map(Tensor::dtype) == [DType::F32; 2]
        };
        assert!(half.gradients.iter().all(is_wide));
    }
}

#[test]
fn evaluation_and_prediction_give_the_unsplit_models_answers_without_dropout() {
    let (model, batches) = open_case("gpt2-tiny", 1);
    let expected = unsplit(&model, &batches).reports[0].loss;
    let model = model.dropout(0.5);
    let answers = |ranks, replicas, schedule: ScheduleKind| {
        girandole::launch(&threads(ranks), |comm| {
            let mut pipeline = Pipeline::builder(&model, comm).replicas(replicas).schedule(schedule.clone()).build()?;
            assert_near(pipeline.evaluate(&batches[0])?.loss().unwrap(), expected, 1e-5, "evaluation");
            let logits = pipeline.predict(&batches[0])?.iter().map(|output| values(&output[0])).collect::<Vec<_>>();
            Ok((logits, model.sample(&mut pipeline, &[5, 6], girandole::models::Sampling::new(40).stop_at_end(false))?))
        })
        .unwrap()
    };
    let unsplit = answers(1, 1, ScheduleKind::GPipe).remove(0);
    assert_eq!((unsplit.0.len(), unsplit.1.len()), (7, 40));
    assert!(answers(6, 2, ScheduleKind::Zbv).iter().all(|answer| *answer == unsplit));
}

/// Any order in which each action follows its input is a valid schedule. `choices` picks one.
fn random_schedule(placement: &[usize], microbatches: usize, choices: &[usize]) -> Schedule {
    let mut rows = vec![Vec::new(); placement.iter().max().unwrap() + 1];
    let mut ready: Vec<_> = (0..microbatches).map(|m| (ActionKind::Forward, 0, m)).collect();
    let mut choices = choices.iter().cycle();
    while !ready.is_empty() {
        let (mut kind, stage, m) = ready.swap_remove(choices.next().unwrap() % ready.len());
        match kind {
            ActionKind::Forward if stage + 1 < placement.len() => ready.push((kind, stage + 1, m)),
            ActionKind::Forward => ready.push((ActionKind::Backward, stage, m)),
            ActionKind::Backward => {
                ready.extend(stage.checked_sub(1).map(|previous| (kind, previous, m)));
                if choices.next().unwrap().is_multiple_of(2) {
                    kind = ActionKind::InputGrad;
                    ready.push((ActionKind::WeightGrad, stage, m));
                }
            }
            _ => {}
        }
        rows[placement[stage]].push(Action::new(kind, StageId(stage), Microbatch(m)));
    }
    Schedule::new(rows).unwrap()
}

/// `total` cut after each place whose flag is set.
fn parts(total: usize, cuts: &[bool]) -> Vec<usize> {
    let ends: Vec<_> = (0..=total).filter(|&at| at == 0 || at == total || cuts[at]).collect();
    ends.windows(2).map(|pair| pair[1] - pair[0]).collect()
}

proptest! {
    #![proptest_config(Config { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn random_schedules_partitions_and_splits_match_the_unsplit_model_with_dropout(
        layer_cuts in any::<[bool; 10]>(),
        row_cuts in any::<[bool; 7]>(),
        owners in Just((0..10usize).collect::<Vec<_>>()).prop_shuffle(),
        ranks in 1..5usize,
        choices in proptest::collection::vec(0..1000usize, 61),
        (llama, composed, recomputed) in any::<(bool, bool, [bool; 10])>(),
        replicas in 1..3usize,
    ) {
        let (layers, sizes) = (parts(10, &layer_cuts), parts(7usize.div_ceil(replicas), &row_cuts));
        let ranks = ranks.min(layers.len());
        let placement: Vec<_> = owners.iter().filter(|&&owner| owner < layers.len()).map(|owner| owner % ranks).collect();
        let schedule = ScheduleKind::Custom(random_schedule(&placement, sizes.len(), &choices));

        let (model, batches) = open_case(CASES[usize::from(llama)], 2);
        let model = model.dropout(0.2);
        let expected = unsplit(&model, &batches);
        let found = train(&threads(ranks * replicas), &model, &batches, |builder| {
            let builder = builder.schedule(schedule.clone()).partition(Partition::Layers(layers.clone())).force_composed(composed);
            builder.microbatches(sizes.clone()).replicas(replicas).recompute_layers((0..10).filter(|&at| recomputed[at]))
        });
        assert_same_training(&found, &expected, "a random layout");
    }

    #[test]
    fn random_schedules_with_slices_half_blocks_and_shares_match_the_unsplit_model_with_dropout(
        part_cuts in proptest::collection::vec(proptest::bool::weighted(0.2), 25),
        owners in Just((0..25usize).collect::<Vec<_>>()).prop_shuffle(),
        (ranks, replicas, tokens) in (1..5usize, 1..3usize, 4..20usize),
        choices in proptest::collection::vec(0..1000usize, 61),
        (llama, composed, recomputed) in any::<(bool, bool, [bool; 10])>(),
    ) {
        // The embedding, the halves of eight blocks, and the head's shares.
        let mut sizes = [1000].into_iter().chain([500; 16]).chain([125; 8]);
        let layers: Vec<usize> = parts(25, &part_cuts).into_iter().map(|count| sizes.by_ref().take(count).sum()).collect();
        let ranks = ranks.min(layers.len());
        let placement: Vec<_> = owners.iter().filter(|&&owner| owner < layers.len()).map(|owner| owner % ranks).collect();
        let schedule = ScheduleKind::Custom(random_schedule(&placement, 64, &choices));

        let (model, batches) = open_case(CASES[usize::from(llama)], 2);
        let model = model.dropout(0.2);
        let found = train(&threads(ranks * replicas), &model, &batches, |builder| {
            let builder = builder.schedule(schedule.clone()).partition(Partition::Thousandths(layers.clone()));
            let builder = builder.force_composed(composed).max_slice(tokens).replicas(replicas);
            builder.recompute_layers((0..10).filter(|&at| recomputed[at]))
        });
        assert_same_training(&found, &unsplit(&model, &batches), "a random layout");
    }
}
