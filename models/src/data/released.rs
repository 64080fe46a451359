//! Where version 0.1 gave data other tokens or labels. Its checkpoints resume on such data with a warning, while on any
//! other they still need the same tokens.

use crate::tokenizer::Around;
use crate::{Result, Tokenizer};

#[derive(Clone, Copy)]
pub(super) struct Correction {
    pub reason: &'static str,
    /// Whether it is known to change this data, and does not just apply to it.
    pub is_certain: bool,
}

impl Correction {
    pub fn certain(reason: &'static str) -> Self {
        Self { reason, is_certain: true }
    }

    pub fn of_tokenizer(tokenizer: &Tokenizer) -> Option<Self> {
        let reason = "it did not build the tokenizer as transformers does";
        tokenizer.is_corrected().then_some(Self { reason, is_certain: false })
    }
}

/// `added` is what has been put around the text.
pub(super) fn of_text(text: &str, tokenizer: &Tokenizer, added: &Around) -> Result<Option<Correction>> {
    if *added != Around::default() {
        return Ok(Some(Correction::certain("it left out the tokens that go around a text")));
    }
    for cut in cuts(text) {
        let (start, end) = (text.floor_char_boundary(cut - 256), text.ceil_char_boundary(cut + 256));
        let [left, right, whole] = [start..cut, cut..end, start..end].map(|part| tokenizer.encode_part(&text[part]));
        if [left?, right?].concat() != whole? {
            return Ok(Some(Correction::certain("it tokenized a long text in separate pieces")));
        }
    }
    Ok(Correction::of_tokenizer(tokenizer))
}

/// Where version 0.1 cut a text: about every 64 KiB, before a space or else after a line break between two words.
fn cuts(text: &str) -> impl Iterator<Item = usize> {
    const PIECE: usize = 1 << 16;
    let next = |&start: &usize| {
        let from = Some(start + PIECE).filter(|from| text.len() > from + PIECE)?;
        let between_words = |gap: u8| {
            let is_gap = |w: &[u8]| w[1] == gap && !w[0].is_ascii_whitespace() && !w[2].is_ascii_whitespace();
            text.as_bytes()[from..from + PIECE].windows(3).position(is_gap).map(|at| from + at + 1)
        };
        Some(between_words(b' ').or_else(|| Some(between_words(b'\n')? + 1)).unwrap_or(text.ceil_char_boundary(from)))
    };
    std::iter::successors(Some(0), next).skip(1)
}
