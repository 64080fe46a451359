//! Finds at the start, not after hours of training, that an output cannot be written or would replace an input.

use std::fs;
use std::path::{Path, PathBuf};

use girandole::models::LanguageModel;

use crate::flags::Flags;

pub fn check(flags: &Flags, model: &LanguageModel) -> Result<(), String> {
    let mut taken: Vec<_> =
        flags.data.as_deref().into_iter().chain([Path::new(&flags.schedule)]).filter_map(file).collect();
    let is_models = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        ["config.json", "tokenizer", ".safetensors"].iter().any(|part| name.contains(part))
    };
    taken
        .extend(flags.model.iter().flat_map(|folder| entries(folder)).filter(is_models).filter_map(|path| file(&path)));
    let saved =
        flags.checkpoint.iter().flat_map(|folder| entries(folder)).filter(|path| path.join("manifest.json").exists());
    taken.extend(saved.flat_map(|step| entries(&step)).filter_map(|path| file(&path)));

    for (flag, path) in [("metrics", &flags.metrics), ("trace", &flags.trace)] {
        let Some(path) = path else { continue };
        if file(path).is_some_and(|path| taken.contains(&path)) {
            return Err(format!("--{flag} {} would replace a file that another flag names", path.display()));
        }
        let opened = fs::create_dir_all(path.parent().unwrap_or(path))
            .and_then(|()| fs::File::options().create(true).append(true).open(path));
        opened.map_err(|error| format!("--{flag} {}: {error}", path.display()))?;
        taken.extend(file(path));
    }
    flags
        .export
        .iter()
        .try_for_each(|folder| model.check_export(folder))
        .map_err(|error| format!("--export: {error}"))?;
    for (flag, folder) in [("checkpoint", &flags.checkpoint), ("export", &flags.export)] {
        let Some(folder) = folder else { continue };
        let writable = fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
        writable.map_err(|error| format!("--{flag} {}: {error}", folder.display()))?;
    }
    Ok(())
}

/// Where a plain file really is.
fn file(path: &Path) -> Option<PathBuf> {
    path.canonicalize().ok().filter(|path| path.is_file())
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}
