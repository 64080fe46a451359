//! A linear layer for each expert, with its bias and its low-rank adapter.

use candle_core::{Result, Tensor};
use girandole_kernels::{Buffer, Grouped, Kernels, Packed, Routed, Routing};
use girandole_runtime::operation::{Call, Sizes};
use girandole_runtime::{Deferred, Gradient, Saved};
use girandole_schedules::Cost;

pub(crate) struct GroupedLinear {
    /// The matrices of all experts, or their words.
    pub weight: Tensor,
    pub packed: Option<Packed>,
    pub experts: usize,
    pub inputs: usize,
    pub outputs: usize,
    pub inputs_first: bool,
    /// `[experts, outputs]`.
    pub bias: Option<Tensor>,
    pub adapter: Option<GroupedLowRank>,
}

pub(crate) struct GroupedLowRank {
    /// `A`, of `[experts * rank, inputs]`.
    pub down: Tensor,
    /// `B`, of `[experts, outputs, rank]`.
    pub up: Tensor,
    pub scale: f64,
}

impl GroupedLinear {
    pub(super) fn rank(&self) -> usize {
        self.adapter.as_ref().map_or(0, |adapter| adapter.up.dims()[2])
    }

    pub(super) fn is_trainable(&self) -> bool {
        let factors = self.adapter.iter().map(|adapter| &adapter.down);
        factors.chain(&self.bias).chain([&self.weight]).any(Tensor::is_variable)
    }

    /// If a token meets this share of the experts.
    pub(super) fn time(&self, share: f64, sizes: &Sizes) -> Cost {
        let weights = self.experts * self.inputs * self.outputs;
        let of_adapter = sizes.sparse_product_time(self.experts * self.rank() * (self.inputs + self.outputs), share);
        let (product, decoded) = (sizes.sparse_product_time(weights, share), self.packed.map_or(0, |_| weights));
        let pass = product + sizes.decoding_time(decoded);
        Cost::new(pass + of_adapter, pass + 2.0 * of_adapter, f64::from(sizes.is_trained(&self.weight)) * product)
    }

    pub(super) fn bind(&self, routing: &Routing, call: &Call) -> Result<Bound> {
        let map = |weight: &Tensor, packed, [inputs, outputs]: [usize; 2], inputs_first| {
            let grouped = Grouped { weight: Buffer::of(weight)?, packed, inputs, outputs, inputs_first };
            Ok::<_, candle_core::Error>(Map { grouped, sum: call.context.gradient(weight) })
        };
        let (inputs, outputs, rank) = (self.inputs, self.outputs, self.rank());
        let factors = |GroupedLowRank { down, up, scale }: &GroupedLowRank| {
            let maps = [map(down, None, [inputs, rank], false)?, map(up, None, [rank, outputs], false)?];
            Ok::<_, candle_core::Error>((maps, *scale))
        };
        Ok(Bound {
            kernels: call.kernels,
            routing: routing.clone(),
            base: map(&self.weight, self.packed, [inputs, outputs], self.inputs_first)?,
            bias: self.bias.as_ref().map(|bias| map(bias, None, [1, outputs], true)).transpose()?,
            adapter: self.adapter.as_ref().map(factors).transpose()?,
            inner: None,
        })
    }
}

struct Map {
    grouped: Grouped,
    /// `None` if it is not being trained.
    sum: Option<Gradient>,
}

/// The layer in one call. A bias is one more map, whose input is a column with each slot's factor.
pub(super) struct Bound {
    kernels: &'static dyn Kernels,
    routing: Routing,
    base: Map,
    bias: Option<Map>,
    adapter: Option<([Map; 2], f64)>,
    /// The vectors between the adapter's two maps, and later their gradient.
    inner: Option<Saved>,
}

impl Bound {
    fn product(&self, onto: Option<Buffer>, input: Routed, map: &Grouped) -> Result<Buffer> {
        self.kernels.grouped_product(onto, input, map, &self.routing)
    }

    fn scaled_product(&self, input: Routed, map: &Grouped, scale: f64) -> Result<Buffer> {
        self.product(None, input, map)?.scaled(scale)
    }

    fn add_gradient(&self, map: &Map, input: Routed, gradient: Routed) -> Result<()> {
        let (left, right) = if map.grouped.inputs_first { (input, gradient) } else { (gradient, input) };
        let add = |sum: &Gradient| sum.update(|sum| self.kernels.add_grouped_gradient(left, right, &self.routing, sum));
        map.sum.as_ref().map_or(Ok(()), add)
    }

    /// `factors` are needed if it has a bias.
    pub fn forward(&mut self, input: Routed, factors: Option<&Buffer>, call: &Call) -> Result<Buffer> {
        let mut output = self.product(None, input, &self.base.grouped)?;
        if let Some((bias, factors)) = self.bias.as_ref().zip(factors) {
            output = self.product(Some(output), Routed::BySlot(factors), &bias.grouped)?;
        }
        let Some(([down, up], scale)) = &self.adapter else { return Ok(output) };
        let inner = self.scaled_product(input, &down.grouped, *scale)?;
        let output = self.product(Some(output), Routed::BySlot(&inner), &up.grouped);
        self.inner = Some(call.context.save(inner));
        output
    }

    /// The gradient of each slot's input. It also takes those of the bias and of `B`.
    pub fn backward(&mut self, gradient: Routed, factors: Option<&Buffer>, deferred: &Deferred) -> Result<Buffer> {
        if let Some((bias, factors)) = self.bias.as_ref().zip(factors) {
            self.add_gradient(bias, Routed::BySlot(factors), gradient)?;
        }
        let (found, inner) = (self.product(None, gradient, &self.base.grouped.transposed())?, self.inner.take());
        let Some((([down, up], scale), inner)) = self.adapter.as_ref().zip(inner) else { return Ok(found) };
        self.add_gradient(up, Routed::BySlot(inner.buffer()), gradient)?;
        let of_inner = self.scaled_product(gradient, &up.grouped.transposed(), *scale)?;
        let found = self.product(Some(found), Routed::BySlot(&of_inner), &down.grouped.transposed());
        self.inner = Some(deferred.save(of_inner));
        found
    }

    /// Adds the gradient of the bias's factors to `onto`.
    pub fn add_factor_gradient(&self, onto: Buffer, gradient: Routed) -> Result<Buffer> {
        match &self.bias {
            Some(bias) => self.product(Some(onto), gradient, &bias.grouped.transposed()),
            None => Ok(onto),
        }
    }

    /// Whether the gradient of its own matrices is wanted, which is worth putting off.
    pub fn is_trained(&self) -> bool {
        self.base.sum.is_some()
    }

    /// The gradients that need its input: those of its own matrices, and of `A`.
    pub fn add_weight_gradients(&self, input: Routed, gradient: Routed) -> Result<()> {
        if let Some((([down, _], _), of_inner)) = self.adapter.as_ref().zip(self.inner.as_ref()) {
            self.add_gradient(down, input, Routed::BySlot(of_inner.buffer()))?;
        }
        self.add_gradient(&self.base, input, gradient)
    }
}
