//! One row of JSON as documents of tokens.

use serde_json::{Value, json};

use super::keys::{self, Tokenized, UnreadLabels};
use super::record::Record;
use super::{Rules, encode, pairs};
use crate::IGNORED;
use crate::dataset::batch::Document;
use crate::tokenizer::Chat;

/// One document, or several if the row is packed or its turns have prompts of their own.
#[derive(Default)]
pub(super) struct Row {
    pub documents: Vec<Document>,
    pub unread_labels: UnreadLabels,
    /// For a preference pair, whose answers are its two documents: the tokens before them.
    pub prompt: Option<usize>,
    /// Whether it went through the chat template.
    pub is_chat: bool,
    /// The tokens at which it teaches the model to stop.
    pub stops: Vec<u32>,
    /// For each column that is named, whether the row has it.
    pub has_columns: Vec<bool>,
}

impl Row {
    pub fn read(json: &str, rules: &Rules) -> Result<Self, String> {
        Record::with(json, &rules.columns, |record| {
            let mut row = Self { has_columns: record.has_columns.clone(), ..Self::default() };
            match record.whole_numbers("input_ids")? {
                Some(tokens) => row.take_tokens(record, tokens, rules)?,
                None if pairs::is_pair(record) => pairs::read(&mut row, record, rules)?,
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
        let end = if rules.pack.is_some() { rules.end_of_text().map_err(|error| error.to_string())? } else { None };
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
        let has = |key: &str| record.raw(key).is_some();
        let has_completion = has("prompt") && has("completion");
        let conversation = keys::CONVERSATIONS.into_iter().find(|key| has(key));
        let answer = keys::ANSWERS.into_iter().filter(|key| has(key) && has("instruction"));
        let answer = answer.min_by_key(|key| record.filled(key).is_none());
        let is_chat = (has_completion && record.has_list("prompt"))
            || (!has_completion && (conversation.is_some() || answer.is_some()));
        if has_completion || is_chat {
            refuse_bad_answer(record, has_completion)?;
        }
        if has("text") && ((has_completion && !is_chat) || (is_chat && !rules.tokenizer.has_chat_template())) {
            return Err(format!(
                "it has text, which is all scored, beside {}, of which only the answers are. Choose with --columns \
                 text=text, or {}",
                if is_chat { "a conversation" } else { "a prompt and a completion" },
                if is_chat { "give the model a --chat-template" } else { "--columns text=" }
            ));
        }
        if has_completion && !is_chat {
            refuse_beside_strings(record, "instruction=prompt,output=completion")?;
        }
        match (conversation, answer) {
            _ if record.has_kind => {}
            _ if has_completion && is_chat => {}
            _ if has_completion => refuse_unread(
                record,
                &["prompt", "completion"],
                &["instruction", "input", "context", "history", "reasoning"],
            )?,
            (Some(key), _) => refuse_unread(record, &[key], &["completion", "output", "response", "chosen"])?,
            (None, Some(key)) => refuse_unread(record, &[key], &["completion", "output", "response", "reasoning"])?,
            (None, None) if has("text") => refuse_unread(record, &["text"], &["completion", "output", "response"])?,
            (None, None) => {}
        }
        match (conversation, answer) {
            _ if has_completion && is_chat => self.chat(
                record,
                "prompt",
                (record.raw("prompt").unwrap_or_default(), record.raw("completion")),
                rules,
            )?,
            _ if has_completion => {
                let [prompt, completion] = ["prompt", "completion"].map(|key| record.string(key));
                let (completion, end) = (completion?.unwrap_or_default(), rules.end_tokens.first().copied());
                let document = encode::completion(rules.tokenizer, prompt?.unwrap_or_default(), &completion, end);
                self.documents.push(document.map_err(|error| error.to_string())?);
                self.stops.extend(end);
            }
            (Some(key), _) => self.chat(record, key, (record.raw(key).unwrap_or_default(), None), rules)?,
            (None, Some(key)) => {
                self.chat(record, "instruction", (&Value::from(exchanges(record, key)?).to_string(), None), rules)?
            }
            (None, None) => {
                let text = record.string("text")?.ok_or_else(|| format!("{} {}", record.excerpt(), keys::NO_KIND))?;
                self.documents.push(encode::text(rules.tokenizer, text).map_err(|error| error.to_string())?);
            }
        }
        keys::refuse_beside_text(record)?;
        self.unread_labels.note(record, self.documents[0].tokens.len())?;
        self.documents.iter().try_for_each(|document| rules.check_tokens(&document.tokens))?;
        if let [Document { tokens, labels: None }] = &mut self.documents[..] {
            let end = rules.end_of_row().map_err(|error| error.to_string())?;
            tokens.extend(end.filter(|end| tokens.last() != Some(end)));
            self.stops.extend(end);
        }
        Ok(())
    }

    /// Adds the documents of some messages, and of any completion of them.
    pub fn chat(
        &mut self,
        record: &Record,
        key: &str,
        (messages, completion): (&str, Option<&str>),
        rules: &Rules,
    ) -> Result<(), String> {
        let (tokenizer, tools) = (rules.tokenizer, |key| Some((key, record.raw(key)?)));
        let chat = Chat {
            key,
            messages,
            completion,
            system: record.raw("system").or(record.raw("system_prompt")),
            tools: tools("tools").or(tools("functions")),
            variables: record.raw("chat_template_kwargs"),
            date: rules.date.as_deref(),
            end: rules.end_tokens.first().and_then(|&token| tokenizer.text_of_added(token)),
        };
        let rendered = tokenizer.render_chat(&chat).map_err(|error| error.to_string())?;
        let documents = rendered.documents.into_iter().map(|scored| encode::scored(tokenizer, scored));
        self.documents.extend(documents.collect::<Result<Vec<_>, _>>().map_err(|error| error.to_string())?);
        self.stops.extend(rendered.closers.iter().filter_map(|closer| tokenizer.token_of(closer)));
        self.is_chat = true;
        Ok(())
    }
}

/// Refuses what only a conversation can hold. These `columns` would make one.
pub(super) fn refuse_beside_strings(record: &Record, columns: &str) -> Result<(), String> {
    let lost = ["system", "system_prompt", "tools", "functions"].into_iter().find(|key| record.filled(key).is_some());
    lost.map_or(Ok(()), |key| {
        Err(format!(
            "{key} needs a conversation, and would be lost. Add --columns {columns} to make one, or --columns {key}="
        ))
    })
}

/// Files for KTO mark the answers that a model should avoid.
fn refuse_bad_answer(record: &Record, has_completion: bool) -> Result<(), String> {
    let is_bad = |key: &&str| {
        record
            .filled(key)
            .is_some_and(|mark| mark.eq_ignore_ascii_case("false") || (has_completion && mark.parse() == Ok(0.0)))
    };
    ["label", "kto_tag"].into_iter().find(is_bad).map_or(Ok(()), |key| {
        Err(format!(
            "{key} marks its completion as a bad one, which would be learned: remove such rows, or add --columns {key}= \
             if it means something else"
        ))
    })
}

/// Refuses a row of which `read` would train, if one of the `others` has text that those lack.
pub(super) fn refuse_unread(record: &Record, read: &[&str], others: &[&str]) -> Result<(), String> {
    let is_read = |text: &str| read.iter().any(|key| record.filled(key).is_some_and(|own| own.contains(text)));
    others.iter().find(|key| record.filled(key).is_some_and(|text| !is_read(text))).map_or(Ok(()), |key| {
        Err(format!(
            "{key} would be lost beside {}. Say which is which, as in --columns prompt=question,completion=answer, or \
             add --columns {key}=",
            read.join(" and ")
        ))
    })
}

/// The messages of a row in Alpaca's form: its `history`, its instruction with any input, and its `answer`.
pub(super) fn exchanges(record: &Record, answer: &str) -> Result<Vec<Value>, String> {
    let history = record.value("history")?.map_or(Ok(Vec::new()), serde_json::from_value::<Vec<[String; 2]>>);
    let mut all = history.map_err(|_| "history must be a list of pairs of strings: a question and its answer")?;
    let parts = ["instruction"].iter().chain(&keys::INPUTS).map(|key| record.string(key));
    let parts: Vec<_> =
        parts.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().filter(|part| !part.is_empty()).collect();
    all.push([parts.join("\n"), record.string(answer)?.unwrap_or_default()]);
    let turns = all.into_iter().flat_map(|pair| ["user", "assistant"].into_iter().zip(pair));
    Ok(turns.map(|(role, content)| json!({ "role": role, "content": content })).collect())
}
