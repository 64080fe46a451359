//! The memory and the time of the decoder's layers, computed from its description.
//!
//! Memory follows what `layers` saves and allocates, so a change there changes this. Time is in billions of operations.

use girandole_kernels::{Attention, Backend, Key, Mask};
use girandole_runtime::{Estimate, MicrobatchSize, Model, Role, Target, TensorUse};
use girandole_schedules::memory::LayerMemory;
use girandole_schedules::{Cost, Profile};

use super::LanguageModel;
use super::decoder::{Decoder, Family, Positions};
use crate::layers::Rotary;

pub(super) struct OfConfig<'a>(pub &'a LanguageModel);

/// Sums over a block's adapters.
#[derive(Clone, Default)]
struct Adapters {
    weights: usize,
    /// With their padding.
    ranks: usize,
    /// The elements of the stacks of each branch, where the backend makes any.
    stacks: [usize; 2],
}

impl OfConfig<'_> {
    fn sizes(&self, size: MicrobatchSize, target: Target) -> Sizes<'_> {
        let backend = if self.0.composed { Backend::Composed } else { target.backend };
        Sizes { decoder: &self.0.decoder, size, target: Target { backend, ..target } }
    }

    /// Those of each block.
    fn adapters(&self, backend: Backend) -> Vec<Adapters> {
        let (decoder, shapes) = (&self.0.decoder, &self.0.shapes);
        let Family { blocks, attention_inputs, attention_output, feed_forward_inputs, feed_forward_output, .. } =
            *decoder.family;
        let layers = [attention_inputs, &[attention_output], feed_forward_inputs, &[feed_forward_output]];
        let of_block = |block: usize| {
            let mut sums = Adapters::default();
            for (index, maps) in layers.iter().enumerate() {
                let shape = |map, factor| shapes.get(&format!("{blocks}.{block}.{map}.lora_{factor}.weight"));
                let (mut joined_ranks, mut joined_outputs) = (0, 0);
                for (down, up) in maps.iter().filter_map(|map| shape(map, "A").zip(shape(map, "B"))) {
                    let (rank, inputs, outputs) = (backend.padded(down[0]), down[1], up[0]);
                    sums.weights += down[0] * (inputs + outputs);
                    sums.ranks += rank;
                    // With no dropout, the zeros between a stack's blocks take room too.
                    let zeros =
                        if decoder.dropouts.adapter > 0.0 { 0 } else { rank * joined_outputs + joined_ranks * outputs };
                    sums.stacks[index / 2] +=
                        usize::from(backend.stacks_adapters()) * (rank * (inputs + outputs) + zeros);
                    (joined_ranks, joined_outputs) = (joined_ranks + rank, joined_outputs + outputs);
                }
            }
            sums
        };
        (0..decoder.blocks).map(of_block).collect()
    }
}

impl Estimate for OfConfig<'_> {
    fn tensors(&self, target: Target) -> Vec<TensorUse> {
        let tensor = |(name, shape): (&String, &Vec<usize>)| TensorUse {
            elements: shape.iter().product(),
            element_bytes: target.dtype.size_in_bytes(),
            is_optimized: self.0.role(name) == Role::Trainable,
            layers: self.0.uses[name].layers.clone(),
        };
        self.0.shapes.iter().map(tensor).collect()
    }

    fn memory(&self, size: MicrobatchSize, target: Target) -> Vec<LayerMemory> {
        let sizes = self.sizes(size, target);
        let blocks = self.adapters(sizes.target.backend).into_iter().map(|adapters| sizes.block(&adapters)).collect();
        [vec![sizes.embedding()], blocks, vec![sizes.head()]].concat()
    }

    fn profile(&self, size: MicrobatchSize, target: Target) -> Profile {
        let decoder = &self.0.decoder;
        // Each microbatch reads the weights and adds to their gradients, which takes as long as this many tokens. A
        // link moves a byte in the time of this many operations. Both are rough figures for each kind of device.
        let (fixed_tokens, per_byte) = if target.is_gpu { (400.0, 5000.0) } else { (24.0, 20.0) };
        let product = |weights: f64| 2e-9 * weights * (size.tokens + fixed_tokens);
        let (block, head) = (product(decoder.block_weights()), product((decoder.vocabulary * decoder.width) as f64));
        // A product over the triangle of scores. The forward pass has 2, and the backward pass 5, or on a GPU 7.
        let trained = if decoder.adapters.is_empty() { 1.0 } else { 0.0 };
        let in_block = |(&window, adapters): (&Option<usize>, Adapters)| {
            let squares = Decoder::squares_within(window, size.tokens, size.squares);
            let scores = 1e-9 * (decoder.heads * decoder.head_width) as f64 * squares;
            let (adapters, back) = (product(adapters.weights as f64), if target.is_gpu { 7.0 } else { 5.0 });
            Cost::new(block + adapters + 2.0 * scores, block + 2.0 * adapters + back * scores, trained * block)
        };
        let lookup = 2e-8 * decoder.width as f64 * size.tokens;
        let blocks = decoder.windows.iter().zip(self.adapters(target.backend)).map(in_block).collect();
        let (first, last) = (Cost::new(lookup, 0.0, trained * lookup), Cost::new((2.0 + trained) * head, lookup, 0.0));
        let costs = [vec![first], blocks, vec![last]].concat();
        Profile::new(costs, 1e-9 * per_byte * self.sizes(size, target).hidden()).bare_last_forward(head)
    }

    fn scratch(&self, size: MicrobatchSize, target: Target) -> f64 {
        let Decoder { positions, head_width, .. } = &self.0.decoder;
        let angles = Rotary::table_positions(size.longest as usize) * head_width;
        self.sizes(size, target).scratch(0)
            + if let Positions::Rotary(_) = positions { 4.0 * angles as f64 } else { 0.0 }
    }
}

/// One microbatch in one decoder.
struct Sizes<'a> {
    decoder: &'a Decoder,
    size: MicrobatchSize,
    target: Target,
}

impl Sizes<'_> {
    /// The bytes of a vector of this width for each token.
    fn vectors(&self, width: usize) -> f64 {
        self.size.tokens * (width * self.target.dtype.size_in_bytes()) as f64
    }

    fn hidden(&self) -> f64 {
        self.vectors(self.decoder.width)
    }

    /// What the kernels keep after the blocks' products, and after one with this many columns.
    fn scratch(&self, columns: usize) -> f64 {
        let columns = columns.max(self.decoder.width).max(self.decoder.inner) as f64;
        self.target.backend.product_scratch(self.target.dtype.size_in_bytes() < 4, self.size.tokens, columns)
    }

    fn norm_workspace(&self) -> f64 {
        let sums = if self.decoder.family.has_layer_norms && self.target.backend == Backend::Cuda { 2.0 } else { 1.0 };
        sums * self.target.backend.norm_workspace(self.size.tokens * self.decoder.width as f64)
    }

    /// What the composed kernels need to add to the gradient of a weight with this many rows.
    fn weight_gradient_workspace(&self, rows: usize) -> f64 {
        self.unless_frozen(self.target.backend.temporaries(2.0, rows as f64 * self.decoder.width as f64))
    }

    /// Nothing if only adapters are trained.
    fn unless_frozen(&self, bytes: f64) -> f64 {
        if self.decoder.adapters.is_empty() { bytes } else { 0.0 }
    }

    fn embedding(&self) -> LayerMemory {
        let (hidden, has_dropout) = (self.hidden(), self.decoder.dropouts.embedding.is_some_and(|share| share > 0.0));
        let before_dropout = if has_dropout { self.unless_frozen(hidden) } else { 0.0 };
        let workspace = 3.0 * before_dropout + self.weight_gradient_workspace(self.decoder.vocabulary) / 2.0;
        LayerMemory {
            output: hidden,
            graph: hidden + before_dropout,
            saved_for_weights: self.unless_frozen(hidden),
            forward_workspace: if matches!(self.decoder.positions, Positions::Learned(_)) { hidden } else { 0.0 },
            backward_workspace: workspace,
            split_workspace: workspace,
            ..LayerMemory::default()
        }
    }

    fn block(&self, adapters: &Adapters) -> LayerMemory {
        let (&Decoder { heads, key_heads, head_width, .. }, backend) = (self.decoder, self.target.backend);
        let (MicrobatchSize { tokens, longest, .. }, hidden) = (self.size, self.hidden());
        let mask =
            (self.decoder.dropouts.attention > 0.0).then(|| Mask::new(Key::new(0), self.decoder.dropouts.attention));
        let attention = Attention { heads, key_heads, head_width, window: None, mask };
        let (attention_in, attention_out) = (self.vectors(attention.inputs()), self.vectors(attention.outputs()));
        let [attending, attending_back] = backend.attention_workspace(&attention, self.target.dtype, tokens, longest);
        let activation_out = self.vectors(self.decoder.inner);
        let activation_in = activation_out * self.decoder.family.feed_forward_inputs.len() as f64;
        let activating = |copies| backend.temporaries(copies, tokens * self.decoder.inner as f64);
        let dropped = if self.decoder.dropouts.residual.is_some_and(|share| share > 0.0) { hidden } else { 0.0 };

        let before_head_norms = if self.decoder.family.head_norms.is_some() { attention_in } else { 0.0 };
        let saved =
            before_head_norms + attention_in + attention_out + 4.0 * heads as f64 * tokens + hidden + activation_in;
        let stacks = adapters.stacks.map(|elements| elements as f64);
        let saved =
            saved + self.vectors(adapters.ranks) + (stacks[0] + stacks[1]) * self.target.dtype.size_in_bytes() as f64;
        // An adapter's dropout works on a copy of its input.
        let dropped_copy = if self.decoder.dropouts.adapter > 0.0 { activation_out } else { 0.0 };
        let saved_for_weights = 4.0 * hidden + attention_in + attention_out + activation_in + activation_out;
        // The gradients of the second branch's stacks are in f32. Those of the first come when much has been freed.
        let in_activation = activation_out + dropped_copy + dropped + activating(11.0) + 4.0 * stacks[1];
        let in_norm = 2.0 * hidden + self.norm_workspace();
        let in_attention = attention_out + attention_in + attending_back;
        // candle adds the input's gradient to zeros.
        let at_end = 3.0 * hidden - saved;
        let in_weights = activation_out + self.weight_gradient_workspace(self.decoder.inner);
        let most = |moments: &[f64]| moments.iter().copied().fold(0.0, f64::max);
        let memory = LayerMemory {
            output: hidden,
            graph: hidden,
            saved,
            saved_for_weights,
            forward_workspace: most(&[
                activation_out + dropped_copy + activating(3.0),
                attending - activation_in - 2.0 * hidden,
            ]),
            backward_workspace: most(&[in_activation, in_weights, in_norm, in_attention - activation_in, at_end]),
            split_workspace: most(&[
                in_activation,
                activation_out + dropped + in_norm,
                activation_out + hidden + 2.0 * dropped + in_attention,
                saved_for_weights - hidden + at_end,
            ]),
            shares_node: true,
            ..LayerMemory::default()
        };
        match self.decoder.adapters.is_empty() {
            true => memory,
            false => LayerMemory { saved_for_weights: 0.0, split_workspace: memory.backward_workspace, ..memory },
        }
    }

    fn head(&self) -> LayerMemory {
        let (&Decoder { vocabulary, width, .. }, backend) = (self.decoder, self.target.backend);
        let (hidden, element) = (self.hidden(), self.target.dtype.size_in_bytes());
        let rows = backend.logit_rows(self.size.tokens as usize, vocabulary * element) as f64;
        // A block's logits and, if there are several blocks, its inputs and their gradient.
        let block = rows
            * ((backend.padded(vocabulary) + if rows < self.size.tokens { 2 * width } else { 0 }) * element) as f64;
        let temporaries =
            backend.temporaries(5.0, rows * vocabulary as f64).max(self.weight_gradient_workspace(vocabulary));
        let workspace = 2.0 * hidden + self.norm_workspace();
        LayerMemory {
            saved: hidden,
            forward_workspace: hidden + block + temporaries,
            backward_workspace: workspace,
            split_workspace: workspace,
            tables: self.scratch(vocabulary) - self.scratch(0),
            has_early_gradients: true,
            ..LayerMemory::default()
        }
    }
}
