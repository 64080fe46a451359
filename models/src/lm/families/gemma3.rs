//! Gemma 3: four norms in a block, a GELU gate, and a rotary base of their own for the blocks that have a window.

use girandole_kernels::Activation;
use serde_json::{Value, json};

use super::llama::{self, Defaults};
use super::qwen3::QWEN3;
use super::{qwen2, rope};
use crate::Result;
use crate::lm::config::Config;
use crate::lm::decoder::{AttentionSpec, Decoder, Family, Positions};

const GEMMA3: Family = Family {
    class: "Gemma3ForCausalLM",
    norm_offset: 1.0,
    feed_forward_norm: "pre_feedforward_layernorm",
    output_norms: Some(["post_attention_layernorm", "post_feedforward_layernorm"]),
    carried: &["vision_tower.*", "multi_modal_projector.*", "model.vision_tower.*", "model.multi_modal_projector.*"],
    settle_config,
    ..QWEN3
};

/// As configs with one rotary embedding: that of the blocks with no window, and that of the others.
fn by_kind(config: &Config) -> Result<[Config; 2]> {
    let mut kinds = config.section("rope_parameters")?.map(|section| section.entries).unwrap_or_default();
    let [mut full, mut windowed] = ["full_attention", "sliding_attention"].map(|kind| {
        let mut own = config.clone();
        own.entries.insert("rope_parameters".into(), kinds.remove(kind).unwrap_or_default());
        own
    });
    if let Some(key) = kinds.keys().next() {
        return Err(
            config.error(format!("rope_parameters has {key}, but must have full_attention and sliding_attention"))
        );
    }
    windowed.entries.remove("rope_scaling");
    windowed.entries.insert("rope_theta".into(), full.entries.remove("rope_local_base_freq").unwrap_or_default());
    Ok([full.or_defaults(json!({ "rope_theta": 1e6 })), windowed.or_defaults(json!({ "rope_theta": 1e4 }))])
}

fn settle_config(config: &mut Config) -> Result<()> {
    let [mut full, mut windowed] = by_kind(config)?;
    [&mut full, &mut windowed].into_iter().try_for_each(rope::in_earlier_form)?;
    // The earlier form cannot scale the windowed blocks.
    if !windowed.entries.contains_key("rope_scaling") {
        full.entries.insert("rope_local_base_freq".into(), windowed.entries["rope_theta"].clone());
        *config = full;
    }
    Ok(())
}

pub(super) fn read(config: &Config) -> Result<Decoder> {
    config.only("hidden_activation", &["gelu_pytorch_tanh", "gelu_new"].map(Value::from))?;
    config.only("use_bidirectional_attention", &[json!(false)])?;
    ["attn_logit_softcapping", "final_logit_softcapping"].iter().try_for_each(|key| config.only(key, &[]))?;
    let [mut config, windowed] = by_kind(&config.or_defaults(json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "head_dim": 256,
        "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131_072, "pad_token_id": 0,
        "tie_word_embeddings": true,
    })))?;
    config.entries.remove("hidden_act");
    let mut decoder = llama::read_sizes(&config, &GEMMA3, Defaults::LLAMA)?;
    let (head_width, bias) = (decoder.blocks[0].attention.head_width, config.flag("attention_bias", false)?);
    decoder.windowed_positions = Some(rope::read(&windowed, head_width, decoder.context)?.0);
    decoder.embedding_scale = (decoder.width as f64).sqrt();
    // Scores have a scale of their own, of which the queries and the keys each take the root as they turn.
    let factor = (head_width as f64 / config.positive("query_pre_attn_scalar")?.unwrap_or(256.0)).powf(0.25);
    for positions in decoder.windowed_positions.iter_mut().chain([&mut decoder.positions]) {
        if let Positions::Rotary(_, scale) = positions {
            *scale *= factor as f32;
        }
    }
    let (window, period) = (config.size_or_null("sliding_window", 4096)?, config.size(&["sliding_window_pattern"], 6)?);
    let windows = qwen2::windows_in_turn(&config, decoder.blocks.len(), window, period)?;
    for (block, window) in decoder.blocks.iter_mut().zip(windows) {
        block.attention = AttentionSpec { window, bias, output_bias: bias, ..block.attention };
        block.feed_forward.activation = Activation::GeGlu;
    }
    Ok(decoder)
}
