//! The kernels of a mixture of experts.

use candle_core::{DType, Result, Tensor};

use super::runner::Runner;
use crate::{Buffer, Grouped, Packed, Routed, Router};

impl Runner<'_> {
    pub fn experts(&mut self, router: &Router, outputs: usize) -> Result<()> {
        let (Router { experts, chosen, .. }, tokens, inputs) = (*router, self.tokens, self.width);
        // Logits in quarters have ties. The second expert gets no token, unless all are chosen.
        let logits = ((self.on_host((tokens, experts), DType::F32)? * 4.0)?.round()? / 4.0)?;
        let shunned = Tensor::arange(0, experts as u32, logits.device())?.eq(1u32)?.to_dtype(DType::F32)?;
        let logits = logits.broadcast_sub(&(shunned * 8.0)?)?.to_dtype(self.dtype)?.to_device(self.device)?;
        let (routing, tally) = self.kernels.route(&Buffer::of(&logits)?, router, &self.rows)?;
        for result in [&routing.weights, &routing.shares, &tally.rows, &tally.busiest] {
            self.keep("routing", result)?;
        }
        let (slots, of_tally) = (tokens * chosen, self.tensor((self.rows.count(), 2 * experts), DType::F32)?);
        let (of_weights, of_tally) = (self.buffer(slots, 1)?, Buffer::of(&of_tally)?);
        self.keep(
            "the gradient of routing",
            &self.kernels.route_backward(&routing, &of_weights, &of_tally, &self.rows)?,
        )?;

        let (x, dy) = (self.buffer(tokens, inputs)?, self.buffer(slots, outputs)?);
        self.keep("collecting experts' outputs", &self.kernels.collect(&dy, &routing)?)?;
        let packed = Packed { rows: experts * outputs, width: inputs, is_nested: true, block: Packed::MXFP4_BLOCK };
        let matrices = self.on_host((packed.rows, inputs), self.dtype)?;
        for (weight, packed) in [(packed.quantize(&matrices)?, Some(packed)), (matrices, None)] {
            let weight = Buffer::of(&weight.to_device(self.device)?)?;
            let map = Grouped { weight, packed, inputs, outputs, inputs_first: false };
            let onto = packed.map(|_| dy.clone());
            self.keep("a grouped product", &self.kernels.grouped_product(onto, Routed::ByToken(&x), &map, &routing)?)?;
            let dx = self.kernels.grouped_product(None, Routed::BySlot(&dy), &map.transposed(), &routing)?;
            self.keep("a grouped product's input gradient", &dx)?;
        }
        let sides = [(Routed::ByToken(&x), inputs), (Routed::BySlot(&dy), outputs)];
        for (first, is_empty) in [(0, true), (1, false)] {
            let [(left, height), (right, width)] = [sides[first], sides[1 - first]];
            let mut sum = self.sum((experts, height, width), is_empty)?;
            self.kernels.add_grouped_gradient(left, right, &routing, &mut sum)?;
            self.keep_tensor("a grouped product's weight gradient", sum.or_zeros()?)?;
        }
        Ok(())
    }
}
