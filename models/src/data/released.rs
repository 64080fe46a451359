//! Where version 0.1 gave data other tokens or labels. Its checkpoints resume on such data with a warning, while on any
//! other they still need the same tokens.

use super::read::Text;
use crate::{Result, Tokenizer};

#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub(super) enum Correction {
    Tokenizer,
    Around,
    Pieces,
    Doubled,
    Masks,
    Packed,
    OddName,
}

impl Correction {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Tokenizer => "it did not build the tokenizer as transformers does",
            Self::Around => "it left out the tokens that go around a text",
            Self::Pieces => "it tokenized a long text in separate pieces",
            Self::Doubled => "it added a start or end token that the text had already",
            Self::Masks => "it ignored masks such as completion_mask",
            Self::Packed => "it took the documents of a packed row for one",
            Self::OddName => "it took rows of JSON for text",
        }
    }

    /// Whether it is known to change this data, and does not just apply to it.
    pub fn is_certain(self) -> bool {
        self != Self::Tokenizer
    }

    pub fn of_tokenizer(tokenizer: &Tokenizer) -> Option<Self> {
        tokenizer.is_corrected().then_some(Self::Tokenizer)
    }

    /// The one to report of two.
    pub fn merged(earlier: Option<Self>, later: Option<Self>) -> Option<Self> {
        later.filter(|later| later.is_certain()).or(earlier).or(later)
    }
}

/// Follows where version 0.1 cut a text: about every 64 KiB, before a space or else after a line break between two words.
#[derive(Default)]
pub(super) struct Cuts {
    last: usize,
    pub changed_tokens: bool,
}

impl Cuts {
    /// Tries the cuts in what `text` holds now. It must have been shown all that came before.
    pub fn follow(&mut self, text: &Text, tokenizer: &Tokenizer) -> Result<()> {
        const PIECE: usize = 1 << 16;
        let margin = if text.is_finished() { 0 } else { 512 };
        while !self.changed_tokens && text.end() > self.last + 2 * PIECE + margin {
            let from = self.last + PIECE;
            let between_words = |gap: u8| {
                let is_gap = |w: &[u8]| w[1] == gap && !w[0].is_ascii_whitespace() && !w[2].is_ascii_whitespace();
                text.bytes(from..from + PIECE).windows(3).position(is_gap).map(|at| from + at + 1)
            };
            let cut = between_words(b' ').or_else(|| Some(between_words(b'\n')? + 1)).unwrap_or(text.ceil(from));
            let (start, end) = (text.floor(cut - 256), text.ceil(cut + 256));
            let [left, right, whole] =
                [start..cut, cut..end, start..end].map(|part| tokenizer.encode_part(text.get(part)));
            (self.last, self.changed_tokens) = (cut, [left?, right?].concat() != whole?);
        }
        Ok(())
    }
}
