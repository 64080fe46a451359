//! The examples `unet` and `experts`.

use std::process::Command;

use girandole::candle_core::DType;
use girandole::{Error, GradientCheck, ScheduleKind, check_gradients};

use crate::example_cases::Example;
use crate::programs::{example, succeed};
use crate::support::*;

#[test]
fn both_examples_have_pytorchs_gradients_losses_and_metrics() {
    for example in [Example::unet(DType::F32).unwrap(), Example::experts().unwrap()] {
        for (schedule, ranks) in [(ScheduleKind::OneFOneB, 2), (ScheduleKind::OneFOneB, 4), (ScheduleKind::Zbv, 2)] {
            for recompute in [false, true] {
                example.assert_trains_as_in_pytorch(&threads(ranks), |builder| {
                    builder.schedule(schedule.clone()).recompute(recompute)
                });
            }
        }
    }
}

#[test]
fn both_examples_pass_the_check_in_bf16_and_the_balance_loss_is_found_to_mix_rows() {
    let (unet, experts, in_bf16) =
        (Example::unet(DType::BF16).unwrap(), Example::experts().unwrap(), GradientCheck::new().dtype(DType::BF16));
    in_bf16.run(&unet, &unet.batch).unwrap();
    in_bf16.allow_mixed_rows(true).run(&experts, &experts.batch).unwrap();
    let error = check_gradients(&experts, &experts.batch).unwrap_err();
    assert!(matches!(error, Error::DependsOnSplit { layer: Some(1), .. }), "{error}");
    assert_mentions(&error.to_string(), &["An auxiliary loss of layer 1 (Mixture"]);
}

#[test]
fn both_examples_learn_under_1f1b_and_zbv() {
    for (name, schedule) in ["unet", "experts"].into_iter().flat_map(|name| [(name, "1f1b"), (name, "zbv")]) {
        let printed = succeed(Command::new(example(name)).arg(schedule));
        let accuracy = |line: &str| line.split("accuracy ").nth(1).unwrap()[..6].parse::<f64>().unwrap();
        let lines: Vec<_> = printed.lines().filter(|line| line.contains("accuracy")).collect();
        assert!(accuracy(lines[0]) < 0.8 && accuracy(lines[lines.len() - 1]) > 0.95, "{printed}");
    }
}
