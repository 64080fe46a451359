//! What a budget chooses, and what is said of a job that does not fit.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use girandole::candle_nn::{Module, linear};
use girandole::models::LanguageModel;
use girandole::{Checkpoint, Error, Partition, Pipeline, ScheduleKind, TensorBatch};
use serde_json::Value;

use crate::programs::*;
use crate::support::*;

pub fn plan(model: &str, flags: &str) -> Command {
    let mut command = girandole();
    command.args(["plan", "--model"]).arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/configs").join(model));
    command.args(flags.split(' '));
    command
}

pub fn summary(model: &str, flags: &str) -> Value {
    serde_json::from_str(&succeed(plan(model, flags).args(["--format", "json"]))).unwrap()
}

fn peak(summary: &Value) -> u64 {
    summary["peak_bytes"].as_array().unwrap().iter().map(|bytes| bytes.as_u64().unwrap()).max().unwrap()
}

/// The word after `start`.
pub fn after<'a>(text: &'a str, start: &str) -> &'a str {
    text.split_once(start).unwrap_or_else(|| panic!("{text}")).1.split([' ', ',', '\n']).next().unwrap()
}

#[test]
fn a_smaller_budget_is_kept_and_is_never_much_faster() {
    let job = "--ranks 4 --batch-size 16 --seq-len 4096 --dtype bf16 --device cuda --offload none --memory";
    let plans = [1000, 12, 9, 8, 7].map(|gibibytes| (gibibytes, summary("llama-1b", &format!("{job} {gibibytes}GiB"))));
    assert!(plans.iter().all(|(gibibytes, plan)| peak(plan) <= gibibytes << 30));
    let times = plans.each_ref().map(|(_, plan)| plan["makespan"].as_f64().unwrap());
    assert!(times.is_sorted_by(|a, b| *a <= 1.01 * b) && times[0] < times[4], "{times:?}");
    let recomputed = plans.map(|(_, plan)| plan["recomputed_layers"].as_array().unwrap().len());
    assert!(recomputed[0] == 0 && (1..32).contains(&recomputed[4]), "{recomputed:?}");
}

#[test]
fn what_is_given_is_kept_under_a_budget() {
    let given = "--schedule gpipe --partition 4,6 --microbatches 4 --seq-len 256 --memory 100MiB";
    let plan = summary("llama-bench", given);
    assert_eq!(
        (&plan["schedule"], &plan["microbatches"], &plan["partition"][0]),
        (&"gpipe".into(), &4.into(), &4.into())
    );
    assert!(plan["recomputed_layers"].as_array().unwrap().len() > 5 && peak(&plan) <= 100 << 20);
    fail(&mut self::plan("llama-bench", &format!("{given} --recompute-layers none")), 2, &["left open"]);
}

#[test]
fn each_way_that_a_refusal_names_does_fit() {
    let job = "--ranks 2 --batch-size 8 --seq-len 8192 --memory 80MiB";
    let (code, refusal) = run(&mut plan("llama-bench", job));
    assert!(code == Some(2) && refusal.contains("--memory: nothing fits in 80.00 MiB"), "{refusal}");
    succeed(&mut plan("llama-bench", &format!("{job} --memory {}", after(&refusal, "a budget of "))));
    succeed(&mut plan("llama-bench", &format!("{job} --seq-len {}", after(&refusal, "rows of "))));
    let job = "--ranks 2 --dtype bf16 --seq-len 256 --memory 5GiB";
    let refusal = run(&mut plan("llama-1b", job)).1;
    assert_mentions(&refusal, &["At best, rank", "optimizer", "--lora-rank 8", "--seq-len 256 --dtype bf16"]);
    succeed(&mut plan("llama-1b", &format!("{job} --lora-rank 8")));
    for budget in ["6GiB", "7GiB", "9GiB"] {
        let job = format!("{job} --memory {budget}");
        let least: usize = after(&run(&mut plan("llama-1b", &job)).1, "pipeline of ").parse().unwrap();
        succeed(&mut plan("llama-1b", &format!("{job} --ranks {least}")));
        fail(&mut plan("llama-1b", &format!("{job} --ranks {}", least - 1)), 2, &["nothing fits"]);
    }
}

#[test]
fn plan_draws_and_lists_each_ranks_memory_and_refuses_bad_flags() {
    let text =
        succeed(&mut plan("llama-bench", "--ranks 3 --schedule 1f1b --partition uniform --recompute-layers 2,3,7"));
    assert_mentions(&text, &["1f1b on 3 ranks", "recomputing layers 2-3,7", "█", "activations", " MiB  0-3\n"]);
    assert_mentions(&text, &["for --batch-size 16 --seq-len 2048 --dtype f32"]);
    assert_eq!(summary("llama-bench", "--device cuda")["dtype"], "bf16");
    let picture = succeed(&mut plan("llama-bench", "--ranks 3 --memory 1GiB --format svg"));
    assert_eq!(picture.matches("<path").count(), 3 * 6);
    assert_mentions(&picture, &[">activations<", ">budget of 1.0 GiB<", "--seq-len 2048"]);
    assert_colours_are_in_the_legend(&picture);
    assert_colours_are_in_the_legend(&succeed(&mut plan("llama-bench", "--format svg")));
    assert_eq!(summary("llama-bench", "--ranks 3 --replicas 2")["peak_bytes"].as_array().unwrap().len(), 6);
    for (flags, part) in [
        ("--memory 0", "--memory"),
        ("--memory lots", "--memory"),
        ("--recompute-layers 10", "there is no layer 10"),
        ("--recompute-layers 3-1", "--recompute-layers"),
        ("--seq-len 9000", "--seq-len"),
        ("--ranks 26 --memory 1GiB", "--ranks"),
        ("--costs 1,1,1,0", "--costs"),
    ] {
        fail(&mut plan("llama-bench", flags), 2, &[part]);
    }
}

#[test]
fn the_least_budget_and_a_loose_one_give_the_reference_and_say_what_they_chose() {
    for (case, flags) in
        [("gpt2-tiny", "--ranks 3"), ("llama-tiny", "--replicas 2 --transport tcp"), ("llama-long", "")]
    {
        let (folder, model) = (tempfile::tempdir().unwrap(), reference(case));
        let train = |budget: &str| {
            let mut command = gpt(folder.path(), &format!("{flags} --no-shuffle --metrics {budget} --memory {budget}"));
            command.arg("--model").arg(&model).arg("--data").arg(model.join("data.jsonl"));
            command
        };
        let (code, refusal) = run(&mut train("1KiB"));
        assert!(code == Some(2) && refusal.matches("nothing fits").count() == 1, "{refusal}");
        let expected: Value = serde_json::from_slice(&std::fs::read(model.join("expected.json")).unwrap()).unwrap();
        for budget in [after(&refusal, "a budget of "), "1GiB"] {
            assert_mentions(&succeed(&mut train(budget)), &[" microbatch", "the fastest that fits"]);
            let steps = metrics(&folder.path().join(budget));
            assert_eq!(steps.len(), 6);
            for (found, expected) in steps.iter().zip(expected["steps"].as_array().unwrap()) {
                for (key, tolerance) in [("loss", 1e-4), ("grad_norm", 1e-3)] {
                    assert_near(found[key].as_f64().unwrap(), expected[key].as_f64().unwrap(), tolerance, case);
                }
            }
        }
    }
}

#[test]
fn the_least_budget_holds_for_short_packed_and_ragged_batches_and_changes_no_figure() {
    let folder = tempfile::tempdir().unwrap();
    let row = |length: usize| format!("{{\"input_ids\": {:?}}}\n", Vec::from_iter((0..length).map(|at| at * 7 % 90)));
    let packed = |row: usize| {
        let lengths = if row.is_multiple_of(5) { vec![3; 8] } else { vec![24] };
        format!("{{\"input_ids\": {:?}, \"seq_lengths\": {lengths:?}}}\n", [5; 24])
    };
    let even: String = [24; 29].map(row).concat();
    let ragged: String = (0..40).map(|at| row(if (20..32).contains(&at) { 24 } else { 3 })).collect();
    for (data, flags) in [
        (&even, "--schedule interleaved"),
        (&even, "--schedule interleaved-zb --ranks 4"),
        (&even, "--schedule auto --max-held 1"),
        (&(0..32).map(packed).collect(), "--microbatches 4"),
        (&ragged, "--schedule gpipe --microbatches 2 --recompute-layers none --replicas 2"),
    ] {
        std::fs::write(folder.path().join("d.jsonl"), data).unwrap();
        let train = |more: &str| {
            let mut command = gpt(folder.path(), "--data d.jsonl --batch-size 16 --steps 3 --no-shuffle --metrics m");
            command.arg("--model").arg(reference("llama-tiny")).args(flags.split(' ')).args(more.split_whitespace());
            command
        };
        let losses = |more: &str| {
            succeed(&mut train(more));
            metrics(&folder.path().join("m")).iter().map(|step| step["loss"].as_f64().unwrap()).collect::<Vec<_>>()
        };
        let least = format!("--memory {}", after(&run(&mut train("--memory 1")).1, "a budget of "));
        for (found, expected) in losses(&least).into_iter().zip(losses("")) {
            assert_near(found, expected, 1e-5, flags);
        }
    }
}

#[test]
fn a_users_model_resumes_with_the_times_that_chose_its_microbatches() {
    let (folder, delay) = (tempfile::tempdir().unwrap(), AtomicU64::new(3));
    let model = toy(4, |index, vb| {
        let (map, delay) = (linear(8, 8, vb.pp(index))?, Duration::from_millis(delay.load(SeqCst)));
        layer(move |x, _| {
            std::thread::sleep(if (index == 0) == (delay.as_millis() == 3) { delay } else { Duration::ZERO });
            Ok(map.forward(&x[0])?.into())
        })
    });
    let batch = TensorBatch::new(noise(&[16, 8], 1), noise(&[16, 8], 2)).unwrap();
    let chosen = |checkpoint: Option<&Checkpoint>, saves: bool| {
        let job = girandole::launch(&threads(2), |comm| {
            let builder = Pipeline::builder(&model, comm).schedule(ScheduleKind::OneFOneB).memory(1 << 30);
            let mut pipeline = builder.profile_with(&batch).resume(checkpoint).build()?;
            pipeline.train_step(&batch)?;
            saves.then(|| pipeline.save(folder.path(), &[])).transpose()?;
            Ok(format!("{} {}", pipeline.layout(), pipeline.forecast().unwrap()))
        });
        job.unwrap().remove(0)
    };
    let first = chosen(None, true);
    // Now all layers but the first are slow.
    delay.store(4, SeqCst);
    assert_eq!(chosen(Checkpoint::newest(folder.path()).unwrap().as_ref(), false), first);
    assert_ne!(chosen(None, false), first);
}

#[test]
fn a_budget_that_a_users_model_cannot_keep_is_refused_on_every_rank_and_the_job_goes_on() {
    let model = toy(4, |index, vb| Ok(Box::new(linear(32, 32, vb.pp(index))?)));
    let batches = [TensorBatch::new(noise(&[64, 32], 1), noise(&[64, 32], 2)).unwrap()];
    let job = girandole::launch(&threads(2), |comm| {
        let builder = || Pipeline::builder(&model, comm.clone()).profile_with(&batches[0]);
        let Err(Error::TooLarge { reason, .. }) = builder().memory(1000).build() else { panic!("it was built") };
        Ok(builder()
            .memory(after(&reason, "a budget of ").parse::<bytesize::ByteSize>()?.0)
            .build()?
            .train_step(&batches[0])?)
    });
    assert_near(job.unwrap()[0].loss, unsplit(&model, &batches).reports[0].loss, 1e-5, "the least budget");
}

#[test]
fn a_batch_larger_than_any_that_was_planned_for_is_an_error_and_is_not_run() {
    let model = toy(2, |index, vb| Ok(Box::new(linear(32, 32, vb.pp(index))?)));
    let batches = [4, 4000].map(|rows| TensorBatch::new(noise(&[rows, 32], 1), noise(&[rows, 32], 2)).unwrap());
    let error = try_train(&threads(2), &model, &batches, |builder| builder.memory(200_000).microbatches(1)).err();
    assert_mentions(&error.unwrap().to_string(), &["this batch needs", "over the budget of 195.31 KiB"]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_job_that_no_host_holds_is_refused_before_it_allocates() {
    // 4,096 blocks of 200 million weights.
    let config = r#"{"model_type": "llama", "num_hidden_layers": 4096, "vocab_size": 256}"#;
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config).unwrap();
    fail(
        &mut gpt(folder.path(), "--model . --partition auto"),
        2,
        &["to train, the 2 ranks that share", "TiB", "It would fit with"],
    );

    let model = LanguageModel::from_config(config).unwrap();
    let error = girandole::launch(&threads(2), |comm| Ok(Pipeline::builder(&model, comm).build().map(drop)?));
    assert_mentions(&error.unwrap_err().to_string(), &["for the weights alone"]);
    let own = toy(1, |_, vb| Ok(Box::new(linear(1 << 21, 1 << 21, vb)?)));
    let error = girandole::launch(&threads(1), |comm| Ok(Pipeline::builder(&own, comm).build().map(drop)?));
    assert_mentions(&error.unwrap_err().to_string(), &["with weight, the rank's weights would take 16.0 TiB"]);
}

#[test]
fn recomputed_layers_count_in_the_automatic_partition() {
    let flags = "--ranks 2 --schedule 1f1b --microbatches 16";
    let first_stage =
        |more: &str| summary("smollm2-shape", &format!("{flags}{more}"))["partition"][0].as_f64().unwrap();
    assert!(first_stage(" --recompute-layers 1-15") + 2.0 <= first_stage(""));
    let (model, batches) = open_case("gpt2-tiny", 2);
    let found = train(&threads(2), &model, &batches, |builder| {
        builder.schedule(ScheduleKind::Auto).partition(Partition::Auto).recompute_layers([1, 2, 6, 9])
    });
    assert_same_training(&found, &unsplit(&model, &batches), "some layers recomputed");
}
