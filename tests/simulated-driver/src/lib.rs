//! Stands in for the CUDA driver, cuBLAS, cuRAND and NCCL, so that the real `cuda` build runs without a GPU.
//!
//! Kernels run from their PTX, and give real values. Ranks are threads or processes of one host. What would be wrong on
//! a GPU, even if only with unlucky timing, prints a violation and aborts the process. What the real libraries refuse
//! gets their error code, with the reason printed. A call that is not defined here does not link.
//!
//! | Module | Is |
//! |---|---|
//! | `api` | The C functions, a library to a file. All unsafe code is there. |
//! | `machine` | Devices, streams, events and memory, and the check of their order. |
//! | `ptx` | The interpreter. |
//! | `gemm`, `network` | What cuBLAS and NCCL compute. |

mod api;
mod floats;
mod gemm;
mod machine;
mod network;
mod ptx;
mod settings;

use std::fmt::Display;
use std::io::Write;

/// One write, so that the lines of several processes do not mix.
fn say(what: impl Display) {
    let _ = std::io::stderr().write_all(format!("simulated driver: {what}\n").as_bytes());
}

fn violation(what: impl Display) -> ! {
    say(format_args!("violation on thread `{}`: {what}", machine::thread_name()));
    std::process::abort()
}
