//! Finds at the start, not after hours of training, that an output cannot be written or would replace what is not ours.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{fs, io};

use girandole_models::LanguageModel;
use girandole_runtime::{FolderLock, replace_file};

use super::flags::Flags;
use super::metrics::{self, MetricsFile};
use super::run_folder::{Place, Places};
use super::trace;
use crate::flags::blame;
use crate::paths::{naming, within};

/// Refuses an output among the checkpoints, where it would be in the way of a save or be removed with one.
pub fn check_apart(places: &Places) -> Result<(), String> {
    let Some(checkpoints) = &places.checkpoints else { return Ok(()) };
    let rest = |place: &&Place| within(&place.path, &checkpoints.path);
    let is_taken = |rest: PathBuf| {
        let rest = rest.to_string_lossy();
        ["step-", "unfinished.tmp", "manifest.json", "."].iter().any(|start| rest.starts_with(start))
    };
    let others = [&places.metrics, &places.trace, &places.tensorboard].into_iter().flatten();
    let mut inside = others.filter(|place| rest(place).is_some_and(is_taken));
    match places.export.as_ref().filter(|export| rest(export).is_some()).or(inside.next()) {
        Some(place) => Err(format!("{place} is in {checkpoints}, which is for checkpoints alone: put it elsewhere")),
        None => Ok(()),
    }
}

pub fn lock_checkpoints(places: &Places, flags: &Flags) -> Result<Option<FolderLock>, String> {
    // One checkpoint's own folder is about to be refused, and must get no lock file.
    let Some(place) = places.checkpoints.as_ref().filter(|place| !place.path.join("manifest.json").exists()) else {
        return Ok(None);
    };
    // A run that was killed before its first checkpoint has left its lock file, and may start again.
    let is_new = !FolderLock::was_used(&place.path) && saved_steps(&place.path).is_empty();
    if let Some(metrics) = places.metrics.as_ref().filter(|own| flags.resume && is_new && metrics::has_steps(&own.path))
    {
        return Err(format!(
            "--resume: no run has used {place}, but {metrics} holds a run's steps. Give that run's folder, or another file"
        ));
    }
    FolderLock::acquire(&place.path).map(Some).map_err(blame(place.flag))
}

fn saved_steps(folder: &Path) -> Vec<PathBuf> {
    entries(folder).into_iter().filter(|step| step.join("manifest.json").exists()).collect()
}

/// The files that the run reads, and its settings.
fn inputs(places: &Places, flags: &Flags) -> Vec<PathBuf> {
    let is_models = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        ["config.json", "tokenizer", ".safetensors"].iter().any(|part| name.contains(part))
    };
    let of_model =
        flags.model.name.iter().chain(&flags.adapter.adapter).flat_map(|folder| entries(folder)).filter(is_models);
    let saved = places.checkpoints.iter().flat_map(|place| saved_steps(&place.path)).flat_map(|step| entries(&step));
    let named =
        flags.data.paths.iter().chain(&flags.eval_data).chain(&flags.config).chain(&flags.model.chat_template).cloned();
    named
        .chain(flags.layout.schedule.iter().map(PathBuf::from))
        .chain(of_model)
        .chain(saved)
        .chain(places.settings())
        .collect()
}

pub fn check(
    places: &Places,
    flags: &Flags,
    model: &LanguageModel,
    resumes: bool,
) -> Result<Option<MetricsFile>, String> {
    let mut taken = inputs(places, flags);
    for place @ Place { path, .. } in [&places.metrics, &places.trace].into_iter().flatten() {
        if is_stream(path) {
            continue;
        }
        if !path.is_dir() && taken.iter().any(|other| within(path, other).is_some_and(|rest| rest.iter().count() == 0))
        {
            return Err(format!("{place} would replace a file that another flag names"));
        }
        let opened = fs::create_dir_all(path.parent().unwrap_or(path))
            .and_then(|()| fs::File::options().create(true).append(true).open(path));
        opened.map_err(|error| format!("{place}: {error}"))?;
        taken.push(path.clone());
    }
    flags.trace.iter().try_for_each(|path| trace::check(path)).map_err(blame("trace"))?;
    places.export.iter().try_for_each(|place| model.check_export(&place.path).map_err(blame(place.flag)))?;
    // A run's own `model` appears only at its end.
    let run = places.run.clone().map(|path| Place { flag: "output", path });
    let export = places.export.clone().filter(|export| export.flag == "export");
    for place in [&run, &places.checkpoints, &export, &places.tensorboard].into_iter().flatten() {
        let writable = fs::create_dir_all(&place.path).and_then(|()| tempfile::tempfile_in(&place.path));
        writable.map_err(|error| format!("{place}: {error}"))?;
    }
    places.metrics.as_ref().map(|place| MetricsFile::open(&place.path, resumes).map_err(blame(place.flag))).transpose()
}

/// Whether an output is a pipe, a device or an open descriptor, which is only ever appended to.
pub fn is_stream(path: &Path) -> bool {
    ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|start| path.starts_with(start))
        || (path.exists() && !path.is_file() && !path.is_dir())
}

pub fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// Writes a file in one rename.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace_file(path, |file| file.write_all(bytes)).map_err(naming(path))
}
