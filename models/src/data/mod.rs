//! Text and JSON Lines as batches of tokens.

mod cursor;
mod rows;
mod source;
mod text;
mod tokenizer;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use candle_core::{Device, Tensor};
use girandole_runtime::{Activations, Batch, Key};

pub use self::cursor::Cursor;
use self::rows::Row;
pub(crate) use self::source::read_text;
use self::text::Stream;
pub use self::tokenizer::Tokenizer;
pub(crate) use self::tokenizer::byte_tokenizer_json;
use crate::layers::IGNORED;
use crate::{Error, LanguageModel, Result};

/// The longest window of text unless another is asked for.
const DEFAULT_WINDOW: usize = 256;

/// Rows of tokens for a language model, held in memory. Clones share them.
#[derive(Clone)]
pub struct Dataset {
    store: Arc<Store>,
    /// Its part of the store: tokens of a stream, or rows.
    part: Range<usize>,
    /// Of rows spread evenly over it, to tell a resumed run that its data has changed.
    fingerprint: u64,
}

enum Store {
    Text { stream: Stream, window: usize },
    Rows { rows: Vec<Row>, cut: usize },
}

impl Dataset {
    /// Reads a UTF-8 file with the model's tokenizer, and checks it against the model's vocabulary.
    ///
    /// A `.jsonl`, `.ndjson` or `.json` file has a row a line: `text`, or `input_ids` with optional `labels`, which are
    /// unshifted and -100 where not scored. Rows are cut to the model's context, and to `length` inputs if given.
    ///
    /// Any other file is text, in windows of `length` inputs: by default the model's context, but at most 256.
    pub fn open(path: impl AsRef<Path>, model: &LanguageModel, length: Option<usize>) -> Result<Self> {
        let (path, longest) = (path.as_ref(), model.context().min(checked_length(model, length)? + 1));
        let text = read_text(path)?;
        let extension = path.extension().unwrap_or_default();
        if !["jsonl", "ndjson", "json"].iter().any(|rows| extension.eq_ignore_ascii_case(rows)) {
            return Self::of_text(text, path, model, length);
        }
        let (rows, cut) = rows::parse(&text, path, model.tokenizer(), model.vocabulary(), longest)?;
        if rows.is_empty() {
            return Err(Error::file(path, "it is empty"));
        }
        Ok(Self::new(0..rows.len(), Arc::new(Store::Rows { rows, cut })))
    }

    /// Windows of a text, as [`open`](Self::open) makes them of a file.
    pub fn from_text(text: &str, model: &LanguageModel, length: Option<usize>) -> Result<Self> {
        let path = Path::new("the text");
        Self::of_text(source::clean(text.into(), path)?, path, model, length)
    }

    fn of_text(text: String, path: &Path, model: &LanguageModel, length: Option<usize>) -> Result<Self> {
        let window = checked_length(model, length)?.min(length.unwrap_or(DEFAULT_WINDOW));
        if text.trim_start().is_empty() {
            return Err(Error::file(path, "it is empty"));
        }
        let stream = Stream::new(text, path, model.tokenizer(), model.vocabulary())?;
        if stream.len() < 2 {
            return Err(Error::file(path, "it has fewer than 2 tokens, so there is nothing to predict"));
        }
        Ok(Self::new(0..stream.len(), Arc::new(Store::Text { stream, window })))
    }

    fn new(part: Range<usize>, store: Arc<Store>) -> Self {
        let data = Self { store, part, fingerprint: 0 };
        let tokens = (0..data.rows()).step_by(data.rows().div_ceil(1024)).flat_map(|index| data.row(index).tokens);
        Self { fingerprint: tokens.fold(Key::new(0), |key, token| key.with(token.into())).bits(), ..data }
    }

    /// The number of rows. A text's last window may be short.
    pub fn rows(&self) -> usize {
        match &*self.store {
            Store::Text { window, .. } => self.part.len().saturating_sub(1).div_ceil(*window),
            Store::Rows { .. } => self.part.len(),
        }
    }

    /// How many of the file's rows were too long, and were cut.
    pub fn cut_rows(&self) -> usize {
        if let Store::Rows { cut, .. } = *self.store { cut } else { 0 }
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
        let part = |part| Self::new(part, self.store.clone());
        Ok((part(self.part.start..self.part.end - held), part(self.part.end - held..self.part.end)))
    }

    /// The next `size` rows for training, or fewer at the end of an epoch. It moves the cursor on.
    pub fn next_batch(&self, cursor: &mut Cursor, size: usize) -> Result<TokenBatch> {
        Ok(TokenBatch(
            cursor.take(size, self.rows(), self.fingerprint)?.into_iter().map(|index| self.row(index)).collect(),
        ))
    }

    /// All the rows once, in order, in batches of at most `size`.
    pub fn batches(&self, size: usize) -> impl Iterator<Item = TokenBatch> {
        let (size, rows) = (size.max(1), self.rows());
        (0..rows).step_by(size).map(move |start| TokenBatch((start..rows).take(size).map(|i| self.row(i)).collect()))
    }

    fn row(&self, index: usize) -> Row {
        match &*self.store {
            Store::Text { stream, window } => {
                let start = self.part.start + index * window;
                Row { tokens: stream.get(start..self.part.end.min(start + window + 1)), labels: None }
            }
            Store::Rows { rows, .. } => rows[self.part.start + index].clone(),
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

/// Rows of tokens. Each microbatch is padded only to its own longest row.
#[derive(Clone, Debug)]
pub struct TokenBatch(Vec<Row>);

impl TokenBatch {
    /// The tokens of each row.
    pub fn tokens(&self) -> impl Iterator<Item = &[u32]> {
        self.0.iter().map(|row| row.tokens.as_slice())
    }

    /// A value for each row and each position that has a next token, and `padding` after those.
    fn table<T: candle_core::WithDType>(
        &self,
        rows: Range<usize>,
        padding: T,
        value: impl Fn(&Row, usize) -> T,
    ) -> candle_core::Result<Activations> {
        let rows = &self.0[rows];
        let length = rows.iter().map(|row| row.tokens.len()).max().unwrap_or(0).max(2) - 1;
        let cell = |row: &Row, at: usize| if at + 1 < row.tokens.len() { value(row, at) } else { padding };
        let values: Vec<T> = rows.iter().flat_map(|row| (0..length).map(move |at| cell(row, at))).collect();
        Ok(Tensor::from_vec(values, (rows.len(), length), &Device::Cpu)?.into())
    }
}

impl Batch for TokenBatch {
    fn rows(&self) -> usize {
        self.0.len()
    }

    fn inputs(&self, rows: Range<usize>) -> candle_core::Result<Activations> {
        self.table(rows, 0, |row, at| row.tokens[at])
    }

    fn labels(&self, rows: Range<usize>) -> candle_core::Result<Activations> {
        self.table(rows, IGNORED, |row, at| {
            row.labels.as_ref().map_or(row.tokens[at + 1].into(), |labels| labels[at + 1].into())
        })
    }
}
