//! Keeps two jobs from writing to one folder.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::warning::warn;

const FILE: &str = ".lock";

/// The sole right to write checkpoints into a folder. The system releases it when its process ends, even by a kill.
///
/// Take it in rank 0's process before [`Checkpoint::newest`](crate::Checkpoint::newest), and give it to
/// [`PipelineBuilder::folder_lock`](crate::PipelineBuilder::folder_lock). A second job is then refused at its start.
#[derive(Debug)]
pub struct FolderLock {
    file: File,
    folder: PathBuf,
}

impl FolderLock {
    /// Creates the folder if need be, and locks it. The error is [`Error::InUse`] if another job holds it.
    pub fn acquire(folder: impl AsRef<Path>) -> Result<Self> {
        // The workers of a killed launcher take a moment to end.
        Self::acquire_within(folder.as_ref(), Duration::from_millis(300))
    }

    /// Whether any job has ever locked the folder.
    pub fn was_used(folder: impl AsRef<Path>) -> bool {
        folder.as_ref().join(FILE).exists()
    }

    pub(crate) fn acquire_within(folder: &Path, patience: Duration) -> Result<Self> {
        let (path, start) = (folder.join(FILE), Instant::now());
        loop {
            fs::create_dir_all(folder).map_err(Error::io(folder))?;
            // The last holder may remove the folder, and this file with it, before or after it is opened here.
            let file = match File::options().create(true).append(true).open(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound && start.elapsed() < patience => continue,
                file => file.map_err(Error::io(&path))?,
            };
            let inode = |metadata: std::io::Result<fs::Metadata>| metadata.ok().map(|metadata| metadata.ino());
            let is_held = match file.try_lock() {
                Ok(()) => inode(file.metadata()) == inode(path.metadata()),
                Err(TryLockError::WouldBlock) => false,
                Err(TryLockError::Error(error)) => {
                    warn(format_args!("{} has no locks, so no other job is kept out of it: {error}", folder.display()));
                    true
                }
            };
            if is_held {
                return Ok(Self { file, folder: folder.canonicalize().map_err(Error::io(folder))? });
            }
            if start.elapsed() > patience {
                return Err(Error::InUse { path: folder.into() });
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// Releases the lock, and removes the folder if it holds nothing else.
    pub(crate) fn remove_folder(self) {
        let folder = self.folder.clone();
        let _ = fs::remove_file(folder.join(FILE));
        // NFS keeps an open file under another name.
        drop(self);
        let _ = fs::remove_dir(folder);
    }

    pub(crate) fn is_of(&self, folder: &Path) -> bool {
        folder.canonicalize().is_ok_and(|folder| folder == self.folder)
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        // Closing is not enough while a child that is being started holds a copy of the descriptor.
        let _ = self.file.unlock();
    }
}
