//! The files that go with a model's weights: its tokenizer, its chat templates and its settings for generation.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use girandole_data::text_file::is_present;
use girandole_data::tokenizer::{SETTINGS_FILES, VOCABULARY_FILES};

use crate::{Error, Result};

pub(super) const GENERATION: &str = "generation_config.json";
pub(super) const GENERATION_FILES: [&str; 2] = [GENERATION, "chat_template.jinja"];
/// Those of a model with vision, which only its exports need.
pub(super) const PROCESSOR_FILES: [&str; 4] =
    ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json", "chat_template.json"];
/// The folder of all templates but the first.
pub(super) const TEMPLATES: &str = "additional_chat_templates";

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    VOCABULARY_FILES.into_iter().chain(SETTINGS_FILES).chain(GENERATION_FILES).chain(PROCESSOR_FILES)
}

/// They are read when the model is opened, so that an export has those that training had. One that cannot be read is
/// an error only in an export.
#[derive(Default)]
pub(super) struct Companions(BTreeMap<String, Result<Vec<u8>, (PathBuf, String)>>);

impl Companions {
    /// Takes a folder's files in place of the earlier ones, but for settings of generation that it lacks.
    pub fn read(&mut self, folder: &Path) {
        self.0.retain(|name, _| name == GENERATION || PROCESSOR_FILES[..3].contains(&name.as_str()));
        let templates = fs::read_dir(folder.join(TEMPLATES)).into_iter().flatten().flatten();
        let templates = templates.filter(|entry| entry.path().is_file());
        let templates = templates.filter_map(|entry| Some(format!("{TEMPLATES}/{}", entry.file_name().to_str()?)));
        for name in names().map(String::from).chain(templates).filter(|name| is_present(&folder.join(name))) {
            let path = folder.join(&name);
            self.0.insert(name, fs::read(&path).map_err(|error| (path, error.to_string())));
        }
    }

    /// Puts this template in place of all others.
    pub fn set_template(&mut self, source: &str) {
        self.0.retain(|name, _| !name.starts_with(TEMPLATES) && name != PROCESSOR_FILES[3]);
        self.0.insert(GENERATION_FILES[1].into(), Ok(source.into()));
    }

    pub fn files(&self) -> Result<BTreeMap<String, Vec<u8>>> {
        let file = |(name, read): (String, Result<_, (PathBuf, _)>)| {
            read.map(|bytes| (name, bytes)).map_err(|(path, reason)| Error::file(&path, reason))
        };
        self.0.clone().into_iter().map(file).collect()
    }
}
