//! How many cores each rank of a host gets.

use super::environment::variable;

/// The cores that this process may use, and those of all the ranks on its host.
#[derive(Clone, Copy)]
pub(super) struct Cores {
    own: usize,
    pub on_host: usize,
}

impl Cores {
    /// When all ranks run in this process.
    pub fn of_process() -> Self {
        let own = std::thread::available_parallelism().map_or(1, usize::from);
        Self { own, on_host: own }
    }

    /// When a launcher started this process. If this process is bound to fewer cores than the launcher, the host's
    /// ranks together have the launcher's cores.
    pub fn of_worker() -> Self {
        let cores = Self::of_process();
        match (allowed_cores(std::process::id()), allowed_cores(std::os::unix::process::parent_id())) {
            (Some(own), Some(launchers)) if own < launchers => {
                // Slurm's daemon may run on the whole node, of which the job has only a part.
                let allocated = variable("SLURM_CPUS_ON_NODE").and_then(|count| count.parse().ok());
                Self { on_host: launchers.min(allocated.unwrap_or(usize::MAX)), ..cores }
            }
            _ => cores,
        }
    }

    pub fn per_rank(self, ranks_on_host: usize) -> usize {
        (self.on_host / ranks_on_host).clamp(1, self.own)
    }
}

/// The size of a process's affinity mask, where Linux shows it.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn allowed_cores(process: u32) -> Option<usize> {
    #[cfg(target_os = "linux")]
    return nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(process.cast_signed()))
        .map(|mask| (0..nix::sched::CpuSet::count()).filter(|&core| mask.is_set(core) == Ok(true)).count())
        .ok();
    #[cfg(not(target_os = "linux"))]
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_are_divided_once_whether_or_not_the_launcher_binds_ranks() {
        // Four ranks on 16 cores: unbound, bound to a socket, bound to their shares, and bound to one core each.
        assert_eq!([16, 8, 4, 1].map(|own| Cores { own, on_host: 16 }.per_rank(4)), [4, 4, 4, 1]);
        assert_eq!(Cores { own: 2, on_host: 2 }.per_rank(4), 1);
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_bound_process_shows_its_cores() {
        assert!(allowed_cores(std::process::id()).unwrap() >= Cores::of_process().own);
    }
}
