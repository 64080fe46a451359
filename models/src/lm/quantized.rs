//! A frozen base whose blocks hold their matrices in 4 bits.
//!
//! The model's own lists of tensors still have the plain matrices. Only layers ask for words in their place.

use std::collections::BTreeMap;

use candle_core::{DType, Tensor};
use candle_nn::Init;
use girandole_kernels::{Buffer, COMPOSED, Key, Packed};
use girandole_runtime::Pretrained;

use super::{LanguageModel, bitsandbytes};
use crate::{Error, Result};

/// What a module calls the tensor that holds its weight in 4 bits.
pub(super) const WORDS: &str = "weight.nf4";
/// The checkpoint's note that tells of such a base.
pub(super) const NOTE: &str = "quantization";

/// The module whose words a tensor is.
pub(super) fn module_of_words(tensor: &str) -> Option<&str> {
    tensor.strip_suffix(WORDS)?.strip_suffix('.')
}

impl LanguageModel {
    /// Holds the matrices of its blocks in 4 bits, as bitsandbytes' NF4 with nested scales. Each rank quantises its own as
    /// it loads them. It can then train [an adapter](Self::lora), or be [frozen](Self::frozen).
    ///
    /// A folder that bitsandbytes saved is so already, and stays as it is.
    #[must_use]
    pub fn quantize_nf4(mut self) -> Self {
        if !self.is_quantized() {
            self.set_packed(self.decoder.linear_modules().map(|module| (module.name, true)).collect());
        }
        self
    }

    /// Whether any of its weights are in 4 bits.
    pub fn is_quantized(&self) -> bool {
        !self.decoder.packed.is_empty()
    }

    /// Refuses to train a model in 4 bits that has no adapter.
    pub fn check_trainable(&self) -> Result<()> {
        if self.is_quantized() && self.adapter.is_none() && !self.is_frozen {
            let reason = "weights in 4 bits cannot be trained, only an adapter on them: add --lora-rank or --adapter";
            return Err(Error::Invalid(reason.into()));
        }
        Ok(())
    }

    /// Takes the files' tensors of these modules out of those that layers get as they are.
    pub(super) fn set_packed(&mut self, modules: BTreeMap<String, bool>) {
        self.packed_weights = self.weights.clone().filter(|_| self.is_pretrained && !modules.is_empty());
        let tensors = modules.keys().flat_map(|module| bitsandbytes::tensors(module));
        self.weights = self.weights.take().map(|weights| weights.without(tensors));
        self.decoder.packed = modules;
    }

    /// Refuses files whose tensors in 4 bits are not the config's.
    pub(super) fn check_packed(&self, weights: &Pretrained) -> Result<()> {
        let mut forms = self.decoder.packed.keys().filter_map(|module| Some((module, self.packed_form(module)?)));
        forms.try_for_each(|(module, packed)| bitsandbytes::Stored::open(weights, module, packed).map(drop))
    }

    fn packed_form(&self, module: &str) -> Option<Packed> {
        let is_nested = *self.decoder.packed.get(module)?;
        let (first, second) = self.tensors.0[&format!("{module}.weight")].stand_in.dims2().ok()?;
        let (rows, width) = if self.decoder.family.inputs_first { (second, first) } else { (first, second) };
        Some(Packed { rows, width, is_nested })
    }

    /// The value of a tensor that is a module's words. With no files it is drawn from its name alone.
    pub(super) fn words(&self, tensor: &str) -> Result<Option<Tensor>> {
        let Some((module, packed)) = module_of_words(tensor).and_then(|own| Some((own, self.packed_form(own)?))) else {
            return Ok(None);
        };
        let name = format!("{module}.weight");
        let Some(weights) = &self.packed_weights else {
            let Init::Randn { stdev, .. } = self.tensors.0[&name].init else {
                unreachable!("matrices start as normal")
            };
            return Ok(Some(packed.draw(Key::new(0).with_text(&name), stdev)?));
        };
        if let Some(stored) = bitsandbytes::Stored::open(weights, module, packed)? {
            return stored.words().map(Some);
        }
        let (file, stored) = weights.place(&name).expect("the files were checked");
        let words = packed.quantize(&self.turned(file.read(stored)?)?);
        words.map(Some).map_err(|error| Error::file(file.path(), format!("{name} cannot be quantised: {error}")))
    }

    /// A matrix as layers compute with it, if it is in 4 bits. `read` gives the words of this name.
    pub(super) fn decoded(
        &self,
        name: &str,
        read: impl FnOnce(&str) -> girandole_runtime::Result<Tensor>,
    ) -> girandole_runtime::Result<Option<Tensor>> {
        let Some((module, packed)) = name.strip_suffix(".weight").and_then(|own| Some((own, self.packed_form(own)?)))
        else {
            return Ok(None);
        };
        let matrix = COMPOSED.decode(&Buffer::of(&read(&format!("{module}.{WORDS}"))?)?, &packed, DType::F32)?;
        Ok(Some(self.turned(matrix.into_tensor((packed.rows, packed.width))?)?))
    }

    /// Between the family's layout of a matrix and that of its words, which is `[outputs, inputs]`.
    fn turned(&self, matrix: Tensor) -> candle_core::Result<Tensor> {
        if self.decoder.family.inputs_first { matrix.t()?.contiguous() } else { Ok(matrix) }
    }
}
