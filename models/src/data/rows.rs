//! Rows of JSON as documents of tokens.

use std::ops::Range;
use std::path::Path;

use serde_json::Value;

use super::batch::Document;
use super::beyond_vocabulary;
use super::keys::{self, Tokenized, UnreadLabels};
use super::record::{self, Record, excerpt};
use super::released::Correction;
use crate::layers::IGNORED;
use crate::{Error, Result, Tokenizer};

/// A file's rows. Each is one document, or several if it is packed.
#[derive(Default)]
pub(super) struct Rows {
    documents: Vec<Document>,
    /// For each row, where its documents end.
    ends: Vec<usize>,
    /// How many rows had a document that was too long.
    pub cut: usize,
    pub correction: Option<Correction>,
}

pub(super) struct Reader<'a> {
    pub tokenizer: &'a Tokenizer,
    pub vocabulary: usize,
    pub reads_token_types: bool,
    /// The most tokens in a document.
    pub longest: usize,
    /// The token that each `text` must end with.
    pub end: Option<u32>,
}

impl Rows {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn get(&self, row: usize) -> &[Document] {
        &self.documents[row.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[row]]
    }
}

impl Reader<'_> {
    pub fn read(&self, text: &str, path: &Path) -> Result<Rows> {
        let (mut rows, mut unread) = (Rows::default(), UnreadLabels::default());
        record::for_each(text, path, |record| self.read_row(record, &mut rows, &mut unread))?;
        unread.refuse().map_err(|reason| Error::file(path, reason))?;
        Ok(rows)
    }

    fn read_row(&self, record: &Record, rows: &mut Rows, unread: &mut UnreadLabels) -> Result<(), String> {
        let Tokenized { tokens, labels, mut documents, is_masked } = match record.whole_numbers("input_ids")? {
            Some(tokens) => {
                unread.note(record, tokens.len())?;
                keys::read(record, tokens)?
            }
            None => self.tokenize(record, rows, unread)?,
        };
        keys::refuse_unimplemented(record, self.reads_token_types)?;
        let is_token = |token: &i64| (0..self.vocabulary as i64).contains(token);
        if let Some(&token) = tokens.iter().find(|token| !is_token(token)) {
            return Err(beyond_vocabulary("token", token, self.vocabulary));
        }
        if let Some(&label) = labels.iter().flatten().find(|&label| !is_token(label) && *label != IGNORED) {
            return Err(format!("{}, and is not {IGNORED}", beyond_vocabulary("label", label, self.vocabulary)));
        }

        if is_masked {
            rows.correction = Some(Correction::certain("it ignored masks such as completion_mask"));
        }
        if documents.iter().any(|document| document.len() < tokens.len()) {
            rows.correction = Some(Correction::certain("it took the documents of a packed row for one"));
        }
        if documents.is_empty() {
            documents.push(0..0);
        }
        rows.cut += usize::from(documents.iter().any(|document| document.len() > self.longest));
        for Range { start, end } in documents {
            let kept = start..end.min(start + self.longest);
            rows.documents.push(Document {
                tokens: tokens[kept.clone()].iter().map(|&token| token as u32).collect(),
                labels: labels.as_ref().map(|labels| labels[kept].iter().map(|&label| label as i32).collect()),
            });
        }
        rows.ends.push(rows.documents.len());
        Ok(())
    }

    fn tokenize(&self, record: &Record, rows: &mut Rows, unread: &mut UnreadLabels) -> Result<Tokenized, String> {
        let text = match record.value("text")? {
            Some(Value::String(text)) => text,
            Some(other) => return Err(format!("text is {}, but must be a string", excerpt(&other.to_string()))),
            None => return Err(format!("{} has neither text nor input_ids", record.excerpt())),
        };
        let (mut tokens, had_double) =
            self.tokenizer.encode_noting_doubles(&text).map_err(|error| error.to_string())?;
        keys::refuse_beside_text(record)?;
        unread.note(record, tokens.len())?;
        rows.correction = match had_double {
            true => Some(Correction::certain("it added a start or end token that the text had already")),
            false => rows.correction.or(Correction::of_tokenizer(self.tokenizer)),
        };
        tokens.extend(self.end.filter(|end| tokens.last() != Some(end)));
        let documents = std::iter::once(0..tokens.len()).collect();
        Ok(Tokenized { tokens: tokens.into_iter().map(i64::from).collect(), labels: None, documents, is_masked: false })
    }
}
