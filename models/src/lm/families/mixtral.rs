//! Mixtral: Mistral with experts.

use serde_json::json;

use super::experts;
use super::llama::{self, Defaults, LLAMA};
use crate::Result;
use crate::lm::config::Config;
use crate::lm::decoder::{Decoder, ExpertLayout, Family};

const MIXTRAL: Family = Family {
    class: "MixtralForCausalLM",
    experts: ExpertLayout { apart: Some(("block_sparse_moe", ["w1", "w3", "w2"])), ..LLAMA.experts },
    ..LLAMA
};

pub(super) fn read(config: &Config) -> Result<Decoder> {
    config.only("router_jitter_noise", &[json!(0)])?;
    let config = &config.or_defaults(json!({
        "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5,
        "rope_theta": 1e6, "sliding_window": null,
    }));
    let (mut decoder, window) =
        (llama::read_sizes(config, &MIXTRAL, Defaults::LLAMA)?, config.size_or_null("sliding_window", 1)?);
    decoder.blocks.iter_mut().for_each(|block| block.attention.window = window);
    experts::add(&mut decoder, config, 8, "intermediate_size", true).map(|()| decoder)
}
