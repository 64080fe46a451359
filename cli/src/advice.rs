//! The flags that change a job so that it fits its `--memory`. The planner has tried depths and lengths itself.

use std::path::Path;

use candle_core::DType;
use girandole_models::{LanguageModel, Lora};
use girandole_runtime::{Choices, fits_budget};

/// A sentence on a line of its own, or nothing if no such flag helps. The arguments are those of `preview`, and `name`
/// is the value of `--model`.
pub fn other_flags(
    (model, name): (&LanguageModel, Option<&Path>),
    choices: &Choices,
    (depth, is_gpu): (usize, bool),
    batch: (usize, usize),
) -> String {
    let fits = |model: &LanguageModel, change: &dyn Fn(&mut Choices)| {
        let mut changed = choices.clone();
        change(&mut changed);
        fits_budget(model, &changed, (depth, is_gpu), batch)
    };
    let (is_wide, narrow) = (choices.dtype != DType::BF16, |choices: &mut Choices| choices.dtype = DType::BF16);
    let (mut ways, open) = (Vec::new(), || LanguageModel::open_config(name?).ok());
    let fits_in_4_bits = |rank| {
        open().and_then(|own| own.lora(Lora::new(rank)).ok()).is_some_and(|own| fits(&own.quantize_nf4(), &|_| ()))
    };
    ways.extend((is_wide && fits(model, &narrow)).then_some("--dtype bf16"));
    if model.adapter_parameter_count().is_none() {
        let divide =
            |choices: &mut Choices| (choices.replicas, choices.share_optimizer) = (choices.replicas.max(2), true);
        match (choices.replicas, choices.share_optimizer) {
            (1, _) => ways.extend(fits(model, &divide).then_some("--replicas 2, on twice the devices")),
            (_, false) => ways.extend(fits(model, &divide).then_some("no --whole-optimizer")),
            _ => {}
        }
        match open().and_then(|own| own.lora(Lora::new(8)).ok()) {
            Some(adapted) if fits(&adapted, &|_| ()) => ways.push("--lora-rank 8"),
            Some(adapted) if is_wide && fits(&adapted, &narrow) => ways.push("--lora-rank 8 --dtype bf16"),
            _ => ways.extend(fits_in_4_bits(8).then_some("--lora-rank 8 --quantize nf4, which changes results")),
        }
    }
    if let Some(rank) = model.adapter_config().filter(|_| !model.is_quantized()).and_then(|own| own.get("r")?.as_u64())
    {
        ways.extend(fits_in_4_bits(rank as usize).then_some("--quantize nf4, which changes results"));
    }
    if ways.is_empty() { String::new() } else { format!(".\nIt would also fit with {}", ways.join(", or with ")) }
}
