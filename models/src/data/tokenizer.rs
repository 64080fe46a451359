//! Text to tokens and back.

use std::path::Path;
use std::sync::Arc;

use serde_json::json;

use super::read_text;
use crate::{Error, Result};

/// A Hugging Face tokenizer, or one token for each byte.
#[derive(Clone)]
pub struct Tokenizer(Option<Arc<tokenizers::Tokenizer>>);

impl Tokenizer {
    /// One token for each byte of UTF-8.
    pub fn bytes() -> Self {
        Self(None)
    }

    /// Reads a `tokenizer.json`. Any padding or truncation that it asks for is left to the dataset.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut tokenizer: tokenizers::Tokenizer =
            read_text(path)?.parse().map_err(|error| Error::file(path, error))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| Error::file(path, error))?;
        Ok(Self(Some(Arc::new(tokenizer))))
    }

    /// The tokens of a whole text, with any that the tokenizer puts around one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let Some(tokenizer) = &self.0 else { return Ok(text.bytes().map(u32::from).collect()) };
        Ok(tokenizer.encode_fast(text, true).map_err(failed)?.get_ids().into())
    }

    /// The text of some tokens. What is not text becomes U+FFFD.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        let Some(tokenizer) = &self.0 else {
            let bytes: Vec<u8> = tokens.iter().map(|&token| u8::try_from(token).unwrap_or(0xff)).collect();
            return Ok(String::from_utf8_lossy(&bytes).into_owned());
        };
        tokenizer.decode(tokens, false).map_err(failed)
    }

    pub(crate) fn is_bytes(&self) -> bool {
        self.0.is_none()
    }

    pub(super) fn inner(&self) -> Option<&tokenizers::Tokenizer> {
        self.0.as_deref()
    }
}

pub(super) fn failed(error: tokenizers::Error) -> Error {
    Error::Invalid(format!("the tokenizer failed: {error}"))
}

/// A `tokenizer.json` whose tokens are bytes.
pub(crate) fn byte_tokenizer_json() -> String {
    // The byte-level format writes a printable byte as itself, and numbers the others from U+0100.
    let mut stand_ins = '\u{100}'..;
    let mut symbol = |byte: u8| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff => char::from(byte).to_string(),
        _ => stand_ins.next().into_iter().collect(),
    };
    let vocab: serde_json::Map<_, _> = (0..=u8::MAX).map(|byte| (symbol(byte), json!(byte))).collect();
    let byte_level =
        json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true });
    let model = json!({ "type": "BPE", "vocab": vocab, "merges": [] });
    json!({ "version": "1.0", "added_tokens": [], "pre_tokenizer": byte_level, "decoder": byte_level, "model": model })
        .to_string()
}
