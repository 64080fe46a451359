//! Llama, and what the families that follow it share.

use girandole_kernels::Activation;
use serde_json::json;

use super::rope;
use crate::Result;
use crate::lm::config::Config;
use crate::lm::decoder::{AttentionSpec, Block, Decoder, Dropouts, ExpertLayout, Family, FeedForwardSpec};

pub(super) const LLAMA: Family = Family {
    class: "LlamaForCausalLM",
    context_key: "max_position_embeddings",
    reads_token_types: false,
    has_layer_norms: false,
    norm_offset: 0.0,
    has_sinks: false,
    gates_attention: false,
    experts: ExpertLayout {
        router: "mlp.gate",
        inputs_first: false,
        apart: Some(("mlp", ["gate_proj", "up_proj", "down_proj"])),
    },
    carried: &[],
    settle_config: rope::in_earlier_form,
    inputs_first: false,
    token_table: "model.embed_tokens.weight",
    blocks: "model.layers",
    attention_norm: "input_layernorm",
    attention_inputs: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    head_norms: None,
    attention_output: "self_attn.o_proj",
    feed_forward_norm: "post_attention_layernorm",
    feed_forward_inputs: &["mlp.gate_proj", "mlp.up_proj"],
    feed_forward_output: "mlp.down_proj",
    output_norms: None,
    final_norm: "model.norm",
};

/// What transformers takes for a key that a family's config lacks. `None` follows from the other sizes.
#[derive(Clone, Copy)]
pub(super) struct Defaults {
    pub vocabulary: usize,
    pub intermediate_size: usize,
    pub context: usize,
    pub key_heads: Option<usize>,
    pub head_width: Option<usize>,
    /// The share of a head that the rotary embedding turns, in a family that can turn less than all.
    pub turned_share: Option<f64>,
}

impl Defaults {
    pub const LLAMA: Self = Self {
        vocabulary: 32000,
        intermediate_size: 11008,
        context: 2048,
        key_heads: None,
        head_width: None,
        turned_share: None,
    };
}

pub(super) fn read(config: &Config) -> Result<Decoder> {
    config.only("sliding_window", &[])?;
    let mut decoder = read_sizes(config, &LLAMA, Defaults::LLAMA)?;
    let (width, heads) = (decoder.width, decoder.blocks[0].attention.heads);
    if !width.is_multiple_of(heads) {
        return Err(
            config.error(format!("hidden_size is {width}, which num_attention_heads, {heads}, does not divide"))
        );
    }
    let (bias, feed_forward_bias) = (config.flag("attention_bias", false)?, config.flag("mlp_bias", false)?);
    for Block { attention, feed_forward, .. } in &mut decoder.blocks {
        (attention.bias, attention.output_bias, feed_forward.bias) = (bias, bias, feed_forward_bias);
    }
    Ok(decoder)
}

/// A decoder with no biases and no windows.
pub(super) fn read_sizes(config: &Config, family: &'static Family, defaults: Defaults) -> Result<Decoder> {
    config.only("hidden_act", &[json!("silu"), json!("swish")])?;
    config.only("rope_interleaved", &[json!(false)])?;
    let (vocabulary, width) =
        (config.size(&["vocab_size"], defaults.vocabulary)?, config.size(&["hidden_size"], 4096)?);
    let (heads, blocks) = (config.size(&["num_attention_heads"], 32)?, config.blocks(&["num_hidden_layers"], 32)?);
    let key_heads = config.size_or_null("num_key_value_heads", defaults.key_heads.unwrap_or(heads))?.unwrap_or(heads);
    if !heads.is_multiple_of(key_heads) {
        let reason = format!("num_attention_heads is {heads}, which num_key_value_heads, {key_heads}, does not divide");
        return Err(config.error(reason));
    }
    let head_width = config.size(&["head_dim"], defaults.head_width.unwrap_or(width / heads))?;
    if head_width == 0 || head_width % 2 == 1 {
        return Err(config.error(format!("head_dim is {head_width}, but rotary embedding needs an even width")));
    }
    let init_std = config.positive("initializer_range")?.unwrap_or(0.02);
    let intermediate_size = config.size(&["intermediate_size"], defaults.intermediate_size)?;
    let block = Block {
        attention: AttentionSpec { heads, key_heads, head_width, window: None, bias: false, output_bias: false },
        feed_forward: FeedForwardSpec { intermediate_size, activation: Activation::SwiGlu, bias: false },
        delta_net: None,
        experts: None,
    };
    let turned = rope::turned_width(config, head_width, defaults.turned_share)?;
    let (positions, context) =
        rope::read(config, turned, config.size(&["max_position_embeddings"], defaults.context)?)?;
    Ok(Decoder {
        family,
        vocabulary,
        context,
        width,
        blocks: vec![block; blocks],
        epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-6),
        positions,
        windowed_positions: None,
        embedding_scale: 1.0,
        balance_loss: 0.0,
        dropouts: Dropouts {
            embedding: None,
            attention: config.probability("attention_dropout", 0.0)?,
            residual: None,
            adapter: 0.0,
        },
        padding: config.token("pad_token_id", vocabulary)?,
        tied: config.flag("tie_word_embeddings", false)?,
        init_std,
        residual_init_std: init_std,
        adapters: Default::default(),
        token_rows: Default::default(),
        packed: Default::default(),
    })
}
