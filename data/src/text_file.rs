//! Turns a file, as people save it, into clean UTF-8 text or JSON.

use std::borrow::Cow;
use std::io::Read;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::{Map, Value};

use crate::{Error, Result};

/// Drops a byte order mark, and turns UTF-16 into UTF-8.
pub(crate) fn decoded(source: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source)
}

/// The file's text, with no byte order mark, and with `\n` for every kind of line ending.
pub fn read_text(path: &Path) -> Result<String> {
    let fail = |error| Error::file(path, error);
    let mut file = decoded(std::fs::File::open(path).map_err(fail)?);
    // The start is judged first, so that a huge or endless binary file is refused at once.
    let mut bytes = Vec::new();
    file.by_ref().take(1 << 16).read_to_end(&mut bytes).map_err(fail)?;
    if bytes.starts_with(b"\x1f\x8b") {
        return Err(Error::file(path, "it is compressed with gzip: unpack it first"));
    }
    if !bytes.contains(&0) {
        file.read_to_end(&mut bytes).map_err(fail)?;
    }
    clean_part(bytes).map_err(|(line, reason)| Error::line(path, line, reason))
}

/// Cleans whole characters and line endings, in place. An error has its line within them.
pub(crate) fn clean_part(mut bytes: Vec<u8>) -> Result<String, (usize, String)> {
    if bytes.contains(&b'\r') {
        let mut after_return = false;
        bytes.retain_mut(|byte| {
            let is_second_half = after_return && *byte == b'\n';
            after_return = *byte == b'\r';
            *byte = if after_return { b'\n' } else { *byte };
            !is_second_half
        });
    }
    let refuse = |bytes: &[u8], at: usize| {
        (line_of(bytes, at), format!("the byte 0x{:02x} is not UTF-8 text: save the file as UTF-8", bytes[at]))
    };
    if bytes.contains(&0) {
        return Err(refuse(&bytes, bytes.iter().take_while(|&&byte| byte != 0).count()));
    }
    String::from_utf8(bytes).map_err(|error| refuse(error.as_bytes(), error.utf8_error().valid_up_to()))
}

/// The line, counted from 1, that holds the byte at `offset`.
pub(crate) fn line_of(bytes: &[u8], offset: usize) -> usize {
    1 + bytes[..offset].iter().filter(|&&byte| byte == b'\n').count()
}

/// The start of a user's text, safe to print.
pub(crate) fn excerpt(text: &str) -> String {
    let start: String = text.chars().take(60).map(|c| if c.is_control() { ' ' } else { c }).collect();
    format!("`{start}{}`", if text.chars().nth(60).is_some() { "..." } else { "" })
}

/// Whether a model's folder has this file. A dead link counts, so that opening it fails, unless an export left it.
pub fn is_present(path: &Path) -> bool {
    let is_exports = |target: &Path| target.iter().any(|part| part == ".girandole-export.tmp");
    path.exists() || path.read_link().is_ok_and(|target| !is_exports(&target))
}

/// A JSON object. Numbers that are not finite become strings, which no reader of a number accepts.
pub fn parse_object(text: &str, path: &Path) -> Result<Map<String, Value>> {
    let object = serde_json::from_str(&replace_non_finite(text, |word| format!("\"{word}\"")));
    object.map_err(|error| Error::file(path, format!("not a JSON object: {error}")))
}

/// Replaces `NaN`, `Infinity` and `-Infinity` outside strings. Python writes them, though JSON has no such words.
pub(crate) fn replace_non_finite(json: &str, replacement: impl Fn(&str) -> String) -> Cow<'_, str> {
    if !json.contains("NaN") && !json.contains("Infinity") {
        return json.into();
    }
    let (bytes, mut replaced) = (json.as_bytes(), String::new());
    let (mut at, mut copied, mut in_string) = (0, 0, false);
    while at < bytes.len() {
        match bytes[at] {
            b'"' => in_string = !in_string,
            b'\\' if in_string => at += 1,
            b'N' | b'I' | b'-' if !in_string => {
                if let Some(word) = ["NaN", "Infinity", "-Infinity"].iter().find(|&word| json[at..].starts_with(word)) {
                    replaced.extend([&json[copied..at], &replacement(word)]);
                    copied = at + word.len();
                    at = copied - 1;
                }
            }
            _ => {}
        }
        at += 1;
    }
    (replaced + &json[copied..]).into()
}
