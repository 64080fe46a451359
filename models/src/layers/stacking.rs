//! The adapters of a branch's linear layers as few and aligned products, for a GPU.
//!
//! ```text
//! down = | A of q |      up = | B of q     0    |      Each rank is padded with zeros.
//!        | A of v |           |   0        0    |
//!                             |   0      B of v |
//! ```
//!
//! One launch stacks the factors of all the layers, and one adds the stacks' gradients to theirs.

use std::sync::{Arc, Mutex, PoisonError};

use candle_core::Result;
use girandole_kernels::{Affine, Backend, Buffer, Kernels, Placed, Stack, Sum};
use girandole_runtime::Gradient;
use girandole_runtime::operation::Call;

use super::adapted::{Bound, Factor, LowRank, Target};

/// The stacks' gradients so far: where each factor's lies, and its sum.
#[derive(Clone, Default)]
pub(super) struct Unstacking(Arc<Mutex<Vec<(Placed, Gradient)>>>);

impl Unstacking {
    pub fn push(&self, stacked: &Buffer, places: Vec<(usize, usize, Gradient)>) {
        let placed = |(row, column, sum)| (Placed { values: stacked.clone(), row, column }, sum);
        self.0.lock().unwrap_or_else(PoisonError::into_inner).extend(places.into_iter().map(placed));
    }

    pub fn finish(&self, kernels: &dyn Kernels) -> Result<()> {
        let all = std::mem::take(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner));
        let (blocks, gradients): (Vec<_>, Vec<_>) = all.iter().map(|(block, sum)| (block.clone(), sum)).unzip();
        Gradient::update_all(&gradients, |sums| kernels.unstack(&blocks, sums))
    }
}

/// Neighbours can be one adapter if they take the same input, so with no dropout, and have the same scale.
fn groups(adapters: &[Bound]) -> impl Iterator<Item = &[Bound]> {
    adapters.chunk_by(|a, b| a.dropout.is_none() && b.dropout.is_none() && a.scale == b.scale)
}

/// The elements of a layer's stacks, with their zeros, if the backend makes any.
pub(super) fn stacked_elements(adapters: &[LowRank], backend: Backend) -> usize {
    let of_group = |group: &[LowRank]| {
        let outputs = group[group.len() - 1].columns.end - group[0].columns.start;
        group.iter().map(|adapter| backend.padded(adapter.rank())).sum::<usize>() * (group[0].down.dims()[1] + outputs)
    };
    let groups = adapters.chunk_by(|a, b| !a.has_dropout() && !b.has_dropout() && a.scale == b.scale);
    groups.filter(|_| backend.stacks_adapters()).map(of_group).sum()
}

/// Those of `A` and of `B`.
fn stacks_of(group: &[Bound], call: &Call) -> [Stack; 2] {
    let (first, last) = (&group[0].up.map.columns, &group[group.len() - 1].up.map.columns);
    let (mut downs, mut ups, mut ranks) = (Vec::new(), Vec::new(), 0);
    for Bound { down, up, .. } in group {
        downs.push(Placed { values: down.map.weight.clone(), row: ranks, column: 0 });
        ups.push(Placed { values: up.map.weight.clone(), row: up.map.columns.start - first.start, column: ranks });
        ranks += call.kernels.backend().padded(down.map.weight.rows());
    }
    let down = Stack { rows: ranks, width: group[0].down.map.inputs(), blocks: downs };
    [down, Stack { rows: last.end - first.start, width: ranks, blocks: ups }]
}

/// The factor that stands for `members`, whose outputs start at the column `first`.
fn stacked<'a>(
    members: impl Iterator<Item = &'a Factor>,
    (stack, matrix): (&Stack, Buffer),
    first: usize,
    unstacking: &Unstacking,
) -> Result<Factor> {
    let place = |(member, block): (&Factor, &Placed)| match &member.target {
        Some(Target::Own(sum)) => Some((block.row, block.column, sum.clone())),
        _ => None,
    };
    let places: Vec<_> = members.zip(&stack.blocks).filter_map(place).collect();
    let empty = places.first().map(|(.., sum)| sum.update(|sum: &mut Sum| sum.of_shape(stack.rows, stack.width)));
    let target = empty.transpose()?.map(|sum| Target::Stack { sum, places, unstacking: unstacking.clone() });
    Ok(Factor { map: Affine::of_weight(matrix, false, first..first + stack.rows), target })
}

/// Replaces each layer's adapters by their stacks.
pub(super) fn stack(layers: Vec<Vec<Bound>>, call: &Call, unstacking: &Unstacking) -> Result<Vec<Vec<Bound>>> {
    let stacks: Vec<_> =
        layers.iter().flat_map(|layer| groups(layer)).flat_map(|group| stacks_of(group, call)).collect();
    let mut matrices = stacks.iter().zip(call.kernels.stack(&stacks)?);
    let mut join = |group: &[Bound]| {
        let [down, up] = [(); 2].map(|()| matrices.next().expect("each group has two"));
        Ok(Bound {
            _stacks: vec![call.context.save(down.1.clone()), call.context.save(up.1.clone())],
            down: stacked(group.iter().map(|own| &own.down), down, 0, unstacking)?,
            up: stacked(group.iter().map(|own| &own.up), up, group[0].up.map.columns.start, unstacking)?,
            dropout: group[0].dropout.clone(),
            ..group[0]
        })
    };
    layers.iter().map(|layer| groups(layer).map(&mut join).collect()).collect()
}
