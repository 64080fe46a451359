//! The tests' own interface to the machine.

use std::ffi::{CStr, CString, c_char};

use crate::machine::{EXECUTED, machine};
use crate::ptx::Executed;

/// Returns the calls since the last time, a line each: `thread|device|stream|call|detail`. The text is never freed.
#[unsafe(no_mangle)]
extern "C" fn simulated_take_log() -> *const c_char {
    CString::new(machine().log.replace(String::new()).unwrap_or_default()).unwrap_or_default().into_raw()
}

/// Returns what the kernels whose names start with `prefix` have done since the last time.
#[unsafe(no_mangle)]
extern "C" fn simulated_take_executed(prefix: *const c_char) -> Executed {
    // SAFETY: the caller passes a C string.
    let prefix = unsafe { CStr::from_ptr(prefix) }.to_string_lossy();
    let mut all = EXECUTED.lock();
    all.extract_if(.., |name, _| name.starts_with(&*prefix)).fold(Executed::default(), |sum, (_, own)| sum + own)
}

/// Stops or resumes all work on a device, as a long kernel would.
#[unsafe(no_mangle)]
extern "C" fn simulated_pause(device: usize, is_paused: bool) {
    machine().devices[device].is_paused.set(is_paused);
}

/// Shows every rank this many GPUs or, with `own`, each rank just its own, numbered 0.
#[unsafe(no_mangle)]
extern "C" fn simulated_show(count: usize, own: bool) {
    let mut machine = machine();
    (machine.visible, machine.own_device_only) = ((0..count).collect(), own);
}

/// Makes the communicators on a device report an error, as after a network failure.
#[unsafe(no_mangle)]
extern "C" fn simulated_break_network(device: usize) {
    super::nccl::break_network(device);
}
