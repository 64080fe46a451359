//! The versioned table of contents of a checkpoint. `docs/checkpoints.md` describes the format.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::error::{Error, Result};
use crate::storage::files::write_synced;

pub(super) const FILE: &str = "manifest.json";
const FORMAT: &str = "girandole-checkpoint";
const VERSION: u64 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub step: u64,
    pub seed: u64,
    pub notes: BTreeMap<String, String>,
    pub weights: BTreeMap<String, Weight>,
    /// Of the text that it was read from.
    #[serde(skip)]
    pub crc32: u32,
}

/// Tells a checkpoint from any other: the manifest's checksum covers those of all tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub step: u64,
    pub crc32: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Weight {
    /// The file that holds the weight and its optimizer state is [`part_name`] of this.
    pub part: usize,
    pub dtype: String,
    pub shape: Vec<usize>,
    pub crc32: u32,
    /// The CRC-32 of each tensor of its optimizer state.
    pub optimizer: BTreeMap<String, u32>,
}

/// What every version's manifest starts with.
#[derive(Deserialize)]
struct Label {
    format: Option<serde_json::Value>,
    version: Option<serde_json::Value>,
}

#[derive(Serialize, Deserialize)]
struct Envelope {
    format: String,
    version: u64,
    /// Of the text of `contents`.
    crc32: u32,
    contents: Box<RawValue>,
}

pub(super) fn part_name(part: usize) -> String {
    format!("part-{part}.safetensors")
}

pub(super) fn state_name(weight: &str, key: &str) -> String {
    format!("optimizer/{key}/{weight}")
}

impl Manifest {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        let bytes = std::fs::read(&path).map_err(|error| Error::damaged(folder, format!("{FILE}: {error}")))?;
        let damaged = |error| Error::damaged(&path, error);
        let label: Label = serde_json::from_slice(&bytes).map_err(damaged)?;
        if label.format.is_none_or(|format| format != FORMAT) {
            return Err(Error::foreign(folder, format!("its {FILE} was not written by Girandole")));
        }
        match label.version.and_then(|version| version.as_u64()) {
            Some(VERSION) => {}
            Some(version) if version > VERSION => return Err(Error::NewerFormat { path: folder.into(), version }),
            _ => return Err(Error::damaged(&path, "it has no valid version")),
        }
        let envelope: Envelope = serde_json::from_slice(&bytes).map_err(damaged)?;
        if crc32fast::hash(envelope.contents.get().as_bytes()) != envelope.crc32 {
            return Err(Error::damaged(&path, "its contents do not match their checksum"));
        }
        Ok(Self { crc32: envelope.crc32, ..serde_json::from_str(envelope.contents.get()).map_err(damaged)? })
    }

    pub fn write(&self, folder: &Path) -> Result<Identity> {
        let contents = serde_json::value::to_raw_value(self).map_err(candle_core::Error::wrap)?;
        let crc32 = crc32fast::hash(contents.get().as_bytes());
        let envelope = Envelope { format: FORMAT.into(), version: VERSION, crc32, contents };
        write_synced(&folder.join(FILE), &serde_json::to_vec_pretty(&envelope).map_err(candle_core::Error::wrap)?)?;
        Ok(Identity { step: self.step, crc32 })
    }
}
