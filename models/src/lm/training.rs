//! A language model as a pipeline sees it.

use candle_core::{Error, Result, Tensor, bail};
use candle_nn::VarBuilder;
use girandole_runtime::{Activations, Context, Layer, Loss, LossKind, Model, Pretrained, Role, Setting};

use super::LanguageModel;
use super::lora::is_adapters;
use super::quantized::module_of_words;
use crate::layers::CrossEntropy;

impl LanguageModel {
    /// Refuses a `VarBuilder` that would draw a pretrained layer at random. The caller may leave out some tensors on
    /// purpose, so any one will do. Asking may read it, so the smallest go first, after the final norm.
    fn check_values(&self, layer: usize, vb: &VarBuilder) -> Result<()> {
        self.check_trainable().map_err(Error::wrap)?;
        if !self.is_pretrained {
            return Ok(());
        }
        let own = self.tensors.0.iter().filter(|(name, spec)| spec.layers.contains(&layer) && !is_adapters(name));
        let mut own: Vec<_> = own.map(|(name, spec)| (spec.stand_in.elem_count(), name.as_str())).collect();
        own.sort_unstable();
        let final_norm = format!("{}.weight", self.decoder.family.final_norm);
        if !vb.contains_tensor(&final_norm) && !own.iter().any(|(_, name)| vb.contains_tensor(name)) {
            bail!(
                "the language model is pretrained, but {} would be drawn at random. A model around it must hand on \
                 Model::pretrained or initial_value, under the names that it builds the layers with. For random weights, \
                 use LanguageModel::open_config",
                prefixed(vb, own[0].1)
            );
        }
        Ok(())
    }

    fn settings(&self, vb: &VarBuilder) -> Vec<Setting> {
        let fixed = self.decoder.notes().into_iter().map(|(name, value)| Setting::fixed(prefixed(vb, name), value));
        let others = self.adapter_notes().into_iter().chain(self.text_notes());
        fixed.chain(others.map(|(name, value)| Setting::changeable(prefixed(vb, name), value))).collect()
    }
}

fn prefixed(vb: &VarBuilder, name: &str) -> String {
    vb.pp(name).prefix()
}

impl Model for LanguageModel {
    fn layer_count(&self) -> usize {
        self.decoder.blocks.len() + 2
    }

    fn build_layer(&self, index: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        self.check_values(index, &vb)?;
        self.decoder.layer(index, &vb, if index == 0 { self.settings(&vb) } else { Vec::new() })
    }

    fn part_count(&self, layer: usize) -> usize {
        if (1..=self.decoder.blocks.len()).contains(&layer) { 2 } else { 1 }
    }

    fn build_part(&self, layer: usize, part: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        if self.part_count(layer) == 1 {
            return self.build_layer(layer, vb);
        }
        self.check_values(layer, &vb)?;
        self.decoder.block(layer - 1, part..part + 1, &vb)
    }

    /// Of logits, or of the rows' losses that its last layer gives.
    fn loss(&self, output: &Activations, labels: &Activations, context: &Context) -> Result<Loss> {
        match &output[..] {
            [logits] => CrossEntropy::new().apply(logits, labels.single()?, context),
            _ => Loss::of_rows(output),
        }
    }

    fn loss_kind(&self) -> LossKind {
        LossKind::PlainSum
    }

    /// Three products for each weight, or two for a frozen one, and seven over attention's triangle of scores.
    fn unpadded_row_cost(&self, length: usize) -> Option<f64> {
        let scores = self.decoder.blocks.iter().filter(|block| block.delta_net.is_none()).map(|block| {
            let seen = block.attention.window.map_or(length, |window| length.min(2 * window));
            (block.attention.heads * block.attention.head_width) as f64 * seen as f64
        });
        let products = if self.adapter.is_some() { 2.0 } else { 3.0 };
        Some((2.0 * products * self.product_weights as f64 + 7.0 * scores.sum::<f64>()) * length as f64)
    }

    fn last_layer_has_loss(&self) -> bool {
        true
    }

    fn pretrained(&self) -> Option<&Pretrained> {
        self.weights.as_ref()
    }

    /// A name that is not its own, under any prefix, is trainable: that of a new head, say.
    fn role(&self, name: &str) -> Role {
        let mut ends = name.match_indices('.').map(|(at, _)| &name[at + 1..]).chain([name]);
        if ends.clone().filter_map(module_of_words).any(|module| self.decoder.packed.contains_key(module)) {
            return Role::Base;
        }
        let Some(own) = ends.find(|&end| self.tensors.0.contains_key(end)) else { return Role::Trainable };
        match self.adapter.as_ref().filter(|_| !is_adapters(own)).map(|adapter| adapter.whole.get(own)) {
            Some(None) if self.is_pretrained => Role::Base,
            Some(None) => Role::RandomBase,
            Some(Some(false)) => Role::Frozen,
            _ if self.is_frozen => Role::Frozen,
            _ => Role::Trainable,
        }
    }

    fn initial_value(&self, name: &str) -> Result<Option<Tensor>> {
        if let Some(words) = self.words(name).map_err(Error::wrap)? {
            return Ok(Some(words));
        }
        let stored = self.weights.as_ref().map_or(Ok(None), |weights| weights.read(name)).map_err(Error::wrap)?;
        stored.map_or_else(|| self.first_rows(name).map_err(Error::wrap), |value| Ok(Some(value)))
    }

    fn chance_loss(&self) -> Option<f64> {
        Some((self.vocabulary() as f64).ln())
    }

    fn describe(&self) -> String {
        format!("of the commit {:?}, pretrained: {}, {:?}", self.commit, self.is_pretrained, self.decoder)
    }
}
