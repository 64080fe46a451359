//! A matrix on a device, outside candle's graph.

use std::ops::Deref;
use std::sync::Arc;

use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Result, Shape, Storage, Tensor};
use parking_lot::RwLockReadGuard;

/// A contiguous matrix. Unlike a tensor it knows when it is the only holder of its memory, so that kernels can
/// overwrite it, and candle can take it over without a copy.
#[derive(Clone, Debug)]
pub struct Buffer {
    memory: Arc<Memory>,
    rows: usize,
    width: usize,
}

#[derive(Debug)]
enum Memory {
    Owned(Storage),
    Shared(Tensor),
}

/// A buffer's storage, for reading.
pub(crate) enum StorageRef<'a> {
    Owned(&'a Storage),
    Shared(RwLockReadGuard<'a, Storage>),
}

impl Deref for StorageRef<'_> {
    type Target = Storage;

    fn deref(&self) -> &Storage {
        match self {
            Self::Owned(storage) => storage,
            Self::Shared(storage) => storage,
        }
    }
}

impl Buffer {
    /// A tensor's elements, in rows as wide as its last dimension. It copies only what is not contiguous.
    pub fn of(tensor: &Tensor) -> Result<Self> {
        let (&width, leading) = tensor.dims().split_last().unwrap_or((&1, &[]));
        // A weight holds no graph, and detaching it would allocate at every use.
        let own = if tensor.is_variable() && tensor.is_contiguous() {
            tensor.clone()
        } else {
            tensor.detach().contiguous()?
        };
        let memory = Arc::new(Memory::Shared(own));
        Ok(Self { memory, rows: leading.iter().product(), width })
    }

    pub(crate) fn owning(storage: Storage, rows: usize, width: usize) -> Self {
        Self { memory: Arc::new(Memory::Owned(storage)), rows, width }
    }

    /// Zeros of the same size and dtype, on the same device.
    pub fn zeros_like(&self) -> Result<Self> {
        use candle_core::backend::BackendDevice;

        let (shape, dtype) = (Shape::from((self.rows, self.width)), self.dtype());
        let storage = match self.device() {
            Device::Cpu => Storage::Cpu(candle_core::cpu_backend::CpuDevice.zeros_impl(&shape, dtype)?),
            Device::Cuda(device) => Storage::Cuda(device.zeros_impl(&shape, dtype)?),
            Device::Metal(device) => Storage::Metal(device.zeros_impl(&shape, dtype)?),
        };
        Ok(Self::owning(storage, self.rows, self.width))
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The elements in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    pub(crate) fn count(&self) -> usize {
        self.rows * self.width
    }

    /// The memory that its elements take.
    pub fn bytes(&self) -> usize {
        self.count() * self.dtype().size_in_bytes()
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        match &*self.memory {
            Memory::Owned(storage) => storage.dtype(),
            Memory::Shared(tensor) => tensor.dtype(),
        }
    }

    /// Where it is.
    pub fn device(&self) -> Device {
        match &*self.memory {
            Memory::Owned(storage) => storage.device(),
            Memory::Shared(tensor) => tensor.device().clone(),
        }
    }

    /// Whether one is a clone of the other.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.memory, &other.memory)
    }

    /// With each element multiplied by `scale`.
    pub fn scaled(self, scale: f64) -> Result<Self> {
        let shape = (self.rows, self.width);
        if scale == 1.0 { Ok(self) } else { Self::of(&(self.into_tensor(shape)? * scale)?) }
    }

    /// A tensor of `[rows, width]`.
    pub fn to_tensor(&self) -> Result<Tensor> {
        self.clone().into_tensor((self.rows, self.width))
    }

    /// A tensor of this shape, with no copy unless other buffers hold a kernel's output too.
    pub fn into_tensor(self, shape: impl Into<Shape>) -> Result<Tensor> {
        if let Memory::Shared(tensor) = &*self.memory {
            return tensor.detach().reshape(shape.into());
        }
        Ok(Tensor::from_storage(self.into_storage()?, shape, BackpropOp::none(), false))
    }

    /// Its elements as storage that nothing else holds.
    pub fn into_storage(self) -> Result<Storage> {
        let shared = match Arc::try_unwrap(self.memory) {
            Ok(Memory::Owned(storage)) => return Ok(storage),
            Ok(memory) => Arc::new(memory),
            Err(memory) => memory,
        };
        match &*shared {
            Memory::Owned(storage) => storage.try_clone(&candle_core::Layout::contiguous((self.rows, self.width))),
            // A view's storage may hold more than its own elements.
            Memory::Shared(tensor) => {
                let own = tensor.detach().force_contiguous()?;
                let (storage, layout) = own.storage_and_layout();
                storage.try_clone(layout)
            }
        }
    }

    /// The storage, and where the first element is in it.
    pub(crate) fn storage(&self) -> (StorageRef<'_>, usize) {
        match &*self.memory {
            Memory::Owned(storage) => (StorageRef::Owned(storage), 0),
            Memory::Shared(tensor) => {
                let (storage, layout) = tensor.storage_and_layout();
                (StorageRef::Shared(storage), layout.start_offset())
            }
        }
    }

    /// The storage, if nothing else holds it.
    pub(crate) fn storage_mut(&mut self) -> Option<&mut Storage> {
        match Arc::get_mut(&mut self.memory) {
            Some(Memory::Owned(storage)) => Some(storage),
            _ => None,
        }
    }
}
