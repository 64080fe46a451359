//! The cases of `tests/faults` that come from bug reports, and oversized input.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::programs::*;
use crate::support::*;

/// Runs a case's commands in a copy of its folder, each `train` with `more` flags, and compares what it names.
fn check_case(name: &str, case: &Value, more: &str) {
    let folder = tempfile::tempdir().unwrap();
    let (copy, right) = (folder.path().join(name), &case["right"]);
    copy_folder(&fault(name), &copy);
    let run = |line: &str| {
        // The only quotes are around a prompt.
        let parts = line.strip_prefix("girandole ").unwrap().split('"').enumerate();
        let words =
            parts.flat_map(|(at, part)| if at % 2 == 0 { part.split_whitespace().collect() } else { vec![part] });
        let more = more.split_whitespace().filter(|_| line.contains(" train "));
        girandole().current_dir(&copy).args(words).args(more).output().unwrap()
    };
    let last = case["command"].as_str().unwrap().split(" && ").map(run).last().unwrap();
    let said = String::from_utf8_lossy(&last.stderr);
    assert_eq!(last.status.code(), Some(right["exit"].as_i64().unwrap_or(0) as i32), "{name}: {said}");
    for (key, value) in right.as_object().unwrap() {
        let step = || metrics(&copy.join("m.jsonl"))[0][key].as_f64().unwrap();
        match key.as_str() {
            "exit" => {}
            "message_names" => assert_mentions(&said, &[value.as_str().unwrap()]),
            "generated" => {
                assert_eq!(String::from_utf8_lossy(&last.stdout).trim_end(), value.as_str().unwrap().trim_end())
            }
            "exported_eos_token_id" => {
                let settings: Value =
                    serde_json::from_slice(&fs::read(copy.join("out/generation_config.json")).unwrap()).unwrap();
                assert_eq!(&settings["eos_token_id"], value);
            }
            "tokens" | "scored_tokens" => assert_eq!(step(), value.as_f64().unwrap(), "{name}: {key}"),
            _ => assert_near(step(), value.as_f64().unwrap(), 1e-5, &format!("{name}: {key}")),
        }
    }
}

#[test]
fn each_reported_case_gives_its_right_result() {
    let read =
        |name: String| Some((serde_json::from_slice(&fs::read(fault(&name).join("case.json")).ok()?).unwrap(), name));
    let cases: Vec<(Value, _)> = names_in(&fault("")).into_iter().filter_map(read).collect();
    assert_eq!(cases.len(), 23);
    for (case, name) in cases {
        check_case(&name, &case, "");
        if name.starts_with("adapter") || name.starts_with("packed") {
            check_case(&name, &case, "--ranks 2 --replicas 2 --schedule zbv --recompute --no-save");
        }
    }
}

#[test]
fn a_run_that_learns_to_stop_resumes_and_is_exported_so() {
    let folder = tempfile::tempdir().unwrap();
    let (copy, generate) = (folder.path().join("case"), "generate --chat --tokens 16 --prompt");
    copy_folder(&fault("lora-untrained-stop"), &copy);
    fs::rename(copy.join("model/chat_template.jinja"), copy.join("mine.jinja")).unwrap();
    let flags = "train --model model --data data.jsonl --lora-rank 8 --lr 3e-3 --sample 0 --output run --steps 100";
    fail(&mut in_folder(&copy, flags), 2, &["no chat template", "--chat-template"]);
    let said = succeed(&mut in_folder(&copy, &format!("{flags} --chat-template mine.jinja")));
    assert_mentions(&said, &["also trains the rows of the tokens"]);
    succeed(&mut in_folder(&copy, "train --output run --resume --steps 300"));
    fs::remove_file(copy.join("mine.jinja")).unwrap();
    succeed(&mut in_folder(&copy, "export --checkpoint run --merge --to merged"));
    for weights in ["--checkpoint run", "--model merged", "--model run/model", "--model model --adapter run/model"] {
        let printed = succeed(in_folder(&copy, generate).arg("Name a river.").args(weights.split(' ')));
        assert_eq!(printed, "The Tagus.\n", "{weights}");
    }
}

#[test]
fn weights_that_lack_their_tokenizer_or_are_half_downloaded_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model");
    fs::create_dir(&model).unwrap();
    for name in ["config.json", "model.safetensors"] {
        fs::copy(fault("qwen-yarn/model").join(name), model.join(name)).unwrap();
    }
    fs::write(folder.path().join("a.txt"), "The wheel began to turn.").unwrap();
    let train = |flags: &str| in_folder(folder.path(), &format!("train --model model --data a.txt --no-save {flags}"));
    fail(&mut train(""), 2, &["no tokenizer", "--byte-tokens"]);
    succeed(&mut train("--byte-tokens"));
    fs::rename(model.join("model.safetensors"), model.join("model.safetensors.part")).unwrap();
    fail(&mut train(""), 2, &["model.safetensors.part", "whole"]);
}

#[test]
#[cfg(target_os = "linux")]
fn oversized_input_is_refused_quickly_in_little_memory() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str| fault("oversized").join(name).display().to_string();
    let ids = format!("{{\"input_ids\": [{}1]}}", "1,".repeat(1 << 23));
    fs::write(folder.path().join("ids.jsonl"), ids).unwrap();
    for (flags, part) in [
        (format!("--data {}", file("long-list.parquet")), "limit of 8388608"),
        (format!("--data {}", file("one-letter.txt.gz")), "limit of 2 MiB"),
        ("--data ids.jsonl".into(), "limit of 8388608"),
        ("--model model".into(), "more work"),
    ] {
        let _ = fs::remove_dir_all(folder.path().join("model"));
        copy_folder(&fault("text-parts/model"), &folder.path().join("model"));
        fs::copy(file("doubling.jinja"), folder.path().join("model/chat_template.jinja")).unwrap();
        let (command, start) = (on_fault(folder.path(), "text-parts", &flags), Instant::now());
        fail(&mut behind(&command, "sh", &["-c", "ulimit -v 3000000; exec \"$@\"", "sh"]), 2, &[part]);
        assert!(start.elapsed() < Duration::from_secs(60), "{flags} is a hang");
    }
}

#[test]
fn escape_sequences_in_names_keys_and_errors_stay_text() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    copy_folder(&fault("text-parts"), &path("case"));
    fs::write(path("raises.jinja"), "{{ messages }}{{ raise_exception('\u{1b}[2J') }}").unwrap();
    fs::write(path("a\u{1b}[2J.jsonl"), "{").unwrap();
    fs::create_dir(path("odd")).unwrap();
    fs::write(path("odd/config.json"), "{\"model_type\": \"\u{9b}2J\"}").unwrap();
    let printed = |flags: &str, more: &[&Path]| run(in_folder(folder.path(), flags).args(more)).1;
    for said in [
        printed("train --model case/model --data", &[&path("a\u{1b}[2J.jsonl")]),
        printed("eval --model case/model --data case/data.jsonl --chat-template raises.jinja", &[]),
        printed("train --model case/model --data case/data.jsonl --output", &[&path("\u{1b}[2J")]),
        printed("plan --model odd", &[]),
    ] {
        assert!(said.contains("2J") && !said.contains(['\u{1b}', '\u{9b}']), "{said:?}");
    }
}
