//! Weights of [`Role::Base`](crate::Role::Base), which a checkpoint knows only by their checksums.

use std::collections::BTreeMap;

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::Init;

use crate::random::draw;
use crate::{Checkpoint, Error, Key, Model, Result};

const NOTE: &str = "girandole.base";

/// The CRC-32 of a tensor's values as f32, so that it does not depend on the dtype in which they are stored.
pub(crate) fn checksum(tensor: &Tensor) -> candle_core::Result<u32> {
    const AT_ONCE: usize = 1 << 16;
    let (all, mut hasher) = (tensor.detach().to_device(&Device::Cpu)?.flatten_all()?, crc32fast::Hasher::new());
    for start in (0..all.elem_count()).step_by(AT_ONCE) {
        let part = all.narrow(0, start, AT_ONCE.min(all.elem_count() - start))?.to_dtype(DType::F32)?;
        hasher.update(part.to_vec1::<f32>()?.into_iter().map(f32::to_le_bytes).collect::<Vec<_>>().as_flattened());
    }
    Ok(hasher.finalize())
}

/// The checksum of each base weight, by name.
#[derive(Clone, Debug, Default)]
pub(crate) struct Base(pub BTreeMap<String, u32>);

impl Base {
    pub fn of(checkpoint: &Checkpoint) -> Result<Self> {
        let read = serde_json::from_str(checkpoint.note(NOTE).unwrap_or("{}"));
        read.map(Self).map_err(|error| Error::damaged(checkpoint.path(), format!("its note {NOTE}: {error}")))
    }

    pub fn note(&self) -> Option<(String, String)> {
        (!self.0.is_empty()).then(|| (NOTE.into(), serde_json::to_string(&self.0).expect("they are plain values")))
    }

    /// Refuses a checkpoint that was trained on other base weights.
    pub fn check(&self, checkpoint: &Checkpoint) -> Result<()> {
        let saved = Self::of(checkpoint)?;
        let other = self.0.keys().chain(saved.0.keys()).find(|&name| self.0.get(name) != saved.0.get(name));
        other.map_or(Ok(()), |name| Err(Error::foreign(checkpoint.path(), differs(name))))
    }
}

fn differs(name: &str) -> String {
    format!("it was trained on another base model: {name} differs")
}

/// What a run has made of a base model: its own weights, on the host, and the means to read the base's again.
pub struct Trained {
    /// All but the base weights.
    pub weights: BTreeMap<String, Tensor>,
    pub(crate) base: Base,
    pub(crate) seed: u64,
}

impl Trained {
    /// Of a saved step.
    pub fn of(checkpoint: &Checkpoint) -> Result<Self> {
        let weights = checkpoint.names().map(|name| Ok((name.into(), checkpoint.weight(name)?)));
        Ok(Self { weights: weights.collect::<Result<_>>()?, base: Base::of(checkpoint)?, seed: checkpoint.seed() })
    }

    /// A base weight as the model gives it, or else as it was drawn. It must be the one that the run had.
    pub fn base_weight(&self, model: &dyn Model, name: &str, shape: Shape, init: Init) -> Result<Tensor> {
        let drawn = || draw(Key::new(self.seed).with_text(name), init, &shape);
        let value = model.initial_value(name)?.map_or_else(drawn, Ok)?;
        if self.base.0.get(name) != Some(&checksum(&value)?) {
            return Err(Error::Invalid(differs(name)));
        }
        Ok(value)
    }
}
