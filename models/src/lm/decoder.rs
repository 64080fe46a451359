//! The one decoder, as a description that each family reads from its config.

use std::collections::BTreeMap;

use girandole_kernels::Activation;

use super::HEAD;

/// A stack of pre-norm blocks between an embedding and a head.
#[derive(Debug)]
pub(super) struct Decoder {
    pub family: &'static Family,
    pub vocabulary: usize,
    pub context: usize,
    pub width: usize,
    /// There is at least one.
    pub blocks: Vec<Block>,
    pub epsilon: f64,
    pub positions: Positions,
    pub dropouts: Dropouts,
    /// The token whose vector gets no gradient from its lookups.
    pub padding: Option<u32>,
    /// Whether the head's weight is the token table.
    pub tied: bool,
    /// The standard deviation of new weights.
    pub init_std: f64,
    /// The same for the maps that write to the residual stream.
    pub residual_init_std: f64,
    /// By the names of their modules: linear layers, the token embedding and the head.
    pub adapters: BTreeMap<String, LowRankSize>,
    /// For the token embedding or the head, the tokens whose rows an adapter replaces.
    pub token_rows: BTreeMap<String, Vec<u32>>,
    /// The linear layers whose weights are in 4 bits, and whether their scales are nested.
    pub packed: BTreeMap<String, bool>,
}

/// Two residual branches, each after a norm.
#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub attention: AttentionSpec,
    pub feed_forward: FeedForwardSpec,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct AttentionSpec {
    pub heads: usize,
    pub key_heads: usize,
    pub head_width: usize,
    /// How many positions a query sees at most.
    pub window: Option<usize>,
    /// Of the maps to queries, keys and values.
    pub bias: bool,
    pub output_bias: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct FeedForwardSpec {
    /// The width of the activation's output.
    pub intermediate_size: usize,
    pub activation: Activation,
    pub bias: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct LowRankSize {
    pub rank: usize,
    /// What its output is multiplied by.
    pub scale: f64,
}

/// A linear layer of a block, under its name in transformers.
pub(super) struct Module {
    pub block: usize,
    pub name: String,
}

#[derive(Debug)]
pub(super) enum Positions {
    /// A table of this name, added to the tokens' vectors.
    Learned(&'static str),
    /// A frequency for each pair of a head's elements, and a factor on the queries and the keys.
    Rotary(Vec<f32>, f32),
}

/// Probabilities. `None` is a place where the family has no dropout.
#[derive(Debug)]
pub(super) struct Dropouts {
    pub embedding: Option<f64>,
    pub attention: f64,
    pub residual: Option<f64>,
    pub adapter: f64,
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
    pub fn linear_modules(&self) -> impl Iterator<Item = Module> {
        let Family { blocks, attention_inputs, attention_output, feed_forward_inputs, feed_forward_output, .. } =
            self.family;
        let names =
            attention_inputs.iter().chain([attention_output]).chain(*feed_forward_inputs).chain([feed_forward_output]);
        (0..self.blocks.len()).flat_map(move |block| {
            names.clone().map(move |name| Module { block, name: format!("{blocks}.{block}.{name}") })
        })
    }

    /// The names of the token embedding and of the head.
    pub fn table_modules(&self) -> [&'static str; 2] {
        [self.family.token_table, HEAD].map(|name| name.trim_end_matches(".weight"))
    }

    /// The module whose table the head reads.
    pub fn head_table(&self) -> &'static str {
        self.table_modules()[usize::from(!self.tied)]
    }

    /// Replaces every dropout probability of the model's config.
    pub fn set_dropout(&mut self, probability: f64) {
        let Dropouts { embedding, attention, residual, .. } = &mut self.dropouts;
        embedding.iter_mut().chain([attention]).chain(residual).for_each(|old| *old = probability);
    }

    /// Settings that no tensor's shape shows. Checkpoints hold these, so their spelling must never change.
    pub fn notes(&self) -> Vec<(&'static str, String)> {
        let Block { attention, feed_forward } = self.blocks[0];
        let mut notes =
            vec![("attention_heads", attention.heads.to_string()), ("norm_epsilon", format!("{:e}", self.epsilon))];
        match feed_forward.activation {
            Activation::Gelu => notes.push(("activation", "gelu_new".into())),
            Activation::ExactGelu => notes.push(("activation", "gelu".into())),
            Activation::SwiGlu => {}
        }
        if let Positions::Rotary(frequencies, _) = &self.positions {
            notes.extend(frequencies.last().map(|slowest| ("slowest_rotary_frequency", format!("{slowest:.4e}"))));
        }
        if matches!(self.positions, Positions::Rotary(..)) {
            let runs = self.blocks.chunk_by(|a, b| a.attention.window == b.attention.window).map(|run| {
                match run[0].attention.window {
                    Some(window) => format!("{window} in {} blocks", run.len()),
                    None => format!("none in {} blocks", run.len()),
                }
            });
            notes.push(("sliding_window", runs.collect::<Vec<_>>().join(", ")));
        }
        if !self.adapters.is_empty() {
            let mut scales: Vec<_> = self.adapters.values().map(|size| size.scale.to_string()).collect();
            scales.dedup();
            notes.push(("adapter_scale", scales.join(", ")));
        }
        if !self.packed.is_empty() {
            notes.push((super::quantized::NOTE, "nf4".into()));
        }
        notes
    }
}
