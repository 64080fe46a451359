//! How a model reads text, and where it stops writing.

use super::LanguageModel;
use crate::{Result, TextModel, Tokenizer};

impl LanguageModel {
    /// Its tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Whether its weights were trained for more tokens than bytes, yet its folder has no tokenizer.
    pub fn lacks_tokenizer(&self) -> bool {
        self.lacks_tokenizer
    }

    /// Reads text as bytes if it [lacks its tokenizer](Self::lacks_tokenizer), which is otherwise refused.
    #[must_use]
    pub fn byte_tokens(self) -> Self {
        if self.lacks_tokenizer { Self { tokenizer: Tokenizer::bytes(), ..self } } else { self }
    }

    /// Uses the text of this Jinja template in place of its folder's. Its checkpoints and exports hold it.
    pub fn chat_template(mut self, source: &str) -> Result<Self> {
        self.companions.set_template(source);
        Ok(Self { tokenizer: self.tokenizer.with_chat_template(source)?, given_template: Some(source.into()), ..self })
    }

    /// The tokens that end a text: the tokenizer's, those of `generation_config.json` or the config, and those that it is
    /// to [stop at](Self::stop_at).
    pub fn end_tokens(&self) -> Vec<u32> {
        [TextModel::end_tokens(self), self.taught.clone()].concat()
    }

    /// Makes these end tokens too, in its samples and its exports.
    #[must_use]
    pub fn stop_at(mut self, tokens: impl IntoIterator<Item = u32>) -> Self {
        let vocabulary = self.vocabulary();
        self.taught.extend(tokens.into_iter().filter(|&token| (token as usize) < vocabulary));
        self.taught.sort_unstable();
        self.taught.dedup();
        self
    }

    /// Prepares a new run on data whose turns end in these [tokens](crate::Dataset::stop_tokens): it will
    /// [stop at](Self::stop_at) them. An adapter also trains the rows of any that its base has never learned to write.
    pub fn learn_to_stop(self, tokens: &[u32]) -> Result<Self> {
        self.stop_at(tokens.iter().copied()).reach(tokens)
    }
}

impl TextModel for LanguageModel {
    fn tokenizer(&self) -> &Tokenizer {
        self.tokenizer()
    }

    fn vocabulary(&self) -> usize {
        self.vocabulary()
    }

    fn context(&self) -> usize {
        self.context()
    }

    /// Without those that the data teaches, which must not change how it is read.
    fn end_tokens(&self) -> Vec<u32> {
        let all = self.tokenizer.end_token().into_iter().chain(self.end_tokens.iter().copied());
        all.filter(|&token| (token as usize) < self.vocabulary()).collect()
    }

    fn reads_token_types(&self) -> bool {
        self.decoder.family.reads_token_types
    }
}
