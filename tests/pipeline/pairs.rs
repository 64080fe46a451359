//! Preference pairs: their shared prompt, DPO beside TRL, and the reference across resumes.

use std::fs;
use std::path::Path;
use std::process::Command;

use girandole::models::{Dataset, LanguageModel, Pairwise, Reference, TokenBatch};
use girandole::{Batch, MaxSlice, Pipeline, ScheduleKind};
use serde_json::{Value, json};

use crate::programs::*;
use crate::support::*;

fn lines(rows: &[Value]) -> String {
    rows.iter().map(|row| format!("{row}\n")).collect()
}

fn open(model: &LanguageModel, rows: &[Value], length: Option<usize>) -> Result<Dataset, String> {
    let file = tempfile::Builder::new().suffix(".jsonl").tempfile().unwrap();
    fs::write(&file, lines(rows)).unwrap();
    Dataset::open(file.path(), model, length).map_err(|error| error.to_string())
}

fn batch(model: &LanguageModel, rows: &[Value]) -> TokenBatch {
    open(model, rows, None).unwrap().batches(rows.len()).next().unwrap().unwrap()
}

fn measured(model: &LanguageModel, batch: &TokenBatch) -> Reference {
    let pairwise = Pairwise::dpo(model, 0.1);
    let job = girandole::launch(&threads(1), |comm| {
        let mut reference = Reference::new(model)?;
        reference.measure(&mut Pipeline::builder(&pairwise, comm).build()?, batch)?;
        Ok(reference)
    });
    job.unwrap().remove(0)
}

#[test]
fn a_pair_gives_the_gradients_of_its_two_whole_rows_in_every_family_and_any_slices() {
    let pairs =
        [("ABCDEFGHIJKLM", "NOPQRS", "TUVWXYZ01"), ("2", "345", "6"), ("789AB", "", "CCD"), ("EFGH", "IJK", "IJL")];
    let of_pairs =
        pairs.map(|(prompt, chosen, rejected)| json!({ "prompt": prompt, "chosen": chosen, "rejected": rejected }));
    let apart = pairs.map(|(prompt, a, b)| [a, b].map(|answer| json!({ "prompt": prompt, "completion": answer })));
    for case in ["gpt2-tiny", "mistral-tiny", "gemma3-tiny", "gpt-oss-tiny", "qwen3.5-tiny", "qwen3.5-moe-tiny"] {
        let model = LanguageModel::open(reference(case)).unwrap().byte_tokens().for_pairs();
        let (forked, whole) = (batch(&model, &of_pairs), batch(&model, apart.as_flattened()));
        assert_eq!(forked.input_tokens(), whole.input_tokens() - (12 + 4 + 3));
        let (each, expected) = (4.0 / whole.scored_tokens() as f64, unsplit(&model, &[whole]));
        let both = Pairwise::new(&model, |pairs, _| pairs.log_probabilities.sum(1)? * -each);
        let batches = [measured(&model, &forked).attach(forked).unwrap()];
        for (most, recompute, composed) in [
            (0, false, false),
            (0, true, true),
            (1, false, false),
            (3, true, false),
            (7, false, true),
            (20, true, false),
        ] {
            let found = train(&threads(2), &both, &batches, |builder| {
                let builder = builder.schedule(ScheduleKind::ZbH1).recompute(recompute).force_composed(composed);
                builder.microbatches(2).max_slice(if most == 0 { MaxSlice::None } else { most.into() })
            });
            let what = format!("{case} in slices of {most}");
            assert_near(found.reports[0].loss, expected.reports[0].loss, 1e-5, &what);
            assert_tensors_near(&found.gradients, &expected.gradients, 1e-4, &what);
        }
    }
}

#[test]
fn pairs_are_refused_by_a_plain_model_without_their_reference_and_after_a_step() {
    let model = LanguageModel::open(reference("llama-dpo")).unwrap().for_pairs();
    let [first, second] =
        ["a", "b"].map(|prompt| [batch(&model, &[json!({ "prompt": prompt, "chosen": " x", "rejected": " y" })])]);
    let (dpo, known) = (Pairwise::dpo(&model, 0.1), measured(&model, &first[0]));
    for (model, cause) in [(&model as &dyn girandole::Model, "two branches"), (&dpo, "Reference::attach")] {
        assert_mentions(&try_train(&threads(1), model, &first, |builder| builder).err().unwrap().to_string(), &[cause]);
    }
    assert!(known.attach(second[0].clone()).is_err());
    let job = girandole::launch(&threads(1), |comm| {
        let mut pipeline = Pipeline::builder(&dpo, comm).build()?;
        pipeline.train_step(&known.attach(first[0].clone())?)?;
        Ok(known.clone().measure(&mut pipeline, &second[0])?)
    });
    assert_mentions(&job.unwrap_err().to_string(), &["no step"]);
}

fn dpo(folder: &Path, case: &str, flags: &str) -> Command {
    let mut command = plain(
        folder,
        case,
        "--no-shuffle --batch-size 7 --lr 1e-3 --weight-decay 0.1 --beta 0.2 --sample 0 --threads 1 --steps 6",
    );
    let adapter = reference(case).join("adapter");
    command
        .args(adapter.exists().then(|| ["--adapter".into(), adapter]).into_iter().flatten())
        .args(flags.split_whitespace());
    command
}

#[track_caller]
fn assert_gives_trls_figures(path: &Path, case: &str) {
    let expected: Value = serde_json::from_slice(&fs::read(reference(case).join("expected.json")).unwrap()).unwrap();
    let found = Vec::from_iter(metrics(path).into_iter().filter(|line| line.get("loss").is_some()));
    assert_eq!(found.len(), 6);
    for (found, expected) in found.iter().zip(expected["steps"].as_array().unwrap()) {
        let figures = |key: &str| [found, expected].map(|line| line[key].as_f64().unwrap());
        for (key, tolerance) in [("scored_tokens", 0.0), ("loss", 1e-4), ("grad_norm", 1e-3)] {
            assert_near(figures(key)[0], figures(key)[1], tolerance, key);
        }
        assert!((figures("reward_margin")[0] - figures("reward_margin")[1]).abs() < 1e-4, "{found}");
        assert!((0.0..=1.0).contains(&found["reward_accuracy"].as_f64().unwrap()));
    }
}

#[test]
fn dpo_gives_trls_figures_under_several_layouts() {
    let layouts = [
        "",
        "--ranks 3 --schedule gpipe --microbatches 3,1,3",
        "--schedule zbv --replicas 2 --max-slice 9 --recompute",
        "--schedule interleaved-zb --max-slice 30 --transport tcp",
        "--memory 2MiB",
    ];
    for (case, layout) in
        ["llama-dpo", "llama-dpo-lora"].into_iter().flat_map(|case| layouts.map(|layout| (case, layout)))
    {
        let folder = tempfile::tempdir().unwrap();
        succeed(&mut dpo(folder.path(), case, &format!("--no-save --metrics m {layout}")));
        assert_gives_trls_figures(&folder.path().join("m"), case);
    }
}

#[test]
fn a_killed_run_and_one_that_is_taken_further_go_on_with_the_starting_weights_as_their_reference() {
    for case in ["llama-dpo", "llama-dpo-lora"] {
        let folder = tempfile::tempdir().unwrap();
        let (at, run) = (|name: &str| folder.path().join(name), |flags: &str| dpo(folder.path(), case, flags));
        succeed(&mut run("--output whole --steps 40"));
        let killed = start(&mut run("--output killed --steps 40 --checkpoint-every 1"));
        wait_for_lines(&at("killed/metrics.jsonl"), 3);
        drop(killed);
        succeed(&mut run("--output killed --steps 40 --resume"));
        succeed(&mut run("--output further --steps 1"));
        copy_folder(&at("further"), &at("other"));
        succeed(&mut run("--output further --steps 40 --resume"));
        let weights = |run: &str| {
            Vec::from_iter(
                contents(&at(run).join("model"))
                    .into_iter()
                    .filter(|(path, _)| path.extension().is_some_and(|own| own == "safetensors"))
                    .map(|(_, bytes)| bytes),
            )
        };
        for name in ["killed", "further"] {
            assert_eq!(metrics(&at(name).join("metrics.jsonl")), metrics(&at("whole/metrics.jsonl")), "{name}");
            assert!(weights(name) == weights("whole") && !weights(name).is_empty());
        }

        let trained = if case == "llama-dpo" { "--model" } else { "--adapter" };
        fail(&mut run(&format!("--output other --resume {trained} whole/model")), 2, &["that the run started from"]);
        succeed(&mut run("--output other --resume --ranks 1 --replicas 2 --max-slice 11 --transport tcp"));
        assert_gives_trls_figures(&at("other/metrics.jsonl"), case);
    }
}

#[test]
fn a_run_that_is_stopped_while_it_computes_the_reference_keeps_what_it_has() {
    let folder = tempfile::tempdir().unwrap();
    let (at, run) = (|name: &str| folder.path().join(name), |flags: &str| dpo(folder.path(), "llama-dpo", flags));
    let pair = |row| json!({ "prompt": format!("wheel {row}"), "chosen": " turns", "rejected": " falls" });
    fs::write(at("many.jsonl"), lines(&Vec::from_iter((0..20_000).map(pair)))).unwrap();
    let flags = "--data many.jsonl --output run --steps 100000 --checkpoint-minutes 0.0001 --resume";
    let saved = || fs::read_to_string(at("run/checkpoints/.reference")).unwrap_or_default();
    let mut before = String::new();
    for _ in 0..2 {
        let mut child = start(&mut run(flags));
        wait_until("the reference is saved", || saved() != before);
        assert!(before.split_whitespace().all(|word| saved().contains(word)));
        wait_until("it has grown", || saved().len() > before.len() + 3000);
        signal("TERM", child.id());
        assert!(child.wait().unwrap().success() && steps_in(&at("run/checkpoints")).is_empty());
        before = saved();
    }
}

/// The fixture is the note of a run on `llama-dpo`. It must never be written again.
#[test]
fn a_stored_reference_is_found_again_by_its_pairs_and_only_for_its_weights() {
    let note = include_str!("../checkpoint-format-1/reference-note.txt");
    for (case, has_all) in [("llama-dpo", true), ("llama-tiny", false)] {
        let model = LanguageModel::open(reference(case)).unwrap().for_pairs();
        let mut stored = Reference::new(&model).unwrap();
        stored.add_note(note);
        assert_eq!(stored.note().1 == note, has_all);
        if has_all {
            let data = Dataset::open(reference(case).join("data.jsonl"), &model, None).unwrap();
            assert!(data.batches(7).all(|batch| stored.has(&batch.unwrap())));
        }
    }
}

#[test]
fn eval_gives_the_trainers_held_out_figures_also_for_pairs_that_the_run_never_saw() {
    for case in ["llama-dpo", "llama-dpo-lora"] {
        let folder = tempfile::tempdir().unwrap();
        let held = json!({ "prompt": "a wheel:", "chosen": " turns", "rejected": " falls under" });
        fs::write(folder.path().join("held.jsonl"), lines(&[held])).unwrap();
        succeed(&mut dpo(folder.path(), case, "--output seen --eval-data held.jsonl"));
        succeed(&mut dpo(folder.path(), case, "--output unseen"));
        let lines = metrics(&folder.path().join("seen/metrics.jsonl"));
        assert_near(lines[0]["eval_loss"].as_f64().unwrap(), 2f64.ln(), 1e-6, "before any step");
        for run in ["seen", "unseen"] {
            let printed =
                in_folder(folder.path(), &format!("eval --checkpoint {run} --data held.jsonl --format json --ranks 2"))
                    .output();
            let found: Value = serde_json::from_slice(&printed.unwrap().stdout).unwrap();
            for key in ["loss", "reward_margin", "reward_accuracy"] {
                assert_near(found[key].as_f64().unwrap(), lines[7][format!("eval_{key}")].as_f64().unwrap(), 1e-3, key);
            }
        }
    }
}

#[test]
fn every_form_of_a_pair_gives_the_same_tokens() {
    let model = LanguageModel::open(reference("llama-dpo")).unwrap();
    let hash = |row: &Value| batch(&model, std::slice::from_ref(row)).pair_hashes().next().unwrap();
    let strings = json!({ "prompt": "a wheel", "chosen": " turns", "rejected": " falls" });
    assert_eq!(hash(&strings), hash(&json!({ "chosen": "a wheel turns", "rejected": "a wheel falls" })));

    let say = |role, content| json!({ "role": role, "content": content });
    let (user, good, bad) = (say("user", "a wheel"), say("assistant", "turns"), say("assistant", "falls"));
    let clean = json!({ "prompt": [user], "chosen": [good], "rejected": [bad] });
    let from = |from, value| json!({ "from": from, "value": value });
    for row in [
        json!({ "chosen": [user, good], "rejected": [user, bad] }),
        json!({ "prompt": "a wheel", "chosen": [user, good], "rejected": [user, bad], "messages": [user, good] }),
        json!({ "prompt": [user], "chosen": [user, good], "rejected": [user, bad] }),
        json!({ "prompt": "a wheel", "chosen": [good], "rejected": [bad] }),
        json!({ "prompt": [user], "chosen": "turns", "rejected": "falls" }),
        json!({ "chosen": json!([user, good]).to_string(), "rejected": json!([user, bad]).to_string() }),
        json!({ "instruction": "a wheel", "input": "", "chosen": "turns", "rejected": "falls" }),
        json!({ "conversations": [from("human", "a wheel")], "chosen": from("gpt", "turns"), "rejected": from("gpt", "falls") }),
    ] {
        assert_eq!(hash(&row), hash(&clean), "{row}");
    }
    let one = batch(&model, &[strings]);
    assert_eq!((one.rows(), one.fork(0).unwrap().shared + 1), (1, one.is_scored(0).take_while(|is| !is).count()));
}

#[test]
fn mixed_cut_and_ambiguous_pairs_are_refused_with_their_line() {
    let model = LanguageModel::open(reference("llama-dpo")).unwrap();
    let pair = |prompt: &str| json!({ "prompt": prompt, "chosen": " turns", "rejected": " falls" });
    let (good, text) = (pair("a"), json!({ "text": "a wheel" }));
    let chat = |question| json!([{ "role": "user", "content": question }, { "role": "assistant", "content": "x" }]);
    for (rows, cause) in [
        ([good.clone(), text.clone()], "lacks chosen or rejected"),
        ([text, good.clone()], "earlier data has not"),
        ([good.clone(), pair(&"wheel ".repeat(30))], "both answers are cut off"),
        ([good.clone(), json!({ "prompt": "a", "chosen": "b", "rejected": null })], "chosen and rejected"),
        ([good.clone(), json!({ "question": "why", "chosen": "a b", "rejected": "a c" })], "question would be lost"),
        ([good.clone(), json!({ "chosen": "b", "rejected": "c" })], "no prompt"),
        ([good.clone(), json!({ "system": "s", "prompt": "a", "chosen": "b", "rejected": "c" })], "system needs"),
        ([good.clone(), json!({ "chosen": chat("a"), "rejected": chat("b") })], "start differently"),
        ([good.clone(), json!({ "prompt": "why", "chosen": chat("a"), "rejected": chat("a") })], "would be lost"),
    ] {
        assert_mentions(&open(&model, &rows, Some(20)).err().unwrap(), &["line 2", cause]);
    }
    let folder = tempfile::tempdir().unwrap();
    for flag in ["--pack", "--dropout 0.1"] {
        fail(&mut dpo(folder.path(), "llama-dpo", flag), 2, &["pairs"]);
    }
    fail(&mut plain(folder.path(), "llama-tiny", "--beta 0.1"), 2, &["--beta"]);
}
