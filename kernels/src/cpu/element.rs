//! The two types that CPU kernels read and write, and access to them in buffers and tensors.

use std::borrow::Cow;
use std::cell::Cell;
use std::ops::Deref;

use candle_core::{CpuStorage, InplaceOp1, Layout, Result, Storage, Tensor, WithDType, bail};
use half::bf16;

use super::tiles::Output;
use crate::Buffer;
use crate::buffer::StorageRef;

/// f32 or bf16. All arithmetic is in f32.
pub trait Element: WithDType {
    /// The value as an f32.
    fn widen(self) -> f32;
    /// The nearest value to an f32.
    fn narrow(value: f32) -> Self;
    /// The elements of a storage of this type.
    fn slice_mut(storage: &mut CpuStorage) -> Option<&mut [Self]>;
    /// The same slice, if it needs no conversion.
    fn as_f32(values: &[Self]) -> Option<&[f32]>;
    /// The same output, if it needs no conversion.
    fn as_f32_output<'a>(output: &'a mut Output<Self>) -> Option<Output<'a, f32>>;
}

impl Element for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        value
    }

    fn slice_mut(storage: &mut CpuStorage) -> Option<&mut [Self]> {
        if let CpuStorage::F32(values) = storage { Some(values) } else { None }
    }

    #[inline(always)]
    fn as_f32(values: &[Self]) -> Option<&[f32]> {
        Some(values)
    }

    fn as_f32_output<'a>(output: &'a mut Output<Self>) -> Option<Output<'a, f32>> {
        Some(output.part(0..output.rows(), 0..output.columns()))
    }
}

// `half`'s own conversions branch, which keeps loops from being vectorised.
impl Element for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let bits = value.to_bits();
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        Self::from_bits((if value.is_nan() { f32::NAN.to_bits() } else { rounded } >> 16) as u16)
    }

    fn slice_mut(storage: &mut CpuStorage) -> Option<&mut [Self]> {
        if let CpuStorage::BF16(values) = storage { Some(values) } else { None }
    }

    #[inline(always)]
    fn as_f32(_: &[Self]) -> Option<&[f32]> {
        None
    }

    fn as_f32_output<'a>(_: &'a mut Output<Self>) -> Option<Output<'a, f32>> {
        None
    }
}

/// A buffer's elements, for reading.
pub(super) struct Values<'a, T> {
    storage: StorageRef<'a>,
    range: std::ops::Range<usize>,
    element: std::marker::PhantomData<T>,
}

impl<T: Element> Deref for Values<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        let Storage::Cpu(storage) = &*self.storage else { unreachable!("`read` checked the device") };
        &T::cpu_storage_as_slice(storage).expect("`read` checked the dtype")[self.range.clone()]
    }
}

pub(super) fn read<T: Element>(buffer: &Buffer) -> Result<Values<'_, T>> {
    let (storage, start) = buffer.storage();
    if !matches!(&*storage, Storage::Cpu(_)) || storage.dtype() != T::DTYPE {
        bail!("expected {:?} on the CPU, but got {:?} on {:?}", T::DTYPE, storage.dtype(), storage.device());
    }
    Ok(Values { storage, range: start..start + buffer.count(), element: std::marker::PhantomData })
}

/// A buffer's elements as f32, for a weight of one row.
pub(super) fn read_wide<T: Element>(buffer: &Buffer) -> Result<Vec<f32>> {
    Ok(widened(&read::<T>(buffer)?).into_owned())
}

/// The values as f32, copied only if they are not.
pub(super) fn widened<T: Element>(values: &[T]) -> Cow<'_, [f32]> {
    T::as_f32(values).map_or_else(|| values.iter().map(|value| value.widen()).collect(), Cow::Borrowed)
}

/// A buffer's elements, for writing. They are copied first if anything else holds them.
pub(super) fn write<T: Element>(buffer: &mut Buffer) -> Result<&mut [T]> {
    if buffer.storage_mut().is_none() {
        let copy = read::<T>(buffer)?.to_vec();
        *buffer = from_vec(copy, buffer.rows(), buffer.width());
    }
    match buffer.storage_mut() {
        Some(Storage::Cpu(storage)) => T::slice_mut(storage),
        _ => None,
    }
    .ok_or_else(|| candle_core::Error::msg(format!("expected {:?} on the CPU", T::DTYPE)))
}

pub(super) fn from_vec<T: Element>(values: Vec<T>, rows: usize, width: usize) -> Buffer {
    Buffer::owning(Storage::Cpu(T::to_cpu_storage_owned(values)), rows, width)
}

/// Calls `change` with the elements of a contiguous tensor.
pub fn change_in_place<T: Element, R>(tensor: &Tensor, change: impl FnOnce(&mut [T]) -> R) -> Result<R> {
    struct Change<F>(Cell<Option<F>>);

    impl<F: FnOnce(&mut CpuStorage, &Layout)> InplaceOp1 for Change<F> {
        fn name(&self) -> &'static str {
            "change in place"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
            self.0.take().into_iter().for_each(|change| change(storage, layout));
            Ok(())
        }
    }

    let mut result = None;
    tensor.inplace_op1(&Change(Cell::new(Some(|storage: &mut CpuStorage, layout: &Layout| {
        let found = T::slice_mut(storage).zip(layout.contiguous_offsets());
        result = found.map(|(values, (start, end))| change(&mut values[start..end]));
    }))))?;
    result.ok_or_else(|| candle_core::Error::msg(format!("expected a contiguous {:?} tensor on the CPU", T::DTYPE)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bf16_rounds_as_the_half_crate_does() {
        for value in (0..=u32::MAX).step_by(0x4000).chain([u32::MAX]).map(f32::from_bits) {
            let (ours, theirs) = (bf16::narrow(value), bf16::from_f32(value));
            assert!(ours.to_bits() == theirs.to_bits() || (ours.is_nan() && theirs.is_nan()), "{value}");
        }
    }
}
