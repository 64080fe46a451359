//! Tokens of which only some are scored: those of a conversation, or of a prompt and its completion.

use super::chat::{Chat, NO_TEMPLATE, Scored, Templates};
use super::{Tokenizer, failed};
use crate::{Error, Result};

/// A token, and whether it is scored.
pub(crate) type Flagged = (u32, bool);

impl Tokenizer {
    /// The tokens that ask a chat model for its answer to `user_text`: that one turn through the model's chat template,
    /// and then the start of the assistant's. It needs the `chat` feature.
    pub fn chat_prompt(&self, user_text: &str) -> Result<Vec<u32>> {
        self.conversation_prompt(&[("user", user_text)])
    }

    /// [`chat_prompt`](Self::chat_prompt) for a whole conversation: each turn's role, and its text.
    pub fn conversation_prompt(&self, turns: &[(&str, impl AsRef<str>)]) -> Result<Vec<u32>> {
        let turns = turns.iter().map(|(role, text)| serde_json::json!({ "role": role, "content": text.as_ref() }));
        let messages = serde_json::Value::from_iter(turns).to_string();
        let chat = Chat { key: "messages", messages: &messages, ..Chat::default() };
        self.encode_part(&self.templates()?.prompt(&chat).map_err(Error::Invalid)?)
    }

    /// Today's date, if its chat template asks for it.
    pub(crate) fn chat_date(&self) -> Option<String> {
        self.templates().ok()?.date()
    }

    /// The template writes any start and end tokens itself.
    pub(crate) fn encode_chat(&self, chat: &Chat) -> Result<Vec<Flagged>> {
        self.encode_scored(&self.templates()?.render(chat).map_err(Error::Invalid)?)
    }

    /// The two texts are tokenized as one, and then get `end` unless they end so already.
    pub(crate) fn encode_completion(&self, prompt: &str, completion: &str, end: Option<u32>) -> Result<Vec<Flagged>> {
        let spans = std::iter::once(prompt.len()..usize::MAX).collect();
        let mut tokens =
            self.encode_scored(&Scored { text: [prompt, completion].concat(), spans, by_overlap: false })?;
        tokens.extend(end.filter(|&end| tokens.last() != Some(&(end, true))).map(|end| (end, true)));
        let ids: Vec<_> = tokens.iter().map(|&(token, _)| token).collect();
        let around = self.around().lacking(&ids, &ids);
        tokens.splice(..0, around.before.into_iter().map(|token| (token, false)));
        tokens.extend(around.after.into_iter().map(|token| (token, true)));
        Ok(tokens)
    }

    fn encode_scored(&self, Scored { text, spans, by_overlap }: &Scored) -> Result<Vec<Flagged>> {
        let mut spans = spans.iter().peekable();
        let mut is_scored = |start: usize, end: usize| {
            let first = if *by_overlap { start } else { end.saturating_sub(1) };
            while spans.next_if(|span| span.end <= first).is_some() {}
            spans.peek().is_some_and(|span| span.start < end)
        };
        let Some(loaded) = self.usable()? else {
            return Ok(text.bytes().enumerate().map(|(at, byte)| (byte.into(), is_scored(at, at + 1))).collect());
        };
        let encoding = loaded.inner.encode(text.as_str(), false).map_err(failed)?;
        let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
        Ok(tokens.map(|(&token, &(start, end))| (token, is_scored(start, end))).collect())
    }

    fn templates(&self) -> Result<&Templates> {
        Ok(&self.usable()?.ok_or_else(|| Error::Invalid(NO_TEMPLATE.into()))?.templates)
    }
}
