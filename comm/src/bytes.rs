//! A CPU tensor's memory as bytes, so that a socket reads and writes it in place.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;

use candle_core::{CpuStorage, DType, Layout, Storage, Tensor, op::BackpropOp};
use socket2::SockRef;

use crate::error::TryingTo;
use crate::header::TensorMeta;
use crate::{Error, Result};

const _: () = assert!(cfg!(target_endian = "little"), "tensors travel as little-endian memory");

/// Passes the dtypes that can be sent to a macro. None has padding, and every bit pattern is a valid value.
macro_rules! for_dtypes {
    ($apply:ident) => {
        $apply!(U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3)
    };
}
#[cfg(feature = "cuda")]
pub(crate) use for_dtypes;

pub(crate) fn unsendable() -> Error {
    Error::Invalid("a tensor's dtype, layout or device is one that cannot be sent".into())
}

/// The bytes of a contiguous tensor.
pub(crate) fn view<'a>(storage: &'a Storage, layout: &Layout) -> Result<&'a [u8]> {
    fn cast<'a, T>(values: &'a [T], layout: &Layout) -> Option<&'a [u8]> {
        let (start, end) = layout.contiguous_offsets()?;
        let values = if start == end { &[] } else { values.get(start..end)? };
        // SAFETY: the range is that of `values`, whose type is one of `for_dtypes` and so has no padding.
        Some(unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) })
    }
    macro_rules! cast_each {
        ($($dtype:ident),*) => {
            match storage {
                $(Storage::Cpu(CpuStorage::$dtype(values)) => cast(values, layout),)*
                _ => None,
            }
        };
    }
    for_dtypes!(cast_each).ok_or_else(unsendable)
}

/// The part of a new tensor that has no values yet.
pub(crate) struct Unfilled<'a>(&'a mut [MaybeUninit<u8>]);

impl Unfilled<'_> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Appends `bytes`, which must fit.
    pub fn put(&mut self, bytes: &[u8]) {
        self.0[..bytes.len()].write_copy_of_slice(bytes);
        let _ = self.0.split_off_mut(..bytes.len());
    }

    /// Appends what one read of the socket gives.
    pub fn read(&mut self, socket: SockRef<'_>) -> io::Result<usize> {
        let count = socket.recv(self.0)?;
        let _ = self.0.split_off_mut(..count);
        Ok(count)
    }
}

/// Makes a tensor without zeroing it first, by calling `fill` until no part is unfilled.
pub(crate) fn build(meta: &TensorMeta, mut fill: impl FnMut(&mut Unfilled<'_>) -> Result<()>) -> Result<Tensor> {
    fn filled<T>(meta: &TensorMeta, fill: &mut dyn FnMut(&mut Unfilled<'_>) -> Result<()>) -> Result<Vec<T>> {
        let (mut values, count) = (Vec::<T>::new(), meta.elements());
        values.try_reserve_exact(count).trying_to(format_args!("allocate a tensor of {meta}"))?;
        let spare = &mut values.spare_capacity_mut()[..count];
        // SAFETY: the range is that of `spare`, and uninitialised bytes need no alignment and no valid value.
        let mut rest =
            Unfilled(unsafe { std::slice::from_raw_parts_mut(spare.as_mut_ptr().cast(), size_of_val(spare)) });
        while rest.len() > 0 {
            fill(&mut rest)?;
        }
        // SAFETY: `Unfilled` shrinks only past bytes that were written, and any bits are a value of `for_dtypes`.
        unsafe { values.set_len(count) };
        Ok(values)
    }
    macro_rules! fill_each {
        ($($dtype:ident),*) => {
            match meta.dtype {
                $(DType::$dtype => CpuStorage::$dtype(filled(meta, &mut fill)?),)*
                _ => return Err(unsendable()),
            }
        };
    }
    let storage = Storage::Cpu(for_dtypes!(fill_each));
    Ok(Tensor::from_storage(storage, meta.dims.as_slice(), BackpropOp::none(), false))
}
