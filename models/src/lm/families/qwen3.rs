//! Qwen3: Llama with norms of the queries and keys, and Qwen2's windows.

use super::llama::{self, Defaults, LLAMA};
use super::qwen2;
use crate::Result;
use crate::lm::config::Config;
use crate::lm::decoder::{Decoder, Family};

pub(super) const QWEN3: Family =
    Family { class: "Qwen3ForCausalLM", head_norms: Some(["self_attn.q_norm", "self_attn.k_norm"]), ..LLAMA };

pub(super) fn read(config: &Config) -> Result<Decoder> {
    let decoder = llama::read_sizes(config, &QWEN3, Defaults { head_width: Some(128), ..qwen2::DEFAULTS })?;
    qwen2::with_attention(decoder, [config.flag("attention_bias", false)?; 2], config)
}
