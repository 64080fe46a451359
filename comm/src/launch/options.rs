//! How a job is to be started.

use std::time::Duration;

use super::environment::Assignment;
use super::limits::{MAX_RANKS, MAX_THREADS, check_count};
use crate::{Error, Result};

/// What carries tensors between ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Ranks are threads of this process, on the CPU.
    #[default]
    Threads,
    /// Ranks are processes on any hosts, on the CPU.
    Tcp,
    /// Ranks are processes with one CUDA device each. Needs the `cuda` feature.
    Nccl,
}

impl std::fmt::Display for Transport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Threads => "threads",
            Self::Tcp => "tcp",
            Self::Nccl => "nccl",
        })
    }
}

impl std::str::FromStr for Transport {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = [Self::Threads, Self::Tcp, Self::Nccl].into_iter().find(|known| known.to_string() == name);
        known.ok_or_else(|| Error::Usage(format!("there is no transport `{name}`; choose threads, tcp or nccl")))
    }
}

/// The settings of [`launch`](crate::launch()).
#[derive(Clone, Debug)]
#[must_use]
pub struct LaunchOptions {
    pub(super) world_size: usize,
    pub(super) transport: Transport,
    pub(super) threads: Option<usize>,
    pub(super) timeout: Duration,
    pub(super) stash_limit: usize,
    pub(super) max_ctas: usize,
    pub(super) unbuffered: bool,
    pub(super) graceful_stop: bool,
    pub(super) forward_stdin: bool,
    pub(super) in_process: bool,
}

impl LaunchOptions {
    /// A job of 1 to 1,024 ranks, on threads.
    pub fn new(world_size: usize) -> Self {
        Self {
            world_size,
            transport: Transport::default(),
            threads: None,
            timeout: Duration::from_secs(300),
            stash_limit: 1 << 30,
            max_ctas: 2,
            unbuffered: false,
            graceful_stop: false,
            forward_stdin: false,
            in_process: false,
        }
    }

    /// Under a launcher, [`Transport::Threads`] becomes [`Transport::Tcp`].
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    /// Compute threads per rank. By default the ranks on a host share its cores equally.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// The deadline of every wait, 300 seconds by default. Ranks must also start, and end, within it of each other.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The bytes that one link may hold for receives that are not posted yet, 1 GiB by default.
    pub fn stash_limit(self, bytes: usize) -> Self {
        Self { stash_limit: bytes, ..self }
    }

    /// The most thread blocks, 1 to 64, that NCCL gives to one link. The default is 2. A group gets twice as many, and
    /// matrix products leave that many multiprocessors to NCCL. Each block also costs GPU memory.
    pub fn max_ctas(self, max_ctas: usize) -> Self {
        Self { max_ctas, ..self }
    }

    /// For tests on threads: a send is not done until a receive is posted on its link, as under NCCL.
    pub fn unbuffered(self, unbuffered: bool) -> Self {
        Self { unbuffered, ..self }
    }

    /// The first SIGTERM or Ctrl-C only sets [`Communicator::stop_requested`](crate::Communicator::stop_requested). The
    /// second ends the job. SIGHUP, SIGUSR1, SIGUSR2 and SIGXCPU set it too, unless the program ignores or handles them.
    pub fn graceful_stop(self, graceful_stop: bool) -> Self {
        Self { graceful_stop, ..self }
    }

    /// If this process starts the ranks as processes, rank 0 gets its standard input. By default none of them does.
    pub fn forward_stdin(self, forward_stdin: bool) -> Self {
        Self { forward_stdin, ..self }
    }

    /// For tests: all ranks are threads of this process whatever the transport, and a launcher's variables are ignored.
    pub fn in_process(self, in_process: bool) -> Self {
        Self { in_process, ..self }
    }

    /// The number of ranks that `girandole run`, torchrun, `mpirun` or `srun` started, if one of them did.
    pub fn launcher_world_size() -> Result<Option<usize>> {
        Ok(Assignment::from_environment()?.map(|assignment| assignment.world_size))
    }

    /// This process's rank among those, if a launcher started it.
    pub fn launcher_rank() -> Result<Option<usize>> {
        Ok(Assignment::from_environment()?.map(|assignment| assignment.rank))
    }

    /// Checks the options and a launcher's variables, without starting a rank.
    pub fn check(&self) -> Result<()> {
        self.assignment().map(drop)
    }

    /// Checks the options, and reads this process's assignment if a launcher started it.
    pub(super) fn assignment(&self) -> Result<Option<Assignment>> {
        check_count("ranks", self.world_size, MAX_RANKS)?;
        check_count("threads per rank", self.threads.unwrap_or(1), MAX_THREADS)?;
        check_count("thread blocks per link", self.max_ctas, 64)?;
        if self.timeout.is_zero() {
            return Err(Error::Usage("the timeout must be more than 0 seconds".into()));
        }
        if self.transport == Transport::Nccl && !cfg!(feature = "cuda") {
            return Err(Error::Usage("nccl and CUDA devices need a build with `--features cuda`".into()));
        }
        match if self.in_process { None } else { Assignment::from_environment()? } {
            Some(Assignment { world_size, .. }) if world_size != self.world_size => Err(Error::Usage(format!(
                "the launcher's world size is {world_size}, but the program asks for {} ranks",
                self.world_size
            ))),
            assignment => Ok(assignment),
        }
    }
}
