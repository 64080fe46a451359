//! The memory that hosts have, and what is free of it.

use std::collections::BTreeMap;

use girandole_comm::Communicator;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::gather::gather;

/// The share of a host's free memory that a job counts on.
const USABLE: f64 = 0.9;

/// Memory that one or more ranks draw on.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Pool {
    /// What follows "the".
    pub kind: String,
    pub identity: String,
    pub bytes: u64,
}

/// Each pool of the job's hosts, with the bytes that are free in it and the ranks that draw on it. A host's own memory
/// has the kind "host". All ranks call this together.
fn gather_pools(comm: &Communicator) -> Result<BTreeMap<Pool, (u64, Vec<usize>)>> {
    let mut all = BTreeMap::new();
    for (rank, own) in gather::<Vec<(Pool, u64)>>(comm, &pools().unwrap_or_default())?.into_iter().enumerate() {
        for (pool, free) in own {
            let (least, ranks) = all.entry(pool).or_insert((u64::MAX, Vec::new()));
            *least = ((free as f64 * USABLE) as u64).min(*least);
            ranks.push(rank);
        }
    }
    Ok(all)
}

/// The bytes that the ranks on GPUs may take of each pool, and those ranks. A `limit` is for each host, and also holds on
/// the CPU. All ranks call this together.
pub(super) fn limits(comm: &Communicator, limit: Option<u64>) -> Result<Vec<(u64, Vec<usize>)>> {
    let pools = if limit.is_some() || comm.device().is_cuda() { gather_pools(comm)? } else { BTreeMap::new() };
    let pools = pools.into_iter().filter(|(pool, _)| limit.is_none() || pool.kind == "host");
    Ok(pools.map(|(_, (free, ranks))| (limit.unwrap_or(free), ranks)).collect())
}

/// Whether every rank can grow from the first of its `bytes` to the second, within what is free and within any `limit`
/// for the ranks of a host. Only Linux tells. All ranks call this together.
pub(crate) fn have_room(comm: &Communicator, bytes: [u64; 2], limit: Option<u64>) -> Result<bool> {
    let (all, pools) = (gather::<[u64; 2]>(comm, &bytes)?, gather_pools(comm)?);
    let has_room = |(free, ranks): &(u64, Vec<usize>)| {
        let [now, then] = [0, 1].map(|when| ranks.iter().map(|&rank| all[rank][when]).sum::<u64>());
        then.saturating_sub(now) <= *free && limit.is_none_or(|limit| then <= limit)
    };
    Ok(!pools.is_empty() && pools.values().all(has_room))
}

#[cfg(not(target_os = "linux"))]
pub(super) fn pools() -> Option<Vec<(Pool, u64)>> {
    None
}

/// The host's memory and swap, the limits of the process's control groups, and that of its address space. Each comes
/// with its free bytes, among which caches of files count and swap does not.
#[cfg(target_os = "linux")]
pub(super) fn pools() -> Option<Vec<(Pool, u64)>> {
    use std::os::unix::fs::MetadataExt;

    use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

    let text = |path: &str| std::fs::read_to_string(path).ok();
    let field = |path: &str, name: &str| {
        text(path)?.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok())
    };
    let host = text("/proc/sys/kernel/random/boot_id")? + &text("/proc/sys/kernel/hostname")?;
    let memory = nix::sys::sysinfo::sysinfo().ok()?;
    let swap = memory.swap_total();
    let pool =
        |kind: &str, identity: &str, bytes| Pool { kind: kind.into(), identity: format!("{host} {identity}"), bytes };

    // Containers on one host may have the same process ids, and the same paths for their control groups.
    let inode = |path: &str| std::fs::metadata(path).map_or(0, |metadata| metadata.ino());

    let available = field("/proc/meminfo", "MemAvailable:").map_or(memory.ram_unused(), |kibibytes| kibibytes << 10);
    let mut pools = vec![(pool("host", "", memory.ram_total() + swap), available)];
    let address_space = getrlimit(Resource::RLIMIT_AS).ok().map(|(soft, _)| soft).filter(|&soft| soft != RLIM_INFINITY);
    pools.extend(address_space.map(|bytes| {
        let identity = format!("{} {}", inode("/proc/self/ns/pid"), std::process::id());
        let used = field("/proc/self/status", "VmSize:").unwrap_or(0) << 10;
        (pool("process's address space", &identity, bytes), bytes.saturating_sub(used))
    }));
    for line in text("/proc/self/cgroup").unwrap_or_default().lines() {
        let (root, file, used, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", "anon ", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss ", group),
            _ => continue,
        };
        for folder in std::path::Path::new(group).ancestors().map(|folder| format!("{root}{}", folder.display())) {
            let Some(bytes) = field(&format!("{folder}/{file}"), "") else { continue };
            let free = bytes.saturating_sub(field(&format!("{folder}/memory.stat"), used).unwrap_or(0));
            pools.push((pool("control group", &inode(&folder).to_string(), bytes.saturating_add(swap)), free));
        }
    }
    Some(pools)
}
