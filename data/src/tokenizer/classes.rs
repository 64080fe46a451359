//! What transformers 5 makes of each `tokenizer_class`. Any but the plain one takes only the vocabulary and the merges
//! from the files, and brings its own normalizer, pre-tokenizer and defaults.

use serde_json::{Map, Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};

use super::settings::Settings;
use crate::Result;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    /// `tokenizer.json` as it stands.
    Plain,
    Gpt2,
    GptNeoX,
    Qwen2,
    Qwen3_5,
    Gemma,
    Roberta,
    Llama,
    Bert,
    T5,
    XlmRoberta,
}

const END_OF_TEXT: &str = "<|endoftext|>";
const QWEN2_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// The same, where combining marks are part of a word.
const QWEN3_5_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

impl Class {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name.strip_suffix("Fast").unwrap_or(name) {
            "TokenizersBackend" | "PreTrainedTokenizer" | "PythonBackend" | "BloomTokenizer" => Self::Plain,
            "GPT2Tokenizer" => Self::Gpt2,
            "GPTNeoXTokenizer" => Self::GptNeoX,
            "Qwen2Tokenizer" => Self::Qwen2,
            "Qwen3_5Tokenizer" => Self::Qwen3_5,
            "GemmaTokenizer" => Self::Gemma,
            "RobertaTokenizer" => Self::Roberta,
            "LlamaTokenizer" => Self::Llama,
            "BertTokenizer" => Self::Bert,
            "T5Tokenizer" => Self::T5,
            "XLMRobertaTokenizer" => Self::XlmRoberta,
            _ => return None,
        })
    }

    /// The `type` of model that it builds.
    pub fn model(self) -> &'static str {
        match self {
            Self::Bert => "WordPiece",
            Self::T5 | Self::XlmRoberta => "Unigram",
            _ => "BPE",
        }
    }

    /// Whether it can be built from `vocab.json` and `merges.txt`.
    pub fn is_byte_level(self) -> bool {
        matches!(self, Self::Gpt2 | Self::GptNeoX | Self::Qwen2 | Self::Qwen3_5 | Self::Roberta)
    }

    pub fn set_defaults(self, settings: &mut Settings) {
        // In the order bos, eos, unk, sep, pad, cls, mask.
        let tokens = match self {
            Self::Plain => [""; 7],
            Self::Gpt2 => [END_OF_TEXT, END_OF_TEXT, END_OF_TEXT, "", "", "", ""],
            Self::GptNeoX => [END_OF_TEXT, END_OF_TEXT, END_OF_TEXT, "", "<|padding|>", "", ""],
            Self::Gemma => ["<bos>", "<eos>", "<unk>", "", "<pad>", "", "<mask>"],
            Self::Qwen2 | Self::Qwen3_5 => ["", END_OF_TEXT, END_OF_TEXT, "", END_OF_TEXT, "", ""],
            Self::Roberta | Self::XlmRoberta => ["<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"],
            Self::Llama => ["<s>", "</s>", "<unk>", "", "", "", ""],
            Self::Bert => ["", "", "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"],
            Self::T5 => ["", "</s>", "<unk>", "", "<pad>", "", ""],
        };
        for (key, token) in super::settings::NAMED.into_iter().zip(tokens).filter(|(_, token)| !token.is_empty()) {
            settings.default(key, token);
        }
        if self == Self::T5 {
            let count = settings.entries.get("extra_ids").and_then(Value::as_u64).unwrap_or(100).min(1 << 16);
            let sentinels: Vec<_> = (0..count).map(|index| format!("<extra_id_{index}>")).collect();
            settings.default("additional_special_tokens", sentinels);
        }
    }

    /// The keys of the tokens that it puts before and after a text, if it does not leave that to the files.
    pub fn around(self) -> Option<[Option<&'static str>; 2]> {
        match self {
            Self::Roberta | Self::Bert => Some([Some("cls_token"), Some("sep_token")]),
            Self::XlmRoberta => Some([Some("bos_token"), Some("eos_token")]),
            Self::T5 => Some([None, Some("eos_token")]),
            _ => None,
        }
    }

    /// The contents of a `tokenizer.json` that is what the class builds from those of `file`.
    pub fn rebuild(self, mut file: Map<String, Value>, settings: &Settings) -> Result<Map<String, Value>> {
        if self == Self::Plain {
            return Ok(file);
        }
        let mut model = file.remove("model").unwrap_or_default();
        let mut take = |key: &str| model.get_mut(key).map(Value::take).unwrap_or_default();
        let (vocab, merges) = (take("vocab"), take("merges"));
        let prefix_space = settings.flag("add_prefix_space")?.unwrap_or(matches!(self, Self::Llama | Self::XlmRoberta));
        let byte_level = |use_regex: bool| json!(ByteLevel::new(prefix_space, true, use_regex));
        let metaspace = |scheme: PrependScheme, split: bool| json!(Metaspace::new('▁', scheme, split));
        let nfc = json!({ "type": "NFC" });
        let of_pieces = || {
            let spaces = json!({ "type": "Replace", "pattern": { "String": "▁" }, "content": " " });
            vec![spaces, json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })]
        };

        let (mut model, normalizer, pre_tokenizer, decoder) = match self {
            Self::Plain | Self::Gpt2 | Self::Roberta => (json!({}), Value::Null, byte_level(true), byte_level(true)),
            Self::GptNeoX => (json!({}), nfc, byte_level(true), byte_level(true)),
            Self::Gemma => (
                json!({ "fuse_unk": true, "byte_fallback": true, "unk_token": settings.token("unk_token") }),
                json!({ "type": "Replace", "pattern": { "String": " " }, "content": "▁" }),
                json!({ "type": "Split", "pattern": { "String": " " }, "behavior": "MergedWithPrevious", "invert": false }),
                json!({ "type": "Sequence", "decoders": of_pieces() }),
            ),
            Self::Qwen2 | Self::Qwen3_5 => {
                let pattern = json!({ "Regex": if self == Self::Qwen2 { QWEN2_WORDS } else { QWEN3_5_WORDS } });
                let words = json!({ "type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false });
                (
                    json!({}),
                    nfc,
                    json!({ "type": "Sequence", "pretokenizers": [words, byte_level(false)] }),
                    byte_level(true),
                )
            }
            Self::Llama => {
                let scheme = match (prefix_space, settings.flag("legacy")?) {
                    (false, _) => PrependScheme::Never,
                    (true, Some(true)) => PrependScheme::Always,
                    (true, _) => PrependScheme::First,
                };
                let strip = json!({ "type": "Strip", "content": " ", "start": usize::from(prefix_space), "stop": 0 });
                let decoders = [of_pieces(), vec![strip]].concat();
                let model = json!({ "fuse_unk": true, "byte_fallback": true });
                (model, Value::Null, metaspace(scheme, false), json!({ "type": "Sequence", "decoders": decoders }))
            }
            Self::Bert => (
                json!({
                    "unk_token": settings.token("unk_token"),
                    "continuing_subword_prefix": "##",
                    "max_input_chars_per_word": 100,
                }),
                json!({
                    "type": "BertNormalizer",
                    "clean_text": true,
                    "handle_chinese_chars": settings.flag("tokenize_chinese_chars")?.unwrap_or(true),
                    "strip_accents": settings.flag("strip_accents")?,
                    "lowercase": settings.flag("do_lower_case")?.unwrap_or(true),
                }),
                json!({ "type": "BertPreTokenizer" }),
                json!({ "type": "WordPiece", "prefix": "##", "cleanup": true }),
            ),
            Self::T5 | Self::XlmRoberta => {
                let given = file.remove("normalizer").unwrap_or_default();
                let steps = given["normalizers"].as_array().map_or(std::slice::from_ref(&given), Vec::as_slice);
                let precompiled = steps.iter().find(|step| step["type"] == "Precompiled").cloned().unwrap_or_default();
                let spaces = metaspace(
                    if prefix_space || self == Self::T5 { PrependScheme::Always } else { PrependScheme::Never },
                    true,
                );
                let words = json!({ "type": "Sequence", "pretokenizers": [{ "type": "WhitespaceSplit" }, spaces] });
                (json!({ "unk_id": if self == Self::T5 { 2 } else { 3 } }), precompiled, words, spaces)
            }
        };
        (model["type"], model["vocab"]) = (self.model().into(), vocab);
        if self.model() == "BPE" {
            model["merges"] = merges;
        }
        // Any other class sets its own.
        let keeps_post_processor = matches!(self, Self::Gpt2 | Self::Qwen2 | Self::Qwen3_5 | Self::Llama | Self::Gemma);
        file.retain(|key, _| key == "post_processor" && keeps_post_processor);
        let parts =
            [("model", model), ("normalizer", normalizer), ("pre_tokenizer", pre_tokenizer), ("decoder", decoder)];
        file.extend(parts.map(|(key, part)| (key.into(), part)));
        Ok(file)
    }
}
