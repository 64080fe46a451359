//! Builds the decoder's first and last layers from its description, and the maps that its blocks are made of.

use std::ops::Range;

use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_nn::{Init, VarBuilder};
use girandole_kernels::Packed;
use girandole_runtime::operation::{LayerCost, Sizes};
use girandole_runtime::{Activations, Context, Layer, Setting, Slicing};

use super::decoder::{Decoder, LowRankSize, Positions};
use super::lora::{TOKEN_ROWS, TableAdapter};
use super::quantized::WORDS;
use crate::layers::{Dropout, Embedding, GroupedLinear, GroupedLowRank, Head, Linear, LowRank, Norm};

impl Decoder {
    /// The embedding, each block, and the head with its final norm. The embedding carries the model's `settings`.
    pub fn layer(&self, index: usize, vb: &VarBuilder, settings: Vec<Setting>) -> Result<Box<dyn Layer>> {
        if index == 0 {
            return Ok(Box::new(self.embedding(vb, settings)?));
        }
        if index <= self.blocks.len() {
            return self.block(index - 1, 0..2, vb);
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
        Ok(InputLayer { embedding, adapters, padding: self.padding, scale: self.embedding_scale, dropout, settings })
    }

    fn table(&self, vb: &VarBuilder, name: &str, rows: usize) -> Result<Tensor> {
        vb.get_with_hints((rows, self.width), name, Init::Randn { mean: 0.0, stdev: self.init_std })
    }

    pub fn norm(&self, vb: VarBuilder) -> Result<Norm> {
        match self.family.has_layer_norms {
            true => Norm::layer(self.width, self.epsilon, vb),
            false => Norm::offset_rms(self.width, self.family.norm_offset, self.epsilon, vb),
        }
    }

    /// Maps from the residual stream to these widths, joined.
    pub fn input_maps(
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
    pub fn output_map(&self, vb: VarBuilder, inputs: usize, bias: bool) -> Result<(Linear, Vec<LowRank>)> {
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

    fn adapter_of(
        &self,
        module: &str,
        vb: VarBuilder,
        inputs: usize,
        columns: Range<usize>,
    ) -> Result<Option<LowRank>> {
        let Some(&LowRankSize { rank, scale }) = self.adapters.get(module) else { return Ok(None) };
        let [down, up] = factors(&vb, (rank, inputs), (columns.len(), rank))?;
        Ok(Some(LowRank {
            down,
            up,
            scale,
            dropout: Dropout::new(self.dropouts.adapter, module)?,
            columns,
            replaces: None,
        }))
    }

    /// A module's weight, if that is in 4 bits.
    fn words(&self, vb: &VarBuilder, rows: usize, width: usize) -> Result<Option<(Tensor, Packed)>> {
        let Some(packed) = self.packed.get(&self.module(vb)).map(|own| own.form(rows, width)) else { return Ok(None) };
        Ok(Some((vb.get_with_hints_dtype(packed.words(), WORDS, Init::Const(0.0), DType::U32)?, packed)))
    }

    /// The experts' map `name` of a block.
    pub fn grouped_linear(
        &self,
        block: &VarBuilder,
        name: &str,
        [experts, inputs, outputs]: [usize; 3],
        bias: bool,
    ) -> Result<GroupedLinear> {
        let (vb, inputs_first) = (block.pp(name), self.family.experts.inputs_first);
        let shape = if inputs_first { (experts, inputs, outputs) } else { (experts, outputs, inputs) };
        let (weight, packed) = match self.words(&vb, experts * outputs, inputs)? {
            Some((words, packed)) => (words, Some(packed)),
            None => (block.get_with_hints(shape, name, Init::Randn { mean: 0.0, stdev: self.init_std })?, None),
        };
        let bias = bias
            .then(|| block.get_with_hints((experts, outputs), &format!("{name}_bias"), Init::Const(0.0)))
            .transpose()?;
        let adapter = |&LowRankSize { rank, scale }: &LowRankSize| {
            let [down, up] = factors(&vb, (experts * rank, inputs), (experts, outputs, rank))?;
            Ok::<_, candle_core::Error>(GroupedLowRank { down, up, scale })
        };
        let adapter = self.adapters.get(&self.module(&vb)).map(adapter).transpose()?;
        // Blocks of 4 bits run along the inputs.
        let inputs_first = inputs_first && packed.is_none();
        Ok(GroupedLinear { weight, packed, experts, inputs, outputs, inputs_first, bias, adapter })
    }

    fn linear(&self, vb: VarBuilder, (inputs, outputs): (usize, usize), bias: bool, stdev: f64) -> Result<Linear> {
        let bias = bias.then(|| vb.get_with_hints(outputs, "bias", Init::Const(0.0))).transpose()?;
        if let Some((words, packed)) = self.words(&vb, outputs, inputs)? {
            return Linear::from_packed(words, packed, bias);
        }
        let weight = |shape: (usize, usize)| vb.get_with_hints(shape, "weight", Init::Randn { mean: 0.0, stdev });
        match self.family.inputs_first {
            true => Linear::from_transposed(weight((inputs, outputs))?, bias),
            false => Linear::from_weights(weight((outputs, inputs))?, bias),
        }
    }
}

/// An adapter's `A` and `B`. New ones are drawn as PEFT draws them.
fn factors(vb: &VarBuilder, down: (usize, usize), up: impl Into<Shape>) -> Result<[Tensor; 2]> {
    let bound = (down.1 as f64).sqrt().recip();
    let down = vb.get_with_hints(down, "lora_A.weight", Init::Uniform { lo: -bound, up: bound })?;
    Ok([down, vb.get_with_hints(up, "lora_B.weight", Init::Const(0.0))?])
}

struct InputLayer {
    embedding: Embedding,
    adapters: Vec<TableAdapter>,
    padding: Option<u32>,
    scale: f64,
    dropout: Dropout,
    settings: Vec<Setting>,
}

impl Layer for InputLayer {
    fn run(&self, input: Activations, context: &Context) -> Result<Activations> {
        let ids = input.single()?;
        let adapt = |vectors, adapter: &TableAdapter| adapter.apply(vectors, ids, self.padding, context);
        let vectors = self.adapters.iter().try_fold(self.embedding.apply(ids, context)?, adapt)?;
        self.dropout.run(if self.scale == 1.0 { vectors } else { (vectors * self.scale)? }.into(), context)
    }

    fn layer_cost(&self, width: usize, sizes: &Sizes) -> Option<LayerCost> {
        let mut cost = self.embedding.layer_cost(width, sizes)?;
        let copies =
            self.adapters.len() as f64 * TableAdapter::COPIES * sizes.microbatch.tokens * 4.0 * cost.width as f64;
        let copies = copies + if self.scale == 1.0 { 0.0 } else { cost.memory.output };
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
