//! A model's place in huggingface_hub's cache. Nothing is written to a cache that has what is asked for.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use girandole_runtime::{replace_file, warn};

use super::client::{Client, is_commit};
use super::download::{self, Outcome};
use super::{Failure, environment};

#[derive(Clone)]
pub(super) struct Repository {
    folder: PathBuf,
}

/// The files of one commit.
pub(super) struct Snapshot {
    repository: Repository,
    pub commit: String,
    pub folder: PathBuf,
}

impl Repository {
    pub fn new(id: &str) -> Self {
        Self { folder: environment::cache().join(format!("models--{}", id.replace('/', "--"))) }
    }

    /// The commit that a revision is, or was when it was last asked for.
    pub fn at(&self, revision: &str) -> Option<Snapshot> {
        let named = fs::read_to_string(self.folder.join("refs").join(revision)).ok();
        let commit = named.as_deref().map(str::trim).or(Some(revision).filter(|commit| commit.len() == 40))?;
        is_commit(commit).then(|| self.snapshot(commit.into()))
    }

    pub fn set(&self, revision: &str, snapshot: &Snapshot) -> io::Result<()> {
        let is_known = self.at(revision).is_some_and(|known| known.commit == snapshot.commit);
        if is_known { Ok(()) } else { write(&self.folder.join("refs").join(revision), snapshot.commit.as_bytes()) }
    }

    pub fn snapshot(&self, commit: String) -> Snapshot {
        Snapshot { repository: self.clone(), folder: self.folder.join("snapshots").join(&commit), commit }
    }
}

/// Readers see all of the file or none.
fn write(path: &Path, mut contents: impl Read) -> io::Result<()> {
    let written = path.parent().map_or(Ok(()), fs::create_dir_all);
    let written = written.and_then(|()| replace_file(path, |file| io::copy(&mut contents, file).map(drop)));
    written.map_err(|error| io::Error::other(format!("{}: {error}", path.display())))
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
        let outcome =
            if name.ends_with(".safetensors") { self.get_weights(name, client) } else { self.get_small(name, client) };
        let named = |error: Failure| -> Failure {
            if error.is::<io::Error>() {
                io::Error::other(format!("{name}: {error}")).into()
            } else {
                format!("{name}: {error}").into()
            }
        };
        let outcome = outcome.map_err(named)?;
        if let Outcome::Absent { is_sure: true } = outcome {
            // A read-only cache only costs the same request next time.
            let _ = write(&self.absence_marker(name), io::empty());
        }
        Ok(matches!(outcome, Outcome::Whole))
    }

    fn get_small(&self, name: &str, client: &Client) -> Result<Outcome, Failure> {
        let mut part = tempfile::tempfile()?;
        let outcome = download::fill(&mut part, client, &self.commit, name)?;
        if let Outcome::Whole = outcome {
            part.rewind().and_then(|()| write(&self.folder.join(name), part))?;
        }
        Ok(outcome)
    }

    /// The ranks of a job all ask at once. One fetches, into a part that outlasts a failure, and the others wait for it.
    fn get_weights(&self, name: &str, client: &Client) -> Result<Outcome, Failure> {
        let shared = self.repository.folder.join(format!("girandole-{}-{name}.incomplete", self.commit));
        let (locked, mut private) = (self.lock(&shared, name)?, None);
        if self.has(name) {
            return Ok(Outcome::Whole);
        }
        let (mut part, path) = match locked {
            Some(part) => (part, shared.as_path()),
            None => {
                let mut builder = tempfile::Builder::new();
                let builder = builder.suffix(".incomplete").permissions(fs::Permissions::from_mode(0o666));
                let (part, path) = builder.tempfile_in(&self.repository.folder)?.into_parts();
                (part, &**private.insert(path))
            }
        };
        let outcome = download::fill(&mut part, client, &self.commit, name)?;
        match outcome {
            Outcome::Whole => fs::rename(path, self.folder.join(name))?,
            Outcome::Absent { .. } => drop(fs::remove_file(path)),
        }
        Ok(outcome)
    }

    /// The shared part, once no other process is filling it. `None` if the file has come meanwhile, if the file system
    /// has no locks, or if the holder has got no further for longer than a download may stall.
    fn lock(&self, path: &Path, name: &str) -> io::Result<Option<File>> {
        let (patience, mut seen) = (environment::patience() * 3 / 2, (0, Instant::now()));
        while !self.has(name) {
            let part = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
            match part.try_lock() {
                Ok(()) if path.exists() => return Ok(Some(part)),
                Ok(()) => continue,
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(_)) => return Ok(None),
            }
            let length = part.metadata()?.len();
            seen = if length == seen.0 { seen } else { (length, Instant::now()) };
            if seen.1.elapsed() > patience {
                return Ok(None);
            }
            if seen.1.elapsed() > patience / 6 {
                warn(format_args!(
                    "another process is downloading {name}, but is not moving: it gets {} s",
                    patience.as_secs()
                ));
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(None)
    }
}
