//! Each family reads its `config.json` into a [`Decoder`], and does nothing else.

mod experts;
mod gemma3;
mod gpt2;
mod gpt_oss;
mod llama;
mod mistral;
mod mixtral;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod rope;

use serde_json::json;

use super::config::Config;
use super::decoder::Decoder;
use crate::Result;

type Reader = fn(&Config) -> Result<Decoder>;

/// By their `model_type`.
const FAMILIES: [(&str, Reader); 12] = [
    ("gemma3_text", gemma3::read),
    ("gpt2", gpt2::read),
    ("gpt_oss", gpt_oss::read),
    ("llama", llama::read),
    ("ministral", mistral::read),
    ("mistral", mistral::read),
    ("mixtral", mixtral::read),
    ("qwen2", qwen2::read),
    ("qwen3", qwen3::read),
    ("qwen3_5_moe_text", qwen3_5::read_with_experts),
    ("qwen3_5_text", qwen3_5::read),
    ("qwen3_moe", qwen3_moe::read),
];

/// The models that have vision too. The type of their text model is theirs with `_text`.
const WITH_VISION: [&str; 3] = ["gemma3", "qwen3_5", "qwen3_5_moe"];
/// Where their configs have that of their text model.
pub(super) const TEXT_CONFIG: &str = "text_config";

/// The config of the text model, if it is within that of a model with vision.
pub(super) fn text_config(config: &Config) -> Result<Option<Config>> {
    let kind = config.find(&["model_type"]).and_then(|(_, kind)| kind.as_str());
    let Some(kind) = kind.filter(|kind| WITH_VISION.contains(kind)).map(|kind| json!(format!("{kind}_text"))) else {
        return Ok(None);
    };
    let mut text = config.section(TEXT_CONFIG)?.ok_or_else(|| config.error(format!("it has no {TEXT_CONFIG}")))?;
    text.only("model_type", std::slice::from_ref(&kind))?;
    text.entries.insert("model_type".into(), kind);
    // Releases of transformers differ in which of the two they read. Files with a head of their own untie it again.
    const TIED: &str = "tie_word_embeddings";
    if config.find(&[TIED]).is_some() {
        text.entries.insert(TIED.into(), json!(config.flag(TIED, false)? || text.flag(TIED, false)?));
    }
    Ok(Some(text))
}

pub(super) fn read_decoder(config: &Config) -> Result<Decoder> {
    config.only("transformers_weights", &[json!(super::weights::SINGLE), json!(super::weights::INDEX)])?;
    let text = text_config(config)?;
    let config = text.as_ref().unwrap_or(config);
    config.only("pruned_heads", &[json!({})])?;
    config.only("is_causal", &[json!(true)])?;
    for key in ["per_layer_config", "attention_chunk_size"] {
        config.only(key, &[json!({})])?;
    }
    let kind = config.find(&["model_type"]).map(|(_, kind)| kind);
    if let Some((_, read)) = FAMILIES.iter().find(|(name, _)| kind.is_some_and(|kind| kind == name)) {
        return read(config);
    }
    let mut known: Vec<_> = FAMILIES.iter().map(|(name, _)| *name).chain(WITH_VISION).collect();
    known.sort_unstable();
    Err(config.error(match kind {
        Some(kind) => format!("model_type is {kind}, which is not implemented: it must be one of {}", known.join(", ")),
        None => format!("it has no model_type, which must be one of {}", known.join(", ")),
    }))
}
