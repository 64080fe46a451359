//! Files of bare tokens, as nanoGPT writes them, or with the header of llm.c.

use std::io::Read;
use std::path::Path;

use super::{Rules, Source};
use crate::dataset::DataFormat;
use crate::{Error, Result};

const CHUNK: usize = 1 << 18;
/// llm.c's header is 256 numbers of 4 bytes: one of these, which tells a token's width, a version, and the count.
const HEADER: usize = 1024;
const HEADER_STARTS: [(u32, usize); 2] = [(20240520, 2), (20240801, 4)];

/// Gives `take` the tokens, run by run.
pub(super) fn read(
    mut source: Source,
    path: &Path,
    format: DataFormat,
    rules: &Rules,
    mut take: impl FnMut(&[u32]) -> Result<()>,
) -> Result<()> {
    let at_token = |index: usize, reason: String| Error::file(path, format!("at token {}, {reason}", index + 1));
    let (mut width, mut promised, mut count) = (if format == DataFormat::U32 { 4 } else { 2 }, None, 0);
    for index in 0.. {
        let mut chunk = Vec::with_capacity(CHUNK);
        let read = source.by_ref().take(CHUNK as u64).read_to_end(&mut chunk);
        let is_last = read.map_err(|error| at_token(count + chunk.len() / width, error.to_string()))? < CHUNK;
        let mut bytes = &chunk[..];
        if let Some((own_width, tokens)) = header(bytes).filter(|_| index == 0) {
            (width, promised, bytes) = (own_width, Some(tokens), &bytes[HEADER..]);
        }
        let tokens = decode(bytes, width);
        if index == 0 && promised.is_none() && rules.format != Some(DataFormat::U16) && are_halves(&tokens, width) {
            return Err(Error::file(
                path,
                match width {
                    2 => "its tokens seem to have 4 bytes each: set the data format to u32, or to u16 if they do not",
                    _ => "its tokens seem to have 8 bytes each: save them as uint16 or uint32",
                },
            ));
        }
        if let Err(reason) = rules.check_tokens(&tokens) {
            let first = tokens.iter().take_while(|&&token| (token as usize) < rules.vocabulary).count();
            let advice = format!("The file was read as u{}, and must have this model's tokens", 8 * width);
            return Err(at_token(count + first, format!("{reason}. {advice}")));
        }
        count += tokens.len();
        if !bytes.len().is_multiple_of(width) {
            return Err(at_token(count, format!("the file ends within a token of {width} bytes: it is cut short")));
        }
        take(&tokens)?;
        if is_last {
            break;
        }
    }
    match promised.filter(|&promised| promised != count) {
        Some(promised) => Err(Error::file(path, format!("it has {count} tokens, but its header says {promised}"))),
        None => Ok(()),
    }
}

/// The width and the count of the tokens, if there is a header.
fn header(bytes: &[u8]) -> Option<(usize, usize)> {
    let numbers = decode(bytes.get(..HEADER)?, 4);
    let (_, width) = HEADER_STARTS.into_iter().find(|&(start, _)| start == numbers[0])?;
    numbers[3..].iter().all(|&unused| unused == 0).then_some((width, numbers[2] as usize))
}

fn decode(bytes: &[u8], width: usize) -> Vec<u32> {
    match width {
        2 => bytes.as_chunks().0.iter().map(|&token| u16::from_le_bytes(token).into()).collect(),
        _ => bytes.as_chunks().0.iter().map(|&token| u32::from_le_bytes(token)).collect(),
    }
}

/// Whether every second token is as small as the upper half of a wider one would be, while the others are not.
fn are_halves(tokens: &[u32], width: usize) -> bool {
    let (pairs, upper) = (tokens.as_chunks::<2>().0, if width == 2 { 4 } else { 0 });
    pairs.len() >= 8 && pairs.iter().all(|pair| pair[1] <= upper) && pairs.iter().any(|pair| pair[0] > upper)
}
