//! The files that a list of files and folders stands for.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use girandole_runtime::Key;
use walkdir::{DirEntry, WalkDir};

use crate::{Error, Result};

/// Less than this is tokenized in about a second, and is not worth a place in the cache.
const SMALLEST_CACHED: u64 = 1 << 20;

pub(super) struct DataFile {
    pub path: PathBuf,
    metadata: Metadata,
}

impl DataFile {
    /// `None` for a pipe.
    pub fn size(&self) -> Option<u64> {
        self.metadata.is_file().then_some(self.metadata.len())
    }
}

pub(super) struct Files {
    /// In the order given, and within a folder by name.
    pub all: Vec<DataFile>,
    /// What was given, without links or relative parts.
    roots: Vec<PathBuf>,
    pub warnings: Vec<String>,
}

impl Files {
    pub fn list(paths: &[&Path]) -> Result<Self> {
        let (mut all, mut left_out, mut warnings) = (Vec::new(), Vec::new(), Vec::new());
        for &path in paths {
            let metadata = path.metadata().map_err(|error| Error::file(path, error))?;
            match metadata.is_dir() {
                true => {
                    let files = in_folder(path, &mut left_out)?;
                    warnings.extend(doubts(path, &files));
                    all.extend(files);
                }
                false => all.push(DataFile { path: path.into(), metadata }),
            }
        }
        if all.is_empty() {
            return Err(Error::Invalid("no data files were given".into()));
        }
        let roots = paths.iter().map(|path| path.canonicalize().unwrap_or(path.into())).collect();
        let tables = paths_where(&all, |path| has_ending(path, &["csv", "tsv"]));
        warnings.extend(some_of(&tables, "read as running text, and not by columns"));
        warnings.extend(some_of(&left_out, "left out, as not being data"));
        Ok(Self { all, roots, warnings })
    }

    /// `None` if there is a pipe among them.
    pub fn size(&self) -> Option<u64> {
        self.all.iter().map(DataFile::size).sum()
    }

    /// A hash of what was given, if it is to be cached.
    pub fn cache_key(&self) -> Option<Key> {
        let key = self.roots.iter().fold(Key::new(0), |key, root| with_path(key, root));
        self.size().filter(|&size| size >= SMALLEST_CACHED).map(|_| key)
    }

    /// A hash that changes when a file is written, replaced, added, removed or renamed. Unlike the time of the last
    /// write, the time of the last change cannot be set back.
    pub fn stamp(&self) -> u64 {
        let with_file = |key: Key, DataFile { path, metadata: file }: &DataFile| {
            let numbers = [file.len() as i64, file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
            let name = Path::new(path.file_name().unwrap_or_default());
            numbers.into_iter().fold(with_path(key, name), |key, number| key.with(number as u64))
        };
        self.all.iter().fold(Key::new(0), with_file).bits()
    }

    /// A file system's clock moves in steps, and a second write within the same step leaves the stamp as it was. Once
    /// that step is over, any write that the reading does not see changes the stamp.
    pub fn wait_for_clock(&self) {
        let remaining = |DataFile { metadata, .. }: &DataFile| {
            let step = Duration::from_millis(if metadata.ctime_nsec() == 0 { 2000 } else { 20 });
            let changed = UNIX_EPOCH + Duration::new(metadata.ctime().try_into().ok()?, metadata.ctime_nsec() as u32);
            Some((changed + step).duration_since(SystemTime::now()).ok()?.min(step))
        };
        std::thread::sleep(self.all.iter().filter_map(remaining).max().unwrap_or_default());
    }
}

fn with_path(key: Key, path: &Path) -> Key {
    key.with_text(&format!("{path:?}"))
}

fn in_folder(folder: &Path, left_out: &mut Vec<PathBuf>) -> Result<Vec<DataFile>> {
    let is_shown = |entry: &DirEntry| entry.depth() == 0 || !is_hidden(&entry.file_name().to_string_lossy());
    let mut files = Vec::new();
    for entry in WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_shown) {
        let (metadata, path) = match entry.and_then(|entry| Ok((entry.metadata()?, entry.into_path()))) {
            Ok(found) => found,
            Err(error) => match (error.path().unwrap_or(folder), error.io_error()) {
                // An editor's lock is a hidden link that leads nowhere.
                (path, _) if path != folder && is_hidden(&name(path)) => continue,
                (path, Some(cause)) => return Err(Error::file(path, cause)),
                (path, None) => return Err(Error::file(path, "it is a link to a folder that holds it")),
            },
        };
        if metadata.is_file() && !describes_data(&name(&path)) {
            files.push(DataFile { path, metadata });
        } else if !metadata.is_dir() {
            left_out.push(path);
        }
    }
    if files.is_empty() { Err(Error::file(folder, "the folder has no data files")) } else { Ok(files) }
}

/// Warnings about what a published dataset's folder has beside its training data.
fn doubts(folder: &Path, files: &[DataFile]) -> impl Iterator<Item = String> {
    let with = |parts: &[&str]| paths_where(files, |path| has_word(path.strip_prefix(folder).unwrap_or(path), parts));
    let held_out =
        if with(&["train"]).is_empty() { Vec::new() } else { with(&["test", "validation", "valid", "val", "dev"]) };
    let kinds = ["jsonl", "ndjson", "json", "parquet", "pq", "bin"];
    let is_stray = |path: &Path| !has_ending(path, &kinds) && !has_ending(path, &["txt", "md", "csv", "tsv"]);
    let has_rows = files.iter().any(|file| has_ending(&file.path, &kinds));
    let strays = paths_where(files, |path| has_rows && is_stray(path));
    let held_out = some_of(&held_out, "read too, though named as another split than train");
    held_out.into_iter().chain(some_of(&strays, "read too, though not named as data"))
}

fn paths_where(files: &[DataFile], is_wanted: impl Fn(&Path) -> bool) -> Vec<PathBuf> {
    files.iter().map(|file| file.path.clone()).filter(|path| is_wanted(path)).collect()
}

fn has_word(path: &Path, words: &[&str]) -> bool {
    path.to_string_lossy().to_lowercase().split(|c: char| !c.is_alphabetic()).any(|word| words.contains(&word))
}

/// It may come before that of a compressor.
fn has_ending(path: &Path, endings: &[&str]) -> bool {
    name(path).to_lowercase().split('.').skip(1).any(|ending| endings.contains(&ending))
}

fn name(path: &Path) -> std::borrow::Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

/// What systems and tools leave behind.
fn is_hidden(name: &str) -> bool {
    const NAMES: [&str; 7] =
        ["_SUCCESS", "_metadata", "_common_metadata", "__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini"];
    name.starts_with('.') || name.ends_with('~') || NAMES.contains(&name)
}

/// What is published beside data.
fn describes_data(name: &str) -> bool {
    const NAMES: [&str; 7] = [
        "dataset_info.json",
        "dataset_infos.json",
        "dataset_dict.json",
        "state.json",
        "meta.pkl",
        "md5sums",
        "sha256sums",
    ];
    let name = name.to_ascii_lowercase();
    let stem = [".md", ".txt", ".rst"].iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(&name);
    NAMES.contains(&stem) || ["readme", "license", "licence", "copying"].contains(&stem)
}

/// One warning about any number of files.
pub(super) fn some_of(paths: &[PathBuf], what: &str) -> Option<String> {
    let first = paths.first()?.display();
    Some(match paths.len() {
        1 => format!("{first} is {what}"),
        count => format!("{count} files, such as {first}, are {what}"),
    })
}
