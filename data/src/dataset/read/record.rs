//! A row's JSON object. A value is parsed only when it is asked for, so other keys may hold anything.

use std::collections::BTreeMap;

use serde_json::Value;
use serde_json::value::RawValue;

use super::keys::{ANSWERS, MAIN, MOST_NUMBERS};
use crate::dataset::Columns;
use crate::text_file::{excerpt, replace_non_finite};

/// Stands for Python's `NaN` and `Infinity`: it can be skipped, but not read.
const NOT_FINITE: &str = "1e999";

pub(super) struct Record<'a> {
    text: &'a str,
    fields: BTreeMap<String, &'a RawValue>,
    /// For each column that is named, whether it has that.
    pub has_columns: Vec<bool>,
    /// Whether named columns choose its kind.
    pub has_kind: bool,
}

impl Record<'_> {
    /// Calls `take` with the object that `text` holds, its `columns` under their keys.
    pub fn with<T>(
        text: &str,
        columns: &Columns,
        take: impl FnOnce(&Record) -> Result<T, String>,
    ) -> Result<T, String> {
        let json = replace_non_finite(text, |_| NOT_FINITE.into());
        let refuse = |error: serde_json::Error| {
            let cause = match error.line() {
                _ if error.is_data() => String::new(),
                1 => format!(": {error}").replace(" at line 1 column ", " at column "),
                _ => format!(": {error} of the row"),
            };
            format!("expected one JSON object a line, but found {}{cause}", excerpt(text))
        };
        let mut fields: BTreeMap<String, &RawValue> = serde_json::from_str(&json).map_err(refuse)?;
        let found: Vec<_> = columns.named().map(|(key, column)| Some((key, *fields.get(column)?))).collect();
        // Naming one of these columns chooses it over the others.
        let is_named = |keys: &[&str]| found.iter().flatten().any(|(key, _)| keys.contains(key));
        let is_outdone = |key: &str| [&MAIN[..], &ANSWERS].iter().any(|keys| keys.contains(&key) && is_named(keys));
        fields.retain(|key, _| !(columns.hides(key) || is_outdone(key)));
        fields.extend(found.iter().flatten().map(|&(key, value)| (key.into(), value)));
        take(&Record {
            text,
            fields,
            has_kind: is_named(&MAIN),
            has_columns: found.iter().map(Option::is_some).collect(),
        })
    }

    /// The JSON text under a key, unless it is absent or null.
    pub fn raw(&self, key: &str) -> Option<&str> {
        self.fields.get(key).map(|value| value.get()).filter(|&text| text != "null")
    }

    /// The JSON text under a key, without a string's quotes, unless that is empty.
    pub fn filled(&self, key: &str) -> Option<&str> {
        let inner =
            self.raw(key).map(|text| text.strip_prefix('"').and_then(|text| text.strip_suffix('"')).unwrap_or(text));
        inner.map(str::trim).filter(|text| !["", "[]", "{}"].contains(text))
    }

    pub fn has_list(&self, key: &str) -> bool {
        self.raw(key).is_some_and(|text| text.starts_with('['))
    }

    pub fn value(&self, key: &str) -> Result<Option<Value>, String> {
        let parse = |text: &str| {
            if !text.starts_with('"') && text.len() > 2 * MOST_NUMBERS && text.matches(',').count() >= MOST_NUMBERS {
                return Err(format!("{key} is past the limit of {MOST_NUMBERS} entries"));
            }
            serde_json::from_str(text).map_err(|error| match text.starts_with('"') {
                true => format!("{key} is not valid text: {error}"),
                false => format!("{key} has a number that is not finite"),
            })
        };
        self.raw(key).map(parse).transpose()
    }

    pub fn string(&self, key: &str) -> Result<Option<String>, String> {
        match self.value(key)? {
            Some(Value::String(text)) => Ok(Some(text)),
            // Data frames take an answer of digits for a number.
            Some(Value::Number(_)) if key != "text" => Ok(self.raw(key).map(String::from)),
            Some(other) => Err(format!("{key} is {}, but must be a string", excerpt(&other.to_string()))),
            None => Ok(None),
        }
    }

    /// Accepts `3.0` for 3, since data frames write whole numbers that way, and in a mask true and false.
    pub fn whole_numbers(&self, key: &str) -> Result<Option<Vec<i64>>, String> {
        let Some(value) = self.value(key)? else { return Ok(None) };
        let refuse =
            |value: &Value| format!("{key} must be a list of whole numbers, but has {}", excerpt(&value.to_string()));
        let whole = |item: &Value| {
            let float = item.as_f64().filter(|x| x.fract() == 0.0 && x.abs() < 1e15).map(|x| x as i64);
            item.as_i64().or(float).or(item.as_bool().filter(|_| key.contains("mask")).map(i64::from))
        };
        let items = value.as_array().ok_or_else(|| refuse(&value))?;
        items.iter().map(|item| whole(item).ok_or_else(|| refuse(item))).collect::<Result<_, _>>().map(Some)
    }

    pub fn excerpt(&self) -> String {
        excerpt(self.text)
    }
}
