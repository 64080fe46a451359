//! Tensors as they were at one moment, which a thread can write while training goes on.
//!
//! Those in CPU memory change only in the next update, so just what is unwritten by then has to be copied.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use candle_core::{CpuStorage, DType, Device, Shape, Storage, Tensor};
use memmap2::{MmapMut, MmapOptions};
use parking_lot::Mutex;
use rayon::prelude::*;
use safetensors::View;

use super::Stored;
use super::tensor_file::{Form, write_bytes};
use crate::error::Result;

/// Clones are handles on the same tensors. Each is `None` once it is written.
#[derive(Clone)]
pub(super) struct Snapshot {
    forms: Vec<(String, DType, Shape)>,
    tensors: Arc<[Mutex<Option<Held>>]>,
}

enum Held {
    InUse(Tensor),
    Copied(MmapMut),
}

impl Held {
    fn into_bytes(self) -> Result<MmapMut> {
        match self {
            Self::InUse(tensor) => copy(&tensor),
            Self::Copied(bytes) => Ok(bytes),
        }
    }
}

fn copy(tensor: &Tensor) -> Result<MmapMut> {
    let host = tensor.detach().contiguous()?.to_device(&Device::Cpu)?;
    // A fault for each page would take longer than the copy.
    let map = MmapOptions::new().len(host.elem_count() * host.dtype().size_in_bytes()).populate().map_anon();
    let (mut map, (storage, layout)) = (map.map_err(candle_core::Error::from)?, host.storage_and_layout());
    match &*storage {
        Storage::Cpu(CpuStorage::F32(all)) => {
            map.copy_from_slice(bytemuck::cast_slice(&all[layout.start_offset()..][..host.elem_count()]));
        }
        _ => map.copy_from_slice(&View::data(&host.force_contiguous()?)),
    }
    Ok(map)
}

impl Snapshot {
    /// `wholes` gives the tensor of each of `all`, and is run to its end.
    pub fn take(all: &[Stored], wholes: impl Iterator<Item = Result<Tensor>>) -> Result<Self> {
        let hold = |(whole, stored): (Result<Tensor>, &Stored)| {
            let is_in_use = stored.whole.is_none() && stored.own.device().is_cpu();
            Ok(Mutex::new(Some(if is_in_use { Held::InUse(whole?) } else { Held::Copied(copy(&whole?)?) })))
        };
        let tensors = wholes.zip(all).map(hold).collect::<Result<_>>()?;
        let forms = all.iter().map(Stored::form).map(|form| (form.name.into(), form.dtype, form.shape.clone()));
        Ok(Self { forms: forms.collect(), tensors })
    }

    /// Copies what is unwritten and in use, which may change from then on.
    pub fn preserve(&self) -> Result<()> {
        self.tensors.par_iter().try_for_each(|slot| {
            let mut slot = slot.lock();
            if let Some(Held::InUse(tensor)) = &*slot {
                *slot = Some(Held::Copied(copy(tensor)?));
            }
            Ok(())
        })
    }

    /// Writes a file, unless it has no tensor, and frees each as it goes. Returns the checksums.
    pub fn write(self, path: &Path) -> Result<BTreeMap<String, u32>> {
        if self.forms.is_empty() {
            return Ok(BTreeMap::new());
        }
        let forms: Vec<_> =
            self.forms.iter().map(|(name, dtype, shape)| Form { name, dtype: *dtype, shape, pieces: &[] }).collect();
        let bytes = self.tensors.iter().map(|slot| {
            // It is locked for as long as it is read.
            let mut slot = slot.lock();
            slot.take().expect("it is written once").into_bytes()
        });
        let checksums = write_bytes(path, &forms, bytes)?;
        Ok(forms.iter().map(|form| form.name.into()).zip(checksums).collect())
    }
}
