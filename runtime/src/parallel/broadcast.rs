//! Keeps the copies of a tensor equal, where several ranks hold it because it is tied or replicated.

use candle_core::{DType, Tensor};
use girandole_comm::{Communicator, InPlace};

use super::Ownership;
use crate::error::Result;
use crate::model::Role;
use crate::parameters::Parameters;

impl Ownership {
    /// Gives all copies the leader's value: two layers may have asked for one name with different `Init` hints.
    pub fn broadcast_weights(&self, comm: &Communicator, parameters: &Parameters) -> Result<()> {
        for (group, names) in &self.shared {
            for &leader in group.ranks() {
                let led = names.iter().filter(|name| self.entries[*name].leader == leader);
                let led = led.map(|name| (name, &parameters.by_name[name]));
                // Checksums have shown that the copies of a base are equal.
                let led: Vec<_> = led.filter(|(_, parameter)| !parameter.role.is_base()).collect();
                // With offload, the device has room for one at a time.
                for led in led.chunks(if parameters.host.is_some() { 1 } else { usize::MAX }) {
                    led[0].1.on_device(led[0].0, || {
                        let masters: Vec<_> = led.iter().map(|(_, parameter)| parameter.master.detach()).collect();
                        comm.start_in_place(InPlace::Broadcast(leader), &masters, group)?.wait()?;
                        Result::<()>::Ok(led.iter().try_for_each(|(_, parameter)| parameter.refresh())?)
                    })?;
                }
            }
        }
        // Whole masters cannot be freed while they are being sent.
        Ok(comm.synchronize()?)
    }

    /// Replaces each shared floating-point buffer by the mean of its copies on the ranks that had rows.
    pub fn average_buffers(&self, comm: &Communicator, parameters: &Parameters, had_rows: bool) -> Result<()> {
        for (group, names) in &self.shared {
            let held = names.iter().map(|name| &parameters.by_name[name]);
            for buffer in held.filter(|held| held.role == Role::Buffer && held.master.dtype().is_float()) {
                // The last element counts those ranks.
                let values = buffer.master.detach().to_dtype(DType::F64)?.flatten_all()?;
                let own = Tensor::cat(&[&values, &Tensor::ones(1, DType::F64, values.device())?], 0)?;
                let sum = comm.all_reduce(&if had_rows { own } else { own.zeros_like()? }, group)?;
                let [sum, count] = [sum.narrow(0, 0, values.elem_count())?, sum.get(values.elem_count())?];
                let mean = sum.broadcast_div(&count)?.reshape(buffer.master.shape())?;
                buffer.master.variable().set(&mean.to_dtype(buffer.master.dtype())?)?;
            }
        }
        Ok(())
    }
}
