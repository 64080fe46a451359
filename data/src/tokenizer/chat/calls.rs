//! Tools and their calls, from the forms in which files have them to the one of transformers.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::values::{changed, entries, get, items, objects, unquoted, with, without, wrong_type};

/// As OpenAI, Llama, LangChain and Anthropic name a call's arguments.
const ARGUMENTS: [&str; 4] = ["arguments", "parameters", "args", "input"];

/// A tool or a call, with all but its id under `function`.
pub(super) fn wrapped(flat: &Value) -> Value {
    if get(flat, "function").is_some() {
        return flat.clone();
    }
    let id = get(flat, "id").map(|id| ("id", id));
    Value::from_pairs(id.into_iter().chain([("type", "function".into()), ("function", without(flat, &["id", "type"]))]))
}

/// Applies `change` to the object that has a tool's or a call's name.
pub(super) fn in_function(tool: &Value, change: impl FnOnce(Value) -> Value) -> Value {
    if get(tool, "function").is_some() { changed(tool, "function", change) } else { change(tool.clone()) }
}

/// Arrow gives each object the keys that any has, as nulls. Those that `may_be_null` stay.
fn without_nulls(value: Value, may_be_null: &[&str]) -> Value {
    let is_kept =
        |(key, value): &(Value, Value)| !value.is_none() || may_be_null.iter().any(|&own| key.as_str() == Some(own));
    match value.kind() {
        ValueKind::Seq => items(&value).map(|item| without_nulls(item, may_be_null)).collect(),
        ValueKind::Map => Value::from_pairs(
            entries(&value).filter(is_kept).map(|(key, inner)| (key, without_nulls(inner, may_be_null))),
        ),
        _ => value,
    }
}

/// `is_padded` says that the row's messages show Arrow's nulls. Otherwise a schema may mean its own.
pub(super) fn read_tools(key: &str, list: Value, is_padded: bool) -> Result<Vec<Value>, String> {
    let clean = |tool: Value| {
        let tool = without_nulls(tool, if is_padded { &[] } else { &["default", "const"] });
        in_function(&tool, |function| changed(&function, "parameters", unquoted))
    };
    let tools = objects(key, list)?.into_iter().map(clean);
    Ok(if key == "functions" { tools.map(|tool| wrapped(&tool)).collect() } else { tools.collect() })
}

/// One call or a list of them, each with its arguments as an object.
pub(super) fn read_calls(calls: Value, is_padded: bool) -> Result<Vec<Value>, String> {
    let calls = unquoted(calls);
    let read = |call: Value| {
        let call = wrapped(&if is_padded { without_nulls(call, &[]) } else { call });
        let function = get(&call, "function").map(unquoted).unwrap_or_default();
        if get(&function, "name").is_none_or(|name| name.kind() != ValueKind::String) {
            return Err(wrong_type("a call of a tool", &call, "an object with its name"));
        }
        let key = ARGUMENTS.into_iter().find(|key| get(&function, key).is_some());
        if key.is_none() && entries(&without(&function, &["name", "index"])).any(|(_, other)| other.is_true()) {
            return Err(wrong_type("a call of a tool", &function, "its name, and the rest under arguments"));
        }
        let arguments = match key.and_then(|key| get(&function, key)).map(unquoted).filter(Value::is_true) {
            Some(odd) if odd.kind() != ValueKind::Map => {
                return Err(wrong_type("arguments", &odd, "an object of JSON"));
            }
            arguments => arguments.unwrap_or_else(|| Value::from_pairs::<_, &str, Value>([])),
        };
        let function = with(&without(&function, &ARGUMENTS[1..]), "arguments", arguments);
        let call = if get(&call, "type").is_none() { with(&call, "type", "function") } else { call };
        Ok(with(&call, "function", function))
    };
    objects("tool_calls", if calls.kind() == ValueKind::Map { Value::from_iter([calls]) } else { calls })?
        .into_iter()
        .map(read)
        .collect()
}
