//! Training with the host's memory. A violation would abort the process.

use std::path::Path;
use std::process::Command;

use girandole::candle_core::DType;
use girandole::models::{Cursor, Dataset, LanguageModel, Lora};
use girandole::{Checkpoint, Pipeline, PipelineBuilder, ScheduleKind, launch};
use serde_json::Value;

use crate::cards::{GIB, count, totals};
use crate::driver::{Log, job};
use crate::forecast_cases::{compare, foretold};
use crate::gpu::built;
use crate::training::{GPT2, LLAMA};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const ALL: &str = "activations,optimizer,weights";

type Configure = fn(PipelineBuilder) -> PipelineBuilder;

/// Trains, saves, resumes, accumulates and evaluates. Returns the bits of every figure, and the checkpoints' checksums.
fn train(model: &LanguageModel, ranks: usize, configure: Configure, offload: &str) -> (Vec<u64>, Vec<Vec<u8>>) {
    let data = Dataset::open(format!("{ROOT}/tests/reference/gpt2-tiny/data.jsonl"), model, None).unwrap();
    let (folder, mut cursor) = (tempfile::tempdir().unwrap(), Cursor::new(None));
    let batches = [7, 5, 4].map(|rows| data.next_batch(&mut cursor, rows).unwrap());
    let mut figures = Vec::new();
    for _ in 0..2 {
        let checkpoint = Checkpoint::newest(folder.path()).unwrap();
        let outcome = launch(&job(ranks), |comm| {
            let builder = Pipeline::builder(model, comm).microbatches(4).profile_with(&batches[0]).clip(1.0);
            let builder = builder.resume(checkpoint.as_ref()).offload(offload.parse()?);
            let mut pipeline = configure(builder).build()?;
            let (first, mut gradients) = (pipeline.train_step(&batches[0])?, Vec::new());
            batches[1..].iter().try_for_each(|batch| pipeline.accumulate(batch))?;
            let second = pipeline.step_inspecting(|_, gradient| gradients.push(gradient))?;
            pipeline.save(folder.path(), &[])?;
            let mut own = vec![first.loss, first.grad_norm, second.loss, second.grad_norm];
            own.push(pipeline.evaluate(&batches[2])?.sum);
            for tensor in gradients.into_iter().chain(pipeline.weights()?.into_values()) {
                own.push(
                    tensor
                        .to_device(&girandole::candle_core::Device::Cpu)?
                        .to_dtype(DType::F64)?
                        .sum_all()?
                        .to_scalar()?,
                );
            }
            Ok(own)
        });
        figures.extend(
            outcome.unwrap_or_else(|error| panic!("{offload}: {error}")).concat().into_iter().map(f64::to_bits),
        );
        let log = Log::take();
        let copies = (0..ranks).map(|device| (log.streams(device, "pinned download"), log.streams(device, "launch")));
        let copies: Vec<_> = copies.filter(|(own, _)| !own.is_empty()).collect();
        assert!(copies.is_empty() == (offload == "none") && copies.iter().all(|(own, others)| own.is_disjoint(others)));
    }
    let manifest =
        |step| std::fs::read(Checkpoint::at(folder.path(), step).unwrap().path().join("manifest.json")).unwrap();
    (figures, vec![manifest(2), manifest(4)])
}

#[test]
#[ignore = "needs the simulated driver"]
fn every_form_gives_the_resident_runs_bits() {
    let open = |config| LanguageModel::from_config(config).unwrap().dropout(0.1);
    let every_form = [
        "activations",
        "optimizer",
        "weights",
        "activations,optimizer",
        "activations,weights",
        "optimizer,weights",
        ALL,
    ];
    let cases: [(LanguageModel, usize, Configure, &[&str]); 5] = [
        (
            open(LLAMA),
            1,
            |own| own.schedule(ScheduleKind::LoopedBfs).chunks(4).dtype(DType::BF16).recompute(true),
            &every_form,
        ),
        (open(GPT2), 2, |own| own.schedule(ScheduleKind::InterleavedZb).chunks(4).recompute_layers([1, 2, 5]), &[ALL]),
        (open(GPT2), 4, |own| own.schedule(ScheduleKind::Zbv).replicas(2).dtype(DType::BF16).recompute(true), &[ALL]),
        (open(LLAMA), 2, |own| own.schedule(ScheduleKind::OneFOneB).max_slice(5).recompute(true), &[ALL]),
        (
            open(LLAMA).lora(Lora::new(2)).unwrap().quantize_nf4(),
            2,
            |own| own.schedule(ScheduleKind::LoopedBfs).chunks(4).replicas(2).recompute(true),
            &[ALL],
        ),
    ];
    for (index, (model, ranks, configure, forms)) in cases.iter().enumerate() {
        let resident = train(model, *ranks, *configure, "none");
        for form in *forms {
            assert!(train(model, *ranks, *configure, form) == resident, "case {index} with {form}");
        }
    }
}

fn train_tiny(flags: &str) -> Command {
    let mut command = Command::new(built("pipeline_gpt"));
    command.current_dir(format!("{ROOT}/tests/reference/llama-tiny"));
    command.args(
        "--model . --data data.jsonl --device cuda --ranks 1 --steps 1 --sample 0 --no-save --batch-size 8".split(' '),
    );
    command.args("--microbatches 8".split(' ').chain(flags.split(' ')));
    command
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_copy_whose_wait_is_lost_is_caught() {
    for lost in ["pinned upload", "pinned download", "start"] {
        for form in ["none", "activations --schedule gpipe", "optimizer", "weights"] {
            let output = train_tiny(&format!("--offload {form}")).env("SIMULATED_LOST_WAIT", lost).output().unwrap();
            let is_caught = String::from_utf8_lossy(&output.stderr).contains("violation");
            assert_eq!(
                (output.status.success(), is_caught),
                (form == "none", form != "none"),
                "{lost}, {form}: {output:?}"
            );
        }
    }
}

#[test]
#[ignore = "needs the simulated driver"]
fn the_trace_shows_the_copies() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let output = train_tiny(&format!("--offload {ALL} --trace {}", file.path().display())).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let trace: Value = serde_json::from_slice(&std::fs::read(file.path()).unwrap()).unwrap();
    let copies = || trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["cat"] == "copy");
    for name in ["fetch the weights and gradients of stage 1", "store the activations of 1F0", "store lm_head.weight"] {
        assert!(copies().any(|event| event["name"] == name && event["tid"] != 0), "{name}");
    }
}

#[test]
#[ignore = "needs the simulated driver"]
fn large_jobs_fit_small_cards_as_foretold() {
    for (ranks, job) in
        [(4, "--seq-len 2048"), (1, "--seq-len 2048"), (4, "--lora-rank 8 --batch-size 1 --seq-len 131072")]
    {
        let (folder, flags) =
            (tempfile::tempdir().unwrap(), format!("--ranks {ranks} {job} --host-memory 160GiB --memory 22528MiB"));
        let (code, said) = count(folder.path(), &[80 * GIB; 4], "llama-8b", &flags);
        assert!(code == Some(0) && said.contains("offloading"), "{said}");
        let planned = format!("--device cuda --model {ROOT}/benches/configs/llama-8b {flags}");
        let foretold =
            foretold(Command::new(built("girandole")), &Vec::from_iter(planned.split(' ').map(String::from)));
        let peaks = Vec::from_iter((0..ranks).map(|rank| totals(folder.path(), rank, "peak_bytes") as f64));
        assert!(compare(&flags, &foretold, &peaks));
        let waits = Vec::from_iter((0..ranks).map(|rank| totals(folder.path(), rank, "synchronisations")));
        assert!(waits.iter().all(|&count| count < 16), "no copy is to pageable memory: {waits:?}");
    }
}

#[test]
#[ignore = "needs the simulated driver"]
fn the_bytes_of_weights_and_gradients_do_not_grow_with_the_microbatches() {
    let [few, many] = [4, 8].map(|microbatches| {
        let folder = tempfile::tempdir().unwrap();
        let flags = format!("--ranks 1 --chunks 6 --schedule looped-bfs --seq-len 512 --microbatches {microbatches}");
        let flags = format!("{flags} --offload optimizer,weights --host-memory 160GiB");
        let (code, said) = count(folder.path(), &[80 * GIB], "llama-1b", &flags);
        assert_eq!(code, Some(0), "{said}");
        ["uploaded_bytes", "downloaded_bytes"].map(|key| totals(folder.path(), 0, key))
    });
    assert!(few[1] > 20 * GIB && few[1] == many[1] && few[0].abs_diff(many[0]) < 1 << 20, "{few:?} and {many:?}");
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_job_that_exceeds_the_hosts_memory_is_refused_at_the_start() {
    let refusal = |folder: &Path, flags: &str| {
        let (code, said) =
            count(folder, &[24 * GIB], "llama-8b", &format!("--seq-len 2048 --host-memory 64GiB{flags}"));
        assert!(code == Some(2) && totals(folder, 0, "peak_bytes") < GIB, "{said}");
        said
    };
    let folder = tempfile::tempdir().unwrap();
    assert!(refusal(folder.path(), "").contains("of a host's memory (--host-memory 13"));
    assert!(refusal(folder.path(), " --offload optimizer,weights").contains("--host-memory is 64.0 GiB"));
}
