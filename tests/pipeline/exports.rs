//! `--export` replaces an earlier export, all at once, and nothing else.

use std::fs;
use std::path::Path;

use girandole::models::LanguageModel;

use crate::programs::*;
use crate::support::*;

#[test]
fn another_model_or_a_users_file_is_never_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    copy_folder(&reference("llama-tiny"), &path("theirs"));
    // Version 0.1 would have written this config just as transformers does.
    copy_folder(&reference("llama-tiny"), &path("alike"));
    let config = fs::read_to_string(path("alike/config.json")).unwrap();
    fs::write(path("alike/config.json"), config.replace("1e-06", "0.0001")).unwrap();
    fs::write(path("config.json"), "{\"editor\": \"ed\"}").unwrap();
    for name in ["edited", "swapped", "added"] {
        succeed(&mut gpt(folder.path(), &format!("--steps 1 --ranks 1 --checkpoint ck --resume --export {name}")));
    }
    fs::write(path("edited/config.json"), fs::read_to_string(path("edited/config.json")).unwrap() + " ").unwrap();
    fs::copy(reference("gpt2-tiny/model.safetensors"), path("swapped/model.safetensors")).unwrap();
    fs::write(path("added/tokenizer.json"), "{}").unwrap();
    let before = contents(folder.path());
    for (name, file) in [
        ("theirs", "config.json"),
        ("alike", "config.json"),
        (".", "config.json"),
        ("edited", "config.json"),
        ("swapped", "model.safetensors"),
        ("added", "tokenizer.json"),
    ] {
        fail(
            &mut gpt(folder.path(), &format!("--checkpoint ck --resume --export {name}")),
            2,
            &["--export", file, "would be lost"],
        );
    }
    assert!(contents(folder.path()) == before);
}

#[test]
fn an_earlier_export_is_replaced_among_the_users_files() {
    let folder = tempfile::tempdir().unwrap();
    let export = folder.path().join("ex");
    succeed(&mut gpt(folder.path(), "--export ex --checkpoint ck"));
    fs::write(export.join("README.md"), "mine").unwrap();
    succeed(&mut gpt(&export, "--export . --ranks 1 --checkpoint ../ck --resume"));
    assert_eq!(names_in(&export), ["README.md", "config.json", "model.safetensors"]);
    assert_eq!(fs::read_dir(&export).unwrap().count(), 4);
}

#[test]
fn an_export_of_version_0_1_opens_and_is_never_replaced() {
    let folder = tempfile::tempdir().unwrap();
    copy_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/version-0.1/export"), &folder.path().join("ex"));
    succeed(&mut gpt(folder.path(), "--model ex --steps 1 --seq-len 8"));
    fail(&mut gpt(folder.path(), "--export ex"), 2, &["is not from an earlier export"]);
}

#[test]
fn an_export_keeps_the_tokenizer_and_all_chat_templates() {
    for case in ["export-templates", "vocab-merges"] {
        let folder = tempfile::tempdir().unwrap();
        succeed(&mut on_fault(folder.path(), case, "--export ex"));
        let (mut kept, exported) = (contents(&fault(case).join("model")), contents(&folder.path().join("ex")));
        kept.retain(|name, _| !name.to_string_lossy().ends_with("config.json") && !name.ends_with("model.safetensors"));
        assert!(kept.len() >= 2);
        let settings = String::from_utf8_lossy(&exported[Path::new("tokenizer_config.json")]);
        assert!(settings.contains("eos_token") && !settings.contains("TokenizersBackend"), "{settings}");
        kept.iter().for_each(|(name, bytes)| assert!(exported.get(name) == Some(bytes), "{name:?}"));
    }
}

#[test]
fn random_weights_are_announced() {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(reference("gpt2-tiny/config.json"), folder.path().join("config.json")).unwrap();
    assert_mentions(&succeed(&mut gpt(folder.path(), "--model . --steps 1")), &["has no weights", "random"]);
    assert!(!succeed(&mut gpt(folder.path(), "--steps 1")).contains("random"));
}

#[test]
fn a_failed_export_leaves_the_earlier_one_whole() {
    let folder = tempfile::tempdir().unwrap();
    succeed(&mut gpt(folder.path(), "--export ex --checkpoint ck"));
    let (before, again) =
        (contents(&folder.path().join("ex")), gpt(folder.path(), "--export ex --checkpoint ck --resume"));
    fail(&mut with_file_limit(&again, 32), 1, &["--export ex cannot be written", "File too large"]);
    assert!(contents(&folder.path().join("ex")) == before);
}

#[test]
#[cfg(target_os = "linux")]
fn an_export_killed_at_any_rename_leaves_the_old_one_or_the_new_one() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    // The same run, with other files, another dtype and another number of shards.
    let faults = file_faults(folder.path());
    copy_folder(&fault("export-templates/model"), &path("fewer"));
    fs::remove_dir_all(path("fewer/additional_chat_templates")).unwrap();
    fs::write(path("fewer/special_tokens_map.json"), "{}").unwrap();
    let export = |flags: String| {
        on_fault(folder.path(), "export-templates", &format!("--checkpoint ck --resume --metrics /dev/null {flags}"))
    };
    let old = |name: &str| export(format!("--ranks 1 --export {name}"));
    let new = |name: &str| export(format!("--model fewer --export-dtype bf16 --export {name}"));
    succeed(&mut old("old"));
    succeed(&mut new("new"));
    let whole = [contents(&path("old")), contents(&path("new"))];
    let mut seen = [false; 2];
    for rename in 1.. {
        succeed(&mut old("ex"));
        assert!(
            contents(&path("ex")) == whole[0] && names_in(&path("ex")) == names_in(&path("old")),
            "before {rename}"
        );
        if run(new("ex").env("LD_PRELOAD", &faults).env("KILL_AT_RENAME", rename.to_string())).0 == Some(0) {
            break;
        }
        let found = contents(&path("ex"));
        seen[whole.iter().position(|whole| *whole == found).unwrap_or_else(|| panic!("a mix at {rename}"))] = true;
        let model = LanguageModel::open(path("ex")).unwrap();
        assert!(model.is_pretrained() && model.tokenizer().encode("the otter").unwrap().len() < 9);
    }
    assert_eq!(seen, [true; 2]);
    succeed(old("ex").env("LD_PRELOAD", &faults).env("NO_LINKS", "1"));
    assert!(contents(&path("ex")) == whole[0]);
}
