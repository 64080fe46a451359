//! Gated DeltaNet: a short convolution, queries and keys of length 1, and the delta rule.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::{Result, Tensor, bail};
use girandole_kernels::{Buffer, DeltaHeads, DeltaRule, HeadNorm, Kernels, Recurred, Rows};
use girandole_runtime::Slicing;
use girandole_runtime::operation::{
    Backward, Call, Hidden, MicrobatchSize, Operation, OperationCost, Origin, Sizes, Vectors,
};
use girandole_schedules::Cost;
use parking_lot::Mutex;

use super::forks::{Run, joined, sharable, tensor};
use super::weights::with_sum;

/// Added to the sum of the squares of a query or a key.
const EPSILON: f64 = 1e-6;

/// Its input is that of [`DeltaHeads`]. It saves only that and a state for each chunk.
pub(crate) struct DeltaNet {
    pub shape: DeltaHeads,
    /// `[channels, 1, taps]`, for the queries, the keys and the values.
    pub convolution: Tensor,
    pub log_rates: Tensor,
    pub biases: Tensor,
}

/// What one slice hands to the next, or the gradient of that.
#[derive(Clone)]
struct Handed {
    /// The last inputs, which the convolution still reaches.
    inputs: Tensor,
    state: Buffer,
}

/// Of one row, by the index between two slices or runs.
#[derive(Default)]
struct Handovers {
    forward: HashMap<usize, Handed>,
    backward: HashMap<usize, Handed>,
}

/// The convolution and the norms in one call. The first row starts with `lead` inputs of the slice before it.
struct Prelude {
    kernels: &'static dyn Kernels,
    weight: Buffer,
    norms: [HeadNorm; 2],
    rows: Rows,
    lead: usize,
}

impl Prelude {
    fn normalise(&self, convolved: Buffer) -> Result<Buffer> {
        let all = self.norms.iter().try_fold(convolved, |values, norm| self.kernels.norm_heads(values, norm))?;
        self.without_lead(all)
    }

    fn without_lead(&self, all: Buffer) -> Result<Buffer> {
        let tokens = all.rows() - self.lead;
        if self.lead == 0 { Ok(all) } else { Buffer::of(&tensor(all)?.narrow(0, self.lead, tokens)?) }
    }
}

/// How the first row's tokens go on from others.
struct Link {
    all: Arc<Mutex<Handovers>>,
    /// The index in the row at which those before them end, and at which they end themselves if more follow.
    after: Option<usize>,
    end: Option<usize>,
    /// Whether another branch starts from the same state.
    is_shared: bool,
}

impl DeltaNet {
    fn prelude(&self, lead: usize, rows: &Rows, call: &Call) -> Result<Prelude> {
        let (keys, width) = (self.shape.keys(), self.shape.key_width as f64);
        // An RMS norm with a constant weight. A query is also divided by the root of its width.
        let zeros = Buffer::of(&Tensor::zeros(self.shape.key_width, self.biases.dtype(), self.biases.device())?)?;
        let norm = |columns, offset| HeadNorm { weight: zeros.clone(), columns, offset, epsilon: EPSILON / width };
        let lengths = rows.spans().zip([lead].into_iter().chain(std::iter::repeat(0)));
        let longer = || Rows::new(lengths.map(|((place, tokens), more)| (place, more + tokens.len())));
        Ok(Prelude {
            kernels: call.kernels,
            weight: Buffer::of(&self.convolution.detach().squeeze(1)?)?,
            norms: [norm(0..keys, width.recip()), norm(keys..2 * keys, width.sqrt().recip())],
            rows: if lead == 0 { rows.clone() } else { longer() },
            lead,
        })
    }

    fn recur(&self, mut input: Buffer, rows: Rows, link: Option<Link>, call: &Call) -> Result<(Buffer, Backward)> {
        let (kernels, context, mut before) = (call.kernels, call.context, None);
        if let Some(Link { all, after: Some(index), is_shared, .. }) = &link {
            let handed = &mut all.lock().forward;
            // A recomputed slice needs it again.
            before =
                if context.is_training() || *is_shared { handed.get(index).cloned() } else { handed.remove(index) };
            let Some(Handed { inputs, .. }) = &before else {
                bail!("DeltaNet must get all of a row's positions in their order, but it is not at {index}");
            };
            input = Buffer::of(&Tensor::cat(&[inputs, &tensor(input)?], 0)?)?;
        }
        let prelude = self.prelude(input.rows() - rows.tokens(), &rows, call)?;
        let rule =
            DeltaRule { shape: self.shape, log_rates: Buffer::of(&self.log_rates)?, biases: Buffer::of(&self.biases)? };
        let vectors = prelude.normalise(kernels.convolve(&input, &prelude.weight, &prelude.rows)?)?;
        let Recurred { output, states, last } =
            kernels.delta_rule(&vectors, &rule, &rows, before.as_ref().map(|own| &own.state))?;
        drop(vectors);

        let end = prelude.lead + rows.first_positions().len();
        let kept = prelude.weight.width().min(end);
        if let Some(Link { all, end: Some(index), .. }) = &link {
            let whole = tensor(input)?;
            let inputs = whole.narrow(0, end - kept, kept)?.force_contiguous()?;
            all.lock().forward.insert(*index, Handed { inputs, state: last });
            input = Buffer::of(&whole)?;
        }

        let (input, states) = (context.save(input), context.save(states));
        let [of_weight, of_rates, of_biases] =
            [&self.convolution, &self.log_rates, &self.biases].map(|own| context.gradient(own));
        let backward: Backward = Box::new(move |gradient, _| {
            let later = link.as_ref().and_then(|link| link.all.lock().backward.remove(&link.end?));
            let convolved = kernels.convolve(input.buffer(), &prelude.weight, &prelude.rows)?;
            let (vectors, of_last) = (prelude.normalise(convolved.clone())?, later.as_ref().map(|own| &own.state));
            let found =
                kernels.delta_rule_backward(&vectors, states.buffer(), &gradient.values, &rule, &rows, of_last)?;
            drop((vectors, states, gradient));
            let (heads, width) = (rule.shape.heads, rule.shape.inputs());
            for (sum, terms, columns) in
                [(of_rates, &found.log_rates, 0..heads), (of_biases, &found.input, width - heads..width)]
            {
                sum.map_or(Ok(()), |sum| sum.update(|sum| kernels.add_column_sums(terms, columns, sum)))?;
            }

            let mut values = found.input;
            if prelude.lead > 0 {
                values = Buffer::of(&tensor(values)?.pad_with_zeros(0, prelude.lead, 0)?)?;
            }
            for norm in &prelude.norms {
                values = kernels.norm_heads_backward(&convolved, values, norm, None)?;
            }
            drop(convolved);
            let values = with_sum(of_weight.as_ref(), |sum| {
                kernels.convolve_backward(input.buffer(), values, &prelude.weight, &prelude.rows, sum)
            })?;
            let Some(link) = link else { return Ok(values.into()) };
            let (whole, mut all) = (tensor(values)?, link.all.lock());
            if let Some(later) = later {
                whole.slice_set(&(whole.narrow(0, end - kept, kept)? + later.inputs)?, 0, end - kept)?;
            }
            all.forward.retain(|&index, _| Some(index) != link.end);
            if let Some(index) = link.after {
                let (mut inputs, mut state) = (whole.narrow(0, 0, prelude.lead)?.force_contiguous()?, found.first);
                if let Some(other) = all.backward.remove(&index) {
                    (inputs, state) =
                        ((inputs + other.inputs)?, Buffer::of(&(tensor(state)? + tensor(other.state)?)?)?);
                }
                all.backward.insert(index, Handed { inputs, state });
            }
            Ok(prelude.without_lead(Buffer::of(&whole)?)?.into())
        });
        Ok((output, backward))
    }

    /// The start of a row with a fork hands its state to both branches.
    fn recur_in_runs(&self, input: &Buffer, runs: Vec<Run>, call: &Call) -> Result<(Buffer, Backward)> {
        let (mut sliced, mut outputs, mut backwards) = (call.context.row_state()?, Vec::new(), Vec::new());
        for runs in runs.chunk_by(|one, next| one.span == next.span) {
            let all: Arc<_> = sliced.take().unwrap_or_default();
            for run in runs {
                let after = if run.starts_second() { run.fork.shared } else { run.indices.start };
                let end = Some(run.indices.end).filter(|end| ![run.fork.second, run.row_length].contains(end));
                let link = Link {
                    all: all.clone(),
                    after: (after > 0).then_some(after),
                    end,
                    is_shared: after == run.fork.shared,
                };
                let (output, backward) = self.recur(run.of(input)?, run.rows(), Some(link), call)?;
                outputs.push(output);
                backwards.push(backward);
            }
        }
        let backward: Backward = Box::new(move |gradient, deferred| {
            let (gradient, last_first) = (sharable(gradient.values)?, runs.iter().zip(backwards).rev());
            let found = last_first.map(|(run, backward)| Ok(backward(run.of(&gradient)?.into(), deferred)?.values));
            Ok(joined(found.collect::<Result<Vec<_>>>()?.into_iter().rev())?.into())
        });
        Ok((joined(outputs)?, backward))
    }
}

impl Operation for DeltaNet {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        input.expect_width(self.shape.inputs(), "DeltaNet")?;
        let input = input.into_values(call)?;
        let (output, backward) = match Run::all(call, true) {
            Some(runs) => self.recur_in_runs(&sharable(input)?, runs, call)?,
            None => {
                let link = call.context.slice().zip(call.context.row_state()?).map(|(slice, all)| {
                    let (after, end) =
                        ((slice.start > 0).then_some(slice.start), (!slice.is_last()).then_some(slice.end()));
                    Link { all, after, end, is_shared: false }
                });
                self.recur(input, call.rows.clone(), link, call)?
            }
        };
        Ok((Hidden::new(output, Origin::Unsaved), backward))
    }

    fn cost(&self, _: Vectors, sizes: &Sizes) -> OperationCost {
        let (MicrobatchSize { tokens, rows, slice, has_forks, .. }, target, shape) =
            (sizes.microbatch, sizes.target, &self.shape);
        // A row with a fork is three runs.
        let rows = if has_forks { 3.0 * rows } else { rows };
        let [states, forward, backward] = target.backend.delta_memory(shape, target.dtype, [tokens, rows]);
        let (input, state) = (sizes.vectors(shape.inputs()), 4.0 * shape.state() as f64);
        let slices = slice.map_or(0, |slice| slice.row_length.unwrap_or(0).div_ceil(slice.length.max(1)));
        // Three products with the state, and four within a chunk. They are too small to run at full speed.
        let weights = 3 * shape.state() + 128 * shape.heads * (shape.key_width + shape.value_width);
        let products = 2e-9 * weights as f64 * tokens * if target.is_gpu { 8.0 } else { 1.7 };
        OperationCost {
            saved: input + states,
            forward_workspace: input + sizes.vectors(shape.outputs()) + forward,
            backward_workspace: 3.0 * input + backward,
            row_state: state * slices as f64,
            row_gradients: state * slices.min(1) as f64,
            time: Cost::new(products, 2.6 * products, 0.0),
            ..OperationCost::of(Vectors::unsaved(shape.outputs()))
        }
    }

    fn is_trainable(&self) -> bool {
        [&self.convolution, &self.log_rates, &self.biases].iter().any(|weight| weight.is_variable())
    }

    fn slicing(&self) -> Slicing {
        Slicing::Carried
    }
}
