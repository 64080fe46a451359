//! Reads the experts of gpt-oss as they are published: blocks of 32 codes, each with a power of two.

use candle_core::{DType, Tensor};
use girandole_kernels::{Buffer, COMPOSED, Packed};
use girandole_runtime::Pretrained;

use super::Shapes;
use super::decoder::{Decoder, Packing};
use crate::{Error, Result};

/// The `quant_method` of their configs.
pub(super) const METHOD: &str = "mxfp4";

/// From a map's blocks and scales.
pub(super) fn words(parts: &[Tensor], packed: Packed) -> candle_core::Result<Tensor> {
    packed.pack_mxfp4(parts[0].flatten_all()?.to_vec1()?, parts[1].flatten_all()?.to_vec1()?)
}

/// Gives each experts' map that the files have in MXFP4 its own name, under which it is read decoded. Also tells whether
/// there are any. They must then be all.
pub(super) fn decoding(mut weights: Pretrained, decoder: &Decoder, shapes: &Shapes) -> Result<(Pretrained, bool)> {
    let modules: Vec<_> =
        decoder.expert_modules().map(|own| own.name).filter(|_| decoder.family.experts.inputs_first).collect();
    if !modules.iter().any(|name| weights.contains(&format!("{name}_blocks"))) {
        return Ok((weights, false));
    }
    for name in modules {
        let (&[experts, inputs, outputs], block) = (&shapes[&name][..], Packed::MXFP4_BLOCK) else {
            unreachable!("it is grouped")
        };
        let (parts, wanted) =
            (["_blocks", "_scales"].map(|end| format!("{name}{end}")), [experts, outputs, inputs / block, block / 2]);
        for (part, wanted) in parts.iter().zip([&wanted[..], &wanted[..3]]) {
            let missing = || Error::Invalid(format!("some experts are in MXFP4, but the weights have no {part}"));
            let (file, stored) = weights.place(part).ok_or_else(missing)?;
            let (dtype, shape) = file.form(stored)?;
            if (dtype, shape) != (DType::U8, wanted) || !inputs.is_multiple_of(block) {
                let reason = format!(
                    "{stored} is {dtype:?} of {shape:?}, but config.json makes it U8 of {wanted:?}, for {inputs} inputs"
                );
                return Err(Error::file(file.path(), reason));
            }
        }
        let packed = Packing::Mxfp4.form(experts * outputs, inputs);
        let decode = move |parts: Vec<Tensor>| {
            let matrices = COMPOSED.decode(&Buffer::of(&words(&parts, packed)?)?, &packed, DType::BF16)?;
            matrices.into_tensor((experts, outputs, inputs))?.t()?.contiguous()
        };
        weights = weights.combine((&name, &shapes[&name]), &parts, decode)?;
    }
    Ok((weights, true))
}
