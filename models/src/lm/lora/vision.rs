//! Adapters of a model with vision, whose targets may reach its other layers too.

use candle_core::DType;
use girandole_runtime::Pretrained;

use crate::lm::decoder::Decoder;
use crate::{Error, Result};

/// PEFT's `exclude_modules` for all but the text model.
pub(super) const OTHER_MODULES: &str = r"(.*\.)?(vision_tower|multi_modal_projector|visual|mtp)\..*";

/// Leaves out the adapters of those layers, which training on text leaves with a `B` of zeros. Any other would be lost.
pub(super) fn without_idle_adapters(given: Pretrained, decoder: &Decoder) -> Result<Pretrained> {
    let others = given.clone().only(decoder.family.carried).without(["*.lora_A.weight"]);
    for (name, (file, stored)) in others.names().filter_map(|name| Some((name, others.place(name)?))) {
        let size = file.read(stored)?.to_dtype(DType::F32)?.abs()?.sum_all()?.to_scalar::<f32>()?;
        if size != 0.0 || !name.ends_with(".lora_B.weight") {
            let reason = format!("it has trained {stored}, which is not of the text model: merge it with PEFT first");
            return Err(Error::file(file.path(), reason));
        }
    }
    Ok(given.without(decoder.family.carried))
}
