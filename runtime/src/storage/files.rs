//! Writes that survive a kill or a loss of power.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::error::{Error, Result};

/// Lets `write` fill a new file, and puts that at `path` in one rename. It keeps the permissions of a file that it
/// replaces, and leaves that file whole if anything fails.
pub fn replace_file(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut draft = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
    if let Ok(earlier) = path.metadata() {
        // Some file systems have no permissions.
        let _ = draft.as_file().set_permissions(earlier.permissions());
    }
    write(draft.as_file_mut())?;
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    File::open(folder)?.sync_all()
}

/// Writes and syncs a small file.
pub(super) fn write_synced(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = File::create(path).map_err(Error::io(path))?;
    file.write_all(bytes).and_then(|()| file.sync_all()).map_err(Error::io(path))
}

/// Renames, and syncs the folder so that the new name survives a loss of power.
pub(super) fn publish(from: &Path, to: &Path) -> Result<()> {
    std::fs::rename(from, to).map_err(Error::io(to))?;
    sync_folder(to.parent().unwrap_or(to))
}

pub(super) fn sync_folder(folder: &Path) -> Result<()> {
    File::open(folder).and_then(|folder| folder.sync_all()).map_err(Error::io(folder))
}

/// The names in a folder, or none if it does not exist.
pub(super) fn list(folder: &Path) -> Result<Vec<String>> {
    let entries = match std::fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(Error::io(folder))?,
    };
    entries.map(|entry| Ok(entry.map_err(Error::io(folder))?.file_name().to_string_lossy().into_owned())).collect()
}

/// Explains a failure to write into `work`, a folder that rank 0 has made, if this rank does not see it.
pub(super) fn unshared(work: &Path) -> impl FnOnce(Error) -> Error {
    move |error| match error {
        Error::Io { .. } if !work.is_dir() => {
            Error::Invalid(format!("{} must be on a file system that all ranks share", work.display()))
        }
        other => other,
    }
}
