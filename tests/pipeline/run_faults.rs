//! Mistakes and accidents that must lose no work. These tests use only flags that version 0.1 has too.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use girandole::models::LanguageModel;

use crate::programs::*;
use crate::support::*;

const ENDLESS: &str = "--steps 1000000 --batch-size 2 --metrics m";

/// Sends the signals once the job trains. Returns its exit code, and its standard error.
fn interrupt(folder: &Path, command: &mut Command, signals: &[&str]) -> (Option<i32>, String) {
    let log = fs::File::create(folder.join("log")).unwrap();
    let mut child = Running(command.stdout(Stdio::null()).stderr(log).spawn().unwrap());
    wait_for_lines(&folder.join("m"), 2);
    signals.iter().for_each(|name| drop(run(Command::new("kill").arg(format!("-{name}")).arg(child.id().to_string()))));
    (child.wait().unwrap().code(), fs::read_to_string(folder.join("log")).unwrap())
}

/// Runs the job, and calls `meddle` after it has begun to train and before it ends. It waits on its full output.
fn meddle_with(command: &mut Command, meddle: impl FnOnce()) -> (Option<i32>, String) {
    use std::io::{BufRead, BufReader, Read};
    command.args("--steps 700 --batch-size 1 --lr 1e-4 --sample 0 --metrics /dev/stdout".split(' '));
    let mut child = Running(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
    let (mut lines, mut printed) = (BufReader::with_capacity(1, child.stdout.take().unwrap()), String::new());
    lines.read_line(&mut printed).unwrap();
    meddle();
    lines.into_inner().read_to_string(&mut printed).unwrap();
    (child.wait().unwrap().code(), printed.lines().filter(|line| !line.starts_with('{')).collect())
}

fn on_copy(folder: &Path, flags: &str) -> Command {
    copy_folder(&fault("export-templates/model"), &folder.join("model"));
    let mut command = in_folder(folder, &format!("train --model model {flags}"));
    command.arg("--data").arg(fault("export-templates/data.jsonl"));
    command
}

#[test]
fn a_run_with_no_output_flag_keeps_its_model() {
    for flags in ["", "--transport tcp"] {
        let folder = tempfile::tempdir().unwrap();
        succeed(&mut plain(folder.path(), "gpt2-tiny", flags));
        let run = only_run(folder.path());
        assert_eq!(names_in(&run), ["checkpoints", "metrics.jsonl", "model", "settings.toml"]);
        assert!(LanguageModel::open(run.join("model")).unwrap().is_pretrained());
        assert_eq!(steps_in(&run.join("checkpoints")), [3], "one epoch of 38 rows");
    }
}

#[test]
fn ctrl_c_saves_a_run_that_names_only_an_export_and_says_how_to_go_on() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = plain(folder.path(), "llama-tiny", &format!("{ENDLESS} --lora-rank 2 --export adapter"));
    let (code, said) = interrupt(folder.path(), &mut command, &["INT"]);
    assert_eq!(code, Some(0), "{said}");
    let step = steps_in(&only_run(folder.path()).join("checkpoints"))[0];
    let how = said.split_once("To go on, run girandole ").unwrap().1.trim();
    succeed(&mut in_folder(folder.path(), &format!("{how} --steps {}", step + 1)));
    assert!(folder.path().join("adapter/adapter_model.safetensors").exists());
}

#[test]
fn a_hang_up_saves_even_if_it_comes_twice_or_with_sigterm() {
    for transport in ["threads", "tcp"] {
        for signals in [&["HUP"][..], &["HUP", "HUP", "TERM"], &["USR1"]] {
            let folder = tempfile::tempdir().unwrap();
            let flags = format!("{ENDLESS} --checkpoint ck --transport {transport}");
            let (code, said) = interrupt(folder.path(), &mut plain(folder.path(), "gpt2-tiny", &flags), signals);
            let last = metrics(&folder.path().join("m")).len() as u64;
            assert_eq!(steps_in(&folder.path().join("ck")), [last], "{signals:?} {said}");
            assert!(code == Some(0) || signals.contains(&"TERM"), "{said}");
        }
    }
}

#[test]
fn under_nohup_a_run_goes_on() {
    let folder = tempfile::tempdir().unwrap();
    let command = plain(folder.path(), "gpt2-tiny", &format!("{ENDLESS} --checkpoint ck --transport tcp"));
    let (child, path) = (start(&mut behind(&command, "nohup", &[])), folder.path().join("m"));
    wait_for_lines(&path, 2);
    signal("HUP", child.id());
    wait_for_lines(&path, metrics(&path).len() + 100);
}

#[test]
fn an_export_replaces_only_one_of_its_own_run() {
    let folder = tempfile::tempdir().unwrap();
    let train = |flags: &str| plain(folder.path(), "gpt2-tiny", &format!("--export tuned {flags}"));
    succeed(&mut train("--steps 2 --checkpoint ck"));
    succeed(&mut plain(folder.path(), "gpt2-tiny", "--steps 1 --checkpoint other"));
    let before = contents(&folder.path().join("tuned"));
    let mut export = in_folder(folder.path(), "export --checkpoint other --to tuned --model");
    export.arg(reference("gpt2-tiny"));
    for command in
        [&mut train("--steps 0"), &mut train("--steps 2"), &mut train("--checkpoint other --resume"), &mut export]
    {
        fail(command, 2, &["another run", "would be lost"]);
    }
    assert!(contents(&folder.path().join("tuned")) == before && !folder.path().join("runs").exists());
    succeed(&mut train("--steps 3 --checkpoint ck --resume"));
    assert!(contents(&folder.path().join("tuned")) != before);
}

#[test]
fn a_save_that_fails_stops_neither_training_nor_the_export() {
    for layout in ["", "--replicas 2 --transport tcp"] {
        let folder = tempfile::tempdir().unwrap();
        let flags = format!("--steps 4 --checkpoint ck --checkpoint-every 2 --export ex --export-dtype bf16 {layout}");
        let mut limited = with_file_limit(&plain(folder.path(), "gpt2-tiny", &flags), 200);
        fail(&mut limited, 1, &["step 2 is not saved", "step 4 is not saved", "File too large"]);
        assert!(LanguageModel::open(folder.path().join("ex")).unwrap().is_pretrained());
        assert_eq!(names_in(&folder.path().join("ck")), [""; 0]);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn space_is_checked_before_the_first_step() {
    let folder = tempfile::tempdir().unwrap();
    let (faults, mut command) = (file_faults(folder.path()), plain(folder.path(), "gpt2-tiny", "--steps 9"));
    // A checkpoint takes 1.27 MB, and the export 0.42.
    fail(command.env("LD_PRELOAD", faults).env("FREE_BYTES", "1500000"), 2, &["--output", "free space"]);
    assert!(!folder.path().join("runs").exists());
    assert_mentions(&succeed(command.env("FREE_BYTES", "2000000")), &["warning", "free space", "--keep"]);
    assert!(!succeed(command.env("FREE_BYTES", "6000000")).contains("free space"));
}

#[test]
fn what_a_run_trained_with_is_exported_when_its_model_is_moved_or_edited() {
    for flags in ["", "--lora-rank 2 --merge"] {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        let ended = meddle_with(&mut on_copy(folder.path(), &format!("--export ex {flags}")), || {
            fs::rename(path("model"), path("moved")).unwrap();
            fs::create_dir(path("model")).unwrap();
            fs::write(path("model/chat_template.jinja"), "another").unwrap();
        });
        assert_eq!(ended.0, Some(0), "{ended:?}");
        for name in ["tokenizer.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"] {
            assert_eq!(fs::read(path("ex").join(name)).ok(), fs::read(path("moved").join(name)).ok(), "{name}");
        }
    }
}

#[test]
fn a_failed_merge_leaves_the_adapter() {
    let folder = tempfile::tempdir().unwrap();
    let weights = folder.path().join("model/model.safetensors");
    let mut command = on_copy(folder.path(), "--export ex --lora-rank 2 --merge");
    let (code, printed) = meddle_with(&mut command, || fs::write(&weights, "spoilt").unwrap());
    assert!(code == Some(1) && printed.contains("the adapter alone"), "{printed}");
    LanguageModel::open(fault("export-templates/model")).unwrap().adapter(folder.path().join("ex/adapter")).unwrap();
}

#[test]
fn weights_are_never_paired_with_another_tokenizer_or_template() {
    let folder = tempfile::tempdir().unwrap();
    succeed(&mut on_copy(folder.path(), "--steps 1 --checkpoint ck"));
    for (file, from, to, part) in
        [("tokenizer.json", "\"</s>\"", "\"</z>\"", "tokenizer"), ("chat_template.jinja", "{", " {", "template")]
    {
        let other = folder.path().join(part);
        copy_folder(&folder.path().join("model"), &other);
        fs::write(other.join(file), fs::read_to_string(other.join(file)).unwrap().replace(from, to)).unwrap();
        let mut export = in_folder(folder.path(), &format!("export --model {part} --checkpoint ck --to out"));
        fail(&mut export, 2, &["--model", "trained with another", part]);
    }
    fs::rename(folder.path().join("model"), folder.path().join("moved")).unwrap();
    succeed(&mut in_folder(folder.path(), "export --model moved --checkpoint ck --to out"));
}

#[test]
fn the_best_checkpoint_outlasts_a_run_that_gets_worse() {
    for held_out in ["", "--eval-data held.jsonl"] {
        let folder = tempfile::tempdir().unwrap();
        fs::copy(reference("gpt2-tiny/data.jsonl"), folder.path().join("held.jsonl")).unwrap();
        let flags = format!("--checkpoint ck --resume --batch-size 38 --keep 1 {held_out}");
        succeed(&mut plain(folder.path(), "gpt2-tiny", &format!("{flags} --steps 2 --lr 1e-2")));
        succeed(&mut plain(folder.path(), "gpt2-tiny", &format!("{flags} --steps 5 --lr 0.15 --checkpoint-every 1")));
        assert_eq!(steps_in(&folder.path().join("ck")), [2, 5], "{held_out}");
    }
}

#[test]
fn an_output_among_the_checkpoints_is_refused_at_the_start() {
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(".", folder.path().join("link")).unwrap();
    for flags in ["--export ck", "--export ck/step-00000002", "--export link/ck/x", "--metrics ck/step-00000002/m"] {
        fail(&mut plain(folder.path(), "gpt2-tiny", &format!("--steps 2 --checkpoint ck {flags}")), 2, &[flags]);
    }
    succeed(&mut plain(folder.path(), "gpt2-tiny", "--steps 2 --checkpoint ck --metrics ck/m"));
    let mut export = in_folder(folder.path(), "export --checkpoint ck --to ck/step-00000002 --model");
    fail(export.arg(reference("gpt2-tiny")), 2, &["--to", "checkpoints"]);
}

#[test]
fn a_jump_of_the_rate_on_a_resume_is_announced() {
    let folder = tempfile::tempdir().unwrap();
    let flags = "--checkpoint ck --resume --lr 1e-3 --min-lr 1e-5 --metrics m --steps";
    let train = |steps: u64| succeed(&mut plain(folder.path(), "gpt2-tiny", &format!("{flags} {steps}")));
    train(2);
    let said = train(20);
    let next = format!("{:.2e} at step 3", metrics(&folder.path().join("m"))[2]["lr"].as_f64().unwrap());
    assert_mentions(&said, &["from 1.00e-5 at step 2", &next]);
}

#[test]
fn a_copied_export_with_new_weights_is_not_taken_for_an_old_one() {
    let folder = tempfile::tempdir().unwrap();
    let train = |flags: &str| plain(folder.path(), "gpt2-tiny", &format!("--ranks 1 --checkpoint ck --resume {flags}"));
    succeed(&mut train("--steps 1 --export ex"));
    succeed(Command::new("sh").current_dir(&folder).args(["-c", "mkdir best && cp ex/* best/"]));
    fs::copy(reference("gpt2-tiny/model.safetensors"), folder.path().join("best/model.safetensors")).unwrap();
    fail(&mut train("--steps 2 --export best"), 2, &["--export", "would be lost"]);
}

#[test]
#[cfg(target_os = "linux")]
fn warnings_show_whatever_rust_log_is() {
    for filter in ["", "another_program=debug", "warn"] {
        let folder = tempfile::tempdir().unwrap();
        let mut command = plain(folder.path(), "gpt2-tiny", "--steps 1 --checkpoint ck");
        command.env("LD_PRELOAD", file_faults(folder.path())).env("NO_LOCKS", "1").env("RUST_LOG", filter);
        assert_eq!(succeed(&mut command).matches("no locks").count(), 1, "{filter}");
    }
}

#[test]
fn a_model_with_no_data_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    for flags in ["", "--checkpoint ck --resume"] {
        let mut command = in_folder(folder.path(), &format!("train --steps 1 {flags} --model"));
        fail(command.arg(fault("export-templates/model")), 2, &["--model needs --data"]);
    }
}
