//! GPT-2.

use girandole_kernels::Activation;
use serde_json::json;

use super::llama::LLAMA;
use crate::Result;
use crate::lm::config::Config;
use crate::lm::decoder::{AttentionSpec, Block, Decoder, Dropouts, Family, FeedForwardSpec, Positions};

const GPT2: Family = Family {
    class: "GPT2LMHeadModel",
    context_key: "n_positions",
    reads_token_types: true,
    has_layer_norms: true,
    settle_config: |_| Ok(()),
    inputs_first: true,
    token_table: "transformer.wte.weight",
    blocks: "transformer.h",
    attention_norm: "ln_1",
    attention_inputs: &["attn.c_attn"],
    attention_output: "attn.c_proj",
    feed_forward_norm: "ln_2",
    feed_forward_inputs: &["mlp.c_fc"],
    feed_forward_output: "mlp.c_proj",
    final_norm: "transformer.ln_f",
    ..LLAMA
};

/// transformers' names of GELU, and of its tanh approximation.
const EXACT_GELU: [&str; 2] = ["gelu", "gelu_python"];
const TANH_GELU: [&str; 5] = ["gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"];

pub(super) fn read(config: &Config) -> Result<Decoder> {
    let activations: Vec<_> = EXACT_GELU.iter().chain(&TANH_GELU).map(|name| json!(name)).collect();
    config.only("activation_function", &activations)?;
    config.only("scale_attn_weights", &[json!(true)])?;
    for key in ["scale_attn_by_inverse_layer_idx", "add_cross_attention"] {
        config.only(key, &[json!(false)])?;
    }
    let width = config.size(&["n_embd", "hidden_size"], 768)?;
    let heads = config.size(&["n_head", "num_attention_heads"], 12)?;
    if !width.is_multiple_of(heads) {
        return Err(config.error(format!("n_embd is {width}, which n_head, {heads}, does not divide")));
    }
    let blocks = config.blocks(&["n_layer", "num_hidden_layers"], 12)?;
    let init_std = config.positive("initializer_range")?.unwrap_or(0.02);
    let is_exact = config.find(&["activation_function"]).is_some_and(|(_, name)| EXACT_GELU.iter().any(|n| name == n));
    let block = Block {
        attention: AttentionSpec {
            heads,
            key_heads: heads,
            head_width: width / heads,
            window: None,
            bias: true,
            output_bias: true,
        },
        feed_forward: FeedForwardSpec {
            intermediate_size: config.size(&["n_inner"], 4 * width)?,
            activation: if is_exact { Activation::ExactGelu } else { Activation::Gelu },
            bias: true,
        },
        delta_net: None,
        experts: None,
    };
    Ok(Decoder {
        family: &GPT2,
        vocabulary: config.size(&["vocab_size"], 50257)?,
        context: config.size(&["n_positions", "max_position_embeddings", "n_ctx"], 1024)?,
        width,
        blocks: vec![block; blocks],
        epsilon: config.positive("layer_norm_epsilon")?.unwrap_or(1e-5),
        positions: Positions::Learned("transformer.wpe.weight"),
        windowed_positions: None,
        embedding_scale: 1.0,
        balance_loss: 0.0,
        dropouts: Dropouts {
            embedding: Some(config.probability("embd_pdrop", 0.1)?),
            attention: config.probability("attn_pdrop", 0.1)?,
            residual: Some(config.probability("resid_pdrop", 0.1)?),
            adapter: 0.0,
        },
        padding: None,
        tied: config.flag("tie_word_embeddings", true)?,
        init_std,
        // So that the variance of the residual stream does not grow with depth.
        residual_init_std: init_std / (2.0 * blocks as f64).sqrt(),
        adapters: Default::default(),
        token_rows: Default::default(),
        packed: Default::default(),
    })
}
