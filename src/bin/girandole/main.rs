//! The `girandole` command: trains, runs and exports language models, plans pipelines, and starts a job's processes.

mod export;
mod generate;
mod memory;
mod plan;
mod run;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use clap::Parser;
use girandole::trainer;

/// A step frees and allocates the same large buffers again and again. The system's allocator hands them back to the
/// kernel each time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Pipeline-parallel training for candle models.
#[derive(Parser)]
#[command(name = "girandole", version)]
enum Command {
    /// Train a language model. With no flags: a small byte-level GPT-2 on short stories, over 2 ranks
    #[command(name = "train")]
    Train(Box<trainer::Flags>),
    /// Continue a prompt, through a pipeline
    Generate(generate::GenerateArgs),
    /// Write a Hugging Face folder from a checkpoint
    Export(export::ExportArgs),
    /// Verify, simulate and draw a schedule. With --model, also say what each rank holds, and what fits
    Plan(Box<plan::PlanArgs>),
    /// Start one process of a program for each rank
    Run(run::RunArgs),
}

fn main() -> ExitCode {
    let output = match Command::parse() {
        Command::Train(flags) => return trainer::main(*flags),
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
