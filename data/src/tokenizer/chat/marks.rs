//! Numbered marks in a conversation's strings, which show where the template puts each, and what it drops.

use std::collections::BTreeSet;

use minijinja::Value;
use minijinja::value::ValueKind;

use super::calls::in_function;
use super::engine::{Mode, Template};
use super::messages::{Conversation, REASONING, kind_of_part, with_reasoning};
use super::values::{changed, get, items, with};

/// A mark is a prefix and then a number of this many digits. Digits pass through escaping and changes of case.
const DIGITS: usize = 7;

pub(super) struct Marks<'a> {
    pub template: &'a Template,
    prefix: String,
}

/// A rendering without its marks, and the number and place of each.
pub(super) type Located = (String, Vec<(usize, usize)>);

impl<'a> Marks<'a> {
    /// For a conversation with this text. Only the first digit of a prefix is a 9, so digits before a mark cannot move
    /// where it is found.
    pub fn new(template: &'a Template, text: &str) -> Self {
        let mut prefixes = (0u64..).map(|attempt| format!("9081726354{attempt:o}8"));
        Self { template, prefix: prefixes.find(|prefix| !text.contains(prefix)).unwrap_or_default() }
    }

    pub fn mark(&self, number: usize) -> String {
        format!("{}{number:0DIGITS$}", self.prefix)
    }

    pub fn render(&self, conversation: &Conversation, messages: &[Value], mode: Mode) -> Result<Located, String> {
        let marked = self.template.render(conversation, messages.into(), mode)?;
        let mut pieces = marked.split(&self.prefix);
        let (mut text, mut marks) = (String::from(pieces.next().unwrap_or_default()), Vec::new());
        for piece in pieces {
            let (number, rest) = piece.split_at_checked(DIGITS).unwrap_or(("", piece));
            marks.extend(number.parse().ok().map(|number| (number, text.len())));
            text.push_str(rest);
        }
        Ok((text, marks))
    }

    /// Refuses a conversation of which something is in none of its documents. `lasts` has the last turn of each.
    pub fn check_nothing_is_lost(&self, conversation: &Conversation, lasts: &[usize]) -> Result<(), String> {
        let (mut names, mut marked, mut seen) = (Vec::new(), conversation.clone(), BTreeSet::new());
        let mut next = |name: String| {
            names.push(name);
            self.mark(names.len() - 1)
        };
        if conversation.has_tools() && !lasts.is_empty() {
            let name = || "the row's tools: use a template that does, or add --columns tools=".to_string();
            marked.tools = items(&conversation.tools).map(|tool| after_name(&tool, &next(name()))).collect();
        }
        for index in 0..lasts.iter().max().map_or(0, |last| last + 1) {
            let message = &mut marked.messages[index];
            if message.role == "assistant" && !conversation.is_scored(index) {
                continue;
            }
            let (role, mut value) = (message.role, message.value.clone());
            let mut next = |key: &str| {
                let advice = if key == "content" { "" } else { ", or write that into the content" };
                next(format!(
                    "the {key} of message {}, which is the {role}'s: use a template that does{advice}",
                    index + 1
                ))
            };
            value = after_content(&value, &mut || next("content"));
            if let Some(reasoning) = get(&value, REASONING[0]) {
                value = with_reasoning(&value, after(&reasoning, &mut || next(REASONING[0])));
            }
            for key in ["tools", "functions", "function_calls", "refusal"] {
                value = changed(&value, key, |own| if own.is_true() { after(&own, &mut || next(key)) } else { own });
            }
            message.value = changed(&value, "tool_calls", |calls| {
                items(&calls).map(|call| after_name(&call, &next("tool_calls"))).collect()
            });
        }
        let values = marked.values();
        for &last in lasts {
            for (count, mode) in [(last + 1, Mode::Plain), (last, Mode::Prompt)] {
                if seen.len() < names.len() {
                    // A template may check the very strings that the marks change.
                    let Ok((_, marks)) = self.render(&marked, &values[..count], mode) else { return Ok(()) };
                    seen.extend(marks.into_iter().map(|(number, _)| number));
                }
            }
        }
        match (0..names.len()).find(|number| !seen.contains(number)) {
            Some(lost) => Err(format!("the model's chat template does not render {}", names[lost])),
            None => Ok(()),
        }
    }
}

fn after_name(tool: &Value, mark: &str) -> Value {
    in_function(tool, |function| changed(&function, "name", |name| after(&name, &mut || mark.into())))
}

/// The message with a mark after its content, or after each part of that.
pub(super) fn after_content(message: &Value, mark: &mut dyn FnMut() -> String) -> Value {
    changed(message, "content", |content| after(&content, mark))
}

/// A mark goes before trailing white space, and a blank string gets none. Another value is replaced by its mark.
fn after(value: &Value, mark: &mut dyn FnMut() -> String) -> Value {
    match (value.as_str(), value.kind()) {
        (Some(text), _) if text.trim().is_empty() => value.clone(),
        (Some(text), _) => {
            let (start, white_space) = text.split_at(text.trim_end().len());
            [start, &mark(), white_space].concat().into()
        }
        (_, ValueKind::Seq) if items(value).all(|part| kind_of_part(&part).is_some()) => {
            let marked = |part: Value| {
                let key = kind_of_part(&part).map_or("text", |(_, key)| key);
                with(&part, key, after(&get(&part, key).unwrap_or_default(), mark))
            };
            items(value).map(marked).collect()
        }
        _ => mark().into(),
    }
}
