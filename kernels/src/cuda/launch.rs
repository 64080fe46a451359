//! Kernels' arguments, and the shapes of launches.

use std::sync::Arc;

use candle_core::cuda::cudarc::driver::LaunchConfig;
use candle_core::op::BackpropOp;
use candle_core::{CudaDevice, DType, Device, Result, Tensor, bail};

use super::modules::Modules;
use super::timing::timed;
use super::{driver, staging};
use crate::{Buffer, Mask, Packed, Rows, Sum};

/// The elements that a thread of a wide kernel takes at once.
const WIDE: usize = 8;
const WARP: usize = 32;
pub const THREADS: usize = 256;
/// The elements that a block takes in the kernels of `cuda/pieces.cuh`.
pub const PIECE: usize = 16 * THREADS;

/// The GPU that a call's buffers are on.
pub struct Gpu {
    pub device: CudaDevice,
    pub modules: Arc<Modules>,
}

impl Gpu {
    pub fn of(device: &Device) -> Result<Self> {
        let device = device.as_cuda_device()?.clone();
        Ok(Self { modules: Modules::of(&device)?, device })
    }

    /// A buffer for a kernel to fill.
    pub fn allocate(&self, dtype: DType, rows: usize, width: usize) -> Result<Buffer> {
        Ok(Buffer::owning(driver::allocate(&self.device, dtype, rows * width)?, rows, width))
    }

    pub fn allocate_like(&self, like: &Buffer) -> Result<Buffer> {
        self.allocate(like.dtype(), like.rows(), like.width())
    }

    /// The buffer itself if nothing else holds it, or else a new one, for a kernel to fill as it reads the buffer.
    pub fn reuse(&self, buffer: &mut Buffer) -> Result<Buffer> {
        if buffer.storage_mut().is_some() { Ok(buffer.clone()) } else { self.allocate_like(buffer) }
    }

    pub fn upload(&self, values: &[u32]) -> Result<Buffer> {
        Ok(Buffer::owning(staging::upload(&self.device, values)?, 1, values.len()))
    }

    /// A sum's memory, and whether it is new, so that the kernel must write it and not add to it.
    pub fn target(&self, sum: &mut Sum) -> Result<(Buffer, bool)> {
        if sum.like.dtype() != DType::F32 {
            bail!("the CUDA kernels sum gradients in f32, not {:?}", sum.like.dtype());
        }
        if let Some(value) = &sum.value {
            return Ok((Buffer::of(value)?, false));
        }
        let storage = driver::allocate(&self.device, DType::F32, sum.like.elem_count())?;
        let value = Tensor::from_storage(storage, sum.like.shape(), BackpropOp::none(), false);
        Ok((Buffer::of(sum.value.insert(value))?, true))
    }

    pub fn arguments(&self, fields: &[&dyn Argument]) -> Result<Arguments<'_>> {
        let mut arguments = Arguments { gpu: self, words: Vec::new(), is_aligned: true, shared_bytes: 0 };
        arguments.extend(fields)?;
        Ok(arguments)
    }

    /// Launches a kernel of `cuda/pieces.cuh` on `entries`, at most `most` at a time. `count` gives an entry's elements,
    /// and `extend` appends its fields after that count. `start` appends those before the entries, given the blocks of the
    /// earlier launches.
    pub fn launch_over_pieces<E>(
        &self,
        (kernel, most): (&str, usize),
        entries: &[E],
        start: impl Fn(&mut Arguments, usize) -> Result<()>,
        count: impl Fn(&E) -> usize,
        extend: impl Fn(&mut Arguments, &E) -> Result<()>,
    ) -> Result<()> {
        let mut earlier_blocks = 0;
        for entries in entries.chunks(most) {
            let (mut arguments, mut blocks) = (self.arguments(&[])?, 0usize);
            start(&mut arguments, earlier_blocks)?;
            arguments.extend(&[&entries.len()])?;
            for entry in entries {
                arguments.extend(&[&blocks, &count(entry)])?;
                extend(&mut arguments, entry)?;
                blocks += count(entry).div_ceil(PIECE);
            }
            arguments.launch(kernel, [blocks, 1], THREADS)?;
            earlier_blocks += blocks;
        }
        Ok(())
    }
}

/// The fields of a kernel's struct.
pub struct Arguments<'a> {
    gpu: &'a Gpu,
    words: Vec<u64>,
    /// Whether every buffer starts at a multiple of 16 bytes.
    is_aligned: bool,
    pub shared_bytes: usize,
}

/// One of the four versions of a kernel.
#[derive(Clone, Copy)]
pub struct Form {
    dtype: DType,
    /// The elements that a thread takes at once.
    pub run: usize,
}

impl Form {
    pub fn name(self, kernel: &str) -> String {
        format!("{kernel}_{}x{}", self.dtype.as_str(), self.run)
    }

    pub fn is_wide(self) -> bool {
        self.run == WIDE
    }
}

/// Whole warps for this many threads, up to `most`.
pub fn block_size(threads: usize, most: usize) -> usize {
    threads.next_multiple_of(WARP).min(most)
}

impl Arguments<'_> {
    pub fn extend(&mut self, fields: &[&dyn Argument]) -> Result<()> {
        fields.iter().try_for_each(|field| field.append_to(self))
    }

    pub fn is_aligned(&self) -> bool {
        self.is_aligned
    }

    /// The wide form if the buffers and these row lengths allow it.
    pub fn form(&self, dtype: DType, widths: &[usize]) -> Form {
        let is_wide = self.is_aligned && widths.iter().all(|width| width.is_multiple_of(WIDE));
        Form { dtype, run: if is_wide { WIDE } else { 1 } }
    }

    pub fn launch(&self, kernel: &str, [x, y]: [usize; 2], threads: usize) -> Result<()> {
        if x > i32::MAX as usize || y > u16::MAX.into() {
            bail!("the kernel {kernel} would need {x} by {y} blocks, which no GPU has: use smaller microbatches");
        }
        if x * y == 0 {
            return Ok(());
        }
        let (grid_dim, block_dim) = ((x as u32, y as u32, 1), (threads as u32, 1, 1));
        let shape = LaunchConfig { grid_dim, block_dim, shared_mem_bytes: self.shared_bytes as u32 };
        let Gpu { device, modules } = self.gpu;
        timed(device, kernel, || driver::launch(device, modules.function(kernel)?, shape, &self.words))
    }

    /// For kernels with `blocks` along the grid's x, and a thread for each run of a row along its y. `widths` are that
    /// row's, and then any strides.
    pub fn launch_over_rows(&self, kernel: &str, dtype: DType, blocks: usize, widths: &[usize]) -> Result<()> {
        let form = self.form(dtype, widths);
        let runs = widths[0] / form.run;
        self.launch(&form.name(kernel), [blocks, runs.div_ceil(THREADS)], block_size(runs, THREADS))
    }
}

/// One or more fields of a kernel's struct.
pub trait Argument {
    fn append_to(&self, arguments: &mut Arguments) -> Result<()>;
}

/// A buffer from one of its elements on.
pub struct Offset<'a>(pub &'a Buffer, pub usize);

impl Offset<'_> {
    pub fn address(&self) -> Result<u64> {
        let (storage, start) = self.0.storage();
        Ok(driver::address(&storage)? + ((start + self.1) * storage.dtype().size_in_bytes()) as u64)
    }
}

impl Argument for Offset<'_> {
    fn append_to(&self, arguments: &mut Arguments) -> Result<()> {
        let address = self.address()?;
        // Indices are read one at a time.
        arguments.is_aligned &= address.is_multiple_of(16) || self.0.dtype() == DType::U32;
        address.append_to(arguments)
    }
}

impl Argument for Buffer {
    fn append_to(&self, arguments: &mut Arguments) -> Result<()> {
        Offset(self, 0).append_to(arguments)
    }
}

/// `None` is a null pointer.
impl Argument for Option<&Buffer> {
    fn append_to(&self, arguments: &mut Arguments) -> Result<()> {
        self.map_or(&0u64 as &dyn Argument, |buffer| buffer).append_to(arguments)
    }
}

impl Argument for u64 {
    fn append_to(&self, arguments: &mut Arguments) -> Result<()> {
        arguments.words.push(*self);
        Ok(())
    }
}

impl Argument for usize {
    fn append_to(&self, arguments: &mut Arguments) -> Result<()> {
        (*self as u64).append_to(arguments)
    }
}

impl Argument for f64 {
    fn append_to(&self, arguments: &mut Arguments) -> Result<()> {
        self.to_bits().append_to(arguments)
    }
}

impl Argument for [f32; 2] {
    fn append_to(&self, arguments: &mut Arguments) -> Result<()> {
        (u64::from(self[0].to_bits()) | u64::from(self[1].to_bits()) << 32).append_to(arguments)
    }
}

/// The table is uploaded once, and serves all the layers of a rank.
impl Argument for Rows {
    fn append_to(&self, arguments: &mut Arguments) -> Result<()> {
        let table = self.on_device(|table| arguments.gpu.upload(table))?;
        arguments.extend(&[table, &self.count(), &self.first_positions().start])
    }
}

/// With `None` it has no elements.
impl Argument for Option<Packed> {
    fn append_to(&self, arguments: &mut Arguments) -> Result<()> {
        let Some(packed) = self else { return arguments.extend(&[&0u64, &0u64, &0u64]) };
        arguments.extend(&[&packed.count(), &u64::from(packed.is_nested), &u64::from(packed.block.ilog2())])
    }
}

impl Argument for Option<Mask> {
    fn append_to(&self, arguments: &mut Arguments) -> Result<()> {
        let Some(mask) = self else { return arguments.extend(&[&0u64, &0u64, &0u64, &1f64]) };
        arguments.extend(&[&mask.vectors.bits(), &mask.channels.bits(), &u64::from(mask.threshold), &mask.scale])
    }
}
