//! `pipeline_gpt`, `own_model` and `girandole`, run as programs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use girandole::Key;
use serde_json::Value;

use crate::support::*;

const GIRANDOLE: &str = env!("CARGO_BIN_EXE_girandole");

fn example(name: &str) -> PathBuf {
    let path = Path::new(GIRANDOLE).with_file_name("examples").join(name);
    assert!(path.exists(), "`cargo test` builds the examples; with --test, run `cargo build --examples` first");
    path
}

/// `pipeline_gpt` on the reference case, in `folder`. Later flags override earlier ones.
fn gpt(folder: &Path, flags: &str) -> Command {
    let mut command = Command::new(example("pipeline_gpt"));
    command
        .current_dir(folder)
        .arg("--model")
        .arg(reference("gpt2-tiny"))
        .arg("--data")
        .arg(reference("gpt2-tiny/data.jsonl"));
    command.args("--batch-size 7 --steps 6 --lr 1e-3 --weight-decay 0.1 --sample 0 --threads 1".split(' '));
    command.args(flags.split_whitespace());
    command
}

/// The exit code, and all that was printed.
fn run(command: &mut Command) -> (Option<i32>, String) {
    let output = command.output().unwrap();
    (output.status.code(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

#[track_caller]
fn succeed(command: &mut Command) -> String {
    let (code, printed) = run(command);
    assert_eq!(code, Some(0), "{printed}");
    printed
}

/// The whole lines of a metrics file, without their timings.
fn metrics(path: &Path) -> Vec<Value> {
    let mut lines: Vec<Value> =
        fs::read_to_string(path).unwrap_or_default().lines().flat_map(serde_json::from_str).collect();
    lines.iter_mut().for_each(|line| drop(line.as_object_mut().unwrap().remove("seconds")));
    lines
}

fn start(command: &mut Command) -> Child {
    command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
}

fn wait_for_lines(path: &Path, count: usize) {
    let start = Instant::now();
    while metrics(path).len() < count {
        assert!(start.elapsed() < Duration::from_secs(120), "{path:?} did not reach {count} lines");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn signal(name: &str, pid: u32) {
    succeed(Command::new("sh").arg("-c").arg(format!("kill -{name} {pid}")));
}

#[test]
fn the_examples_train_with_no_files() {
    let printed = succeed(Command::new(example("pipeline_gpt")).args(["--steps", "3", "--sample", "5"]));
    assert_mentions(&printed, &["step 3/3", "loss", "tokens/s", "% on rank 1", "sample\nThe Whee"]);
    let printed = succeed(&mut Command::new(example("own_model")));
    assert!(printed.split_whitespace().last().unwrap().parse::<f64>().unwrap() < 0.1, "{printed}");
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
    let mut launcher = Command::new(GIRANDOLE);
    launcher.current_dir(&folder).args(["run", "--nproc", "2", "--"]).arg(worker.get_program()).args(worker.get_args());
    assert_eq!(run(&mut launcher).0, Some(2));
    let cases: [(&str, &[&str]); 27] = [
        ("--ranks 11", &["--ranks", "11", "10"]),
        ("--ranks 6 --schedule zbv", &["12", "10"]),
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

#[test]
fn a_run_that_diverges_fails_and_stops_saving() {
    let folder = tempfile::tempdir().unwrap();
    let (code, printed) = run(&mut gpt(folder.path(), "--lr 1e30 --steps 100 --checkpoint c --checkpoint-every 1"));
    assert!(code == Some(1) && printed.contains("diverged"), "{printed}");
    assert_eq!(girandole::Checkpoint::newest(folder.path().join("c")).unwrap().unwrap().step(), 1);
}

const LONG_RUN: &str = "--steps 150 --dropout 0.1 --warmup-steps 5 --min-lr 0 --eval-fraction 0.1 --eval-every 7";

fn assert_as_uninterrupted(folder: &Path) {
    succeed(&mut gpt(folder, &format!("{LONG_RUN} --metrics whole --export whole-model")));
    assert_eq!(metrics(&folder.join("m")), metrics(&folder.join("whole")));
    let weights = |model: &str| fs::read(folder.join(model).join("model-00002-of-00002.safetensors")).unwrap();
    assert!(weights("model") == weights("whole-model"));
}

#[test]
fn a_run_killed_at_many_moments_ends_bit_identical() {
    let (folder, flags) =
        (tempfile::tempdir().unwrap(), "--checkpoint c --checkpoint-every 1 --resume --metrics m --export model");
    let mut command = gpt(folder.path(), &format!("{LONG_RUN} {flags}"));
    for kill in 0..20 {
        let mut child = start(&mut command);
        wait_for_lines(&folder.path().join("m"), 2 + 6 * kill);
        // A step and its save take a few milliseconds each, so kills land in both.
        std::thread::sleep(Duration::from_secs_f64(0.02 * Key::new(kill as u64).uniform()));
        child.kill().unwrap();
        child.wait().unwrap();
    }
    succeed(&mut command);
    assert_as_uninterrupted(folder.path());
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
    let mut launcher = Command::new(GIRANDOLE);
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
    assert_as_uninterrupted(folder.path());
}

#[test]
fn girandole_plan_prints_a_schedule_or_exits_2() {
    let plan = |flags: &str| run(Command::new(GIRANDOLE).arg("plan").args(flags.split(' ')));
    assert_eq!(
        plan("--schedule gpipe --ranks 2 --microbatches 1 --format csv"),
        (Some(0), "0F0,0B0\n1F0,1B0\n".into())
    );
    assert_eq!(plan("--schedule gpipe --ranks 0 --microbatches 1").0, Some(2));
}
