//! Running text as one stream of tokens, in the fewest bytes that hold them.

use std::ops::Range;
use std::path::Path;

use rayon::prelude::*;

use super::source::line_of;
use super::tokenizer::failed;
use crate::{Error, Result, Tokenizer};

/// A tokenizer needs about a hundred times its input in memory, so it gets pieces of about this many bytes.
const PIECE: usize = 1 << 16;

pub(super) enum Stream {
    Bytes(Vec<u8>),
    Short(Vec<u16>),
    Long(Vec<u32>),
}

impl Stream {
    pub fn new(text: String, path: &Path, tokenizer: &Tokenizer, vocabulary: usize) -> Result<Self> {
        let beyond = |offset: usize, token: u32| {
            let reason = format!("the token {token} is beyond the model's vocabulary of {vocabulary}");
            Error::line(path, line_of(text.as_bytes(), offset), reason)
        };
        let Some(tokenizer) = tokenizer.inner() else {
            return match text.bytes().position(|byte| usize::from(byte) >= vocabulary) {
                Some(offset) => Err(beyond(offset, text.as_bytes()[offset].into())),
                None => Ok(Self::Bytes(text.into_bytes())),
            };
        };
        let encode = |piece: &Range<usize>| {
            let tokens = tokenizer.encode_fast(&text[piece.clone()], false).map_err(failed)?.get_ids().to_vec();
            let Some(index) = tokens.iter().position(|&token| token as usize >= vocabulary) else { return Ok(tokens) };
            let located = tokenizer.encode(&text[piece.clone()], false).map_err(failed)?;
            Err(beyond(piece.start + located.get_offsets()[index].0, tokens[index]))
        };
        let mut stream = if vocabulary <= 1 << 16 { Self::Short(Vec::new()) } else { Self::Long(Vec::new()) };
        let mut fill = |pool: &rayon::ThreadPool| {
            for round in pieces(&text).chunks(64) {
                let encoded: Vec<Result<Vec<u32>>> = pool.install(|| round.par_iter().map(encode).collect());
                for tokens in encoded {
                    match &mut stream {
                        Self::Short(stream) => stream.extend(tokens?.into_iter().map(|token| token as u16)),
                        Self::Long(stream) => stream.extend(tokens?),
                        Self::Bytes(_) => unreachable!("bytes need no tokenizer"),
                    }
                }
            }
            Ok::<_, Error>(())
        };
        // A pool of its own, whose threads are gone before a launch changes the environment.
        let filled = rayon::ThreadPoolBuilder::new().build_scoped(|thread| thread.run(), |pool| fill(pool));
        filled.map_err(|error| Error::Invalid(format!("no threads to tokenize with: {error}")))??;
        Ok(stream)
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Bytes(tokens) => tokens.len(),
            Self::Short(tokens) => tokens.len(),
            Self::Long(tokens) => tokens.len(),
        }
    }

    pub fn get(&self, range: Range<usize>) -> Vec<u32> {
        match self {
            Self::Bytes(tokens) => tokens[range].iter().map(|&token| token.into()).collect(),
            Self::Short(tokens) => tokens[range].iter().map(|&token| token.into()).collect(),
            Self::Long(tokens) => tokens[range].into(),
        }
    }
}

/// Cuts where byte-level tokenizers end a token anyway: before the space between two words, or else after a line break
/// between them. Only a long stretch with neither is cut between any two characters.
fn pieces(text: &str) -> Vec<Range<usize>> {
    let (mut pieces, mut start) = (Vec::new(), 0);
    while text.len() - start > 2 * PIECE {
        let from = start + PIECE;
        let between_words = |gap: u8| {
            let is_gap = |w: &[u8]| w[1] == gap && !w[0].is_ascii_whitespace() && !w[2].is_ascii_whitespace();
            text.as_bytes()[from..from + PIECE].windows(3).position(is_gap).map(|at| from + at + 1)
        };
        let end =
            between_words(b' ').or(between_words(b'\n').map(|at| at + 1)).unwrap_or(text.ceil_char_boundary(from));
        pieces.push(start..end);
        start = end;
    }
    pieces.push(start..text.len());
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_cover_the_text_and_end_between_words() {
        for (unit, next) in [("two  words. ", " "), ("一行\n", "一"), ("無", "無")] {
            let text = unit.repeat(PIECE);
            let pieces = pieces(&text);
            assert!(pieces.len() > 1 && pieces.iter().all(|piece| piece.len() <= 2 * PIECE));
            assert_eq!(pieces.iter().map(|piece| &text[piece.clone()]).collect::<String>(), text);
            assert!(pieces[1..].iter().all(|piece| text[piece.start..].starts_with(next)), "{unit}");
        }
    }
}
