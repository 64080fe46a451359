//! Data files as batches of tokens.
//!
//! ```text
//! files -> read (unpack, parse, tokenize) -> store (uncut, in the cache) -> view (rows of one length) -> batches
//! ```

mod batch;
mod cursor;
mod files;
mod options;
mod progress;
mod read;
mod store;
mod view;

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use girandole_runtime::Key;

pub use self::batch::TokenBatch;
pub use self::cursor::Cursor;
use self::files::Files;
use self::options::Listener;
pub use self::options::{Columns, DataFormat, DataOptions};
pub use self::progress::Progress;
use self::progress::Report;
use self::read::Rules;
use self::store::{BlockWriter, Blocks, Cache, Reader, Spool, Store};
use self::view::{Summary, View};
use crate::{Error, Result, TextModel};

/// The name of a store's file in the cache.
const TOKENS: &str = "tokens";

/// Rows of tokens for a language model. Clones share them. All but a few MiB of them stay on the disk.
#[derive(Clone)]
pub struct Dataset {
    store: Arc<Store>,
    view: Arc<View>,
    summary: Summary,
    /// The summary before any part was held out.
    whole: Summary,
    warnings: Vec<String>,
    listener: Listener,
}

impl Dataset {
    /// Reads a file or a folder with the model's tokenizer, and checks it against the model's vocabulary.
    ///
    /// JSON Lines, a JSON array, CSV or Parquet has rows: `text`, `messages`, a `prompt` with a `completion`, an
    /// `instruction` with an `output`, a `chosen` and a `rejected` answer, or `input_ids` with optional `labels`, which are unshifted and -100 where not scored. Masks and packing are honoured, and other
    /// keys that would change the loss are refused. Rows are cut to the model's context, and to `length` inputs if given.
    ///
    /// A `.bin` file has tokens, and any other is UTF-8 text. Both are cut into windows of `length` inputs: by default
    /// the model's context, but at most 256. Any file may be compressed with gzip or zstd.
    ///
    /// Conversations need the feature `chat`, Parquet `parquet`, and compressed files `compression`.
    pub fn open(path: impl AsRef<Path>, model: &dyn TextModel, length: Option<usize>) -> Result<Self> {
        Self::open_with(path, model, &DataOptions::new().length(length))
    }

    /// [`open`](Self::open), with more settings.
    pub fn open_with(path: impl AsRef<Path>, model: &dyn TextModel, options: &DataOptions) -> Result<Self> {
        Self::open_all(&[path], model, options)
    }

    /// [`open_with`](Self::open_with) for files and folders of any kinds: in the order given, and in a folder by name.
    pub fn open_all(paths: &[impl AsRef<Path>], model: &dyn TextModel, options: &DataOptions) -> Result<Self> {
        checked_length(model, options.length)?;
        let files = Files::list(&paths.iter().map(AsRef::as_ref).collect::<Vec<_>>(), &options.left_out)?;
        let (rules, stamp, mut warnings) = (Rules::new(model, options), files.stamp(), files.warnings.clone());
        let cache = match options.cache.as_ref().zip(files.cache_key()) {
            Some((folder, key)) => {
                Cache { folder: Some(folder.join(format!("{:016x}", rules.mixed_into(key)?.bits()))) }
            }
            None => Cache { folder: None },
        };
        let open_if_current = |blocks, path| {
            let store = Store::open(blocks, path)?;
            let findings = &store.contents.findings;
            let is_current = findings.stamp == stamp && (findings.date.is_none() || findings.date == rules.date);
            if is_current { Ok(store) } else { Err(ErrorKind::InvalidData.into()) }
        };
        let make = |spool, report: Report| {
            if cache.folder.is_some() {
                cache.clear();
                files.wait_for_clock();
            }
            read::files(&files, &rules, spool, report)
        };
        let store = cache.get(TOKENS, open_if_current, make, &|done| options.listener.report(done), &mut warnings)?;
        Self::new(store, model, options, warnings)
    }

    /// Windows of a text, as [`open`](Self::open) makes them of a file.
    pub fn from_text(text: &str, model: &dyn TextModel, length: Option<usize>) -> Result<Self> {
        checked_length(model, length)?;
        let (path, options) = (Path::new("the text"), DataOptions::new().length(length));
        let blocks = read::text(text, path, &Rules::new(model, &options), Spool::new(&std::env::temp_dir()))?;
        Self::new(Store::open(blocks, None).map_err(|error| Error::file(path, error))?, model, &options, Vec::new())
    }

    fn new(store: Store, model: &dyn TextModel, options: &DataOptions, mut warnings: Vec<String>) -> Result<Self> {
        let length = checked_length(model, options.length)?;
        let window = options.window_for(model);
        let longest = if options.pack { window + 1 } else { model.context().min(length + 1) };
        if let Some((tokens, place)) = store.contents.findings.prompts.iter().find(|(tokens, _)| *tokens >= longest) {
            return Err(place.error(format!(
                "both answers are cut off: its prompt has {tokens} tokens, and rows are cut at {longest}. Remove the pair{}",
                if longest < model.context() { ", or allow longer rows (--seq-len)" } else { "" }
            )));
        }
        let view = View::new(store.contents.segments.clone(), window, longest);
        warnings.extend(store.contents.findings.warnings.iter().cloned());
        let (summary, listener) = (summary(&store, &view, &options.listener, &mut warnings)?, options.listener.clone());
        Ok(Self { store: store.into(), view: view.into(), summary, whole: summary, warnings, listener })
    }

    /// A hash of all its tokens and labels, for the ranks of a job to compare with `Communicator::agree`.
    pub fn digest(&self) -> u64 {
        self.summary.identity.digest
    }

    /// The most documents in one row: above 1 if a file's rows are packed.
    pub fn most_documents(&self) -> usize {
        if self.has_pairs() { 1 } else { self.summary.most_documents }
    }

    /// Whether its rows have a `chosen` and a `rejected` answer. They then all have.
    pub fn has_pairs(&self) -> bool {
        !self.store.contents.findings.prompts.is_empty()
    }

    /// The most inputs in one row, over all its documents.
    pub fn longest_row(&self) -> usize {
        self.summary.longest_row
    }

    /// The number of rows. A text's last window may be short.
    pub fn rows(&self) -> usize {
        self.view.rows()
    }

    /// The tokens that close its turns or end its texts. Give them to `LanguageModel::learn_to_stop`.
    pub fn stop_tokens(&self) -> Vec<u32> {
        self.store.contents.findings.stops.iter().copied().collect()
    }

    /// The tokens of all its rows.
    pub fn tokens(&self) -> usize {
        self.summary.tokens
    }

    /// How many of those are scored.
    pub fn scored_tokens(&self) -> usize {
        self.summary.scored_tokens
    }

    /// How many of its rows have no token to score. They still count as rows.
    pub fn unscored_rows(&self) -> usize {
        self.summary.unscored_rows
    }

    /// How many of the files' rows were too long, and were cut.
    pub fn cut_rows(&self) -> usize {
        self.whole.cut_rows
    }

    /// How many tokens those rows lost.
    pub fn cut_tokens(&self) -> usize {
        self.whole.cut_tokens
    }

    /// What else the user should be told: files or keys that were left out, and a cache that could not be written.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Splits off the last `fraction` of each file: of its rows, or of the tokens of a text. Returns what is left to train
    /// on, and then those ends, which have at least one row.
    pub fn hold_out(&self, fraction: f64) -> Result<(Self, Self)> {
        let empty = || Error::Invalid(format!("holding out {fraction} of {} rows leaves one side empty", self.rows()));
        let [kept, held] = self.view.split(fraction).ok_or_else(empty)?.map(|view| {
            let summary = summary(&self.store, &view, &self.listener, &mut Vec::new())?;
            Ok::<_, Error>(Self { view: view.into(), summary, ..self.clone() })
        });
        Ok((kept?, held?))
    }

    /// Refuses a saved cursor that is in other data. One that an earlier version saved is moved to the
    /// same share of the epoch instead, since files were then read differently, and a warning is returned.
    pub fn resume(&self, cursor: &mut Cursor) -> Result<Option<String>> {
        let warning = cursor.attach(self.summary.identity)?;
        cursor.date.clone_from(&self.store.contents.findings.date);
        Ok(warning)
    }

    /// The next `size` rows for training, or fewer at the end of an epoch. It moves the cursor on.
    pub fn next_batch(&self, cursor: &mut Cursor, size: usize) -> Result<TokenBatch> {
        if let Some(warning) = self.resume(cursor)? {
            girandole_runtime::warn(warning);
        }
        self.batch(&mut self.store.reader(false), cursor.take(size, self.rows()))
    }

    /// All the rows once, in order, in batches of at most `size`.
    pub fn batches(&self, size: usize) -> impl Iterator<Item = Result<TokenBatch>> {
        let (size, rows, mut reader) = (size.max(1), self.rows(), self.store.reader(true));
        (0..rows).step_by(size).map(move |start| self.batch(&mut reader, (start..rows).take(size)))
    }

    fn batch(&self, reader: &mut Reader, rows: impl IntoIterator<Item = usize>) -> Result<TokenBatch> {
        let mut documents = Vec::new();
        for row in rows {
            documents.extend(self.view.row(reader, row)?.0);
        }
        Ok(TokenBatch::new(documents, self.has_pairs()))
    }
}

/// It is cached if the store is.
fn summary(store: &Store, view: &View, listener: &Listener, warnings: &mut Vec<String>) -> Result<Summary> {
    let cache = Cache { folder: store.path.as_deref().and_then(Path::parent).map(Into::into) };
    let key = Key::new(store.contents.hash).with_text(&format!("{view:?}"));
    let make = |spool: Spool, report: Report| BlockWriter::only(&view.summarize(store, report)?, spool);
    let read = |blocks: Blocks, _| blocks.description();
    cache.get(&format!("summary-{:016x}", key.bits()), read, make, &|done| listener.report(done), warnings)
}

fn checked_length(model: &dyn TextModel, length: Option<usize>) -> Result<usize> {
    match length.unwrap_or(model.context()) {
        length if (1..=model.context()).contains(&length) => Ok(length),
        length => Err(Error::Invalid(format!(
            "rows of {length} tokens do not fit the model's context of {}",
            model.context()
        ))),
    }
}
