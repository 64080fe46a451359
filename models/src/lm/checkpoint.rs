//! Tells a checkpoint of this model from another's.

use girandole_runtime::{Checkpoint, Model};

use super::LanguageModel;
use crate::{Error, Result};

const VOCABULARY: &str = "tokenizer_vocabulary";
const TEMPLATE: &str = "tokenizer_template";

/// What users call the setting that a note holds.
fn in_words(note: &str) -> &str {
    match note {
        "attention_heads" => "the number of attention heads",
        "norm_epsilon" => "the epsilon of the norms",
        "activation" => "the activation function",
        "slowest_rotary_frequency" => "the slowest rotary frequency, which rope_theta and rope_scaling set,",
        "sliding_window" => "the sliding window",
        "adapter_scale" => "the adapter's alpha over its rank",
        other => other,
    }
}

impl LanguageModel {
    /// Refuses the checkpoint of another model, or of another tokenizer, before a job is started on it.
    pub fn check_checkpoint(&self, checkpoint: &Checkpoint) -> Result<()> {
        self.check_adapter_of(checkpoint)?;
        let saved = self.shapes().into_iter().filter(|(name, _)| !self.role(name).is_base());
        checkpoint.check_shapes(&saved.collect())?;
        let refusal = |reason: String| Err(Error::file(checkpoint.path(), reason));
        for (note, own) in self.decoder.notes() {
            if let Some(saved) = checkpoint.note(note).filter(|&saved| saved != own) {
                return refusal(format!("{} was {saved} in training, but is {own} in this model", in_words(note)));
            }
        }
        let own = self.tokenizer_notes();
        for (note, what) in [(VOCABULARY, "tokenizer"), (TEMPLATE, "chat template")] {
            let own = own.iter().find(|(name, _)| *name == note).map(|(_, value)| value.as_str());
            if checkpoint.note(note).is_some_and(|saved| Some(saved) != own) {
                return refusal(format!("it was trained with another {what} than this model has"));
            }
        }
        Ok(())
    }

    /// What a checkpoint holds of the tokenizer. A folder that lacks its own may still get it.
    pub(super) fn tokenizer_notes(&self) -> Vec<(&'static str, String)> {
        let vocabulary = self.tokenizer.vocabulary_checksum().filter(|_| !self.lacks_tokenizer());
        let checksums = [(VOCABULARY, vocabulary), (TEMPLATE, self.tokenizer.template_checksum())];
        checksums.into_iter().filter_map(|(note, checksum)| Some((note, checksum?.to_string()))).collect()
    }
}
