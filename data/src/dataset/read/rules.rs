//! All that decides the tokens of a file, beside its contents.

use girandole_runtime::Key;

use crate::dataset::{Columns, DataFormat, DataOptions};
use crate::{Error, Result, TextModel, Tokenizer};

/// Raise it whenever the same files would be stored differently, so that no earlier cache is used.
const STORE_VERSION: u64 = 4;

pub(in crate::dataset) struct Rules<'a> {
    pub(super) tokenizer: &'a Tokenizer,
    pub(super) vocabulary: usize,
    pub(super) reads_token_types: bool,
    /// The first is the one that is added.
    pub(super) end_tokens: Vec<u32>,
    pub(super) format: Option<DataFormat>,
    pub(super) append_eos: bool,
    end_rows: bool,
    pub(super) columns: Columns,
    /// The inputs in a row, if rows are packed.
    pub(super) pack: Option<usize>,
    /// For the chat template, if that asks for one.
    pub date: Option<String>,
}

impl<'a> Rules<'a> {
    pub fn new(model: &'a dyn TextModel, options: &DataOptions) -> Self {
        let &DataOptions { format, append_eos, end_rows, pack, .. } = options;
        let (pack, columns) = (pack.then(|| options.window_for(model)), options.columns.clone());
        let (tokenizer, vocabulary) = (model.tokenizer(), model.vocabulary());
        let date = tokenizer.chat_date().map(|today| options.date.clone().unwrap_or(today));
        let (reads_token_types, end_tokens) = (model.reads_token_types(), model.end_tokens());
        Self { tokenizer, vocabulary, reads_token_types, end_tokens, format, append_eos, end_rows, columns, pack, date }
    }

    /// The date is left out: a store has its own, and only if it was used.
    pub fn mixed_into(&self, key: Key) -> Result<Key> {
        let Self {
            tokenizer,
            vocabulary,
            reads_token_types,
            end_tokens,
            format,
            append_eos,
            end_rows,
            columns,
            pack,
            date: _,
        } = self;
        let ends = (end_tokens, append_eos, end_rows);
        let settings = (env!("CARGO_PKG_VERSION"), vocabulary, reads_token_types, ends, format, columns, pack);
        Ok(key.with(STORE_VERSION).with(tokenizer.fingerprint()?).with_text(&format!("{settings:?}")))
    }

    /// The token that each text must end with.
    pub(super) fn end_of_text(&self) -> Result<Option<u32>> {
        let none = || Error::Invalid("the model has no end token to append: give its config an eos_token_id".into());
        (self.append_eos || self.pack.is_some()).then(|| self.end_tokens.first().copied().ok_or_else(none)).transpose()
    }

    /// The token that each `text` row must end with.
    pub(super) fn end_of_row(&self) -> Result<Option<u32>> {
        Ok(self.end_of_text()?.or(self.end_tokens.first().copied().filter(|_| self.end_rows)))
    }

    pub(super) fn check_tokens(&self, tokens: &[u32]) -> Result<(), String> {
        match tokens.iter().find(|&&token| token as usize >= self.vocabulary) {
            Some(&token) => Err(self.beyond_vocabulary("token", token.into())),
            None => Ok(()),
        }
    }

    pub(super) fn beyond_vocabulary(&self, what: &str, value: i64) -> String {
        format!("the {what} {value} is beyond the model's vocabulary of {}", self.vocabulary)
    }
}
