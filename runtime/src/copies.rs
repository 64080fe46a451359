//! Keeps the copies of a tensor equal, where several ranks hold it because it is tied or replicated.

use candle_core::{DType, Tensor};
use girandole_comm::Communicator;

use crate::directory::Directory;
use crate::parameters::{Parameter, Parameters};
use crate::{Result, Role};

/// Small gradients are summed together, up to this many elements at a time.
const BUCKET_ELEMENTS: usize = 1 << 22;

impl Directory {
    /// Gives all copies the leader's value: two layers may have asked for one name with different `Init` hints.
    pub fn broadcast_weights(&self, comm: &Communicator, parameters: &Parameters) -> Result<()> {
        for (group, names) in &self.shared {
            for name in names {
                let (parameter, leader) = (&parameters.by_name[name], self.entries[name].leader);
                let own = (leader == comm.rank()).then(|| parameter.master.as_detached_tensor());
                let value = comm.broadcast(own.as_ref(), leader, group)?;
                if own.is_none() {
                    parameter.master.set(&value)?;
                    parameter.refresh()?;
                }
            }
        }
        Ok(())
    }

    /// Sums the gradients of shared parameters over their owners, except those that got none anywhere.
    pub fn sum_gradients(&self, comm: &Communicator, parameters: &Parameters, unused: &[&str]) -> Result<()> {
        for (group, names) in &self.shared {
            let used = names.iter().filter(|name| unused.binary_search(&name.as_str()).is_err());
            let used = used.map(|name| &parameters.by_name[name]).filter(|parameter| parameter.role.is_optimized());
            for bucket in buckets(used) {
                let flat = |parameter: &&Parameter| parameter.gradient.take_or_zero()?.flatten_all();
                let joined = Tensor::cat(&bucket.iter().map(flat).collect::<candle_core::Result<Vec<_>>>()?, 0)?;
                let sum = comm.all_reduce(&joined, group)?;
                let mut start = 0;
                for parameter in bucket {
                    let count = parameter.master.elem_count();
                    parameter.gradient.set(sum.narrow(0, start, count)?.reshape(parameter.master.shape())?);
                    start += count;
                }
            }
        }
        Ok(())
    }

    /// Replaces each shared floating-point buffer by the mean of its copies.
    pub fn average_buffers(&self, comm: &Communicator, parameters: &Parameters) -> Result<()> {
        for (group, names) in &self.shared {
            let held = names.iter().map(|name| &parameters.by_name[name]);
            for buffer in held.filter(|held| held.role == Role::Buffer && held.master.dtype().is_float()) {
                let sum = comm.all_reduce(&buffer.master.as_detached_tensor().to_dtype(DType::F64)?, group)?;
                buffer.master.set(&(sum / group.ranks().len() as f64)?.to_dtype(buffer.master.dtype())?)?;
            }
        }
        Ok(())
    }
}

fn buckets<'a>(parameters: impl Iterator<Item = &'a Parameter>) -> Vec<Vec<&'a Parameter>> {
    let mut buckets: Vec<Vec<&Parameter>> = Vec::new();
    let mut filled = 0;
    for parameter in parameters {
        let count = parameter.master.elem_count();
        filled += count;
        match buckets.last_mut() {
            Some(open) if filled <= BUCKET_ELEMENTS && open[0].master.dtype() == parameter.master.dtype() => {
                open.push(parameter);
            }
            _ => {
                buckets.push(vec![parameter]);
                filled = count;
            }
        }
    }
    buckets
}
