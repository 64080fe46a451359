//! Attention that keeps a row's keys and values, so that generating a token takes only that token's pass.

use std::cell::RefCell;

use candle_core::{Result, Tensor, bail};
use girandole_kernels::{Buffer, Placed, Stack};
use girandole_runtime::operation::{Backward, Call, Hidden, Operation, OperationCost, Origin, Sizes, Vectors};

use super::CausalAttention;

/// The cache grows by this many positions at a time.
const GROWTH: usize = 256;

/// Outside generation it is plain attention, and frees its cache.
pub(crate) struct CachedAttention {
    attention: CausalAttention,
    /// A row of keys and values for each position, in the run's dtype, and how many of those are filled.
    cache: RefCell<Option<(Buffer, usize)>>,
}

impl CachedAttention {
    pub fn new(attention: CausalAttention) -> Self {
        Self { attention, cache: RefCell::default() }
    }
}

impl Operation for CachedAttention {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        let earlier_cache = self.cache.take();
        let Some(earlier) = call.context.earlier_positions() else { return self.attention.forward(input, call) };
        let (attention, input) = (&self.attention.shape, input.into_values(call)?);
        let (length, width) = (earlier + input.rows(), attention.keys_and_values());
        let cache = match earlier_cache {
            _ if call.rows.count() != 1 => bail!("generation takes one row"),
            _ if earlier == 0 => Buffer::of(&Tensor::zeros((length + GROWTH, width), input.dtype(), &input.device())?)?,
            Some((cache, filled)) if filled == earlier && length <= cache.rows() => cache,
            Some((values, filled)) if filled == earlier => {
                let blocks = vec![Placed { values, row: 0, column: 0 }];
                call.kernels.stack(&[Stack { rows: length + GROWTH, width, blocks }])?.remove(0)
            }
            _ => bail!("generation must go on where the row ended"),
        };
        let (output, cache) = call.kernels.attention_with_cache(&input, attention, &call.rows, cache, earlier)?;
        self.cache.replace(Some((cache, length)));
        Ok((Hidden::new(output, Origin::Unsaved), Box::new(|_, _| bail!("generation has no backward pass"))))
    }

    fn cost(&self, input: Vectors, sizes: &Sizes) -> OperationCost {
        self.attention.cost(input, sizes)
    }
}
