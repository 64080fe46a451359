//! Direct access to f32 tensors on the CPU, for the loops that touch every weight once a step.

use std::cell::Cell;

use candle_core::{Context, CpuStorage, DType, InplaceOp1, Layout, Result, Storage, Tensor, bail};
use rayon::prelude::*;

/// Elements in one parallel task. It is fixed so that sums do not depend on the thread count.
pub(crate) const CHUNK: usize = 1 << 15;

const NOT_PLAIN: &str = "expected a contiguous f32 tensor on the CPU";

/// Whether [`read`] and [`write()`] accept the tensor.
pub(crate) fn is_plain(tensor: &Tensor) -> bool {
    tensor.device().is_cpu() && tensor.dtype() == DType::F32 && tensor.is_contiguous()
}

pub(crate) fn read<T>(tensor: &Tensor, f: impl FnOnce(&[f32]) -> T) -> Result<T> {
    let (storage, layout) = tensor.storage_and_layout();
    match (&*storage, layout.contiguous_offsets()) {
        (Storage::Cpu(CpuStorage::F32(values)), Some((start, end))) => Ok(f(&values[start..end])),
        _ => bail!("{NOT_PLAIN}"),
    }
}

pub(crate) fn write<T>(tensor: &Tensor, f: impl FnOnce(&mut [f32]) -> T) -> Result<T> {
    struct Write<F, T>(Cell<Option<F>>, Cell<Option<T>>);

    impl<F: FnOnce(&mut [f32]) -> T, T> InplaceOp1 for Write<F, T> {
        fn name(&self) -> &'static str {
            "write"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
            if let (CpuStorage::F32(values), Some((start, end))) = (storage, layout.contiguous_offsets()) {
                self.1.set(self.0.take().map(|f| f(&mut values[start..end])));
            }
            Ok(())
        }
    }

    let write = Write(Cell::new(Some(f)), Cell::new(None));
    tensor.inplace_op1(&write)?;
    write.1.take().context(NOT_PLAIN)
}

/// The sum of squares, as an f64 scalar on the tensor's device.
pub(crate) fn sum_of_squares(tensor: &Tensor) -> Result<Tensor> {
    if !is_plain(tensor) {
        return tensor.sqr()?.sum_all()?.to_dtype(DType::F64);
    }
    let of_chunk = |chunk: &[f32]| {
        pulp::Arch::new().dispatch(
            #[inline(always)]
            || {
                let (blocks, rest) = chunk.as_chunks::<32>();
                let mut lanes = [0f64; 32];
                for block in blocks {
                    lanes.iter_mut().zip(block).for_each(|(lane, &x)| *lane += f64::from(x) * f64::from(x));
                }
                lanes.iter().sum::<f64>() + rest.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>()
            },
        )
    };
    let sums: Vec<f64> = read(tensor, |values| values.par_chunks(CHUNK).map(of_chunk).collect())?;
    Tensor::new(sums.iter().sum::<f64>(), tensor.device())
}
