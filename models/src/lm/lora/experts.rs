//! Adapters of experts, which PEFT knows as `target_parameters`.
//!
//! It wraps the experts' module once for each map that it adapts, so the first of two is one level down. Its `B` is
//! `[outputs, rank * experts]`, and ours `[experts, outputs, rank]`.

use candle_core::Tensor;
use girandole_runtime::Pretrained;

use super::peft::ends_in;
use super::short_name;
use crate::lm::decoder::{Decoder, EXPERT_MAPS, is_of_experts};
use crate::lm::{Shapes, weights};
use crate::{Error, Result};

const UP: &str = ".lora_B.weight";

/// PEFT's name for a tensor of an experts' adapter, with no prefix.
pub(super) fn stored_name(name: &str, decoder: &Decoder) -> Option<String> {
    let (module, factor) = name.split_at(name.rfind(".lora_")?);
    let (experts, _) = module.rsplit_once('.').filter(|_| is_of_experts(module))?;
    let last = format!("{experts}.{}", short_name(EXPERT_MAPS[1]));
    let level = if module != last && decoder.adapters.contains_key(&last) { ".base_layer" } else { "" };
    Some(format!("{experts}{level}{factor}"))
}

/// The shape in which PEFT holds a tensor of ours.
pub(super) fn stored_shape(name: &str, shape: Vec<usize>) -> Vec<usize> {
    match shape[..] {
        [experts, outputs, rank] if name.ends_with(UP) => vec![outputs, rank * experts],
        _ => shape,
    }
}

/// Its values there.
pub(super) fn stored(name: &str, value: Tensor) -> candle_core::Result<Tensor> {
    if value.rank() == 3 && name.ends_with(UP) {
        value.permute((1, 2, 0))?.contiguous()?.flatten_from(1)
    } else {
        Ok(value)
    }
}

/// Turns a file's tensors, which have our names, into those with our `shapes`.
pub(super) fn in_own_shapes(mut given: Pretrained, shapes: &Shapes) -> Result<Pretrained> {
    for (name, shape) in shapes.iter().filter(|(name, _)| name.ends_with(UP)) {
        let [experts, outputs, rank] = shape[..] else { continue };
        weights::check_one(&given, name, &[outputs, rank * experts], super::CONFIG)?;
        let turn =
            move |parts: Vec<Tensor>| parts[0].reshape((outputs, rank, experts))?.permute((2, 0, 1))?.contiguous();
        given = given.combine((name, shape), std::slice::from_ref(name), turn)?;
    }
    Ok(given)
}

/// A new adapter's `target_modules` and `target_parameters`, for the ends of names that a user gives.
///
/// PEFT takes a bare `up_proj` of a model with experts for theirs too, at twice the rank, so those names are made longer.
pub(super) fn split_targets(targets: Vec<String>, decoder: &Decoder) -> Result<[Vec<String>; 2]> {
    if decoder.mixtures().next().is_none() {
        return Ok([targets, Vec::new()]);
    }
    let (mut modules, mut parameters, mut halves) = (Vec::new(), Vec::new(), [false; 2]);
    for target in &targets {
        let (short, start) = (short_name(target), &target[..target.len() - short_name(target).len()]);
        let map = [["gate_proj", "w1"], ["up_proj", "w3"], ["down_proj", "w2"]]
            .iter()
            .position(|names| names.contains(&short));
        let fused = map.map_or(target.clone(), |map| format!("{start}{}", short_name(EXPERT_MAPS[map / 2])));
        let of_experts = decoder.expert_modules().any(|module| ends_in(&module.name, &fused));
        if of_experts {
            parameters.push(if start.is_empty() { format!("mlp.experts.{fused}") } else { fused });
            map.and_then(|map| halves.get_mut(map)).into_iter().for_each(|half| *half = true);
        }
        if decoder.router_modules().any(|module| ends_in(&module.name, target)) {
            parameters.push(format!("{target}.weight"));
        } else if of_experts {
            let linear = decoder.linear_modules().map(|module| module.name).filter(|name| ends_in(name, target));
            modules.extend(linear.map(|name| format!("{}.{short}", short_name(&name[..name.len() - short.len() - 1]))));
        } else {
            modules.push(target.clone());
        }
    }
    if halves[0] != halves[1] {
        return Err(Error::Invalid("the experts' gate_proj and up_proj are one matrix: adapt both, or neither".into()));
    }
    Ok([modules, parameters].map(|names| std::collections::BTreeSet::from_iter(names).into_iter().collect()))
}
