//! `eval`, `generate`, `export` and `--resume` on a chosen checkpoint, or on an adapter.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use girandole::models::{LanguageModel, Sampling};
use girandole::{Pipeline, launch};
use serde_json::Value;

use crate::programs::*;
use crate::support::*;

fn eval(folder: &Path, flags: &str) -> Value {
    let output = in_folder(folder, &format!("eval --format json --data held.jsonl {flags}")).output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

/// A run whose held-out loss falls until step 2, and is worse from then on. Returns that loss by step.
fn run_that_worsens(folder: &Path, flags: &str) -> Vec<f64> {
    copy_folder(&reference("llama-tiny"), &folder.join("model"));
    fs::copy(folder.join("model/data.jsonl"), folder.join("held.jsonl")).unwrap();
    let data = "--model model --data model/data.jsonl --eval-data held.jsonl --eval-every 1 --batch-size 38";
    succeed(&mut in_folder(folder, &format!("train {data} --output run --steps 2 --lr 1e-2 {flags}")));
    assert_mentions(
        &succeed(&mut in_folder(folder, "train --output run --resume --steps 4 --lr 0.2")),
        &["best        step 2"],
    );
    metrics(&folder.join("run/metrics.jsonl")).iter().filter_map(|line| line["eval_loss"].as_f64()).collect()
}

#[test]
fn eval_gives_the_trainers_held_out_loss_for_any_weights() {
    for adapter in ["", "--lora-rank 4"] {
        let folder = tempfile::tempdir().unwrap();
        let (folder, losses) = (folder.path(), run_that_worsens(folder.path(), adapter));
        let merge = if adapter.is_empty() { "" } else { "--merge" };
        succeed(&mut in_folder(folder, &format!("export --checkpoint run --step best --to best {merge}")));
        let mut cases = vec![
            ("--model model", 0),
            ("--checkpoint run", 4),
            ("--checkpoint run/checkpoints --step best --ranks 3 --transport tcp", 2),
            ("--model model --checkpoint run --step 2 --batch-size 5", 2),
            ("--model best", 2),
        ];
        if !adapter.is_empty() {
            succeed(&mut in_folder(folder, "export --model model --adapter run/model --merge --to merged"));
            cases.extend([("--model model --adapter run/model", 4), ("--model merged", 4)]);
        }
        let scored = metrics(&folder.join("run/metrics.jsonl"))[1]["scored_tokens"].clone();
        for (flags, step) in cases {
            let found = eval(folder, flags);
            assert_near(found["loss"].as_f64().unwrap(), losses[step], 1e-5, flags);
            assert_eq!(found["scored_tokens"], scored);
        }
        assert_mentions(&succeed(&mut in_folder(folder, "eval --model model --data held.jsonl")), &["perplexity"]);
        fail(&mut in_folder(folder, "eval --checkpoint run --step 3 --data held.jsonl"), 2, &["--step", "2, 4"]);
    }
}

#[test]
fn a_resume_from_an_earlier_step_sets_the_later_ones_aside() {
    let folder = tempfile::tempdir().unwrap();
    let (losses, checkpoints) = (run_that_worsens(folder.path(), ""), folder.path().join("run/checkpoints"));
    let said = succeed(&mut in_folder(folder.path(), "train --output run --resume --step best --lr 1e-3"));
    assert_mentions(&said, &["resuming after step 2", "set-aside-1"]);
    assert_eq!((steps_in(&checkpoints), steps_in(&checkpoints.join("set-aside-1"))), (vec![3, 4], vec![4]));
    assert!(eval(folder.path(), "--checkpoint run")["loss"].as_f64().unwrap() < losses[2]);
}

#[test]
fn generate_takes_a_checkpoint_as_it_takes_its_export() {
    let folder = tempfile::tempdir().unwrap();
    succeed(&mut on_fault(folder.path(), "export-templates", "--output run --steps 9 --lr 0.01"));
    let generate =
        |flags: &str| succeed(&mut in_folder(folder.path(), &format!("generate --prompt the --tokens 9 {flags}")));
    let of_base = generate(&format!("--model {}", fault("export-templates/model").display()));
    assert!(
        generate("--checkpoint run --step 9") == generate("--model run/model")
            && generate("--checkpoint run") != of_base
    );
}

#[test]
fn a_conversation_holds_every_earlier_turn_and_outlasts_the_deadline() {
    let model = LanguageModel::open(fault("export-templates/model")).unwrap().frozen();
    let expected = launch(&threads(1), |comm| {
        let (mut pipeline, mut turns) =
            (Pipeline::builder(&model, comm).build()?, vec![("system", "otter".to_string())]);
        for line in ["the otter", "walks"] {
            turns.push(("user", line.into()));
            let prompt = model.tokenizer().conversation_prompt(&turns)?;
            let mut tokens = model.sample(&mut pipeline, &prompt, Sampling::new(3).temperature(0.0))?;
            tokens.retain(|token| !model.end_tokens().contains(token));
            turns.push(("assistant", model.tokenizer().decode(&tokens)?));
        }
        Ok(format!("{}\n{}\n", turns[2].1, turns[4].1))
    });
    for (flags, pause) in [("", 0), ("--ranks 2 --transport tcp --timeout 2", 3)] {
        let mut command = girandole();
        command.args(format!("generate --chat --system otter --tokens 3 {flags}").split_whitespace());
        command.arg("--model").arg(fault("export-templates/model"));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut input = child.stdin.take().unwrap();
        input.write_all(b"the otter\r\n\n").unwrap();
        std::thread::sleep(std::time::Duration::from_secs(pause));
        input.write_all(b"walks").unwrap();
        drop(input);
        let output = child.wait_with_output().unwrap();
        assert_eq!(
            (output.status.code(), &*String::from_utf8_lossy(&output.stdout)),
            (Some(0), &*expected.as_ref().unwrap()[0])
        );
    }
}

#[test]
fn eval_takes_the_runs_balance_loss() {
    let (folder, data) = (tempfile::tempdir().unwrap(), reference("mixtral-tiny/data.jsonl"));
    succeed(&mut plain(folder.path(), "mixtral-tiny", "--output run --steps 1 --sample 0 --balance-loss 0"));
    let of = |weights: &str| succeed(in_folder(folder.path(), &format!("eval {weights} --data")).arg(&data));
    assert!(!of("--checkpoint run").contains("balance_loss") && of("--model run/model").contains("balance_loss"));
}
