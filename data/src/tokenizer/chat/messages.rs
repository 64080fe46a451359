//! Checks a conversation, and gives it the form in which transformers hands it to a template.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::Chat;
use super::calls::{read_calls, read_tools};
use super::values::{entries, get, items, objects, parse, unquoted, with, without, wrong_type};
use crate::text_file::excerpt;

/// Finding its turns renders a conversation once for each of them.
const MOST_MESSAGES: usize = 2048;
const ROLES: [&str; 7] = ["system", "developer", "user", "assistant", "tool", "function", "ipython"];
/// The names of ShareGPT and of Gemini.
const OTHER_NAMES: [(&str, &str); 8] = [
    ("human", "user"),
    ("gpt", "assistant"),
    ("chatgpt", "assistant"),
    ("model", "assistant"),
    ("bot", "assistant"),
    (CALLER, "assistant"),
    ("observation", "tool"),
    ("function_response", "tool"),
];
/// ShareGPT's role, and OpenAI's earlier key, for a call of a tool.
const CALLER: &str = "function_call";
/// Templates read one or another.
pub(super) const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

#[derive(Clone, Default)]
pub(super) struct Conversation {
    pub messages: Vec<Message>,
    /// For a prompt with a completion: how many of the messages are the prompt.
    pub prompt: Option<usize>,
    pub tools: Value,
    pub variables: Vec<(Value, Value)>,
    pub date: Option<String>,
    /// As in [`Chat`].
    pub end: Option<String>,
    /// The size of its JSON.
    pub bytes: usize,
}

#[derive(Clone)]
pub(super) struct Message {
    pub value: Value,
    pub role: &'static str,
    /// Whether a key of its own keeps an assistant's turn from being scored.
    pub is_excluded: bool,
}

impl Conversation {
    pub fn read(chat: &Chat) -> Result<Self, String> {
        let (mut messages, mut is_padded) = read_messages(chat.key, chat.messages)?;
        if let Some(content) = chat.system.map(|json| parse("system", json)).transpose()?.filter(Value::is_true) {
            let message = Value::from_pairs([("role", "system".into()), ("content", content.clone())]);
            if messages[0].role != "system" {
                messages.insert(0, Message::read(&message, false).map_err(|reason| format!("system: {reason}"))?);
            } else if get(&messages[0].value, "content") != Some(content) {
                return Err("system differs from the first message, and would be lost: add --columns system=".into());
            }
        }
        let prompt = chat.completion.map(|_| messages.len());
        if let Some((completion, padded)) = chat.completion.map(|json| read_messages("completion", json)).transpose()? {
            messages.extend(completion);
            is_padded |= padded;
        }
        let tools = chat.tools.map(|(key, json)| read_tools(key, parse(key, json)?, is_padded)).transpose()?;
        let variables = chat.variables.map(|json| parse("chat_template_kwargs", json).map(unquoted)).transpose()?;
        if let Some(odd) = variables.as_ref().filter(|value| value.kind() != ValueKind::Map) {
            return Err(wrong_type("chat_template_kwargs", odd, "an object"));
        }
        let parts =
            [Some(chat.messages), chat.completion, chat.system, chat.tools.map(|tools| tools.1), chat.variables];
        Ok(Self {
            messages,
            prompt,
            tools: tools.filter(|tools| !tools.is_empty()).into(),
            variables: variables.iter().flat_map(entries).filter(|(_, value)| !value.is_none()).collect(),
            date: chat.date.map(String::from),
            end: chat.end.map(String::from),
            bytes: parts.into_iter().flatten().map(str::len).sum(),
        })
    }

    pub fn has_tools(&self) -> bool {
        self.tools.is_true()
    }

    pub fn values(&self) -> Vec<Value> {
        self.messages.iter().map(|message| message.value.clone()).collect()
    }

    /// Whether a message is one of the assistant's turns that are learned.
    pub fn is_scored(&self, index: usize) -> bool {
        let Message { role, is_excluded, .. } = self.messages[index];
        role == "assistant" && !is_excluded && index >= self.prompt.unwrap_or(0)
    }
}

/// Also returns whether Arrow has padded them: only then does a message that cannot call have `tool_calls` of null.
fn read_messages(key: &str, json: &str) -> Result<(Vec<Message>, bool), String> {
    let all = objects(key, parse(key, json)?)?;
    if !(1..=MOST_MESSAGES).contains(&all.len()) {
        return Err(format!("{key} has {} messages, but must have 1 to {MOST_MESSAGES}", all.len()));
    }
    let is_padded = all.iter().any(|message| {
        message.get_attr("tool_calls").is_ok_and(|calls| calls.is_none()) && get(message, "role") == Some("user".into())
    });
    let read = |(value, number)| {
        Message::read(value, is_padded).map_err(|reason| format!("message {number} of {key}: {reason}"))
    };
    Ok((all.iter().zip(1..).map(read).collect::<Result<_, _>>()?, is_padded))
}

impl Message {
    fn read(given: &Value, is_padded: bool) -> Result<Self, String> {
        let mut value = Value::from_pairs(entries(given).filter(|(_, value)| !value.is_none()));
        let speaker = get(&value, "role").or(get(&value, "from")).ok_or("it has no role")?;
        let name = speaker.as_str().unwrap_or_default().to_ascii_lowercase();
        let role = ROLES.into_iter().map(|role| (role, role)).chain(OTHER_NAMES).find(|(known, _)| *known == name);
        let (_, role) = role.ok_or_else(|| {
            format!("the role {} is unknown: rename it to one of {}", excerpt(&speaker.to_string()), ROLES.join(", "))
        })?;
        let mut content = get(&value, "content").or(get(&value, "value"));
        if !content.as_ref().is_some_and(Value::is_true) && get(&value, "refusal").is_some_and(|text| text.is_true()) {
            (content, value) = (get(&value, "refusal"), without(&value, &["refusal"]));
        }
        value = with(&without(&value, &["from", "value"]), "role", role);
        let calls = match content {
            Some(calls) if name == CALLER => Some(calls),
            content => {
                value = content.map_or(value.clone(), |content| with(&value, "content", content));
                get(&value, "tool_calls").filter(Value::is_true).or(get(&value, CALLER))
            }
        };
        let calls = calls.map(|calls| read_calls(calls, is_padded)).transpose()?.filter(|calls| !calls.is_empty());
        value = without(&value, if name == CALLER { &["content"] } else { &[CALLER, "tool_calls"] });
        value = calls.map_or(value.clone(), |calls| with(&value, "tool_calls", calls));
        if let Some(reasoning) = REASONING.iter().find_map(|key| get(&value, key).filter(Value::is_true)) {
            value = with_reasoning(&value, reasoning);
        }
        match get(&value, "content") {
            None if ["tool_calls", REASONING[0]].iter().all(|key| get(&value, key).is_none()) => {
                Err("it has no content".into())
            }
            Some(content) if !matches!(role, "tool" | "function" | "ipython") && !is_text(&content) => {
                Err(wrong_type("content", &content, "a string, or a list of parts whose type is text"))
            }
            _ => Ok(Self { is_excluded: is_excluded(&value, role)?, value, role }),
        }
    }
}

/// Some templates go through a message's keys in their order, and reasoning must come first.
pub(super) fn with_reasoning(message: &Value, reasoning: Value) -> Value {
    let others = entries(&without(message, &REASONING)).collect::<Vec<_>>();
    Value::from_pairs(REASONING.map(|key| (key.into(), reasoning.clone())).into_iter().chain(others))
}

/// What a part of a message's content holds, if that is text: whether it is reasoning, and its key for that text.
pub(super) fn kind_of_part(part: &Value) -> Option<(bool, &'static str)> {
    let is_reasoning = match get(part, "type")?.as_str()? {
        "text" | "input_text" | "output_text" => false,
        "thinking" | "reasoning" => true,
        _ => return None,
    };
    let has = |key: &&str| get(part, key).is_some_and(|text| text.kind() == ValueKind::String);
    ["text", "thinking"].into_iter().find(has).map(|key| (is_reasoning, key))
}

pub(super) fn is_text(content: &Value) -> bool {
    content.kind() == ValueKind::String
        || (content.kind() == ValueKind::Seq && items(content).all(|part| kind_of_part(&part).is_some()))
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
