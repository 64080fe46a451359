//! The `girandole` command: trains, runs and exports language models, plans pipelines, and starts a job's processes.
//!
//! It is no part of the library, and any version may change it.

pub mod adapter_flags;
mod export;
pub mod flags;
mod generate;
mod memory;
mod plan;
mod run;
mod train;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use clap::Parser;

/// A step frees and allocates the same large buffers again and again. The system's allocator hands them back to the
/// kernel each time.
pub use mimalloc::MiMalloc as Allocator;

/// Pipeline-parallel training for candle models.
#[derive(Parser)]
#[command(name = "girandole", version)]
enum Command {
    /// Train a language model. With no flags: a small byte-level GPT-2 on short stories, over 2 ranks
    #[command(name = "train")]
    Train(Box<train::Flags>),
    /// Continue a prompt, through a pipeline
    Generate(generate::GenerateArgs),
    /// Write a Hugging Face folder from a checkpoint
    Export(export::ExportArgs),
    /// Verify, simulate and draw a schedule. With --model, also say what each rank holds, and what fits
    Plan(Box<plan::PlanArgs>),
    /// Start one process of a program for each rank
    Run(run::RunArgs),
}

/// `girandole train` alone, with the process's arguments as its flags. Call it while the process has one thread.
pub fn train() -> ExitCode {
    train::main(train::Flags::parse())
}

/// The whole command. Call it while the process has one thread.
pub fn main() -> ExitCode {
    let output = match Command::parse() {
        Command::Train(flags) => return train::main(*flags),
        Command::Run(args) => return run::run(&args),
        Command::Generate(args) => generate::generate(&args),
        Command::Export(args) => export::export(&args),
        Command::Plan(args) => plan::plan(&args).map_err(|refusal| (refusal, 2)),
    };
    let (message, code) = match output.map(|output| std::io::stdout().write_all(output.as_bytes())) {
        Ok(Err(error)) if error.kind() != ErrorKind::BrokenPipe => (format!("cannot write the output: {error}"), 1),
        Ok(_) => return ExitCode::SUCCESS,
        Err(failure) => failure,
    };
    let _ = writeln!(std::io::stderr(), "error: {message}");
    ExitCode::from(code)
}
