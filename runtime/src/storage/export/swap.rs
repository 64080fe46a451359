//! Replaces several files of a folder at one instant, so that a kill leaves all the old ones or all the new ones.
//!
//! The folder itself cannot be renamed: it may be `.`, a mount point, or hold the user's files too. So each file is
//! first turned into a link that leads through `current` to the same contents, and one rename switches that link:
//!
//! ```text
//! config.json -> .girandole-export.tmp/current/config.json       current -> old, and then current -> new
//! ```
//!
//! Then the files that the links lead to take their places. The next swap does that for one that was killed.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::listing;
use crate::error::{Error, Result};
use crate::storage::FolderLock;
use crate::storage::files::{list, publish, sync_folder, write_synced};

const WORK: &str = ".girandole-export.tmp";

/// Where the new files are written.
pub(super) fn staging(folder: &Path) -> PathBuf {
    folder.join(WORK).join("new")
}

/// The paths within `folder` of the file `name`, or of all files under it. A killed swap's dead links do not count.
pub(super) fn files_at(folder: &Path, name: &str) -> Result<Vec<String>> {
    let path = folder.join(name);
    if path.is_dir() && !path.is_symlink() {
        let under = |entry: String| files_at(folder, &format!("{name}/{entry}"));
        return Ok(list(&path)?.into_iter().map(under).collect::<Result<Vec<_>>>()?.concat());
    }
    let is_there = path.exists() || (path.is_symlink() && !is_linked(folder, name));
    Ok(is_there.then(|| name.into()).into_iter().collect())
}

fn link_target(name: &str) -> PathBuf {
    format!("{}{WORK}/current/{name}", "../".repeat(name.matches('/').count())).into()
}

fn is_linked(folder: &Path, name: &str) -> bool {
    folder.join(name).read_link().is_ok_and(|target| target == link_target(name))
}

fn make_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(Error::io(parent)))
}

pub(super) struct Swap {
    folder: PathBuf,
    work: PathBuf,
    lock: FolderLock,
}

impl Swap {
    /// Waits for any other job's export to the folder, and makes an empty place for the new files.
    pub fn begin(folder: &Path, patience: Duration) -> Result<Self> {
        let work = folder.join(WORK);
        let swap = Self { lock: FolderLock::acquire_within(&work, patience)?, folder: folder.into(), work };
        swap.settle()?;
        fs::create_dir(staging(folder)).map_err(Error::io(&staging(folder)))?;
        Ok(swap)
    }

    pub fn stage(&self, name: &str, bytes: &[u8]) -> Result<PathBuf> {
        let path = staging(&self.folder).join(name);
        make_parent(&path)?;
        write_synced(&path, bytes).map(|()| path)
    }

    /// Removes what was staged.
    pub fn abandon(self) {
        if self.settle().is_ok() {
            self.lock.remove_folder();
        }
    }

    /// Puts the staged files in place of the `old` ones.
    pub fn commit(self, old: &BTreeSet<String>) -> Result<()> {
        sync_folder(&staging(&self.folder))?;
        if self.link_old(old).is_ok() {
            for name in &self.names()? {
                self.link(&link_target(name), &self.folder.join(name))?;
            }
            self.link(Path::new("new"), &self.work.join("current"))?;
        } else {
            self.replace_without_links(old)?;
        }
        self.settle()?;
        self.lock.remove_folder();
        Ok(())
    }

    /// Fails on a file system that has no links.
    fn link_old(&self, old: &BTreeSet<String>) -> Result<()> {
        let side = self.work.join("old");
        fs::create_dir(&side).map_err(Error::io(&side))?;
        for name in old {
            let (from, to) = (self.folder.join(name), side.join(name));
            make_parent(&to)?;
            from.canonicalize().and_then(|file| fs::hard_link(file, &to)).map_err(Error::io(&from))?;
        }
        sync_folder(&side)?;
        self.link(Path::new("old"), &self.work.join("current"))
    }

    /// Not at one instant, but the folder never opens as a mix of two models, and what is staged stays whole until the
    /// old files are gone. `config.json` goes first and comes last.
    fn replace_without_links(&self, old: &BTreeSet<String>) -> Result<()> {
        let order = |name: &String| (name == "config.json", name != listing::FILE);
        let (mut old, mut new) = (Vec::from_iter(old.iter().cloned()), self.names_in("new")?);
        old.sort_by_key(order);
        new.sort_by_key(order);
        for path in old.iter().rev().map(|name| self.folder.join(name)) {
            fs::remove_file(&path).map_err(Error::io(&path))?;
        }
        new.iter().try_for_each(|name| {
            make_parent(&self.folder.join(name))?;
            publish(&staging(&self.folder).join(name), &self.folder.join(name))
        })
    }

    /// Makes `path` a link, in one rename.
    fn link(&self, target: &Path, path: &Path) -> Result<()> {
        let draft = self.work.join("link");
        make_parent(path)?;
        symlink(target, &draft).map_err(Error::io(&draft))?;
        publish(&draft, path)
    }

    /// Replaces each link by the file that it leads to, if any, and removes the other side's files.
    fn settle(&self) -> Result<()> {
        for name in self.names()?.iter().filter(|name| is_linked(&self.folder, name)) {
            let (file, path) = (self.work.join("current").join(name), self.folder.join(name));
            if file.exists() {
                publish(&file, &path)?;
            } else {
                fs::remove_file(&path).map_err(Error::io(&path))?;
                if let Some((subfolder, _)) = name.rsplit_once('/') {
                    let _ = fs::remove_dir(self.folder.join(subfolder));
                }
            }
        }
        for path in ["current", "link", "old", "new"].map(|name| self.work.join(name)) {
            if path.symlink_metadata().is_ok() {
                fs::remove_dir_all(&path).map_err(Error::io(&path))?;
            }
        }
        Ok(())
    }

    fn names(&self) -> Result<BTreeSet<String>> {
        Ok(self.names_in("old")?.into_iter().chain(self.names_in("new")?).collect())
    }

    fn names_in(&self, side: &str) -> Result<Vec<String>> {
        let side = self.work.join(side);
        Ok(list(&side)?.iter().map(|name| files_at(&side, name)).collect::<Result<Vec<_>>>()?.concat())
    }
}
