//! The file by which an export is known to be ours, and unchanged.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

pub(super) const FILE: &str = ".girandole-export.json";

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Listing {
    /// The run that wrote it, if that has a name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<String>,
    /// Whether no checkpoint has its weights.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_only_copy: bool,
    pub files: BTreeMap<String, Stamp>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct Stamp {
    bytes: u64,
    crc32: u32,
}

impl Listing {
    /// `None` if the folder has none. One that is damaged lists nothing.
    pub fn read(folder: &Path) -> Option<Self> {
        std::fs::read(folder.join(FILE)).ok().map(|bytes| serde_json::from_slice(&bytes).unwrap_or_default())
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec_pretty(self).map_err(candle_core::Error::wrap)?)
    }
}

impl Stamp {
    pub fn of(path: &Path) -> Result<Self> {
        if !path.is_file() {
            return Err(Error::damaged(path, "it is not a plain file"));
        }
        let mut file = BufReader::with_capacity(1 << 20, File::open(path).map_err(Error::io(path))?);
        let (mut bytes, mut hasher) = (0, crc32fast::Hasher::new());
        loop {
            let block = file.fill_buf().map_err(Error::io(path))?;
            let length = block.len();
            if length == 0 {
                return Ok(Self { bytes, crc32: hasher.finalize() });
            }
            hasher.update(block);
            bytes += length as u64;
            file.consume(length);
        }
    }
}
