//! Qwen3.5: DeltaNet in most blocks, gated attention in the others, and a feed-forward or experts with a shared one.

use girandole_kernels::DeltaHeads;
use serde_json::{Value, json};

use super::experts;
use super::llama::{self, Defaults};
use super::qwen3::QWEN3;
use crate::Result;
use crate::lm::config::Config;
use crate::lm::decoder::{AttentionSpec, Decoder, DeltaNetSpec, Family};

const DENSE: Family = Family {
    class: "Qwen3_5ForCausalLM",
    norm_offset: 1.0,
    gates_attention: true,
    carried: &["model.visual.*", "visual.*", "mtp.*"],
    settle_config: |_| Ok(()),
    ..QWEN3
};
const WITH_EXPERTS: Family = Family { class: "Qwen3_5MoeForCausalLM", ..DENSE };

pub(super) fn read(config: &Config) -> Result<Decoder> {
    read_blocks(&config.or_defaults(json!({ "intermediate_size": 12288, "num_key_value_heads": 4 })), &DENSE)
}

pub(super) fn read_with_experts(config: &Config) -> Result<Decoder> {
    config.only("norm_topk_prob", &[json!(true)])?;
    let config = &config.or_defaults(json!({
        "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "moe_intermediate_size": 512,
        "num_experts_per_tok": 8,
    }));
    let (mut decoder, shared) =
        (read_blocks(config, &WITH_EXPERTS)?, config.size(&["shared_expert_intermediate_size"], 512)?);
    experts::add(&mut decoder, config, 256, "moe_intermediate_size", true)?;
    decoder.blocks.iter_mut().flat_map(|block| &mut block.experts).for_each(|own| own.shared_size = Some(shared));
    Ok(decoder)
}

fn read_blocks(config: &Config, family: &'static Family) -> Result<Decoder> {
    config.only("attn_output_gate", &[json!(true)])?;
    config.only("output_gate_type", &[json!("silu"), json!("swish")])?;
    config.only("mlp_only_layers", &[json!([])])?;
    let config = &config.or_defaults(json!({
        "vocab_size": 248_320, "num_attention_heads": 16, "head_dim": 256, "max_position_embeddings": 32768,
    }));
    // For text, all three axes of its multimodal rotary embedding have the token's position.
    let mut decoder = llama::read_sizes(config, family, Defaults { turned_share: Some(0.25), ..Defaults::LLAMA })?;
    let (heads, key_heads) =
        (config.size(&["linear_num_value_heads"], 32)?, config.size(&["linear_num_key_heads"], 16)?);
    if !heads.is_multiple_of(key_heads) {
        return Err(config.error(format!(
            "linear_num_value_heads is {heads}, which linear_num_key_heads, {key_heads}, does not divide"
        )));
    }
    let (key_width, value_width) =
        (config.size(&["linear_key_head_dim"], 128)?, config.size(&["linear_value_head_dim"], 128)?);
    let shape = DeltaHeads { heads, key_heads, key_width, value_width };
    let delta_net = DeltaNetSpec { shape, taps: config.size(&["linear_conv_kernel_dim"], 4)? };
    let (types, period) = (config.layer_types(decoder.blocks.len())?, config.size(&["full_attention_interval"], 4)?);
    let bias = config.flag("attention_bias", false)?;
    for (index, block) in decoder.blocks.iter_mut().enumerate() {
        block.attention = AttentionSpec { bias, output_bias: bias, ..block.attention };
        block.delta_net = match types.map(|types| &types[index]) {
            None => (!(index + 1).is_multiple_of(period)).then_some(delta_net),
            Some(Value::String(kind)) if kind == "linear_attention" => Some(delta_net),
            Some(Value::String(kind)) if kind == "full_attention" => None,
            Some(kind) => return Err(config.error(format!("layer_types has {kind}, which is not implemented"))),
        };
    }
    Ok(decoder)
}
