//! Gives a long text the tokens that it would get in one piece, without holding all of it.
//!
//! A tokenizer treats the ends of its input specially: it may add or strip a space, or cut a word or an added token in
//! two. So windows overlap, and one takes over from the other only where both give the same tokens, far from their
//! ends. Where they differ, the first window grows until it meets one that agrees.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use rayon::prelude::*;

use super::Text;
use crate::{Result, Tokenizer};

/// A tokenizer needs about a hundred times its input in memory, so a window starts every this many bytes.
const STRIDE: usize = 1 << 16;
/// How far a window reaches into each neighbour's part. They are compared on the inner half of that.
const OVERLAP: usize = 1 << 11;
/// The most strides that one window may grow to.
const LONGEST: usize = 32;

/// A token, and its bytes in the text.
pub(super) type Located = (u32, Range<usize>);

/// Gives `take` the tokens of `text` run by run, with none around them. The text still holds each run when it is given.
pub(super) fn encode(
    tokenizer: &Tokenizer,
    text: &mut Text,
    mut take: impl FnMut(&[Located], &Text) -> Result<()>,
) -> Result<()> {
    // Windows that are encoded at once, in parallel.
    let round = 8 * rayon::current_num_threads().max(2);
    let (mut strides, mut count, mut taken) = (0..1, read_strides(text, round + 2)?, 0);
    let (mut tokens, mut ahead) = (window(tokenizer, text, 0..1)?, VecDeque::new());
    while strides.end < count {
        if ahead.is_empty() {
            let indices = (strides.end..count.min(strides.end + round)).into_par_iter();
            ahead = indices.map(|index| window(tokenizer, text, index..index + 1)).collect::<Result<_>>()?;
        }
        let next = ahead.pop_front().unwrap_or_default();
        let (here, there) = (compared(&tokens, strides.end), compared(&next, strides.end));
        // Where one token repeats, two windows can agree by chance.
        let is_varied = tokens[here.clone()].iter().map(|token| token.0).collect::<BTreeSet<_>>().len() > 1;
        if is_varied && tokens[here.clone()] == next[there.clone()] {
            take(&tokens[taken..here.start], text)?;
            (strides, tokens, taken) = (strides.end..strides.end + 1, next, there.start);
            text.discard(strides.start * STRIDE - OVERLAP);
            count = read_strides(text, strides.end + round + 1)?;
        } else if strides.len() < LONGEST {
            ahead.drain(..ahead.len().min(strides.len() - 1));
            count = read_strides(text, strides.end + strides.len() + round + 1)?;
            strides.end = count.min(strides.end + strides.len());
            tokens = window(tokenizer, text, strides.clone())?;
        } else {
            let reason = format!(
                "the text has a stretch past the limit of {} MiB in which the tokenizer cannot be restarted",
                (LONGEST * STRIDE) >> 20
            );
            return Err(text.error(strides.start * STRIDE, reason));
        }
    }
    take(&tokens[taken..], text)
}

/// Reads on to this many strides, and returns how many are known. The last of a text takes its remainder, so that no
/// comparison is near the end.
fn read_strides(text: &mut Text, wanted: usize) -> Result<usize> {
    text.fill(wanted * STRIDE + OVERLAP)?;
    Ok(text.end().saturating_sub(OVERLAP).div_ceil(STRIDE).max(1))
}

/// The tokens of these strides, and of the overlap on both sides.
fn window(tokenizer: &Tokenizer, text: &Text, strides: Range<usize>) -> Result<Vec<Located>> {
    let start = text.floor((strides.start * STRIDE).saturating_sub(OVERLAP));
    let mut tokens = tokenizer.encode_located(text.get(start..text.ceil(strides.end * STRIDE + OVERLAP)))?;
    tokens.iter_mut().for_each(|token| token.1 = token.1.start + start..token.1.end + start);
    Ok(tokens)
}

/// Which of a window's tokens start near the beginning of this stride.
fn compared(tokens: &[Located], stride: usize) -> Range<usize> {
    let first_from = |byte: usize| tokens.iter().position(|token| token.1.start >= byte).unwrap_or(tokens.len());
    first_from(stride * STRIDE - OVERLAP / 2)..first_from(stride * STRIDE + OVERLAP / 2)
}
