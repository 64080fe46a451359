//! Mistral: Llama with a sliding window. Ministral has it only in some blocks.

use super::llama::{self, Defaults, LLAMA};
use super::qwen2;
use crate::Result;
use crate::lm::config::Config;
use crate::lm::decoder::{Decoder, Family};

const MISTRAL: Family = Family { class: "MistralForCausalLM", ..LLAMA };
const MINISTRAL: Family = Family { class: "MinistralForCausalLM", ..LLAMA };

pub(super) fn read(config: &Config) -> Result<Decoder> {
    let is_ministral = config.entries.contains_key("layer_types") || config.entries["model_type"] == "ministral";
    let defaults = Defaults { intermediate_size: 14336, context: 131_072, key_heads: Some(8), ..Defaults::LLAMA };
    let mut decoder = llama::read_sizes(config, if is_ministral { &MINISTRAL } else { &MISTRAL }, defaults)?;
    let (window, count) = (config.size_or_null("sliding_window", 4096)?, decoder.blocks.len());
    let windows = qwen2::windows_by_type(config, count, window)?.unwrap_or(vec![window; count]);
    decoder.blocks.iter_mut().zip(windows).for_each(|(block, window)| block.attention.window = window);
    Ok(decoder)
}
