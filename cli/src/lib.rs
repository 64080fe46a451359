//! The `girandole` command: trains, runs and exports language models, plans pipelines, and starts a job's processes.
//!
//! It is no part of the library, and any version may change it.

pub mod adapter_flags;
mod advice;
mod data_flags;
mod data_progress;
mod eval;
mod export;
pub mod flags;
mod generate;
mod inference;
mod memory;
mod model_flags;
mod pairs;
mod paths;
mod plan;
mod plan_json;
mod run;
mod saved;
mod train;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};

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
    /// Give a model's loss and perplexity on some data
    Eval(eval::EvalArgs),
    /// Continue a prompt, or hold a conversation, through a pipeline
    Generate(generate::GenerateArgs),
    /// Write a Hugging Face folder from a checkpoint, or from an adapter and its base
    Export(export::ExportArgs),
    /// Verify, simulate and draw a schedule. With --model, also say what each rank holds, and what fits
    Plan(Box<plan::PlanArgs>),
    /// Start one process of a program for each rank
    Run(run::RunArgs),
}

/// `girandole train` alone, with the process's arguments as its flags. Call it while the process has one thread.
pub fn train() -> ExitCode {
    train::main(&train::incomplete(train::Flags::command()).get_matches())
}

/// The whole command. Call it while the process has one thread.
pub fn main() -> ExitCode {
    let matches = Command::command().mut_subcommand("train", train::incomplete).get_matches();
    let output = match Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()) {
        Command::Train(_) => return train::main(matches.subcommand_matches("train").expect("it is the subcommand")),
        Command::Eval(args) => eval::eval(&args),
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
    let _ = writeln!(std::io::stderr(), "error: {}", girandole_runtime::printable(&message));
    ExitCode::from(code)
}
