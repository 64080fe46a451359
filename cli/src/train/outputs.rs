//! Finds at the start, not after hours of training, that an output cannot be written or would replace what is not ours.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{fs, io};

use girandole_models::LanguageModel;
use girandole_runtime::{FolderLock, replace_file};

use super::flags::Flags;
use super::metrics::{self, MetricsFile};
use super::settings::blame;
use super::trace;

pub fn lock_checkpoints(flags: &Flags) -> Result<Option<FolderLock>, String> {
    // One checkpoint's own folder is about to be refused, and must get no lock file.
    let Some(folder) = flags.checkpoint.as_ref().filter(|folder| !folder.join("manifest.json").exists()) else {
        return Ok(None);
    };
    // A run that was killed before its first checkpoint has left its lock file, and may start again.
    let is_new =
        !FolderLock::was_used(folder) && !entries(folder).iter().any(|step| step.join("manifest.json").exists());
    if let Some(path) = flags.metrics.as_ref().filter(|path| flags.resume && is_new && metrics::has_steps(path)) {
        return Err(format!(
            "--resume: no run has used --checkpoint {}, but --metrics {} holds a run's steps. Give that run's \
             folder, or another file",
            folder.display(),
            path.display()
        ));
    }
    FolderLock::acquire(folder).map(Some).map_err(blame("checkpoint"))
}

pub fn check(flags: &Flags, model: &LanguageModel, resumes: bool) -> Result<Option<MetricsFile>, String> {
    let data = flags.data.paths.iter().chain(&flags.data.eval_data).map(PathBuf::as_path);
    let mut taken: Vec<_> = data.chain(flags.layout.schedule.as_deref().map(Path::new)).filter_map(file).collect();
    let is_models = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        ["config.json", "tokenizer", ".safetensors"].iter().any(|part| name.contains(part))
    };
    taken.extend(
        flags
            .model
            .iter()
            .chain(&flags.adapter.adapter)
            .flat_map(|folder| entries(folder))
            .filter(is_models)
            .filter_map(|path| file(&path)),
    );
    let saved =
        flags.checkpoint.iter().flat_map(|folder| entries(folder)).filter(|path| path.join("manifest.json").exists());
    taken.extend(saved.flat_map(|step| entries(&step)).filter_map(|path| file(&path)));

    for (flag, path) in [("metrics", &flags.metrics), ("trace", &flags.trace)] {
        let Some(path) = path else { continue };
        if file(path).is_some_and(|path| taken.contains(&path)) {
            return Err(format!("--{flag} {} would replace a file that another flag names", path.display()));
        }
        if !is_stream(path) {
            let opened = fs::create_dir_all(path.parent().unwrap_or(path))
                .and_then(|()| fs::File::options().create(true).append(true).open(path));
            opened.map_err(|error| format!("--{flag} {}: {error}", path.display()))?;
            taken.extend(file(path));
        }
    }
    flags.trace.iter().try_for_each(|path| trace::check(path)).map_err(blame("trace"))?;
    flags
        .export
        .iter()
        .try_for_each(|folder| model.check_export(folder))
        .map_err(|error| format!("--export: {error}"))?;
    for (flag, folder) in
        [("checkpoint", &flags.checkpoint), ("export", &flags.export), ("tensorboard", &flags.tensorboard)]
    {
        let Some(folder) = folder else { continue };
        let writable = fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
        writable.map_err(|error| format!("--{flag} {}: {error}", folder.display()))?;
    }
    flags.metrics.as_deref().map(|path| MetricsFile::open(path, resumes)).transpose().map_err(blame("metrics"))
}

/// Whether an output is a pipe, a device or an open descriptor, which is only ever appended to.
pub fn is_stream(path: &Path) -> bool {
    ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|start| path.starts_with(start))
        || (path.exists() && !path.is_file() && !path.is_dir())
}

pub fn naming(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// Where a plain file really is.
fn file(path: &Path) -> Option<PathBuf> {
    path.canonicalize().ok().filter(|path| path.is_file())
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// Writes a file in one rename.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace_file(path, |file| file.write_all(bytes)).map_err(naming(path))
}
