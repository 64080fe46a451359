//! transformers' `tojson`, which is Python's `json.dumps`. Its spacing, order of keys and numbers end up in tokens.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, State, Value};

use super::engine::invalid;

/// A namespace can hold itself.
const DEEPEST: usize = 200;

struct Style {
    ensure_ascii: bool,
    indent: Option<String>,
    /// After an item, and after a key.
    separators: [String; 2],
    sort_keys: bool,
}

pub(super) fn tojson(state: &State, value: &Value, ascii: Option<Value>, named: Kwargs) -> Result<String, Error> {
    let argument = |key: &str| Ok::<_, Error>(named.get::<Option<Value>>(key)?.filter(|value| !value.is_none()));
    let indent = argument("indent")?.map(|indent| match indent.as_i64() {
        Some(spaces) => " ".repeat(spaces.clamp(0, 256) as usize),
        None => indent.to_string(),
    });
    let separators = match argument("separators")? {
        Some(pair) => [pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()],
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let ensure_ascii = argument("ensure_ascii")?.or(ascii).is_some_and(|value| value.is_true());
    let sort_keys = argument("sort_keys")?.is_some_and(|value| value.is_true());
    named.assert_all_used()?;
    let mut text = String::new();
    Style { ensure_ascii, indent, separators, sort_keys }.write(Some(state), value, 0, &mut text)?;
    Ok(text)
}

/// As `tojson` with no arguments.
pub(super) fn dumps(value: &Value) -> Result<String, String> {
    let (separators, mut text) = ([", ", ": "].map(String::from), String::new());
    let style = Style { ensure_ascii: false, indent: None, separators, sort_keys: false };
    style.write(None, value, 0, &mut text).map(|()| text).map_err(|error| error.to_string())
}

impl Style {
    fn write(&self, state: Option<&State>, value: &Value, depth: usize, text: &mut String) -> Result<(), Error> {
        let line_break =
            |depth: usize| self.indent.as_ref().map(|indent| format!("\n{}", indent.repeat(depth))).unwrap_or_default();
        let is_map = match value.kind() {
            ValueKind::Map | ValueKind::Seq | ValueKind::Iterable if depth < DEEPEST => value.kind() == ValueKind::Map,
            _ => return self.scalar(value).and_then(|scalar| push(state, text, &scalar)),
        };
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        text.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            push(state, text, if index > 0 { &self.separators[0] } else { "" })?;
            push(state, text, &line_break(depth + 1))?;
            if is_map {
                let key = item.as_str().map_or_else(|| self.scalar(item), |key| Ok(key.into()))?;
                push(state, text, &(self.string(&key) + &self.separators[1]))?;
                self.write(state, &value.get_item(item)?, depth + 1, text)?;
            } else {
                self.write(state, item, depth + 1, text)?;
            }
        }
        text.extend((!items.is_empty()).then(|| line_break(depth)));
        text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn scalar(&self, value: &Value) -> Result<String, Error> {
        Ok(match value.kind() {
            ValueKind::None => "null".into(),
            ValueKind::Bool => value.is_true().to_string(),
            ValueKind::Number if value.is_integer() => value.to_string(),
            ValueKind::Number => float(value.clone().try_into()?),
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            kind => return Err(invalid(format!("tojson cannot write this value, which is {kind}"))),
        })
    }

    fn string(&self, text: &str) -> String {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        let escape = |unit: u16| if unit < 0x7f { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
        quoted.encode_utf16().map(escape).collect()
    }
}

fn push(state: Option<&State>, text: &mut String, more: &str) -> Result<(), Error> {
    state.map_or(Ok(()), |state| state.consume_fuel(1 + more.len() as u64 / 64))?;
    text.push_str(more);
    Ok(())
}

/// Rust's `Debug` turns to an exponent where Python does, but writes it with no padding and no plus.
fn float(number: f64) -> String {
    let text = format!("{number:?}").replace("inf", "Infinity");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
