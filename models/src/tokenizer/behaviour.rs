//! Tells whether a folder's settings make its tokenizer differ from its `tokenizer.json`, which is all that version 0.1
//! read. A checkpoint of that version may then be resumed on other tokens than it saw.

use std::collections::BTreeSet;

use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::Around;

/// All that decides a tokenizer's tokens, beside its vocabulary.
#[derive(PartialEq)]
pub(super) struct Behaviour {
    /// The settings of the model, the normalizer and the pre-tokenizer.
    parts: [Value; 3],
    /// Each added token's text, and its flags.
    added: BTreeSet<(String, [bool; 4])>,
    around: Around,
    splits_special_tokens: bool,
}

impl Behaviour {
    /// Of the contents of a `tokenizer.json`.
    pub fn of(file: &Map<String, Value>) -> Self {
        let mut parts =
            ["model", "normalizer", "pre_tokenizer"].map(|key| file.get(key).map_or(Value::Null, in_effect));
        // Old files leave it out.
        parts[0].as_object_mut().map(|model| model.remove("type"));
        let part = |key: &str| file.get(key).cloned().unwrap_or_default();
        let added: Vec<AddedToken> = serde_json::from_value(part("added_tokens")).unwrap_or_default();
        let around = Around::of(serde_json::from_value(part("post_processor")).ok().as_ref()).unwrap_or_default();
        Self { added: flags(added, &parts[1]), parts, around, splits_special_tokens: false }
    }

    /// With what was set after the tokenizer was built from the file.
    pub fn completed(mut self, tokenizer: &tokenizers::Tokenizer, around: &Around) -> Self {
        self.parts[0].as_object_mut().map(|model| model.remove("dropout"));
        Self {
            added: flags(tokenizer.get_added_tokens_decoder().into_values(), &self.parts[1]),
            around: around.clone(),
            splits_special_tokens: tokenizer.get_encode_special_tokens(),
            parts: self.parts,
        }
    }
}

fn flags(tokens: impl IntoIterator<Item = AddedToken>, normalizer: &Value) -> BTreeSet<(String, [bool; 4])> {
    let flags = |t: AddedToken| (t.content, [t.single_word, t.lstrip, t.rstrip, t.normalized && !normalizer.is_null()]);
    tokens.into_iter().map(flags).collect()
}

/// A part's settings, without those that are off, are the default, or change no token.
fn in_effect(part: &Value) -> Value {
    let is_idle = |key: &str, value: &Value| match key {
        "vocab" | "merges" | "trim_offsets" => true,
        "use_regex" => value == true,
        _ => value.is_null() || value == false || value == "",
    };
    match part {
        Value::Object(entries) => {
            let entries = entries.iter().filter(|(key, value)| !is_idle(key, value));
            entries.map(|(key, value)| (key.clone(), in_effect(value))).collect()
        }
        Value::Array(items) => items.iter().map(in_effect).collect(),
        other => other.clone(),
    }
}
