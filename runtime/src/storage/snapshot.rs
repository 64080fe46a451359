//! A copy of tensors on the host, which a thread can write while training changes them.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{CpuStorage, DType, Device, Shape, Storage, Tensor};
use memmap2::MmapMut;
use rayon::prelude::*;
use safetensors::View;

use super::Stored;
use super::tensor_file::{Form, write_bytes};
use crate::error::Result;

pub(super) struct Snapshot {
    forms: Vec<(String, DType, Shape)>,
    bytes: MmapMut,
}

fn copy(tensor: &Tensor, to: &mut [u8]) -> Result<()> {
    let host = tensor.detach().contiguous()?.to_device(&Device::Cpu)?;
    let (storage, layout) = host.storage_and_layout();
    match &*storage {
        Storage::Cpu(CpuStorage::F32(all)) => {
            to.copy_from_slice(bytemuck::cast_slice(&all[layout.start_offset()..][..host.elem_count()]));
        }
        _ => to.copy_from_slice(&View::data(&host.force_contiguous()?)),
    }
    Ok(())
}

impl Snapshot {
    /// `wholes` gives the tensor of each of `all`, and is run to its end.
    pub fn take(all: &[Stored], wholes: impl Iterator<Item = Result<Tensor>>) -> Result<Self> {
        let size = all.iter().map(|stored| stored.form().bytes()).sum();
        let mut bytes = MmapMut::map_anon(size).map_err(candle_core::Error::from)?;
        // With small pages, their faults would take several times as long as the copy.
        #[cfg(target_os = "linux")]
        let _ = bytes.advise(memmap2::Advice::HugePage);
        let (mut rest, mut in_use) = (&mut bytes[..], Vec::new());
        for (whole, stored) in wholes.zip(all) {
            let (whole, to) = (whole?, rest.split_off_mut(..stored.form().bytes()).expect("the map has room for all"));
            // One that was made for this would take memory while it waits.
            if stored.whole.is_none() && whole.device().is_cpu() { in_use.push((whole, to)) } else { copy(&whole, to)? }
        }
        in_use.into_par_iter().try_for_each(|(tensor, to)| copy(&tensor, to))?;
        let forms = all.iter().map(Stored::form).map(|form| (form.name.into(), form.dtype, form.shape.clone()));
        Ok(Self { forms: forms.collect(), bytes })
    }

    /// Writes a file, unless it has no tensor. Returns the checksums.
    pub fn write(self, path: &Path) -> Result<BTreeMap<String, u32>> {
        if self.forms.is_empty() {
            return Ok(BTreeMap::new());
        }
        let forms: Vec<_> = self.forms.iter().map(|(name, dtype, shape)| Form { name, dtype: *dtype, shape }).collect();
        let mut rest = &self.bytes[..];
        let checksums =
            write_bytes(path, &forms, forms.iter().filter_map(|form| rest.split_off(..form.bytes())).map(Ok))?;
        Ok(forms.iter().map(|form| form.name.into()).zip(checksums).collect())
    }
}
