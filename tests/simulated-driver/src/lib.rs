//! Stands in for the CUDA driver, cuBLAS, cuRAND and NCCL, so that the real `cuda` build runs without a GPU.
//!
//! It has devices, streams and events, and moves real bytes between ranks, which are threads of one process. Kernels do
//! not run, except those that copy or add. A call that would be wrong on a GPU, even if only with unlucky timing,
//! prints a violation and aborts the process.
//!
//! `machine` is the model. `cuda` and `nccl` are the C interfaces to it, and this file is the tests' own.
#![allow(unsafe_code, reason = "a C library")]
#![allow(non_snake_case, clippy::too_many_arguments, reason = "the names and signatures are NVIDIA's")]

mod cuda;
mod machine;
mod nccl;

use std::ffi::{CString, c_char};

use machine::with;

/// Returns the calls since the last time, a line each: `thread|device|stream|call|detail`. The text is never freed.
#[unsafe(no_mangle)]
extern "C" fn simulated_take_log() -> *const c_char {
    CString::new(with(|machine| std::mem::take(&mut machine.log))).unwrap_or_default().into_raw()
}

/// Stops or resumes all work on a device, as a long kernel would.
#[unsafe(no_mangle)]
extern "C" fn simulated_pause(device: usize, paused: bool) {
    with(|machine| machine.devices[device].paused = paused);
}

/// Shows every rank this many GPUs or, with `own`, each rank just its own, numbered 0.
#[unsafe(no_mangle)]
extern "C" fn simulated_show(count: usize, own: bool) {
    with(|machine| (machine.hidden_devices, machine.own_device_only) = (machine::DEVICES - count, own));
}

/// Makes the communicators on a device report an error, as after a network failure.
#[unsafe(no_mangle)]
extern "C" fn simulated_break_network(device: usize) {
    with(|machine| machine.nccl.break_network(device));
}
