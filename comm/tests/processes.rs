//! Jobs of real processes: who reports, with which exit code, and that nothing is left running.
//!
//! Each test runs this executable again as a program that calls `launch`, in the role that `SCENARIO` names.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use girandole_comm::{LaunchOptions, launch};

const RANKS: usize = 3;

#[test]
#[ignore = "the program that the other tests start"]
fn program() {
    let Ok(scenario) = std::env::var("SCENARIO") else { return };
    let has = |word| scenario.split(' ').any(|other| other == word);
    let options = LaunchOptions::new(RANKS)
        .transport(scenario.split(' ').next().unwrap().parse().unwrap())
        .timeout(Duration::from_secs(if has("short-timeout") { 2 } else { 100 }))
        .graceful_stop(has("graceful"));
    let outcome = launch(&options, |comm| {
        comm.barrier()?;
        println!("\nready {} {}", comm.rank(), std::process::id());
        while !has("brief") && !comm.all_gather_bytes(&[comm.stop_requested().into()])?.concat().contains(&1) {
            match comm.rank() {
                1 if has("error") => return Err("out of cheese".into()),
                1 if has("usage") => std::process::exit(2),
                1 if has("stuck") => std::thread::sleep(Duration::MAX),
                _ => std::thread::sleep(Duration::from_millis(10)),
            }
        }
        if has("unsaved") && comm.rank() == 2 {
            return Err("the disk is full".into());
        }
        if has("slow") {
            println!("stopping");
            std::thread::sleep(Duration::MAX);
        }
        Ok(())
    });
    if let Err(error) = outcome {
        eprintln!("{error}");
        std::process::exit(if error.is_usage() { 2 } else { 1 });
    }
}

struct Job {
    parent: Child,
    output: BufReader<ChildStdout>,
    /// The process of each rank.
    ranks: [u32; RANKS],
}

impl Job {
    /// Returns once every rank runs.
    fn start(scenario: &str) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "program", "--ignored", "--nocapture"]).env("SCENARIO", scenario);
        let mut parent = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut job = Self { output: BufReader::new(parent.stdout.take().unwrap()), parent, ranks: [0; RANKS] };
        for _ in 0..RANKS {
            let line = job.line_after("ready ");
            let (rank, process) = line.split_once(' ').unwrap();
            job.ranks[rank.parse::<usize>().unwrap()] = process.parse().unwrap();
        }
        job
    }

    fn line_after(&mut self, start: &str) -> String {
        (&mut self.output).lines().find_map(|line| Some(line.unwrap().strip_prefix(start)?.into())).unwrap()
    }

    /// The exit code and standard error. The pipe closes only when no process of the job is left.
    fn end(mut self) -> (Option<i32>, String) {
        let mut errors = String::new();
        self.parent.stderr.take().unwrap().read_to_string(&mut errors).unwrap();
        (self.parent.wait().unwrap().code(), errors)
    }

    fn assert_blames(self, rank: usize, words: &str) {
        let (code, errors) = self.end();
        let reports: Vec<_> = errors.lines().filter(|line| line.contains(" failed")).collect();
        assert_eq!((code, reports.len()), (Some(1), 1), "{errors}");
        assert!(reports[0].starts_with(&format!("rank {rank} failed")) && reports[0].contains(words), "{errors}");
    }
}

fn signal(name: &str, process: u32) {
    assert!(Command::new("sh").arg("-c").arg(format!("kill -{name} {process}")).status().unwrap().success());
}

#[test]
fn a_program_starts_its_own_processes() {
    let job = Job::start("tcp brief");
    assert!(!job.ranks.contains(&job.parent.id()) && job.ranks[0] != job.ranks[1]);
    assert_eq!(job.end(), (Some(0), String::new()));
}

#[test]
fn an_error_is_reported_once() {
    for scenario in ["threads error", "tcp error"] {
        Job::start(scenario).assert_blames(1, "out of cheese");
    }
}

#[test]
fn a_killed_rank_is_named() {
    for rank in 0..RANKS {
        let job = Job::start("tcp");
        signal("KILL", job.ranks[rank]);
        job.assert_blames(rank, "SIGKILL");
    }
}

#[test]
fn a_stopped_rank_is_named() {
    let jobs = [0, 2].map(|rank| (rank, Job::start("tcp short-timeout")));
    jobs.iter().for_each(|(rank, job)| signal("STOP", job.ranks[*rank]));
    for (rank, job) in jobs {
        job.assert_blames(rank, "stopped or cut off");
    }
}

#[test]
fn a_rank_that_is_stuck_for_ever_does_not_keep_the_job_alive() {
    for job in ["threads short-timeout stuck", "tcp short-timeout stuck"].map(Job::start) {
        job.assert_blames(1, "it is stuck");
    }
}

#[test]
fn a_workers_exit_code_2_is_passed_on() {
    assert_eq!(Job::start("tcp usage").end().0, Some(2));
}

#[test]
fn a_signal_to_the_launcher_leaves_no_process() {
    for name in ["KILL", "INT", "TERM"] {
        let job = Job::start("tcp stuck");
        signal(name, job.parent.id());
        let (code, errors) = job.end();
        assert!(code != Some(0) && !errors.contains(" failed"), "{errors}");
    }
}

#[test]
fn the_first_signal_only_asks_for_a_graceful_stop() {
    for (scenario, name) in [("threads graceful", "INT"), ("tcp graceful", "TERM")] {
        let job = Job::start(scenario);
        signal(name, job.parent.id());
        assert_eq!(job.end(), (Some(0), String::new()));
    }
}

#[test]
fn a_failure_during_a_graceful_stop_is_still_reported() {
    let job = Job::start("tcp graceful unsaved");
    signal("TERM", job.parent.id());
    job.assert_blames(2, "the disk is full");
}

#[test]
fn the_second_signal_ends_the_job() {
    for scenario in ["threads graceful slow", "tcp graceful slow"] {
        let mut job = Job::start(scenario);
        signal("INT", job.parent.id());
        job.line_after("stopping");
        std::thread::sleep(Duration::from_millis(300));
        signal("INT", job.parent.id());
        assert_eq!(job.end(), (Some(1), "the job was ended by a signal\n".into()));
    }
}
