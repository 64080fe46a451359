//! One row of JSON as documents of tokens.

use std::path::Path;

use super::keys::{self, Tokenized, UnreadLabels};
use super::record::Record;
use super::{Rules, Text, windows};
use crate::IGNORED;
use crate::dataset::batch::Document;
use crate::tokenizer::{Chat, Flagged};

/// A `text` of more bytes than this is tokenized in windows, to save memory.
const LONG_TEXT: usize = 1 << 18;

/// One document, or several if the row is packed.
#[derive(Default)]
pub(super) struct Row {
    pub documents: Vec<Document>,
    pub unread_labels: UnreadLabels,
    /// Whether it went through the chat template.
    pub is_chat: bool,
    /// Whether its `text` was read in place of a conversation that it also has.
    pub has_unread_chat: bool,
}

impl Row {
    pub fn read(json: &str, rules: &Rules) -> Result<Self, String> {
        Record::with(json, |record| {
            let mut row = Self::default();
            match record.whole_numbers("input_ids")? {
                Some(tokens) => row.take_tokens(record, tokens, rules)?,
                None => row.tokenize(record, rules)?,
            }
            keys::refuse_unimplemented(record, rules.reads_token_types)?;
            Ok(row)
        })
    }

    fn take_tokens(&mut self, record: &Record, tokens: Vec<i64>, rules: &Rules) -> Result<(), String> {
        self.unread_labels.note(record, tokens.len())?;
        let Tokenized { tokens, labels, mut documents } = keys::read(record, tokens)?;
        let is_token = |token: &i64| (0..rules.vocabulary as i64).contains(token);
        if let Some(&token) = tokens.iter().find(|token| !is_token(token)) {
            return Err(rules.beyond_vocabulary("token", token));
        }
        if let Some(&label) = labels.iter().flatten().find(|&label| !is_token(label) && *label != IGNORED) {
            return Err(format!("{}, and is not {IGNORED}", rules.beyond_vocabulary("label", label)));
        }
        if documents.is_empty() {
            documents.push(0..0);
        }
        let end = if rules.pack { rules.end_of_text().map_err(|error| error.to_string())? } else { None };
        for part in documents {
            let mut document = Document {
                tokens: tokens[part.clone()].iter().map(|&token| token as u32).collect(),
                labels: labels.as_ref().map(|labels| labels[part].iter().map(|&label| label as i32).collect()),
            };
            if let Some(end) = end
                && document.tokens.last().is_some_and(|last| !rules.end_tokens.contains(last))
            {
                // It is scored if the token before it is.
                let label =
                    if document.label(document.tokens.len() - 1) == IGNORED { IGNORED as i32 } else { end as i32 };
                document.tokens.push(end);
                document.labels.iter_mut().for_each(|labels| labels.push(label));
            }
            self.documents.push(document);
        }
        Ok(())
    }

    fn tokenize(&mut self, record: &Record, rules: &Rules) -> Result<(), String> {
        let has_pair = record.raw("prompt").is_some() && record.raw("completion").is_some();
        let conversation = ["messages", "conversations"].into_iter().find(|key| record.raw(key).is_some());
        if has_pair && record.raw("label") == Some("false") {
            return Err("label marks its completion as a bad one, which would be learned: remove such rows".into());
        }
        let document = match (record.string("text")?, has_pair, conversation) {
            (Some(text), false, _) => {
                self.has_unread_chat = conversation.is_some();
                Self::text(text, rules)
            }
            (Some(_), true, _) => {
                return Err("it has text, which is all scored, beside a prompt and a completion, of which only the \
                            completion is: remove one of the two"
                    .into());
            }
            (None, true, _) if record.has_list("prompt") => self.chat(record, "prompt", rules),
            (None, true, _) => {
                let (prompt, completion) = (record.string("prompt")?, record.string("completion")?);
                let (prompt, completion) = (prompt.unwrap_or_default(), completion.unwrap_or_default());
                rules.tokenizer.encode_completion(&prompt, &completion, rules.end_tokens.first().copied()).map(labelled)
            }
            (None, false, Some(key)) => self.chat(record, key, rules),
            (None, false, None) => {
                let row = record.excerpt();
                return Err(format!(
                    "{row} has neither text nor input_ids, nor messages, nor a prompt and a completion: rename its keys"
                ));
            }
        };
        let mut document = document.map_err(|error| error.to_string())?;
        keys::refuse_beside_text(record)?;
        self.unread_labels.note(record, document.tokens.len())?;
        rules.check_tokens(&document.tokens)?;
        if document.labels.is_none() {
            let end = rules.end_of_row().map_err(|error| error.to_string())?;
            document.tokens.extend(end.filter(|end| document.tokens.last() != Some(end)));
        }
        self.documents.push(document);
        Ok(())
    }

    fn text(text: String, rules: &Rules) -> crate::Result<Document> {
        let (tokenizer, mut tokens) = (rules.tokenizer, Vec::new());
        let collect = |run: &[(u32, usize)], _: &Text| {
            tokens.extend(run.iter().map(|&(token, _)| token));
            Ok(())
        };
        let is_long = text.len() > LONG_TEXT && !tokenizer.is_bytes();
        if !is_long || windows::encode(tokenizer, &mut Text::whole(text.clone(), Path::new("")), collect).is_err() {
            tokens = tokenizer.encode_part(&text)?;
        }
        let tokens = tokenizer.surround(tokens);
        Ok(Document { tokens, labels: None })
    }

    fn chat(&mut self, record: &Record, key: &str, rules: &Rules) -> crate::Result<Document> {
        self.is_chat = true;
        let chat = Chat {
            key,
            messages: record.raw(key).unwrap_or_default(),
            completion: record.raw("completion").filter(|_| key == "prompt"),
            system: record.raw("system"),
            tools: record.raw("tools"),
            variables: record.raw("chat_template_kwargs"),
            date: rules.date.as_deref(),
        };
        rules.tokenizer.encode_chat(&chat).map(labelled)
    }
}

fn labelled(tokens: Vec<Flagged>) -> Document {
    let labels = tokens.iter().map(|&(token, is_scored)| if is_scored { token as i32 } else { IGNORED as i32 });
    Document { labels: Some(labels.collect()), tokens: tokens.into_iter().map(|(token, _)| token).collect() }
}
