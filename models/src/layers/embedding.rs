//! Token and position embeddings.

use candle_core::{DType, Result, Tensor, bail};
use girandole_kernels::{Buffer, NONE};
use girandole_runtime::operation::{Call, LayerCost, Sizes};
use girandole_runtime::{Activations, Context, Layer, Slicing};
use girandole_schedules::Cost;
use girandole_schedules::memory::LayerMemory;

use super::weights::refuse_derived;

/// Looks up a vector for each token, and adds one for its position if there is a table of those.
///
/// It is a `Layer`, whose input is the token ids:
///
/// ```
/// # use girandole_models::layers::Embedding;
/// # fn build(vb: candle_nn::VarBuilder) -> candle_core::Result<Box<dyn girandole_runtime::Layer>> {
/// let table = vb.get_with_hints((1000, 64), "weight", candle_nn::Init::Randn { mean: 0.0, stdev: 0.02 })?;
/// Ok(Box::new(Embedding::new(table, None)?))
/// # }
/// ```
pub struct Embedding {
    tokens: Tensor,
    positions: Option<Tensor>,
    padding: Option<u32>,
}

impl Embedding {
    /// From tables of `[vocabulary, width]` and `[context, width]`, each just as the `VarBuilder` gave it.
    pub fn new(tokens: Tensor, positions: Option<Tensor>) -> Result<Self> {
        refuse_derived(positions.iter().chain([&tokens]))?;
        let (_, width) = tokens.dims2()?;
        if let Some(odd) = positions.as_ref().filter(|positions| !matches!(positions.dims(), [_, w] if *w == width)) {
            bail!("token vectors of width {width} cannot be added to position vectors of {:?}", odd.dims());
        }
        Ok(Self { tokens, positions, padding: None })
    }

    /// Gives this token's vector no gradient from its lookups, as PyTorch's `padding_idx` does.
    #[must_use]
    pub fn padding(self, token: impl Into<Option<u32>>) -> Self {
        Self { padding: token.into(), ..self }
    }

    /// Turns token ids of `[rows, length]` into vectors of `[rows, length, width]`, or unpadded ones of `[tokens]`
    /// into `[tokens, width]`. With no table of positions, the ids may be `[rows, ..]` of any shape.
    ///
    /// The ids are checked on the host. On a GPU, that waits for the device unless they are an input of the batch.
    pub fn apply(&self, ids: &Tensor, context: &Context) -> Result<Tensor> {
        if self.positions.is_some() && context.unpadded_rows().is_none() {
            ids.dims2()?;
        }
        let call = Call::new(ids.dims(), self.tokens.dtype(), context)?;
        let (kernels, shape) = (call.kernels, [ids.dims(), &self.tokens.dims()[1..]].concat());
        context.check_size("the embedding's output", &shape)?;

        let tokens = self.read_tokens(ids, &call)?;
        let mut output = kernels.gather(&Buffer::of(&self.tokens)?, &tokens)?;
        let padding = self.padding.filter(|_| !context.is_checked());
        let trained = || tokens.iter().map(|&token| if Some(token) == padding { NONE } else { token }).collect();
        // Each trained table's sum, and the row of it that each token adds to.
        let mut sums: Vec<(_, Vec<u32>)> =
            context.gradient(&self.tokens).map(|sum| (sum, trained())).into_iter().collect();
        if let Some(table) = &self.positions {
            let forked = super::forks::positions(&call);
            let whole = context.slice().and_then(|slice| slice.row_length).filter(|_| forked.is_none()).unwrap_or(0);
            let positions = forked.unwrap_or_else(|| call.rows.positions().collect());
            let (length, most) = (positions.iter().fold(whole, |end, &at| end.max(at as usize + 1)), table.dims()[0]);
            if length > most {
                bail!("a row has {length} tokens, but the model has only {most} positions");
            }
            output = kernels.add(output, &kernels.gather(&Buffer::of(table)?, &positions)?)?;
            sums.extend(context.gradient(table).map(|sum| (sum, positions)));
        }
        context.attach(ids, (output.into_storage()?, shape.into()), !sums.is_empty(), move |gradient, deferred| {
            let gradient = deferred.save(Buffer::of(gradient)?);
            deferred.push(move || {
                sums.iter()
                    .try_for_each(|(sum, rows)| sum.update(|sum| kernels.add_to_rows(gradient.buffer(), rows, sum)))
            })?;
            Ok(None)
        })
    }

    /// Checked on the host, since a GPU's own check names no token and ruins the device for the process.
    fn read_tokens(&self, ids: &Tensor, call: &Call) -> Result<Vec<u32>> {
        let vocabulary = self.tokens.dims()[0];
        let check = |(at, id): (usize, i64)| match u32::try_from(id) {
            Ok(token) if (token as usize) < vocabulary => Ok(token),
            _ => bail!("the token {id} is outside the vocabulary of {vocabulary}, {}", call.describe_token(at)),
        };
        let ids = call.context.to_host(ids)?.flatten_all()?.to_dtype(DType::I64)?.to_vec1::<i64>()?;
        ids.into_iter().enumerate().map(check).collect()
    }
}

impl Layer for Embedding {
    fn run(&self, input: Activations, context: &Context) -> Result<Activations> {
        Ok(self.apply(input.single()?, context)?.into())
    }

    fn layer_cost(&self, _: usize, sizes: &Sizes) -> Option<LayerCost> {
        let (width, trained) = (self.tokens.dims()[1], f64::from(sizes.is_trained(&self.tokens)));
        let (output, lookup) = (sizes.vectors(width), 2e-8 * width as f64 * sizes.microbatch.tokens);
        let workspace = trained * sizes.target.backend.temporaries(1.0, self.tokens.elem_count() as f64);
        let memory = LayerMemory {
            output,
            graph: output,
            saved_for_weights: trained * output,
            forward_workspace: if self.positions.is_some() { output } else { 0.0 },
            backward_workspace: workspace,
            split_workspace: workspace,
            ..LayerMemory::default()
        };
        Some(LayerCost { width, memory, time: Cost::new(lookup, 0.0, trained * lookup), bare_forward: None })
    }

    fn slicing(&self) -> Slicing {
        Slicing::PerToken
    }
}
