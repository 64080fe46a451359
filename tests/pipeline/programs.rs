//! Runs the programs, and reads what they write.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::*;

const GIRANDOLE: &str = env!("CARGO_BIN_EXE_girandole");

/// The program of this name in the folder that `PROGRAMS` names, to run these tests on another build.
fn other_build(name: &str) -> Option<PathBuf> {
    Some(Path::new(&std::env::var_os("PROGRAMS")?).join(name))
}

pub fn girandole() -> Command {
    let mut command = Command::new(other_build("girandole").unwrap_or(GIRANDOLE.into()));
    command.env("GIRANDOLE_CACHE", env!("CARGO_TARGET_TMPDIR"));
    command
}

pub fn example(name: &str) -> PathBuf {
    let path = other_build(name).unwrap_or_else(|| Path::new(GIRANDOLE).with_file_name("examples").join(name));
    assert!(path.exists(), "`cargo test` builds the examples; with --test, run `cargo build --examples` first");
    path
}

/// `pipeline_gpt` on the reference case, in `folder`. It writes only what flags name, and later ones override earlier.
pub fn gpt(folder: &Path, flags: &str) -> Command {
    static CONFIG: LazyLock<PathBuf> = LazyLock::new(|| {
        let (path, data) = (Path::new(env!("CARGO_TARGET_TMPDIR")).join("gpt.toml"), reference("gpt2-tiny/data.jsonl"));
        let text = format!("data = {data:?}\nsteps = 6\nno-save = true\nno-append-eos = true\n");
        girandole::replace_file(&path, |file| file.write_all(text.as_bytes())).map(|()| path).unwrap()
    });
    let mut command = Command::new(example("pipeline_gpt"));
    command.current_dir(folder).env("GIRANDOLE_CACHE", folder.join(".cache"));
    command.arg("--config").arg(&*CONFIG).arg("--model").arg(reference("gpt2-tiny"));
    command.args("--batch-size 7 --lr 1e-3 --weight-decay 0.1 --sample 0 --threads 1".split(' '));
    command.args(flags.split_whitespace());
    command
}

/// `girandole train` on a reference case with no other flags than these, in `folder`.
pub fn plain(folder: &Path, case: &str, flags: &str) -> Command {
    let mut command = in_folder(folder, "train");
    command.arg("--model").arg(reference(case)).arg("--data").arg(reference(case).join("data.jsonl"));
    command.args(flags.split_whitespace());
    command
}

/// `girandole` with these arguments, in `folder`.
pub fn in_folder(folder: &Path, arguments: &str) -> Command {
    let mut command = girandole();
    command.current_dir(folder).args(arguments.split_whitespace());
    command
}

/// The one folder under `runs/`.
#[track_caller]
pub fn only_run(folder: &Path) -> PathBuf {
    let names = names_in(&folder.join("runs"));
    assert_eq!(names.len(), 1, "{names:?}");
    folder.join("runs").join(&names[0])
}

pub fn steps_in(checkpoints: &Path) -> Vec<u64> {
    girandole::Checkpoint::steps(checkpoints).unwrap()
}

/// The exit code, and all that was printed.
pub fn run(command: &mut Command) -> (Option<i32>, String) {
    let output = command.output().unwrap();
    (output.status.code(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let (code, printed) = run(command);
    assert_eq!(code, Some(0), "{printed}");
    printed
}

/// The whole lines of a metrics file, without their timings.
pub fn metrics(path: &Path) -> Vec<Value> {
    let mut lines: Vec<Value> =
        fs::read_to_string(path).unwrap_or_default().lines().flat_map(serde_json::from_str).collect();
    lines.iter_mut().for_each(|line| drop(line.as_object_mut().unwrap().remove("seconds")));
    lines
}

pub fn start(command: &mut Command) -> Running {
    Running(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
}

/// A process that is killed when its test ends, even by a panic.
pub struct Running(pub Child);

impl std::ops::Deref for Running {
    type Target = Child;

    fn deref(&self) -> &Child {
        &self.0
    }
}

impl std::ops::DerefMut for Running {
    fn deref_mut(&mut self) -> &mut Child {
        &mut self.0
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < Duration::from_secs(120), "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[track_caller]
pub fn wait_for_lines(path: &Path, count: usize) {
    wait_until(&format!("{count} lines in {path:?}"), || metrics(path).len() >= count);
}

/// Expects this exit code, and all of `parts` in what was printed. After exit code 2, no rank must have started.
#[track_caller]
pub fn fail(command: &mut Command, code: i32, parts: &[&str]) {
    let (found, printed) = run(command);
    assert!(found == Some(code) && !printed.contains("panicked"), "{command:?} ended with {found:?}: {printed}");
    assert!(code != 2 || !printed.contains("parameters,"), "{printed}");
    assert_mentions(&printed, parts);
}

/// `pipeline_gpt` on a case of `tests/faults`.
pub fn on_fault(folder: &Path, case: &str, flags: &str) -> Command {
    let mut command = gpt(folder, "--batch-size 4 --no-shuffle --steps 1 --metrics m");
    command.arg("--model").arg(fault(case).join("model"));
    if !flags.split(' ').any(|flag| flag == "--data") {
        command.arg("--data").arg(fault(case).join("data.jsonl"));
    }
    command.args(flags.split_whitespace());
    command
}

pub fn signal(name: &str, pid: u32) {
    succeed(Command::new("sh").arg("-c").arg(format!("kill -{name} {pid}")));
}

/// The command, unable to write more than this many KiB to a file.
pub fn with_file_limit(command: &Command, kib: u64) -> Command {
    behind(command, "sh", &["-c", &format!("trap '' XFSZ; ulimit -f {}; exec \"$@\"", 2 * kib), "sh"])
}

/// The command, as the last arguments of another program.
pub fn behind(command: &Command, program: &str, arguments: &[&str]) -> Command {
    let mut outer = Command::new(program);
    outer.current_dir(command.get_current_dir().unwrap());
    outer.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    outer.args(arguments).arg(command.get_program()).args(command.get_args());
    outer
}

/// Builds `file_faults.c` in `folder`, for `LD_PRELOAD`.
pub fn file_faults(folder: &Path) -> PathBuf {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/pipeline/file_faults.c");
    succeed(Command::new("cc").args(["-shared", "-fPIC", "-o"]).arg(folder.join("faults.so")).arg(source));
    folder.join("faults.so")
}
