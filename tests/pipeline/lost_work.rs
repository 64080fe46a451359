//! `pipeline_gpt` removes no checkpoint or metrics that it should keep, and saves whatever it has trained.

use std::fs;

use girandole::Checkpoint;

use crate::programs::*;
use crate::support::*;

#[test]
fn a_run_that_diverges_fails_and_keeps_only_its_good_checkpoint() {
    for case in ["gpt2-tiny", "llama-tiny"] {
        let folder = tempfile::tempdir().unwrap();
        let on_case = |flags: &str| {
            let mut command = gpt(folder.path(), &format!("--checkpoint ck {flags}"));
            command.arg("--model").arg(reference(case));
            command
        };
        succeed(&mut on_case("--steps 5"));
        let good = contents(&folder.path().join("ck"));
        // The last update alone may be the ruinous one. At 1e5, Llama's logits all become zero.
        for flags in [
            "--lr 1e9 --steps 15",
            "--lr 1e9 --steps 6",
            "--lr 1e5 --steps 6",
            "--lr 30 --steps 8",
            "--lr 1e30 --steps 99",
        ] {
            for every in ["", "--checkpoint-every 1"] {
                fail(&mut on_case(&format!("--resume --export ex {flags} {every}")), 1, &["diverged"]);
                assert!(contents(&folder.path().join("ck")) == good, "{case} {flags} {every}");
                assert_eq!(names_in(&folder.path().join("ex")), [""; 0]);
            }
        }
        succeed(&mut on_case("--resume --steps 7"));
    }
}

#[test]
fn weights_that_give_every_token_the_same_logit_have_diverged() {
    let folder = tempfile::tempdir().unwrap();
    for (flags, sign) in
        [("--steps 1 --composed", "has exploded"), ("--steps 99 --weight-decay 0", "step 21 is neither")]
    {
        let mut command = gpt(folder.path(), &format!("--lr 1e4 --metrics m {flags}"));
        fail(command.arg("--model").arg(reference("llama-tiny")), 1, &[sign]);
    }
    assert_near(metrics(&folder.path().join("m"))[1]["loss"].as_f64().unwrap(), 101f64.ln(), 1e-5, "step 2");
}

#[test]
fn a_stop_signal_does_not_save_ruined_weights() {
    let folder = tempfile::tempdir().unwrap();
    // After the first row nothing is scored, so the run goes on for as long as it takes to send the signal.
    let rows = "{\"input_ids\": [1, 2, 3]}\n".repeat(2) + &"{\"input_ids\": [1]}\n".repeat(200_000);
    fs::write(folder.path().join("rows.jsonl"), rows).unwrap();
    let flags = "--data rows.jsonl --no-shuffle --batch-size 1 --checkpoint ck --resume --metrics m";
    succeed(&mut gpt(folder.path(), &format!("{flags} --steps 1")));
    let mut child = start(&mut gpt(folder.path(), &format!("{flags} --steps 200000 --lr 1e9")));
    wait_for_lines(&folder.path().join("m"), 3);
    signal("TERM", child.id());
    assert_eq!((child.wait().unwrap().code(), steps_in(&folder.path().join("ck"))), (Some(1), vec![1]));
}

#[test]
fn keep_counts_checkpoints_across_resumes() {
    let folder = tempfile::tempdir().unwrap();
    for (flags, kept) in [("--steps 3", &[2, 3][..]), ("--steps 5 --keep 3", &[3, 4, 5]), ("--steps 6 --keep 1", &[6])]
    {
        // With all rows in each batch the loss falls at every step, so the newest checkpoint is the best.
        let flags = format!("--checkpoint ck --checkpoint-every 1 --resume --batch-size 38 {flags}");
        succeed(&mut gpt(folder.path(), &flags));
        assert_eq!(steps_in(&folder.path().join("ck")), kept);
    }
}

#[test]
fn a_second_job_on_one_folder_is_refused_until_the_first_is_killed() {
    for transport in ["threads", "tcp"] {
        let (folder, flags) =
            (tempfile::tempdir().unwrap(), format!("--checkpoint ck --resume --transport {transport}"));
        succeed(&mut gpt(folder.path(), &format!("{flags} --steps 1")));
        let first = start(&mut gpt(folder.path(), &format!("{flags} --steps 1000000 --metrics m")));
        wait_for_lines(&folder.path().join("m"), 1);
        fail(&mut gpt(folder.path(), &format!("{flags} --steps 2")), 2, &["--checkpoint", "in use by another job"]);
        fail(&mut gpt(folder.path(), "--metrics m"), 2, &["--metrics", "in use by another job"]);
        drop(first);
        // The system ends the workers of a killed launcher, but not at once.
        wait_until("the lock", || girandole::FolderLock::acquire(folder.path().join("ck")).is_ok());
        assert_mentions(&succeed(&mut gpt(folder.path(), &format!("{flags} --steps 2"))), &["resuming after step 1"]);
    }
}

#[test]
fn only_what_the_run_wrote_is_removed_and_only_unchanged() {
    let folder = tempfile::tempdir().unwrap();
    let (path, step) =
        (|name: &str| folder.path().join(name), |step: u64| folder.path().join(format!("ck/step-{step:08}")));
    succeed(&mut gpt(folder.path(), "--checkpoint other --steps 3 --seed 1"));
    let go_on = |steps: u64| succeed(&mut gpt(folder.path(), &format!("--checkpoint ck --resume --steps {steps}")));
    for steps in [1, 2, 4] {
        go_on(steps);
        copy_folder(&step(steps), &path(&format!("backup-{steps}")));
    }
    go_on(5);
    go_on(6);
    copy_folder(&path("other/step-00000003"), &step(3));
    copy_folder(&path("backup-1"), &step(1));
    copy_folder(&path("backup-2"), &step(2));
    fs::write(step(2).join("NOTE"), "the best so far").unwrap();
    go_on(7);
    assert!([1, 2, 3].iter().all(|&copy| step(copy).exists()));

    fs::write(step(7).join("NOTE"), "even better").unwrap();
    let part = step(6).join("part-0.safetensors");
    let bytes = fs::read(&part).unwrap();
    fs::write(&part, [&bytes[..bytes.len() - 4], b"edit"].concat()).unwrap();
    succeed(&mut gpt(folder.path(), "--checkpoint ck --resume --steps 11 --checkpoint-every 1"));
    assert_eq!(steps_in(&path("ck")), [1, 2, 3, 6, 7, 10, 11]);
}

#[test]
fn a_copy_that_is_resumed_in_a_folder_of_its_own_stays() {
    let folder = tempfile::tempdir().unwrap();
    succeed(&mut gpt(folder.path(), "--checkpoint other --steps 3"));
    fs::create_dir(folder.path().join("ck")).unwrap();
    copy_folder(&folder.path().join("other/step-00000003"), &folder.path().join("ck/step-00000003"));
    succeed(&mut gpt(folder.path(), "--checkpoint ck --resume --checkpoint-every 1 --steps 7"));
    assert_eq!(steps_in(&folder.path().join("ck")), [3, 6, 7]);
}

#[test]
fn a_copy_of_the_metrics_replaces_no_other() {
    let folder = tempfile::tempdir().unwrap();
    for (name, steps) in [("m.old", 4), ("m", 3), ("m", 2), ("m", 1)] {
        succeed(&mut gpt(folder.path(), &format!("--metrics {name} --steps {steps}")));
    }
    assert_eq!(["m.old", "m.old.2", "m.old.3", "m"].map(|name| metrics(&folder.path().join(name)).len()), [4, 3, 2, 1]);
}

#[test]
fn an_output_that_cannot_be_written_costs_no_training() {
    for flags in ["--metrics /dev/full", "--trace /dev/full", "--metrics /dev/stdout"] {
        let folder = tempfile::tempdir().unwrap();
        let mut command = gpt(folder.path(), &format!("--checkpoint ck --export ex {flags}"));
        let (reader, closed) = std::io::pipe().unwrap();
        drop(reader);
        let output = command.stdout(closed).output().unwrap();
        assert_eq!(Checkpoint::newest(folder.path().join("ck")).unwrap().map(|saved| saved.step()), Some(6));
        assert!(girandole::models::LanguageModel::open(folder.path().join("ex")).unwrap().is_pretrained());
        assert_eq!(output.status.code(), Some(1));
        assert_mentions(
            &String::from_utf8_lossy(&output.stderr),
            &[flags.split(' ').next().unwrap(), "cannot be written"],
        );
    }
}

#[test]
fn a_mistyped_checkpoint_folder_costs_no_metrics() {
    let folder = tempfile::tempdir().unwrap();
    succeed(&mut gpt(folder.path(), "--checkpoint ck --metrics m"));
    let before = fs::read(folder.path().join("m")).unwrap();
    for _ in 0..2 {
        fail(&mut gpt(folder.path(), "--checkpoint kc --resume --metrics m --steps 2"), 2, &["kc", "--metrics m"]);
        assert_eq!(fs::read(folder.path().join("m")).unwrap(), before);
    }
}

#[test]
fn a_run_killed_before_its_first_checkpoint_starts_again_and_keeps_a_copy_of_its_metrics() {
    let (folder, flags) = (tempfile::tempdir().unwrap(), "--checkpoint ck --resume --metrics m");
    let first = start(&mut gpt(folder.path(), &format!("{flags} --steps 1000000")));
    wait_for_lines(&folder.path().join("m"), 3);
    drop(first);
    let before = fs::read(folder.path().join("m")).unwrap();
    succeed(&mut gpt(folder.path(), &format!("{flags} --steps 2")));
    assert_eq!((metrics(&folder.path().join("m")).len(), fs::read(folder.path().join("m.old")).unwrap()), (2, before));
}

#[test]
fn metrics_and_traces_replace_only_their_own_kind() {
    let folder = tempfile::tempdir().unwrap();
    for (flag, name) in [("--metrics", "m"), ("--trace", "t"), ("--trace", "t.svg")] {
        for theirs in ["my notes", "{\"step\": 1, \"loss\": 2.0}\n", "<svg ></svg>"] {
            fs::write(folder.path().join("theirs"), theirs).unwrap();
            fail(&mut gpt(folder.path(), &format!("{flag} theirs")), 2, &[flag, "would be lost"]);
            assert_eq!(fs::read_to_string(folder.path().join("theirs")).unwrap(), theirs);
        }
        for steps in [2, 1] {
            succeed(&mut gpt(folder.path(), &format!("{flag} {name} --steps {steps}")));
        }
    }
    assert_eq!(metrics(&folder.path().join("m")).len(), 1);
}

#[test]
fn a_cap_on_held_microbatches_holds_for_the_short_batch_of_an_epoch() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("t.txt"), &include_bytes!("../data/prose.txt")[..1600]).unwrap();
    let mut command = std::process::Command::new(example("pipeline_gpt"));
    command
        .current_dir(&folder)
        .args("--data t.txt --max-held 2 --steps 4 --sample 0 --checkpoint ck --resume".split(' '));
    succeed(&mut command);
    // The first batch of this run is the short one.
    succeed(command.args(["--steps", "5"]));
    succeed(command.args(["--steps", "6"]));
}
