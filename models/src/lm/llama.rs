//! Llama.

use girandole_kernels::Activation;
use serde_json::json;

use super::config::Config;
use super::decoder::{Decoder, Dropouts, Family, Positions};
use super::rope::frequencies;
use crate::Result;

const LLAMA: Family = Family {
    class: "LlamaForCausalLM",
    context_key: "max_position_embeddings",
    reads_token_types: false,
    has_layer_norms: false,
    inputs_first: false,
    token_table: "model.embed_tokens.weight",
    blocks: "model.layers",
    attention_norm: "input_layernorm",
    attention_inputs: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    attention_output: "self_attn.o_proj",
    feed_forward_norm: "post_attention_layernorm",
    feed_forward_inputs: &["mlp.gate_proj", "mlp.up_proj"],
    feed_forward_output: "mlp.down_proj",
    final_norm: "model.norm",
};

pub(super) fn read(config: &Config) -> Result<Decoder> {
    config.only("hidden_act", &[json!("silu"), json!("swish")])?;
    config.only("rope_interleaved", &[json!(false)])?;
    config.only("sliding_window", &[])?;
    let (vocabulary, width) = (config.size(&["vocab_size"], 32000)?, config.size(&["hidden_size"], 4096)?);
    let heads = config.size(&["num_attention_heads"], 32)?;
    let key_heads = config.size(&["num_key_value_heads"], heads)?;
    if !heads.is_multiple_of(key_heads) {
        let reason = format!("num_attention_heads is {heads}, which num_key_value_heads, {key_heads}, does not divide");
        return Err(config.error(reason));
    }
    let head_width = config.size(&["head_dim"], width / heads)?;
    if head_width == 0 || head_width % 2 == 1 {
        return Err(config.error(format!("head_dim is {head_width}, but rotary embedding needs an even width")));
    }
    if !width.is_multiple_of(heads) {
        return Err(
            config.error(format!("hidden_size is {width}, which num_attention_heads, {heads}, does not divide"))
        );
    }
    let spread = config.positive("initializer_range")?.unwrap_or(0.02);
    Ok(Decoder {
        family: &LLAMA,
        vocabulary,
        context: config.size(&["max_position_embeddings"], 2048)?,
        width,
        blocks: config.size(&["num_hidden_layers"], 32)?,
        heads,
        key_heads,
        head_width,
        inner: config.size(&["intermediate_size"], 11008)?,
        activation: Activation::SwiGlu,
        epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-6),
        positions: Positions::Rotary(frequencies(config, head_width)?),
        attention_bias: config.flag("attention_bias", false)?,
        feed_forward_bias: config.flag("mlp_bias", false)?,
        dropouts: Dropouts {
            embedding: None,
            attention: config.probability("attention_dropout", 0.0)?,
            residual: None,
        },
        padding: config.token("pad_token_id", vocabulary)?,
        tied: config.flag("tie_word_embeddings", false)?,
        spread,
        residual_spread: spread,
    })
}
