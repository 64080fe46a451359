//! Token and position embeddings.

use candle_core::{DType, Result, Tensor, bail};
use girandole_runtime::Context;

use super::forms::{can_fuse, on_cpu, place, refuse_derived, widen};
use crate::kernels::{add, with_values};

/// Looks up a vector for each token, and adds one for its position if there is a table of those.
pub struct Embedding {
    tokens: Tensor,
    positions: Option<Tensor>,
    padding: Option<u32>,
    composed: bool,
}

impl Embedding {
    /// From tables of `[vocabulary, width]` and `[context, width]`, each just as the `VarBuilder` gave it.
    pub fn new(tokens: Tensor, positions: Option<Tensor>) -> Result<Self> {
        refuse_derived(positions.iter().chain([&tokens]))?;
        let (_, width) = tokens.dims2()?;
        if let Some(odd) = positions.as_ref().filter(|positions| !matches!(positions.dims(), [_, w] if *w == width)) {
            bail!("token vectors of width {width} cannot be added to position vectors of {:?}", odd.dims());
        }
        Ok(Self { tokens, positions, padding: None, composed: false })
    }

    /// Gives this token's vector no gradient from its lookups, as PyTorch's `padding_idx` does.
    #[must_use]
    pub fn padding(self, token: impl Into<Option<u32>>) -> Self {
        Self { padding: token.into(), ..self }
    }

    /// Runs the composed form even where the fused one could run.
    #[must_use]
    pub fn force_composed(self, composed: bool) -> Self {
        Self { composed, ..self }
    }

    /// Turns token ids of `[rows, length]` into vectors of `[rows, length, width]`.
    ///
    /// The ids are checked on the host. On a GPU, that waits for the device unless they are an input of the batch.
    pub fn apply(&self, ids: &Tensor, context: &Context) -> Result<Tensor> {
        let ((rows, length), (vocabulary, width)) = (ids.dims2()?, self.tokens.dims2()?);
        if let Some(positions) = self.positions.as_ref().map(|table| table.dims()[0]).filter(|&most| length > most) {
            bail!("a row has {length} tokens, but the model has only {positions} positions");
        }
        // Checked on the host, since a GPU's own check names no token and ruins the device for the process.
        let tokens = context.to_host(ids)?.flatten_all()?.to_dtype(DType::I64)?.to_vec1::<i64>()?;
        if let Some(at) = tokens.iter().position(|id| !(0..vocabulary as i64).contains(id)) {
            bail!("the token {} is outside the vocabulary of {vocabulary}, {}", tokens[at], place(at, length, context));
        }
        context.check_size("the embedding's output", &[rows, length, width])?;
        match self.composed || !can_fuse(&self.tokens) {
            true => self.composed(ids, context),
            false => self.fused(ids, &tokens, context),
        }
    }

    fn fused(&self, ids: &Tensor, tokens: &[i64], context: &Context) -> Result<Tensor> {
        let ((rows, length), (_, width)) = (ids.dims2()?, self.tokens.dims2()?);
        let mut lookups = vec![(&self.tokens, tokens.iter().map(|&id| id as usize).collect::<Vec<_>>())];
        lookups.extend(self.positions.iter().map(|table| (table, (0..rows * length).map(|i| i % length).collect())));

        let (mut output, mut sums) = (vec![0.0; rows * length * width], Vec::new());
        for ((table, entries), padding) in lookups.into_iter().zip([self.padding.map(|token| token as usize), None]) {
            with_values(table, |table| {
                output.chunks_exact_mut(width).zip(&entries).for_each(|(out, entry)| add(out, &table[entry * width..]));
            })?;
            sums.extend(context.gradient(table).map(|sum| (sum, entries, padding)));
        }
        context.attach(ids, on_cpu(output, (rows, length, width)), !sums.is_empty(), move |gradient, deferred| {
            let gradient = with_values(gradient, <[f32]>::to_vec)?;
            deferred.push(move || {
                sums.iter().try_for_each(|(sum, entries, padding)| {
                    let pairs =
                        gradient.chunks_exact(width).zip(entries).filter(|(_, entry)| Some(**entry) != *padding);
                    sum.add_in_place(|sum| pairs.for_each(|(dy, entry)| add(&mut sum[entry * width..], dy)))
                })
            })?;
            Ok(None)
        })
    }

    fn composed(&self, ids: &Tensor, context: &Context) -> Result<Tensor> {
        let ((rows, length), (vocabulary, width)) = (ids.dims2()?, self.tokens.dims2()?);
        let flat = ids.flatten_all()?.contiguous()?;
        let mut output = self.tokens.detach().index_select(&flat, 0)?.reshape((rows, length, width))?;
        if let Some(positions) = &self.positions {
            output = output.broadcast_add(&positions.detach().narrow(0, 0, length)?)?;
        }
        let (token_sum, padding) = (context.gradient(&self.tokens), self.padding);
        let position_sum = self.positions.as_ref().and_then(|table| Some((context.gradient(table)?, table.dims()[0])));
        let (storage, layout) = output.storage_and_layout();
        let output = (storage.try_clone(layout)?, layout.shape().clone());
        context.attach(ids, output, token_sum.is_some() || position_sum.is_some(), move |gradient, deferred| {
            let gradient = gradient.clone();
            deferred.push(move || {
                let dy = widen(&gradient)?.contiguous()?;
                if let Some(sum) = token_sum {
                    let table = Tensor::zeros((vocabulary, width), dy.dtype(), dy.device())?;
                    let mut dy = dy.flatten_to(1)?;
                    if let Some(padding) = padding {
                        dy = dy.broadcast_mul(&flat.ne(padding)?.to_dtype(dy.dtype())?.unsqueeze(1)?)?;
                    }
                    sum.add(&table.index_add(&flat, &dy, 0)?)?;
                }
                position_sum.map_or(Ok(()), |(sum, most)| sum.add(&dy.sum(0)?.pad_with_zeros(0, 0, most - length)?))
            })?;
            Ok(None)
        })
    }
}
