//! The simulated driver's own interface. It is looked up at run time, so that these tests also link on a real one.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char};
use std::time::Duration;

use girandole_comm::{LaunchOptions, Transport};

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Calls a function of `tests/simulated-driver/src/api/control.rs`.
macro_rules! call {
    ($name:literal, fn($($type:ty),*) $(-> $result:ty)?, $($argument:expr),*) => {
        // SAFETY: the signature is that of the function with this name.
        unsafe {
            let function = libc::dlsym(libc::RTLD_DEFAULT, $name.as_ptr());
            assert!(!function.is_null(), "run this test through tests/simulated-gpu.sh");
            std::mem::transmute::<*mut libc::c_void, extern "C" fn($($type),*) $(-> $result)?>(function)($($argument),*)
        }
    };
}

pub fn pause(device: usize, paused: bool) {
    call!(c"simulated_pause", fn(usize, bool), device, paused);
}

pub fn show_gpus(count: usize, own_only: bool) {
    call!(c"simulated_show", fn(usize, bool), count, own_only);
}

pub fn break_network(device: usize) {
    call!(c"simulated_break_network", fn(usize), device);
}

/// The bytes that the kernels whose names start with `prefix` have moved since the last time.
pub fn take_traffic(prefix: &str) -> u64 {
    let prefix = std::ffi::CString::new(prefix).unwrap();
    call!(c"simulated_take_traffic", fn(*const c_char) -> u64, prefix.as_ptr())
}

/// Resets the machine and its log.
pub fn job(ranks: usize) -> LaunchOptions {
    show_gpus(8, false);
    Log::take();
    LaunchOptions::new(ranks).transport(Transport::Nccl).in_process(true).threads(1).timeout(Duration::from_secs(30))
}

#[derive(Debug)]
pub struct Call {
    pub thread: String,
    pub device: usize,
    pub stream: usize,
    pub name: String,
    pub detail: String,
}

pub struct Log(pub Vec<Call>);

impl Log {
    /// The calls since the last time.
    pub fn take() -> Self {
        let text = call!(c"simulated_take_log", fn() -> *const c_char,);
        // SAFETY: the driver returns a C string, and never frees it.
        let text = unsafe { CStr::from_ptr(text) }.to_str().unwrap();
        let parse = |line: &str| {
            let [thread, device, stream, name, detail] = line.split('|').collect::<Vec<_>>().try_into().unwrap();
            let (device, stream) = (device.parse().unwrap(), stream.parse().unwrap());
            Call { thread: thread.into(), device, stream, name: name.into(), detail: detail.into() }
        };
        Self(text.lines().map(parse).collect())
    }

    pub fn on<'a>(&'a self, device: usize, name: &'a str) -> impl Iterator<Item = &'a Call> {
        self.0.iter().filter(move |call| call.device == device && call.name == name)
    }

    pub fn count(&self, device: usize, name: &str) -> usize {
        self.on(device, name).count()
    }

    pub fn streams(&self, device: usize, name: &str) -> BTreeSet<usize> {
        self.on(device, name).map(|call| call.stream).collect()
    }

    /// Checks that the threads of rank N have touched device N and no other.
    pub fn assert_each_rank_kept_to_its_device(&self) {
        assert!(!self.0.is_empty());
        for call in &self.0 {
            assert_eq!(call.thread.split(' ').nth(1), Some(&*call.device.to_string()), "{call:?}");
        }
    }
}
