//! Kernels launched through the driver alone, real or simulated.
#![allow(unsafe_code)]

use std::path::PathBuf;
use std::sync::Arc;

use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::{
    CudaFunction, CudaSlice, CudaStream, DevicePtr, DriverError, LaunchConfig, PushKernelArg,
};
use candle_core::{Device, Storage, Tensor};

/// A file that `tests/gpu/build.sh` has put beside this program.
pub fn built(name: &str) -> PathBuf {
    std::env::current_exe().unwrap().with_file_name(name)
}

pub struct Gpu {
    pub device: Device,
    pub stream: Arc<CudaStream>,
}

impl Gpu {
    pub fn open() -> Self {
        let device = Device::new_cuda_with_stream(0).unwrap();
        // SAFETY: a test that uses a second stream orders it itself, or means not to.
        unsafe { device.as_cuda_device().unwrap().disable_event_tracking() };
        Self { stream: device.as_cuda_device().unwrap().cuda_stream(), device }
    }

    pub fn load(&self, ptx: &str, name: &str) -> Result<CudaFunction, DriverError> {
        self.stream.context().load_module(ptx.into())?.load_function(name)
    }
}

pub fn address<T>(slice: &CudaSlice<T>) -> u64 {
    slice.device_ptr(slice.stream()).0
}

pub fn shape(blocks: u32, threads: u32) -> LaunchConfig {
    LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (threads, 1, 1), shared_mem_bytes: 0 }
}

/// A parameter of fewer than 64 bits takes its argument's low bits.
pub fn launch(
    stream: &CudaStream,
    kernel: &CudaFunction,
    shape: LaunchConfig,
    arguments: &[u64],
) -> Result<(), DriverError> {
    let mut builder = stream.launch_builder(kernel);
    for argument in arguments {
        builder.arg(argument);
    }
    // SAFETY: only device memory is at stake, and kernels that misuse it run on the simulated driver alone.
    unsafe { builder.launch(shape) }.map(drop)
}

/// Where a tensor of floats starts, if it is no view.
pub fn tensor_address(tensor: &Tensor) -> u64 {
    let Storage::Cuda(storage) = &*tensor.storage_and_layout().0 else { panic!("it is not on a GPU") };
    match &storage.slice {
        CudaStorageSlice::BF16(slice) => address(slice),
        CudaStorageSlice::F16(slice) => address(slice),
        CudaStorageSlice::F32(slice) => address(slice),
        _ => panic!("it holds {:?}", tensor.dtype()),
    }
}
