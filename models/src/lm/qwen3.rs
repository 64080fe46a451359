//! Qwen3: Llama with norms of the queries and keys, and Qwen2's windows.

use super::config::Config;
use super::decoder::{Decoder, Family};
use super::llama::{self, Defaults, LLAMA};
use super::qwen2;
use crate::Result;

const QWEN3: Family =
    Family { class: "Qwen3ForCausalLM", head_norms: Some(["self_attn.q_norm", "self_attn.k_norm"]), ..LLAMA };

pub(super) fn read(config: &Config) -> Result<Decoder> {
    let decoder = llama::read_sizes(config, &QWEN3, Defaults { head_width: Some(128), ..qwen2::DEFAULTS })?;
    let (bias, windows) = (config.flag("attention_bias", false)?, qwen2::windows(config, decoder.blocks)?);
    Ok(Decoder { attention_bias: bias, attention_output_bias: bias, windows, ..decoder })
}
