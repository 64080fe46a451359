//! `pipeline_gpt`, `own_model` and `girandole`, run as programs.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use girandole::Key;
use serde_json::Value;

use crate::programs::*;
use crate::support::*;

#[test]
fn the_examples_train_with_no_files() {
    let folder = tempfile::tempdir().unwrap();
    let flags = "--steps 3 --sample 5 --metrics m".split(' ');
    let printed = succeed(Command::new(example("pipeline_gpt")).current_dir(&folder).args(flags));
    assert_mentions(&printed, &["step 3/3", "held out    loss", "tokens/s", "% on rank 1", "sample\n"]);
    assert_eq!(metrics(&folder.path().join("m")).len(), 5, "three steps and two evaluations");
    assert_eq!(names_in(folder.path()), ["m"]);
    let printed = succeed(&mut Command::new(example("own_model")));
    assert!(printed.split_whitespace().last().unwrap().parse::<f64>().unwrap() < 0.1, "{printed}");
}

#[test]
fn a_default_run_resumes_and_its_metrics_have_its_evaluations() {
    let folder = tempfile::tempdir().unwrap();
    let train = |name: &str, steps: u64| {
        let flags =
            format!("--batch-size 2 --sample 0 --checkpoint {name} --resume --metrics {name}.jsonl --steps {steps}");
        succeed(Command::new(example("pipeline_gpt")).current_dir(&folder).args(flags.split_whitespace()));
        metrics(&folder.path().join(format!("{name}.jsonl")))
    };
    train("resumed", 1);
    let (resumed, whole) = (train("resumed", 2), train("whole", 2));
    assert_eq!(resumed[3..], whole[2..]);
    assert!(whole[3]["eval_loss"].is_f64(), "{whole:?}");
}

#[test]
fn every_colour_of_a_timeline_is_in_its_legend() {
    let folder = tempfile::tempdir().unwrap();
    succeed(&mut gpt(folder.path(), "--schedule zbv --replicas 2 --steps 2 --trace t.svg"));
    assert_colours_are_in_the_legend(&fs::read_to_string(folder.path().join("t.svg")).unwrap());
}

#[test]
fn flags_give_the_reference_case_in_processes_with_a_trace() {
    let folder = tempfile::tempdir().unwrap();
    let flags = "--no-shuffle --ranks 3 --transport tcp --microbatches 3,1,3 --schedule zbv --metrics m --trace t";
    succeed(&mut gpt(folder.path(), flags));
    let expected: Value = serde_json::from_slice(&fs::read(reference("gpt2-tiny/expected.json")).unwrap()).unwrap();
    let found = metrics(&folder.path().join("m"));
    for (index, expected) in expected["steps"].as_array().unwrap().iter().enumerate() {
        for (key, tolerance) in [("step", 0.0), ("scored_tokens", 0.0), ("loss", 1e-4), ("grad_norm", 1e-3)] {
            assert_near(found[index][key].as_f64().unwrap(), expected[key].as_f64().unwrap(), tolerance, key);
        }
    }
    let first = open_case("gpt2-tiny", 1).1[0].tokens().map(|row| row.len() - 1).sum::<usize>();
    assert_eq!((&found[0]["lr"], &found[0]["tokens"]), (&1e-3.into(), &first.into()));
    let trace: Value = serde_json::from_slice(&fs::read(folder.path().join("t")).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let pids: Vec<_> = events.iter().filter(|event| event["name"] == "4F2").map(|event| &event["pid"]).collect();
    assert_eq!(pids, [1; 5]);
}

#[test]
fn a_bad_flag_or_file_exits_2_before_training_and_names_the_value() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
    fs::create_dir(folder.path().join("cut")).unwrap();
    write("cut/config.json", &fs::read(reference("gpt2-tiny/config.json")).unwrap());
    write("cut/model.safetensors", &fs::read(reference("gpt2-tiny/model.safetensors")).unwrap()[..200_000]);
    write("beyond.jsonl", b"{\"input_ids\": [1, 2]}\n{\"input_ids\": [1, 101]}\n");
    write("broken.jsonl", b"{\"input_ids\": [1, 2]}\n{\"input_ids\": [1,\n");
    write("empty.txt", b"");
    write("fine.jsonl", b"{\"input_ids\": [1, 2]}\n");
    write("bad.csv", b"0F0,0X0\n");
    succeed(&mut gpt(folder.path(), "--checkpoint saved --steps 1"));
    succeed(&mut gpt(folder.path(), "--checkpoint damaged --steps 1"));
    let part = "damaged/step-00000001/part-1.safetensors";
    let bytes = fs::read(folder.path().join(part)).unwrap();
    write(part, &[&bytes[..bytes.len() - 4], b"oops"].concat());
    let worker = gpt(folder.path(), "--checkpoint damaged --resume");
    let mut launcher = girandole();
    launcher.current_dir(&folder).args(["run", "--nproc", "2", "--"]).arg(worker.get_program()).args(worker.get_args());
    assert_eq!(run(&mut launcher).0, Some(2));
    let cases: [(&str, &[&str]); 29] = [
        ("--ranks 26", &["--ranks", "26", "10"]),
        ("--ranks 6 --schedule zbv --partition uniform", &["12", "10"]),
        ("--ranks 0", &["--ranks", "0"]),
        ("--microbatches 3,1,2", &["--microbatches 3,1,2", "7"]),
        ("--microbatches 0", &["--microbatches", "0"]),
        ("--partition 3,5", &["--partition", "3,5"]),
        ("--schedule 2f2b", &["--schedule", "2f2b"]),
        ("--schedule bad.csv", &["bad.csv", "0X0"]),
        ("--schedule gpipe --max-held 1", &["--max-held", "1"]),
        ("--seq-len 33", &["--seq-len 33", "32"]),
        ("--lr nan", &["--lr", "nan"]),
        ("--dropout 1", &["--dropout", "1"]),
        ("--eval-fraction 0.999", &["--eval-fraction", "0.999"]),
        ("--data beyond.jsonl", &["beyond.jsonl, line 2", "101"]),
        ("--data broken.jsonl --transport tcp", &["broken.jsonl, line 2"]),
        ("--data empty.txt", &["empty.txt", "empty"]),
        ("--data missing.txt", &["missing.txt"]),
        ("--data fine.jsonl --trace fine.jsonl", &["--trace fine.jsonl"]),
        ("--checkpoint saved --resume --trace saved/step-00000001/manifest.json", &["--trace saved/"]),
        ("--checkpoint damaged --resume", &["damaged/step-00000001/part-1.safetensors is damaged"]),
        ("--checkpoint c --keep 0", &["--keep", "0"]),
        ("--data-format xml", &["--data-format", "xml"]),
        ("--min-lr 0.5", &["--min-lr 0.5"]),
        ("--eval-fraction 0 --eval-every 2", &["--eval-every 2"]),
        ("--data /dev/null --transport tcp", &["--data /dev/null", "plain file"]),
        ("--model cut", &["model.safetensors", "200000"]),
        ("--model ./missing", &["--model", "./missing"]),
        ("--checkpoint saved", &["saved", "--resume"]),
        ("--checkpoint saved --resume --data fine.jsonl", &["--resume", "38 rows"]),
    ];
    for (flags, parts) in cases {
        let (code, printed) = run(&mut gpt(folder.path(), flags));
        assert!(
            code == Some(2) && !printed.contains("panicked") && !printed.contains("parameters,"),
            "{flags}: {printed}"
        );
        assert_mentions(&printed, parts);
    }
}

const LONG_RUN: &str = "--steps 150 --dropout 0.1 --warmup-steps 5 --min-lr 0 --eval-fraction 0.1 --eval-every 7";

fn assert_as_uninterrupted(folder: &Path, layout: &str) {
    succeed(&mut gpt(folder, &format!("{LONG_RUN} {layout} --metrics whole --export whole-model")));
    assert_eq!(metrics(&folder.join("m")), metrics(&folder.join("whole")));
    assert!(contents(&folder.join("model")) == contents(&folder.join("whole-model")));
}

#[test]
fn a_run_killed_at_many_moments_ends_bit_identical() {
    for layout in ["", "--replicas 2 --dtype bf16 --memory 1000KiB"] {
        let (folder, flags) =
            (tempfile::tempdir().unwrap(), "--checkpoint c --checkpoint-every 1 --resume --metrics m --export model");
        let mut command = gpt(folder.path(), &format!("{LONG_RUN} {layout} {flags}"));
        for kill in 0..20 {
            let mut child = start(&mut command);
            wait_for_lines(&folder.path().join("m"), 2 + 6 * kill);
            // A step and its save take a few milliseconds each, so kills land in both.
            std::thread::sleep(Duration::from_secs_f64(0.02 * Key::new(kill as u64).uniform()));
            child.kill().unwrap();
            child.wait().unwrap();
        }
        succeed(&mut command);
        assert_as_uninterrupted(folder.path(), layout);
    }
}

#[test]
fn a_stop_signal_saves_at_the_next_step_boundary() {
    for (name, transport) in [("TERM", "tcp"), ("INT", "threads")] {
        let folder = tempfile::tempdir().unwrap();
        let mut child = start(&mut gpt(
            folder.path(),
            &format!("--steps 1000000 --checkpoint c --metrics m --transport {transport}"),
        ));
        wait_for_lines(&folder.path().join("m"), 3);
        signal(name, child.id());
        assert!(child.wait().unwrap().success());
        let saved = girandole::Checkpoint::newest(folder.path().join("c")).unwrap().unwrap();
        assert_eq!(saved.step() as usize, metrics(&folder.path().join("m")).len());
    }
}

#[test]
fn restarts_carry_a_job_through_a_killed_worker() {
    let folder = tempfile::tempdir().unwrap();
    let worker = gpt(
        folder.path(),
        &format!("{LONG_RUN} --checkpoint c --checkpoint-every 4 --resume --metrics m --export model"),
    );
    let mut launcher = girandole();
    launcher.current_dir(&folder).args(["run", "--nproc", "2", "--max-restarts", "1", "--"]);
    launcher
        .args(["sh", "-c", "echo $$ >> pids-$RANK; exec \"$@\"", "sh"])
        .arg(worker.get_program())
        .args(worker.get_args());
    let mut launcher = start(&mut launcher);
    wait_for_lines(&folder.path().join("m"), 10);
    let pids = || fs::read_to_string(folder.path().join("pids-1")).unwrap();
    signal("KILL", pids().trim().parse().unwrap());
    assert!(launcher.wait().unwrap().success());
    assert_eq!(pids().lines().count(), 2);
    assert_as_uninterrupted(folder.path(), "");
}

/// `girandole train` with the arguments of a `pipeline_gpt`.
fn as_train(example: &Command) -> Command {
    let mut command = girandole();
    command.current_dir(example.get_current_dir().unwrap()).arg("train").args(example.get_args());
    command
}

#[test]
fn girandole_train_is_pipeline_gpt_and_shows_its_rate_its_time_left_and_its_events() {
    let folder = tempfile::tempdir().unwrap();
    succeed(&mut gpt(folder.path(), "--transport tcp --metrics example"));
    let printed = succeed(
        as_train(&gpt(folder.path(), "--transport tcp --metrics command")).env("RUST_LOG", "girandole_runtime=debug"),
    );
    assert_eq!(metrics(&folder.path().join("command")), metrics(&folder.path().join("example")));
    assert_mentions(&printed, &["lr 1.00e-3", "s left", "action{action=0F0}"]);
    assert!(!printed.contains("girandole_comm"));
    assert_mentions(&succeed(gpt(folder.path(), "").env("RUST_LOG", "a=b=c")), &["warning: RUST_LOG"]);
}

#[test]
fn epochs_end_with_the_data_also_after_a_resume_with_another_batch_size() {
    let (folder, case) = (tempfile::tempdir().unwrap(), reference("gpt2-tiny"));
    let tokens_after = |flags: &str| {
        let mut command = girandole();
        command.current_dir(&folder).args("train --sample 0 --checkpoint c --resume --metrics m".split(' '));
        succeed(command.arg("--model").arg(&case).arg("--data").arg(case.join("data.jsonl")).args(flags.split(' ')));
        let steps = metrics(&folder.path().join("m"));
        (steps.len(), steps.iter().map(|step| step["tokens"].as_u64().unwrap()).sum::<u64>())
    };
    // It has 38 rows.
    let (steps, epoch) = tokens_after("--batch-size 7 --epochs 1");
    assert_eq!((steps, tokens_after("--batch-size 7 --steps 8").0), (6, 8));
    assert_eq!(tokens_after("--batch-size 20 --epochs 3"), (12, 3 * epoch));
    assert_eq!(tokens_after("--batch-size 20 --epochs 2"), (12, 3 * epoch));
    assert_eq!(tokens_after("--batch-size 4 --epochs 3.5").0, 12 + 5);
    assert_eq!(tokens_after("--batch-size 4 --epochs 4.1").0, 17 + 5 + 1);
    fail(&mut gpt(folder.path(), "--epochs 1 --steps 2"), 2, &["--epochs", "--steps"]);
}

#[test]
fn girandole_export_writes_what_training_would_in_either_dtype_and_refuses_the_rest() {
    let folder = tempfile::tempdir().unwrap();
    let export = |case: &str, flags: &str| {
        let mut command = girandole();
        command.current_dir(&folder).args(["export", "--model"]).arg(reference(case)).args(flags.split(' '));
        command
    };
    for dtype in ["f32", "bf16"] {
        let flags = format!("--ranks 1 --replicas 2 --checkpoint c --resume --export trained --export-dtype {dtype}");
        succeed(&mut gpt(folder.path(), &flags));
        succeed(&mut export("gpt2-tiny", &format!("--checkpoint c --to later --export-dtype {dtype}")));
        assert!(contents(&folder.path().join("later")) == contents(&folder.path().join("trained")));
        let weights = girandole::TensorFile::open(&folder.path().join("later/model.safetensors")).unwrap();
        assert!(weights.names().iter().all(|name| weights.form(name).unwrap().0.as_str() == dtype));
    }
    fail(&mut export("llama-tiny", "--checkpoint c --to other"), 2, &["--checkpoint", "foreign"]);
    fail(&mut export("gpt2-tiny", "--checkpoint nothing --to other"), 2, &["holds no checkpoint"]);
    fs::write(folder.path().join("later/config.json"), "mine").unwrap();
    fail(&mut export("gpt2-tiny", "--checkpoint c --to later"), 2, &["--to", "would be lost"]);
}

#[test]
fn girandole_plan_prints_a_schedule_or_exits_2() {
    let plan = |flags: &str| run(girandole().arg("plan").args(flags.split(' ')));
    assert_eq!(
        plan("--schedule gpipe --ranks 2 --microbatches 1 --format csv"),
        (Some(0), "0F0,0B0\n1F0,1B0\n".into())
    );
    assert_eq!(plan("--schedule gpipe --ranks 0 --microbatches 1").0, Some(2));
}
