//! Checks a conversation, and gives it the form in which transformers hands it to a template.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::Chat;
use crate::text_file::excerpt;

/// Finding its turns renders a conversation once for each of them.
const MOST_MESSAGES: usize = 2048;
const ROLES: [&str; 7] = ["system", "developer", "user", "assistant", "tool", "function", "ipython"];
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

pub(super) struct Conversation<'a> {
    pub messages: Vec<Message>,
    /// For a prompt with a completion: how many of the messages are the prompt.
    pub prompt: Option<usize>,
    pub tools: Value,
    pub variables: Vec<(Value, Value)>,
    pub date: Option<&'a str>,
    /// The size of its JSON.
    pub bytes: usize,
}

pub(super) struct Message {
    pub value: Value,
    pub role: &'static str,
    /// Whether a key of its own keeps an assistant's turn from being scored.
    pub is_excluded: bool,
}

impl<'a> Conversation<'a> {
    pub fn read(chat: &Chat<'a>) -> Result<Self, String> {
        let mut messages = read_messages(chat.key, chat.messages)?;
        let system = chat.system.map(|json| parse("system", json)).transpose()?.filter(Value::is_true);
        if let Some(content) = system.filter(|_| messages[0].role != "system") {
            let message = Value::from_pairs([("role", "system".into()), ("content", content)]);
            messages.insert(0, Message::read(&message).map_err(|reason| format!("system: {reason}"))?);
        }
        let prompt = chat.completion.map(|_| messages.len());
        if let Some(completion) = chat.completion {
            messages.extend(read_messages("completion", completion)?);
        }
        let tools = chat.tools.map(|json| objects("tools", json)).transpose()?.filter(|tools| !tools.is_empty());
        let variables = chat.variables.map(|json| parse("chat_template_kwargs", json).map(unquoted)).transpose()?;
        if let Some(odd) = variables.as_ref().filter(|value| value.kind() != ValueKind::Map) {
            return Err(wrong_type("chat_template_kwargs", odd, "an object"));
        }
        let parts = [Some(chat.messages), chat.completion, chat.system, chat.tools, chat.variables];
        Ok(Self {
            messages,
            prompt,
            tools: tools.into(),
            variables: variables.iter().flat_map(entries).collect(),
            date: chat.date,
            bytes: parts.into_iter().flatten().map(str::len).sum(),
        })
    }

    pub fn has_tools(&self) -> bool {
        !self.tools.is_none()
    }
}

fn read_messages(key: &str, json: &str) -> Result<Vec<Message>, String> {
    let all = objects(key, json)?;
    if !(1..=MOST_MESSAGES).contains(&all.len()) {
        return Err(format!("{key} has {} messages, but must have 1 to {MOST_MESSAGES}", all.len()));
    }
    let read = |(value, number)| Message::read(value).map_err(|reason| format!("message {number} of {key}: {reason}"));
    all.iter().zip(1..).map(read).collect()
}

impl Message {
    fn read(value: &Value) -> Result<Self, String> {
        let mut fields: Vec<_> = entries(value).filter(|(_, value)| !value.is_none()).collect();
        if get(value, "role").is_none()
            && let Some(speaker) = get(value, "from")
        {
            // ShareGPT's names.
            let role = match speaker.as_str() {
                Some("human") => "user".into(),
                Some("gpt") => "assistant".into(),
                _ => speaker,
            };
            fields.retain(|(key, _)| !matches!(key.as_str(), Some("from" | "value")));
            fields.push(("role".into(), role));
            fields.extend(get(value, "value").map(|content| ("content".into(), content)));
        }
        let reasoning = REASONING.iter().find_map(|key| get(value, key));
        if let Some(reasoning) = &reasoning {
            fields.insert(0, ("thinking".into(), reasoning.clone()));
            fields.push(("reasoning_content".into(), reasoning.clone()));
        }
        let value = Value::from_pairs(fields);

        let given = get(&value, "role").ok_or("it has no role")?;
        let role = ROLES.into_iter().find(|&role| given.as_str() == Some(role)).ok_or_else(|| {
            format!("the role {} is unknown: rename it to one of {}", excerpt(&given.to_string()), ROLES.join(", "))
        })?;
        match get(&value, "content") {
            None if reasoning.is_none() && get(&value, "tool_calls").is_none() => Err("it has no content".into()),
            Some(content) if !matches!(role, "tool" | "function" | "ipython") => check_content(&content),
            _ => Ok(()),
        }?;
        Ok(Self { is_excluded: is_excluded(&value, role)?, value, role })
    }

    /// Whether its content is a list of parts, which only some templates read.
    pub fn has_parts(&self) -> bool {
        let has_list = get(&self.value, "content").is_some_and(|content| content.kind() == ValueKind::Seq);
        has_list && matches!(self.role, "system" | "developer" | "user" | "assistant")
    }
}

fn check_content(content: &Value) -> Result<(), String> {
    let is_text = |part: Value| {
        let kind = get(&part, "type");
        kind.is_some_and(|kind| matches!(kind.as_str(), Some("text" | "thinking")))
    };
    match content.kind() {
        ValueKind::String => Ok(()),
        ValueKind::Seq if content.try_iter().into_iter().flatten().all(is_text) => Ok(()),
        _ => Err(wrong_type("content", content, "a string, or a list of parts whose type is text")),
    }
}

/// The keys with which OpenAI's files, torchtune and Axolotl leave a turn unscored.
fn is_excluded(message: &Value, role: &str) -> Result<bool, String> {
    let mut is_excluded = false;
    for (key, scores) in [("weight", true), ("train", true), ("training", true), ("loss", true), ("masked", false)] {
        let Some(value) = get(message, key) else { continue };
        if ![Value::from(0), Value::from(1), Value::from(false), Value::from(true)].contains(&value) {
            return Err(wrong_type(key, &value, "0 or 1: a turn is scored or it is not"));
        }
        // Files have a weight of 1, or no mask, on every message by default.
        if role != "assistant" && value.is_true() && !matches!(key, "weight" | "masked") {
            return Err(format!("{key} asks to score a turn of the {role}, which is not implemented: remove the key"));
        }
        is_excluded |= role == "assistant" && value.is_true() != scores;
    }
    Ok(is_excluded)
}

fn parse(key: &str, json: &str) -> Result<Value, String> {
    serde_json::from_str(json).map_err(|error| format!("{key} cannot be read: {error}"))
}

/// A table keeps values that have no common shape as strings of JSON.
fn unquoted(value: Value) -> Value {
    let json = value.as_str().filter(|text| text.trim_start().starts_with(['[', '{']));
    json.and_then(|json| serde_json::from_str(json).ok()).unwrap_or(value)
}

fn objects(key: &str, json: &str) -> Result<Vec<Value>, String> {
    let list = unquoted(parse(key, json)?);
    let items: Vec<_> = match list.kind() {
        ValueKind::Seq => list.try_iter().into_iter().flatten().map(unquoted).collect(),
        ValueKind::String if key == "tools" && !list.is_true() => Vec::new(),
        _ => return Err(wrong_type(key, &list, "a list of objects")),
    };
    match items.iter().find(|item| item.kind() != ValueKind::Map) {
        Some(item) => Err(wrong_type(&format!("an item of {key}"), item, "an object")),
        None => Ok(items),
    }
}

fn wrong_type(what: &str, value: &Value, expected: &str) -> String {
    format!("{what} is {}, but must be {expected}", excerpt(&value.to_string()))
}

/// The value under a key, unless it is absent or null.
pub(super) fn get(object: &Value, key: &str) -> Option<Value> {
    object.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

pub(super) fn entries(object: &Value) -> impl Iterator<Item = (Value, Value)> {
    object.as_object().and_then(|object| object.try_iter_pairs()).into_iter().flatten()
}
