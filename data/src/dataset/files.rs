//! The files that a list of files and folders stands for.

use std::collections::BTreeMap;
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
    pub fn list(paths: &[&Path], without: &[PathBuf]) -> Result<Self> {
        let (mut all, mut left_out) = (Vec::new(), Vec::new());
        let without: Vec<_> = without.iter().filter_map(|path| path.canonicalize().ok()).collect();
        for &path in paths {
            let metadata = path.metadata().map_err(|error| Error::file(path, error))?;
            let is_folder = metadata.is_dir();
            let mut files = if is_folder {
                in_folder(path, &mut left_out)?
            } else {
                vec![DataFile { path: path.into(), metadata }]
            };
            // What is named itself is read, though it be in a folder that is passed over.
            let own = path.canonicalize().unwrap_or(path.into());
            let without = || without.iter().filter(|other| other.starts_with(&own));
            files.retain(|file| {
                !file.path.canonicalize().is_ok_and(|file| without().any(|other| file.starts_with(other)))
            });
            if is_folder {
                check_folder(path, &files).map_err(|reason| Error::file(path, reason))?;
            }
            all.extend(files);
        }
        if all.is_empty() {
            let cause =
                if paths.is_empty() { "no data files were given" } else { "all of it is held out as --eval-data" };
            return Err(Error::Invalid(cause.into()));
        }
        let roots = paths.iter().map(|path| path.canonicalize().unwrap_or(path.into())).chain(without).collect();
        Ok(Self { all, roots, warnings: some_of(&left_out, "left out, as not being data").into_iter().collect() })
    }

    /// Refuses a file that was written while it was read, whose tokens may be a mix of two versions.
    pub fn check_unchanged(&self) -> Result<()> {
        let version = |file: &Metadata| (file.ino(), file.len(), file.mtime(), file.mtime_nsec());
        let has_changed = |DataFile { path, metadata }: &&DataFile| {
            metadata.is_file() && path.metadata().is_ok_and(|now| version(&now) != version(metadata))
        };
        let changed = self.all.iter().find(has_changed);
        changed.map_or(Ok(()), |file| {
            Err(Error::file(&file.path, "it was changed while it was read: start again once it is whole"))
        })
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

const ROWS: [&str; 8] = ["jsonl", "ndjson", "json", "parquet", "pq", "bin", "csv", "tsv"];
const TEXTS: [&str; 2] = ["txt", "md"];

/// Refuses a folder that has more than one dataset's training data, once.
fn check_folder(folder: &Path, files: &[DataFile]) -> Result<(), String> {
    let with = |parts: &[&str]| paths_where(files, |path| has_word(path.strip_prefix(folder).unwrap_or(path), parts));
    let mut held_out = with(&["test", "validation", "valid", "val", "dev", "eval"]);
    held_out.retain(|path| !has_word(path.strip_prefix(folder).unwrap_or(path), &["train"]));
    let has_train = !with(&["train"]).is_empty();
    let has_rows = files.iter().any(|file| has_ending(&file.path, &ROWS));
    let strays = paths_where(files, |path| has_rows && !has_ending(path, &ROWS) && !has_ending(path, &TEXTS));
    let mut originals = BTreeMap::new();
    let copy = files.iter().find_map(|file| {
        let earlier = originals.insert(file.path.with_file_name(original_name(&name(&file.path))), &file.path)?;
        Some(format!("{} and {} seem to be copies of one file", earlier.display(), file.path.display()))
    });
    let doubt = some_of(&held_out, "named as another split than train").filter(|_| has_train);
    match doubt.or(copy).or(some_of(&strays, "not named as data")) {
        Some(doubt) => {
            Err(format!("{doubt}. Name the files to read one by one, or give those to hold out as --eval-data"))
        }
        None => Ok(()),
    }
}

/// A file's name without the endings of formats and compressors, and without what copies and backups get.
fn original_name(name: &str) -> String {
    const ENDINGS: [&str; 11] = ["gz", "gzip", "zst", "zstd", "bak", "backup", "old", "orig", "tmp", "part", "save"];
    const COPIES: [&str; 7] = [" - copy", " copy", "_copy", "_backup", "-backup", " (1)", " (2)"];
    let mut name = name;
    while let Some((stem, _)) = name.rsplit_once('.').filter(|(_, ending)| {
        [&ROWS[..], &TEXTS, &ENDINGS].iter().any(|endings| endings.contains(&ending.to_lowercase().as_str()))
    }) {
        name = stem;
    }
    let copy = COPIES.iter().find(|copy| name.to_ascii_lowercase().ends_with(*copy));
    name[..name.len() - copy.map_or(0, |copy| copy.len())].into()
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
