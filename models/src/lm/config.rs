//! Reads a `config.json`, naming the key and the value of anything that cannot be used.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::{Error, Result};
use girandole_data::text_file::{parse_object, read_text};

/// The largest size that a config may give. It keeps products of sizes far from overflow.
const SIZE_LIMIT: u64 = 1 << 24;
const BLOCK_LIMIT: usize = 4096;

/// Whether a key's null means something else than its absence.
pub(super) fn null_is_telling(key: &str) -> bool {
    key.ends_with("_token_id") || ["sliding_window", "num_key_value_heads"].contains(&key)
}

#[derive(Clone)]
pub(super) struct Config {
    pub path: PathBuf,
    pub entries: Map<String, Value>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, &read_text(path)?)
    }

    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        Ok(Self { path: path.into(), entries: parse_object(text, path)? })
    }

    /// The value under the first of `keys`, which are spellings of one setting, that is present and not null.
    pub fn find<'k>(&self, keys: &[&'k str]) -> Option<(&'k str, &Value)> {
        keys.iter().find_map(|&key| Some((key, self.entries.get(key).filter(|value| !value.is_null())?)))
    }

    /// An object within the config, as a config of its own.
    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        let section = self.typed(&[key], "an object", |value| value.as_object().cloned())?;
        Ok(section.map(|entries| Self { path: self.path.clone(), entries }))
    }

    /// The same with the entries of the object `defaults` for the keys that it lacks.
    pub fn or_defaults(&self, defaults: Value) -> Self {
        let mut config = self.clone();
        for (key, default) in defaults.as_object().into_iter().flatten() {
            if config.entries.get(key).is_none_or(|own| own.is_null() && !null_is_telling(key)) {
                config.entries.insert(key.clone(), default.clone());
            }
        }
        config
    }

    fn typed<T>(&self, keys: &[&str], expected: &str, convert: impl Fn(&Value) -> Option<T>) -> Result<Option<T>> {
        let read = |(key, value)| {
            convert(value).ok_or_else(|| self.error(format!("{key} is {value}, but must be {expected}")))
        };
        self.find(keys).map(read).transpose()
    }

    pub fn size(&self, keys: &[&str], default: usize) -> Result<usize> {
        let in_range = |value: &Value| value.as_u64().filter(|size| (1..=SIZE_LIMIT).contains(size));
        let size = self.typed(keys, &format!("a whole number from 1 to {SIZE_LIMIT}"), in_range)?;
        Ok(size.map_or(default, |size| size as usize))
    }

    /// For a key whose null means something else than its absence.
    pub fn size_or_null(&self, key: &str, default: usize) -> Result<Option<usize>> {
        (self.entries.get(key) != Some(&Value::Null)).then(|| self.size(&[key], default)).transpose()
    }

    pub fn blocks(&self, keys: &[&str], default: usize) -> Result<usize> {
        match self.size(keys, default)? {
            blocks if blocks > BLOCK_LIMIT => {
                Err(self.error(format!("it has {blocks} layers, past the limit of {BLOCK_LIMIT}")))
            }
            blocks => Ok(blocks),
        }
    }

    /// The kind of each of these many blocks, if it lists them.
    pub fn layer_types(&self, blocks: usize) -> Result<Option<&[Value]>> {
        let Some((key, types)) = self.find(&["layer_types"]) else { return Ok(None) };
        let types = types.as_array().filter(|types| types.len() == blocks);
        Ok(Some(types.ok_or_else(|| self.error(format!("{key} must be a list of {blocks} types")))?))
    }

    pub fn count(&self, key: &str, default: usize) -> Result<usize> {
        let count = self.typed(&[key], "a whole number of 0 or more", |value| value.as_u64()?.try_into().ok())?;
        Ok(count.unwrap_or(default))
    }

    /// A negative token counts from the end, as in Python.
    pub fn token(&self, key: &str, vocabulary: usize) -> Result<Option<u32>> {
        let size = vocabulary as i64;
        let in_range = |value: &Value| value.as_i64().filter(|token| (-size..size).contains(token));
        let token = self.typed(&[key], &format!("a token of the vocabulary of {vocabulary}"), in_range)?;
        Ok(token.map(|token| token.rem_euclid(size) as u32))
    }

    /// `eos_token_id`, which is one token or a list. It changes no loss, so whatever else it holds is passed over.
    pub fn end_tokens(&self) -> Vec<u32> {
        let value = self.entries.get("eos_token_id").unwrap_or(&Value::Null);
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        values.iter().filter_map(|token| token.as_u64()?.try_into().ok()).collect()
    }

    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        self.typed(&[key], "a number above 0", |value| value.as_f64().filter(|&number| number > 0.0))
    }

    pub fn number(&self, key: &str, default: f64) -> Result<f64> {
        let in_range = |value: &Value| value.as_f64().filter(|&number| number >= 0.0);
        Ok(self.typed(&[key], "a number of 0 or more", in_range)?.unwrap_or(default))
    }

    pub fn probability(&self, key: &str, default: f64) -> Result<f64> {
        let in_range = |value: &Value| value.as_f64().filter(|number| (0.0..1.0).contains(number));
        Ok(self.typed(&[key], "at least 0 and below 1", in_range)?.unwrap_or(default))
    }

    pub fn flag(&self, key: &str, default: bool) -> Result<bool> {
        Ok(self.typed(&[key], "true or false", Value::as_bool)?.unwrap_or(default))
    }

    /// Refuses a setting unless it is absent or has one of the `implemented` values.
    pub fn only(&self, key: &str, implemented: &[Value]) -> Result<()> {
        let is_same =
            |known: &Value, value: &Value| known == value || known.as_f64().is_some_and(|n| Some(n) == value.as_f64());
        match self.find(&[key]) {
            Some((_, value)) if !implemented.iter().any(|known| is_same(known, value)) => {
                Err(self.error(format!("{key} is {value}, which is not implemented")))
            }
            _ => Ok(()),
        }
    }

    pub fn error(&self, reason: impl ToString) -> Error {
        Error::file(&self.path, reason)
    }
}
