//! A language model's last layer: a norm, the map to logits, and the loss.

use candle_core::{DType, Device, Result, Tensor};
use girandole_kernels::{Buffer, Kernels, NONE, Rows, upload};
use girandole_runtime::operation::{
    Backward, Call, Hidden, Kept, LayerCost, Operation, OperationCost, Origin, Sizes, Vectors, apply,
};
use girandole_runtime::{Activations, Context, Layer, Loss, Slicing};
use girandole_schedules::Cost;
use girandole_schedules::memory::LayerMemory;

use super::cross_entropy::{read_targets, storage};
use super::linear::Bound;
use super::sequence::chain;
use super::{Adapted, Linear, LowRank, Norm};
use super::{adapted, forks};

/// A norm and the map to logits. Where a model's [last layer has the loss](girandole_runtime::Model::last_layer_has_loss),
/// it gives [each row's cross-entropy](Loss::of_rows) instead, and only one block of logits exists at a time.
/// A row with a [fork](girandole_runtime::Batch::fork) has one for each branch. Its targets are the first of the labels.
///
/// The backward pass then computes the logits again. It need not if the loss is a
/// [plain sum](girandole_runtime::LossKind::PlainSum), since the gradients can then be taken with it. Either way the
/// weight's gradient is never put off.
pub struct Head {
    norm: Norm,
    linear: Adapted,
}

impl Head {
    /// `linear` maps the norm's output to the logits.
    pub fn new(norm: Norm, linear: Linear) -> Self {
        Self::adapted(norm, linear, Vec::new())
    }

    pub(crate) fn adapted(norm: Norm, linear: Linear, adapters: Vec<LowRank>) -> Self {
        Self { norm, linear: Adapted::alone((linear, adapters)) }
    }

    fn operations(&self) -> [&dyn Operation; 2] {
        [&self.norm, &self.linear]
    }
}

/// The scored tokens of one microbatch.
struct Scoring {
    kernels: &'static dyn Kernels,
    linear: Bound,
    /// Each with its inner vectors, of all tokens.
    adapters: Vec<(adapted::Bound, Buffer)>,
    targets: Vec<u32>,
    scored: Vec<u32>,
    /// The most tokens whose logits exist at once.
    block: usize,
}

impl Scoring {
    /// The rows of these tokens.
    fn of_tokens(&self, all: &Buffer, tokens: &[u32]) -> Result<Buffer> {
        if tokens.len() == self.targets.len() { Ok(all.clone()) } else { self.kernels.gather(all, tokens) }
    }

    /// Writes the rows of these tokens into a gradient as large as `like`.
    fn place(&self, gradient: &mut Option<Buffer>, like: &Buffer, tokens: &[u32], part: Buffer) -> Result<()> {
        *gradient = Some(match gradient.take() {
            _ if tokens.len() == self.targets.len() => part,
            Some(gradient) => self.kernels.scatter(gradient, tokens, &part)?,
            None => self.kernels.scatter(like.zeros_like()?, tokens, &part)?,
        });
        Ok(())
    }

    /// The summed loss of these tokens, their vectors, and the gradient of their logits.
    fn score(&self, hidden: &Buffer, tokens: &[u32]) -> Result<(Tensor, Buffer, Buffer)> {
        let input = self.of_tokens(hidden, tokens)?;
        let targets: Vec<u32> = tokens.iter().map(|&token| self.targets[token as usize]).collect();
        let adapt = |logits, (adapter, inner): &(adapted::Bound, Buffer)| {
            self.kernels.add_product(logits, &self.of_tokens(inner, tokens)?, &adapter.up.map)
        };
        let (loss, slopes) = match self.adapters.is_empty() {
            true => self.linear.cross_entropy(&input, &targets),
            false => self
                .kernels
                .cross_entropy(self.adapters.iter().try_fold(self.linear.forward(&input)?, adapt)?, &targets),
        }?;
        Ok((loss, input, slopes))
    }

    fn sum(&self, hidden: &Buffer, tokens: &[u32]) -> Result<Tensor> {
        total(tokens.chunks(self.block).map(|tokens| Ok(self.score(hidden, tokens)?.0)), hidden)
    }

    /// Adds the weights' gradients. Returns the sum of all losses, and the gradient of `hidden`. `weigh` may multiply the
    /// gradient of some tokens' logits.
    fn differentiate(
        mut self,
        hidden: &Buffer,
        weigh: impl Fn(&[u32], Buffer) -> Result<Buffer>,
    ) -> Result<(Tensor, Buffer)> {
        let (mut gradient, mut inner_gradients) = (None, vec![None; self.adapters.len()]);
        let (scored, block) = (std::mem::take(&mut self.scored), self.block);
        let of_block = |tokens: &[u32]| {
            let (loss, input, slopes) = self.score(hidden, tokens)?;
            let slopes = weigh(tokens, slopes)?;
            self.linear.add_weight_gradients(Some(&input), &slopes)?;
            self.place(&mut gradient, hidden, tokens, self.linear.input_gradient(&slopes)?)?;
            for (index, inner_gradient) in inner_gradients.iter_mut().enumerate() {
                let inner = self.of_tokens(&self.adapters[index].1, tokens)?;
                let part = self.adapters[index].0.backward_up(&inner, &slopes)?;
                self.place(inner_gradient, &self.adapters[index].1, tokens, part)?;
            }
            Ok(loss)
        };
        let sum = total(scored.chunks(block).map(of_block), hidden)?;
        let mut gradient = gradient.map_or_else(|| hidden.zeros_like(), Ok)?;
        for ((adapter, _), inner_gradient) in self.adapters.into_iter().zip(inner_gradients) {
            let Some(inner_gradient) = inner_gradient else { continue };
            gradient = adapter.add_input_gradient(gradient, &inner_gradient)?;
            adapter.add_down_gradient(hidden, &inner_gradient)?;
        }
        Ok((sum, gradient))
    }

    /// The scored tokens of each row.
    fn of_rows(&self, rows: &Rows) -> Vec<&[u32]> {
        let first_from = |token: usize| self.scored.partition_point(|&scored| (scored as usize) < token);
        rows.spans().map(|(_, tokens)| &self.scored[first_from(tokens.start)..first_from(tokens.end)]).collect()
    }
}

/// A vector of one element.
fn total(mut losses: impl Iterator<Item = Result<Tensor>>, hidden: &Buffer) -> Result<Tensor> {
    let dtype = if hidden.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let first = losses.next().unwrap_or_else(|| Tensor::zeros((), dtype, &hidden.device()));
    losses.try_fold(first?, |sum, loss| sum + loss?)?.reshape(1)
}

/// Turns the gradients of the rows' losses into that of the norm's output.
type ToHidden = Box<dyn FnOnce(&Tensor) -> Result<Buffer> + Send>;

/// The rows' losses and weights, with the rest left to the backward pass.
fn by_rows(scoring: Scoring, hidden: Buffer, call: &Call) -> Result<(Tensor, Vec<usize>, ToHidden)> {
    let branches = forks::branches(call);
    let rows = scoring.of_rows(&branches);
    let losses = rows.iter().map(|tokens| scoring.sum(&hidden, tokens)).collect::<Result<Vec<_>>>()?;
    let (weights, hidden) = (rows.iter().map(|tokens| tokens.len()).collect(), call.context.save(hidden));
    let row_of: Vec<u32> =
        (0..).zip(branches.spans()).flat_map(|(row, (_, tokens))| tokens.map(move |_| row)).collect();
    let backward = move |factors: &Tensor| {
        let weigh = |tokens: &[u32], slopes: Buffer| {
            let rows = Tensor::from_iter(tokens.iter().map(|&token| row_of[token as usize]), &Device::Cpu)?;
            let factors = factors.contiguous()?.index_select(&upload(&rows, factors.device())?, 0)?;
            let (factors, shape) = (factors.to_dtype(slopes.dtype())?.unsqueeze(1)?, (slopes.rows(), slopes.width()));
            Buffer::of(&slopes.into_tensor(shape)?.broadcast_mul(&factors)?)
        };
        Ok(scoring.differentiate(hidden.buffer(), weigh)?.1)
    };
    Ok((Tensor::cat(&losses, 0)?, weights, Box::new(backward)))
}

/// All rows as one, whose gradient is known to be 1.
fn as_plain_sum(scoring: Scoring, hidden: Buffer, context: &Context) -> Result<(Tensor, Vec<usize>, ToHidden)> {
    let weights = vec![scoring.scored.len()];
    if !context.needs_gradients() {
        let no_backward =
            Box::new(|_: &Tensor| candle_core::bail!("the head was told that no backward pass would follow"));
        return Ok((scoring.sum(&hidden, &scoring.scored)?, weights, no_backward));
    }
    let (sum, gradient) = scoring.differentiate(&hidden, |_, slopes| Ok(slopes))?;
    let gradient = context.save(gradient);
    Ok((sum, weights, Box::new(move |_| Ok(gradient.into_buffer()))))
}

impl Operation for Head {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        chain(self.operations().into_iter(), input, call)
    }

    fn cost(&self, input: Vectors, sizes: &Sizes) -> OperationCost {
        OperationCost::of_chain(self.operations(), input, sizes)
    }

    fn is_trainable(&self) -> bool {
        self.norm.is_trainable() || self.linear.is_trainable()
    }

    fn slicing(&self) -> Slicing {
        Slicing::PerToken
    }
}

impl Layer for Head {
    fn run(&self, input: Activations, context: &Context) -> Result<Activations> {
        Ok(apply(self, input.single()?, context)?.into())
    }

    fn run_with_loss(&self, input: Activations, labels: &Activations, context: &Context) -> Result<Loss> {
        let (input, [targets, ..]) = (input.single()?, &labels[..]) else {
            candle_core::bail!("the head got no labels")
        };
        let (call, classes) = (Call::on(input, context)?, self.linear.linear().outputs());
        let targets = read_targets(targets, input, classes, &call)?;
        let (hidden, norm_backward) = self.norm.forward(Hidden::new(Buffer::of(input)?, Origin::Unsaved), &call)?;
        let hidden = hidden.into_values(&call)?;

        let scored: Vec<u32> = (0..targets.len() as u32).filter(|&token| targets[token as usize] != NONE).collect();
        let block = call.kernels.backend().logit_rows(scored.len(), classes * hidden.dtype().size_in_bytes());
        let bind = |adapter: &LowRank| adapter.bind(&call).and_then(|bound| Ok((bound.inner(&hidden)?, bound)));
        let adapters = self.linear.adapters().iter().map(|adapter| bind(adapter).map(|(inner, bound)| (bound, inner)));
        let (linear, adapters) = (self.linear.linear().bind(&hidden, &call)?, adapters.collect::<Result<_>>()?);
        let scoring = Scoring { kernels: call.kernels, linear, adapters, targets, scored, block };
        let (losses, weights, to_hidden) = if context.is_plain_sum() {
            as_plain_sum(scoring, hidden, context)
        } else {
            by_rows(scoring, hidden, &call)
        }?;

        let shape = input.shape().clone();
        let losses = context.attach(input, storage(&losses)?, self.is_trainable(), move |factors, deferred| {
            norm_backward(to_hidden(factors)?.into(), deferred)?.values.into_tensor(shape).map(Some)
        })?;
        let weights = Tensor::from_iter(weights.into_iter().map(|count| count as f32), &Device::Cpu)?;
        Loss::of_rows(&vec![losses, weights].into())
    }

    fn as_operation(&self) -> Option<&dyn Operation> {
        Some(self)
    }

    fn layer_cost(&self, width: usize, sizes: &Sizes) -> Option<LayerCost> {
        if !sizes.has_loss {
            return Some(LayerCost::of(self, width, sizes));
        }
        let (width, classes, backend) =
            (self.linear.linear().inputs(), self.linear.linear().outputs(), sizes.target.backend);
        let (input, tokens) = (Vectors { width, kept: Kept::Saved }, sizes.microbatch.tokens);
        let (norm, linear, hidden) =
            (self.norm.cost(input, sizes), self.linear.cost(input, sizes), sizes.vectors(width));
        let rows = backend.logit_rows(tokens as usize, sizes.bytes(classes) as usize) as f64;
        let logits = rows * sizes.bytes(backend.padded(classes));
        // If there are several blocks, each has its own copy of its inputs, and of their gradient.
        let inputs = if rows < tokens { rows * sizes.bytes(2 * width) } else { 0.0 };
        let temporaries = backend.temporaries(5.0, rows * classes as f64).max(linear.backward_workspace - hidden);
        let (scoring, in_norm) = (hidden + logits + inputs + temporaries, 2.0 * hidden + norm.backward_workspace);

        let Cost { forward, input_grad, weight_grad, .. } = linear.time;
        let (all, lookup) = (forward + input_grad + weight_grad, 2e-8 * width as f64 * tokens);
        let (time, workspace) = match sizes.is_plain_sum {
            true => (Cost::new(all, lookup, 0.0), in_norm),
            false => (Cost::new(forward, all, 0.0), in_norm.max(scoring + logits)),
        };
        let memory = LayerMemory {
            saved: hidden,
            forward_workspace: scoring,
            backward_workspace: workspace,
            split_workspace: workspace,
            scratch: linear.scratch,
            has_early_gradients: sizes.is_plain_sum,
            ..LayerMemory::default()
        };
        Some(LayerCost { width: 0, memory, time, bare_forward: Some(forward) })
    }
}
