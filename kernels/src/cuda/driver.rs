//! The CUDA backend's unsafe code: uninitialised memory, launches, cuBLAS, and copies with pinned memory.
//!
//! Kernels and cuBLAS get plain addresses, so they stay within their buffers only if the sizes that come with them are
//! right. All work but offload's copies goes on the device's one stream, on which buffers are freed too.

use std::ffi::c_void;

use candle_core::cuda::cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasMath_t, cublasOperation_t, cublasSetMathMode, cudaDataType,
};
use candle_core::cuda::cudarc::driver::{
    self, CudaFunction, CudaSlice, CudaStream, DevicePtr, DeviceRepr, LaunchConfig, PushKernelArg,
};
use candle_core::cuda::{CudaStorageSlice, WrapErr, cudarc};
use candle_core::{CudaDevice, CudaStorage, DType, Error, Result, Storage, bail};

/// The most 8-byte words in a kernel's parameter.
pub const MOST_WORDS: usize = 512;

/// Storage that a kernel must fill before anything reads it.
pub fn allocate(device: &CudaDevice, dtype: DType, count: usize) -> Result<Storage> {
    // SAFETY: any bits are a valid number, and the host never reads the memory directly.
    let slice = unsafe {
        match dtype {
            DType::F32 => CudaStorageSlice::F32(device.alloc(count)?),
            DType::BF16 => CudaStorageSlice::BF16(device.alloc(count)?),
            DType::F16 => CudaStorageSlice::F16(device.alloc(count)?),
            DType::F64 => CudaStorageSlice::F64(device.alloc(count)?),
            DType::U32 => CudaStorageSlice::U32(device.alloc(count)?),
            DType::I64 => CudaStorageSlice::I64(device.alloc(count)?),
            _ => bail!("the CUDA kernels take no {dtype:?}"),
        }
    };
    Ok(Storage::Cuda(CudaStorage { slice, device: device.clone() }))
}

/// Where a storage starts.
pub fn address(storage: &Storage) -> Result<u64> {
    fn of<T>(slice: &CudaSlice<T>) -> u64 {
        slice.device_ptr(slice.stream()).0
    }
    let Storage::Cuda(CudaStorage { slice, .. }) = storage else {
        bail!("a CUDA kernel got a tensor that is not on a GPU")
    };
    Ok(match slice {
        CudaStorageSlice::F32(slice) => of(slice),
        CudaStorageSlice::BF16(slice) => of(slice),
        CudaStorageSlice::F16(slice) => of(slice),
        CudaStorageSlice::F64(slice) => of(slice),
        CudaStorageSlice::U32(slice) => of(slice),
        CudaStorageSlice::I64(slice) => of(slice),
        _ => bail!("the CUDA kernels take no {:?}", storage.dtype()),
    })
}

/// The length of a storage of the dtypes that [`allocate`] takes.
pub fn elements(storage: &CudaStorage) -> usize {
    match &storage.slice {
        CudaStorageSlice::F32(slice) => slice.len(),
        CudaStorageSlice::BF16(slice) => slice.len(),
        CudaStorageSlice::F16(slice) => slice.len(),
        CudaStorageSlice::F64(slice) => slice.len(),
        CudaStorageSlice::U32(slice) => slice.len(),
        CudaStorageSlice::I64(slice) => slice.len(),
        _ => usize::MAX,
    }
}

/// Launches a kernel whose one parameter is `words`.
pub fn launch(device: &CudaDevice, kernel: &CudaFunction, shape: LaunchConfig, words: &[u64]) -> Result<()> {
    #[repr(C)]
    struct Parameter([u64; MOST_WORDS]);
    // SAFETY: it is plain data, of which the driver reads as much as the kernel declares.
    unsafe impl DeviceRepr for Parameter {}

    let mut parameter = Parameter([0; MOST_WORDS]);
    parameter.0[..words.len()].copy_from_slice(words);
    // SAFETY: every kernel of this crate has one parameter of at most this size, and touches only device memory.
    unsafe { device.cuda_stream().launch_builder(kernel).arg(&parameter).launch(shape) }.w().map(drop)
}

/// A row-major matrix in device memory.
#[derive(Clone, Copy)]
pub struct Operand {
    pub address: u64,
    pub dtype: DType,
    pub stride: usize,
    /// Whether the product takes its transpose.
    pub is_transposed: bool,
}

/// Otherwise cuBLAS may add the parts of a long sum in the dtype of the result.
pub fn sum_products_in_f32(device: &CudaDevice) -> Result<()> {
    let mode = cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    // SAFETY: the handle lives as long as the device.
    unsafe { cublasSetMathMode(*device.cublas_handle().handle(), mode) }.result().w()
}

/// `c = alpha a × b`, or `c += alpha a × b`, summed in f32. `c` has `m` rows and `n` columns.
pub fn product(
    device: &CudaDevice,
    [m, n, k]: [usize; 3],
    [a, b, c]: [Operand; 3],
    alpha: f32,
    adds: bool,
) -> Result<()> {
    let int = |size: usize| i32::try_from(size).map_err(|_| Error::msg(format!("cuBLAS takes no size of {size}")));
    let data_type =
        |x: Operand| if x.dtype == DType::BF16 { cudaDataType::CUDA_R_16BF } else { cudaDataType::CUDA_R_32F };
    let operation =
        |x: Operand| if x.is_transposed { cublasOperation_t::CUBLAS_OP_T } else { cublasOperation_t::CUBLAS_OP_N };
    let beta = f32::from(u8::from(adds));
    device.cuda_stream().context().bind_to_thread().w()?;
    // cuBLAS is column-major, so it computes the transpose: `b` and `a` change places.
    // SAFETY: the scalars are the f32 of the compute type, and the other pointers are to device memory.
    unsafe {
        cudarc::cublas::result::gemm_ex(
            *device.cublas_handle().handle(),
            operation(b),
            operation(a),
            int(n)?,
            int(m)?,
            int(k)?,
            (&raw const alpha).cast(),
            b.address as *const c_void,
            data_type(b),
            int(b.stride)?,
            a.address as *const c_void,
            data_type(a),
            int(a.stride)?,
            (&raw const beta).cast(),
            c.address as *mut c_void,
            data_type(c),
            int(c.stride)?,
            cublasComputeType_t::CUBLAS_COMPUTE_32F,
            cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
        )
    }
    .w()
}

/// Host memory that the device can read by itself. It is never freed, since unpinning it would wait for the device.
pub fn pin(device: &CudaDevice, bytes: usize) -> Result<&'static mut [u8]> {
    // Whole pages, so that no two blocks share one.
    const PAGE: usize = 1 << 16;
    let memory = vec![0u8; bytes + PAGE].leak();
    let skip = memory.as_ptr().align_offset(PAGE);
    let memory = &mut memory[skip..][..bytes];
    device.cuda_stream().context().bind_to_thread().w()?;
    // SAFETY: the memory lives as long as the process.
    unsafe { driver::sys::cuMemHostRegister_v2(memory.as_mut_ptr().cast(), bytes, 0) }.result().w()?;
    Ok(memory)
}

/// Queues a copy to a storage that has room for it from the byte `start` on. If `bytes` are pinned, the device reads
/// them when it gets there.
pub fn copy_to_device(device: &CudaDevice, to: &Storage, start: usize, bytes: &[u8]) -> Result<()> {
    // SAFETY: the driver has read pageable memory when it returns, and pinned memory is never freed.
    unsafe { driver::result::memcpy_htod_async(address(to)? + start as u64, bytes, device.cuda_stream().cu_stream()) }
        .w()
}

/// One side of a copy.
pub enum HostBytes {
    /// An address in memory from [`pin`], to which the host keeps no reference.
    Pinned(usize),
    Pageable(Vec<u8>),
}

/// Queues a copy of `count` bytes, for which both sides have room.
pub fn copy_with_host(
    stream: &CudaStream,
    device: u64,
    host: &mut HostBytes,
    count: usize,
    to_host: bool,
) -> Result<()> {
    let host: *mut c_void = match host {
        HostBytes::Pinned(address) => std::ptr::with_exposed_provenance_mut(*address),
        HostBytes::Pageable(bytes) => bytes[..count].as_mut_ptr().cast(),
    };
    stream.context().bind_to_thread().w()?;
    // SAFETY: the driver is done with pageable memory when it returns, and pinned memory is never freed.
    let outcome = unsafe {
        match to_host {
            true => driver::sys::cuMemcpyDtoHAsync_v2(host, device, count, stream.cu_stream()),
            false => driver::sys::cuMemcpyHtoDAsync_v2(device, host, count, stream.cu_stream()),
        }
    };
    outcome.result().w()
}
