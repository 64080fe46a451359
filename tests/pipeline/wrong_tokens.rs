//! `pipeline_gpt` trains on the tokens and labels that transformers would, or refuses. `tests/tokens.py` has more.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use girandole::models::{Cursor, DataOptions, Dataset, LanguageModel};
use serde_json::Value;

use crate::programs::*;
use crate::support::*;

fn first_step(case: &str, flags: &str) -> Value {
    let folder = tempfile::tempdir().unwrap();
    succeed(&mut on_fault(folder.path(), case, flags));
    metrics(&folder.path().join("m")).remove(0)
}

#[track_caller]
fn assert_step(step: &Value, scored: u64, loss: f64) {
    assert_eq!(step["scored_tokens"], scored);
    assert_near(step["loss"].as_f64().unwrap(), loss, 1e-5, "the loss");
}

#[test]
fn a_completion_mask_is_honoured() {
    assert_step(&first_step("loss-masks", ""), 12, 6.68669);
}

#[test]
fn packed_documents_do_not_attend_to_each_other() {
    for flags in ["", "--microbatches 3,1", "--replicas 2 --schedule auto"] {
        let step = first_step("packed-rows", flags);
        assert_step(&step, 138, 6.62323);
        assert_near(step["grad_norm"].as_f64().unwrap(), 2.71299, 1e-4, "the norm");
    }
}

#[test]
fn a_tokenizer_of_vocab_json_and_merges_txt_is_read() {
    assert_step(&first_step("vocab-merges", ""), 58, 6.52881);
}

#[test]
fn a_text_that_has_its_start_token_gets_no_second() {
    assert_step(&first_step("double-bos", ""), 66, 6.43544);
}

#[test]
fn bpe_dropout_is_off_so_processes_train_as_threads_do() {
    let text = fault("bpe-dropout/t.txt");
    let step =
        |transport: &str| first_step("bpe-dropout", &format!("--data {} --transport {transport}", text.display()));
    assert_eq!(step("tcp"), step("threads"));
}

#[test]
fn ranks_that_read_different_data_or_optimizer_flags_are_refused_before_a_step() {
    let folder = tempfile::tempdir().unwrap();
    let rows = |label| format!("{{\"input_ids\": [1, 2, 3], \"labels\": [1, 2, {label}]}}");
    (0..2).for_each(|rank| fs::write(folder.path().join(format!("{rank}.jsonl")), rows(rank)).unwrap());
    let cases = [
        ("--data $RANK.jsonl", "its data differs"),
        ("--seed 0 --batch-size 1$RANK", "its order of rows differs"),
        ("--weight-decay 0.$RANK", "its optimizer differs"),
    ];
    for (flags, cause) in cases {
        let (worker, mut launcher) = (gpt(folder.path(), "--metrics m"), girandole());
        launcher.current_dir(&folder).args([
            "run",
            "--nproc",
            "2",
            "--",
            "sh",
            "-c",
            &format!("exec \"$@\" {flags}"),
            "sh",
        ]);
        fail(launcher.arg(worker.get_program()).args(worker.get_args()), 1, &["rank 1 failed", cause]);
        assert_eq!(metrics(&folder.path().join("m")).len(), 0);
    }
}

#[test]
fn the_sample_stops_at_the_end_token() {
    let (folder, data) = (tempfile::tempdir().unwrap(), fault("sample-past-eos/one.jsonl"));
    let mut command = gpt(folder.path(), "--batch-size 4 --steps 150 --lr 0.01 --sample 40");
    command.arg("--model").arg(fault("sample-past-eos/model"));
    assert_mentions(&succeed(command.arg("--data").arg(data)), &["sample\n<s>otter walks.</s>\n"]);
}

#[test]
fn rows_are_read_as_rows_through_a_pipe_and_under_any_name() {
    let (folder, rows) = (tempfile::tempdir().unwrap(), fs::read(fault("vocab-merges/data.jsonl")).unwrap());
    let scored = |flags: &str| {
        let mut child = on_fault(folder.path(), "export-templates", flags)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let _ = child.stdin.take().unwrap().write_all(&rows);
        assert!(child.wait().unwrap().success(), "{flags}");
        metrics(&folder.path().join("m"))[0]["scored_tokens"].as_u64().unwrap()
    };
    ["rows.jsonl", "rows.jsonl.00"].iter().for_each(|name| fs::write(folder.path().join(name), &rows).unwrap());
    let expected = scored("--data rows.jsonl");
    assert_eq!(["--data /dev/stdin", "--data rows.jsonl.00"].map(scored), [expected; 2]);
    assert_eq!(scored("--data rows.jsonl --data-format text --seq-len 50"), 200);
    assert_eq!(scored("--data /dev/stdin --data-format jsonl --append-eos"), expected + 4);
}

#[test]
fn append_eos_gives_each_text_one_end_token() {
    let (folder, model) = (tempfile::tempdir().unwrap(), LanguageModel::open(fault("double-bos/model")).unwrap());
    let tokens = |name: &str, text: &str, model: &LanguageModel| {
        fs::write(folder.path().join(name), text).unwrap();
        let data = Dataset::open_with(folder.path().join(name), model, &DataOptions::new().append_eos(true));
        data.map(|data| data.batches(9).next().unwrap().unwrap().tokens().map(Vec::from).collect::<Vec<_>>())
    };
    let ended = model.tokenizer().encode("otter</s>").unwrap();
    let rows = "{\"text\": \"otter\"}\n{\"text\": \"otter</s>\"}\n{\"input_ids\": [5, 6]}";
    assert_eq!(tokens("a.jsonl", rows, &model).unwrap(), [ended.clone(), ended.clone(), vec![5, 6]]);
    assert_eq!(tokens("a.txt", "otter", &model).unwrap(), [ended]);
    let endless = LanguageModel::from_config(r#"{"model_type": "gpt2", "n_layer": 1}"#).unwrap();
    assert_mentions(&tokens("a.txt", "otter", &endless).unwrap_err().to_string(), &["no end token"]);
}

#[test]
fn a_resume_refuses_other_labels_in_any_row_and_announces_another_rate() {
    let folder = tempfile::tempdir().unwrap();
    let row = |last: i32| format!("{{\"input_ids\": [1, 2, 3], \"labels\": [1, 2, {last}]}}\n");
    for (name, last) in [("a.jsonl", 3), ("b.jsonl", -100)] {
        fs::write(folder.path().join(name), row(3).repeat(2999) + &row(last)).unwrap();
    }
    let resume = |flags: &str| gpt(folder.path(), &format!("--checkpoint ck --resume {flags}"));
    succeed(&mut resume("--data a.jsonl --steps 1"));
    fail(&mut resume("--data b.jsonl"), 2, &["--resume", "other tokens or labels"]);
    assert_mentions(&succeed(&mut resume("--data a.jsonl --lr 0.002")), &["--lr changes from 0.001 to 0.002"]);
}

#[test]
fn a_run_that_would_score_nothing_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let row = |labels: &str| format!("{{\"input_ids\": [1, 2, 3, 4, 5, 6, 7, 8, 9, 10], \"labels\": [{labels}]}}\n");
    fs::write(folder.path().join("a.jsonl"), row(&("-100, ".repeat(9) + "10"))).unwrap();
    fs::write(folder.path().join("b.jsonl"), row(&("-100, ".repeat(9) + "-100")) + "{\"input_ids\": [1, 2]}").unwrap();
    fail(&mut gpt(folder.path(), "--data a.jsonl --seq-len 8 --export ex"), 2, &["no scored tokens", "--seq-len"]);
    fail(
        &mut gpt(folder.path(), "--data b.jsonl --no-shuffle --batch-size 1 --steps 1"),
        2,
        &["--steps 1", "no scored"],
    );
}

#[test]
fn a_tokenizer_that_cannot_be_matched_is_refused_for_text_alone() {
    let folder = tempfile::tempdir().unwrap();
    copy_folder(&fault("loss-masks/model"), &folder.path().join("pieces"));
    fs::write(folder.path().join("pieces/tokenizer.model"), "").unwrap();
    fail(&mut on_fault(folder.path(), "double-bos", "--model pieces"), 2, &["pieces", "no tokenizer.json"]);
    succeed(&mut on_fault(folder.path(), "loss-masks", "--model pieces --sample 2 --export ex"));
    assert!(folder.path().join("ex/tokenizer.model").exists());

    // Once it is converted, a position that version 0.1 saved in its bytes can be resumed.
    fs::copy(fault("double-bos/model/tokenizer.json"), folder.path().join("pieces/tokenizer.json")).unwrap();
    fs::copy(fault("double-bos/model/tokenizer_config.json"), folder.path().join("pieces/tokenizer_config.json"))
        .unwrap();
    let data = Dataset::open(
        fault("vocab-merges/data.jsonl"),
        &LanguageModel::open(folder.path().join("pieces")).unwrap(),
        None,
    );
    let mut cursor = r#"{"shuffle":0,"epoch":0,"row":8,"data":[12,6214242893858150448]}"#.parse().unwrap();
    assert!(data.unwrap().resume(&mut cursor).unwrap().is_some());
}

#[test]
fn ordinary_configs_and_rows_are_accepted() {
    let folder = tempfile::tempdir().unwrap();
    let loss = |case: &str, from: &str, to: &str, data: Option<String>| {
        let (model, config) =
            (folder.path().join(case), fs::read_to_string(reference(case).join("config.json")).unwrap());
        let rows = data.unwrap_or(fs::read_to_string(reference(case).join("data.jsonl")).unwrap());
        assert!(config.contains(from));
        fs::create_dir_all(&model).unwrap();
        fs::copy(reference(case).join("model.safetensors"), model.join("model.safetensors")).unwrap();
        fs::write(model.join("config.json"), config.replace(from, to)).unwrap();
        fs::write(model.join("data.json"), rows).unwrap();
        succeed(&mut gpt(&model, "--model . --data data.json --steps 1 --no-shuffle --metrics m"));
        metrics(&model.join("m"))[0]["loss"].as_f64().unwrap()
    };
    let (llama, gpt2) = (loss("llama-tiny", "", "", None), loss("gpt2-tiny", "", "", None));
    assert_eq!(loss("llama-tiny", "\"pretraining_tp\": 1", "\"pretraining_tp\": 2, \"limit\": Infinity", None), llama);
    let rows = fs::read_to_string(reference("gpt2-tiny/data.jsonl")).unwrap();
    assert_eq!(loss("gpt2-tiny", "", "", Some(rows.replace('}', ", \"score\": NaN}"))), gpt2);
    assert_eq!(loss("gpt2-tiny", "", "", Some(format!("[{}]", rows.trim_end().replace('\n', ",\n")))), gpt2);
    // `tests/hub.py` compares it with transformers.
    let exact = loss("gpt2-tiny", "gelu_new", "gelu", None);
    assert!(exact != gpt2 && (exact - gpt2).abs() < 1e-3, "{exact} and {gpt2}");
}

#[test]
fn a_checkpoint_of_version_0_1_resumes_with_a_warning_where_its_tokens_were_corrected() {
    let folder = tempfile::tempdir().unwrap();
    copy_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/version-0.1/run"), &folder.path().join("ck"));
    let resume = |steps: u64| {
        succeed(&mut on_fault(folder.path(), "double-bos", &format!("--checkpoint ck --resume --steps {steps}")))
    };
    assert_mentions(&resume(3), &["resuming after step 2", "warning: the data now gives other tokens"]);
    assert!(!resume(4).contains("warning"));
    assert_eq!(names_in(&folder.path().join("ck")), ["step-00000002", "step-00000003", "step-00000004"]);
}

#[test]
fn positions_of_version_0_1_go_on_with_a_warning_only_where_the_tokens_differ() {
    // The hashes are those that version 0.1 saved for each case.
    let resume = |case: &str, hash: u64| {
        let model = LanguageModel::open(fault(case).join("model")).unwrap();
        let mut cursor: Cursor = format!(r#"{{"shuffle":0,"epoch":0,"row":8,"data":[12,{hash}]}}"#).parse().unwrap();
        let warning = Dataset::open(fault(case).join("data.jsonl"), &model, None).unwrap().resume(&mut cursor);
        assert_eq!(cursor.row(), 8);
        warning.unwrap()
    };
    assert_eq!(resume("export-templates", 10400364659865143371), None);
    for (case, hash) in [("vocab-merges", 6214242893858150448), ("bpe-dropout", 11360402882728950075)] {
        assert_mentions(&resume(case, hash).unwrap(), &["other tokens", "same share"]);
    }
}
