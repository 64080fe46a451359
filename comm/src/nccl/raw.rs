//! NCCL's calls, behind a thin layer of unsafe code.
//!
//! cudarc's safe communicator has no configuration, abort or error query, so this uses its bindings.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ops::Range;

use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::cublas;
use candle_core::cuda::cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use candle_core::cuda::cudarc::driver::{CudaStream, DevicePtr};
use candle_core::cuda::cudarc::nccl::sys::{self, ncclDataType_t as Type, ncclResult_t as Code};
use candle_core::{CudaDevice, DType, Storage, Tensor};

use crate::bytes::{for_dtypes, unsendable};
use crate::error::TryingTo;
use crate::{InPlace, Result};

pub(super) const ID_BYTES: usize = 128;

/// The first fields of `ncclConfig_t`, the same since NCCL 2.17. NCCL reads only `size` bytes, so later versions
/// accept it too.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cga_cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: *const c_char,
    split_share: c_int,
    traffic_class: c_int,
}

/// Turns NCCL's return code into an error, or into whether the call has finished rather than being in progress.
fn check_code(code: Code, action: &str) -> Result<bool> {
    if matches!(code, Code::ncclSuccess | Code::ncclInProgress) {
        return Ok(code == Code::ncclSuccess);
    }
    // SAFETY: both return a C string that NCCL keeps, and the second ignores its argument.
    let (kind, detail) = unsafe {
        (CStr::from_ptr(sys::ncclGetErrorString(code)), CStr::from_ptr(sys::ncclGetLastError(std::ptr::null_mut())))
    };
    Err(format!("NCCL says {code:?}, {}. {}", kind.to_string_lossy(), detail.to_string_lossy())).trying_to(action)
}

/// The major and minor version and the patch of the library that was loaded.
pub(super) fn version() -> Result<[c_int; 3]> {
    let mut code = 0;
    // SAFETY: `code` is valid for writing.
    check_code(unsafe { sys::ncclGetVersion(&mut code) }, "ask for NCCL's version")?;
    // Up to 2.8 the minor version had one digit.
    let major_unit = if code < 10_000 { 1000 } else { 10_000 };
    Ok([code / major_unit, code % major_unit / 100, code % 100])
}

pub(super) fn unique_id() -> Result<[u8; ID_BYTES]> {
    let mut id = sys::ncclUniqueId { internal: [0; ID_BYTES] };
    // SAFETY: `id` is valid for writing.
    check_code(unsafe { sys::ncclGetUniqueId(&mut id) }, "make an NCCL id")?;
    Ok(id.internal.map(|byte| byte as u8))
}

/// Makes the calls in `calls` as one NCCL group.
pub(super) fn group(calls: impl FnOnce() -> Result<()>) -> Result<()> {
    // SAFETY: the group is ended below, whatever `calls` returns.
    check_code(unsafe { sys::ncclGroupStart() }, "start an NCCL group")?;
    let outcome = calls();
    // SAFETY: a group was started on this thread.
    outcome.and(check_code(unsafe { sys::ncclGroupEnd() }, "end an NCCL group").map(drop))
}

/// What NCCL is to do with a tensor. Ranks are positions within the communicator.
#[derive(Clone, Copy)]
pub(super) enum Call<'a> {
    Send(usize),
    Receive(usize),
    Broadcast(usize),
    /// The tensor gets the sum of this one over all ranks.
    AllReduce(&'a Tensor),
    /// An all-reduce in place.
    Sum,
    /// As in [`InPlace`], for the member at `position`.
    ReduceScatter {
        members: usize,
        position: usize,
    },
    AllGather {
        members: usize,
        position: usize,
    },
}

/// A non-blocking communicator. It is not `Send`, so one thread makes all its calls.
pub(super) struct Comm(sys::ncclComm_t);

impl Comm {
    /// Starts to create a communicator on the thread's current device.
    pub fn start(id: &[u8; ID_BYTES], size: usize, position: usize, max_ctas: usize) -> Result<Self> {
        const UNSET: c_int = c_int::MIN;
        let mut config = Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: 21800,
            blocking: 0,
            cga_cluster_size: UNSET,
            min_ctas: UNSET,
            max_ctas: max_ctas as c_int,
            net_name: std::ptr::null(),
            split_share: UNSET,
            traffic_class: UNSET,
        };
        let (mut comm, id) = (std::ptr::null_mut(), sys::ncclUniqueId { internal: id.map(|byte| byte as c_char) });
        // SAFETY: NCCL copies `config.size` bytes of the configuration, and writes `comm`, before it returns.
        let code = unsafe {
            sys::ncclCommInitRankConfig(&mut comm, size as c_int, id, position as c_int, (&raw mut config).cast())
        };
        check_code(code, "create an NCCL communicator").map(|_| Self(comm))
    }

    /// Whether the last call has taken effect. It also returns the error of a running transfer.
    pub fn is_ready(&self) -> Result<bool> {
        let mut state = Code::ncclSuccess;
        // SAFETY: the communicator lives until `self` is consumed.
        check_code(unsafe { sys::ncclCommGetAsyncError(self.0, &mut state) }, "query NCCL")?;
        check_code(state, "communicate over NCCL")
    }

    pub fn ordinal(&self) -> Result<usize> {
        let mut ordinal = 0;
        // SAFETY: as in `is_ready`.
        check_code(unsafe { sys::ncclCommCuDevice(self.0, &mut ordinal) }, "query NCCL").map(|_| ordinal as usize)
    }

    /// Queues `call` on a stream. The caller keeps the tensors alive, and orders their other uses by events, until the
    /// stream has passed it.
    pub fn enqueue(&self, call: Call<'_>, tensor: &Tensor, on: &CudaStream) -> Result<()> {
        const SUM: sys::ncclRedOp_t = sys::ncclRedOp_t::ncclSum;
        let count = tensor.elem_count();
        if count == 0 {
            return Ok(());
        }
        let (data, bytes, byte) = (address(tensor)?, count * tensor.dtype().size_in_bytes(), Type::ncclUint8);
        let (comm, stream) = (self.0, on.cu_stream().cast());
        // SAFETY: each address is within a contiguous tensor of `count` elements, which the caller keeps alive.
        let code = unsafe {
            match call {
                Call::Send(peer) => sys::ncclSend(data, bytes, byte, peer as c_int, comm, stream),
                Call::Receive(peer) => sys::ncclRecv(data, bytes, byte, peer as c_int, comm, stream),
                Call::Broadcast(root) => sys::ncclBroadcast(data, data, bytes, byte, root as c_int, comm, stream),
                Call::AllReduce(_) | Call::Sum => {
                    let input = if let Call::AllReduce(input) = call { address(input)? } else { data };
                    let element = element_type(tensor.dtype())?;
                    sys::ncclAllReduce(input, data, count, element, SUM, comm, stream)
                }
                Call::ReduceScatter { members, position } | Call::AllGather { members, position } => {
                    let is_gather = matches!(call, Call::AllGather { .. });
                    let Some(Range { end: run, .. }) = InPlace::shard(count, members, 0) else {
                        return if is_gather { Ok(()) } else { self.enqueue(Call::Sum, tensor, on) };
                    };
                    // NCCL's shards are equal, so what the last has beyond that takes a call of its own.
                    let (element, rest, last) =
                        (element_type(tensor.dtype())?, count - members * run, members as c_int - 1);
                    let [own, tail] = [position, members].map(|at| data.byte_add(at * run * (bytes / count)));
                    let code = match is_gather {
                        true => sys::ncclAllGather(own, data, run, element, comm, stream),
                        false => sys::ncclReduceScatter(data, own, run, element, SUM, comm, stream),
                    };
                    match is_gather {
                        _ if rest == 0 || !matches!(code, Code::ncclSuccess | Code::ncclInProgress) => code,
                        true => sys::ncclBroadcast(tail, tail, rest, element, last, comm, stream),
                        false => sys::ncclReduce(tail, tail, rest, element, SUM, last, comm, stream),
                    }
                }
            }
        };
        check_code(code, "queue an NCCL operation").map(drop)
    }

    pub fn finalize(&self) -> Result<()> {
        // SAFETY: as in `is_ready`.
        check_code(unsafe { sys::ncclCommFinalize(self.0) }, "finalize an NCCL communicator").map(drop)
    }

    pub fn destroy(self) -> Result<()> {
        // SAFETY: `self` is consumed, so the handle is not used again.
        check_code(unsafe { sys::ncclCommDestroy(self.0) }, "destroy an NCCL communicator").map(drop)
    }

    pub fn abort(self) {
        // SAFETY: `self` is consumed, and no other thread can be inside NCCL with it.
        unsafe { sys::ncclCommAbort(self.0) };
    }
}

fn element_type(dtype: DType) -> Result<Type> {
    Ok(match dtype {
        DType::U8 => Type::ncclUint8,
        DType::U32 => Type::ncclUint32,
        DType::I32 => Type::ncclInt32,
        DType::I64 => Type::ncclInt64,
        DType::BF16 => Type::ncclBfloat16,
        DType::F16 => Type::ncclFloat16,
        DType::F32 => Type::ncclFloat32,
        DType::F64 => Type::ncclFloat64,
        _ => return Err(unsendable()),
    })
}

/// Where a contiguous tensor starts.
fn address(tensor: &Tensor) -> Result<*mut c_void> {
    let (storage, layout) = tensor.storage_and_layout();
    let (Storage::Cuda(storage), Some((start, _))) = (&*storage, layout.contiguous_offsets()) else {
        return Err(unsendable());
    };
    macro_rules! base {
        ($($dtype:ident),*) => {
            match &storage.slice {
                $(CudaStorageSlice::$dtype(slice) => slice.device_ptr(slice.stream()).0,)*
                _ => return Err(unsendable()),
            }
        };
    }
    Ok((for_dtypes!(base) as usize + start * tensor.dtype().size_in_bytes()) as *mut c_void)
}

/// cuBLAS plans a product for a count of multiprocessors. If NCCL holds one of those, the product can take twice as long.
pub(super) fn keep_products_off(device: &CudaDevice, multiprocessors: usize) -> Result<()> {
    let all = device.cuda_stream().context().attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    let all = all.trying_to("count the GPU's multiprocessors")?;
    let left = (all - multiprocessors as c_int).max(all / 2);
    // SAFETY: the handle lives as long as the device.
    let status = unsafe { cublas::sys::cublasSetSmCountTarget(*device.cublas_handle().handle(), left) };
    status.result().trying_to("tell cuBLAS how many multiprocessors it has")
}

/// cudarc's own ordering costs two events per tensor, misses some of candle's writes, and could hide a missing wait.
pub(super) fn order_by_our_events_only(device: &CudaDevice) {
    // SAFETY: candle uses one stream, and this backend orders its other streams against that one by its own events.
    unsafe { device.disable_event_tracking() }
}
