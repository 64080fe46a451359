//! Trains GPT-2 or Llama through a pipeline. With no flags: a small byte-level GPT-2 on a bundled text, over 2 ranks.

mod console;
mod flags;
mod job;
mod metrics;
mod outputs;
mod settings;
mod trace;
mod train;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

use crate::job::Job;
use crate::settings::Settings;
use crate::train::Ending;

/// A step frees and allocates the same large buffers again and again. The system's allocator hands them back to the
/// kernel each time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// How each rank of this process ended. The outer error is a refusal of the input.
fn run(flags: flags::Flags) -> Result<girandole::comm::Result<Vec<Ending>>, String> {
    let settings = Settings::check(flags)?;
    let launch = settings.launch.clone();
    if settings.starts_workers() {
        drop(settings);
        return Ok(girandole::launch(&launch, |_| unreachable!("ranks run in the workers")));
    }
    let job = Job::prepare(settings)?;
    Ok(girandole::launch(&launch, |comm| train::train(&job, comm)))
}

fn main() -> ExitCode {
    let (message, code) = match run(flags::Flags::parse()) {
        Ok(Ok(ranks)) if ranks.iter().all(|&ending| ending == Ending::Complete) => return ExitCode::SUCCESS,
        Ok(Ok(ranks)) if ranks.contains(&Ending::Refused) => return ExitCode::from(2),
        Ok(Ok(_)) => ("error: the run is complete but for the output that could not be written".into(), 1),
        Ok(Err(error)) => (error.to_string(), if error.is_usage() { 2 } else { 1 }),
        Err(refusal) => (format!("error: {refusal}"), 2),
    };
    // One write, so that the messages of several processes do not mix.
    let _ = std::io::stderr().write_all(format!("{message}\n").as_bytes());
    ExitCode::from(code)
}
