//! The tensors of a parameter that wait in the host's memory.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use girandole_kernels::{HostLink, Parked, Room, can_offload};
use girandole_schedules::{Offload, StageId};

use super::{Parameter, Parameters};
use crate::model::Role;

/// A rank's means of offload.
#[derive(Clone)]
pub(crate) struct Host {
    pub link: Arc<dyn HostLink>,
    pub offload: Offload,
}

/// Between plans, all that has a room here is released.
#[derive(Default)]
pub(crate) struct Parking {
    /// What layers compute with.
    pub weight: Option<Parked>,
    /// For the gradient of such a weight.
    gradient: Option<Room>,
    /// A master that is apart from that, and the optimizer's tensors.
    state: Vec<Parked>,
    /// The one stage that uses it, if it is a GPU's and nothing else does in a plan.
    pub stage: Option<StageId>,
    /// Whether the model gave it on the device, and so may hold its memory too.
    pub is_lent: bool,
}

impl Parking {
    /// Where one of the parameter's tensors waits, if it does.
    pub fn of(&self, tensor: &Tensor) -> Option<Parked> {
        self.weight.iter().chain(&self.state).find(|parked| parked.tensor.id() == tensor.id()).cloned()
    }

    /// One of the parameter's tensors, or a copy if it is released.
    pub fn read(&self, tensor: &Tensor) -> Result<Tensor> {
        self.of(tensor).map_or(Ok(tensor.detach()), |parked| parked.read())
    }

    pub fn is_empty(&self) -> bool {
        self.weight.is_none() && self.state.is_empty()
    }
}

/// Puts tensors on the device for good.
fn unpark(all: impl IntoIterator<Item = Parked>) -> Result<()> {
    all.into_iter().try_for_each(|parked| parked.link.fetch("a tensor to keep", vec![parked.pair()])?.wait())
}

impl Parameter {
    /// Parks its master if that is apart from its weight, and these tensors of the optimizer's.
    pub fn park_state(&mut self, host: Option<&Host>, tensors: Vec<Tensor>) -> Result<()> {
        let Some(Host { link, .. }) = host.filter(|host| host.offload.optimizer) else { return Ok(()) };
        let master = (self.master.id() != self.whole().id()).then(|| self.master.clone());
        for tensor in master.iter().chain(&tensors).filter(|tensor| can_offload(tensor)) {
            if self.parking.of(tensor).is_none() {
                self.parking.state.push(Parked::new(link, tensor)?);
            }
        }
        Ok(())
    }

    pub fn unpark_state(&mut self) -> Result<()> {
        unpark(self.parking.state.drain(..))
    }

    pub fn unpark_weight(&mut self) -> Result<()> {
        unpark(self.parking.weight.take())
    }

    /// Its gradient with its room, if it has one and that is offloaded.
    pub fn parked_gradient(&self) -> Option<(Tensor, Room)> {
        self.gradient.get().zip(self.parking.gradient.clone())
    }

    /// Its gradient on the device, if it has any.
    pub fn read_gradient(&self) -> Result<Option<Tensor>> {
        match self.parked_gradient().zip(self.parking.weight.clone()) {
            Some(((tensor, room), weight)) => Parked { tensor, room, ..weight }.read().map(Some),
            None => Ok(self.gradient.get()),
        }
    }

    /// Runs `change` with all its tensors on the device. If it has a gradient, `change` must take that.
    pub fn on_device<T, E: From<candle_core::Error>>(
        &self,
        name: &str,
        change: impl FnOnce() -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        let all = || self.parking.weight.iter().chain(&self.parking.state);
        let Some(Parked { link, .. }) = all().next() else { return change() };
        link.fetch(name, all().map(Parked::pair).chain(self.parked_gradient()).collect())?.wait()?;
        let result = change()?;
        link.store(name, all().map(Parked::pair).collect())?.wait()?;
        all().try_for_each(|parked| link.release(&parked.tensor))?;
        Ok(result)
    }
}

impl Parameters {
    /// Parks every weight that is on the device and could come and go with a stage.
    pub fn park_weights(&mut self) -> Result<()> {
        let Some(Host { link, .. }) = self.host.as_ref().filter(|host| host.offload.weights) else { return Ok(()) };
        for own in self.by_name.values_mut().filter(|own| own.parking.weight.is_none() && own.role != Role::Buffer) {
            if can_offload(own.whole()) && !own.parking.is_lent {
                own.parking.weight = Some(Parked::new(link, own.whole())?);
            }
        }
        Ok(())
    }

    /// Tells each parameter its [stage](Parking::stage). One that has none stays on the device from now on.
    pub fn assign_stages(&mut self, stage_of: impl Fn(&str, &Parameter) -> Option<StageId>) -> Result<()> {
        for (name, own) in &mut self.by_name {
            own.parking.stage = stage_of(name, own);
            match &own.parking.weight {
                Some(_) if own.parking.stage.is_none() => own.unpark_weight()?,
                Some(Parked { link, .. }) if own.role.is_optimized() => {
                    let bytes = own.whole().elem_count() * own.master.dtype().size_in_bytes();
                    own.parking.gradient = Some(link.room(bytes, true)?);
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub fn of_stage(&self, stage: StageId) -> impl Iterator<Item = &Parameter> {
        self.by_name.values().filter(move |own| own.parking.stage == Some(stage))
    }
}
