//! Each family reads its `config.json` into a [`Decoder`], and does nothing else.

mod gpt2;
mod llama;
mod mistral;
mod qwen2;
mod qwen3;
pub(super) mod rope;

use serde_json::json;

use super::config::Config;
use super::decoder::Decoder;
use crate::Result;

pub(super) fn read_decoder(config: &Config) -> Result<Decoder> {
    config.only("pruned_heads", &[json!({})])?;
    config.only("is_causal", &[json!(true)])?;
    config.only("transformers_weights", &[json!(super::weights::SINGLE), json!(super::weights::INDEX)])?;
    for key in ["per_layer_config", "attention_chunk_size"] {
        config.only(key, &[json!({})])?;
    }
    const KNOWN: &str = "gpt2, llama, mistral, ministral, qwen2 or qwen3";
    match config.find(&["model_type"]).map(|(_, kind)| kind) {
        Some(kind) if kind == "gpt2" => gpt2::read(config),
        Some(kind) if kind == "llama" => llama::read(config),
        Some(kind) if kind == "mistral" || kind == "ministral" => mistral::read(config),
        Some(kind) if kind == "qwen2" => qwen2::read(config),
        Some(kind) if kind == "qwen3" => qwen3::read(config),
        Some(kind) => Err(config.error(format!("model_type is {kind}, which is not implemented: it must be {KNOWN}"))),
        None => Err(config.error(format!("it has no model_type, which must be {KNOWN}"))),
    }
}
