//! Llama, under the names and shapes that transformers gives it.

use candle_core::Result;
use candle_nn::{Init, VarBuilder};
use girandole_runtime::Layer;
use serde_json::json;

use super::config::Config;
use super::{Architecture, Sizes};
use crate::layers::{CausalAttention, Dropout, Embedding, Linear, Norm, Rotary, Sequence, SwiGlu};

#[derive(Debug)]
pub(super) struct Llama {
    sizes: Sizes,
    key_heads: usize,
    inner: usize,
    epsilon: f64,
    attention_bias: bool,
    mlp_bias: bool,
    dropout: f64,
    padding: Option<u32>,
    /// One for each pair of a head's elements.
    frequencies: Vec<f32>,
}

impl Llama {
    pub fn new(config: &Config) -> crate::Result<Self> {
        config.only("hidden_act", &[json!("silu"), json!("swish")])?;
        config.only("rope_interleaved", &[json!(false)])?;
        config.only("sliding_window", &[])?;
        let sizes = Sizes {
            vocabulary: config.size(&["vocab_size"], 32000)?,
            context: config.size(&["max_position_embeddings"], 2048)?,
            width: config.size(&["hidden_size"], 4096)?,
            blocks: config.size(&["num_hidden_layers"], 32)?,
            heads: config.size(&["num_attention_heads"], 32)?,
            tied: config.flag("tie_word_embeddings", false)?,
            spread: config.positive("initializer_range")?.unwrap_or(0.02),
        };
        let heads = sizes.heads;
        let key_heads = config.size(&["num_key_value_heads"], heads)?;
        if !heads.is_multiple_of(key_heads) {
            let reason =
                format!("num_attention_heads is {heads}, which num_key_value_heads, {key_heads}, does not divide");
            return Err(config.error(reason));
        }
        let head_width = config.size(&["head_dim"], sizes.width / heads)?;
        if head_width == 0 || head_width % 2 == 1 {
            return Err(config.error(format!("head_dim is {head_width}, but rotary embedding needs an even width")));
        }
        if !sizes.width.is_multiple_of(heads) {
            let width = sizes.width;
            return Err(
                config.error(format!("hidden_size is {width}, which num_attention_heads, {heads}, does not divide"))
            );
        }
        Ok(Self {
            sizes,
            padding: config.token("pad_token_id", sizes.vocabulary)?,
            key_heads,
            inner: config.size(&["intermediate_size"], 11008)?,
            epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-6),
            attention_bias: config.flag("attention_bias", false)?,
            mlp_bias: config.flag("mlp_bias", false)?,
            dropout: config.probability("attention_dropout", 0.0)?,
            frequencies: frequencies(config, head_width)?,
        })
    }
}

/// transformers 5 keeps all of this under `rope_parameters`. Earlier versions have `rope_theta` and `rope_scaling`.
fn frequencies(config: &Config, head_width: usize) -> crate::Result<Vec<f32>> {
    if let [Some((_, new)), Some((_, old))] = ["rope_parameters", "rope_scaling"].map(|key| config.find(&[key]))
        && new != old
    {
        return Err(config.error(format!("rope_parameters is {new}, but rope_scaling is {old}: keep only one")));
    }
    let mut rope = config.clone();
    rope.entries.retain(|key, _| key == "rope_theta" || key == "partial_rotary_factor");
    for key in ["rope_parameters", "rope_scaling"] {
        let entries = config.section(key)?.into_iter().flat_map(|section| section.entries);
        rope.entries.extend(entries.map(|(key, value)| (if key == "type" { "rope_type".into() } else { key }, value)));
    }
    rope.only("partial_rotary_factor", &[json!(1)])?;
    let kind = rope.find(&["rope_type"]).map_or(json!("default"), |(_, kind)| kind.clone());
    let needed =
        |key: &str| rope.positive(key)?.ok_or_else(|| rope.error(format!("rope_type is {kind}, which needs {key}")));
    let theta = rope.positive("rope_theta")?.unwrap_or(10000.0);
    let scaled =
        |frequency: f64| match kind.as_str() {
            Some("default") => Ok(frequency),
            Some("linear") => Ok(frequency / needed("factor")?),
            // Slow waves are stretched by the factor, fast ones are kept, and those between are blended.
            Some("llama3") => {
                let turns = needed("original_max_position_embeddings")? * frequency / std::f64::consts::TAU;
                let (low, high) = (needed("low_freq_factor")?, needed("high_freq_factor")?);
                let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
                Ok(frequency * (kept + (1.0 - kept) / needed("factor")?))
            }
            _ => Err(rope
                .error(format!("rope_scaling or rope_parameters has the rope_type {kind}, which is not implemented"))),
        };
    (0..head_width / 2).map(|pair| Ok(scaled(theta.powf(-2.0 * pair as f64 / head_width as f64))? as f32)).collect()
}

impl Architecture for Llama {
    fn sizes(&self) -> &Sizes {
        &self.sizes
    }

    fn token_table(&self) -> &'static str {
        "model.embed_tokens.weight"
    }

    fn notes(&self) -> Vec<(&'static str, String)> {
        let slowest = self.frequencies[self.frequencies.len() - 1];
        vec![("norm_epsilon", format!("{:e}", self.epsilon)), ("slowest_rotary_frequency", format!("{slowest:.4e}"))]
    }

    fn set_dropout(&mut self, probability: f64) {
        self.dropout = probability;
    }

    fn embedding(&self, vb: &VarBuilder) -> Result<(Embedding, Dropout)> {
        let tokens =
            vb.get_with_hints((self.sizes.vocabulary, self.sizes.width), self.token_table(), self.sizes.init())?;
        Ok((Embedding::new(tokens, None)?.padding(self.padding), Dropout::new(0.0, "embedding")?))
    }

    fn block(&self, index: usize, vb: &VarBuilder, composed: bool) -> Result<Box<dyn Layer>> {
        let (width, head_width, vb) = (self.sizes.width, 2 * self.frequencies.len(), vb.pp("model.layers").pp(index));
        let linear = |name: &str, inputs: usize, outputs: usize| {
            let has_bias = if name.starts_with("mlp") { self.mlp_bias } else { self.attention_bias };
            let bias = has_bias.then(|| vb.pp(name).get_with_hints(outputs, "bias", Init::Const(0.0))).transpose()?;
            Linear::from_weights(vb.pp(name).get_with_hints((outputs, inputs), "weight", self.sizes.init())?, bias)
        };
        let (queries, keys) = (self.sizes.heads * head_width, self.key_heads * head_width);
        let projections = linear("self_attn.q_proj", width, queries)?
            .join(linear("self_attn.k_proj", width, keys)?)
            .join(linear("self_attn.v_proj", width, keys)?);
        let mix = CausalAttention::new(self.sizes.heads, self.key_heads, head_width)?;
        let attention = Sequence::residual()
            .then(Norm::rms(width, self.epsilon, vb.pp("input_layernorm"))?)
            .then(projections)
            .then(Rotary::new(self.sizes.heads + self.key_heads, self.frequencies.clone())?)
            .then(mix.dropout(Dropout::new(self.dropout, "probabilities")?))
            .then(linear("self_attn.o_proj", queries, width)?);
        let feed_forward = Sequence::residual()
            .then(Norm::rms(width, self.epsilon, vb.pp("post_attention_layernorm"))?)
            .then(linear("mlp.gate_proj", width, self.inner)?.join(linear("mlp.up_proj", width, self.inner)?))
            .then(SwiGlu)
            .then(linear("mlp.down_proj", self.inner, width)?);
        Ok(Box::new(Sequence::new().then(attention).then(feed_forward).force_composed(composed)))
    }

    fn final_norm(&self, vb: &VarBuilder) -> Result<Norm> {
        Norm::rms(self.sizes.width, self.epsilon, vb.pp("model.norm"))
    }
}
