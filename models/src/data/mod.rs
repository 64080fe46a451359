//! Text and JSON Lines as batches of tokens.

mod batch;
mod cursor;
mod keys;
mod options;
mod record;
mod released;
mod rows;
mod text;

use std::borrow::Cow;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use girandole_runtime::Key;

use self::batch::Document;
pub use self::batch::TokenBatch;
pub use self::cursor::Cursor;
use self::cursor::Identity;
pub use self::options::{DataFormat, DataOptions};
use self::released::Correction;
use self::rows::{Reader, Rows};
use self::text::Stream;
use crate::source::{clean, read_text};
use crate::{Error, LanguageModel, Result};

/// The longest window of text unless another is asked for.
const DEFAULT_WINDOW: usize = 256;

/// Rows of tokens for a language model, held in memory. Clones share them.
#[derive(Clone)]
pub struct Dataset {
    store: Arc<Store>,
    /// Its part of the store: tokens of a stream, or rows.
    part: Range<usize>,
    correction: Option<Correction>,
    identity: OnceLock<Identity>,
}

enum Store {
    Text { stream: Stream, window: usize },
    Rows(Rows),
}

impl Dataset {
    /// Reads a UTF-8 file with the model's tokenizer, and checks it against the model's vocabulary.
    ///
    /// JSON Lines, or a JSON array, has an object for each row: `text`, or `input_ids` with optional `labels`, which
    /// are unshifted and -100 where not scored. Masks and packing are honoured, and other keys that would change the
    /// loss are refused. Rows are cut to the model's context, and to `length` inputs if given.
    ///
    /// Any other file is text, in windows of `length` inputs: by default the model's context, but at most 256.
    pub fn open(path: impl AsRef<Path>, model: &LanguageModel, length: Option<usize>) -> Result<Self> {
        Self::open_with(path, model, &DataOptions::new().length(length))
    }

    /// [`open`](Self::open), with more settings.
    pub fn open_with(path: impl AsRef<Path>, model: &LanguageModel, options: &DataOptions) -> Result<Self> {
        let (path, longest) = (path.as_ref(), model.context().min(checked_length(model, options.length)? + 1));
        let no_end = || Error::Invalid("the model has no end token to append: give its config an eos_token_id".into());
        let end = options.append_eos.then(|| model.end_tokens().first().copied().ok_or_else(no_end)).transpose()?;
        let text = read_text(path)?;
        if options.format.unwrap_or_else(|| DataFormat::guess(path, &text)) == DataFormat::Text {
            return Self::of_text(text, path, model, options.length, end);
        }
        let is_named_rows = DataFormat::of_name(path) == Some(DataFormat::JsonLines);
        let (tokenizer, vocabulary, reads_token_types) =
            (model.tokenizer(), model.vocabulary(), model.reads_token_types());
        let mut rows = Reader { tokenizer, vocabulary, reads_token_types, longest, end }.read(&text, path);
        if let Err(Error::File { reason, .. }) = &mut rows
            && !is_named_rows
            && options.format.is_none()
        {
            reason.push_str(". The file looks like rows of JSON; if it is running text, set the data format to text");
        }
        let rows = rows?;
        if rows.len() == 0 {
            return Err(Error::file(path, "it is empty"));
        }
        let correction =
            if is_named_rows { rows.correction } else { Some(Correction::certain("it took rows of JSON for text")) };
        Ok(Self::new(0..rows.len(), Arc::new(Store::Rows(rows)), correction))
    }

    /// Windows of a text, as [`open`](Self::open) makes them of a file.
    pub fn from_text(text: &str, model: &LanguageModel, length: Option<usize>) -> Result<Self> {
        let path = Path::new("the text");
        Self::of_text(clean(text.into(), path)?, path, model, length, None)
    }

    fn of_text(
        text: String,
        path: &Path,
        model: &LanguageModel,
        length: Option<usize>,
        end: Option<u32>,
    ) -> Result<Self> {
        let window = checked_length(model, length)?.min(length.unwrap_or(DEFAULT_WINDOW));
        if text.trim_start().is_empty() {
            return Err(Error::file(path, "it is empty"));
        }
        let (stream, correction) = Stream::new(text, path, model.tokenizer(), model.vocabulary(), end)?;
        if stream.len() < 2 {
            return Err(Error::file(path, "it has fewer than 2 tokens, so there is nothing to predict"));
        }
        Ok(Self::new(0..stream.len(), Arc::new(Store::Text { stream, window }), correction))
    }

    fn new(part: Range<usize>, store: Arc<Store>, correction: Option<Correction>) -> Self {
        Self { store, part, correction, identity: OnceLock::new() }
    }

    fn identity(&self) -> Identity {
        *self.identity.get_or_init(|| {
            let (rows, mut sample, mut digest) = (self.rows(), Key::new(0), Key::new(0));
            for index in 0..rows {
                for document in self.row(index).iter() {
                    let label = |at: usize| if at == 0 { 0 } else { document.label(at) as u64 };
                    let pairs =
                        document.tokens.iter().enumerate().map(|(at, &token)| label(at) << 32 | u64::from(token));
                    digest = pairs.fold(digest.with(index as u64).with(document.tokens.len() as u64), Key::with);
                    if index.is_multiple_of(rows.div_ceil(1024)) {
                        sample = document.tokens.iter().fold(sample, |key, &token| key.with(token.into()));
                    }
                }
            }
            Identity { rows, sample: sample.bits(), digest: digest.bits() }
        })
    }

    /// A hash of all its tokens and labels, for the ranks of a job to compare with `Communicator::agree`.
    pub fn digest(&self) -> u64 {
        self.identity().digest
    }

    /// The most documents in one row: above 1 if rows are packed.
    pub fn most_documents(&self) -> usize {
        let Store::Rows(rows) = &*self.store else { return 1 };
        self.part.clone().map(|row| rows.get(row).len()).max().unwrap_or(1)
    }

    /// The most inputs in one row, over all its documents.
    pub fn longest_row(&self) -> usize {
        match &*self.store {
            Store::Text { window, .. } => self.part.len().saturating_sub(1).min(*window),
            Store::Rows(rows) => {
                self.part.clone().map(|row| rows.get(row).iter().map(Document::inputs).sum()).max().unwrap_or(0)
            }
        }
    }

    /// The number of rows. A text's last window may be short.
    pub fn rows(&self) -> usize {
        match &*self.store {
            Store::Text { window, .. } => self.part.len().saturating_sub(1).div_ceil(*window),
            Store::Rows(_) => self.part.len(),
        }
    }

    /// How many of the file's rows were too long, and were cut.
    pub fn cut_rows(&self) -> usize {
        if let Store::Rows(rows) = &*self.store { rows.cut } else { 0 }
    }

    /// Splits off the last `fraction` of a text's tokens or a file's rows, at least enough to score one.
    /// Returns what is left to train on, and then that end.
    pub fn hold_out(&self, fraction: f64) -> Result<(Self, Self)> {
        let least = if let Store::Text { .. } = *self.store { 2 } else { 1 };
        let held = ((self.part.len() as f64 * fraction).round() as usize).max(least);
        if fraction.is_nan() || fraction <= 0.0 || held.saturating_add(least) > self.part.len() {
            return Err(Error::Invalid(format!(
                "holding out {fraction} of {} rows leaves one side empty",
                self.rows()
            )));
        }
        let part = |part| Self::new(part, self.store.clone(), self.correction);
        Ok((part(self.part.start..self.part.end - held), part(self.part.end - held..self.part.end)))
    }

    /// Refuses a saved cursor that is in other data. If version 0.1 saved it, and read this data differently, it is
    /// moved to the same share of the epoch and a warning is returned.
    pub fn resume(&self, cursor: &mut Cursor) -> Result<Option<String>> {
        cursor.attach(self.identity(), self.correction)
    }

    /// The next `size` rows for training, or fewer at the end of an epoch. It moves the cursor on.
    pub fn next_batch(&self, cursor: &mut Cursor, size: usize) -> Result<TokenBatch> {
        if let Some(warning) = self.resume(cursor)? {
            tracing::warn!("{warning}");
        }
        Ok(self.batch(cursor.take(size, self.rows())))
    }

    /// All the rows once, in order, in batches of at most `size`.
    pub fn batches(&self, size: usize) -> impl Iterator<Item = TokenBatch> {
        let (size, rows) = (size.max(1), self.rows());
        (0..rows).step_by(size).map(move |start| self.batch((start..rows).take(size)))
    }

    fn batch(&self, rows: impl IntoIterator<Item = usize>) -> TokenBatch {
        TokenBatch(rows.into_iter().flat_map(|index| self.row(index).into_owned()).collect())
    }

    fn row(&self, index: usize) -> Cow<'_, [Document]> {
        match &*self.store {
            Store::Text { stream, window } => {
                let start = self.part.start + index * window;
                vec![Document { tokens: stream.get(start..self.part.end.min(start + window + 1)), labels: None }].into()
            }
            Store::Rows(rows) => rows.get(self.part.start + index).into(),
        }
    }
}

fn checked_length(model: &LanguageModel, length: Option<usize>) -> Result<usize> {
    match length.unwrap_or(model.context()) {
        length if (1..=model.context()).contains(&length) => Ok(length),
        length => Err(Error::Invalid(format!(
            "rows of {length} tokens do not fit the model's context of {}",
            model.context()
        ))),
    }
}

fn beyond_vocabulary(what: &str, value: impl Into<i64>, vocabulary: usize) -> String {
    format!("the {what} {} is beyond the model's vocabulary of {vocabulary}", value.into())
}
