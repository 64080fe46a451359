//! Builds the decoder's layers from its description.

use std::ops::Range;

use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};
use girandole_runtime::{Activations, Context, Layer};

use super::HEAD;
use super::decoder::{Decoder, LowRankSize, Positions};
use crate::layers::{
    Activate, Adapted, CachedAttention, CausalAttention, Dropout, Embedding, Head, Linear, LowRank, Norm, QueryKeyNorm,
    Rotary, Sequence,
};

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
        let norm = self.norm(vb.pp(family.attention_norm))?;
        let [inputs, output] = Adapted::branch([
            self.input_maps(vb, family.attention_inputs, widths, self.attention_bias)?,
            self.output_map(vb.pp(family.attention_output), queries, self.attention_output_bias)?,
        ]);
        let mut branch = Sequence::residual().then(norm).then(inputs);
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
            .then(CachedAttention::new(attention.dropout(Dropout::new(self.dropouts.attention, "probabilities")?)))
            .then(output)
            .then(Dropout::new(self.dropouts.residual.unwrap_or(0.0), "attention")?))
    }

    fn feed_forward(&self, vb: &VarBuilder) -> Result<Sequence> {
        let (family, bias) = (self.family, self.feed_forward_bias);
        let norm = self.norm(vb.pp(family.feed_forward_norm))?;
        let [inputs, output] = Adapted::branch([
            self.input_maps(vb, family.feed_forward_inputs, &[self.inner; 2], bias)?,
            self.output_map(vb.pp(family.feed_forward_output), self.inner, bias)?,
        ]);
        Ok(Sequence::residual()
            .then(norm)
            .then(inputs)
            .then(Activate(self.activation))
            .then(output)
            .then(Dropout::new(self.dropouts.residual.unwrap_or(0.0), "feed-forward")?))
    }

    fn table(&self, vb: &VarBuilder, name: &str, rows: usize) -> Result<Tensor> {
        vb.get_with_hints((rows, self.width), name, Init::Randn { mean: 0.0, stdev: self.spread })
    }

    fn norm(&self, vb: VarBuilder) -> Result<Norm> {
        (if self.family.has_layer_norms { Norm::layer } else { Norm::rms })(self.width, self.epsilon, vb)
    }

    /// Maps from the residual stream to these widths, joined.
    fn input_maps(
        &self,
        vb: &VarBuilder,
        names: &[&str],
        widths: &[usize],
        bias: bool,
    ) -> Result<(Linear, Vec<LowRank>)> {
        let map = |index: usize| self.linear(vb.pp(names[index]), (self.width, widths[index]), bias, self.spread);
        let linear = (1..names.len()).try_fold(map(0)?, |joined, index| map(index).map(|next| joined.join(next)))?;
        let adapter = |index: usize| {
            let first = widths[..index].iter().sum();
            self.adapter(vb.pp(names[index]), self.width, first..first + widths[index]).transpose()
        };
        Ok((linear, (0..names.len()).filter_map(adapter).collect::<Result<_>>()?))
    }

    /// A map back to the residual stream.
    fn output_map(&self, vb: VarBuilder, inputs: usize, bias: bool) -> Result<(Linear, Vec<LowRank>)> {
        let linear = self.linear(vb.clone(), (inputs, self.width), bias, self.residual_spread)?;
        Ok((linear, self.adapter(vb, inputs, 0..self.width)?.into_iter().collect()))
    }

    /// New weights are drawn as PEFT draws them.
    fn adapter(&self, vb: VarBuilder, inputs: usize, columns: Range<usize>) -> Result<Option<LowRank>> {
        // A model of the user's own may have put its own prefix first.
        let prefix = vb.prefix();
        let module = &prefix[prefix.rfind(self.family.blocks).unwrap_or(0)..];
        let Some(&LowRankSize { rank, scale }) = self.adapters.get(module) else { return Ok(None) };
        let bound = (inputs as f64).sqrt().recip();
        let down = vb.get_with_hints((rank, inputs), "lora_A.weight", Init::Uniform { lo: -bound, up: bound })?;
        let up = vb.get_with_hints((columns.len(), rank), "lora_B.weight", Init::Const(0.0))?;
        Ok(Some(LowRank { down, up, scale, dropout: Dropout::new(self.dropouts.adapter, module)?, columns }))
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
