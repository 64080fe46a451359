//! Shows tokens as text while they are drawn.

use std::io::{IsTerminal, Write};

use girandole_models::Tokenizer;

/// Prints text as soon as its characters are whole.
pub struct Printer<'a> {
    tokenizer: &'a Tokenizer,
    /// A token's text can depend on those before it, so the first `shown` of these are decoded again.
    tokens: Vec<u32>,
    shown: usize,
}

impl<'a> Printer<'a> {
    /// After this many tokens that end in no whole character, they are printed as they are.
    const MOST_HELD: usize = 256;

    pub fn new(tokenizer: &'a Tokenizer, prompt: &[u32]) -> Self {
        Self { tokenizer, tokens: prompt.to_vec(), shown: prompt.len() }
    }

    fn unshown(&self) -> std::io::Result<String> {
        let decode = |tokens| self.tokenizer.decode(tokens).map_err(std::io::Error::other);
        let (before, all) = (decode(&self.tokens[..self.shown])?, decode(&self.tokens)?);
        // Byte tokens are decoded in runs, so one that is no text can spoil those before it.
        all.strip_prefix(&before).map_or_else(|| decode(&self.tokens[self.shown..]), |new| Ok(new.into()))
    }

    pub fn push(&mut self, token: u32) -> std::io::Result<()> {
        self.tokens.push(token);
        let text = self.unshown()?;
        let may_be_cut = text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER);
        if may_be_cut && self.tokens.len() - self.shown < Self::MOST_HELD {
            return Ok(());
        }
        self.tokens.drain(..self.shown);
        self.shown = self.tokens.len();
        print(&text)
    }

    pub fn finish(self) -> std::io::Result<()> {
        print(&(self.unshown()? + "\n"))
    }
}

/// A model must not be able to give a terminal commands.
fn print(text: &str) -> std::io::Result<()> {
    let mut out = std::io::stdout();
    let is_terminal = out.is_terminal();
    let shown = text.replace(|c: char| is_terminal && c.is_control() && !"\n\t".contains(c), "\u{fffd}");
    out.write_all(shown.as_bytes()).and_then(|()| out.flush())
}
