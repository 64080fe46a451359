//! Builds the decoder's layers from its description.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::{Init, VarBuilder};
use girandole_kernels::Packed;
use girandole_runtime::operation::{LayerCost, Sizes};
use girandole_runtime::{Activations, Context, Layer, Setting, Slicing};

use super::decoder::{AttentionSpec, Block, Decoder, FeedForwardSpec, LowRankSize, Positions};
use super::lora::{TOKEN_ROWS, TableAdapter};
use super::quantized::WORDS;
use crate::layers::{
    Activate, Adapted, CausalAttention, Dropout, Embedding, Head, Linear, LowRank, Norm, QueryKeyNorm, Rotary, Sequence,
};

impl Decoder {
    /// The embedding, each block, and the head with its final norm. The embedding carries the model's `settings`.
    pub fn layer(&self, index: usize, vb: &VarBuilder, settings: Vec<Setting>) -> Result<Box<dyn Layer>> {
        if index == 0 {
            return Ok(Box::new(self.embedding(vb, settings)?));
        }
        if index <= self.blocks.len() {
            return Ok(Box::new(Sequence::new().then(self.half(index, 0, vb)?).then(self.half(index, 1, vb)?)));
        }
        let (table, head) = (self.head_table(), self.table_modules()[1]);
        let weight = self.table(vb, &format!("{table}.weight"), self.vocabulary)?;
        let mut adapters = Vec::from_iter(self.adapter_of(head, vb.pp(head), self.width, 0..self.vocabulary)?);
        if let Some((rows, tokens)) = self.token_rows(vb, table)? {
            let all = Tensor::arange(0, self.vocabulary as u32, &Device::Cpu)?.unsqueeze(1)?;
            let places = all.broadcast_eq(&Tensor::new(&tokens[..], &Device::Cpu)?)?.to_dtype(DType::F32)?;
            let (up, dropout) = (places.to_dtype(rows.dtype())?.to_device(rows.device())?, Dropout::new(0.0, head)?);
            let (columns, replaces) = (0..self.vocabulary, Some((weight.clone(), tokens)));
            adapters.push(LowRank { down: rows, up, scale: 1.0, dropout, columns, replaces });
        }
        let norm = self.norm(vb.pp(self.family.final_norm))?;
        Ok(Box::new(Head::adapted(norm, Linear::from_weights(weight, None)?, adapters)))
    }

    /// Of the block that is this layer: 0 is its attention, and 1 its feed-forward.
    pub fn half(&self, layer: usize, half: usize, vb: &VarBuilder) -> Result<Sequence> {
        let (Block { attention, feed_forward }, vb) =
            (&self.blocks[layer - 1], vb.pp(self.family.blocks).pp(layer - 1));
        if half == 0 { self.attention(attention, &vb) } else { self.feed_forward(feed_forward, &vb) }
    }

    /// The rows that an adapter puts in place of a table's, and their tokens.
    fn token_rows(&self, vb: &VarBuilder, table: &str) -> Result<Option<(Tensor, Vec<u32>)>> {
        let rows =
            |tokens: &Vec<u32>| Ok((self.table(vb, &format!("{table}{TOKEN_ROWS}"), tokens.len())?, tokens.clone()));
        self.token_rows.get(table).map(rows).transpose()
    }

    fn table_adapters(&self, vb: &VarBuilder, table: &Tensor) -> Result<Vec<TableAdapter>> {
        let module = self.table_modules()[0];
        let rows = self.token_rows(vb, module)?.map(|(rows, tokens)| TableAdapter::Rows {
            rows,
            tokens,
            table: table.clone(),
        });
        let low_rank = self.adapters.get(module).map(|&LowRankSize { rank, scale }| {
            let down = vb.pp(module).get_with_hints((rank, self.vocabulary), "lora_embedding_A", Init::Const(0.0))?;
            let up = vb.pp(module).get_with_hints(
                (self.width, rank),
                "lora_embedding_B",
                Init::Randn { mean: 0.0, stdev: 1.0 },
            )?;
            Ok(TableAdapter::LowRank { down, up, scale })
        });
        rows.map(Ok).into_iter().chain(low_rank).collect()
    }

    fn embedding(&self, vb: &VarBuilder, settings: Vec<Setting>) -> Result<InputLayer> {
        let tokens = self.table(vb, self.family.token_table, self.vocabulary)?;
        let positions = match self.positions {
            Positions::Learned(name) => Some(self.table(vb, name, self.context)?),
            Positions::Rotary(..) => None,
        };
        let adapters = self.table_adapters(vb, &tokens)?;
        let embedding = Embedding::new(tokens, positions)?.padding(self.padding);
        let dropout = Dropout::new(self.dropouts.embedding.unwrap_or(0.0), "embedding")?;
        Ok(InputLayer { embedding, adapters, padding: self.padding, dropout, settings })
    }

    fn attention(&self, spec: &AttentionSpec, vb: &VarBuilder) -> Result<Sequence> {
        let (family, queries, keys) = (self.family, spec.heads * spec.head_width, spec.key_heads * spec.head_width);
        let widths =
            if family.attention_inputs.len() == 1 { &[queries + 2 * keys][..] } else { &[queries, keys, keys] };
        let norm = self.norm(vb.pp(family.attention_norm))?;
        let [inputs, output] = Adapted::branch([
            self.input_maps(vb, family.attention_inputs, widths, spec.bias)?,
            self.output_map(vb.pp(family.attention_output), queries, spec.output_bias)?,
        ]);
        let mut branch = Sequence::residual().then(norm).then(inputs);
        if let Some([of_queries, of_keys]) = family.head_norms {
            let runs = [(vb.pp(of_queries), spec.heads), (vb.pp(of_keys), spec.key_heads)];
            branch = branch.then(QueryKeyNorm::new(runs, spec.head_width, self.epsilon)?);
        }
        if let Positions::Rotary(frequencies, scale) = &self.positions {
            branch = branch.then(Rotary::new(spec.heads + spec.key_heads, frequencies.clone())?.scale(*scale));
        }
        let attention = CausalAttention::new(spec.heads, spec.key_heads, spec.head_width)?;
        let attention = spec.window.map_or(Ok(attention), |positions| attention.window(positions))?;
        Ok(branch
            .then(attention.dropout(Dropout::new(self.dropouts.attention, "probabilities")?))
            .then(output)
            .then(Dropout::new(self.dropouts.residual.unwrap_or(0.0), "attention")?))
    }

    fn feed_forward(&self, spec: &FeedForwardSpec, vb: &VarBuilder) -> Result<Sequence> {
        let (family, bias) = (self.family, spec.bias);
        let norm = self.norm(vb.pp(family.feed_forward_norm))?;
        let [inputs, output] = Adapted::branch([
            self.input_maps(vb, family.feed_forward_inputs, &[spec.intermediate_size; 2], bias)?,
            self.output_map(vb.pp(family.feed_forward_output), spec.intermediate_size, bias)?,
        ]);
        Ok(Sequence::residual()
            .then(norm)
            .then(inputs)
            .then(Activate(spec.activation))
            .then(output)
            .then(Dropout::new(self.dropouts.residual.unwrap_or(0.0), "feed-forward")?))
    }

    fn table(&self, vb: &VarBuilder, name: &str, rows: usize) -> Result<Tensor> {
        vb.get_with_hints((rows, self.width), name, Init::Randn { mean: 0.0, stdev: self.init_std })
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
        let map = |index: usize| self.linear(vb.pp(names[index]), (self.width, widths[index]), bias, self.init_std);
        let linear = (1..names.len()).try_fold(map(0)?, |joined, index| map(index).map(|next| joined.join(next)))?;
        let adapter = |index: usize| {
            let first = widths[..index].iter().sum();
            self.adapter(vb.pp(names[index]), self.width, first..first + widths[index]).transpose()
        };
        Ok((linear, (0..names.len()).filter_map(adapter).collect::<Result<_>>()?))
    }

    /// A map back to the residual stream.
    fn output_map(&self, vb: VarBuilder, inputs: usize, bias: bool) -> Result<(Linear, Vec<LowRank>)> {
        let linear = self.linear(vb.clone(), (inputs, self.width), bias, self.residual_init_std)?;
        Ok((linear, self.adapter(vb, inputs, 0..self.width)?.into_iter().collect()))
    }

    fn adapter(&self, vb: VarBuilder, inputs: usize, columns: Range<usize>) -> Result<Option<LowRank>> {
        self.adapter_of(&self.module(&vb), vb, inputs, columns)
    }

    /// The name of a block's module. A model of the user's own may have put its own prefix first.
    fn module(&self, vb: &VarBuilder) -> String {
        let prefix = vb.prefix();
        prefix[prefix.rfind(self.family.blocks).unwrap_or(0)..].into()
    }

    /// New weights are drawn as PEFT draws them.
    fn adapter_of(
        &self,
        module: &str,
        vb: VarBuilder,
        inputs: usize,
        columns: Range<usize>,
    ) -> Result<Option<LowRank>> {
        let Some(&LowRankSize { rank, scale }) = self.adapters.get(module) else { return Ok(None) };
        let bound = (inputs as f64).sqrt().recip();
        let down = vb.get_with_hints((rank, inputs), "lora_A.weight", Init::Uniform { lo: -bound, up: bound })?;
        let up = vb.get_with_hints((columns.len(), rank), "lora_B.weight", Init::Const(0.0))?;
        Ok(Some(LowRank {
            down,
            up,
            scale,
            dropout: Dropout::new(self.dropouts.adapter, module)?,
            columns,
            replaces: None,
        }))
    }

    fn linear(&self, vb: VarBuilder, (inputs, outputs): (usize, usize), bias: bool, stdev: f64) -> Result<Linear> {
        let bias = bias.then(|| vb.get_with_hints(outputs, "bias", Init::Const(0.0))).transpose()?;
        if let Some(&is_nested) = self.packed.get(&self.module(&vb)) {
            let packed = Packed { rows: outputs, width: inputs, is_nested };
            let words = vb.get_with_hints_dtype(packed.words(), WORDS, Init::Const(0.0), DType::U32)?;
            return Linear::from_packed(words, packed, bias);
        }
        let weight = |shape: (usize, usize)| vb.get_with_hints(shape, "weight", Init::Randn { mean: 0.0, stdev });
        match self.family.inputs_first {
            true => Linear::from_transposed(weight((inputs, outputs))?, bias),
            false => Linear::from_weights(weight((outputs, inputs))?, bias),
        }
    }
}

struct InputLayer {
    embedding: Embedding,
    adapters: Vec<TableAdapter>,
    padding: Option<u32>,
    dropout: Dropout,
    settings: Vec<Setting>,
}

impl Layer for InputLayer {
    fn run(&self, input: Activations, context: &Context) -> Result<Activations> {
        let ids = input.single()?;
        let adapt = |vectors, adapter: &TableAdapter| adapter.apply(vectors, ids, self.padding, context);
        self.dropout.run(self.adapters.iter().try_fold(self.embedding.apply(ids, context)?, adapt)?.into(), context)
    }

    fn layer_cost(&self, width: usize, sizes: &Sizes) -> Option<LayerCost> {
        let mut cost = self.embedding.layer_cost(width, sizes)?;
        let copies =
            self.adapters.len() as f64 * TableAdapter::COPIES * sizes.microbatch.tokens * 4.0 * cost.width as f64;
        cost.memory.graph += copies;
        cost.memory.backward_workspace += copies;
        cost.memory.split_workspace += copies;
        // Dropout is a node of its own, which has a backward pass only if something before it is trained.
        if cost.memory.saved_for_weights > 0.0 || !self.adapters.is_empty() {
            let dropout = self.dropout.layer_cost(cost.width, sizes).filter(|dropout| dropout.memory.graph > 0.0);
            let dropout = dropout.unwrap_or_default().memory;
            cost.memory.graph += dropout.graph;
            cost.memory.backward_workspace += dropout.backward_workspace;
            cost.memory.split_workspace += dropout.split_workspace;
        }
        Some(cost)
    }

    fn checkpoint_settings(&self) -> Vec<Setting> {
        self.settings.clone()
    }

    fn slicing(&self) -> Slicing {
        Slicing::PerToken
    }
}
