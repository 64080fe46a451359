//! What a tokenizer does through its chat template.

use super::chat::{Chat, NO_TEMPLATE, Rendered, Templates};
use super::{Loaded, Tokenizer};
use crate::{Error, Result};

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

    /// The token with which its chat template closes an answer.
    pub fn closing_token(&self) -> Option<u32> {
        self.token_of(&self.templates().ok()?.closer()?)
    }

    /// The same tokenizer, with this text of a Jinja template in place of any that it has.
    pub fn with_chat_template(&self, source: &str) -> Result<Self> {
        let none = || Error::Invalid("a chat template needs a tokenizer, and the model has none".into());
        let Loaded { inner, around, end_token, templates } = self.usable()?.ok_or_else(none)?;
        let (inner, around, templates) = (inner.clone(), around.clone(), templates.replaced(source));
        Ok(Self::loaded(Loaded { inner, around, end_token: *end_token, templates }))
    }

    pub(crate) fn has_chat_template(&self) -> bool {
        self.templates().is_ok_and(|templates| templates.source().is_some())
    }

    /// The template writes any start and end tokens itself.
    pub(crate) fn render_chat(&self, chat: &Chat) -> Result<Rendered> {
        self.templates()?.render(chat).map_err(Error::Invalid)
    }

    pub(crate) fn token_of(&self, text: &str) -> Option<u32> {
        self.usable().ok()??.inner.token_to_id(text)
    }

    /// The text of a token that is read back as that one token wherever it stands.
    pub(crate) fn text_of_added(&self, token: u32) -> Option<&str> {
        let added = self.usable().ok()??.inner.get_added_vocabulary().get_added_tokens_decoder();
        added.get(&token).map(|added| added.content.as_str())
    }

    fn templates(&self) -> Result<&Templates> {
        Ok(&self.usable()?.ok_or_else(|| Error::Invalid(NO_TEMPLATE.into()))?.templates)
    }
}
