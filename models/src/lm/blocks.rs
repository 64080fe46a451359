//! Builds a block's two residual branches out of operations.

use std::ops::Range;

use candle_core::Result;
use candle_nn::{Init, VarBuilder};
use girandole_kernels::{Columns, Gate};
use girandole_runtime::Layer;

use super::decoder::{
    AttentionSpec, Block, DELTA_INPUTS, DELTA_OUTPUT, Decoder, DeltaNetSpec, EXPERT_MAPS, ExpertsSpec, FeedForwardSpec,
    Positions, SHARED_GATE, SHARED_INPUTS, SHARED_OUTPUT,
};
use crate::layers::{
    Activate, Adapted, Balance, CausalAttention, DeltaNet, Dropout, Gated, HeadNorms, Mixture, Rotary, Sequence,
    SharedExpert, SinkAttention, Tallying,
};

impl Decoder {
    /// These halves of a block: 0 is its attention, and 1 its feed-forward.
    pub fn block(&self, index: usize, halves: Range<usize>, vb: &VarBuilder) -> Result<Box<dyn Layer>> {
        let (Block { attention, feed_forward, delta_net, experts }, vb) =
            (&self.blocks[index], vb.pp(self.family.blocks).pp(index));
        let (mut dense, mut mixture) = (Sequence::new(), None);
        for half in halves.clone() {
            match (half, delta_net, experts) {
                (0, Some(spec), _) => dense = dense.then(self.delta_net(spec, &vb)?),
                (0, None, _) => dense = dense.then(self.attention(attention, &vb)?),
                (_, _, Some(spec)) => mixture = Some(self.mixture(spec, feed_forward, &vb)?),
                (_, _, None) => dense = dense.then(self.feed_forward(feed_forward, &vb)?),
            }
        }
        // The tally travels from the first mixture to the last.
        let places: Vec<_> =
            self.mixtures().map(|(block, _)| 2 * block + 1).filter(|_| self.balance_loss > 0.0).collect();
        let (first, last) = (2 * index + halves.start, 2 * index + halves.end - 1);
        if places.iter().all(|&place| place < first) || places.iter().all(|&place| place > last) {
            return Ok(Box::new(mixture.into_iter().fold(dense, Sequence::then)));
        }
        let balance = Balance { coefficient: self.balance_loss, layers: places.len() };
        Ok(Box::new(Tallying { dense, mixture, balance: (places.last() == Some(&last)).then_some(balance) }))
    }

    /// Ends the branch of a block's half.
    fn close(&self, mut branch: Sequence, half: usize, vb: &VarBuilder) -> Result<Sequence> {
        if let Some(names) = self.family.output_norms {
            branch = branch.then(self.norm(vb.pp(names[half]))?);
        }
        Ok(branch.then(Dropout::new(self.dropouts.residual.unwrap_or(0.0), ["attention", "feed-forward"][half])?))
    }

    fn attention(&self, spec: &AttentionSpec, vb: &VarBuilder) -> Result<Sequence> {
        let (family, queries, keys) = (self.family, spec.heads * spec.head_width, spec.key_heads * spec.head_width);
        let with_gates = if family.gates_attention { 2 * queries } else { queries };
        let widths =
            if family.attention_inputs.len() == 1 { &[queries + 2 * keys][..] } else { &[with_gates, keys, keys] };
        let norm = self.norm(vb.pp(family.attention_norm))?;
        let [inputs, output] = Adapted::branch([
            self.input_maps(vb, family.attention_inputs, widths, spec.bias)?,
            self.output_map(vb.pp(family.attention_output), queries, spec.output_bias)?,
        ]);
        let branch = Sequence::residual().then(norm).then(inputs);
        let branch = if family.gates_attention {
            let (run, inner) = (spec.head_width, self.attend(Sequence::new(), spec, vb)?);
            let columns = Columns { start: run, run, stride: 2 * run, count: spec.heads };
            branch.then(Gated { columns, gate: Gate::Sigmoid, inner })
        } else {
            self.attend(branch, spec, vb)?
        };
        self.close(branch.then(output), 0, vb)
    }

    /// Appends all that lies between attention's maps.
    fn attend(&self, mut branch: Sequence, spec: &AttentionSpec, vb: &VarBuilder) -> Result<Sequence> {
        if let Some([of_queries, of_keys]) = self.family.head_norms {
            let runs = [(vb.pp(of_queries), spec.heads), (vb.pp(of_keys), spec.key_heads)];
            branch = branch.then(HeadNorms::new(&runs, spec.head_width, self.family.norm_offset, self.epsilon)?);
        }
        if let Positions::Rotary(frequencies, scale) =
            spec.window.and(self.windowed_positions.as_ref()).unwrap_or(&self.positions)
        {
            let rotary = Rotary::new(spec.heads + spec.key_heads, frequencies.clone())?;
            branch = branch.then(rotary.scale(*scale).partial(spec.head_width));
        }
        let attention = CausalAttention::new(spec.heads, spec.key_heads, spec.head_width)?;
        let attention = spec.window.map_or(Ok(attention), |positions| attention.window(positions))?;
        let attention = attention.dropout(Dropout::new(self.dropouts.attention, "probabilities")?);
        if !self.family.has_sinks {
            return Ok(branch.then(attention));
        }
        let sinks =
            vb.get_with_hints(spec.heads, "self_attn.sinks", Init::Randn { mean: 0.0, stdev: self.init_std })?;
        Ok(branch.then(SinkAttention { attention, sinks }))
    }

    fn delta_net(&self, &DeltaNetSpec { shape, taps }: &DeltaNetSpec, vb: &VarBuilder) -> Result<Sequence> {
        let (norm, own, width) = (self.norm(vb.pp(self.family.attention_norm))?, vb.pp("linear_attn"), shape.outputs());
        let [inputs, output] = Adapted::branch([
            self.input_maps(vb, &DELTA_INPUTS, &[shape.vectors(), width, shape.heads, shape.heads], false)?,
            self.output_map(vb.pp(DELTA_OUTPUT), width, false)?,
        ]);
        let normal = Init::Randn { mean: 0.0, stdev: self.init_std };
        let delta_net = DeltaNet {
            shape,
            convolution: own.get_with_hints((shape.vectors(), 1, taps), "conv1d.weight", normal)?,
            log_rates: own.get_with_hints(shape.heads, "A_log", Init::Uniform { lo: 0.0, up: 16f64.ln() })?,
            biases: own.get_with_hints(shape.heads, "dt_bias", Init::Const(1.0))?,
        };
        let head_norm = HeadNorms::new(&[(own.pp("norm"), shape.heads)], shape.value_width, 0.0, self.epsilon)?;
        let columns = Columns { start: shape.vectors(), run: width, stride: width, count: 1 };
        let gated = Gated { columns, gate: Gate::Silu, inner: Sequence::new().then(delta_net).then(head_norm) };
        self.close(Sequence::residual().then(norm).then(inputs).then(gated).then(output), 0, vb)
    }

    /// Appends two maps with an activation between them.
    fn expand(
        &self,
        branch: Sequence,
        spec: &FeedForwardSpec,
        names: (&[&str], &str),
        vb: &VarBuilder,
    ) -> Result<Sequence> {
        let [inputs, output] = Adapted::branch([
            self.input_maps(vb, names.0, &[spec.intermediate_size; 2], spec.bias)?,
            self.output_map(vb.pp(names.1), spec.intermediate_size, spec.bias)?,
        ]);
        Ok(branch.then(inputs).then(Activate(spec.activation)).then(output))
    }

    fn feed_forward(&self, spec: &FeedForwardSpec, vb: &VarBuilder) -> Result<Sequence> {
        let (family, branch) =
            (self.family, Sequence::residual().then(self.norm(vb.pp(self.family.feed_forward_norm))?));
        self.close(self.expand(branch, spec, (family.feed_forward_inputs, family.feed_forward_output), vb)?, 1, vb)
    }

    fn mixture(&self, spec: &ExpertsSpec, dense: &FeedForwardSpec, vb: &VarBuilder) -> Result<Mixture> {
        let (ExpertsSpec { router, intermediate_size: size, .. }, bias) = (*spec, dense.bias);
        let shared = |intermediate_size| {
            let spec = FeedForwardSpec { intermediate_size, ..*dense };
            let expert = self.expand(Sequence::new(), &spec, (&SHARED_INPUTS, SHARED_OUTPUT), vb)?;
            self.input_maps(vb, &[SHARED_GATE], &[1], false)
                .map(|gate| SharedExpert { expert, gate: Adapted::alone(gate) })
        };
        Ok(Mixture {
            norm: self.norm(vb.pp(self.family.feed_forward_norm))?,
            logits: Adapted::alone(self.input_maps(vb, &[self.family.experts.router], &[router.experts], bias)?),
            router,
            maps: [
                self.grouped_linear(vb, EXPERT_MAPS[0], [router.experts, self.width, 2 * size], bias)?,
                self.grouped_linear(vb, EXPERT_MAPS[1], [router.experts, size, self.width], bias)?,
            ],
            activation: dense.activation,
            shared: spec.shared_size.map(shared).transpose()?,
        })
    }
}
