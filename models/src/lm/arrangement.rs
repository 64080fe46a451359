//! How a folder's files name and divide the tensors, which exports keep.
//!
//! The model's own names are those of transformers' text model in memory, where all experts of a map are one tensor.

use candle_core::Tensor;
use girandole_runtime::{Export, Pretrained};

use super::decoder::{Decoder, EXPERT_MAPS};
use super::{HEAD, Shapes, weights};
use crate::{Error, Result};

/// What the files of a model with vision may have in place of `model.`, and of the head's name.
const TEXT_NAMES: [(&str, &str); 3] = [
    ("model.language_model.", HEAD),
    ("language_model.model.", "language_model.lm_head.weight"),
    ("language_model.", "language_model.lm_head.weight"),
];

/// The model's name for a tensor or a module of its text model within one with vision.
pub(super) fn text_name(stored: &str) -> String {
    let own = |(prefix, head): (&str, &str)| match stored == head {
        true => Some(HEAD.into()),
        false => stored.strip_prefix(prefix).map(|rest| format!("model.{rest}")),
    };
    TEXT_NAMES.into_iter().find_map(own).unwrap_or(stored.into())
}

/// The reverse, as transformers has it in memory.
pub(super) fn name_with_vision(name: &str) -> String {
    name.strip_prefix("model.").map_or(name.into(), |rest| format!("{}{rest}", TEXT_NAMES[0].0))
}

#[derive(Default)]
pub(super) struct Arrangement {
    /// One of [`TEXT_NAMES`].
    text_names: Option<(&'static str, &'static str)>,
    /// Whether the files have one tensor for all experts of a map, though the family's may have them apart.
    is_fused: bool,
    /// The tensors that are not the text model's.
    pub carried: Pretrained,
}

/// The tensors of each expert that an experts' map is made of, in their order and with their shapes.
fn pieces(decoder: &Decoder, name: &str, shape: &[usize]) -> Option<Vec<(String, Vec<usize>)>> {
    let ((mlp, maps), &[experts, rows, width]) = (decoder.family.experts.apart?, shape) else { return None };
    let (block, maps) = match EXPERT_MAPS.map(|map| name.strip_suffix(map)) {
        [Some(block), _] => (block, &maps[..2]),
        [_, block] => (block?, &maps[2..]),
    };
    let piece = |expert, map| (format!("{block}{mlp}.experts.{expert}.{map}.weight"), vec![rows / maps.len(), width]);
    Some((0..experts).flat_map(|expert| maps.iter().map(move |map| piece(expert, map))).collect())
}

impl Arrangement {
    /// Also returns the text model's tensors under its own names. It has these `shapes`.
    pub fn read(files: Pretrained, decoder: &Decoder, shapes: &Shapes) -> Result<(Self, Pretrained)> {
        let (carried, mut text) = (files.clone().only(decoder.family.carried), files.without(decoder.family.carried));
        let mut own = Self { carried, ..Self::default() };
        if !decoder.family.carried.is_empty() {
            own.text_names =
                TEXT_NAMES.into_iter().find(|(prefix, _)| text.names().any(|name| name.starts_with(prefix)));
            text = text.rename(text_name)?;
        }
        // A base model's file leaves out the prefix that its language model adds.
        let prefix = decoder.family.token_table.split_inclusive('.').next().unwrap_or_default();
        text = text
            .rename(|name| format!("{}{name}", if name == HEAD || name.starts_with(prefix) { "" } else { prefix }))?;

        own.is_fused = decoder.expert_modules().any(|module| text.contains(&module.name));
        for (name, shape) in shapes.iter().filter(|_| !own.is_fused) {
            let Some(pieces) = pieces(decoder, name, shape) else { continue };
            if let Some((file, _)) = text.place(&format!("{}.absmax", pieces[0].0)) {
                let reason = "bitsandbytes quantised each of its experts apart, which is not implemented: take the plain \
                              weights with --quantize nf4";
                return Err(Error::file(file.path(), reason));
            }
            let names: Vec<_> = pieces.iter().map(|(name, _)| name.clone()).collect();
            pieces.iter().try_for_each(|(name, shape)| weights::check_one(&text, name, shape, "config.json"))?;
            text = text.combine((name, shape), &names, |parts| Tensor::cat(&parts, 0))?;
        }
        if let Some((mlp, _)) = decoder.family.experts.apart.filter(|_| decoder.mixtures().next().is_some()) {
            text = text.rename(|name| name.replace(&format!(".{mlp}."), ".mlp."))?;
        }
        Ok((own, text))
    }

    /// Makes an export of a model with these tensors like the files.
    pub fn apply(&self, mut export: Export, decoder: &Decoder, shapes: Shapes) -> Export {
        let apart = decoder.family.experts.apart.filter(|_| !self.is_fused);
        let stored = |name: &str| {
            let name = apart.map_or(name.into(), |(mlp, _)| name.replace(".mlp.gate.", &format!(".{mlp}.gate.")));
            match (self.text_names, name.strip_prefix("model.")) {
                (Some((prefix, _)), Some(rest)) => format!("{prefix}{rest}"),
                (Some((_, head)), None) if name == HEAD => head.into(),
                _ => name,
            }
        };
        for (name, shape) in shapes {
            let all = apart.and_then(|_| pieces(decoder, &name, &shape)).unwrap_or_else(|| vec![(name.clone(), shape)]);
            export = export.store_as(name, all.into_iter().map(|(name, shape)| (stored(&name), shape)).collect());
        }
        export.copying(self.carried.clone())
    }
}
