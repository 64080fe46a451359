//! What a checkpoint holds of a model beside its weights, and how it is told from another's.

use girandole_runtime::{Checkpoint, Model};

use super::{LanguageModel, quantized};
use crate::{Error, Result};

const VOCABULARY: &str = "tokenizer_vocabulary";
const TEMPLATE: &str = "tokenizer_template";
/// The text of a template that is in no folder of the model.
const GIVEN_TEMPLATE: &str = "chat_template";
const TAUGHT: &str = "end_tokens";

/// What users call the setting that a note holds.
fn in_words(note: &str) -> &str {
    match note {
        "attention_heads" => "the number of attention heads",
        "norm_epsilon" => "the epsilon of the norms",
        "activation" => "the activation function",
        "slowest_rotary_frequency" => "the slowest rotary frequency, which rope_theta and rope_scaling set,",
        "sliding_window" => "the sliding window",
        "adapter_scale" => "the adapter's alpha over its rank",
        "experts_per_token" => "the number of experts that a token takes",
        other => other,
    }
}

impl LanguageModel {
    /// Gives it what a checkpoint's run added to its model: a [chat template](Self::chat_template), what it
    /// [learned to stop](Self::learn_to_stop) with, and a base [in 4 bits](Self::quantize_nf4).
    pub fn as_trained(mut self, checkpoint: &Checkpoint) -> Result<Self> {
        self.has_mxfp4 &= checkpoint.note(quantized::NOTE).is_some();
        let taught: Vec<u32> =
            checkpoint.note(TAUGHT).and_then(|list| serde_json::from_str(list).ok()).unwrap_or_default();
        let model = self.stop_at(taught).with_rows_of(checkpoint)?;
        let model = if checkpoint.note(quantized::NOTE).is_some() { model.quantize_nf4() } else { model };
        match checkpoint.note(GIVEN_TEMPLATE).filter(|_| model.given_template.is_none()) {
            Some(source) => model.chat_template(source),
            None => Ok(model),
        }
    }

    /// Refuses the checkpoint of another model, or of another tokenizer, before a job is started on it.
    pub fn check_checkpoint(&self, checkpoint: &Checkpoint) -> Result<()> {
        self.check_adapter_of(checkpoint)?;
        let saved = self.shapes().into_iter().filter(|(name, _)| !self.role(name).is_base());
        checkpoint.check_shapes(&saved.collect())?;
        let refusal = |reason: String| Err(Error::file(checkpoint.path(), reason));
        if self.is_quantized() && checkpoint.note(quantized::NOTE).is_none() {
            return refusal("it was trained on plain weights, and this model's are in 4 bits".into());
        }
        for (note, own) in self.decoder.notes() {
            if let Some(saved) = checkpoint.note(note).filter(|&saved| saved != own) {
                return refusal(format!("{} was {saved} in training, but is {own} in this model", in_words(note)));
            }
        }
        let own = self.text_notes();
        for (note, what) in [(VOCABULARY, "tokenizer"), (TEMPLATE, "chat template")] {
            let own = own.iter().find(|(name, _)| *name == note).map(|(_, value)| value.as_str());
            if checkpoint.note(note).is_some_and(|saved| Some(saved) != own) {
                return refusal(format!("it was trained with another {what} than this model has"));
            }
        }
        Ok(())
    }

    /// A hash of some starting values of the weights that training changes. A checkpoint tells an adapter's base by itself.
    pub(crate) fn starting_fingerprint(&self) -> Result<u64> {
        let is_read = |(name, shape): &(String, Vec<usize>)| {
            !self.role(name).is_base() && shape.iter().product::<usize>() <= 1 << 26
        };
        let (names, mut key) =
            (Vec::from_iter(self.shapes().into_iter().filter(is_read)), girandole_runtime::Key::new(0));
        // An odd step meets every kind of tensor of the blocks.
        for (name, _) in names.iter().step_by((names.len() / 16) | 1) {
            let Some(value) = self.weights.as_ref().map_or(Ok(None), |weights| weights.read(name))? else { continue };
            let first = || {
                value
                    .flatten_all()?
                    .narrow(0, 0, value.elem_count().min(1 << 16))?
                    .to_dtype(candle_core::DType::F32)?
                    .to_vec1::<f32>()
            };
            key = first()
                .map_err(girandole_runtime::Error::from)?
                .iter()
                .fold(key, |key, value| key.with(value.to_bits().into()));
        }
        Ok(key.bits())
    }

    /// What a checkpoint holds of how text is read and ended. A folder that lacks its tokenizer may still get it.
    pub(super) fn text_notes(&self) -> Vec<(&'static str, String)> {
        let vocabulary = self.tokenizer.vocabulary_checksum().filter(|_| !self.lacks_tokenizer());
        let checksums = [(VOCABULARY, vocabulary), (TEMPLATE, self.tokenizer.template_checksum())];
        let checksums = checksums.map(|(note, checksum)| (note, checksum.map(|checksum| checksum.to_string())));
        let taught = (!self.taught.is_empty()).then(|| format!("{:?}", self.taught));
        let all = checksums.into_iter().chain([(GIVEN_TEMPLATE, self.given_template.clone()), (TAUGHT, taught)]);
        all.filter_map(|(note, value)| Some((note, value?))).collect()
    }
}
