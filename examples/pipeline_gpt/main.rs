//! Trains GPT-2 or Llama through a pipeline. With no flags: a small byte-level GPT-2 on a bundled text, over 2 ranks.

mod console;
mod flags;
mod job;
mod metrics;
mod outputs;
mod train;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

/// A step frees and allocates the same large buffers again and again. The system's allocator hands them back to the
/// kernel each time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// One write, so that the messages of several processes do not mix.
fn complain(message: String) {
    let _ = std::io::stderr().write_all(message.as_bytes());
}

fn main() -> ExitCode {
    let job = match job::Job::prepare(flags::Flags::parse()) {
        Ok(job) => job,
        Err(message) => {
            complain(format!("error: {message}\n"));
            return ExitCode::from(2);
        }
    };
    match girandole::launch(&job.launch, |comm| train::train(&job, comm)) {
        Ok(_) => ExitCode::SUCCESS,
        Err(error) => {
            complain(format!("{error}\n"));
            ExitCode::from(if error.is_usage() { 2 } else { 1 })
        }
    }
}
