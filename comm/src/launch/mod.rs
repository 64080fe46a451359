//! Starts a job: as threads, as processes of our own, or as one rank under a launcher.

mod cores;
mod environment;
mod launcher_connection;
mod limits;
mod options;
mod ranks;
mod workers;

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crossbeam_channel::{Receiver, never, unbounded};

pub use options::{LaunchOptions, Transport};
pub use workers::Workers;

use crate::error::TryingTo;
use crate::monitor::{Monitor, ReportedBy, Settings};
use crate::report::Alarm;
use crate::tcp::{self, Rendezvous};
use crate::threads::{self, IncomingLinks};
use crate::{Communicator, Result, os};
use cores::Cores;
use environment::Assignment;
use ranks::{LocalRanks, Program};

/// Runs `program` once for each rank, and returns the values of the ranks that ran in this process, in rank order.
///
/// | When | The ranks are | Values |
/// |---|---|---|
/// | `girandole run`, torchrun, `mpirun` or `srun` started this process | the launcher's processes | one |
/// | the transport is threads | threads of this process | all |
/// | otherwise | new runs of this executable with the same arguments, from `main` to its end | none here, one in each |
///
/// Each rank runs on a large stack, in a rayon pool of its own. An error or a panic in `program` fails the job on all
/// ranks. Print the returned error in every process and exit with code 1: exactly one process has the full report.
///
/// `program` may borrow, so this cannot return while a rank still runs it. If a rank does not come back soon after the
/// job has failed, the report is printed here and the process exits with code 1.
///
/// It calls [`LaunchOptions::set_variables`], which changes nothing if the program already has other threads.
pub fn launch<T: Send>(
    options: &LaunchOptions,
    program: impl Fn(Communicator) -> Result<T, Box<dyn std::error::Error + Send + Sync>> + Sync,
) -> Result<Vec<T>> {
    let _span = tracing::info_span!("launch", ranks = options.world_size, transport = %options.transport).entered();
    match options.assignment()? {
        Some(assignment) => as_worker(options, &assignment, &program),
        None if options.transport == Transport::Threads => on_threads(options, &program),
        None if options.in_process => over_loopback(options, &program),
        None => start_workers(options).map(|()| Vec::new()),
    }
}

/// Applies the settings that belong to the whole process. Returns the threads per rank, too.
fn prepare(options: &LaunchOptions, assignment: Option<&Assignment>, reported_by: ReportedBy) -> (Settings, usize) {
    let (threads, has_own_cores) = share_cores(options, assignment);
    let variables = variables(options, threads);
    if !os::set_variables(&variables) {
        warn_of_unset(&variables);
    }
    let spin = if has_own_cores { Duration::from_micros(500) } else { Duration::ZERO };
    let &LaunchOptions { world_size, timeout, stash_limit, graceful_stop, .. } = options;
    (Settings { world_size, timeout, spin, stash_limit, graceful_stop, reported_by }, threads)
}

/// Without candle's variables a job is only slower, but without those of CUDA and NCCL it can stall until its deadline.
fn warn_of_unset(variables: &[(&str, String)]) {
    tracing::warn!("the program has other threads, so the variables of candle and CUDA are left as they are");
    let for_gpus = variables.iter().filter(|(name, _)| name.starts_with("CUDA_") || name.starts_with("NCCL_"));
    let settings: String = for_gpus.map(|(name, value)| format!(" {name}={value}")).collect();
    if !settings.is_empty() {
        let warning =
            format!("warning: call LaunchOptions::set_variables before any thread starts, or export{settings}\n");
        let _ = std::io::stderr().write_all(warning.as_bytes());
    }
}

/// The threads per rank, and whether the host has a core for each.
fn share_cores(options: &LaunchOptions, assignment: Option<&Assignment>) -> (usize, bool) {
    let (cores, ranks_on_host) = match assignment {
        Some(assignment) => (Cores::of_worker(), assignment.local_size),
        None => (Cores::of_process(), options.world_size),
    };
    let threads = options.threads.unwrap_or(cores.per_rank(ranks_on_host));
    (threads, ranks_on_host * threads <= cores.on_host)
}

/// The variables of candle, CUDA and NCCL that still have to be set for a rank.
fn variables(options: &LaunchOptions, threads: usize) -> Vec<(&'static str, String)> {
    // This turns off a spinning pool that all ranks would share.
    let mut defaults = vec![("CANDLE_NUM_THREADS", "1")];
    if options.transport == Transport::Nccl {
        // Loading a kernel late, or two streams in one hardware queue, can deadlock against a posted receive.
        defaults.extend([
            ("CUDA_MODULE_LOADING", "EAGER"),
            ("CUDA_DEVICE_MAX_CONNECTIONS", "32"),
            ("NCCL_LAUNCH_ORDER_IMPLICIT", "1"),
            // Otherwise each algorithm of a collective connects when it is first used, in the middle of a step.
            ("NCCL_RUNTIME_CONNECT", "0"),
            // An NVSwitch adds in no fixed order, so its sums differ from run to run.
            ("NCCL_NVLS_ENABLE", "0"),
        ]);
    }
    let unset = defaults.into_iter().filter(|(name, _)| environment::variable(name).is_none());
    // Without this one, each matmul counts the cores.
    let pool = Some(("RAYON_NUM_THREADS", threads.to_string()))
        .filter(|(name, value)| environment::variable(name).as_ref() != Some(value));
    unset.map(|(name, value)| (name, value.into())).chain(pool).collect()
}

impl LaunchOptions {
    /// Sets `RAYON_NUM_THREADS`, `CANDLE_NUM_THREADS` and, for NCCL, defaults for CUDA. Returns whether they are set.
    ///
    /// The environment can be changed safely only while a process has one thread, so with more this does nothing.
    /// [`launch`] calls it. A program that starts threads before `launch` should call it at the top of `main`.
    pub fn set_variables(&self) -> Result<bool> {
        Ok(os::set_variables(&variables(self, share_cores(self, self.assignment()?.as_ref()).0)))
    }
}

fn on_threads<T: Send>(options: &LaunchOptions, program: Program<T>) -> Result<Vec<T>> {
    let (settings, threads) = prepare(options, None, ReportedBy::ThisProcess);
    let (alarm_sender, alarms) = unbounded();
    let monitors: Vec<_> =
        (0..options.world_size).map(|rank| Monitor::new(rank, settings, alarm_sender.clone())).collect();
    let incoming: Arc<[_]> = monitors.iter().map(|monitor| IncomingLinks::new(monitor, options.unbuffered)).collect();
    let join = |monitor: &Arc<Monitor>| Ok(Communicator::on_cpu(threads::join(monitor.rank, incoming.clone())));
    LocalRanks { monitors, threads, alarms, transport: options.transport }.run(&join, program)
}

/// A rank that reaches its peers over TCP.
struct TcpRank {
    monitor: Arc<Monitor>,
    alarms: parking_lot::Mutex<Receiver<Alarm>>,
    local_rank: usize,
}

impl TcpRank {
    fn new(rank: usize, local_rank: usize, settings: Settings) -> Self {
        let (alarm_sender, alarms) = unbounded();
        Self { monitor: Monitor::new(rank, settings, alarm_sender), alarms: alarms.into(), local_rank }
    }

    fn join(&self, options: &LaunchOptions, rendezvous: &Rendezvous) -> Result<Communicator> {
        // The receiver is moved out so that it is dropped if joining fails. A later alarm then fails to send, instead
        // of waiting for a diagnosis that never comes.
        let alarms = std::mem::replace(&mut *self.alarms.lock(), never());
        let transport = if options.transport == Transport::Nccl { Transport::Nccl } else { Transport::Tcp };
        let endpoint = tcp::join(&self.monitor, rendezvous, transport, alarms)?;
        tracing::debug!(rank = self.monitor.rank, local_rank = self.local_rank, %transport, "joined the job");
        #[cfg(feature = "cuda")]
        if transport == Transport::Nccl {
            return Communicator::on_gpu(endpoint, self.local_rank, options.max_ctas);
        }
        Ok(Communicator::on_cpu(endpoint))
    }
}

fn over_loopback<T: Send>(options: &LaunchOptions, program: Program<T>) -> Result<Vec<T>> {
    let (settings, threads) = prepare(options, None, ReportedBy::ThisProcess);
    let (port, _reservation) = tcp::reserve_port()?;
    let rendezvous = Rendezvous { host: None, port, token: tcp::random_token() };
    let tcp_ranks: Vec<_> = (0..options.world_size).map(|rank| TcpRank::new(rank, rank, settings)).collect();
    let monitors = tcp_ranks.iter().map(|tcp_rank| tcp_rank.monitor.clone()).collect();
    LocalRanks { monitors, threads, alarms: never(), transport: options.transport }
        .run(&|monitor| tcp_ranks[monitor.rank].join(options, &rendezvous), program)
}

fn as_worker<T: Send>(options: &LaunchOptions, assignment: &Assignment, program: Program<T>) -> Result<Vec<T>> {
    let reported_by = if launcher_connection::is_expected() { ReportedBy::Launcher } else { ReportedBy::OneRank };
    let (settings, threads) = prepare(options, Some(assignment), reported_by);
    launcher_connection::connect(assignment.rank, &assignment.rendezvous.token)?;
    let tcp_rank = TcpRank::new(assignment.rank, assignment.local_rank, settings);
    let ranks =
        LocalRanks { monitors: vec![tcp_rank.monitor.clone()], threads, alarms: never(), transport: options.transport };
    ranks.run(&|_| tcp_rank.join(options, &assignment.rendezvous), program)
}

fn start_workers(options: &LaunchOptions) -> Result<()> {
    // The workers run the whole program, so they have also been through any later `launch` in it.
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.load(Ordering::Relaxed) {
        let program = std::env::current_exe().trying_to("find this program's executable")?;
        let grace = if options.graceful_stop { options.timeout } else { Duration::ZERO };
        let workers = Workers::new(options.world_size, program, std::env::args_os().skip(1)).grace(grace);
        let workers = workers.forward_stdin(options.forward_stdin);
        workers.variables(variables(options, share_cores(options, None).0)).run()?;
        DONE.store(true, Ordering::Relaxed);
    }
    Ok(())
}
