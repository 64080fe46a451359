//! Causal self-attention, with grouped queries and a sliding window.

use candle_core::{Result, bail};
use girandole_kernels::{Attended, Attention, Key};
use girandole_runtime::operation::{
    Backward, Call, Hidden, Kept, MicrobatchSize, Operation, OperationCost, Origin, Sizes, Vectors,
};
use girandole_schedules::Cost;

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

impl Operation for CausalAttention {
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

    fn cost(&self, input: Vectors, sizes: &Sizes) -> OperationCost {
        let (MicrobatchSize { tokens, squares, longest, .. }, target) = (sizes.microbatch, sizes.target);
        let attention =
            Attention { mask: self.dropout.and_then(|dropout| dropout.mask_with(Key::new(0))), ..self.shape };
        let [forward_workspace, backward] =
            target.backend.attention_workspace(&attention, target.dtype, tokens, longest);
        // One product over the triangle of scores. The forward pass has 2, and the backward pass 5, or on a GPU 7.
        let squares = attention.window.map_or(squares, |window| squares.min(2.0 * window as f64 * tokens));
        let product = 1e-9 * attention.outputs() as f64 * squares;
        let input = Vectors { width: attention.inputs(), ..input };
        OperationCost {
            saved: input.to_save(sizes) + sizes.vectors(attention.outputs()) + 4.0 * attention.heads as f64 * tokens,
            forward_workspace,
            backward_workspace: sizes.vectors(input.width) + backward,
            time: Cost::new(2.0 * product, if target.is_gpu { 7.0 } else { 5.0 } * product, 0.0),
            ..OperationCost::of(Vectors { width: attention.outputs(), kept: Kept::Saved })
        }
    }
}
