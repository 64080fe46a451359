//! A frozen base whose blocks hold their matrices in 4 bits.
//!
//! The model's own lists of tensors still have the plain matrices. Only layers ask for words in their place.

use std::collections::BTreeMap;

use candle_core::{DType, Tensor};
use candle_nn::Init;
use girandole_kernels::{Buffer, COMPOSED, Key, Packed};
use girandole_runtime::Pretrained;

use super::decoder::{Packing, module_of, weight_of};
use super::{LanguageModel, bitsandbytes, mxfp4};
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
    /// A folder that bitsandbytes saved, or whose experts are in MXFP4, is in 4 bits already, and stays as it is.
    #[must_use]
    pub fn quantize_nf4(mut self) -> Self {
        self.keep_mxfp4();
        if !self.is_quantized() {
            let modules = self.decoder.linear_modules().chain(self.decoder.expert_modules());
            self.set_packed(modules.map(|module| (module.name, Packing::Nf4 { is_nested: true })).collect());
        }
        self
    }

    /// Experts that are published in MXFP4 are decoded for training, and stay as they are once they are not trained.
    pub(super) fn keep_mxfp4(&mut self) {
        if std::mem::take(&mut self.has_mxfp4) {
            self.set_packed(self.decoder.expert_modules().map(|module| (module.name, Packing::Mxfp4)).collect());
        }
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
    pub(super) fn set_packed(&mut self, modules: BTreeMap<String, Packing>) {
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
        let (packing, shape) = (self.decoder.packed.get(module)?, self.shape_of_words(module));
        Some(packing.form(shape[..shape.len() - 1].iter().product(), shape[shape.len() - 1]))
    }

    /// The shape of a module's weight with its inputs last.
    fn shape_of_words(&self, module: &str) -> Vec<usize> {
        let mut shape = self.tensors.0[&weight_of(module)].stand_in.dims().to_vec();
        if let (true, [.., inputs, outputs]) = (self.decoder.is_inputs_first(module), &mut shape[..]) {
            std::mem::swap(inputs, outputs);
        }
        shape
    }

    /// The value of a tensor that is a module's words. With no files it is drawn from its name alone.
    pub(super) fn words(&self, tensor: &str) -> Result<Option<Tensor>> {
        let Some((module, packed)) = module_of_words(tensor).and_then(|own| Some((own, self.packed_form(own)?))) else {
            return Ok(None);
        };
        let name = weight_of(module);
        let Some(weights) = &self.packed_weights else {
            let Init::Randn { stdev, .. } = self.tensors.0[&name].init else {
                unreachable!("matrices start as normal")
            };
            return Ok(Some(packed.draw(Key::new(0).with_text(&name), stdev)?));
        };
        if let Some(stored) = bitsandbytes::Stored::open(weights, module, packed)? {
            return stored.words().map(Some);
        }
        if self.decoder.packed[module] == Packing::Mxfp4 {
            let parts = weights.parts(&name).map(|(file, stored)| file.read(stored));
            return Ok(Some(mxfp4::words(&parts.collect::<Result<Vec<_>, _>>()?, packed)?));
        }
        let ((file, _), plain) = weights.parts(&name).next().zip(weights.read(&name)?).expect("the files were checked");
        let words = packed.quantize(&self.turned(module, plain)?);
        words.map(Some).map_err(|error| Error::file(file.path(), format!("{name} cannot be quantised: {error}")))
    }

    /// A matrix as layers compute with it, if it is in 4 bits. `read` gives the words of this name.
    pub(super) fn decoded(
        &self,
        name: &str,
        read: impl FnOnce(&str) -> girandole_runtime::Result<Tensor>,
    ) -> girandole_runtime::Result<Option<Tensor>> {
        let module = module_of(name);
        let Some(packed) = self.packed_form(module) else { return Ok(None) };
        let matrix = COMPOSED.decode(&Buffer::of(&read(&format!("{module}.{WORDS}"))?)?, &packed, DType::F32)?;
        Ok(Some(self.turned(module, matrix.into_tensor(self.shape_of_words(module))?)?))
    }

    /// Between the family's layout of a matrix and that of its words, which is `[outputs, inputs]`.
    fn turned(&self, module: &str, matrix: Tensor) -> candle_core::Result<Tensor> {
        if self.decoder.is_inputs_first(module) { matrix.t()?.contiguous() } else { Ok(matrix) }
    }
}
