//! A frozen linear layer with low-rank adapters (LoRA): `y = x Wᵀ + b + scale · dropout(x) Aᵀ Bᵀ`.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use candle_core::{Result, Tensor};
use girandole_kernels::{Affine, Buffer, Kernels, Key, Mask, Rows, Sum};
use girandole_runtime::operation::{
    Backward, Call, Hidden, HiddenGradient, Kept, Operation, OperationCost, Origin, Sizes, Vectors,
};
use girandole_runtime::{Gradient, Saved, Slicing};
use girandole_schedules::Cost;

use super::stacking::{Unstacking, stack, stacked_elements};
use super::{Dropout, Linear};

/// The adapter of one of a linear layer's maps.
pub(crate) struct LowRank {
    /// `A`, of `[rank, inputs]`.
    pub down: Tensor,
    /// `B`, of `[outputs, rank]`.
    pub up: Tensor,
    pub scale: f64,
    pub dropout: Dropout,
    /// The map's place in the layer's output.
    pub columns: Range<usize>,
    /// A weight, and the rows of it that those of `down` replace. `up` then only puts each in its place.
    pub replaces: Option<(Tensor, Vec<u32>)>,
}

/// With no adapters it is the linear layer, which may then be trained.
///
/// Adapters' gradients are never put off: they take little time, and waiting would hold the layer's input and its
/// output's gradient.
pub(crate) struct Adapted {
    linear: Linear,
    branch: Rc<Branch>,
    /// Its place among the branch's layers.
    index: usize,
}

/// The adapters of linear layers that always run together, in their order. The first that has any binds those of all.
struct Branch {
    adapters: Vec<Vec<LowRank>>,
    /// For the call under way.
    bound: RefCell<Vec<Vec<Bound>>>,
}

/// An adapter, or a stack of them, in one call.
pub(super) struct Bound {
    pub kernels: &'static dyn Kernels,
    pub down: Factor,
    pub up: Factor,
    pub scale: f64,
    pub dropout: Option<(Mask, Rows)>,
    /// So that they count as memory that is held for the backward pass.
    pub _stacks: Vec<Saved>,
}

pub(super) struct Factor {
    pub map: Affine,
    /// `None` if it is not being trained.
    pub target: Option<Target>,
}

/// Where a factor's gradient goes.
pub(super) enum Target {
    Own(Gradient),
    /// First into an empty `sum`, in which each member's has a row and a column.
    Stack {
        sum: Sum,
        places: Vec<(usize, usize, Gradient)>,
        unstacking: Unstacking,
    },
}

impl Adapted {
    /// The layers of one branch, each with the adapters of its maps.
    pub fn branch<const N: usize>(layers: [(Linear, Vec<LowRank>); N]) -> [Self; N] {
        let mut adapters = Vec::new();
        let linears = layers.map(|(linear, own)| {
            adapters.push(own);
            (linear, adapters.len() - 1)
        });
        let branch = Rc::new(Branch { adapters, bound: RefCell::default() });
        linears.map(|(linear, index)| Self { linear, branch: branch.clone(), index })
    }

    /// A layer that is a branch of its own.
    pub fn alone(layer: (Linear, Vec<LowRank>)) -> Self {
        let [alone] = Self::branch([layer]);
        alone
    }

    pub(super) fn linear(&self) -> &Linear {
        &self.linear
    }

    pub(super) fn adapters(&self) -> &[LowRank] {
        &self.branch.adapters[self.index]
    }

    /// Also returns what is left to do after this layer's backward pass, if that is the branch's last.
    fn bind(&self, call: &Call) -> Result<(Vec<Bound>, Option<Unstacking>)> {
        let (Branch { adapters, bound }, mut unstacking) = (&*self.branch, None);
        if adapters[..self.index].iter().all(Vec::is_empty) {
            let of_layer = |own: &Vec<LowRank>| own.iter().map(|adapter| adapter.bind(call)).collect();
            let mut all = adapters.iter().map(of_layer).collect::<Result<_>>()?;
            if call.kernels.backend().stacks_adapters() {
                all = stack(all, call, unstacking.insert(Unstacking::default()))?;
            }
            bound.replace(all);
        }
        Ok((std::mem::take(&mut bound.borrow_mut()[self.index]), unstacking))
    }
}

impl LowRank {
    pub(super) fn rank(&self) -> usize {
        self.down.dims()[0]
    }

    pub(super) fn has_dropout(&self) -> bool {
        self.dropout.mask_with(Key::new(0)).is_some()
    }

    pub(super) fn bind(&self, call: &Call) -> Result<Bound> {
        let factor = |weight: &Tensor, columns| {
            let target = call.context.gradient(weight).map(Target::Own);
            Buffer::of(weight).map(|weight| Factor { map: Affine::of_weight(weight, false, columns), target })
        };
        let mut down = factor(&self.down, 0..self.down.dim(0)?)?;
        if let Some((weight, rows)) = &self.replaces {
            let replaced = call.kernels.gather(&Buffer::of(weight)?, rows)?.into_tensor(self.down.shape().clone())?;
            down.map = Affine::of_weight(Buffer::of(&(self.down.detach() - replaced)?)?, false, 0..rows.len());
        }
        Ok(Bound {
            kernels: call.kernels,
            down,
            up: factor(&self.up, self.columns.clone())?,
            scale: self.scale,
            dropout: self.dropout.mask(call.context).map(|mask| (mask, call.mask_rows())),
            _stacks: Vec::new(),
        })
    }
}

impl Factor {
    fn add_gradient(&mut self, kernels: &dyn Kernels, input: &Buffer, gradient: &Buffer) -> Result<()> {
        let add = |sum: &mut Sum| kernels.add_weight_gradient(input, gradient, &self.map, sum);
        match self.target.take() {
            None => Ok(()),
            Some(Target::Own(sum)) => sum.update(add).map(|()| self.target = Some(Target::Own(sum))),
            Some(Target::Stack { mut sum, places, unstacking }) => {
                add(&mut sum)?;
                unstacking.push(&Buffer::of(sum.or_zeros()?)?, places);
                Ok(())
            }
        }
    }
}

impl Bound {
    fn dropped(&self, values: Buffer) -> Result<Buffer> {
        match &self.dropout {
            Some((mask, rows)) => self.kernels.dropout(values, *mask, rows),
            None => Ok(values),
        }
    }

    /// The vectors of the adapter's rank, between its two maps.
    pub(super) fn inner(&self, input: &Buffer) -> Result<Buffer> {
        self.kernels.scaled_linear(&self.dropped(input.clone())?, &self.down.map, self.scale)
    }

    /// Takes the gradient of `B`, and returns that of `A`'s output.
    pub(super) fn backward_up(&mut self, inner: &Buffer, gradient: &Buffer) -> Result<Buffer> {
        self.up.add_gradient(self.kernels, inner, gradient)?;
        self.kernels.scaled_linear_backward(gradient, &self.up.map, self.scale)
    }

    pub(super) fn add_input_gradient(&self, total: Buffer, inner_gradient: &Buffer) -> Result<Buffer> {
        let back = Affine::of_weight(self.down.map.weight.clone(), true, 0..total.width());
        match self.dropout {
            None => self.kernels.add_product(total, inner_gradient, &back),
            Some(_) => self.kernels.add(total, &self.dropped(self.kernels.linear(inner_gradient, &[back])?)?),
        }
    }

    pub(super) fn add_down_gradient(mut self, input: &Buffer, inner_gradient: &Buffer) -> Result<()> {
        let input = self.dropped(input.clone())?;
        self.down.add_gradient(self.kernels, &input, inner_gradient)
    }
}

impl Operation for Adapted {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        if self.adapters().is_empty() {
            return self.linear.forward(input, call);
        }
        let (kernels, origin, input) = (call.kernels, input.origin.clone(), input.into_values(call)?);
        let (linear, (bound, unstacking)) = (self.linear.bind(&input, call)?, self.bind(call)?);
        let (mut output, mut adapters) = (linear.forward(&input)?, Vec::new());
        for adapter in bound {
            let inner = adapter.inner(&input)?;
            output = kernels.add_product(output, &inner, &adapter.up.map)?;
            adapters.push((adapter, call.context.save(inner)));
        }
        let saved = match origin {
            Origin::Unsaved => Some(call.context.save(input)),
            Origin::Saved(saved) => Some(saved),
            Origin::Rebuilt => None,
        };
        let backward: Backward = Box::new(move |HiddenGradient { values: gradient, .. }, _| {
            let (mut values, mut inner_gradients) = (linear.input_gradient(&gradient)?, Vec::new());
            for (mut adapter, inner) in adapters {
                let inner_gradient = adapter.backward_up(inner.buffer(), &gradient)?;
                values = adapter.add_input_gradient(values, &inner_gradient)?;
                inner_gradients.push((adapter, inner_gradient));
            }
            let finish = move |input: Saved| {
                for (adapter, inner_gradient) in inner_gradients {
                    adapter.add_down_gradient(input.buffer(), &inner_gradient)?;
                }
                unstacking.map_or(Ok(()), |unstacking| unstacking.finish(kernels))
            };
            match saved {
                Some(input) => finish(input).map(|()| values.into()),
                None => Ok(HiddenGradient { values, waiting: Some(Box::new(move |input, _| finish(input))) }),
            }
        });
        Ok((Hidden::new(output, Origin::Unsaved), backward))
    }

    fn cost(&self, input: Vectors, sizes: &Sizes) -> OperationCost {
        let (linear, adapters, backend) = (self.linear.cost(input, sizes), self.adapters(), sizes.target.backend);
        if adapters.is_empty() {
            return linear;
        }
        let of_input = sizes.vectors(self.linear.inputs());
        let saved_input = if input.kept == Kept::Unsaved { of_input } else { 0.0 };
        let ranks = adapters.iter().map(|adapter| backend.padded(adapter.rank())).sum();
        // Dropout works on a copy of the input, and the gradients of the stacks are in f32.
        let dropped = if adapters.iter().any(LowRank::has_dropout) { of_input } else { 0.0 };
        let stacked: usize = self.branch.adapters[self.index..].iter().map(|own| stacked_elements(own, backend)).sum();
        let product = sizes.product_time(adapters.iter().map(|own| own.down.elem_count() + own.up.elem_count()).sum());
        OperationCost {
            saved: saved_input + sizes.vectors(ranks) + sizes.bytes(stacked_elements(adapters, backend)),
            forward_workspace: linear.forward_workspace - saved_input + dropped,
            backward_workspace: linear.backward_workspace.max(of_input + dropped + 4.0 * stacked as f64),
            split_workspace: None,
            needs_input: true,
            time: Cost::sum(&[linear.time, Cost::new(product, 2.0 * product, 0.0)]),
            ..linear
        }
    }

    fn is_trainable(&self) -> bool {
        self.linear.is_trainable() || self.adapters().iter().any(|adapter| adapter.down.is_variable())
    }

    fn slicing(&self) -> Slicing {
        Slicing::PerToken
    }
}
