//! The JSON objects of a data file. A value is parsed only when it is asked for, so other keys may hold anything.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;
use serde_json::value::RawValue;

use crate::source::replace_non_finite;
use crate::{Error, Result};

/// Stands for Python's `NaN` and `Infinity`: it can be skipped, but not read.
const NOT_FINITE: &str = "1e999";

pub(super) struct Record<'a> {
    text: &'a str,
    fields: BTreeMap<String, &'a RawValue>,
}

/// Gives `take` each object of JSON Lines, or of one array. Its errors get the object's line.
pub(super) fn for_each(text: &str, path: &Path, mut take: impl FnMut(&Record) -> Result<(), String>) -> Result<()> {
    let mut take_text = |text: &str, line: usize| {
        let json = replace_non_finite(text, |_| NOT_FINITE.into());
        let refuse = |error: serde_json::Error| {
            let cause = error.to_string().replace(" at line 1 column ", " at column ");
            let cause = if error.is_data() { String::new() } else { format!(": {cause}") };
            format!("expected one JSON object a line, but found {}{cause}", excerpt(text))
        };
        let record = serde_json::from_str(&json).map(|fields| Record { text, fields }).map_err(refuse);
        record.and_then(|record| take(&record)).map_err(|reason| Error::line(path, line, reason))
    };
    let after_bracket = text.trim_start().strip_prefix('[').map(str::trim_start);
    if after_bracket.is_some_and(|rest| rest.starts_with(['{', ']'])) {
        let json = replace_non_finite(text, |_| NOT_FINITE.into());
        let items: Vec<&RawValue> = serde_json::from_str(&json)
            .map_err(|error| Error::line(path, error.line(), format!("expected one JSON array of rows: {error}")))?;
        let (mut counted, mut line) = (0, 1);
        return items.iter().try_for_each(|item| {
            let start = item.get().as_ptr().addr() - json.as_ptr().addr();
            line += json[std::mem::replace(&mut counted, start)..start].matches('\n').count();
            take_text(item.get(), line)
        });
    }
    // Files joined end to end have a byte order mark at each seam.
    let lines = text.lines().map(|line| line.trim_start_matches('\u{feff}'));
    lines.zip(1..).filter(|(line, _)| !line.trim().is_empty()).try_for_each(|(line, number)| take_text(line, number))
}

impl Record<'_> {
    /// The JSON text under a key, unless it is absent or null.
    pub fn raw(&self, key: &str) -> Option<&str> {
        self.fields.get(key).map(|value| value.get()).filter(|&text| text != "null")
    }

    pub fn has_list(&self, key: &str) -> bool {
        self.raw(key).is_some_and(|text| text.starts_with('['))
    }

    pub fn value(&self, key: &str) -> Result<Option<Value>, String> {
        let parse = |text: &str| {
            serde_json::from_str(text).map_err(|error| match text.starts_with('"') {
                true => format!("{key} is not valid text: {error}"),
                false => format!("{key} has a number that is not finite"),
            })
        };
        self.raw(key).map(parse).transpose()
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

/// The start of a user's text, safe to print.
pub(super) fn excerpt(text: &str) -> String {
    let start: String = text.chars().take(60).map(|c| if c.is_control() { ' ' } else { c }).collect();
    format!("`{start}{}`", if text.chars().nth(60).is_some() { "..." } else { "" })
}
