//! A model's place in huggingface_hub's cache. Nothing is written to a cache that has what is asked for.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::client::{Client, is_commit};
use super::{Failure, environment};

#[derive(Clone)]
pub(super) struct Repository {
    folder: PathBuf,
    locks: PathBuf,
}

/// The files of one commit.
pub(super) struct Snapshot {
    repository: Repository,
    pub commit: String,
    pub folder: PathBuf,
}

impl Repository {
    pub fn new(id: &str) -> Self {
        let (cache, name) = (environment::cache(), format!("models--{}", id.replace('/', "--")));
        Self { folder: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub fn main(&self) -> Option<Snapshot> {
        let commit = fs::read_to_string(self.folder.join("refs/main")).ok()?;
        is_commit(commit.trim()).then(|| self.snapshot(commit.trim().into()))
    }

    pub fn set_main(&self, snapshot: &Snapshot) -> Result<(), Failure> {
        if self.main().is_none_or(|main| main.commit != snapshot.commit) {
            let _lock = self.lock()?;
            self.write(&self.folder.join("refs/main"), snapshot.commit.as_bytes())?;
        }
        Ok(())
    }

    pub fn snapshot(&self, commit: String) -> Snapshot {
        Snapshot { repository: self.clone(), folder: self.folder.join("snapshots").join(&commit), commit }
    }

    /// The ranks of a job all ask at once. One fetches, and the others then find the file.
    fn lock(&self) -> io::Result<fs::File> {
        let lock = fs::create_dir_all(&self.locks).and_then(|()| fs::File::create(self.locks.join("girandole.lock")));
        let lock = lock.and_then(|file| file.lock().map(|()| file));
        lock.map_err(|error| io::Error::other(format!("{}: {error}", self.locks.display())))
    }

    /// Readers see all of the file or none. The caller holds the lock.
    fn write(&self, path: &Path, mut contents: impl Read) -> io::Result<()> {
        let draft = self.folder.join("girandole.incomplete");
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut file = fs::File::create(&draft)?;
        let written = io::copy(&mut contents, &mut file).and_then(|_| file.sync_all());
        written.and_then(|()| fs::rename(&draft, path)).inspect_err(|_| drop(fs::remove_file(&draft)))
    }
}

impl Snapshot {
    pub fn has(&self, name: &str) -> bool {
        self.folder.join(name).is_file()
    }

    /// Whether the hub is known to have no such file.
    pub fn is_absent(&self, name: &str) -> bool {
        self.absence_marker(name).is_file()
    }

    fn absence_marker(&self, name: &str) -> PathBuf {
        self.repository.folder.join(".no_exist").join(&self.commit).join(name)
    }

    /// Fetches a file unless the cache knows of it. Returns whether the commit has it. A file that the hub has, but
    /// that was not stored, is an [`io::Error`].
    pub fn get(&self, name: &str, client: &Client) -> Result<bool, Failure> {
        if self.has(name) || self.is_absent(name) {
            return Ok(self.has(name));
        }
        client.check_online()?;
        // Only weights are worth waiting for. Otherwise ranks would take turns to wait for a hub that is down.
        let lock = name.ends_with(".safetensors").then(|| self.repository.lock()).transpose()?;
        if self.has(name) {
            return Ok(true);
        }
        let contents = client.download(&self.commit, name)?;
        let lock = lock.map_or_else(|| self.repository.lock(), Ok);
        let Some(contents) = contents else {
            // A read-only cache only costs the same request next time.
            let _ = lock.and_then(|_lock| self.repository.write(&self.absence_marker(name), io::empty()));
            return Ok(false);
        };
        let path = self.folder.join(name);
        let written =
            lock.and_then(|_lock| if self.has(name) { Ok(()) } else { self.repository.write(&path, contents) });
        written.map_err(|error| io::Error::other(format!("{name}: {error}")))?;
        Ok(true)
    }
}
