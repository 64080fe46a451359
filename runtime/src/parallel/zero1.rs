//! ZeRO-1: each replica updates one shard of every trained tensor, and keeps the optimizer's state for that alone.
//!
//! ```text
//! reduce-scatter f32 gradients -> update the own shard -> all-gather what layers compute with
//! ```
//!
//! Of n replicas, each sends (n - 1) / n times 8 bytes a weight, or 6 in bf16.

use std::ops::Range;

use candle_core::Tensor;
use girandole_comm::{Communicator, InPlace};

use super::{Mesh, Ownership};
use crate::error::Result;
use crate::optimizer::OptimizerKind;
use crate::parameters::{Parameter, Parameters, view};

/// This replica's elements of a tensor. One that is too small to give each some has no shards.
pub(crate) fn shard_of(elements: usize, mesh: Mesh) -> Option<Range<usize>> {
    InPlace::shard(elements, mesh.replicas, mesh.replica)
}

/// Leaves each trained parameter with this replica's shard to update.
pub(crate) fn shard(parameters: &mut Parameters, mesh: Mesh, optimizer: OptimizerKind) -> Result<()> {
    for parameter in parameters.by_name.values_mut().filter(|parameter| parameter.role.is_optimized()) {
        if let Some(shard) = shard_of(parameter.whole().elem_count(), mesh) {
            parameter.unpark_state()?;
            parameter.keep_shard(shard, optimizer == OptimizerKind::Fused)?;
            parameter.park_state(parameters.host.as_ref(), Vec::new())?;
        }
    }
    Ok(())
}

/// Gives every replica the others' shards of one tensor of each sharded parameter: the weights, or the gradient.
pub(crate) fn all_gather(
    comm: &Communicator,
    mesh: Mesh,
    parameters: &Parameters,
    tensor_of: impl Fn(&Parameter) -> Option<Tensor>,
) -> Result<()> {
    let sharded = parameters.by_name.values().filter(|parameter| parameter.shard().is_some());
    let tensors: Vec<_> = sharded.filter_map(tensor_of).collect();
    if !tensors.is_empty() {
        comm.start_in_place(InPlace::AllGather, &tensors, &mesh.own_replicas())?.wait()?;
    }
    Ok(())
}

/// What this rank adds to the norm of the whole gradient, beside the parameters that have a stage. It takes shards even
/// if it has the whole, so that the norm has the same bits either way.
pub(crate) fn share_of_gradients(ownership: &Ownership, mesh: Mesh, parameters: &Parameters) -> Result<Vec<Tensor>> {
    let led = ownership.led_by(mesh, parameters).filter(|(_, parameter)| parameter.parking.stage.is_none());
    let sums = led.filter_map(|(_, parameter)| parameter.gradient.get());
    let own = sums.filter_map(|sum| match shard_of(sum.elem_count(), mesh) {
        None if mesh.replica > 0 => None,
        shard => Some(view(&sum, shard.as_ref())),
    });
    Ok(own.collect::<candle_core::Result<_>>()?)
}
