//! Launchers, signals and closed pipes. These tests read `/proc`.
#![cfg(target_os = "linux")]

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::programs::*;
use crate::support::*;

fn status(process: u32, key: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(key)?.split_whitespace().next()?.into()))
}

fn children(parent: u32) -> Vec<u32> {
    let all = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    all.filter(|&process| status(process, "PPid:") == Some(parent.to_string())).collect()
}

#[test]
fn a_closed_pipe_does_not_stop_restarts() {
    let (folder, (reader, closed)) = (tempfile::tempdir().unwrap(), std::io::pipe().unwrap());
    drop(reader);
    let mut launcher = girandole();
    launcher
        .current_dir(&folder)
        .args("run --nproc 1 --max-restarts 2 -- sh -c".split(' '))
        .arg("echo >> starts; exit 1");
    assert_eq!(launcher.stderr(closed).status().unwrap().code(), Some(1));
    assert_eq!(fs::read(folder.path().join("starts")).unwrap(), b"\n\n\n");
}

#[test]
fn a_stop_signal_ends_the_sample() {
    let folder = tempfile::tempdir().unwrap();
    // The built-in model's sample goes past its end token.
    let mut command = Command::new(example("pipeline_gpt"));
    command.current_dir(&folder).args("--steps 1 --sample 1000000 --checkpoint ck".split(' '));
    let mut child = Running(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
    assert!(BufReader::new(child.stdout.take().unwrap()).lines().any(|line| line.unwrap().starts_with("memory")));
    signal("TERM", child.id());
    wait_until("the end of the sample", || child.try_wait().unwrap().is_some());
    assert!(child.wait().unwrap().success());
}

#[test]
fn ctrl_z_suspends_the_workers_too_and_the_job_goes_on_after_its_timeout() {
    let folder = tempfile::tempdir().unwrap();
    let launcher = start(&mut gpt(folder.path(), "--transport tcp --steps 1000000 --timeout 8 --metrics m"));
    wait_for_lines(&folder.path().join("m"), 1);
    let processes = [children(launcher.id()), vec![launcher.id()]].concat();
    assert_eq!(processes.len(), 3);
    signal("TSTP", launcher.id());
    wait_until("all to be suspended", || processes.iter().all(|&process| status(process, "State:").unwrap() == "T"));
    std::thread::sleep(Duration::from_secs(9));
    let lines = metrics(&folder.path().join("m")).len();
    signal("CONT", launcher.id());
    wait_for_lines(&folder.path().join("m"), lines + 20);
}

#[test]
fn a_launcher_reads_no_data() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("t.txt"), "0123456789".repeat(400_000)).unwrap();
    let launcher = start(&mut gpt(folder.path(), "--transport tcp --data t.txt --steps 1000000 --metrics m"));
    wait_for_lines(&folder.path().join("m"), 1);
    let io = fs::read_to_string(format!("/proc/{}/io", launcher.id())).unwrap();
    let read: u64 = io.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse().ok()).unwrap();
    assert!(read < 1_000_000, "it has read {read} bytes");
}

#[test]
fn mpich_inside_a_slurm_allocation_gives_the_ranks() {
    let folder = tempfile::tempdir().unwrap();
    let slurm = [("SLURM_PROCID", "0"), ("SLURM_STEP_NUM_TASKS", "2"), ("SLURM_STEP_TASKS_PER_NODE", "2")];
    let mpich = [("PMI_RANK", "2"), ("PMI_SIZE", "3"), ("MPI_LOCALRANKID", "2"), ("MPI_LOCALNRANKS", "3")];
    fail(gpt(folder.path(), "--ranks 5").envs(slurm).envs(mpich), 2, &["not the launcher's 3"]);
    assert_mentions(&run(gpt(folder.path(), "--ranks 5").envs(slurm)).1, &["not the launcher's 2"]);
}
