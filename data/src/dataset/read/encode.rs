//! The texts of a row as documents of tokens.

use std::path::Path;

use super::Text;
use super::windows::{self, Located};
use crate::dataset::batch::Document;
use crate::tokenizer::Scored;
use crate::{Error, IGNORED, Result, Tokenizer};

/// A text of more bytes than this is tokenized in windows, to save memory.
const LONG_TEXT: usize = 1 << 18;

/// Gives `take` the tokens of a text, run by run.
fn for_each_run(tokenizer: &Tokenizer, text: String, mut take: impl FnMut(&[Located])) -> Result<()> {
    if text.len() <= LONG_TEXT {
        return tokenizer.encode_located(&text).map(|tokens| take(&tokens));
    }
    if tokenizer.is_bytes() {
        text.bytes().zip(0..).for_each(|(byte, at)| take(&[(byte.into(), at..at + 1)]));
        return Ok(());
    }
    let encoded = windows::encode(tokenizer, &mut Text::whole(text, Path::new("")), |run, _| {
        take(run);
        Ok(())
    });
    encoded.map_err(|error| if let Error::File { reason, .. } = error { Error::Invalid(reason) } else { error })
}

/// All of it is scored.
pub(super) fn text(tokenizer: &Tokenizer, text: String) -> Result<Document> {
    let mut tokens = Vec::new();
    match text.len() > LONG_TEXT {
        true => for_each_run(tokenizer, text, |run| tokens.extend(run.iter().map(|(token, _)| token)))?,
        false => tokens = tokenizer.encode_part(&text)?,
    }
    Ok(Document { tokens: tokenizer.surround(tokens), labels: None })
}

/// With no tokens around it.
pub(super) fn scored(tokenizer: &Tokenizer, Scored { text, spans, by_overlap }: Scored) -> Result<Document> {
    let (mut spans, mut tokens, mut labels) = (spans.iter().peekable(), Vec::new(), Vec::new());
    for_each_run(tokenizer, text, |run| {
        for (token, bytes) in run {
            let first = if by_overlap { bytes.start } else { bytes.end.saturating_sub(1) };
            while spans.next_if(|span| span.end <= first).is_some() {}
            tokens.push(*token);
            labels.push(if spans.peek().is_some_and(|span| span.start < bytes.end) {
                *token as i32
            } else {
                IGNORED as i32
            });
        }
    })?;
    Ok(Document { tokens, labels: Some(labels) })
}

/// The two texts are tokenized as one, and then get `end` unless they end so already.
pub(super) fn completion(
    tokenizer: &Tokenizer,
    prompt: String,
    completion: &str,
    end: Option<u32>,
) -> Result<Document> {
    let spans = std::iter::once(prompt.len()..usize::MAX).collect();
    let Document { mut tokens, labels } =
        scored(tokenizer, Scored { text: prompt + completion, spans, by_overlap: false })?;
    let mut labels = labels.unwrap_or_default();
    let end = end.filter(|&end| labels.last() != Some(&(end as i32)));
    tokens.extend(end);
    let around = tokenizer.around().lacking(&tokens, &tokens);
    labels.splice(..0, around.before.iter().map(|_| IGNORED as i32));
    labels.extend(end.iter().chain(&around.after).map(|&token| token as i32));
    tokens.splice(..0, around.before);
    tokens.extend(around.after);
    Ok(Document { tokens, labels: Some(labels) })
}
