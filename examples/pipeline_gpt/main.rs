//! Trains GPT-2 or Llama through a pipeline. With no flags: a small byte-level GPT-2 on a bundled text, over 2 ranks.

mod console;
mod flags;
mod job;
mod metrics;
mod train;

use std::process::ExitCode;

use clap::Parser;

/// A step frees and allocates the same large buffers again and again. The system's allocator hands them back to the
/// kernel each time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let job = match job::Job::prepare(flags::Flags::parse()) {
        Ok(job) => job,
        Err(message) => {
            eprintln!("error: {message}");
            return ExitCode::from(2);
        }
    };
    match girandole::launch(&job.launch, |comm| train::train(&job, comm)) {
        Ok(_) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::from(if error.is_usage() { 2 } else { 1 })
        }
    }
}
