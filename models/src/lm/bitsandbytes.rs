//! Reads the configs and the tensors of folders that bitsandbytes saved in NF4.

use std::collections::BTreeMap;

use candle_core::{DType, Tensor};
use girandole_kernels::{Packed, Scales};
use girandole_runtime::Pretrained;
use serde::Deserialize;
use serde_json::{Value, json};

use super::config::Config;
use super::decoder::{Decoder, Packing, weight_of};
use super::mxfp4;
use crate::{Error, Result};

pub(super) const KEY: &str = "quantization_config";
/// What follows a weight's name in that of its [`State`].
const STATE: &str = ".quant_state.bitsandbytes__nf4";
/// The same for its other tensors. The last two are there if its scales are nested.
const PARTS: [&str; 5] = ["", ".quant_map", ".absmax", ".nested_quant_map", ".nested_absmax"];

/// A tensor of bytes holds it as JSON.
#[derive(Deserialize)]
struct State {
    blocksize: usize,
    dtype: String,
    shape: Vec<usize>,
    nested_blocksize: Option<usize>,
    nested_offset: Option<f64>,
}

/// The modules that a config says are in 4 bits. Other quantisations than NF4, and MXFP4 in gpt-oss, are refused.
pub(super) fn modules_of_config(config: &Config, decoder: &Decoder) -> Result<BTreeMap<String, Packing>> {
    let Some(settings) = config.section(KEY)? else { return Ok(BTreeMap::new()) };
    let given = |key: &str, default: Value| settings.find(&[key]).map_or(default, |(_, value)| value.clone());
    let [four, eight] = ["load_in_4bit", "load_in_8bit"].map(|key| given(key, json!(false)) == true);
    let method = given("quant_method", json!(if four || eight { "bitsandbytes" } else { "none that is named" }));
    if method == mxfp4::METHOD && decoder.family.experts.inputs_first {
        return Ok(decoder.expert_modules().map(|module| (module.name, Packing::Mxfp4)).collect());
    }
    let other = match given("bnb_4bit_quant_type", json!("fp4")) {
        _ if method != "bitsandbytes" => Some(format!("the quant_method {method}")),
        _ if !four => Some("bitsandbytes in 8 bits".into()),
        kind => (kind != "nf4").then(|| format!("bitsandbytes with the bnb_4bit_quant_type {kind}")),
    };
    if let Some(other) = other {
        let advice = "Only bitsandbytes' nf4 and gpt-oss's mxfp4 are: take such a folder, or the plain weights with --quantize nf4";
        return Err(config.error(format!("its {KEY} asks for {other}, which is not implemented. {advice}")));
    }
    let (skipped, is_nested) =
        (given("llm_int8_skip_modules", json!([])), settings.flag("bnb_4bit_use_double_quant", false)?);
    let skipped = || skipped.as_array().into_iter().flatten().filter_map(Value::as_str);
    let is_packed = |module: &String| !skipped().any(|part| format!(".{module}.").contains(&format!(".{part}.")));
    Ok(decoder
        .linear_modules()
        .map(|module| module.name)
        .filter(is_packed)
        .map(|name| (name, Packing::Nf4 { is_nested }))
        .collect())
}

/// The same by the files, which decide if there are any.
pub(super) fn modules_of_files(weights: &Pretrained, decoder: &Decoder) -> Result<BTreeMap<String, Packing>> {
    let has = |module: &str, end: &str| weights.place(&format!("{module}.weight{end}"));
    if let Some((file, _)) = has(decoder.table_modules()[1], STATE) {
        return Err(Error::file(
            file.path(),
            "its head is in 4 bits, which is not implemented: only the blocks may be",
        ));
    }
    let packed = decoder.linear_modules().map(|module| module.name).filter(|module| has(module, STATE).is_some());
    Ok(packed.map(|module| (module.clone(), Packing::Nf4 { is_nested: has(&module, PARTS[4]).is_some() })).collect())
}

/// The names of all the tensors that may stand for a module's weight.
pub(super) fn tensors(module: &str) -> impl Iterator<Item = String> {
    PARTS.into_iter().chain([STATE]).map(move |end| weight_of(module) + end)
}

/// The weight of a module, in the files of a folder.
pub(super) struct Stored<'a> {
    weights: &'a Pretrained,
    name: String,
    packed: Packed,
    state: State,
}

impl<'a> Stored<'a> {
    /// `None` if the files do not have it in 4 bits. It is refused unless it has the form `packed`.
    pub fn open(weights: &'a Pretrained, module: &str, packed: Packed) -> Result<Option<Self>> {
        let name = format!("{module}.weight");
        let Some((file, stored)) = weights.place(&format!("{name}{STATE}")) else { return Ok(None) };
        let refuse = |reason: String| Error::file(file.path(), format!("{name} {reason}"));
        let state: State = serde_json::from_slice(&file.bytes(stored)?)
            .map_err(|error| refuse(format!("has a quant_state that cannot be read: {error}")))?;
        let (shape, sizes) = ([packed.rows, packed.width], (packed.block, packed.is_nested.then_some(Packed::GROUP)));
        let mut parts = PARTS[..if packed.is_nested { 5 } else { 3 }].iter().map(|end| format!("{name}{end}"));
        match parts.find(|part| weights.place(part).is_none()) {
            Some(missing) => Err(refuse(format!("is in 4 bits, but there is no {missing}"))),
            None if state.shape != shape => {
                Err(refuse(format!("is {:?}, but config.json makes it {shape:?}", state.shape)))
            }
            None if (state.blocksize, state.nested_blocksize) != sizes
                || state.nested_offset.is_some() != packed.is_nested =>
            {
                Err(refuse(format!("has a blocksize of {} or nested scales that are not implemented", state.blocksize)))
            }
            None => Ok(Some(Self { weights, name, packed, state })),
        }
    }

    pub fn words(&self) -> Result<Tensor> {
        let place =
            |part: usize| self.weights.place(&format!("{}{}", self.name, PARTS[part])).expect("it was looked for");
        // Under bnb_4bit_quant_storage, the codes' bytes may be labelled as floats.
        let bytes = |part| place(part).0.bytes(place(part).1);
        let floats = |part| Ok::<_, Error>(place(part).0.read(place(part).1)?.to_dtype(DType::F32)?.to_vec1::<f32>()?);
        let scales = match self.state.nested_offset {
            Some(offset) => {
                Scales::Nested { bytes: bytes(2)?, values: floats(3)?, groups: floats(4)?, offset: offset as f32 }
            }
            None => Scales::Plain(floats(2)?),
        };
        let stored = match self.state.dtype.as_str() {
            "bfloat16" => DType::BF16,
            "float16" => DType::F16,
            _ => DType::F32,
        };
        let words = self.packed.pack(&bytes(0)?, &floats(1)?, &scales, stored);
        words.map_err(|error| Error::file(place(0).0.path(), format!("{}: {error}", self.name)))
    }
}
