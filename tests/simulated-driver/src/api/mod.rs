//! The C functions that cudarc calls. Handles and device addresses are plain numbers.
#![allow(unsafe_code, reason = "a C library")]
#![allow(non_snake_case, clippy::too_many_arguments, reason = "the names and signatures are NVIDIA's")]

/// Defines C functions that return 0 after running their body, unless it returns another code.
macro_rules! calls {
    ($($(#[$meta:meta])* fn $name:ident($($argument:tt: $type:ty),*) $body:block)*) => {
        $($(#[$meta])*
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> std::ffi::c_int {
            $body;
            0
        })*
    };
}

mod control;
mod cublas;
mod curand;
mod devices;
mod kernels;
mod memory;
mod nccl;
mod streams;

use std::ffi::c_int;
use std::fmt::Display;

/// Where a C function puts a result.
type Out<'a, T> = &'a mut std::mem::MaybeUninit<T>;

/// The values of `CUresult` in use.
mod code {
    use std::ffi::c_int;

    pub const INVALID_VALUE: c_int = 1;
    pub const OUT_OF_MEMORY: c_int = 2;
    pub const INVALID_DEVICE: c_int = 101;
    pub const NOT_FOUND: c_int = 500;
    pub const NOT_READY: c_int = 600;
}

/// Fails a call as the real library would, and also says why.
fn refuse(code: c_int, reason: impl Display) -> c_int {
    crate::say(format_args!("refused: {reason}"));
    code
}

/// Linked by candle, but of no use to a pipeline.
macro_rules! not_simulated {
    ($($name:ident)*) => {
        $(#[unsafe(no_mangle)]
        extern "C" fn $name() -> c_int {
            crate::violation(concat!(stringify!($name), " is not simulated"))
        })*
    };
}
not_simulated!(cuCtxDestroy_v2 cuMemAlloc_v2 cuMemFree_v2 cuMemcpyPeerAsync cuModuleLoad cuStreamIsCapturing);
