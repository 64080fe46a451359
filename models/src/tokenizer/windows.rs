//! Gives a long text the tokens that it would get in one piece, without holding the tokenizer's memory for all of it.
//!
//! A tokenizer treats the ends of its input specially: it may add or strip a space, or cut a word or an added token in
//! two. So windows overlap, and one takes over from the other only where both give the same tokens, far from their
//! ends. Where they differ, the first window grows until it meets one that agrees.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::path::Path;

use rayon::prelude::*;

use super::{Tokenizer, failed};
use crate::source::line_of;
use crate::{Error, Result};

/// A tokenizer needs about a hundred times its input in memory, so a window starts every this many bytes.
const STRIDE: usize = 1 << 16;
/// How far a window reaches into each neighbour's part. They are compared on the inner half of that.
const OVERLAP: usize = 1 << 11;
/// The most strides that one window may grow to.
const LONGEST: usize = 256;
/// Windows encoded at once, in parallel.
const ROUND: usize = 32;

/// A token, and the byte of the text at which it starts.
pub(crate) type Located = (u32, usize);

impl Tokenizer {
    /// Gives `take` the tokens of `text` run by run, with none around them. `path` is for errors.
    pub(crate) fn encode_long(
        &self,
        text: &str,
        path: &Path,
        take: impl FnMut(&[Located]) -> Result<()>,
    ) -> Result<()> {
        let Some(loaded) = self.usable()? else { unreachable!("bytes need no windows") };
        let windows = Windows { tokenizer: &loaded.inner, text };
        // A pool of its own, whose threads are gone before a launch changes the environment.
        let (mut threads, cores) = (Vec::new(), std::thread::available_parallelism().map_or(1, usize::from));
        let spawn =
            |thread: rayon::ThreadBuilder| std::thread::Builder::new().spawn(|| thread.run()).map(|t| threads.push(t));
        let pool = rayon::ThreadPoolBuilder::new().num_threads(cores).spawn_handler(spawn).build();
        let pool = pool.map_err(|error| Error::Invalid(format!("no threads to tokenize with: {error}")))?;
        let joined = windows.join(&pool, path, take);
        drop(pool);
        threads.into_iter().for_each(|thread| drop(thread.join()));
        joined
    }
}

struct Windows<'a> {
    tokenizer: &'a tokenizers::Tokenizer,
    text: &'a str,
}

impl Windows<'_> {
    /// The tokens of these strides, and of the overlap on both sides.
    fn encode(&self, strides: Range<usize>) -> Result<Vec<Located>> {
        let start = self.text.floor_char_boundary((strides.start * STRIDE).saturating_sub(OVERLAP));
        let end = self.text.ceil_char_boundary(strides.end * STRIDE + OVERLAP);
        let encoding = self.tokenizer.encode(&self.text[start..end], false).map_err(failed)?;
        Ok(encoding.get_ids().iter().zip(encoding.get_offsets()).map(|(&id, span)| (id, start + span.0)).collect())
    }

    fn join(
        &self,
        pool: &rayon::ThreadPool,
        path: &Path,
        mut take: impl FnMut(&[Located]) -> Result<()>,
    ) -> Result<()> {
        // The last window takes the remainder, so that no comparison is near the end of the text.
        let count = self.text.len().saturating_sub(OVERLAP).div_ceil(STRIDE).max(1);
        let (mut strides, mut tokens, mut taken) = (0..1, self.encode(0..1)?, 0);
        let mut ahead = VecDeque::new();
        while strides.end < count {
            if ahead.is_empty() {
                let round = (strides.end..count.min(strides.end + ROUND)).into_par_iter();
                ahead = pool.install(|| round.map(|index| self.encode(index..index + 1)).collect::<Result<_>>())?;
            }
            let next = ahead.pop_front().unwrap_or_default();
            let (here, there) = (compared(&tokens, strides.end), compared(&next, strides.end));
            // Where one token repeats, two windows can agree by chance.
            let is_varied = tokens[here.clone()].iter().map(|token| token.0).collect::<BTreeSet<_>>().len() > 1;
            if is_varied && tokens[here.clone()] == next[there.clone()] {
                take(&tokens[taken..here.start])?;
                (strides, tokens, taken) = (strides.end..strides.end + 1, next, there.start);
            } else if strides.len() < LONGEST {
                ahead.drain(..ahead.len().min(strides.len() - 1));
                strides.end = count.min(strides.end + strides.len());
                tokens = self.encode(strides.clone())?;
            } else {
                let line = line_of(self.text.as_bytes(), strides.start * STRIDE);
                let reason = format!(
                    "from here, {} MiB of text have no place where the tokenizer can be restarted: give it as rows",
                    (LONGEST * STRIDE) >> 20
                );
                return Err(Error::line(path, line, reason));
            }
        }
        take(&tokens[taken..])
    }
}

/// Which of a window's tokens start near the beginning of this stride.
fn compared(tokens: &[Located], stride: usize) -> Range<usize> {
    let first_from = |byte: usize| tokens.iter().position(|token| token.1 >= byte).unwrap_or(tokens.len());
    first_from(stride * STRIDE - OVERLAP / 2)..first_from(stride * STRIDE + OVERLAP / 2)
}
