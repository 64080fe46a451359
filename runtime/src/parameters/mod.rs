//! The named tensors that one rank holds, their first values, and the `VarBuilder` that creates them.

mod checksum;
mod master;
mod parameter;
mod parking;
mod random;
mod source;
mod specs;
mod var_builder;

use std::collections::BTreeMap;
use std::ops::Range;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId, Var};

pub(crate) use self::checksum::Base;
pub use self::checksum::Trained;
pub(crate) use self::parameter::{Parameter, TensorUse, view};
pub(crate) use self::parking::Host;
pub(crate) use self::random::Drawn;
pub(crate) use self::source::Source;
pub use self::specs::{TensorSpec, TensorSpecs};
use crate::autograd::{Gradient, GradientsById};
use crate::model::Role;

#[derive(Default)]
pub(crate) struct Parameters {
    pub by_name: BTreeMap<String, Parameter>,
    pub gradients: GradientsById,
    /// It is there if anything is offloaded.
    pub host: Option<Host>,
    bytes: u64,
}

impl Parameters {
    /// The gradient sum of a tensor that layers were given, if it is optimized.
    pub fn gradient(&self, id: TensorId) -> Option<&Gradient> {
        self.gradients.get(&id)
    }

    /// Adds the gradients that candle has found to their sums.
    pub fn add_gradients(&self, found: &GradStore) -> Result<()> {
        let mut with_sum = found.get_ids().filter_map(|&id| self.gradient(id).zip(found.get_id(id)));
        with_sum.try_for_each(|(sum, gradient)| sum.add(gradient))
    }

    pub fn optimized(&self) -> impl Iterator<Item = (&String, &Parameter)> {
        self.by_name.iter().filter(|(_, parameter)| parameter.role.is_optimized())
    }

    /// The buffers of some parts, or of all, as they are now.
    pub fn snapshot_buffers(&self, parts: Option<&Range<usize>>) -> Result<Buffers> {
        let buffers = self.by_name.values().filter(|parameter| parameter.role == Role::Buffer);
        let buffers =
            buffers.filter(|buffer| parts.is_none_or(|parts| buffer.layers.iter().any(|part| parts.contains(part))));
        let copy = |buffer: &Parameter| Ok((buffer.master.variable().clone(), buffer.master.detach().copy()?));
        buffers.map(copy).collect::<Result<_>>().map(Buffers)
    }
}

/// Copies of the buffers, with which to undo a forward pass that must leave no trace.
#[derive(Default)]
pub(crate) struct Buffers(Vec<(Var, Tensor)>);

impl Buffers {
    pub fn restore(&self) -> Result<()> {
        self.0.iter().try_for_each(|(buffer, saved)| buffer.set(saved))
    }
}
