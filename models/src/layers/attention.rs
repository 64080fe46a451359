//! Causal self-attention, with grouped queries and a sliding window.

use candle_core::{Result, bail};
use girandole_kernels::{Attended, Attention};
use girandole_runtime::operation::{Backward, Call, Hidden, Origin, Passes};

use super::Dropout;

/// Attention of each position over itself and those before it in its row. It has no weights of its own.
///
/// Each input vector is the query heads, then the key heads, then the value heads. The output has the query heads'
/// width. Padding at the end of a row needs no mask, since nothing before it attends to it. Scores are never kept, so
/// memory is linear in the length.
#[derive(Clone, Copy)]
pub struct CausalAttention {
    pub(super) shape: Attention,
    dropout: Option<Dropout>,
}

impl CausalAttention {
    /// Each of the `key_heads` keys and values serves an equal run of the `heads` queries.
    pub fn new(heads: usize, key_heads: usize, head_width: usize) -> Result<Self> {
        if heads == 0 || head_width == 0 || !heads.is_multiple_of(key_heads) {
            bail!("attention cannot have {heads} heads of width {head_width} over {key_heads} key heads");
        }
        Ok(Self { shape: Attention { heads, key_heads, head_width, window: None, mask: None }, dropout: None })
    }

    /// Drops attention probabilities.
    #[must_use]
    pub fn dropout(self, dropout: Dropout) -> Self {
        Self { dropout: Some(dropout), ..self }
    }

    /// Lets a position see at most this many, its own included, as transformers' `sliding_window` does.
    pub fn window(self, positions: usize) -> Result<Self> {
        if positions == 0 {
            bail!("attention's window must hold at least 1 position");
        }
        Ok(Self { shape: Attention { window: Some(positions), ..self.shape }, ..self })
    }
}

impl Passes for CausalAttention {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        input.expect_width(self.shape.inputs(), "attention")?;
        let (kernels, context, rows) = (call.kernels, call.context, call.rows.clone());
        let attention = Attention { mask: self.dropout.and_then(|dropout| dropout.mask(context)), ..self.shape };
        let input = context.save(input.into_values(call)?);
        let Attended { output, log_sums } = kernels.attention(input.buffer(), &attention, &rows)?;
        let (output, log_sums) = (context.save(output), context.save(log_sums));
        let hidden = Hidden::new(output.buffer().clone(), Origin::Saved(output.clone()));
        let backward: Backward = Box::new(move |gradient, _| {
            let attended = Attended { output: output.into_buffer(), log_sums: log_sums.into_buffer() };
            Ok(kernels.attention_backward(input.buffer(), &attended, &gradient.values, &attention, &rows)?.into())
        });
        Ok((hidden, backward))
    }
}
