//! Finds the assistant's turns in a conversation's text.
//!
//! A turn starts where the messages before it end, with their generation prompt, and ends where they end with it. With
//! most templates, the text of those first messages is the start of the whole text. Others, such as Qwen3's, render a
//! turn differently once more follow. For them, a numbered mark is put at the end of each message, and the two texts
//! are compared from the last mark that both have.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ops::Range;

use minijinja::Value;
use minijinja::value::ValueKind;

use super::Scored;
use super::engine::{Mode, Template};
use super::messages::{Conversation, Message, entries, get};

/// A mark is a prefix and then a number of this many digits. Digits pass through escaping and changes of case.
const DIGITS: usize = 4;

pub(super) fn find(template: &Template, conversation: &Conversation) -> Result<Scored, String> {
    let messages = &conversation.messages;
    if messages.iter().any(Message::has_parts) {
        check_reads_parts(template, conversation)?;
    }
    let values: Vec<_> = messages.iter().map(|message| message.value.clone()).collect();
    check_renders_calls(template, conversation, &values)?;
    let text = template.render(conversation, values.clone(), Mode::Plain)?;
    let finder = Finder { template, conversation, values, prefix: unused_prefix(&text), text, marked: OnceCell::new() };
    let turns = |is_excluded: bool| {
        let is_wanted =
            |&index: &usize| messages[index].role == "assistant" && messages[index].is_excluded == is_excluded;
        (0..messages.len()).filter(is_wanted).map(|index| finder.turn(index)).collect::<Result<Vec<_>, _>>()
    };

    let (spans, by_overlap) = match (conversation.prompt, finder.generation_blocks()?) {
        (Some(count), _) => (std::iter::once(finder.end_of(count, Mode::Prompt)?..usize::MAX).collect(), false),
        (None, Some(blocks)) => (blocks, true),
        (None, None) => (turns(false)?, false),
    };
    let mut spans = turns(true)?.iter().filter(|turn| !turn.is_empty()).fold(spans, without);
    spans.retain(|span| !span.is_empty());
    spans.sort_by_key(|span| span.start);
    Ok(Scored { text: finder.text, spans, by_overlap })
}

/// A template that knows no tools drops their calls, and the model would learn to answer with nothing.
fn check_renders_calls(template: &Template, conversation: &Conversation, values: &[Value]) -> Result<(), String> {
    let has_calls = |value: &Value| get(value, "tool_calls").is_some_and(|calls| calls.is_true());
    let Some(index) = values.iter().position(has_calls) else { return Ok(()) };
    let without_calls =
        |value: &Value| Value::from_pairs(entries(value).filter(|(key, _)| key.as_str() != Some("tool_calls")));
    let shows_calls = |messages: &[Value]| {
        let render = |messages| template.render(conversation, messages, Mode::Plain);
        render(messages.into()) != render(messages.iter().map(without_calls).collect())
    };
    // A template may leave out some turns of a long conversation, or refuse a short one, so both are tried.
    let question = Value::from_pairs([("role", "user"), ("content", "?")]);
    if shows_calls(&[question, values[index].clone()]) || shows_calls(values) {
        return Ok(());
    }
    Err(format!(
        "message {} has tool_calls, but the model's chat template does not render those: use one that does, or write \
         the calls into the content",
        index + 1
    ))
}

/// A template that expects strings may drop a list of parts, or print it as Python would.
fn check_reads_parts(template: &Template, conversation: &Conversation) -> Result<(), String> {
    const TEXT: &str = "2718281828";
    let part = Value::from_pairs([("type", "text"), ("text", TEXT)]);
    let message = Value::from_pairs([("role", Value::from("user")), ("content", Value::from_iter([part]))]);
    match template.render(conversation, vec![message], Mode::Plain) {
        Ok(text) if text.contains(TEXT) && !text.contains(&format!("'{TEXT}'")) => Ok(()),
        _ => {
            Err("a message's content is a list of parts, which the model's chat template does not read: give a string"
                .into())
        }
    }
}

struct Finder<'a> {
    template: &'a Template,
    conversation: &'a Conversation<'a>,
    values: Vec<Value>,
    text: String,
    /// Of marks.
    prefix: String,
    marked: OnceCell<Marked>,
}

struct Marked {
    /// Each message, with marks unless they would change the rest of the text.
    values: Vec<Value>,
    /// Where each mark last stands in the whole text.
    places: BTreeMap<usize, usize>,
    /// The messages that have no marks for that reason.
    refused: Vec<usize>,
}

impl Finder<'_> {
    fn mark(&self, number: usize) -> String {
        format!("{}{number:0DIGITS$}", self.prefix)
    }

    /// The text without its marks, and the number and place of each.
    fn render(&self, messages: &[Value], mode: Mode) -> Result<(String, Vec<(usize, usize)>), String> {
        let marked = self.template.render(self.conversation, messages.into(), mode)?;
        let mut pieces = marked.split(&self.prefix);
        let (mut text, mut marks) = (String::from(pieces.next().unwrap_or_default()), Vec::new());
        for piece in pieces {
            let (number, rest) = piece.split_at_checked(DIGITS).unwrap_or(("", piece));
            marks.extend(number.parse().ok().map(|number| (number, text.len())));
            text.push_str(rest);
        }
        Ok((text, marks))
    }

    fn generation_blocks(&self) -> Result<Option<Vec<Range<usize>>>, String> {
        if !self.template.has_generation_blocks {
            return Ok(None);
        }
        let (text, marks) = self.render(&self.values, Mode::Blocks([&self.mark(0), &self.mark(1)]))?;
        let (mut starts, mut blocks) = (Vec::new(), Vec::new());
        for (number, at) in marks {
            match number {
                0 => starts.push(at),
                _ => blocks.extend(starts.pop().map(|start| start..at)),
            }
        }
        Ok((text == self.text).then_some(blocks))
    }

    fn turn(&self, index: usize) -> Result<Range<usize>, String> {
        let end = self.end_of(index + 1, Mode::Plain);
        if self.conversation.messages[..index].iter().any(|message| message.role == "user") {
            return Ok(self.end_of(index, Mode::Prompt)?..end?);
        }
        // A template may refuse to stop before the user has spoken, and has nothing to prompt a first message with.
        let start = (index > 0).then(|| self.end_of(index, Mode::Prompt).ok()).flatten();
        Ok(start.or_else(|| self.start_of_content(index)).zip(end.ok()).map_or(0..0, |(start, end)| start..end))
    }

    fn start_of_content(&self, index: usize) -> Option<usize> {
        let (end, content) = (*self.marked().places.get(&(2 * index))?, get(&self.values[index], "content")?);
        let content = content.as_str()?.trim().bytes().rev();
        Some(end - common(content, self.text[..end].bytes().rev()))
    }

    /// Where, in the whole text, the text of the first `count` messages ends.
    fn end_of(&self, count: usize, mode: Mode) -> Result<usize, String> {
        let start = self.template.render(self.conversation, self.values[..count].into(), mode)?;
        if self.text.starts_with(&start) {
            return Ok(start.len());
        }
        let marked = self.marked();
        let (start, marks) = self.render(&marked.values[..count], mode)?;
        let shared = marks.iter().rev().find_map(|(number, at)| Some((*at, *marked.places.get(number)?)));
        let (own, whole) = shared.unwrap_or((0, 0));
        let length = common(start[own..].bytes(), self.text[whole..].bytes());
        if own + length < start.len() && marked.refused.contains(&(count - 1)) {
            return Err(format!(
                "the model's chat template renders message {count} differently once more follow, and its end cannot be \
                 found. Put {{% generation %}} and {{% endgeneration %}} around the assistant's text in the template"
            ));
        }
        Ok(whole + length)
    }

    fn marked(&self) -> &Marked {
        self.marked.get_or_init(|| {
            let places = |values: &[Value]| {
                let rendered = self.render(values, Mode::Plain).ok();
                rendered.filter(|(text, _)| *text == self.text).map(|(_, marks)| BTreeMap::from_iter(marks))
            };
            let with = |index: usize, in_calls: bool| {
                let calls = in_calls.then(|| self.mark(2 * index + 1));
                with_marks(&self.values[index], &self.mark(2 * index), calls.as_deref())
            };
            let values: Vec<_> = (0..self.values.len()).map(|index| with(index, true)).collect();
            if let Some(places) = places(&values) {
                return Marked { values, places, refused: Vec::new() };
            }
            let mut marked = Marked { values: self.values.clone(), places: BTreeMap::new(), refused: Vec::new() };
            for index in 0..self.values.len() {
                let mut try_with = |in_calls: bool| {
                    marked.values[index] = with(index, in_calls);
                    places(&marked.values)
                };
                match try_with(true).or_else(|| try_with(false)) {
                    Some(places) => marked.places = places,
                    None => {
                        marked.values[index] = self.values[index].clone();
                        marked.refused.push(index);
                    }
                }
            }
            marked
        })
    }
}

/// Digits that the text does not hold. Only the first is a 9, so digits before a mark cannot move where it is found.
fn unused_prefix(text: &str) -> String {
    (0u64..).map(|attempt| format!("9081726354{attempt:o}8")).find(|prefix| !text.contains(prefix)).unwrap_or_default()
}

/// The message with a mark after its content, and another after the name of each tool that it calls.
fn with_marks(message: &Value, in_content: &str, in_calls: Option<&str>) -> Value {
    Value::from_pairs(entries(message).map(|(key, value)| match (key.as_str(), in_calls) {
        (Some("content"), _) => (key, append(&value, in_content)),
        (Some("tool_calls"), Some(mark)) => (key, append(&value, mark)),
        _ => (key, value),
    }))
}

/// Adds a mark to a string that is not blank, or to the strings that say what a list of parts or calls holds.
fn append(value: &Value, mark: &str) -> Value {
    match (value.kind(), value.as_str()) {
        (_, Some(text)) if !text.trim().is_empty() => {
            let (start, white_space) = text.split_at(text.trim_end().len());
            [start, mark, white_space].concat().into()
        }
        (ValueKind::Seq, _) => value.try_iter().into_iter().flatten().map(|item| append(&item, mark)).collect(),
        (ValueKind::Map, _) => Value::from_pairs(entries(value).map(|(key, inner)| match key.as_str() {
            Some("text" | "function" | "name") => (key, append(&inner, mark)),
            _ => (key, inner),
        })),
        _ => value.clone(),
    }
}

fn common(left: impl Iterator<Item = u8>, right: impl Iterator<Item = u8>) -> usize {
    left.zip(right).take_while(|(left, right)| left == right).count()
}

fn without(spans: Vec<Range<usize>>, hole: &Range<usize>) -> Vec<Range<usize>> {
    let sides = |span: Range<usize>| [span.start..span.end.min(hole.start), span.start.max(hole.end)..span.end];
    spans.into_iter().flat_map(sides).filter(|span| !span.is_empty()).collect()
}
