//! The layouts that the commands take by default. All figures are simulated from counts of operations.

use serde_json::Value;

use crate::budgets::{after, plan, summary};
use crate::programs::*;
use crate::support::*;

fn numbers(summary: &Value, key: &str) -> Vec<f64> {
    summary[key].as_array().unwrap().iter().map(|number| number.as_f64().unwrap()).collect()
}

#[test]
fn ranks_seldom_idle() {
    let even = "--device cuda --ranks 8 --batch-size 32 --seq-len 4096";
    let long = "--device cuda --ranks 4 --batch-size 1 --seq-len 65536 --lora-rank 8 --memory 22GiB";
    for (model, flags, most) in [("llama-8b", even, 0.1), ("llama-1b", even, 0.22), ("llama-8b", long, 0.18)] {
        let idle = summary(model, flags)["idle"].as_f64().unwrap();
        assert!(idle <= most, "{model} {flags}: {idle}");
    }
    assert!(
        summary("llama-8b", &format!("{even} --schedule 1f1b --partition uniform"))["idle"].as_f64().unwrap() > 0.35
    );
    assert!(summary("llama-8b", &format!("{long} --max-slice none"))["idle"].as_f64().unwrap() > 0.6);
}

#[test]
fn plan_and_train_agree_and_the_partition_that_they_print_can_be_given() {
    let (folder, model) = (tempfile::tempdir().unwrap(), reference("llama-long"));
    std::fs::write(folder.path().join("text"), "a".repeat(5000)).unwrap();
    for flags in ["--ranks 3 --batch-size 6 --seq-len 64", "--ranks 2 --batch-size 2 --seq-len 200 --speeds 1,0.4"] {
        let planned = succeed(girandole().args(["plan", "--model"]).arg(&model).args(flags.split(' ')));
        let train = |more: &str| {
            succeed(gpt(folder.path(), &format!("--data text --steps 1 {flags} {more}")).arg("--model").arg(&model))
        };
        assert_mentions(&train(""), &planned.lines().take(2).collect::<Vec<_>>());
        let partition = planned.lines().next().unwrap().rsplit_once(' ').unwrap().1;
        assert_mentions(&train(&format!("--partition {partition}")), &[&format!("layers per stage {partition}\n")]);
    }
}

#[test]
fn each_rank_keeps_its_own_budget_and_gets_work_for_its_speed() {
    let job = "--device cuda --lora-rank 8 --seq-len 8192 --batch-size 8 --offload none";
    let peaks = numbers(&summary("llama-8b", &format!("{job} --memory 22GiB,9GiB")), "peak_bytes");
    assert!(peaks.len() == 2 && peaks[0] <= 22.0 * 2f64.powi(30) && peaks[1] <= 9.0 * 2f64.powi(30), "{peaks:?}");
    fail(&mut plan("llama-8b", &format!("{job} --memory 9GiB")), 2, &["nothing fits"]);
    let refusal = run(&mut plan("llama-8b", &format!("{job} --memory 12GiB,5GiB"))).1;
    let least = refusal.split_once("(--memory ").unwrap().1.split_once(')').unwrap().0;
    assert!(least.contains(',') && after(&refusal, "nothing fits in ") == "12.00", "{refusal}");
    succeed(&mut plan("llama-8b", &format!("{job} --memory {least}")));

    let layers = numbers(&summary("llama-8b", &format!("{job} --speeds 1,0.5 --schedule 1f1b")), "partition");
    assert!((1.8..2.6).contains(&(layers[0] / layers[1])), "{layers:?}");
    for (flags, flag) in [
        ("--ranks 3 --memory 1GiB,2GiB", "--memory"),
        ("--ranks 3 --speeds 1,2", "--speeds"),
        ("--speeds 1,0", "--speeds"),
    ] {
        fail(&mut plan("llama-bench", flags), 2, &[flag]);
    }
}

#[test]
fn devices_form_replicas_where_the_model_leaves_room_for_them() {
    let mesh = |flags: &str| {
        let found = summary("llama-8b", &format!("--device cuda --devices 4 --batch-size 16 --seq-len 1024 {flags}"));
        [&found["ranks"], &found["replicas"]].map(|count| count.as_u64().unwrap())
    };
    assert_eq!(mesh("--lora-rank 8 --memory 70GiB"), [1, 4]);
    assert_eq!(mesh("--lora-rank 8 --memory 6GiB"), [4, 1]);
    assert_eq!([mesh("--lora-rank 8 --ranks 2"), mesh("--lora-rank 8 --replicas 2")], [[2, 2]; 2]);
    fail(&mut plan("llama-8b", "--devices 4 --ranks 3"), 2, &["--devices 4"]);
}

#[test]
fn offload_is_chosen_only_where_it_is_needed_and_the_host_has_room() {
    let job = "--device cuda --seq-len 2048";
    let offload = |flags: &str| summary("llama-8b", &format!("{job} {flags}"))["offload"].to_string();
    assert_eq!(offload("--ranks 4 --memory 70GiB"), "[]");
    assert_eq!(offload("--ranks 4 --memory 22GiB"), r#"["optimizer"]"#);
    assert_eq!(offload("--ranks 4 --offload weights,activations"), r#"["activations","weights"]"#);
    let alone = summary("llama-8b", &format!("{job} --ranks 1 --partition uniform --offload optimizer,weights"));
    assert_near(numbers(&alone, "host_bytes")[0], 18.0 * 8.03e9, 1e-3, "2 + 4 + 12 bytes a weight");
    let refusal = run(&mut plan("llama-8b", &format!("{job} --ranks 1 --memory 22GiB --host-memory 64GiB"))).1;
    let enough = after(&refusal, "by offload, with ");
    assert!(offload(&format!("--ranks 1 --memory 22GiB --host-memory {enough}")).contains("weights"));
    fail(&mut plan("llama-8b", &format!("{job} --ranks 4 --memory 22GiB --offload none")), 2, &["nothing fits"]);
    fail(&mut plan("llama-8b", "--offload gradients"), 2, &["--offload", "gradients"]);

    let on_cpu = summary("llama-bench", "--offload optimizer");
    assert_eq!((on_cpu["offload"].to_string(), &on_cpu["host_bytes"]), ("[]".into(), &on_cpu["peak_bytes"]));
    fail(&mut plan("llama-bench", "--host-memory 10MiB"), 2, &["--host-memory is 10.0 MiB"]);
}
