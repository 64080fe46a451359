//! Running text as one stream of tokens.

use super::{Rules, Text, windows};
use crate::Result;

/// Gives `take` the tokens that the text gets as one document, run by run. The last is the end token, if that is asked for.
pub(super) fn tokenize(text: &mut Text, rules: &Rules, mut take: impl FnMut(&[u32]) -> Result<()>) -> Result<()> {
    let (tokenizer, around, end) = (rules.tokenizer, rules.tokenizer.around(), rules.end_of_text()?);
    rules.check_tokens(&[&around.before[..], &around.after].concat()).map_err(|reason| text.error(0, reason))?;
    // The first and the last tokens are held back, since they decide what goes around the text.
    let (mut held, mut has_started) = (Vec::new(), false);
    let mut pass_on = |held: &mut Vec<u32>, kept: usize| {
        if !has_started && (kept == 0 || held.len() >= around.before.len()) {
            has_started = true;
            take(&around.lacking(held, &[]).before)?;
        }
        let count = if has_started { held.len().saturating_sub(kept) } else { 0 };
        take(&held[..count])?;
        held.drain(..count);
        Ok(())
    };
    let kept = around.after.len().max(1);
    if tokenizer.is_bytes() {
        encode_bytes(text, rules, |bytes| {
            held.extend(bytes.iter().map(|&byte| u32::from(byte)));
            pass_on(&mut held, kept)
        })?;
    } else {
        windows::encode(tokenizer, text, |tokens, text| {
            for (token, bytes) in tokens {
                rules.check_tokens(&[*token]).map_err(|reason| text.error(bytes.start, reason))?;
                held.push(*token);
            }
            pass_on(&mut held, kept)
        })?;
    }
    let after = around.lacking(&[], &held).after;
    held.extend(&after);
    held.extend(end.filter(|end| held.last() != Some(end)));
    pass_on(&mut held, 0)
}

fn encode_bytes(text: &mut Text, rules: &Rules, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let mut start = 0;
    loop {
        text.fill(start + 1)?;
        let bytes = text.bytes(start..text.end());
        if rules.vocabulary < 256 {
            for (&byte, offset) in bytes.iter().zip(start..) {
                rules.check_tokens(&[byte.into()]).map_err(|reason| text.error(offset, reason))?;
            }
        }
        take(bytes)?;
        if text.is_finished() {
            return Ok(());
        }
        start = text.end();
        text.discard(start);
    }
}
