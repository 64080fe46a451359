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

pub fn is_simulated() -> bool {
    // SAFETY: the name is a C string.
    !unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"simulated_pause".as_ptr()) }.is_null()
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

/// As in the driver's `ptx/block.rs`.
#[repr(C)]
pub struct Executed {
    pub moved_bytes: u64,
    pub loaded_matrices: u64,
    pub matrix_products: u64,
}

/// What the kernels whose names start with `prefix` have done since the last time.
pub fn take_executed(prefix: &str) -> Executed {
    let prefix = std::ffi::CString::new(prefix).unwrap();
    call!(c"simulated_take_executed", fn(*const c_char) -> Executed, prefix.as_ptr())
}

/// The driver reads its settings once. So a test that needs others runs again in a process that has them, and this
/// returns whether it is that process. In the first one, it fails if the second does.
pub fn is_on_host_with(variables: &[(&str, &str)]) -> bool {
    const HOST: &str = "SIMULATED_TEST_HOST";
    let host = format!("{variables:?}");
    if let Ok(own) = std::env::var(HOST) {
        return own == host;
    }
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child.args(["--ignored", "--nocapture", "--exact", std::thread::current().name().unwrap()]);
    let output = child.env(HOST, &host).envs(variables.iter().copied()).output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success() && stdout.contains("1 passed"), "with {host}: {stdout}{stderr}");
    print!("{stdout}");
    false
}

/// The same for a host that only counts, with a card of this compute capability.
pub fn is_on_counting_host(capability: &str) -> bool {
    let folder = crate::gpu::built("counts");
    std::fs::create_dir_all(&folder).unwrap();
    is_on_host_with(&[("SIMULATED_COUNT_INTO", folder.to_str().unwrap()), ("SIMULATED_COMPUTE_CAP", capability)])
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
