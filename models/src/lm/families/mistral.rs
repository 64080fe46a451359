//! Mistral: Llama with a sliding window.

use super::llama::{self, Defaults, LLAMA};
use crate::Result;
use crate::lm::config::Config;
use crate::lm::decoder::{Decoder, Family};

const MISTRAL: Family = Family { class: "MistralForCausalLM", ..LLAMA };

pub(super) fn read(config: &Config) -> Result<Decoder> {
    // With this key, transformers takes it for another family.
    if config.entries.contains_key("layer_types") {
        return Err(config.error("it has layer_types, which is not implemented for mistral"));
    }
    let defaults = Defaults { intermediate_size: 14336, context: 131_072, key_heads: Some(8), ..Defaults::LLAMA };
    let mut decoder = llama::read_sizes(config, &MISTRAL, defaults)?;
    let window = config.size_or_null("sliding_window", 4096)?;
    decoder.blocks.iter_mut().for_each(|block| block.attention.window = window);
    Ok(decoder)
}
