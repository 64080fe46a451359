//! Qwen3-MoE: Qwen3 with experts in most blocks, and one window for all.

use serde_json::json;

use super::llama::{self, Defaults};
use super::qwen3::QWEN3;
use super::{experts, rope};
use crate::Result;
use crate::lm::config::Config;
use crate::lm::decoder::{AttentionSpec, Decoder, Family};

const QWEN3_MOE: Family = Family { class: "Qwen3MoeForCausalLM", settle_config, ..QWEN3 };

fn settle_config(config: &mut Config) -> Result<()> {
    let count = config.entries.remove(experts::COUNT_KEYS[1]).filter(|count| !count.is_null());
    config.entries.extend(count.map(|count| (experts::COUNT_KEYS[0].into(), count)));
    rope::in_earlier_form(config)
}

pub(super) fn read(config: &Config) -> Result<Decoder> {
    let config = &config.or_defaults(json!({
        "vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
        "num_key_value_heads": 4, "max_position_embeddings": 32768, "moe_intermediate_size": 768,
        "num_experts_per_tok": 8, "mlp_only_layers": [],
    }));
    let mut decoder = llama::read_sizes(config, &QWEN3_MOE, Defaults::LLAMA)?;
    experts::add(&mut decoder, config, 128, "moe_intermediate_size", config.flag("norm_topk_prob", false)?)?;
    let is_windowed = config.flag("use_sliding_window", false)?;
    let window = if is_windowed { config.size_or_null("sliding_window", 4096)? } else { None };
    let (bias, step) = (config.flag("attention_bias", false)?, config.size(&["decoder_sparse_step"], 1)?);
    let dense = &config.entries["mlp_only_layers"];
    let dense: Vec<usize> = serde_json::from_value(dense.clone())
        .map_err(|_| config.error(format!("mlp_only_layers is {dense}, but must be a list of blocks' numbers")))?;
    for (index, block) in decoder.blocks.iter_mut().enumerate() {
        block.attention = AttentionSpec { window, bias, output_bias: bias, ..block.attention };
        block.experts = block.experts.filter(|_| (index + 1).is_multiple_of(step) && !dense.contains(&index));
    }
    Ok(decoder)
}
