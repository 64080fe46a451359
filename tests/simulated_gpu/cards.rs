//! What the trainer makes of the GPUs that it finds.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::gpu::built;

pub const GIB: u64 = 1 << 30;

/// Counts two steps of a model of `benches/configs` on cards of these sizes. Returns the exit code and all that it said.
pub fn count(folder: &Path, cards: &[u64], model: &str, flags: &str) -> (Option<i32>, String) {
    std::fs::write(folder.join("text"), "a".repeat(400_000)).unwrap();
    let mut command = Command::new(built("pipeline_gpt"));
    command.args("--device cuda --steps 2 --sample 0 --no-save --data text".split(' ')).args(flags.split(' '));
    command.arg("--model").arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/configs").join(model));
    command.env("SIMULATED_MEMORY_BYTES", Vec::from_iter(cards.iter().map(u64::to_string)).join(","));
    command.env("SIMULATED_GPUS", cards.len().to_string()).env("SIMULATED_COUNT_INTO", folder);
    let output = command.current_dir(folder).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

pub fn totals(folder: &Path, rank: usize, key: &str) -> u64 {
    let totals = std::fs::read(folder.join(format!("{rank:02}.json"))).unwrap();
    serde_json::from_slice::<Value>(&totals).unwrap()[key].as_u64().unwrap()
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_large_card_beside_a_small_one_takes_more_of_the_model() {
    let (folder, job) = (tempfile::tempdir().unwrap(), "--lora-rank 8 --batch-size 4 --seq-len 8192");
    for (cards, flags) in [([80 * GIB; 2], "--memory 22GiB,9GiB"), ([24 * GIB, 10 * GIB], "--speeds 1,1")] {
        let (code, said) = count(folder.path(), &cards, "llama-8b", &format!("{job} {flags}"));
        assert_eq!(code, Some(0), "{said}");
        let peaks = [0, 1].map(|rank| totals(folder.path(), rank, "peak_bytes"));
        assert!((12 * GIB..=22 * GIB).contains(&peaks[0]) && peaks[1] <= 9 * GIB, "{peaks:?}: {said}");
    }
}

#[test]
#[ignore = "needs the simulated driver"]
fn all_cards_are_used_as_replicas_if_the_model_fits_one_and_else_as_a_pipeline() {
    let (folder, job) = (tempfile::tempdir().unwrap(), "--lora-rank 8 --batch-size 12 --seq-len 512");
    for (bytes, division) in [(24 * GIB, "--ranks 1 --replicas 3"), (2 * GIB, "--ranks 3 --replicas 1")] {
        let (code, said) = count(folder.path(), &[bytes; 3], "llama-1b", job);
        assert!(code == Some(0) && said.contains(division), "{said}");
    }
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_job_too_large_for_its_cards_is_refused_with_a_budget_that_fits() {
    let folder = tempfile::tempdir().unwrap();
    let (code, said) =
        count(folder.path(), &[4 * GIB, 3 * GIB], "llama-1b", "--seq-len 256 --speeds 1,1 --offload none");
    assert!(code == Some(2) && said.contains("nothing fits") && said.contains("the GPUs have free"), "{said}");
    let budgets = said.split_once("(--memory ").unwrap().1.split_once(')').unwrap().0;
    let (code, said) = count(folder.path(), &[80 * GIB; 2], "llama-1b", &format!("--seq-len 256 --memory {budgets}"));
    assert_eq!(code, Some(0), "{said}");
}
