//! One dataset's folder in the cache.
//!
//! A file there is written under a name of its own, and renamed once it is whole and on the disk. That alone keeps the
//! cache right. The lock only saves work: one process makes a file, while the others wait and show its progress.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::writer::cannot_write;
use super::{Blocks, Spool};
use crate::dataset::progress::{Progress, Report};
use crate::{Error, Result};

/// It holds the progress of the process that has locked it.
const LOCK: &str = "lock";
const PARTIAL: &str = "partial-";
/// A process that has reported no progress for this long is not waited for.
const PATIENCE: Duration = Duration::from_secs(30);

pub(in crate::dataset) struct Cache {
    /// Without one, nothing is kept.
    pub folder: Option<PathBuf>,
}

impl Cache {
    /// What `read` makes of the file of this name. If there is none, or `read` fails on it, `make` writes it first. If it
    /// cannot be kept, `make` writes a temporary file, and `warnings` is told.
    pub fn get<T>(
        &self,
        name: &str,
        read: impl Fn(Blocks, Option<PathBuf>) -> io::Result<T>,
        make: impl Fn(Spool, Report) -> Result<Blocks>,
        report: Report,
        warnings: &mut Vec<String>,
    ) -> Result<T> {
        if let Some(folder) = &self.folder {
            match get_in(folder, name, &read, &make, report) {
                Err(Error::File { path, reason, .. }) if path == *folder => {
                    warnings.push(format!("{}: {reason}. So this work will be done at every start", path.display()))
                }
                found => return found,
            }
        }
        let folder = std::env::temp_dir();
        read(make(Spool::new(&folder), report)?, None).map_err(cannot_write(&folder))
    }

    /// Removes every finished file. Those who have one open can go on reading it.
    pub fn clear(&self) {
        self.folder.iter().for_each(|folder| remove_where(folder, |name| name != LOCK && !name.starts_with(PARTIAL)));
    }
}

fn get_in<T>(
    folder: &Path,
    name: &str,
    read: impl Fn(Blocks, Option<PathBuf>) -> io::Result<T>,
    make: impl Fn(Spool, Report) -> Result<Blocks>,
    report: Report,
) -> Result<T> {
    let (path, failed) = (folder.join(name), cannot_write(folder));
    let existing = || read(Blocks(Spool::of_file(File::open(&path)?, folder)?), Some(path.clone()));
    if let Ok(found) = existing() {
        tracing::debug!(path = %path.display(), "found in the token cache");
        return Ok(found);
    }
    fs::create_dir_all(folder).map_err(&failed)?;
    let lock = Lock::wait_for(&folder.join(LOCK), report).map_err(&failed)?;
    if let Ok(found) = existing() {
        return Ok(found);
    }
    if lock.is_held {
        remove_where(folder, |other| other.starts_with(PARTIAL));
    }
    tracing::info!(path = %path.display(), "writing to the token cache");
    let partial = tempfile::Builder::new().prefix(PARTIAL).tempfile_in(folder).map_err(&failed)?;
    let spool = partial.as_file().try_clone().and_then(|file| Spool::of_file(file, folder)).map_err(&failed)?;
    let blocks = make(spool, &|progress| {
        lock.publish(progress);
        report(progress)
    })?;
    partial.as_file().sync_all().map_err(&failed)?;
    // The folder may have been cleared meanwhile. The open file still serves this run.
    let is_kept = partial.persist(&path).is_ok();
    read(blocks, is_kept.then_some(path)).map_err(failed)
}

fn remove_where(folder: &Path, is_removed: impl Fn(&str) -> bool) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_str().is_some_and(&is_removed) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

struct Lock {
    file: File,
    /// It is not if the file system has no locks, or the holder seems to be stopped.
    is_held: bool,
}

impl Lock {
    fn wait_for(path: &Path, report: Report) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let (mut seen, mut changed) = ([[0; 8]; 3], Instant::now());
        loop {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) if changed.elapsed() < PATIENCE => {}
                result => return Ok(Self { is_held: result.is_ok(), file }),
            }
            if changed.elapsed() > PATIENCE / 12 {
                let (path, seconds) = (path.display(), PATIENCE.as_secs());
                girandole_runtime::warn(format_args!(
                    "the process that holds {path} is not moving: it gets {seconds} s"
                ));
            }
            let mut numbers = seen;
            if file.read_exact_at(numbers.as_flattened_mut(), 0).is_ok() && numbers != seen {
                (seen, changed) = (numbers, Instant::now());
                report(Progress::from_numbers(numbers.map(u64::from_le_bytes)));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    fn publish(&self, progress: Progress) {
        let _ = self.file.write_all_at(progress.to_numbers().map(u64::to_le_bytes).as_flattened(), 0);
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a child that is being started holds a copy of the descriptor.
        let _ = self.file.unlock();
    }
}
