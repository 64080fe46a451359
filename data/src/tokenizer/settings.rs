//! A tokenizer's settings, merged from a folder's files as transformers merges them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use tokenizers::AddedToken;

use crate::text_file::{is_present, parse_object, read_text};
use crate::{Error, Result};

const CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const ADDED_TOKENS: &str = "added_tokens.json";
/// The files of a folder that hold them.
pub const SETTINGS_FILES: [&str; 3] = [CONFIG, SPECIAL_TOKENS, ADDED_TOKENS];

/// The special tokens that any tokenizer may name, in the order in which new ones get their ids.
pub(super) const NAMED: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const EXTRA: &str = "extra_special_tokens";
const ADDITIONAL: &str = "additional_special_tokens";

pub(super) struct Settings {
    pub path: PathBuf,
    pub entries: Map<String, Value>,
    /// Tokens that are matched whole before the model runs, by the ids that the files give them.
    added: BTreeMap<u64, Value>,
}

pub(super) fn read_if_present(path: &Path) -> Result<Option<Map<String, Value>>> {
    is_present(path).then(|| parse_object(&read_text(path)?, path)).transpose()
}

/// The text of a token that is given as a string, or as an object with its flags.
fn content(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token["content"].as_str())
}

impl Settings {
    /// `file` is the folder's `tokenizer.json`.
    pub fn read(folder: &Path, file: Option<&Map<String, Value>>) -> Result<Self> {
        let path = folder.join(CONFIG);
        let mut settings = Self { entries: read_if_present(&path)?.unwrap_or_default(), path, added: BTreeMap::new() };
        let entries = &mut settings.entries;
        if file.is_some() {
            // Its post-processor decides instead.
            entries.retain(|key, _| key != "add_bos_token" && key != "add_eos_token");
        }
        let is_empty =
            |value: &Value| value.as_array().is_none_or(Vec::is_empty) && value.as_object().is_none_or(Map::is_empty);
        if entries.get(EXTRA).is_none_or(is_empty) && entries.contains_key(ADDITIONAL) {
            let additional = entries.remove(ADDITIONAL).unwrap_or_default();
            entries.insert(EXTRA.into(), additional);
        }
        settings.spread_named_extras();
        match settings.entries.remove("added_tokens_decoder") {
            Some(Value::Object(tokens)) => {
                for (id, token) in tokens {
                    let id =
                        id.parse().map_err(|_| settings.error(format!("added_tokens_decoder has the id {id:?}")))?;
                    settings.added.insert(id, token);
                }
            }
            Some(other) => {
                return Err(settings.error(format!("added_tokens_decoder is {other}, but must be an object")));
            }
            None => settings.read_older_files(folder, file)?,
        }
        Ok(settings)
    }

    /// Extra tokens that are given by name count as named ones.
    fn spread_named_extras(&mut self) {
        if self.entries.get(EXTRA).is_some_and(Value::is_object)
            && let Some(Value::Object(named)) = self.entries.remove(EXTRA)
        {
            let key = |name: String| if name.ends_with("_token") { name } else { name + "_token" };
            self.entries.extend(named.into_iter().map(|(name, token)| (key(name), token)));
        }
    }

    /// Where tokens were listed before `added_tokens_decoder`.
    fn read_older_files(&mut self, folder: &Path, file: Option<&Map<String, Value>>) -> Result<()> {
        let special = |mut token: Value| {
            token.as_object_mut().map(|flags| flags.insert("special".into(), true.into()));
            token
        };
        for (key, value) in read_if_present(&folder.join(SPECIAL_TOKENS))?.unwrap_or_default() {
            let value = match value {
                Value::Array(more) if key == EXTRA => {
                    self.list(EXTRA).iter().cloned().chain(more.into_iter().map(special)).collect()
                }
                value if key == EXTRA => value,
                value => special(value),
            };
            self.entries.insert(key, value);
        }
        self.spread_named_extras();

        let path = folder.join(ADDED_TOKENS);
        for (text, id) in read_if_present(&path)?.unwrap_or_default() {
            let id = id.as_u64().ok_or_else(|| Error::file(&path, format!("the id of {text:?} is {id}")))?;
            let mut specials = NAMED.iter().filter_map(|&key| self.entries.get(key)).chain(self.list(EXTRA));
            let special = specials.any(|token| content(token) == Some(&text));
            self.added.insert(id, serde_json::json!({ "content": text, "special": special, "normalized": !special }));
        }
        for token in file.and_then(|file| file.get("added_tokens")?.as_array()).into_iter().flatten() {
            self.added.extend(token["id"].as_u64().map(|id| (id, token.clone())));
        }
        Ok(())
    }

    fn list(&self, key: &str) -> &[Value] {
        self.entries.get(key).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    /// Gives a setting its class's default, unless a file has it, even as null.
    pub fn default(&mut self, key: &str, value: impl Into<Value>) {
        self.entries.entry(key).or_insert(value.into());
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        match self.entries.get(key) {
            None | Some(Value::Null) => Ok(None),
            Some(Value::Bool(flag)) => Ok(Some(*flag)),
            Some(other) => Err(self.error(format!("{key} is {other}, but must be true or false"))),
        }
    }

    /// The text of a named token.
    pub fn token(&self, key: &str) -> Option<&str> {
        content(self.entries.get(key)?)
    }

    fn extras(&self) -> &[Value] {
        self.list(if self.entries.contains_key(EXTRA) { EXTRA } else { ADDITIONAL })
    }

    /// The keys of tokens that only some models name, such as `image_token`.
    fn model_specific(&self) -> impl Iterator<Item = &str> {
        let keys = self.entries.keys().map(String::as_str);
        keys.filter(|key| key.ends_with("_token") && !NAMED.contains(key) && self.token(key).is_some())
    }

    fn named(&self) -> impl Iterator<Item = &Value> {
        let keys = NAMED.into_iter().chain(self.model_specific());
        keys.filter_map(|key| self.entries.get(key)).filter(|token| !token.is_null())
    }

    /// The key and the text of each named token.
    pub fn named_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        NAMED.into_iter().chain(self.model_specific()).filter_map(|key| Some((key, self.token(key)?)))
    }

    pub fn special_texts(&self) -> impl Iterator<Item = &str> {
        self.named().chain(self.extras()).filter_map(content)
    }

    /// The tokens to add to `tokenizer`, in order: the listed ones that it lacks or has with other flags, and then the
    /// special ones that are not listed.
    pub fn tokens_to_add(&self, tokenizer: &tokenizers::Tokenizer) -> Result<Vec<AddedToken>> {
        let present = tokenizer.get_added_vocabulary();
        let mut tokens = Vec::new();
        for token in self.added.values() {
            let wanted = self.added_token(token, false)?;
            let id = present.get_vocab().get(&wanted.content);
            if id.and_then(|id| present.get_added_tokens_decoder().get(id)) != Some(&wanted) {
                tokens.push(token);
            }
        }
        let listed: std::collections::HashSet<_> = self.added.values().filter_map(content).collect();
        let is_listed = |text: &str| listed.contains(text) || present.get_vocab().contains_key(text);
        for token in self.named().chain(self.extras()).filter(|token| !content(token).is_some_and(is_listed)) {
            if !tokens.contains(&token) {
                tokens.push(token);
            }
        }
        // Their ids would follow the order of the keys in the file, which a JSON object does not keep.
        let is_new = |text: &&str| !is_listed(text) && tokenizer.token_to_id(text).is_none();
        if let [first, second, ..] =
            self.model_specific().filter_map(|key| self.token(key)).filter(is_new).collect::<Vec<_>>()[..]
        {
            return Err(self.error(format!("it names {first:?} and {second:?}, which have no ids in the vocabulary")));
        }
        let named: Vec<_> = self.named().filter_map(content).collect();
        let is_named = |token: &Value| content(token).is_some_and(|text| named.contains(&text));
        tokens.into_iter().map(|token| self.added_token(token, token.is_string() || is_named(token))).collect()
    }

    fn added_token(&self, token: &Value, is_special: bool) -> Result<AddedToken> {
        let text = content(token).ok_or_else(|| self.error(format!("{token} is not a token")))?;
        let (flag, special) = (|key: &str| token[key] == true, is_special || token["special"] == true);
        let added = AddedToken::from(text, special).normalized(token["normalized"].as_bool().unwrap_or(!special));
        Ok(added.single_word(flag("single_word")).lstrip(flag("lstrip")).rstrip(flag("rstrip")))
    }

    pub fn error(&self, reason: impl ToString) -> Error {
        Error::file(&self.path, reason)
    }
}
