//! What a user is told when a GPU, its libraries or its limits stand in the way.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use girandole::candle_core::{DType, Device, Tensor};
use girandole::models::LanguageModel;
use girandole::{Pipeline, TensorBatch, launch};

use crate::driver::{Log, is_on_host_with, job};
use crate::gpu::built;

const TINY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference/gpt2-tiny");
const BENCH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/configs/gpt2-bench");

/// One step, with a process for each rank.
fn pipeline_gpt(flags: &[&str]) -> Command {
    let mut command = Command::new(built("pipeline_gpt"));
    command.env_remove("NCCL_RUNTIME_CONNECT").env_remove("NCCL_NVLS_ENABLE");
    command.args(["--device", "cuda", "--model", TINY]);
    if !flags.contains(&"--data") {
        command.args(["--data", &format!("{TINY}/data.jsonl")]);
    }
    command.args(["--steps", "1", "--sample", "0", "--dtype", "f32", "--no-save", "--ranks", "2"]).args(flags);
    command
}

/// Runs `pipeline_gpt` with one variable set. Returns its report if it fails, or if the driver has something to say.
fn run(variable: (&str, &str), flags: &[&str]) -> Option<String> {
    let output = pipeline_gpt(flags).env(variable.0, variable.1).output().unwrap();
    let report = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(matches!(output.status.code(), Some(0 | 1)) && !report.contains("violation"), "{report}");
    (!output.status.success() || report.contains("simulated driver")).then_some(report)
}

#[track_caller]
fn assert_has(report: Option<String>, words: &[&str]) {
    let report = report.expect("the job should fail");
    assert!(words.iter().all(|word| report.contains(word)), "{report}");
}

/// A GPT-2 of one block, with one element for each head.
fn thin_model(vocabulary: usize, heads: usize) -> String {
    format!(
        r#"{{"model_type": "gpt2", "vocab_size": {vocabulary}, "n_positions": 16384, "n_embd": {heads},
            "n_head": {heads}, "n_layer": 1}}"#
    )
}

#[test]
#[ignore = "needs the simulated driver"]
fn an_old_nccl_is_refused_with_what_to_install() {
    for (code, version) in [("22601", "2.26.1"), ("21903", "2.19.3"), ("2708", "2.7.8")] {
        let report = run(("SIMULATED_NCCL_VERSION", code), &[]);
        assert_has(report, &[&format!("it loaded NCCL {version}"), "nvidia-nccl-cu13>=2.26.2"]);
    }
    assert_eq!(run(("SIMULATED_NCCL_VERSION", "22602"), &[]), None);
}

#[test]
#[ignore = "needs the simulated driver"]
fn no_collective_connects_after_the_start_unless_the_user_says_so() {
    assert_eq!(run(("NCCL_DEBUG", ""), &["--replicas", "2"]), None);
    assert_has(run(("NCCL_RUNTIME_CONNECT", "1"), &["--replicas", "2"]), &["connects late"]);
}

#[test]
#[ignore = "needs the simulated driver"]
fn replicas_repeat_bit_for_bit_behind_an_nvswitch_unless_the_user_turns_nvls_on() {
    let weights = |variables: &[(&str, &str)]| {
        let folder = tempfile::tempdir().unwrap();
        let flags =
            ["--ranks", "1", "--replicas", "4", "--batch-size", "4", "--export", folder.path().to_str().unwrap()];
        let mut command = pipeline_gpt(&flags);
        let output = command.env("SIMULATED_COMPUTE_CAP", "90").envs(variables.iter().copied()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        std::fs::read(folder.path().join("model.safetensors")).unwrap()
    };
    let first = weights(&[]);
    assert!(weights(&[]) == first);
    assert!(weights(&[("NCCL_NVLS_ENABLE", "1")]) != first);
}

#[test]
#[ignore = "needs the simulated driver"]
fn bf16_on_an_old_card_is_refused_and_f32_is_not() {
    let turing = ("SIMULATED_COMPUTE_CAP", "75");
    assert_has(run(turing, &["--dtype", "bf16"]), &["bf16 needs a GPU of compute capability 8.0", "has 7.5"]);
    assert_eq!(run(turing, &[]), None);
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_wrong_kernel_stops_the_job_at_the_start_with_its_name_and_the_way_round() {
    let broken = |kernel, flags| run(("SIMULATED_BROKEN_KERNEL", kernel), flags);
    let report = broken("flash_128_backward_keys", &["--dtype", "bf16"]);
    assert_has(report, &["building the pipeline", "the gradient of attention with heads of 128", "--composed"]);
    assert_has(broken("adamw", &[]), &["the F32 kernel for AdamW", "--composed"]);
    assert_eq!(broken("adamw", &["--composed"]), None);
}

#[test]
#[ignore = "needs the simulated driver"]
fn running_out_of_memory_names_the_rank_its_work_and_a_way_out() {
    // Its weights take 25 MB, nearly all on the second rank.
    let model = ["--model", BENCH, "--partition", "1,9", "--schedule", "1f1b", "--memory", "1GiB"];
    let with = |free: u64, flags: &[&str]| {
        run(("SIMULATED_TAKEN_BYTES", &((80 << 30) - free).to_string()), &[&model, flags].concat())
    };
    let full = "its GPU is out of memory";
    assert_has(with(10_000_000, &[]), &["rank 1 failed", "building layer", full, "fewer layers"]);
    assert_has(with(60_000_000, &[]), &["rank 1 failed", "running a batch", full, "more ranks"]);
    let report = with(79_000_000, &["--microbatches", "1"]);
    assert_has(report, &["rank 1 failed", "in the forward of microbatch 0", full, "recomputation"]);
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_tensor_past_32_bit_counts_is_refused_before_any_kernel_sees_it() {
    let folder = tempfile::tempdir().unwrap();
    let (path, text) = (folder.path().to_str().unwrap(), folder.path().join("text"));
    std::fs::write(&text, "a".repeat(40_000)).unwrap();
    let count = |vocabulary, heads, length: &str, more: &[&str]| {
        std::fs::write(folder.path().join("config.json"), thin_model(vocabulary, heads)).unwrap();
        let flags = ["--model", path, "--data", text.to_str().unwrap(), "--batch-size", "1", "--seq-len", length];
        run(("SIMULATED_COUNT_INTO", path), &[&flags, more].concat())
    };
    // Neither the scores nor the logits of a whole row ever exist.
    assert_eq!(count(1 << 18, 32, "8193", &[]), None);
    assert_has(
        count(256, 520, "16384", &["--composed"]),
        &["attention's scores would have the shape [520, 256,", "2^31"],
    );
    assert_has(count(1 << 22, 513, "8", &[]), &["wte.weight would have the shape [4194304, 513]"]);
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_token_or_label_outside_the_vocabulary_names_its_row() {
    if !is_on_host_with(&[]) {
        return;
    }
    let (model, mut reads) = (LanguageModel::open(TINY).unwrap(), Vec::new());
    let table = |odd: i64| Tensor::new(&[[1, 2, 3], [4, 5, 6], [7, 8, 9], [1, 2, odd]], &Device::Cpu).unwrap();
    for (token, label, words, dtype) in [
        (101, 0, "the token 101", DType::F32),
        (-1, 0, "the token -1", DType::F32),
        (0, 101, "the label 101", DType::BF16),
    ] {
        let batch = TensorBatch::new(table(token), table(label)).unwrap();
        let error = launch(&job(2), |comm| {
            Pipeline::builder(&model, comm).microbatches(2).dtype(dtype).build()?.train_step(&batch)?;
            Ok(())
        });
        assert_has(error.err().map(|error| error.to_string()), &[words, "at position 2 of row 3 of the batch"]);
        reads.push(Log::take().count(0, "download"));
    }
    assert_eq!(reads, [1, 0, 1], "only the trial of the kernels reads from the device, once for a dtype");
}

#[test]
#[ignore = "needs the simulated driver"]
fn transfers_in_flight_do_not_time_out_while_the_job_is_suspended() {
    let flags = ["--steps", "4", "--batch-size", "4", "--microbatches", "2", "--timeout", "10"];
    let mut job = pipeline_gpt(&flags).stderr(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(job.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.starts_with("step 1/")));
    // The host runs ahead of the GPU, so within a step some transfer is always in flight.
    for (pause, signal) in [(50, "-TSTP"), (11_000, "-CONT")] {
        std::thread::sleep(Duration::from_millis(pause));
        assert!(Command::new("kill").args([signal, &job.id().to_string()]).status().unwrap().success());
    }
    let rest: Vec<_> = lines.collect();
    assert!(job.wait().unwrap().success(), "{rest:?}");
}
