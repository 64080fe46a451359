//! The trainer's defaults, its run folder, `--config`, and a resume with saved settings.

use std::fs;
use std::path::Path;

use girandole::TensorFile;
use girandole::candle_core::DType;
use serde_json::Value;

use crate::programs::*;
use crate::support::*;

fn column(path: &Path, key: &str) -> Vec<f64> {
    metrics(path).iter().filter_map(|line| line[key].as_f64()).collect()
}

#[test]
fn the_default_rate_warms_up_and_decays_over_one_epoch_and_a_given_one_is_constant() {
    let folder = tempfile::tempdir().unwrap();
    let said = succeed(&mut plain(folder.path(), "gpt2-tiny", "--batch-size 1 --output a"));
    let rates = column(&folder.path().join("a/metrics.jsonl"), "lr");
    assert_eq!((rates.len(), rates[0], rates[1], rates[37]), (38, 5e-5, 1e-4, 1e-5));
    assert!(rates[1..].is_sorted_by(|a, b| a > b));
    assert_mentions(
        &said,
        &["38 rows", "453, of which 63% are scored", "38 of 1 row each: 1 epoch", "dtype       f32"],
    );
    assert_mentions(&said, &["1.00e-4 after a warm-up of 2 steps", "results     a; saved every 10 minutes"]);
    succeed(&mut plain(folder.path(), "gpt2-tiny", "--batch-size 10 --epochs 0.5 --lr 2e-4 --output b"));
    assert_eq!(column(&folder.path().join("b/metrics.jsonl"), "lr"), [2e-4; 2]);
}

#[test]
fn text_gets_the_contexts_windows_rows_get_their_end_and_all_data_is_read() {
    let folder = tempfile::tempdir().unwrap();
    let config = r#"{"model_type": "gpt2", "vocab_size": 256, "n_positions": 3000, "n_embd": 8, "n_layer": 1, "n_head": 1, "eos_token_id": 10}"#;
    fs::create_dir(folder.path().join("model")).unwrap();
    for (name, text) in [
        ("model/config.json", config.to_string()),
        ("a.txt", "a".repeat(5000)),
        ("a.jsonl", r#"{"text": "abc\u001b"}"#.into()),
        ("b.jsonl", r#"{"prompt": "Why? ", "completion": "So."}"#.into()),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let train = |flags: &str| {
        let all = format!("train --model model --no-save --no-shuffle --sample 0 --batch-size 1 --metrics m {flags}");
        (succeed(&mut in_folder(folder.path(), &all)), column(&folder.path().join("m"), "scored_tokens"))
    };
    assert_eq!(train("--data a.txt").1, [2048.0, 2048.0, 903.0]);
    assert_eq!(train("--data a.jsonl --no-append-eos").1, [3.0]);
    let (said, scored) = train("--data a.jsonl --data b.jsonl");
    assert_eq!(scored, [4.0, 4.0]);
    assert_mentions(&said, &["a[[bc\\u{1b}\\n]]", "the weights are not kept"]);
    assert_mentions(&train("--data b.jsonl").0, &["Why? [[So.\\n]]"]);
    assert!(!folder.path().join("runs").exists());
}

#[test]
fn a_run_resumes_from_its_folder_alone_to_the_same_bits() {
    let folder = tempfile::tempdir().unwrap();
    copy_folder(&reference("llama-tiny"), &folder.path().join("model"));
    let flags = "--model model --data model/data.jsonl --lora-rank 2 --batch-size 1 --epochs 8 --seed 3 --recompute \
                 --eval-fraction 0.1 --partition 4,6";
    succeed(&mut in_folder(folder.path(), &format!("train {flags} --output whole")));
    let mut child = start(&mut in_folder(folder.path(), &format!("train {flags} --output parts")));
    wait_for_lines(&folder.path().join("parts/metrics.jsonl"), 3);
    signal("HUP", child.id());
    assert!(child.wait().unwrap().success() && !folder.path().join("parts/model").exists());
    let said = succeed(&mut in_folder(&folder.path().join("model"), "train --output ../parts --resume"));
    assert!(said.contains("resuming after step") && !said.contains("changes") && !said.contains("goes from"), "{said}");
    succeed(&mut in_folder(folder.path(), "train --config whole/settings.toml --output again"));
    for name in ["parts", "again"] {
        let [own, whole] = [name, "whole"].map(|run| folder.path().join(run));
        assert_eq!(metrics(&own.join("metrics.jsonl")), metrics(&whole.join("metrics.jsonl")));
        assert!(contents(&own.join("model")) == contents(&whole.join("model")));
    }
}

#[test]
fn a_flag_replaces_its_setting_for_good_unless_it_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let resume = |flags: &str| in_folder(folder.path(), &format!("train --output run --resume {flags}"));
    succeed(&mut plain(folder.path(), "llama-tiny", "--output run --steps 2 --lr 1e-3 --lora-rank 2 --batch-size 19"));
    fail(&mut plain(folder.path(), "llama-tiny", "--output run"), 2, &["--output", "add --resume"]);
    fail(&mut resume("--lora-rank 3"), 2, &["--lora-rank 2"]);
    fail(&mut resume("--steps 3 --memory 1KiB"), 2, &["--memory"]);
    let said = succeed(&mut resume("--epochs 2 --lr 0.002 --lora-dropout 0.1"));
    assert_mentions(&said, &["--epochs changes from its default to 2", "--lr changes from 0.001 to 0.002"]);
    let said = succeed(&mut resume("--steps 5 --lr 2e-3"));
    assert!(!said.contains("--lr") && !said.contains("--lora-dropout"), "{said}");
    assert_eq!(column(&folder.path().join("run/metrics.jsonl"), "lr"), [1e-3, 1e-3, 2e-3, 2e-3, 2e-3]);
    fail(&mut in_folder(folder.path(), "train --output rnu --resume"), 2, &["--output rnu holds no run"]);
    fail(&mut plain(folder.path(), "llama-tiny", "--resume"), 2, &["--resume needs", "--output"]);
    assert_eq!(names_in(folder.path()), ["run"]);
}

#[test]
fn a_config_gives_flags_as_people_write_them_and_the_command_line_wins() {
    let folder = tempfile::tempdir().unwrap();
    let train = |text: &[u8], flags: &str| {
        fs::write(folder.path().join("c.toml"), text).unwrap();
        plain(folder.path(), "gpt2-tiny", &format!("--config c.toml --no-save --metrics m {flags}"))
    };
    let text =
        "batch_size = 7\r\nsteps = 2\r\nlr = 2e-3\r\nmicrobatches = [3, 4]\r\nrecompute = false\r\noutput = 'x'\r\n";
    let wide: Vec<u8> = [0xfeff].into_iter().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), format!("\u{feff}{text}").as_bytes(), &wide] {
        succeed(&mut train(bytes, ""));
        assert_eq!(column(&folder.path().join("m"), "lr"), [2e-3; 2]);
    }
    succeed(&mut train(text.as_bytes(), "--epochs 0.5 --lr 1e-3"));
    assert_eq!(column(&folder.path().join("m"), "lr"), [1e-3; 3]);
    for (text, part) in [
        ("stpes = 2", "stpes"),
        ("steps = -2", "--steps"),
        ("steps = 2\nepochs = 1", "--epochs"),
        ("pack = 'false'", "true or false"),
        ("lr: 1", "line 1"),
        ("[train]\nlr = 1", "train"),
        ("batch-size = 1\nbatch_size = 2", "twice"),
    ] {
        fail(&mut train(text.as_bytes(), ""), 2, &["--config", "c.toml", part]);
    }
}

#[test]
fn a_users_own_settings_file_is_never_replaced() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("settings.toml"), "steps = 1 # mine").unwrap();
    fail(&mut plain(folder.path(), "gpt2-tiny", "--output ."), 2, &["settings.toml", "would be lost"]);
    fail(&mut plain(folder.path(), "gpt2-tiny", "--output a --metrics a/settings.toml"), 2, &["would replace"]);
}

#[test]
fn the_clock_saves_too() {
    let folder = tempfile::tempdir().unwrap();
    let flags = "--output run --steps 1000000 --batch-size 1 --checkpoint-minutes 0.002 --transport tcp";
    let _job = start(&mut plain(folder.path(), "gpt2-tiny", flags));
    wait_until("two checkpoints", || steps_in(&folder.path().join("run/checkpoints")).len() >= 2);
}

#[test]
fn a_log_gets_a_line_while_nothing_happens() {
    let folder = tempfile::tempdir().unwrap();
    let log = fs::File::create(folder.path().join("log")).unwrap();
    let mut command = in_folder(folder.path(), "train --data /dev/stdin");
    let _job = Running(command.stdin(std::process::Stdio::piped()).stderr(log).spawn().unwrap());
    wait_until("a line", || fs::read_to_string(folder.path().join("log")).unwrap().contains("still reading --data"));
}

#[test]
fn an_export_has_the_dtype_of_the_models_files_but_an_adapter_is_f32() {
    let folder = tempfile::tempdir().unwrap();
    let dtype_of = |file: &str| {
        let file = TensorFile::open(&folder.path().join(file)).unwrap();
        file.form(&file.names()[0]).unwrap().0
    };
    for (name, dtype) in [("bf16", DType::BF16), ("f16", DType::F16)] {
        let train = |flags: String| succeed(&mut gpt(folder.path(), &format!("--steps 1 --ranks 1 {flags}")));
        train(format!("--export {name} --export-dtype {name}"));
        train(format!("--model {name} --export whole-{name}"));
        train(format!("--model {name} --export adapter-{name} --lora-rank 2"));
        let merge = format!("export --model {name} --adapter adapter-{name} --merge --to merged-{name}");
        succeed(&mut in_folder(folder.path(), &merge));
        assert_eq!(["whole", "merged"].map(|kind| dtype_of(&format!("{kind}-{name}/model.safetensors"))), [dtype; 2]);
        assert_eq!(dtype_of(&format!("adapter-{name}/adapter_model.safetensors")), DType::F32);
    }
}

#[test]
fn checkpoints_of_version_0_1_keep_that_versions_defaults() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/version-0.1/defaults");
    let expected: Value = serde_json::from_slice(&fs::read(fixtures.join("expected.json")).unwrap()).unwrap();
    for (name, data) in
        [("rows", "rows.jsonl"), ("prose", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/prose.txt"))]
    {
        let folder = tempfile::tempdir().unwrap();
        copy_folder(&fixtures, &folder.path().join("all"));
        let flags =
            format!("train --model model --data {data} --batch-size 2 --checkpoint {name} --export {name}-export");
        for steps in [3, 4] {
            let mut command = in_folder(&folder.path().join("all"), &format!("{flags} --resume --metrics m"));
            assert!(!succeed(command.args(["--steps", &steps.to_string()])).contains("changes"));
        }
        let found = column(&folder.path().join("all/m"), "loss");
        (0..2).for_each(|at| assert_near(found[at], expected[name][at].as_f64().unwrap(), 1e-6, name));
    }
}

#[test]
fn an_export_whose_save_failed_is_not_replaced_from_an_earlier_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    succeed(&mut plain(folder, "gpt2-tiny", "--output run --steps 1 --ranks 1"));
    let weights = || std::fs::read(folder.join("run/model/model.safetensors")).unwrap();
    // A checkpoint's file has the optimizer's state too, and passes this limit.
    let script = format!("ulimit -f {}; exec \"$0\" train --output run --resume --steps 3", weights().len() / 1024 + 8);
    let mut limited = std::process::Command::new("bash");
    let output = limited.current_dir(folder).args(["-c", &script]).arg(girandole().get_program()).output().unwrap();
    assert_mentions(&String::from_utf8_lossy(&output.stderr), &["step 3 is not saved"]);
    let newest = weights();
    for flags in ["train --output run --resume --steps 1", "export --checkpoint run --to run/model"] {
        fail(&mut in_folder(folder, flags), 2, &["that no checkpoint has"]);
    }
    assert!(weights() == newest);
}

#[test]
fn eval_reads_the_columns_that_the_run_did() {
    let folder = tempfile::tempdir().unwrap();
    let command = |flags: &str| in_folder(folder.path(), flags);
    std::fs::write(folder.path().join("a.jsonl"), r#"{"q": "Otter? ", "text": "Yes.", "output": "No."}"#).unwrap();
    let columns = "--columns prompt=q,completion=text";
    succeed(&mut command(&format!("train --data a.jsonl --output run --steps 1 --sample 0 {columns}")));
    let loss = |flags: &str| command(&format!("eval --checkpoint run --data a.jsonl {flags}")).output().unwrap().stdout;
    assert!(loss("") == loss(columns) && loss("").starts_with(b"step"));
    assert!(loss("--columns text=text").starts_with(b"step") && loss("--columns text=text") != loss(""));
}
