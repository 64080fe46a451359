//! Our launcher: starts one process per rank on this host, and kills any that are left when it ends.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use nix::sys::signal::Signal;

use super::environment::{TOKEN, is_loopback, missing_token, variable};
use super::launcher_connection;
use super::limits::{MAX_RANKS, check_count};
use super::ranks::StopSignals;
use crate::endpoint::recv_within;
use crate::error::TryingTo;
use crate::monitor::TICK;
use crate::report::JobFailure;
use crate::{Error, Result, os, tcp};

/// How long the other workers get to report and exit, once one has failed.
const EXIT_GRACE: Duration = Duration::from_millis(1200);

/// Starts a program once per rank on this host, with the variables that [`launch`](crate::launch()) reads. This is
/// `girandole run`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Workers {
    count: usize,
    program: OsString,
    arguments: Vec<OsString>,
    hosts: usize,
    host_index: usize,
    master: Option<(String, u16)>,
    grace: Duration,
    variables: Vec<(&'static str, String)>,
    forward_stdin: bool,
}

/// A worker process, which is killed with all that it started when this is dropped.
struct Worker {
    rank: usize,
    child: Child,
    status: Option<ExitStatus>,
}

impl Worker {
    fn signal(&self, signal: Signal) {
        if self.status.is_none() {
            os::signal_group(&self.child, signal);
        }
    }

    /// Returns the exit status once, when it is new.
    fn poll(&mut self) -> Result<Option<ExitStatus>> {
        if self.status.is_some() {
            return Ok(None);
        }
        self.status = self.child.try_wait().trying_to("wait for a worker")?;
        // Its remaining children are killed now, since later the system could reuse the process group's id.
        Ok(self.status.inspect(|_| os::signal_group(&self.child, Signal::SIGKILL)))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
        let _ = self.child.wait();
    }
}

impl Workers {
    /// A job of `count` ranks, all on this host.
    pub fn new(count: usize, program: impl Into<OsString>, arguments: impl IntoIterator<Item: Into<OsString>>) -> Self {
        let (program, arguments) = (program.into(), arguments.into_iter().map(Into::into).collect());
        let (grace, variables) = (Duration::from_secs(120), Vec::new());
        Self {
            count,
            program,
            arguments,
            hosts: 1,
            host_index: 0,
            master: None,
            grace,
            variables,
            forward_stdin: false,
        }
    }

    /// Makes this host number `index` of `hosts`, each with the same number of workers.
    pub fn host(self, index: usize, hosts: usize) -> Self {
        Self { host_index: index, hosts, ..self }
    }

    /// Where rank 0 listens. A job on one host finds a free port by itself.
    pub fn master(self, host: impl Into<String>, port: u16) -> Self {
        Self { master: Some((host.into(), port)), ..self }
    }

    /// How long workers may take to stop after SIGTERM or Ctrl-C before they are killed, 120 seconds by default.
    pub fn grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }

    /// More of the workers' environment.
    pub(super) fn variables(self, variables: Vec<(&'static str, String)>) -> Self {
        Self { variables, ..self }
    }

    pub(super) fn forward_stdin(self, forward_stdin: bool) -> Self {
        Self { forward_stdin, ..self }
    }

    /// Runs the workers until all have ended. If one exits with code 2 the error is a usage error, and after a request
    /// to stop any failure is [`Error::Interrupted`].
    pub fn run(&self) -> Result<()> {
        let token = self.check()?;
        let (free_port, _reservation) = tcp::reserve_port()?;
        let (host, port) = self.master.clone().unwrap_or(("127.0.0.1".into(), free_port));
        let (listener, failures) = launcher_connection::listen(&token)?;
        let (_stop_handler, suspend) = (os::StopHandler::install(), os::SuspendHandler::install());
        let start = |local_rank: usize| {
            let rank = self.host_index * self.count + local_rank;
            let mut command = Command::new(&self.program);
            // A worker may not read a terminal itself, since it is not in the foreground group.
            let stdin = if self.forward_stdin && rank == 0 { Stdio::piped() } else { Stdio::null() };
            command.args(&self.arguments).stdin(stdin).env("MASTER_ADDR", &host).env(TOKEN, &token);
            let numbers = [
                ("RANK", rank),
                ("LOCAL_RANK", local_rank),
                ("WORLD_SIZE", self.count * self.hosts),
                ("LOCAL_WORLD_SIZE", self.count),
                ("MASTER_PORT", port.into()),
                (launcher_connection::PORT, listener.port().into()),
            ];
            command.envs(numbers.map(|(name, number)| (name, number.to_string()))).envs(self.variables.clone());
            command.env_remove("TORCHELASTIC_USE_AGENT_STORE").env_remove("GIRANDOLE_PORT");
            os::bind_to_launcher(&mut command);
            let unusable = |error| Error::Usage(format!("could not start `{}`: {error}", self.program.display()));
            let mut child = command.spawn().map_err(unusable)?;
            if let Some(mut pipe) = child.stdin.take() {
                std::thread::spawn(move || std::io::copy(&mut std::io::stdin(), &mut pipe));
            }
            Ok(Worker { rank, child, status: None })
        };
        self.watch((0..self.count).map(start).collect::<Result<_>>()?, &failures, &suspend)
    }

    /// Returns the job's token.
    fn check(&self) -> Result<String> {
        check_count("processes", self.count, MAX_RANKS)?;
        check_count("nodes", self.hosts, MAX_RANKS / self.count)?;
        let (index, hosts) = (self.host_index, self.hosts);
        if index >= hosts {
            return Err(Error::Usage(format!(
                "the node rank is {index}, but must be below the number of nodes, {hosts}"
            )));
        }
        match (&self.master, variable(TOKEN)) {
            _ if hosts == 1 => Ok(tcp::random_token()),
            (None, _) => Err(Error::Usage(format!("a job on {hosts} nodes needs a master, the address of node 0"))),
            (Some(_), Some(token)) => Ok(token),
            (Some((host, port)), None) if is_loopback(host) => Ok(format!("loopback {port}")),
            (Some(_), None) => Err(missing_token()),
        }
    }

    fn watch(
        &self,
        mut workers: Vec<Worker>,
        failures: &Receiver<JobFailure>,
        suspend: &os::SuspendHandler,
    ) -> Result<()> {
        let (mut failure, mut exits, mut failed_at) = (None, Vec::new(), None);
        let (mut signals, mut passed_on) = (StopSignals::default(), false);
        while workers.iter().any(|worker| worker.status.is_none()) {
            failure = failure.or(recv_within(failures, TICK));
            // The terminal signals only its foreground group, and each worker has a group of its own.
            if suspend.take() {
                workers.iter().for_each(|worker| worker.signal(Signal::SIGSTOP));
                os::suspend();
                workers.iter().for_each(|worker| worker.signal(Signal::SIGCONT));
            }
            if signals.is_repeated(Duration::ZERO) || signals.first.is_some_and(|first| first.elapsed() >= self.grace) {
                return Err(Error::Interrupted { report: None });
            }
            if signals.first.is_some() && !std::mem::replace(&mut passed_on, true) {
                workers.iter().for_each(|worker| worker.signal(Signal::SIGTERM));
            }
            for worker in &mut workers {
                exits.extend(worker.poll()?.filter(|status| !status.success()).map(|status| (worker.rank, status)));
            }
            let failed = failure.is_some() || !exits.is_empty();
            if failed && failed_at.get_or_insert_with(Instant::now).elapsed() > EXIT_GRACE {
                break;
            }
        }
        if failure.is_none() && exits.is_empty() {
            return Ok(());
        }
        let error = self.explain(failure.or_else(|| recv_within(failures, 4 * TICK)), &exits);
        // A worker that the forwarded signal killed has not failed, nor have the peers that then lose it.
        let mut fatal_signals = exits.iter().filter_map(|(_, status)| Signal::try_from(status.signal()?).ok());
        let died_of_signal = fatal_signals.any(|signal| matches!(signal, Signal::SIGTERM | Signal::SIGINT));
        Err(if passed_on { Error::Interrupted { report: (!died_of_signal).then(|| error.to_string()) } } else { error })
    }

    /// Combines the failure that the ranks reported with their exit statuses. At least one of the two must be given.
    fn explain(&self, failure: Option<JobFailure>, exits: &[(usize, ExitStatus)]) -> Error {
        let has_reporter = failure.as_ref().is_some_and(|failure| failure.reporter / self.count == self.host_index);
        let mut failure = failure.unwrap_or_else(|| JobFailure::new(exits[0].0, ""));
        let status = exits.iter().find(|(rank, _)| *rank == failure.rank).map(|(_, status)| status);
        if let Some(status) = status.filter(|status| failure.cause.is_empty() || status.signal().is_some()) {
            failure.cause = format!("its process ended with {status}");
        }
        if let Some((rank, _)) = exits.iter().find(|(_, status)| status.code() == Some(2)) {
            return Error::Usage(format!("rank {rank} refused its arguments or input (exit code 2)"));
        }
        if self.hosts == 1 || has_reporter {
            return failure.full_error();
        }
        failure.brief_error(&format!("node {}", self.host_index))
    }
}
