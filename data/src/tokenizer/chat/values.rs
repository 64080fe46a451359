//! The values of a template, whose objects keep the order of their keys.

use minijinja::Value;
use minijinja::value::ValueKind;

use crate::text_file::excerpt;

pub(super) fn parse(key: &str, json: &str) -> Result<Value, String> {
    serde_json::from_str(json).map_err(|error| format!("{key} cannot be read: {error}"))
}

/// A table keeps values that have no common shape as strings of JSON.
pub(super) fn unquoted(value: Value) -> Value {
    let json = value.as_str().filter(|text| text.trim_start().starts_with(['[', '{']));
    json.and_then(|json| serde_json::from_str(json).ok()).unwrap_or(value)
}

/// The items of a list of objects, any of which may be a string of JSON. A blank string has none.
pub(super) fn objects(key: &str, list: Value) -> Result<Vec<Value>, String> {
    let list = unquoted(list);
    let items: Vec<_> = match list.kind() {
        ValueKind::Seq => items(&list).map(unquoted).collect(),
        ValueKind::String if !list.is_true() => Vec::new(),
        _ => return Err(wrong_type(key, &list, "a list of objects")),
    };
    match items.iter().find(|item| item.kind() != ValueKind::Map) {
        Some(item) => Err(wrong_type(&format!("an item of {key}"), item, "an object")),
        None => Ok(items),
    }
}

pub(super) fn wrong_type(what: &str, value: &Value, expected: &str) -> String {
    format!("{what} is {}, but must be {expected}", excerpt(&value.to_string()))
}

/// The value under a key, unless it is absent or null.
pub(super) fn get(object: &Value, key: &str) -> Option<Value> {
    object.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

pub(super) fn entries(object: &Value) -> impl Iterator<Item = (Value, Value)> + use<> {
    object.as_object().and_then(|object| object.try_iter_pairs()).into_iter().flatten()
}

pub(super) fn items(list: &Value) -> impl Iterator<Item = Value> + use<> {
    list.try_iter().into_iter().flatten()
}

/// The object with this value under the key, which keeps its place if it has one.
pub(super) fn with(object: &Value, key: &str, value: impl Into<Value>) -> Value {
    Value::from_pairs(entries(object).chain([(key.into(), value.into())]))
}

pub(super) fn without(object: &Value, keys: &[&str]) -> Value {
    Value::from_pairs(entries(object).filter(|(key, _)| !key.as_str().is_some_and(|key| keys.contains(&key))))
}

/// The object with the value under the key changed, if it has one.
pub(super) fn changed(object: &Value, key: &str, change: impl FnOnce(Value) -> Value) -> Value {
    get(object, key).map_or_else(|| object.clone(), |value| with(object, key, change(value)))
}
