//! Text to tokens and back.

mod chat;
mod classes;
mod conversations;
mod folder;
mod settings;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use girandole_runtime::Key;
use serde_json::{Map, Value, json};
use tokenizers::{Encoding, PostProcessor, PostProcessorWrapper, Token};

use self::chat::Templates;
pub(crate) use self::chat::{Chat, Scored};
pub use self::folder::VOCABULARY_FILES;
pub use self::settings::SETTINGS_FILES;
use crate::text_file::{parse_object, read_text};
use crate::{Error, Result};

/// A Hugging Face tokenizer, or one token for each byte.
#[derive(Clone)]
pub struct Tokenizer(Kind);

#[derive(Clone)]
enum Kind {
    Bytes,
    Loaded(Arc<Loaded>),
    /// Why its tokens cannot be had. Only text needs them, so rows of `input_ids` still train.
    Unusable(Arc<str>),
}

struct Loaded {
    /// It has no post-processor: `around` stands for that.
    inner: tokenizers::Tokenizer,
    around: Around,
    end_token: Option<u32>,
    templates: Templates,
}

/// The tokens that go before and after each text.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Around {
    pub before: Vec<u32>,
    pub after: Vec<u32>,
}

impl Around {
    fn of(processor: Option<&PostProcessorWrapper>) -> tokenizers::Result<Self> {
        const TEXT: u32 = u32::MAX;
        let Some(processor) = processor else { return Ok(Self::default()) };
        let text = Encoding::from_tokens(vec![Token::new(TEXT, "a".into(), (0, 1))], 0);
        // The crate panics on a template that names a token it does not list.
        let processed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| processor.process(text, None, true)));
        let processed = processed.map_err(|_| "its post_processor is incomplete")??;
        match processed.get_ids().split(|&token| token == TEXT).collect::<Vec<_>>()[..] {
            [before, after] => Ok(Self { before: before.into(), after: after.into() }),
            _ => Err("its post_processor does not hold the text exactly once".into()),
        }
    }

    /// What a text with these first and last tokens still lacks. One that spells out its start token gets no second.
    pub fn lacking(&self, first: &[u32], last: &[u32]) -> Self {
        let unless = |has: bool, tokens: &[u32]| if has { Vec::new() } else { tokens.to_vec() };
        Self {
            before: unless(first.starts_with(&self.before), &self.before),
            after: unless(last.ends_with(&self.after), &self.after),
        }
    }
}

impl Tokenizer {
    /// One token for each byte of UTF-8.
    pub fn bytes() -> Self {
        Self(Kind::Bytes)
    }

    /// Reads a `tokenizer.json` alone, without its padding, truncation or BPE dropout. A
    /// `LanguageModel` also reads the settings in the other files of its folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (inner, around) =
            build(parse_object(&read_text(path)?, path)?).map_err(|error| Error::file(path, error))?;
        Ok(Self::loaded(Loaded { inner, around, end_token: None, templates: Templates::none() }))
    }

    fn loaded(loaded: Loaded) -> Self {
        Self(Kind::Loaded(Arc::new(loaded)))
    }

    /// One that gives this error when it is first given text. Rows of `input_ids` need none.
    pub fn unusable(reason: Error) -> Self {
        Self(Kind::Unusable(reason.to_string().into()))
    }

    /// The tokens of a whole text, with any that the tokenizer puts around one, unless the text has them already.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.surround(self.encode_part(text)?))
    }

    /// Puts the tokens around a text's that it lacks.
    pub(crate) fn surround(&self, mut tokens: Vec<u32>) -> Vec<u32> {
        let around = self.around();
        let lacking = around.lacking(&tokens, &tokens);
        tokens.splice(..0, lacking.before.iter().copied());
        tokens.extend(&lacking.after);
        tokens
    }

    /// The text of some tokens. What is not text becomes U+FFFD.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        let Some(loaded) = self.usable()? else {
            let bytes: Vec<u8> = tokens.iter().map(|&token| u8::try_from(token).unwrap_or(0xff)).collect();
            return Ok(String::from_utf8_lossy(&bytes).into_owned());
        };
        loaded.inner.decode(tokens, false).map_err(failed)
    }

    /// Whether it is [`bytes`](Self::bytes).
    pub fn is_bytes(&self) -> bool {
        matches!(self.0, Kind::Bytes)
    }

    /// Its `eos_token`.
    pub fn end_token(&self) -> Option<u32> {
        self.usable().ok()??.end_token
    }

    pub(crate) fn around(&self) -> Around {
        self.usable().ok().flatten().map(|loaded| loaded.around.clone()).unwrap_or_default()
    }

    /// The tokens of a part of a text, with none around them.
    pub(crate) fn encode_part(&self, text: &str) -> Result<Vec<u32>> {
        let Some(loaded) = self.usable()? else { return Ok(text.bytes().map(u32::from).collect()) };
        Ok(loaded.inner.encode_fast(text, false).map_err(failed)?.get_ids().into())
    }

    /// [`encode_part`](Self::encode_part), with the bytes of each token.
    pub(crate) fn encode_located(&self, text: &str) -> Result<Vec<(u32, Range<usize>)>> {
        let Some(loaded) = self.usable()? else {
            return Ok(text.bytes().zip(0..).map(|(byte, at)| (byte.into(), at..at + 1)).collect());
        };
        let encoding = loaded.inner.encode(text, false).map_err(failed)?;
        Ok(encoding
            .get_ids()
            .iter()
            .zip(encoding.get_offsets())
            .map(|(&token, span)| (token, span.0..span.1))
            .collect())
    }

    /// A hash of all that decides its tokens, chat templates included.
    pub fn fingerprint(&self) -> Result<u64> {
        let text = match &self.0 {
            Kind::Bytes => String::new(),
            Kind::Unusable(reason) => reason.to_string(),
            Kind::Loaded(loaded) => {
                let Loaded { inner, around: Around { before, after }, end_token, templates } = &**loaded;
                let settings = (before, after, end_token, inner.get_encode_special_tokens());
                format!("{} {settings:?} {}", inner.to_string(false).map_err(failed)?, templates.describe())
            }
        };
        Ok(Key::new(0).with_text(&text).bits())
    }

    /// A checksum of each token's text, unless it is unusable. Checkpoints hold it, so it must never change.
    pub fn vocabulary_checksum(&self) -> Option<u32> {
        let Some(Loaded { inner, .. }) = self.usable().ok()? else { return Some(0) };
        let mut hasher = crc32fast::Hasher::new();
        for token in 0..inner.get_vocab_size(true) as u32 {
            hasher.update(inner.id_to_token(token).unwrap_or_default().as_bytes());
            hasher.update(&[0xff]);
        }
        Some(hasher.finalize())
    }

    /// The same for the text of its chat template, if it has one.
    pub fn template_checksum(&self) -> Option<u32> {
        self.usable().ok()??.templates.source().map(|source| crc32fast::hash(source.as_bytes()))
    }

    /// `None` for bytes.
    fn usable(&self) -> Result<Option<&Loaded>> {
        match &self.0 {
            Kind::Bytes => Ok(None),
            Kind::Loaded(loaded) => Ok(Some(loaded)),
            Kind::Unusable(reason) => Err(Error::Invalid(reason.to_string())),
        }
    }
}

/// A tokenizer from the contents of a `tokenizer.json`. It gives the same tokens each time, and cuts and pads nothing.
fn build(mut file: Map<String, Value>) -> tokenizers::Result<(tokenizers::Tokenizer, Around)> {
    file.retain(|key, _| key != "padding" && key != "truncation");
    if let Some(Value::Object(model)) = file.get_mut("model") {
        model.remove("dropout");
    }
    let mut tokenizer: tokenizers::Tokenizer = Value::Object(file).to_string().parse()?;
    let around = Around::of(tokenizer.get_post_processor())?;
    tokenizer.with_post_processor(None::<PostProcessorWrapper>);
    Ok((tokenizer, around))
}

fn failed(error: tokenizers::Error) -> Error {
    Error::Invalid(format!("the tokenizer failed: {error}"))
}

/// A `tokenizer.json` whose tokens are bytes.
pub fn byte_tokenizer_json() -> String {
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
