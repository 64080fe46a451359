//! A stage's share of the last layer: it scores some of a microbatch's tokens, and passes on the rest.
//!
//! ```text
//! stage 6: blocks -> [ own | rest ] -> loss of own
//! stage 7:                 [ rest ] -> loss of rest
//! ```

use std::ops::Range;

use candle_core::{DType, Device, Result, Shape, Tensor};

use super::{Boundary, BoundaryGradients};
use crate::model::{Activations, MicrobatchRows};

type Form = (Shape, DType, Device);

/// What the stage scores.
pub(super) struct Share {
    pub rows: MicrobatchRows,
    pub labels: Activations,
    /// Of the stage's input to the layer.
    forms: Vec<Form>,
    /// The tokens of that input, and how many of them the stage takes.
    tokens: [usize; 2],
}

impl Share {
    /// For the shares `own` among `all`. Returns the share with its input, unless it has no token, and what is passed on.
    pub fn take(
        [own, all]: [Range<usize>; 2],
        input: Boundary,
        (rows, labels): (&MicrobatchRows, &Activations),
    ) -> Result<(Option<(Self, Boundary)>, Boundary)> {
        let is_padded = rows.unpadded().is_none();
        let padded = if is_padded { labels.single()?.dim(1)? } else { 0 };
        let count = rows.unpadded().map_or(rows.spans().len() * padded, |rows| rows.tokens());
        let [start, end] = [own.start, own.end].map(|share| count * (share - all.start) / all.len());
        if start == end {
            return Ok((None, input));
        }
        // Padded rows lie end to end from the first stage that takes any of their tokens.
        let part = |tensor: &Tensor, is_padded: bool, tokens: Range<usize>| {
            if is_padded { tensor.flatten_to(1)? } else { tensor.clone() }.narrow(0, tokens.start, tokens.len())
        };
        let of_input = |tokens: Range<usize>| -> Result<_> {
            let tensors = input.tensors.iter().map(|tensor| part(tensor, is_padded && start == 0, tokens.clone()));
            Ok(Boundary { tensors: tensors.collect::<Result<_>>()?, wants_gradient: input.wants_gradient.clone() })
        };
        let share = Self {
            rows: rows.tokens(start..end, padded),
            labels: labels.map(|tensor| part(tensor, is_padded, start..end))?,
            forms: input.tensors.iter().map(|own| (own.shape().clone(), own.dtype(), own.device().clone())).collect(),
            tokens: [count - start, end - start],
        };
        let rest = if end < count { of_input(end - start..count - start)? } else { Boundary::default() };
        Ok((Some((share, of_input(0..end - start)?)), rest))
    }

    /// The gradients of the stage's input to the layer.
    pub fn join(&self, own: BoundaryGradients, rest: &BoundaryGradients) -> Result<BoundaryGradients> {
        let [all, taken] = self.tokens;
        let of_tensor = |(index, (own, (shape, dtype, device))): (usize, (Option<Tensor>, &Form))| {
            let parts = [(own, taken), (rest.get(index).cloned().flatten(), all - taken)];
            if parts.iter().all(|(gradient, _)| gradient.is_none()) {
                return Ok(None);
            }
            let or_zeros = |(gradient, tokens): (Option<Tensor>, usize)| match gradient {
                Some(gradient) => gradient.flatten_all(),
                None => Tensor::zeros(shape.elem_count() / all * tokens, *dtype, device),
            };
            let parts =
                parts.into_iter().filter(|(_, tokens)| *tokens > 0).map(or_zeros).collect::<Result<Vec<_>>>()?;
            Tensor::cat(&parts, 0)?.reshape(shape).map(Some)
        };
        own.into_iter().zip(&self.forms).enumerate().map(of_tensor).collect()
    }
}
