//! Writes the weights in the layout of a Hugging Face folder, in place of an earlier export and of nothing else.

mod listing;
mod swap;
mod writing;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use candle_core::DType;

use self::listing::{Listing, Stamp};
use crate::error::{Error, Result};
use crate::storage::Pretrained;
use crate::storage::files::list;

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// A folder to [export](crate::Pipeline::export_with) to, and what goes there beside the weights.
///
/// An export lists its files and their checksums in `.girandole-export.json`. The next one replaces only files that
/// are as listed and of the same [run](Self::run), and is refused if any other is in its way. The rest of the folder is left alone.
#[derive(Clone, Debug)]
#[must_use]
pub struct Export {
    folder: PathBuf,
    files: BTreeMap<String, Vec<u8>>,
    reserved: BTreeSet<String>,
    pieces: BTreeMap<String, Vec<(String, Vec<usize>)>>,
    copied: Pretrained,
    dtype: Option<DType>,
    run: Option<String>,
    shard_bytes: usize,
}

impl Export {
    /// The weights alone.
    pub fn new(folder: impl AsRef<Path>) -> Self {
        let (folder, (files, reserved, pieces, copied)) = (folder.as_ref().into(), Default::default());
        Self { folder, files, reserved, pieces, copied, dtype: None, run: None, shard_bytes: 5_000_000_000 }
    }

    /// The most bytes in a file of weights, unless one tensor has more. The default is 5 GB.
    pub fn shard_bytes(self, shard_bytes: usize) -> Self {
        Self { shard_bytes, ..self }
    }

    /// Names the run whose weights these are. Exports with no name count as one run's.
    pub fn run(self, name: Option<String>) -> Self {
        Self { run: name, ..self }
    }

    /// Writes floating-point tensors in this dtype. By default each keeps that of its master.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    fn dtype_for(&self, own: DType) -> DType {
        self.dtype.filter(|_| own.is_float()).unwrap_or(own)
    }

    /// Writes the tensor `name` under other names and shapes, whose elements are its own, in their order.
    pub fn store_as(mut self, name: impl Into<String>, pieces: Vec<(String, Vec<usize>)>) -> Self {
        self.pieces.insert(name.into(), pieces);
        self
    }

    /// Also writes these tensors, bit for bit as their files have them.
    pub fn copying(self, copied: Pretrained) -> Self {
        Self { copied, ..self }
    }

    /// Adds a file, by its path within the folder.
    pub fn file(mut self, name: impl Into<String>, bytes: impl Into<Vec<u8>>) -> Self {
        self.files.insert(name.into(), bytes.into());
        self
    }

    /// Names files and subfolders that readers would take for part of the model, so that none may be left over.
    pub fn reserve(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.reserved.extend(names.into_iter().map(Into::into));
        self
    }

    /// Refuses a folder that the export would. Call it before training.
    pub fn check(&self) -> Result<()> {
        self.check_paths()?;
        self.copies()?;
        self.replaced(Listing::read(&self.folder).as_ref()).map(drop)
    }

    /// Marks the export in `folder` as the only copy of its weights, which not even its own run may replace.
    pub fn protect(folder: impl AsRef<Path>) -> Result<()> {
        let listing = Listing { is_only_copy: true, ..Listing::read(folder.as_ref()).unwrap_or_default() };
        // One that is cut short lists nothing, and so protects as well.
        let path = folder.as_ref().join(listing::FILE);
        std::fs::write(&path, listing.to_bytes()?).map_err(Error::io(&path))
    }

    fn refusal(&self, reason: impl std::fmt::Display) -> Error {
        Error::Invalid(format!("{}: {reason}", self.folder.display()))
    }

    fn check_paths(&self) -> Result<()> {
        if self.folder.ancestors().any(|path| path.exists() && !path.is_dir()) {
            return Err(self.refusal("it is a file, or lies under one"));
        }
        let is_inside = |name: &str| name.split('/').all(|part| !["", ".", ".."].contains(&part));
        let outside = self.files.keys().chain(&self.reserved).find(|name| !is_inside(name));
        outside.map_or(Ok(()), |name| Err(self.refusal(format!("{name:?} is not a path within the folder"))))
    }

    /// The files of the earlier export that this one replaces or removes.
    fn replaced(&self, listing: Option<&Listing>) -> Result<BTreeSet<String>> {
        let is_weights = |name: &str| {
            let is_shard = name.starts_with("model-") && name.contains("-of-") && name.ends_with(".safetensors");
            name == SINGLE || name == INDEX || is_shard
        };
        let weights = list(&self.folder)?.into_iter().filter(|name| is_weights(name));
        let mut found = BTreeSet::new();
        for name in weights.chain(self.files.keys().chain(&self.reserved).cloned()) {
            found.extend(swap::files_at(&self.folder, &name)?);
        }
        for name in &found {
            let reason = match listing.and_then(|listing| listing.files.get(name)) {
                Some(_) if listing.is_some_and(|listing| listing.is_only_copy) => {
                    "belongs to trained weights that no checkpoint has"
                }
                Some(_) if listing.is_some_and(|listing| listing.run != self.run) => "is the export of another run",
                Some(stamp) if Stamp::of(&self.folder.join(name)).is_ok_and(|found| found == *stamp) => continue,
                Some(_) => "has been changed since it was exported",
                None => "is not from an earlier export",
            };
            return Err(
                self.refusal(format!("its {name} {reason}, and would be lost: move it, or give another folder"))
            );
        }
        Ok(found)
    }
}
