//! The one decoder, whose layers are built from a family's description.

use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};
use girandole_kernels::Activation;
use girandole_runtime::{Activations, Context, Layer};

use super::HEAD;
use crate::layers::{
    Activate, CausalAttention, Dropout, Embedding, Head, Linear, Norm, QueryKeyNorm, Rotary, Sequence,
};

/// A stack of pre-norm blocks between an embedding and a head.
#[derive(Debug)]
pub(super) struct Decoder {
    pub family: &'static Family,
    pub vocabulary: usize,
    pub context: usize,
    pub width: usize,
    pub blocks: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_width: usize,
    /// The width of the activation's output.
    pub inner: usize,
    pub activation: Activation,
    pub epsilon: f64,
    pub positions: Positions,
    /// Of the maps to queries, keys and values.
    pub attention_bias: bool,
    pub attention_output_bias: bool,
    /// For each block, how many positions a query sees at most.
    pub windows: Vec<Option<usize>>,
    pub feed_forward_bias: bool,
    pub dropouts: Dropouts,
    /// The token whose vector gets no gradient from its lookups.
    pub padding: Option<u32>,
    /// Whether the head's weight is the token table.
    pub tied: bool,
    /// The standard deviation of new weights.
    pub spread: f64,
    /// The same for the maps that write to the residual stream.
    pub residual_spread: f64,
}

#[derive(Debug)]
pub(super) enum Positions {
    /// A table of this name, added to the tokens' vectors.
    Learned(&'static str),
    /// A frequency for each pair of a head's elements.
    Rotary(Vec<f32>),
}

/// Probabilities. `None` is a place where the family has no dropout.
#[derive(Debug)]
pub(super) struct Dropouts {
    pub embedding: Option<f64>,
    pub attention: f64,
    pub residual: Option<f64>,
}

/// What all models of a family share, under the names that transformers uses.
#[derive(Debug)]
pub(super) struct Family {
    pub class: &'static str,
    /// The config's key for the most tokens in a row.
    pub context_key: &'static str,
    /// Whether `token_type_ids` change the output in transformers.
    pub reads_token_types: bool,
    pub has_layer_norms: bool,
    /// Whether weights are stored as `[inputs, outputs]`.
    pub inputs_first: bool,
    pub token_table: &'static str,
    /// What a block's number follows. The names below it are within a block.
    pub blocks: &'static str,
    pub attention_norm: &'static str,
    /// The maps to queries, keys and values, or one for all three.
    pub attention_inputs: &'static [&'static str],
    /// The norms of the queries and of the keys.
    pub head_norms: Option<[&'static str; 2]>,
    pub attention_output: &'static str,
    pub feed_forward_norm: &'static str,
    /// The map before the activation, or the gate and then that map.
    pub feed_forward_inputs: &'static [&'static str],
    pub feed_forward_output: &'static str,
    pub final_norm: &'static str,
}

impl Decoder {
    /// The embedding, each block, and the head with its final norm.
    pub fn layer(&self, index: usize, vb: &VarBuilder, composed: bool) -> Result<Box<dyn Layer>> {
        if index == 0 {
            return Ok(Box::new(self.embedding(vb, composed)?));
        }
        if index <= self.blocks {
            let vb = vb.pp(self.family.blocks).pp(index - 1);
            let block =
                Sequence::new().then(self.attention(&vb, self.windows[index - 1])?).then(self.feed_forward(&vb)?);
            return Ok(Box::new(block.force_composed(composed)));
        }
        let weight = self.table(vb, if self.tied { self.family.token_table } else { HEAD }, self.vocabulary)?;
        let norm = self.norm(vb.pp(self.family.final_norm))?;
        Ok(Box::new(Head { norm, linear: Linear::from_weights(weight, None)?, composed }))
    }

    /// Replaces every dropout probability.
    pub fn set_dropout(&mut self, probability: f64) {
        let Dropouts { embedding, attention, residual } = &mut self.dropouts;
        embedding.iter_mut().chain([attention]).chain(residual).for_each(|old| *old = probability);
    }

    /// The operations that training takes for a row: three products for each weight, and seven over attention's
    /// triangle of scores.
    pub fn row_flops(&self, length: usize) -> f64 {
        let [blocks, length] = [self.blocks, length].map(|size| size as f64);
        let weights = blocks * self.block_weights() + self.width as f64 * self.vocabulary as f64;
        let scores: f64 =
            self.windows.iter().map(|&window| Self::squares_within(window, length, length * length)).sum();
        6.0 * weights * length + 7.0 * (self.heads * self.head_width) as f64 * scores
    }

    /// About twice the scores that a block computes, for rows whose lengths and squared lengths have these sums.
    pub fn squares_within(window: Option<usize>, tokens: f64, squares: f64) -> f64 {
        window.map_or(squares, |window| squares.min(2.0 * window as f64 * tokens))
    }

    /// The weights of one block's linear maps.
    pub fn block_weights(&self) -> f64 {
        let attention = 2 * (self.heads + self.key_heads) * self.head_width;
        self.width as f64 * (attention + (self.family.feed_forward_inputs.len() + 1) * self.inner) as f64
    }

    /// Settings that no tensor's shape shows. Checkpoints hold these, so their spelling must never change.
    pub fn notes(&self) -> Vec<(&'static str, String)> {
        let mut notes =
            vec![("attention_heads", self.heads.to_string()), ("norm_epsilon", format!("{:e}", self.epsilon))];
        match self.activation {
            Activation::Gelu => notes.push(("activation", "gelu_new".into())),
            Activation::ExactGelu => notes.push(("activation", "gelu".into())),
            Activation::SwiGlu => {}
        }
        if let Positions::Rotary(frequencies) = &self.positions {
            notes.extend(frequencies.last().map(|slowest| ("slowest_rotary_frequency", format!("{slowest:.4e}"))));
        }
        if matches!(self.positions, Positions::Rotary(_)) {
            let runs = self.windows.chunk_by(|a, b| a == b).map(|run| match run[0] {
                Some(window) => format!("{window} in {} blocks", run.len()),
                None => format!("none in {} blocks", run.len()),
            });
            notes.push(("sliding_window", runs.collect::<Vec<_>>().join(", ")));
        }
        notes
    }

    fn embedding(&self, vb: &VarBuilder, composed: bool) -> Result<InputLayer> {
        let tokens = self.table(vb, self.family.token_table, self.vocabulary)?;
        let positions = match self.positions {
            Positions::Learned(name) => Some(self.table(vb, name, self.context)?),
            Positions::Rotary(_) => None,
        };
        let embedding = Embedding::new(tokens, positions)?.padding(self.padding).force_composed(composed);
        let dropout = Sequence::new().then(Dropout::new(self.dropouts.embedding.unwrap_or(0.0), "embedding")?);
        Ok(InputLayer { embedding, dropout: dropout.force_composed(composed) })
    }

    fn attention(&self, vb: &VarBuilder, window: Option<usize>) -> Result<Sequence> {
        let (family, queries, keys) = (self.family, self.heads * self.head_width, self.key_heads * self.head_width);
        let widths =
            if family.attention_inputs.len() == 1 { &[queries + 2 * keys][..] } else { &[queries, keys, keys] };
        let mut branch = Sequence::residual().then(self.norm(vb.pp(family.attention_norm))?).then(self.input_maps(
            vb,
            family.attention_inputs,
            widths,
            self.attention_bias,
        )?);
        if let Some([of_queries, of_keys]) = family.head_norms {
            let runs = [(vb.pp(of_queries), self.heads), (vb.pp(of_keys), self.key_heads)];
            branch = branch.then(QueryKeyNorm::new(runs, self.head_width, self.epsilon)?);
        }
        if let Positions::Rotary(frequencies) = &self.positions {
            branch = branch.then(Rotary::new(self.heads + self.key_heads, frequencies.clone())?);
        }
        let attention = CausalAttention::new(self.heads, self.key_heads, self.head_width)?;
        let attention = window.map_or(Ok(attention), |positions| attention.window(positions))?;
        Ok(branch
            .then(attention.dropout(Dropout::new(self.dropouts.attention, "probabilities")?))
            .then(self.output_map(vb.pp(family.attention_output), queries, self.attention_output_bias)?)
            .then(Dropout::new(self.dropouts.residual.unwrap_or(0.0), "attention")?))
    }

    fn feed_forward(&self, vb: &VarBuilder) -> Result<Sequence> {
        let (family, bias) = (self.family, self.feed_forward_bias);
        Ok(Sequence::residual()
            .then(self.norm(vb.pp(family.feed_forward_norm))?)
            .then(self.input_maps(vb, family.feed_forward_inputs, &[self.inner; 2], bias)?)
            .then(Activate(self.activation))
            .then(self.output_map(vb.pp(family.feed_forward_output), self.inner, bias)?)
            .then(Dropout::new(self.dropouts.residual.unwrap_or(0.0), "feed-forward")?))
    }

    fn table(&self, vb: &VarBuilder, name: &str, rows: usize) -> Result<Tensor> {
        vb.get_with_hints((rows, self.width), name, Init::Randn { mean: 0.0, stdev: self.spread })
    }

    fn norm(&self, vb: VarBuilder) -> Result<Norm> {
        (if self.family.has_layer_norms { Norm::layer } else { Norm::rms })(self.width, self.epsilon, vb)
    }

    /// Maps from the residual stream to these widths, joined.
    fn input_maps(&self, vb: &VarBuilder, names: &[&str], widths: &[usize], bias: bool) -> Result<Linear> {
        let map = |index: usize| self.linear(vb.pp(names[index]), (self.width, widths[index]), bias, self.spread);
        (1..names.len()).try_fold(map(0)?, |joined, index| Ok(joined.join(map(index)?)))
    }

    /// A map back to the residual stream.
    fn output_map(&self, vb: VarBuilder, inputs: usize, bias: bool) -> Result<Linear> {
        self.linear(vb, (inputs, self.width), bias, self.residual_spread)
    }

    fn linear(&self, vb: VarBuilder, (inputs, outputs): (usize, usize), bias: bool, stdev: f64) -> Result<Linear> {
        let bias = bias.then(|| vb.get_with_hints(outputs, "bias", Init::Const(0.0))).transpose()?;
        let weight = |shape: (usize, usize)| vb.get_with_hints(shape, "weight", Init::Randn { mean: 0.0, stdev });
        match self.family.inputs_first {
            true => Linear::from_transposed(weight((inputs, outputs))?, bias),
            false => Linear::from_weights(weight((outputs, inputs))?, bias),
        }
    }
}

struct InputLayer {
    embedding: Embedding,
    dropout: Sequence,
}

impl Layer for InputLayer {
    fn run(&self, input: Activations, context: &Context) -> Result<Activations> {
        Ok(self.dropout.apply(&self.embedding.apply(input.single()?, context)?, context)?.into())
    }
}
