//! A frozen linear layer with low-rank adapters (LoRA): `y = x Wᵀ + b + scale · dropout(x) Aᵀ Bᵀ`.

use std::ops::Range;

use candle_core::{Result, Tensor};
use girandole_kernels::{Affine, Buffer, Kernels, Mask, Rows};
use girandole_runtime::{Gradient, Saved};

use super::operation::{Backward, Call, Hidden, HiddenGradient, Origin, Passes};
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
}

/// With no adapters it is the linear layer, which may then be trained.
///
/// Adapters' gradients are never put off: they take little time, and waiting would hold the layer's input and its
/// output's gradient.
pub(crate) struct Adapted {
    pub linear: Linear,
    pub adapters: Vec<LowRank>,
}

/// An adapter in one call.
struct Bound {
    kernels: &'static dyn Kernels,
    down: Affine,
    up: Affine,
    down_sum: Option<Gradient>,
    up_sum: Option<Gradient>,
    scale: f64,
    dropout: Option<(Mask, Rows)>,
}

impl LowRank {
    fn bind(&self, call: &Call) -> Result<Bound> {
        let map = |weight, columns| Buffer::of(weight).map(|weight| Affine::of_weight(weight, false, columns));
        Ok(Bound {
            kernels: call.kernels,
            down: map(&self.down, 0..self.down.dim(0)?)?,
            up: map(&self.up, self.columns.clone())?,
            down_sum: call.context.gradient(&self.down),
            up_sum: call.context.gradient(&self.up),
            scale: self.scale,
            dropout: self.dropout.mask(call.context).map(|mask| (mask, call.rows.clone())),
        })
    }
}

impl Bound {
    fn dropped(&self, values: Buffer) -> Result<Buffer> {
        match &self.dropout {
            Some((mask, rows)) => self.kernels.dropout(values, *mask, rows),
            None => Ok(values),
        }
    }

    fn scaled(&self, values: Buffer) -> Result<Buffer> {
        if self.scale == 1.0 { Ok(values) } else { Buffer::of(&(values.to_tensor()? * self.scale)?) }
    }

    /// The vectors of the adapter's rank, between its two maps.
    fn inner(&self, input: &Buffer) -> Result<Buffer> {
        self.scaled(self.kernels.linear(&self.dropped(input.clone())?, std::slice::from_ref(&self.down))?)
    }

    /// Takes the gradient of `B`, and returns that of `A`'s output.
    fn backward_up(&self, inner: &Buffer, gradient: &Buffer) -> Result<Buffer> {
        if let Some(sum) = &self.up_sum {
            sum.update(|sum| self.kernels.add_weight_gradient(inner, gradient, &self.up, sum))?;
        }
        self.scaled(self.kernels.linear_backward(gradient, std::slice::from_ref(&self.up))?)
    }

    fn add_input_gradient(&self, total: Buffer, inner_gradient: &Buffer) -> Result<Buffer> {
        let back = Affine::of_weight(self.down.weight.clone(), true, 0..total.width());
        match self.dropout {
            None => self.kernels.add_product(total, inner_gradient, &back),
            Some(_) => self.kernels.add(total, &self.dropped(self.kernels.linear(inner_gradient, &[back])?)?),
        }
    }

    fn add_down_gradient(&self, input: &Buffer, inner_gradient: &Buffer) -> Result<()> {
        let Some(sum) = &self.down_sum else { return Ok(()) };
        let input = self.dropped(input.clone())?;
        sum.update(|sum| self.kernels.add_weight_gradient(&input, inner_gradient, &self.down, sum))
    }
}

impl Passes for Adapted {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        if self.adapters.is_empty() {
            return self.linear.forward(input, call);
        }
        let (origin, input) = (input.origin.clone(), input.into_values(call)?);
        let linear = self.linear.bind(&input, call)?;
        let (mut output, mut adapters) = (linear.forward(&input)?, Vec::new());
        for adapter in &self.adapters {
            let adapter = adapter.bind(call)?;
            let inner = adapter.inner(&input)?;
            output = call.kernels.add_product(output, &inner, &adapter.up)?;
            adapters.push((adapter, call.context.save(inner)));
        }
        let saved = match origin {
            Origin::Unsaved => Some(call.context.save(input)),
            Origin::Saved(saved) => Some(saved),
            Origin::Rebuilt => None,
        };
        let backward: Backward = Box::new(move |HiddenGradient { values: gradient, .. }, _| {
            let (mut values, mut inner_gradients) = (linear.input_gradient(&gradient)?, Vec::new());
            for (adapter, inner) in adapters {
                let inner_gradient = adapter.backward_up(inner.buffer(), &gradient)?;
                values = adapter.add_input_gradient(values, &inner_gradient)?;
                inner_gradients.push((adapter, inner_gradient));
            }
            let finish = move |input: Saved| {
                inner_gradients.iter().try_for_each(|(adapter, inner)| adapter.add_down_gradient(input.buffer(), inner))
            };
            match saved {
                Some(input) => finish(input).map(|()| values.into()),
                None => Ok(HiddenGradient { values, waiting: Some(Box::new(move |input, _| finish(input))) }),
            }
        });
        Ok((Hidden::new(output, Origin::Unsaved), backward))
    }

    fn is_trainable(&self) -> bool {
        self.linear.is_trainable() || self.adapters.iter().any(|adapter| adapter.down.is_variable())
    }
}
