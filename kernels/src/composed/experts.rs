//! Grouped products as one product for each expert. The host reads how many slots each has.

use candle_core::{Result, Tensor};

use super::{narrow, wide};
use crate::{Buffer, Grouped, Routed, Routing, Sum};

fn of_slots(input: Routed, routing: &Routing) -> Result<Tensor> {
    match input {
        Routed::ByToken(values) => wide(values)?.index_select(&routing.tokens.to_tensor()?.flatten_all()?, 0),
        Routed::BySlot(values) => wide(values),
    }
}

pub(super) fn product(onto: Option<Buffer>, input: Routed, map: &Grouped, routing: &Routing) -> Result<Buffer> {
    let (x, like) = (of_slots(input, routing)?, input.values());
    let weight = map.packed.map_or(Ok(map.weight.clone()), |packed| packed.decode(&map.weight, like.dtype()))?;
    let matrices = weight.to_tensor()?.reshape((routing.router.experts, (), map.width()))?;
    let mut parts = Vec::new();
    for (expert, slots) in routing.groups()?.into_iter().enumerate().filter(|(_, slots)| !slots.is_empty()) {
        let (matrix, own) = (matrices.get(expert)?.to_dtype(x.dtype())?, x.narrow(0, slots.start, slots.len())?);
        parts.push(own.matmul(&if map.inputs_first { matrix } else { matrix.t()? })?);
    }
    let found = if parts.is_empty() { x.zeros_like()?.reshape((0, map.outputs)) } else { Tensor::cat(&parts, 0) }?;
    narrow(&onto.map_or(Ok(found.clone()), |onto| wide(&onto)? + found)?, like)
}

pub(super) fn add_gradient(left: Routed, right: Routed, routing: &Routing, sum: &mut Sum) -> Result<()> {
    let (left, right) = (of_slots(left, routing)?, of_slots(right, routing)?);
    let of_expert = |slots: std::ops::Range<usize>| match slots.len() {
        0 => Tensor::zeros((left.dim(1)?, right.dim(1)?), left.dtype(), left.device()),
        count => left.narrow(0, slots.start, count)?.t()?.matmul(&right.narrow(0, slots.start, count)?),
    };
    sum.add(&Tensor::cat(&routing.groups()?.into_iter().map(of_expert).collect::<Result<Vec<_>>>()?, 0)?)
}
