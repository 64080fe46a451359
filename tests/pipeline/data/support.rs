//! Models and files for the tests of data.

use std::fs;
use std::path::{Path, PathBuf};

use girandole::Batch;
use girandole::models::{DataOptions, Dataset, LanguageModel};
use tempfile::TempDir;

use crate::support::*;

/// A file of `tests/data`.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)
}

pub fn template(name: &str) -> String {
    fs::read_to_string(fixture(&format!("templates/{name}.jinja"))).unwrap()
}

/// A scratch folder, whose `model` has no weights, a context of 1,024, and a small tokenizer that ends with token 2.
pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for name in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
            let text = fs::read_to_string(fault("export-templates/model").join(name)).unwrap();
            folder.write(&format!("model/{name}"), text.replace("embeddings\": 64", "embeddings\": 1024"));
        }
        folder
    }

    pub fn with_template(template: &str) -> Self {
        let folder = Self::new();
        folder.write("model/chat_template.jinja", template);
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn model(&self) -> LanguageModel {
        LanguageModel::open(self.path("model")).unwrap()
    }

    /// `names` has spaces between them.
    pub fn open(&self, names: &str, options: &DataOptions) -> Result<Dataset, String> {
        let paths: Vec<_> = names.split(' ').map(|name| self.path(name)).collect();
        Dataset::open_all(&paths, &self.model(), options).map_err(|error| error.to_string())
    }

    /// Writes a file, and opens it.
    pub fn read(&self, name: &str, bytes: impl AsRef<[u8]>) -> Result<Dataset, String> {
        self.write(name, bytes);
        self.open(name, &DataOptions::new())
    }

    /// The text of each row, with brackets around what is scored, and bars between its documents.
    pub fn shown(&self, data: &Dataset) -> Vec<String> {
        let model = self.model();
        let show = |batch: &girandole::models::TokenBatch, row: usize| {
            let tokens: Vec<_> = batch.tokens().nth(row).unwrap().iter().copied().zip(batch.is_scored(row)).collect();
            let run = |run: &[(u32, bool)]| {
                let text = model.tokenizer().decode(&run.iter().map(|token| token.0).collect::<Vec<_>>()).unwrap();
                if run[0].1 { format!("«{text}»") } else { text }
            };
            tokens.chunk_by(|left, right| left.1 == right.1).map(run).collect::<String>()
        };
        let documents =
            |batch: girandole::models::TokenBatch| Vec::from_iter((0..batch.rows()).map(|row| show(&batch, row)));
        data.batches(1).map(Result::unwrap).map(|batch| documents(batch).join(" | ")).collect()
    }
}

/// The tokens of each row.
pub fn tokens(data: &Dataset) -> Vec<Vec<u32>> {
    data.batches(1).map(Result::unwrap).flat_map(|batch| batch.tokens().map(Vec::from).collect::<Vec<_>>()).collect()
}

/// At least this many bytes of words, with some lines and some letters of several bytes.
pub fn prose(bytes: usize) -> String {
    const WORDS: [&str; 8] = [" otter", " walks", " the", " heron", ".\n", " café", " 火", " 1234"];
    let (mut text, mut key) = (String::from("The"), girandole::Key::new(0));
    while text.len() < bytes {
        key = key.with(0);
        text.push_str(WORDS[key.bits() as usize % WORDS.len()]);
    }
    text
}

/// A `text` row for each line of [`prose`].
pub fn prose_rows(bytes: usize) -> String {
    prose(bytes).lines().map(|line| format!("{{\"text\": \"{line}\"}}\n")).collect()
}
