//! Causal self-attention, with grouped queries and a sliding window.

use candle_core::{Result, Tensor, bail};
use girandole_kernels::{Attended, Attention, Buffer, Cache, Key};
use girandole_runtime::operation::{
    Backward, Call, Hidden, Kept, MicrobatchSize, Operation, OperationCost, Origin, Sizes, Vectors,
};
use girandole_runtime::{Gradient, Slice, Slicing};
use girandole_schedules::Cost;

use super::Dropout;
use super::forked_attention::{Caches, ForkedAttention};
use super::forks::{Run, sharable};

/// In generation, the cache grows by this many positions at a time.
const GROWTH: usize = 256;

/// Attention of each position over itself and those before it in its row. It has no weights of its own.
///
/// Each input vector is the query heads, then the key heads, then the value heads. The output has the query heads'
/// width. Padding at the end of a row needs no mask, since nothing before it attends to it. Scores are never kept, so
/// memory is linear in the length. It keeps the keys and values of a row that comes in slices, as in generation.
#[derive(Clone, Copy)]
pub struct CausalAttention {
    shape: Attention,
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

    /// Makes sure that `cache` has room for the slice, which `call` starts with.
    fn make_room(&self, cache: &mut Option<Cache>, slice: Slice, input: &Buffer, call: &Call) -> Result<()> {
        if call.rows.first_positions() != (slice.start..slice.end()) || (slice.start > 0 && cache.is_none()) {
            bail!("attention must get all of a row's positions in their order, but it is not at {}", slice.start);
        }
        if cache.as_ref().is_none_or(|cache| cache.positions() < slice.end()) {
            let mut larger = Cache::new(slice.row_length.unwrap_or(slice.end() + GROWTH), &self.shape, input)?;
            cache.iter().try_for_each(|smaller| larger.fill_from(smaller))?;
            *cache = Some(larger);
        }
        Ok(())
    }
}

/// [`CausalAttention`] in which each head has a sink: a score that takes part in its softmax, with no value.
pub(crate) struct SinkAttention {
    pub attention: CausalAttention,
    pub sinks: Tensor,
}

impl Operation for SinkAttention {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        self.attention.attend(input, Some((Buffer::of(&self.sinks)?, call.context.gradient(&self.sinks))), call)
    }

    fn cost(&self, input: Vectors, sizes: &Sizes) -> OperationCost {
        self.attention.cost(input, sizes)
    }

    fn is_trainable(&self) -> bool {
        self.sinks.is_variable()
    }

    fn slicing(&self) -> Slicing {
        Slicing::Carried
    }
}

impl CausalAttention {
    fn attend(
        &self,
        input: Hidden,
        sinks: Option<(Buffer, Option<Gradient>)>,
        call: &Call,
    ) -> Result<(Hidden, Backward)> {
        input.expect_width(self.shape.inputs(), "attention")?;
        let (kernels, context, rows) = (call.kernels, call.context, call.rows.clone());
        let attention = Attention { mask: self.dropout.and_then(|dropout| dropout.mask(context)), ..self.shape };
        let forked = Run::all(call, false).map(|runs| ForkedAttention { kernels, attention, runs });
        let input = input.into_values(call)?;
        let input = context.save(if forked.is_some() { sharable(input)? } else { input });
        let state = context.row_state::<Caches>()?;
        let mut caches = state.as_ref().map(|state| state.lock());
        let attended = match (&forked, caches.as_deref_mut()) {
            (Some(forked), caches) => forked.forward(input.buffer(), caches)?,
            (None, caches) => {
                let mut cache = caches.map(|[first, _]| first);
                if let Some((cache, slice)) = cache.as_mut().zip(context.slice()) {
                    self.make_room(cache, slice, input.buffer(), call)?;
                }
                kernels.attention(input.buffer(), &attention, &rows, cache.and_then(Option::as_mut))?
            }
        };
        drop(caches);
        let Attended { output, log_sums } = match &sinks {
            Some((sinks, _)) => kernels.add_sinks(attended, sinks)?,
            None => attended,
        };
        let (output, log_sums) = (context.save(output), context.save(log_sums));
        let hidden = Hidden::new(output.buffer().clone(), Origin::Saved(output.clone()));
        let backward: Backward = Box::new(move |gradient, _| {
            let attended = Attended { output: output.into_buffer(), log_sums: log_sums.into_buffer() };
            if let Some((sinks, Some(sum))) = &sinks {
                sum.update(|sum| kernels.add_sinks_gradient(&attended, &gradient.values, sinks, sum))?;
            }
            let mut caches = state.as_ref().map(|state| state.lock());
            if let Some(forked) = forked {
                return Ok(forked.backward(input.buffer(), attended, gradient.values, caches.as_deref_mut())?.into());
            }
            let cache = caches.as_deref_mut().and_then(|[first, _]| first.as_mut());
            Ok(kernels
                .attention_backward(input.buffer(), &attended, &gradient.values, &attention, &rows, cache)?
                .into())
        });
        Ok((hidden, backward))
    }
}

impl Operation for CausalAttention {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        self.attend(input, None, call)
    }

    fn cost(&self, input: Vectors, sizes: &Sizes) -> OperationCost {
        let (MicrobatchSize { tokens, squares, longest, slice, has_forks, .. }, target) =
            (sizes.microbatch, sizes.target);
        let attention =
            Attention { mask: self.dropout.and_then(|dropout| dropout.mask_with(Key::new(0))), ..self.shape };
        let positions = slice.map_or([0.0; 2], |slice| [slice.start as f64, slice.length as f64]);
        let [forward_workspace, backward] =
            target.backend.attention_workspace(&attention, target.dtype, [tokens, longest], positions);
        let cached = slice.and_then(|slice| slice.row_length).unwrap_or(0) * attention.keys_and_values();
        // With forks, a row has two caches, a whole one too while it is computed, and the runs' results are joined.
        let forked = f64::from(has_forks);
        let (cached, passing) =
            (cached << u8::from(has_forks), forked * 2.0 * longest * attention.keys_and_values() as f64);
        // One product over the triangle of scores. The forward pass has 2, and the backward pass 5, or on a GPU 7.
        let squares = attention.window.map_or(squares, |window| squares.min(2.0 * window as f64 * tokens));
        let product = 1e-9 * attention.outputs() as f64 * squares;
        let input = Vectors { width: attention.inputs(), ..input };
        OperationCost {
            saved: input.to_save(sizes) + sizes.vectors(attention.outputs()) + 4.0 * attention.heads as f64 * tokens,
            forward_workspace: forward_workspace
                + (forked * sizes.vectors(attention.outputs())).max(passing * sizes.bytes(1)),
            row_state: sizes.bytes(cached),
            row_gradients: sizes.bytes(cached).max(4.0 * cached as f64),
            backward_workspace: sizes.vectors(input.width)
                + backward
                + (forked * sizes.vectors(input.width)).max(passing * (sizes.bytes(1) + 4.0)),
            time: Cost::new(2.0 * product, if target.is_gpu { 7.0 } else { 5.0 } * product, 0.0),
            ..OperationCost::of(Vectors { width: attention.outputs(), kept: Kept::Saved })
        }
    }

    fn slicing(&self) -> Slicing {
        Slicing::Carried
    }
}
