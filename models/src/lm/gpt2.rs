//! GPT-2, under the names and shapes that transformers gives it.

use candle_core::Result;
use candle_nn::{Init, VarBuilder};
use girandole_runtime::{Activations, Context, Layer};
use serde_json::json;

use super::config::Config;
use super::{Architecture, Sizes};
use crate::layers::{CausalAttention, Dropout, Embedding, Gelu, Linear, Norm, Sequence};

/// transformers' names of GELU, and of its tanh approximation.
const EXACT_GELU: [&str; 2] = ["gelu", "gelu_python"];
const TANH_GELU: [&str; 5] = ["gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"];

#[derive(Debug)]
pub(super) struct Gpt2 {
    sizes: Sizes,
    inner: usize,
    epsilon: f64,
    exact_gelu: bool,
    /// After the embedding, on attention probabilities, and before each residual sum.
    dropout: [f64; 3],
}

impl Gpt2 {
    pub fn new(config: &Config) -> crate::Result<Self> {
        config.only(
            "activation_function",
            &EXACT_GELU.iter().chain(&TANH_GELU).map(|name| json!(name)).collect::<Vec<_>>(),
        )?;
        config.only("scale_attn_weights", &[json!(true)])?;
        for key in ["scale_attn_by_inverse_layer_idx", "add_cross_attention"] {
            config.only(key, &[json!(false)])?;
        }
        let sizes = Sizes {
            vocabulary: config.size(&["vocab_size"], 50257)?,
            context: config.size(&["n_positions", "max_position_embeddings", "n_ctx"], 1024)?,
            width: config.size(&["n_embd", "hidden_size"], 768)?,
            blocks: config.size(&["n_layer", "num_hidden_layers"], 12)?,
            heads: config.size(&["n_head", "num_attention_heads"], 12)?,
            tied: config.flag("tie_word_embeddings", true)?,
            spread: config.positive("initializer_range")?.unwrap_or(0.02),
        };
        let heads = sizes.heads;
        if !sizes.width.is_multiple_of(heads) {
            return Err(config.error(format!("n_embd is {}, which n_head, {heads}, does not divide", sizes.width)));
        }
        let [embedding, attention, residual] =
            ["embd_pdrop", "attn_pdrop", "resid_pdrop"].map(|key| config.probability(key, 0.1));
        Ok(Self {
            inner: config.size(&["n_inner"], 4 * sizes.width)?,
            epsilon: config.positive("layer_norm_epsilon")?.unwrap_or(1e-5),
            exact_gelu: config
                .find(&["activation_function"])
                .is_some_and(|(_, name)| EXACT_GELU.iter().any(|exact| name == exact)),
            dropout: [embedding?, attention?, residual?],
            sizes,
        })
    }
}

impl Architecture for Gpt2 {
    fn sizes(&self) -> &Sizes {
        &self.sizes
    }

    fn token_table(&self) -> &'static str {
        "transformer.wte.weight"
    }

    fn notes(&self) -> Vec<(&'static str, String)> {
        let activation = if self.exact_gelu { "gelu" } else { "gelu_new" };
        vec![("norm_epsilon", format!("{:e}", self.epsilon)), ("activation", activation.into())]
    }

    fn set_dropout(&mut self, probability: f64) {
        self.dropout = [probability; 3];
    }

    fn embedding(&self, vb: &VarBuilder) -> Result<(Embedding, Dropout)> {
        let Sizes { vocabulary, context, width, .. } = self.sizes;
        let tokens = vb.get_with_hints((vocabulary, width), self.token_table(), self.sizes.init())?;
        let positions = vb.get_with_hints((context, width), "transformer.wpe.weight", self.sizes.init())?;
        Ok((Embedding::new(tokens, Some(positions))?, Dropout::new(self.dropout[0], "embedding")?))
    }

    fn block(&self, index: usize, vb: &VarBuilder, composed: bool) -> Result<Box<dyn Layer>> {
        let (Sizes { width, blocks, heads, spread, .. }, vb) = (self.sizes, vb.pp("transformer.h").pp(index));
        let linear = |name: &str, inputs: usize, outputs: usize| {
            // Maps that write to the residual stream start smaller, so that its variance does not grow with depth.
            let stdev = if name.ends_with("c_proj") { spread / (2.0 * blocks as f64).sqrt() } else { spread };
            let weight = vb.pp(name).get_with_hints((inputs, outputs), "weight", Init::Randn { mean: 0.0, stdev })?;
            Linear::from_transposed(weight, Some(vb.pp(name).get_with_hints(outputs, "bias", Init::Const(0.0))?))
        };
        let mix = CausalAttention::new(heads, heads, width / heads)?;
        let attention = Sequence::residual()
            .then(Norm::layer(width, self.epsilon, vb.pp("ln_1"))?)
            .then(linear("attn.c_attn", width, 3 * width)?)
            .then(mix.dropout(Dropout::new(self.dropout[1], "probabilities")?))
            .then(linear("attn.c_proj", width, width)?)
            .then(Dropout::new(self.dropout[2], "attention")?);
        let (norm, up) = (Norm::layer(width, self.epsilon, vb.pp("ln_2"))?, linear("mlp.c_fc", width, self.inner)?);
        let (down, dropout) =
            (linear("mlp.c_proj", self.inner, width)?, Dropout::new(self.dropout[2], "feed-forward")?);
        if self.exact_gelu {
            let parts = [attention, Sequence::new().then(norm).then(up), Sequence::new().then(down).then(dropout)];
            return Ok(Box::new(ExactGeluBlock(parts.map(|part| part.force_composed(composed)))));
        }
        let feed_forward = Sequence::residual().then(norm).then(up).then(Gelu).then(down).then(dropout);
        Ok(Box::new(Sequence::new().then(attention).then(feed_forward).force_composed(composed)))
    }

    fn final_norm(&self, vb: &VarBuilder) -> Result<Norm> {
        Norm::layer(self.sizes.width, self.epsilon, vb.pp("transformer.ln_f"))
    }
}

/// A block whose GELU is candle's, between the attention and the two halves of the feed-forward network.
struct ExactGeluBlock([Sequence; 3]);

impl Layer for ExactGeluBlock {
    fn run(&self, input: Activations, context: &Context) -> Result<Activations> {
        let [attention, up, down] = &self.0;
        let residual = attention.apply(input.single()?, context)?;
        let inner = up.apply(&residual, context)?.gelu_erf()?;
        Ok((down.apply(&inner, context)? + residual)?.into())
    }
}
