//! One named tensor on one rank.

use std::ops::Range;

use candle_core::{DType, Result, Tensor, Var};
use serde::{Deserialize, Serialize};

use super::master::Master;
use super::parking::Parking;
use crate::autograd::Gradient;
use crate::model::Role;
use crate::storage::Stored;

/// Which elements of a parameter this rank updates, and holds a master of.
#[derive(Clone)]
enum Sharding {
    Whole,
    /// It updates these in place, within the whole master that layers compute with.
    InPlace(Range<usize>),
    /// The master has only these, and layers compute with a working copy of all.
    Master(Range<usize>),
}

pub(crate) struct Parameter {
    /// What the optimizer updates and checkpoints hold.
    pub master: Master,
    /// What layers compute with, if that is not the master: in bf16, or whole beside a shard.
    working_copy: Option<Var>,
    sharding: Sharding,
    pub role: Role,
    pub gradient: Gradient,
    /// The layers on this rank that asked for it, in ascending order.
    pub layers: Vec<usize>,
    /// Of a base weight, as it was given.
    pub checksum: Option<u32>,
    /// Whether its first value came from the seed.
    pub is_drawn: bool,
    pub parking: Parking,
}

/// What the planner and other ranks are told of a tensor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TensorUse {
    pub elements: usize,
    /// Of what layers compute with.
    pub element_bytes: usize,
    pub is_optimized: bool,
    /// The layers that ask for it, in ascending order.
    pub layers: Vec<usize>,
}

/// A view of these elements of a contiguous tensor, or with `None` all of it.
pub(crate) fn view(tensor: &Tensor, shard: Option<&Range<usize>>) -> Result<Tensor> {
    shard.map_or(Ok(tensor.detach()), |shard| tensor.detach().flatten_all()?.narrow(0, shard.start, shard.len()))
}

impl Parameter {
    pub(super) fn new(value: Tensor, role: Role, dtype: DType) -> Result<Self> {
        let role = if role.is_optimized() && !dtype.is_float() { Role::Frozen } else { role };
        let has_copy = role.is_optimized() && dtype.size_in_bytes() < 4;
        let converted = value.to_dtype(if has_copy { DType::F32 } else { dtype })?;
        drop(value);
        let master =
            if role.is_base() { Master::Constant(converted.contiguous()?) } else { Master::copy_of(&converted)? };
        drop(converted);
        Ok(Self {
            gradient: Gradient::of(&master)?,
            working_copy: has_copy.then(|| Var::from_tensor(&master.detach().to_dtype(dtype)?)).transpose()?,
            master,
            sharding: Sharding::Whole,
            role,
            layers: Vec::new(),
            checksum: None,
            is_drawn: false,
            parking: Parking::default(),
        })
    }

    /// What layers compute with.
    pub fn whole(&self) -> &Tensor {
        self.working_copy.as_deref().unwrap_or(&self.master)
    }

    /// The tensor that layers get.
    pub fn working(&self) -> Tensor {
        if self.role == Role::Frozen || self.role.is_base() { self.whole().detach() } else { self.whole().clone() }
    }

    pub fn usage(&self) -> TensorUse {
        let (whole, is_optimized) = (self.whole(), self.role.is_optimized());
        let (elements, element_bytes) = (whole.elem_count(), whole.dtype().size_in_bytes());
        TensorUse { elements, element_bytes, is_optimized, layers: self.layers.clone() }
    }

    /// From now on this rank updates only these elements. An optimizer that cannot write to a view needs them as a
    /// variable of their own.
    pub fn keep_shard(&mut self, shard: Range<usize>, writes_views: bool) -> Result<()> {
        if writes_views && self.working_copy.is_none() {
            self.sharding = Sharding::InPlace(shard);
            return Ok(());
        }
        self.working_copy.get_or_insert_with(|| self.master.variable().clone());
        (self.master, self.sharding) = (Master::copy_of(&view(&self.master, Some(&shard))?)?, Sharding::Master(shard));
        Ok(())
    }

    /// The elements that this rank updates, unless that is all.
    pub fn shard(&self) -> Option<&Range<usize>> {
        match &self.sharding {
            Sharding::Whole => None,
            Sharding::InPlace(shard) | Sharding::Master(shard) => Some(shard),
        }
    }

    fn has_whole_master(&self) -> bool {
        !matches!(self.sharding, Sharding::Master(_))
    }

    /// A view of the master's elements that this rank updates.
    pub fn own_master(&self) -> Result<Tensor> {
        view(&self.master, self.shard().filter(|_| self.has_whole_master()))
    }

    /// The same of the working copy, if that is in bf16.
    pub fn own_bf16_copy(&self) -> Result<Option<Tensor>> {
        let copy = self.working_copy.as_ref().filter(|copy| copy.dtype() != self.master.dtype());
        copy.map(|copy| view(copy, self.shard())).transpose()
    }

    /// Lets layers see a changed master.
    pub fn refresh(&self) -> Result<()> {
        let Some(copy) = &self.working_copy else { return Ok(()) };
        let values = self.master.detach().to_dtype(copy.dtype())?.flatten_all()?;
        view(copy, self.shard())?.flatten_all()?.slice_set(&values, 0, 0)
    }

    /// All the elements, as exactly as this rank has them.
    pub fn copy(&self) -> Result<Tensor> {
        let exact = if self.has_whole_master() { &self.master } else { self.whole() };
        self.parking.read(exact)?.copy()?.to_dtype(self.master.dtype())
    }

    /// The master, for a file.
    pub fn stored(&self, name: &str) -> Stored {
        let whole = (!self.has_whole_master()).then(|| self.whole().shape().clone());
        Stored {
            name: name.into(),
            own: self.master.detach(),
            parked: self.parking.of(&self.master),
            whole,
            dtype: self.master.dtype(),
        }
    }

    /// A tensor of its optimizer state, for a file. One that has the shape of its shard is a shard too.
    pub fn stored_state(&self, key: String, own: Tensor) -> Stored {
        let whole = self.shard().filter(|shard| own.dims() == [shard.len()]).map(|_| self.whole().shape().clone());
        Stored { name: key, dtype: own.dtype(), parked: self.parking.of(&own), own, whole }
    }

    /// The reverse, for a tensor on the host.
    pub fn own_state(&self, saved: Tensor) -> Result<Tensor> {
        match self.shard().filter(|_| saved.shape() == self.whole().shape()) {
            Some(shard) => view(&saved, Some(shard))?.force_contiguous(),
            None => Ok(saved),
        }
    }
}
