//! A plan's copies between a rank's GPU and its host.

use candle_core::{Result, Tensor};
use foldhash::HashMap;
use girandole_kernels::{Copying, Room, can_offload};
use girandole_schedules::{Action, Cargo, HostCopy};

use super::LocalLayers;
use crate::parameters::{Host, Parameter};

#[derive(Default)]
pub(super) struct Copies {
    under_way: HashMap<Cargo, Copying>,
    /// The released tensors that stand for stored activations.
    stored: HashMap<Cargo, Vec<(Tensor, Room)>>,
}

impl Copies {
    /// `inputs` are those that the stage has kept of a microbatch, if the copy is of activations.
    pub fn run(&mut self, copy: HostCopy, layers: &LocalLayers, inputs: Vec<&mut Tensor>) -> Result<()> {
        let Some(Host { link, .. }) = &layers.parameters.host else { return Ok(()) };
        let weights = |stage| layers.parameters.of_stage(stage).filter_map(|own| own.parking.weight.as_ref());
        let gradients = |stage| layers.parameters.of_stage(stage).filter_map(Parameter::parked_gradient);
        let (cargo, copying) = match copy {
            HostCopy::Fetch(cargo @ Cargo::Weights(stage)) => {
                layers.stored_squares.lock().remove(&stage);
                let all = weights(stage).map(|own| own.pair()).chain(gradients(stage));
                (cargo, link.fetch(&cargo.to_string(), all.collect())?)
            }
            HostCopy::Store(cargo @ Cargo::Weights(stage)) => {
                weights(stage).try_for_each(|own| link.release(&own.tensor))?;
                let squares = layers.squares_of(stage)?;
                layers.stored_squares.lock().insert(stage, squares);
                (cargo, link.store(&cargo.to_string(), gradients(stage).collect())?)
            }
            HostCopy::Fetch(cargo) => {
                (cargo, link.fetch(&cargo.to_string(), self.stored.remove(&cargo).unwrap_or_default())?)
            }
            HostCopy::Store(cargo) => {
                // Others may hold these tensors too, so new ones take their places.
                let (mut all, stored) = (Vec::new(), self.stored.entry(cargo).or_default());
                for input in inputs.into_iter().filter(|input| can_offload(input)) {
                    let room = link.room(input.elem_count() * input.dtype().size_in_bytes(), false)?;
                    all.push((input.contiguous()?, room.clone()));
                    *input = link.released_like(input)?;
                    stored.push((input.clone(), room));
                }
                (cargo, link.store(&cargo.to_string(), all)?)
            }
            HostCopy::Free(cargo) => {
                self.wait_for(cargo)?;
                let Cargo::Weights(stage) = cargo else { return Ok(()) };
                return gradients(stage).try_for_each(|(gradient, _)| link.release(&gradient));
            }
        };
        self.under_way.insert(cargo, copying);
        Ok(())
    }

    /// Has the device wait for what an action needs.
    pub fn before(&mut self, Action { stage, microbatch, .. }: Action) -> Result<()> {
        self.wait_for(Cargo::Weights(stage))?;
        self.wait_for(Cargo::Activations(stage, microbatch))
    }

    fn wait_for(&mut self, cargo: Cargo) -> Result<()> {
        self.under_way.remove(&cargo).map_or(Ok(()), Copying::wait)
    }
}
