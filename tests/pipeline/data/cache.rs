//! The token cache.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use girandole::models::{Cursor, DataOptions, Dataset};

use super::support::*;
use crate::programs::*;
use crate::support::*;

/// Large enough to be cached.
fn with_corpus() -> Folder {
    let folder = Folder::with_template(&template("plain"));
    let chat = r#"{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}"#;
    let row = format!("{{\"text\": \"otter walks\", \"note\": \"{}\"}}\n", "x".repeat(500));
    folder.write("d/a.jsonl", row.repeat(2100) + chat);
    folder
}

/// The data, and whether this process tokenized it, and then read its rows.
fn open(folder: &Folder, options: DataOptions) -> (Dataset, [bool; 2]) {
    let tasks = Arc::new([false; 2].map(AtomicBool::new));
    let seen = tasks.clone();
    let options = options.cache(folder.path("cache"));
    let options =
        options.progress(move |done| seen[usize::from(done.task == "checking")].store(true, Ordering::Relaxed));
    (folder.open("d", &options).unwrap(), tasks.each_ref().map(|task| task.load(Ordering::Relaxed)))
}

/// The files in a cache whose names start so.
fn cached(folder: &Folder, cache: &str, start: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder.path(cache)).into_iter().flatten().flatten();
    let files = entries.flat_map(|entry| fs::read_dir(entry.path()).into_iter().flatten().flatten());
    files.filter(|file| file.file_name().to_string_lossy().starts_with(start)).map(|file| file.path()).collect()
}

#[test]
fn a_second_start_reads_no_rows_and_another_length_tokenizes_none() {
    let folder = with_corpus();
    let (first, work) = open(&folder, DataOptions::new());
    assert_eq!((work, tokens(&first)), ([true; 2], tokens(&folder.open("d", &DataOptions::new()).unwrap())));
    let (second, work) = open(&folder, DataOptions::new());
    assert_eq!((work, tokens(&second), second.digest()), ([false; 2], tokens(&first), first.digest()));
    let (cut, work) = open(&folder, DataOptions::new().length(1));
    assert_eq!((work, cut.longest_row(), cut.cut_rows() > 0), ([false, true], 1, true));
}

#[test]
fn a_changed_file_tokenizer_template_or_setting_is_noticed() {
    let folder = with_corpus();
    let mut digests = vec![open(&folder, DataOptions::new()).0.digest()];
    let mut assert_noticed = |what: &str, options: DataOptions| {
        let digest = open(&folder, options.clone()).0.digest();
        assert!(!digests.contains(&digest) && digest == folder.open("d", &options).unwrap().digest(), "{what}");
        digests.push(digest);
    };
    let edit = |name: &str, from: &str, to: &str| {
        let (path, time) = (folder.path(name), folder.path(name).metadata().unwrap().modified().unwrap());
        fs::write(&path, fs::read_to_string(&path).unwrap().replacen(from, to, 1)).unwrap();
        fs::File::options().write(true).open(path).unwrap().set_modified(time).unwrap();
    };
    edit("d/a.jsonl", "otter", "heron");
    assert_noticed("a file of the same size and time", DataOptions::new());
    folder.write("d/b.txt", "otter walks");
    assert_noticed("another file", DataOptions::new());
    assert_eq!(cached(&folder, "cache", "tokens").len(), 1);
    edit("model/chat_template.jinja", "brief", "terse");
    assert_noticed("the template", DataOptions::new());
    edit("model/tokenizer.json", "\"add_prefix_space\": false", "\"add_prefix_space\": true");
    assert_noticed("the tokenizer", DataOptions::new());
    assert_noticed("end tokens", DataOptions::new().append_eos(true));
    assert_noticed("packing", DataOptions::new().pack(true));
}

#[test]
fn a_damaged_cache_is_never_trained_on() {
    let folder = with_corpus();
    let expected = tokens(&open(&folder, DataOptions::new()).0);
    let path = cached(&folder, "cache", "tokens").remove(0);
    let bytes = fs::read(&path).unwrap();
    for cut in [0, 4096, bytes.len() - 1] {
        fs::write(&path, &bytes[..cut]).unwrap();
        assert_eq!(tokens(&open(&folder, DataOptions::new()).0), expected);
    }
    fs::write(&path, [&[bytes[0] ^ 1], &bytes[1..]].concat()).unwrap();
    let error = open(&folder, DataOptions::new()).0.next_batch(&mut Cursor::new(None), 1).unwrap_err();
    assert_mentions(&error.to_string(), &["damaged", "run again"]);
    assert_eq!(tokens(&open(&folder, DataOptions::new()).0), expected);
}

#[test]
fn a_cache_that_cannot_be_written_or_is_cleared_stops_nothing() {
    let folder = with_corpus();
    let (data, _) = open(&folder, DataOptions::new());
    let expected = tokens(&data);
    fs::remove_dir_all(folder.path("cache")).unwrap();
    folder.write("cache", "a file");
    assert_eq!((tokens(&data), data.hold_out(0.5).unwrap().1.rows()), (expected.clone(), 1051));
    let (data, _) = open(&folder, DataOptions::new());
    assert_eq!(tokens(&data), expected);
    assert_mentions(&data.warnings().concat(), &["cache", "cannot be written", "every start"]);
}

#[test]
fn processes_that_start_together_tokenize_once_and_a_killed_one_leaves_nothing() {
    let folder = Folder::new();
    folder.write("a.txt", prose(3_000_000));
    let command = |flags: &str| gpt(&folder.path(""), &format!("--model model --seq-len 8 --steps 2 {flags}"));
    let killed = start(&mut command("--data a.txt"));
    wait_until("tokens to be written", || !cached(&folder, ".cache/tokens", "partial").is_empty());
    drop(killed);
    assert_eq!(cached(&folder, ".cache/tokens", "tokens").len(), 0);

    let printed = succeed(
        command("--data a.txt --transport tcp --ranks 3 --metrics cached").env("RUST_LOG", "girandole_data=info"),
    );
    let writes = printed.lines().filter(|line| line.contains("writing to the token cache") && line.ends_with("tokens"));
    assert_eq!((writes.count(), cached(&folder, ".cache/tokens", "partial").len()), (1, 0), "{printed}");

    let mut piped = command("--ranks 3 --data /dev/stdin --metrics piped");
    let mut piped = Running(piped.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    piped.stdin.take().unwrap().write_all(&fs::read(folder.path("a.txt")).unwrap()).unwrap();
    assert!(piped.wait().unwrap().success());
    assert_eq!(metrics(&folder.path("piped")), metrics(&folder.path("cached")));
    assert_eq!(cached(&folder, ".cache/tokens", "tokens").len(), 1);
}
