//! Weights of [`Role::Base`](crate::Role::Base), which a checkpoint knows only by their checksums.

use std::collections::BTreeMap;

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::Init;
use rayon::prelude::*;

use super::{Drawn, Source};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::storage::Checkpoint;

const NOTE: &str = "girandole.base";

/// The CRC-32 of a tensor's values as f32, so that it does not depend on the dtype in which they are stored. Words
/// that an f32 would round count as they are.
#[derive(Default)]
pub(crate) struct Checksum(crc32fast::Hasher);

/// Where a weight's values came from.
#[derive(PartialEq)]
pub(crate) enum Provenance {
    Stored,
    DrawnOnHost,
    /// The host has not seen them.
    DrawnOnGpu,
}

impl Checksum {
    fn of(tensor: &Tensor) -> candle_core::Result<Self> {
        let mut checksum = Self::default();
        checksum.add(tensor).map(|()| checksum)
    }

    /// Takes in the next values.
    pub fn add(&mut self, tensor: &Tensor) -> candle_core::Result<()> {
        const AT_ONCE: usize = 1 << 16;
        let all = tensor.detach().to_device(&Device::Cpu)?.flatten_all()?;
        let of_part = |start: usize| {
            let part = all.narrow(0, start, AT_ONCE.min(all.elem_count() - start))?;
            let of_word = |word: u32| if word < 1 << 24 { (word as f32).to_le_bytes() } else { word.to_le_bytes() };
            let bytes: Vec<_> = match part.dtype() {
                DType::U32 => part.to_vec1()?.into_iter().map(of_word).collect(),
                _ => part.to_dtype(DType::F32)?.to_vec1()?.into_iter().map(f32::to_le_bytes).collect(),
            };
            let mut hasher = crc32fast::Hasher::new();
            hasher.update(bytes.as_flattened());
            Ok(hasher)
        };
        let parts: candle_core::Result<Vec<_>> =
            (0..all.elem_count()).into_par_iter().step_by(AT_ONCE).map(of_part).collect();
        parts?.iter().for_each(|part| self.0.combine(part));
        Ok(())
    }

    /// A weight that a GPU drew is known by the checksum of how it was drawn instead. This gives the `saved` checksum if
    /// that is of the same weight in either way, and otherwise another.
    pub fn finish(self, saved: Option<u32>, provenance: Provenance, drawn: Option<&Drawn>) -> candle_core::Result<u32> {
        let of_values = self.0.finalize();
        let Some(drawn @ Drawn { draw, shape }) = drawn else { return Ok(of_values) };
        let words =
            [draw.key.bits(), draw.law as u64, draw.offset.to_bits(), draw.factor.to_bits(), shape.elem_count() as u64];
        let of_draw = crc32fast::hash(words.map(u64::to_le_bytes).as_flattened());
        let of_drawn_values = || Ok::<_, candle_core::Error>(Self::of(&drawn.on_host()?)?.0.finalize());
        Ok(match provenance {
            Provenance::DrawnOnGpu if saved.is_none_or(|saved| saved == of_draw) => of_draw,
            Provenance::DrawnOnGpu => of_drawn_values()?,
            Provenance::DrawnOnHost if saved == Some(of_draw) => of_draw,
            Provenance::Stored if saved == Some(of_draw) && of_drawn_values()? == of_values => of_draw,
            Provenance::DrawnOnHost | Provenance::Stored => of_values,
        })
    }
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
        let (drawn, saved) = (Drawn::named(self.seed, name, (&shape, init)), self.base.0.get(name).copied());
        let (value, provenance) = match Source::fresh(model, self.seed, DType::F32, &Device::Cpu).stored(name)? {
            Some(value) => (value, Provenance::Stored),
            None => (drawn.on_host()?, Provenance::DrawnOnHost),
        };
        if saved != Some(Checksum::of(&value)?.finish(saved, provenance, Some(&drawn))?) {
            return Err(Error::Invalid(differs(name)));
        }
        Ok(value)
    }
}
