//! Reads a process's rank, and where to reach rank 0, from the variables that launchers set.

use std::net::IpAddr;

use super::limits::MAX_RANKS;
use crate::collectives::fingerprint;
use crate::tcp::Rendezvous;
use crate::{Error, Result};

pub(super) const TOKEN: &str = "GIRANDOLE_TOKEN";
const MAX_TOKEN_BYTES: usize = 256;

/// The names that one launcher gives to its variables.
struct VariableNames {
    rank: &'static str,
    world_size: &'static str,
    local_rank: &'static str,
    local_size: &'static str,
    /// Together they tell this job from others on the host.
    job_id: &'static [&'static str],
}

/// Innermost first: torchrun and `mpirun` are often started by `srun`, and inherit its variables.
const LAUNCHERS: [VariableNames; 4] = [
    VariableNames {
        rank: "RANK",
        world_size: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_size: "LOCAL_WORLD_SIZE",
        job_id: &["TORCHELASTIC_RUN_ID"],
    },
    VariableNames {
        rank: "OMPI_COMM_WORLD_RANK",
        world_size: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job_id: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    },
    VariableNames {
        rank: "SLURM_PROCID",
        world_size: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        local_size: "SLURM_STEP_TASKS_PER_NODE",
        job_id: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
    VariableNames {
        rank: "PMI_RANK",
        world_size: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_size: "MPI_LOCALNRANKS",
        job_id: &["SLURM_JOB_ID"],
    },
];

/// What a launcher has assigned to this process.
#[derive(Debug)]
pub(super) struct Assignment {
    pub rank: usize,
    pub world_size: usize,
    pub local_rank: usize,
    /// The ranks on this host, which share its cores.
    pub local_size: usize,
    pub rendezvous: Rendezvous,
}

/// Looks a variable up. An empty one counts as not set.
struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    fn text(&self, name: &str) -> Option<String> {
        self.0(name).filter(|value| !value.is_empty())
    }

    /// Whether MPICH started this process. In an allocation it starts a proxy on each host with `srun`, whose variables
    /// its ranks inherit. `srun --mpi=pmi2` sets `PMI_RANK` too, but to Slurm's own rank.
    fn is_mpich(&self) -> bool {
        let values = |names: [&str; 2]| names.map(|name| self.text(name));
        self.text("PMI_RANK").is_some()
            && (self.text("MPI_LOCALNRANKS").is_some()
                || values(["PMI_RANK", "PMI_SIZE"]) != values(["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"]))
    }

    fn number(&self, name: &str, range: std::ops::RangeInclusive<usize>) -> Result<Option<usize>> {
        let Some(text) = self.text(name) else { return Ok(None) };
        // Slurm lists tasks per node as in `4(x2),3`, with the largest count first.
        let digits = if name.ends_with("PER_NODE") { text.split(['(', ',']).next().unwrap_or("") } else { &text };
        let (low, high) = (range.start(), range.end());
        let bad = || Error::Usage(format!("{name} is `{text}`, but must be a whole number from {low} to {high}"));
        digits.trim().parse().ok().filter(|number| range.contains(number)).map(Some).ok_or_else(bad)
    }
}

pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()).filter(|value| !value.is_empty())
}

pub(super) fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

pub(super) fn missing_token() -> Error {
    Error::Usage(format!("a job across hosts needs a token: set {TOKEN} to the same secret on every host"))
}

impl Assignment {
    pub fn from_environment() -> Result<Option<Self>> {
        Self::read(&variable)
    }

    fn read(lookup: &dyn Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let variables = Variables(lookup);
        for names in &LAUNCHERS {
            let world_size = variables.number(names.world_size, 1..=MAX_RANKS)?;
            // A batch script, or a shell from `srun --pty`, is one task that is free to start its own ranks.
            if names.rank == "SLURM_PROCID" && (world_size.is_none_or(|tasks| tasks == 1) || variables.is_mpich()) {
                continue;
            }
            match (world_size, variables.text(names.rank)) {
                (Some(world_size), Some(_)) => return Self::read_named(&variables, names, world_size).map(Some),
                (None, None) => {}
                _ => {
                    return Err(Error::Usage(format!("set both {} and {}, or neither", names.rank, names.world_size)));
                }
            }
        }
        Ok(None)
    }

    fn read_named(variables: &Variables, names: &VariableNames, world_size: usize) -> Result<Self> {
        let rank = variables.number(names.rank, 0..=world_size - 1)?.unwrap_or(0);
        let local_rank = variables.number(names.local_rank, 0..=world_size - 1)?.unwrap_or(rank);
        let local_size = variables.number(names.local_size, 1..=world_size)?;

        let master = variables.text("MASTER_ADDR").map(|host| host.trim_matches(['[', ']']).to_owned());
        let host = match master {
            _ if local_size == Some(world_size) => None,
            None if local_size.is_some() => {
                return Err(Error::Usage("a job across hosts needs MASTER_ADDR: set it to the host of rank 0".into()));
            }
            master => master.filter(|host| !is_loopback(host)),
        };
        let job_id: Vec<_> = names.job_id.iter().filter_map(|name| variables.text(name)).collect();
        let job_id = fingerprint(job_id.join(" ").bytes().map(usize::from));
        // torchrun's own store listens on MASTER_PORT.
        let port_offset = usize::from(variables.text("TORCHELASTIC_USE_AGENT_STORE").as_deref() == Some("True"));
        let port = match variables.number("GIRANDOLE_PORT", 1..=65535)? {
            Some(port) => port,
            None => match variables.number("MASTER_PORT", 1..=65535 - port_offset)? {
                Some(port) => port + port_offset,
                // Below the range of ephemeral ports.
                None => 20000 + (job_id % 10000) as usize,
            },
        };
        let token = match variables.text(TOKEN) {
            Some(token) if token.len() > MAX_TOKEN_BYTES => {
                return Err(Error::Usage(format!("{TOKEN} is longer than the limit of {MAX_TOKEN_BYTES} bytes")));
            }
            Some(token) => token,
            None if host.is_some() => return Err(missing_token()),
            None => job_id.to_string(),
        };
        let local_size = local_size.unwrap_or(if host.is_none() { world_size } else { local_rank + 1 });
        Ok(Self { rank, world_size, local_rank, local_size, rendezvous: Rendezvous { host, port: port as u16, token } })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<Option<Assignment>> {
        Assignment::read(&|name| {
            variables.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
        })
    }

    fn assignment(variables: &str) -> Assignment {
        read(variables).unwrap().unwrap()
    }

    #[test]
    fn srun_assigns_a_rank_but_its_batch_script_does_not() {
        let step = "SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=7 SLURM_STEP_TASKS_PER_NODE=4(x1),3";
        let found = assignment(&format!("{step} MASTER_ADDR=node0 MASTER_PORT=29500 GIRANDOLE_TOKEN=t"));
        assert_eq!((found.rank, found.world_size, found.local_rank, found.local_size), (5, 7, 1, 4));
        assert_eq!(found.rendezvous, Rendezvous { host: Some("node0".into()), port: 29500, token: "t".into() });
        assert!(read("SLURM_PROCID=0 SLURM_NTASKS=8").unwrap().is_none());
        assert!(read("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1").unwrap().is_none());
        assert_eq!(assignment(&format!("{step} RANK=1 WORLD_SIZE=2")).rank, 1);
    }

    #[test]
    fn mpich_inside_a_slurm_allocation_keeps_its_own_ranks() {
        let step = "SLURM_PROCID=1 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2) \
                    MASTER_ADDR=node0 GIRANDOLE_TOKEN=t";
        let found = |variables: &str| {
            let found = assignment(&format!("{step} {variables}"));
            (found.rank, found.world_size, found.local_rank, found.local_size)
        };
        assert_eq!(found("PMI_RANK=6 PMI_SIZE=8 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=4"), (6, 8, 2, 4));
        assert_eq!(found("PMI_RANK=1 PMI_SIZE=2"), (1, 2, 0, 1));
    }

    #[test]
    fn a_job_on_one_host_stays_on_loopback_and_beside_torchruns_port() {
        let torchrun = "RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=node0 MASTER_PORT=29500";
        let rendezvous = assignment(&format!("{torchrun} TORCHELASTIC_USE_AGENT_STORE=True")).rendezvous;
        assert_eq!((rendezvous.host, rendezvous.port), (None, 29501));
        assert_eq!(assignment(&format!("{torchrun} GIRANDOLE_PORT=4000")).rendezvous.port, 4000);
    }

    #[test]
    fn two_mpi_jobs_on_one_host_keep_apart_with_no_setting() {
        let rendezvous = |job_id| {
            assignment(&format!("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE={job_id}")).rendezvous
        };
        assert!(
            rendezvous(1).port != rendezvous(2).port
                && rendezvous(1).token != rendezvous(2).token
                && rendezvous(1) == rendezvous(1)
        );
    }

    #[test]
    fn a_bad_variable_is_named() {
        for (variables, words) in [
            ("RANK=0", "WORLD_SIZE"),
            ("RANK=2 WORLD_SIZE=2", "RANK is `2`"),
            ("RANK=0 WORLD_SIZE=two", "WORLD_SIZE is `two`"),
            ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE"),
            ("RANK=0 WORLD_SIZE=1025", "1 to 1024"),
            ("RANK=0 WORLD_SIZE=2 MASTER_PORT=70000", "MASTER_PORT is `70000`"),
            ("RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1", "MASTER_ADDR"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=node0", "GIRANDOLE_TOKEN"),
        ] {
            let error = read(variables).unwrap_err();
            assert!(error.is_usage() && error.to_string().contains(words), "{variables}: {error}");
        }
    }
}
