//! What forms a template reads, and how it closes a turn. They are found by trying it on short conversations.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::calls::{in_function, wrapped};
use super::engine::{Mode, Template};
use super::json::dumps;
use super::messages::{Conversation, Message, is_text, kind_of_part, with_reasoning};
use super::turns::shared_start;
use super::values::{changed, get, items, parse, with};

/// Text that no template has, and that escaping leaves alone.
const SIGN: &str = "2718281828";
const ARGUMENTS: &str = r#"{"key": "2718281828", "flag": true}"#;
const TOOL: &str = r#"{"name": "tool2718281828", "description": "It.", "parameters": {"type": "object",
    "properties": {"key": {"type": "string", "description": "It."}}, "required": ["key"]}}"#;

pub(super) struct Habits {
    reads_strings: bool,
    /// The roles whose content may be a list of parts.
    reads_parts: Vec<&'static str>,
    /// The roles that it drops or refuses, though it has another of the same meaning.
    renamed: Vec<(&'static str, &'static str)>,
    reads_flat_tools: bool,
    /// The content of a turn that only calls tools.
    no_content: Value,
    /// Whether it writes out arguments as they are, so that they must be a string of JSON.
    quotes_arguments: bool,
    pub closing: Closing,
}

/// What tells that the assistant's turn is over.
pub(super) enum Closing {
    /// The template puts this token after an answer.
    Token(String),
    /// It puts none. These start the next turn, after an answer and after a call, if that starts with a token.
    Next([Option<String>; 2]),
}

impl Closing {
    pub fn token(&self) -> Option<String> {
        match self {
            Self::Token(token) => Some(token.clone()),
            Self::Next([after_answer, _]) => after_answer.as_ref().map(|text| text.trim_start().into()),
        }
    }
}

fn message(role: &str, content: impl Into<Value>) -> Value {
    Value::from_pairs([("role", role.into()), ("content", content.into())])
}

fn as_parts(text: Value) -> Value {
    Value::from_iter([Value::from_pairs([("type", "text".into()), ("text", text)])])
}

struct Probe<'a> {
    template: &'a Template,
    reads_strings: bool,
}

impl Probe<'_> {
    fn say(&self, role: &str, text: &str) -> Value {
        message(role, if self.reads_strings { text.into() } else { as_parts(text.into()) })
    }

    fn render(&self, messages: &[Value], tool: Option<Value>) -> String {
        let conversation = Conversation { tools: tool.map(|tool| vec![tool]).into(), ..Conversation::default() };
        self.template.render(&conversation, messages.into(), Mode::Plain).unwrap_or_default()
    }

    /// A question, and the answer or the call that follows it.
    fn exchange(&self, answer: Value) -> Vec<Value> {
        vec![self.say("user", "?"), answer]
    }

    fn call(&self, content: &Value, arguments: Value) -> Value {
        let function =
            Value::from_pairs([("id", "abcdefghi".into()), ("name", "tool".into()), ("arguments", arguments)]);
        with(&message("assistant", content.clone()), "tool_calls", vec![wrapped(&function)])
    }

    /// The text of a short conversation with this message in its usual place.
    fn around(&self, message: Value, call: &Value) -> String {
        let messages = match get(&message, "role").as_ref().and_then(Value::as_str) {
            Some("system" | "developer") => vec![message, self.say("user", "?")],
            Some("user") => vec![message],
            Some("assistant") => self.exchange(message),
            _ => {
                [self.exchange(call.clone()), vec![with(&with(&message, "tool_call_id", "abcdefghi"), "name", "tool")]]
                    .concat()
            }
        };
        self.render(&messages, None)
    }

    /// The token with which `next` starts after `turn`, and any white space before it.
    fn opener(&self, turn: Value, next: Value) -> Option<String> {
        let before = self.render(&self.exchange(turn.clone()), None);
        let after = self.render(&[self.exchange(turn), vec![next]].concat(), None);
        let rest = &after[shared_start(&before, &after)..];
        let (token, _) = self.template.added.iter().find(|(token, _)| rest.trim_start().starts_with(token))?;
        Some(rest[..rest.len() - rest.trim_start().len() + token.len()].into())
    }

    fn closing(&self, call: &Value) -> Closing {
        let (answer, added) = (self.say("assistant", SIGN), || self.template.added.iter().map(|(token, _)| token));
        let text = self.render(&self.exchange(answer.clone()), None);
        let tail = text.rsplit_once(SIGN).map_or("", |(_, tail)| tail.trim_end());
        let first = || added().filter_map(|token| Some((tail.find(token)?, token))).min_by_key(|(at, _)| *at);
        match added().find(|&token| tail.ends_with(token)).or_else(|| Some(first()?.1)) {
            Some(token) => Closing::Token(token.clone()),
            None => Closing::Next([
                self.opener(answer, self.say("user", "?")),
                self.opener(call.clone(), with(&self.say("tool", "?"), "tool_call_id", "abcdefghi")),
            ]),
        }
    }
}

/// Whether a text has the sign, and not as part of a list that was printed.
fn shows_sign(text: &str) -> bool {
    text.contains(SIGN) && !["'text'", "\"text\""].iter().any(|key| text.contains(key))
}

impl Habits {
    pub fn of(template: &Template) -> Self {
        let mut probe = Probe { template, reads_strings: true };
        let shows = |probe: &Probe| shows_sign(&probe.render(&[probe.say("user", SIGN)], None));
        probe.reads_strings = shows(&probe) || !shows(&Probe { template, reads_strings: false });

        let (arguments, flat) = (parse("", ARGUMENTS).unwrap_or_default(), parse("", TOOL).unwrap_or_default());
        let with_call = |content: &Value, arguments: Value| {
            probe.render(&probe.exchange(probe.call(content, arguments)), Some(wrapped(&with(&flat, "name", "tool"))))
        };
        let form = |content: Value| {
            let (object, string) = (with_call(&content, arguments.clone()), with_call(&content, ARGUMENTS.into()));
            let quotes = string.contains(ARGUMENTS)
                && !object.contains(ARGUMENTS)
                && (!object.contains(SIGN) || object.contains("{'key'"));
            (quotes || object.contains(SIGN)).then_some((content, quotes))
        };
        let (no_content, quotes_arguments) =
            ["".into(), ().into()].into_iter().find_map(form).unwrap_or(("".into(), false));
        let call = probe.call(&no_content, if quotes_arguments { ARGUMENTS.into() } else { arguments });
        let call = changed(&call, "tool_calls", |calls| {
            let unsigned = |function| {
                with(
                    &function,
                    "arguments",
                    if quotes_arguments { "{}".into() } else { parse("", "{}").unwrap_or_default() },
                )
            };
            items(&calls).map(|call| in_function(&call, unsigned)).collect()
        });

        let knows = |role| probe.around(probe.say(role, SIGN), &call).contains(SIGN);
        let takes_parts = |role: &&str| shows_sign(&probe.around(message(role, as_parts(SIGN.into())), &call));
        let synonyms = [("developer", "system"), ("function", "tool"), ("ipython", "tool")];
        Self {
            reads_strings: probe.reads_strings,
            reads_parts: ["system", "developer", "user", "assistant", "tool"].into_iter().filter(takes_parts).collect(),
            renamed: synonyms.into_iter().filter(|&(own, other)| !knows(own) && knows(other)).collect(),
            reads_flat_tools: probe.render(&[probe.say("user", "?")], Some(flat.clone())).contains(SIGN),
            closing: probe.closing(&call),
            no_content,
            quotes_arguments,
        }
    }

    /// The conversation in the forms that the template reads.
    pub fn suit(&self, mut conversation: Conversation) -> Result<Conversation, String> {
        if conversation.has_tools() && !self.reads_flat_tools {
            conversation.tools = items(&conversation.tools).map(|tool| wrapped(&tool)).collect();
        }
        for Message { value, role, .. } in &mut conversation.messages {
            if let Some(&(_, other)) = self.renamed.iter().find(|(own, _)| own == role) {
                (*role, *value) = (other, with(value, "role", other));
            }
            *value = self.suit_content(value, role);
            if let Some(calls) = get(value, "tool_calls").filter(|_| self.quotes_arguments) {
                let quoted = |call: Value| {
                    let arguments = get(&call, "function").and_then(|function| get(&function, "arguments"));
                    let text = dumps(&arguments.unwrap_or_default())?;
                    Ok(in_function(&call, |function| with(&function, "arguments", text)))
                };
                *value = with(value, "tool_calls", items(&calls).map(quoted).collect::<Result<Value, String>>()?);
            }
        }
        Ok(conversation)
    }

    fn suit_content(&self, message: &Value, role: &str) -> Value {
        let (mut message, mut content) = (message.clone(), get(message, "content").unwrap_or("".into()));
        if content.kind() == ValueKind::Seq && is_text(&content) {
            let joined = |is_wanted: bool| -> String {
                let text = |part: Value| get(&part, kind_of_part(&part).filter(|(kind, _)| *kind == is_wanted)?.1);
                items(&content).filter_map(text).map(|text| text.to_string()).collect()
            };
            let is_plain = items(&content).all(|part| get(&part, "type") == Some("text".into()));
            if !joined(true).is_empty() {
                message = with_reasoning(&message, joined(true).into());
            }
            if !is_plain || !self.reads_parts.contains(&role) {
                content = joined(false).into();
            }
        }
        content = match content.kind() {
            _ if !content.is_true() && get(&message, "tool_calls").is_some() => self.no_content.clone(),
            ValueKind::String if !self.reads_strings => as_parts(content),
            _ => content,
        };
        with(&message, "content", content)
    }
}
