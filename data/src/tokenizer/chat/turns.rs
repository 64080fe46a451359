//! Finds what to train a conversation as: each scored turn, with its closing token, after the prompt that it gets in use.
//!
//! A turn's prompt is the rendering of the messages before it, with the generation prompt. Its answer is the rest of the
//! rendering that ends with it. Turns share a document for as long as one's prompt starts with all that went before.

use std::ops::Range;

use minijinja::Value;

use super::engine::{Mode, Template};
use super::habits::Closing;
use super::marks::{Marks, after_content};
use super::messages::{Conversation, REASONING};
use super::values::{get, with};
use super::{Rendered, Scored, results};

/// The most text that one conversation's documents may have together.
const MOST_BYTES: usize = 1 << 28;
/// The most that a generation prompt may have beyond the start of a finished turn.
const MOST_LEFT_OVER: usize = 128;
/// The variables with which templates are asked for reasoning.
const THINKING: [&str; 2] = ["enable_thinking", "thinking"];
const OPEN: &str = "<think>";
const CLOSE: &str = "</think>";

struct Finder<'a> {
    marks: Marks<'a>,
    conversation: Conversation,
    values: Vec<Value>,
}

struct Turn {
    prompt: String,
    answer: String,
    /// The end of the prompt that the finished turn does not have.
    left_over: String,
    /// The template's generation blocks in the prompt and the answer.
    blocks: Vec<Range<usize>>,
}

pub(super) fn find(template: &Template, mut conversation: Conversation) -> Result<Rendered, String> {
    let mut whole = template.render(&conversation, conversation.values(), Mode::Plain)?;
    if results::mend(&mut conversation, &whole)? {
        whole = template.render(&conversation, conversation.values(), Mode::Plain)?;
    }
    let values = conversation.values();
    let mut finder = Finder { marks: Marks::new(template, &whole), conversation, values };
    let scored: Vec<_> = (0..finder.values.len()).filter(|&index| finder.conversation.is_scored(index)).collect();
    if scored.iter().find(|&&index| finder.reasoning(index).is_some()).is_some_and(|&first| finder.ask_to_think(first))
    {
        whole = finder.render(finder.values.len(), Mode::Plain)?;
    }
    let by_overlap = finder.uses_blocks();
    let (mut rendered, mut lasts) = (Rendered::default(), Vec::new());
    for index in scored {
        let Some(turn) = finder.turn(index)? else { continue };
        let (text, spans, closer) = finder.closed(index, turn);
        rendered.closers.extend(closer.filter(|closer| !rendered.closers.contains(closer)));
        let start = spans[0].start;
        match rendered.documents.last_mut().filter(|last| last.text.len() <= start && text.starts_with(&last.text)) {
            Some(last) => {
                last.spans.extend(spans);
                (last.text, lasts[rendered.documents.len() - 1]) = (text, index);
            }
            None => {
                rendered.documents.push(Scored { text, spans, by_overlap });
                lasts.push(index);
            }
        }
        if rendered.documents.iter().map(|document| document.text.len()).sum::<usize>() > MOST_BYTES {
            return Err(format!("its turns, each after its own prompt, pass the limit of {} MiB", MOST_BYTES >> 20));
        }
    }
    finder.marks.check_nothing_is_lost(&finder.conversation, &lasts)?;
    match rendered.documents.last_mut() {
        Some(last) if whole.starts_with(&last.text) => last.text = whole,
        Some(_) => {}
        None => rendered.documents.push(Scored { text: whole, spans: Vec::new(), by_overlap }),
    }
    // All of a completion is scored, as in TRL, and not only the assistant's part.
    let Conversation { prompt, messages, .. } = &finder.conversation;
    if let (Some(count), [Scored { spans, .. }]) = (prompt, &mut rendered.documents[..])
        && !messages[*count..].iter().any(|message| message.is_excluded)
    {
        spans.truncate(1);
        spans.iter_mut().for_each(|span| span.end = usize::MAX);
    }
    Ok(rendered)
}

/// How many bytes two texts start with alike, short of a tag that they do not both finish.
pub(super) fn shared_start(one: &str, other: &str) -> usize {
    let length = one.floor_char_boundary(one.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count());
    let tail = one.floor_char_boundary(length.saturating_sub(32));
    let open = one[tail..length].rfind(['<', '[']).map(|at| tail + at);
    open.filter(|&at| length < one.len() && !one[at..length].contains(['>', ']'])).unwrap_or(length)
}

impl Finder<'_> {
    fn render(&self, count: usize, mode: Mode) -> Result<String, String> {
        self.marks.template.render(&self.conversation, self.values[..count].into(), mode)
    }

    fn uses_blocks(&self) -> bool {
        self.marks.template.has_generation_blocks && self.conversation.prompt.is_none()
    }

    fn content(&self, index: usize) -> Option<String> {
        get(&self.values[index], "content")?.as_str().map(String::from)
    }

    /// A turn's reasoning, from its own key or from the start of its content.
    fn reasoning(&self, index: usize) -> Option<String> {
        let in_content = || Some(self.content(index)?.split_once(CLOSE)?.0.replacen(OPEN, "", 1));
        let own = get(&self.values[index], REASONING[0]).map(|reasoning| reasoning.to_string());
        own.or_else(in_content).map(|text| text.trim().to_string()).filter(|text| !text.is_empty())
    }

    /// Some templates rule reasoning out unless they are asked for it. Returns whether this one now is.
    fn ask_to_think(&mut self, index: usize) -> bool {
        let fits = |this: &Self| {
            let (Ok(prompt), Ok(whole)) = (this.render(index, Mode::Prompt), this.render(index + 1, Mode::Plain))
            else {
                return false;
            };
            whole.strip_prefix(&prompt).zip(this.reasoning(index)).is_some_and(|(rest, own)| rest.contains(&own))
        };
        let is_set = |(key, _): &(Value, Value)| key.as_str().is_some_and(|key| THINKING.contains(&key));
        let before = self.conversation.variables.len();
        if self.conversation.variables.iter().any(is_set) || fits(self) {
            return false;
        }
        self.conversation.variables.extend(THINKING.map(|key| (key.into(), true.into())));
        let helps = fits(self);
        self.conversation.variables.truncate(if helps { usize::MAX } else { before });
        helps
    }

    /// `None` for a greeting that the template will not render before the user has spoken.
    fn turn(&self, index: usize) -> Result<Option<Turn>, String> {
        let mut values = self.values[..=index].to_vec();
        let mut turn = match self.split(&values) {
            Err(_) if self.conversation.messages[..index].iter().all(|message| message.role != "user") => {
                return Ok(self.greeting(index));
            }
            turn => turn?,
        };
        let (Some(reasoning), number) = (self.reasoning(index), index + 1) else {
            // The prompt has begun to reason, and this turn does not.
            if !turn.left_over.is_empty() && turn.prompt.trim_end().ends_with(OPEN) && !turn.answer.contains(CLOSE) {
                let breaks = if turn.prompt.ends_with('\n') { ["\n", "\n\n"] } else { ["", ""] };
                (turn.answer, turn.blocks) = ([breaks[0], CLOSE, breaks[1], &turn.answer].concat(), Vec::new());
            }
            return Ok(Some(turn));
        };
        if let Some(content) =
            self.content(index).filter(|own| own.contains(&reasoning) && !turn.answer.contains(&reasoning))
        {
            // The template cuts reasoning off by its tags, which it does not know with a mark in them.
            values[index] =
                with(&values[index], "content", content.replace("think>", &format!("think{}>", self.marks.mark(2))));
            turn = self.split(&values)?;
        }
        if turn.answer.contains(&reasoning) && !["", OPEN].contains(&turn.left_over.trim()) {
            return Err(format!(
                "message {number} has reasoning, but the prompt that the model's chat template gives it rules that out: \
                 see the row's chat_template_kwargs"
            ));
        }
        Ok(Some(turn))
    }

    fn greeting(&self, index: usize) -> Option<Turn> {
        let mut prompt = self.render(index + 1, Mode::Plain).ok()?;
        let answer = prompt.split_off(prompt.rfind(self.content(index)?.trim())?);
        Some(Turn { prompt, answer, left_over: String::new(), blocks: Vec::new() })
    }

    /// The prompt and the answer of the last of these messages.
    fn split(&self, values: &[Value]) -> Result<Turn, String> {
        let index = values.len().checked_sub(1).filter(|&index| index > 0).ok_or("no message comes before it")?;
        let render = |values: &[Value], mode| self.marks.render(&self.conversation, values, mode);
        let (prompt, (whole, _)) = (self.render(index, Mode::Prompt)?, render(values, Mode::Plain)?);
        let (mut length, mut left_over) = (whole.len().saturating_sub(prompt.len()), String::new());
        if !whole.starts_with(&prompt) {
            // They may differ anywhere, so they are compared from the end of the message before.
            let mut marked = values.to_vec();
            marked[index - 1] = after_content(&values[index - 1], &mut || self.marks.mark(3));
            let (asked, answered) = (render(&marked[..index], Mode::Prompt)?, render(&marked, Mode::Plain)?);
            let place = |marks: &[(usize, usize)]| marks.iter().rfind(|(number, _)| *number == 3).map(|&(_, at)| at);
            let (from, to) = place(&asked.1).zip(place(&answered.1)).unwrap_or_default();
            let shared = shared_start(&asked.0[from..], &answered.0[to..]);
            let answer = &answered.0[to + shared..];
            (length, left_over) = (answer.len(), asked.0[from + shared..].into());
            if left_over.len() > MOST_LEFT_OVER || !whole.ends_with(answer) {
                return Err(format!(
                    "the model's chat template prompts message {} otherwise than it renders it, and its start cannot be found",
                    index + 1
                ));
            }
        }
        let start = whole.len() - length;
        // A block may begin in the prompt, if the turn goes on from that.
        let earliest = if whole.starts_with(&prompt) { 0 } else { start };
        let blocks = self.blocks(values, &whole)?.into_iter().filter(|block| block.end > start);
        let moved = |at: usize| at.max(earliest) + prompt.len() - start;
        let blocks = blocks.map(|block| moved(block.start)..moved(block.end)).collect();
        Ok(Turn { answer: whole[start..].into(), prompt, left_over, blocks })
    }

    fn blocks(&self, values: &[Value], whole: &str) -> Result<Vec<Range<usize>>, String> {
        if !self.uses_blocks() {
            return Ok(Vec::new());
        }
        let around = [&self.marks.mark(0)[..], &self.marks.mark(1)];
        let (text, marks) = self.marks.render(&self.conversation, values, Mode::Blocks(around))?;
        let (mut starts, mut blocks) = (Vec::new(), Vec::new());
        for (number, at) in marks.into_iter().filter(|_| text == whole) {
            match number {
                0 => starts.push(at),
                1 => blocks.extend(starts.pop().map(|start| start..at)),
                _ => {}
            }
        }
        blocks.sort_by_key(|block| block.start);
        Ok(blocks)
    }

    /// A turn's text up to its end, the parts of that which are scored, and the token that closes them.
    fn closed(
        &self,
        index: usize,
        Turn { prompt, answer, mut blocks, .. }: Turn,
    ) -> (String, Vec<Range<usize>>, Option<String>) {
        let (template, start) = (self.marks.template, prompt.len());
        let (closing, mut text) = (&template.habits().closing, prompt + &answer);
        let closer_of = |scored: &str| {
            let Closing::Token(usual) = closing else { return None };
            let mut ends = template.added.iter().filter(|(_, is_special)| *is_special).map(|(token, _)| token);
            let last = ends.find(|&token| scored.trim_end().ends_with(token));
            last.or(Some(usual).filter(|&usual| scored.contains(usual))).cloned()
        };
        // A block that stops short of the closing token is taken on to the turn's end.
        let end = blocks.iter().map(|block| block.end).max().filter(|&end| closer_of(&text[start..end]).is_some());
        text.truncate(end.unwrap_or(text.len()));
        let mut closer = closer_of(&text[start..]);
        if closer.is_none() {
            let added = match closing {
                Closing::Token(usual) => Some(usual),
                Closing::Next(openers) => {
                    openers[usize::from(get(&self.values[index], "tool_calls").is_some())].as_ref()
                }
            };
            let added = added.or(self.conversation.end.as_ref());
            text.extend(added.filter(|added| !text[start..].trim_end().ends_with(added.as_str())).cloned());
            closer = added.map(|added| added.trim_start().into());
        }
        let last = blocks.pop().map_or(start, |block| block.start);
        blocks.push(last..text.len());
        (text, blocks, closer)
    }
}
