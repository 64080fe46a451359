//! gpt-oss: experts with biases and a clamped gate, a sink for each head, and a window in every other block.

use girandole_kernels::Activation;
use serde_json::json;

use super::llama::{self, Defaults, LLAMA};
use super::{experts, qwen2, rope};
use crate::Result;
use crate::lm::config::Config;
use crate::lm::decoder::{AttentionSpec, Decoder, ExpertLayout, Family, FeedForwardSpec};

const GPT_OSS: Family = Family {
    class: "GptOssForCausalLM",
    has_sinks: true,
    experts: ExpertLayout { router: "mlp.router", inputs_first: true, apart: None },
    settle_config,
    ..LLAMA
};

/// A config that names no kind of rotary embedding has YaRN.
fn with_yarn(config: &Config) -> Config {
    let yarn =
        json!({ "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096 });
    let is_named = config.find(&["rope_parameters", "rope_scaling"]).is_some();
    config.or_defaults(if is_named { json!({}) } else { json!({ "rope_scaling": yarn }) })
}

fn settle_config(config: &mut Config) -> Result<()> {
    *config = with_yarn(config);
    rope::in_earlier_form(config)?;
    config.entries.entry("rope_scaling").or_insert(json!({ "rope_type": "default" }));
    Ok(())
}

pub(super) fn read(config: &Config) -> Result<Decoder> {
    let config = &with_yarn(config).or_defaults(json!({
        "vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36, "head_dim": 64,
        "num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5,
        "rope_theta": 150_000, "num_experts_per_tok": 4,
    }));
    let mut decoder = llama::read_sizes(config, &GPT_OSS, Defaults::LLAMA)?;
    // A softmax of the largest logits is the whole softmax, renormalised.
    experts::add(&mut decoder, config, 128, "intermediate_size", true)?;
    let (alpha, limit) =
        (config.positive("swiglu_alpha")?.unwrap_or(1.702), config.positive("swiglu_limit")?.unwrap_or(7.0));
    let (activation, bias) =
        (Activation::ClampedSwiGlu { alpha: alpha as f32, limit: limit as f32 }, config.flag("attention_bias", true)?);
    let windows = qwen2::windows_in_turn(config, decoder.blocks.len(), config.size_or_null("sliding_window", 128)?, 2)?;
    for (block, window) in decoder.blocks.iter_mut().zip(windows) {
        block.attention = AttentionSpec { window, bias, output_bias: bias, ..block.attention };
        block.feed_forward = FeedForwardSpec { activation, bias: true, ..block.feed_forward };
    }
    Ok(decoder)
}
