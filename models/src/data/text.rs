//! Running text as one stream of tokens, in the fewest bytes that hold them.

use std::ops::Range;
use std::path::Path;

use super::released::Correction;
use super::{beyond_vocabulary, released};
use crate::source::line_of;
use crate::{Error, Result, Tokenizer};

pub(super) enum Stream {
    Bytes(Vec<u8>),
    Short(Vec<u16>),
    Long(Vec<u32>),
}

impl Stream {
    /// The tokens that the text gets as one document, and then `end` unless that is the last already.
    pub fn new(
        text: String,
        path: &Path,
        tokenizer: &Tokenizer,
        vocabulary: usize,
        end: Option<u32>,
    ) -> Result<(Self, Option<Correction>)> {
        let check = |token: u32, offset: usize| match (token as usize) < vocabulary {
            true => Ok(()),
            false => {
                Err(Error::line(path, line_of(text.as_bytes(), offset), beyond_vocabulary("token", token, vocabulary)))
            }
        };
        let mut correction = None;
        let mut stream = if tokenizer.is_bytes() {
            text.bytes().enumerate().try_for_each(|(offset, byte)| check(byte.into(), offset))?;
            match end {
                Some(256..) => Self::Long(text.bytes().map(u32::from).collect()),
                _ => Self::Bytes(text.into_bytes()),
            }
        } else {
            let mut stream = if vocabulary <= 1 << 16 { Self::Short(Vec::new()) } else { Self::Long(Vec::new()) };
            tokenizer.encode_long(&text, path, |tokens| {
                tokens.iter().try_for_each(|&(token, offset)| check(token, offset))?;
                stream.insert(stream.len(), tokens.iter().map(|&(token, _)| token));
                Ok(())
            })?;
            let (around, length) = (tokenizer.around(), stream.len());
            let first = stream.get(0..around.before.len().min(length));
            let around = around.lacking(&first, &stream.get(length.saturating_sub(around.after.len())..length));
            around.before.iter().chain(&around.after).try_for_each(|&token| check(token, 0))?;
            correction = released::of_text(&text, tokenizer, &around)?;
            stream.insert(length, around.after.into_iter());
            stream.insert(0, around.before.into_iter());
            stream
        };
        let length = stream.len();
        stream.insert(length, end.filter(|&end| stream.get(length.saturating_sub(1)..length) != [end]).into_iter());
        Ok((stream, correction))
    }

    fn insert(&mut self, at: usize, more: impl Iterator<Item = u32>) {
        match self {
            Self::Bytes(tokens) => drop(tokens.splice(at..at, more.map(|token| token as u8))),
            Self::Short(tokens) => drop(tokens.splice(at..at, more.map(|token| token as u16))),
            Self::Long(tokens) => drop(tokens.splice(at..at, more)),
        }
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
