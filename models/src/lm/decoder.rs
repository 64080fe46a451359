//! The one decoder, as a description that each family reads from its config.

use std::collections::BTreeMap;

use girandole_kernels::{Activation, DeltaHeads, Packed, Router};

use super::HEAD;
use super::config::Config;
use crate::Result;

/// Within a block: the experts' maps before their activation and after it, which transformers holds as one tensor each.
pub(super) const EXPERT_MAPS: [&str; 2] = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"];
/// The maps of a shared expert, and that of its gate.
pub(super) const SHARED_INPUTS: [&str; 2] = ["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"];
pub(super) const SHARED_OUTPUT: &str = "mlp.shared_expert.down_proj";
pub(super) const SHARED_GATE: &str = "mlp.shared_expert_gate";
/// DeltaNet's maps to its queries, keys and values, to its output's gate, to `b` and to `a`.
pub(super) const DELTA_INPUTS: [&str; 4] =
    ["linear_attn.in_proj_qkv", "linear_attn.in_proj_z", "linear_attn.in_proj_b", "linear_attn.in_proj_a"];
pub(super) const DELTA_OUTPUT: &str = "linear_attn.out_proj";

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
    /// Those of the blocks that have a window, if they differ.
    pub windowed_positions: Option<Positions>,
    /// What the tokens' vectors are multiplied by.
    pub embedding_scale: f64,
    /// The coefficient of the experts' balance loss.
    pub balance_loss: f64,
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
    /// The linear layers and the experts' maps whose weights are in 4 bits.
    pub packed: BTreeMap<String, Packing>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Packing {
    Nf4 { is_nested: bool },
    Mxfp4,
}

impl Packing {
    /// Of a matrix with a row for each output, or for each of each expert's.
    pub fn form(self, rows: usize, width: usize) -> Packed {
        match self {
            Self::Nf4 { is_nested } => Packed { rows, width, is_nested, block: Packed::NF4_BLOCK },
            Self::Mxfp4 => Packed { rows, width, is_nested: true, block: Packed::MXFP4_BLOCK },
        }
    }
}

/// Two residual branches, each after a norm.
#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub attention: AttentionSpec,
    pub feed_forward: FeedForwardSpec,
    /// In place of its attention.
    pub delta_net: Option<DeltaNetSpec>,
    /// In place of its feed-forward, whose activation and biases they have.
    pub experts: Option<ExpertsSpec>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct DeltaNetSpec {
    pub shape: DeltaHeads,
    /// The positions that its convolution takes.
    pub taps: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct ExpertsSpec {
    pub router: Router,
    pub intermediate_size: usize,
    /// That of an expert that takes every token.
    pub shared_size: Option<usize>,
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

/// A linear layer of a block, or a map of its experts, under its name in transformers.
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
pub(super) struct Family {
    pub class: &'static str,
    /// The config's key for the most tokens in a row.
    pub context_key: &'static str,
    /// Whether `token_type_ids` change the output in transformers.
    pub reads_token_types: bool,
    pub has_layer_norms: bool,
    /// What its RMS norms add to their weights.
    pub norm_offset: f64,
    /// Whether each head of attention has a sink.
    pub has_sinks: bool,
    /// Whether each query head is followed by a gate of that head's output.
    pub gates_attention: bool,
    pub experts: ExpertLayout,
    /// Patterns of the tensors that its folders may have beside the text model's. Exports carry them unchanged.
    pub carried: &'static [&'static str],
    /// Rewrites a config in the form that most releases of transformers read alike.
    pub settle_config: fn(&mut Config) -> Result<()>,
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
    /// The norms of what attention and the feed-forward add to the residual stream.
    pub output_norms: Option<[&'static str; 2]>,
    pub final_norm: &'static str,
}

/// How a family holds its experts.
#[derive(Debug)]
pub(super) struct ExpertLayout {
    pub router: &'static str,
    /// Whether an expert's matrices are `[inputs, outputs]`.
    pub inputs_first: bool,
    /// If files may have tensors for each expert: what they then call `mlp`, and an expert's gate, up and down maps.
    pub apart: Option<(&'static str, [&'static str; 3])>,
}

pub(super) fn is_of_experts(module: &str) -> bool {
    EXPERT_MAPS.iter().any(|map| module.ends_with(map))
}

/// The name of a module's weight. That of an experts' map is the module's own.
pub(super) fn weight_of(module: &str) -> String {
    if is_of_experts(module) { module.into() } else { format!("{module}.weight") }
}

/// The reverse.
pub(super) fn module_of(weight: &str) -> &str {
    weight.strip_suffix(".weight").unwrap_or(weight)
}

impl Decoder {
    fn modules(&self, names: impl Fn(&Block) -> Vec<&'static str>) -> impl Iterator<Item = Module> {
        let all = self.blocks.iter().enumerate().flat_map(move |(block, own)| std::iter::repeat(block).zip(names(own)));
        all.map(|(block, name)| Module { block, name: format!("{}.{block}.{name}", self.family.blocks) })
    }

    /// All but the routers.
    pub fn linear_modules(&self) -> impl Iterator<Item = Module> {
        let family = self.family;
        self.modules(|block| {
            let first = match block.delta_net {
                Some(_) => [&DELTA_INPUTS[..], &[DELTA_OUTPUT]].concat(),
                None => [family.attention_inputs, &[family.attention_output]].concat(),
            };
            match block.experts.map(|experts| experts.shared_size) {
                Some(Some(_)) => [&first[..], &SHARED_INPUTS, &[SHARED_OUTPUT, SHARED_GATE]].concat(),
                Some(None) => first,
                None => [&first, family.feed_forward_inputs, &[family.feed_forward_output]].concat(),
            }
        })
    }

    pub fn expert_modules(&self) -> impl Iterator<Item = Module> {
        self.modules(|block| block.experts.iter().flat_map(|_| EXPERT_MAPS).collect())
    }

    pub fn router_modules(&self) -> impl Iterator<Item = Module> {
        self.modules(|block| block.experts.iter().map(|_| self.family.experts.router).collect())
    }

    /// The blocks that have experts, by their numbers.
    pub fn mixtures(&self) -> impl Iterator<Item = (usize, ExpertsSpec)> {
        self.blocks.iter().enumerate().filter_map(|(block, own)| Some((block, own.experts?)))
    }

    /// Whether a module's matrices are `[inputs, outputs]`.
    pub fn is_inputs_first(&self, module: &str) -> bool {
        if is_of_experts(module) { self.family.experts.inputs_first } else { self.family.inputs_first }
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
        let Block { attention, feed_forward, .. } = self.blocks[0];
        let mut notes =
            vec![("attention_heads", attention.heads.to_string()), ("norm_epsilon", format!("{:e}", self.epsilon))];
        match feed_forward.activation {
            Activation::Gelu => notes.push(("activation", "gelu_new".into())),
            Activation::ExactGelu => notes.push(("activation", "gelu".into())),
            Activation::GeGlu => notes.push(("activation", "gelu_pytorch_tanh".into())),
            Activation::ClampedSwiGlu { alpha, limit } => notes.push(("activation", format!("swiglu {alpha} {limit}"))),
            Activation::SwiGlu => {}
        }
        if let Some(Router { chosen, renormalises, .. }) = self.mixtures().next().map(|(_, experts)| experts.router) {
            notes.push(("experts_per_token", format!("{chosen}{}", if renormalises { ", renormalised" } else { "" })));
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
        if let Some(packing) = self.packed.values().next() {
            notes.push((super::quantized::NOTE, if *packing == Packing::Mxfp4 { "mxfp4" } else { "nf4" }.into()));
        }
        notes
    }
}

/// Ranks compare this text, so it must not show a function's address.
impl std::fmt::Debug for Family {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(self.class)
    }
}
