//! Qwen2: Llama with biases for queries, keys and values, and a sliding window in some blocks.

use serde_json::Value;

use super::llama::{self, Defaults, LLAMA};
use crate::Result;
use crate::lm::config::Config;
use crate::lm::decoder::{AttentionSpec, Decoder, Family};

const QWEN2: Family = Family { class: "Qwen2ForCausalLM", ..LLAMA };

pub(super) const DEFAULTS: Defaults =
    Defaults { vocabulary: 151_936, intermediate_size: 22016, context: 32768, key_heads: Some(32), ..Defaults::LLAMA };

pub(super) fn read(config: &Config) -> Result<Decoder> {
    with_attention(llama::read_sizes(config, &QWEN2, DEFAULTS)?, [true, false], config)
}

/// Gives each block its window, and these biases of attention's inputs and of its output.
pub(super) fn with_attention(mut decoder: Decoder, [bias, output_bias]: [bool; 2], config: &Config) -> Result<Decoder> {
    for (window, block) in windows(config, decoder.blocks.len())?.into_iter().zip(&mut decoder.blocks) {
        block.attention = AttentionSpec { window, bias, output_bias, ..block.attention };
    }
    Ok(decoder)
}

/// `layer_types` says which blocks have the window. Without it, those from `max_window_layers` on do.
fn windows(config: &Config, blocks: usize) -> Result<Vec<Option<usize>>> {
    let is_used = config.flag("use_sliding_window", false)?;
    let window = if is_used { config.size_or_null("sliding_window", 4096)? } else { None };
    let first = config.count("max_window_layers", 28)?;
    let by_number = || (0..blocks).map(|block| window.filter(|_| block >= first)).collect();
    Ok(windows_by_type(config, blocks, window)?.unwrap_or_else(by_number))
}

/// The same. Without `layer_types`, all blocks have it but the last of each `period`.
pub(super) fn windows_in_turn(
    config: &Config,
    blocks: usize,
    window: Option<usize>,
    period: usize,
) -> Result<Vec<Option<usize>>> {
    let in_turn = || (1..=blocks).map(|block| window.filter(|_| !block.is_multiple_of(period))).collect();
    Ok(windows_by_type(config, blocks, window)?.unwrap_or_else(in_turn))
}

/// Each block's window, if the config has `layer_types`.
pub(super) fn windows_by_type(
    config: &Config,
    blocks: usize,
    window: Option<usize>,
) -> Result<Option<Vec<Option<usize>>>> {
    let Some(types) = config.layer_types(blocks)? else { return Ok(None) };
    let of_type = |kind: &Value| match kind.as_str() {
        Some("full_attention") => Ok(None),
        Some("sliding_attention") if window.is_some() => Ok(window),
        Some("sliding_attention") => {
            Err(config.error("layer_types has sliding_attention, but no sliding_window is used"))
        }
        _ => Err(config.error(format!("layer_types has {kind}, which is not implemented"))),
    };
    types.iter().map(|kind| of_type(kind).map(Some)).collect()
}
