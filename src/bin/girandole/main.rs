//! The `girandole` command: plans pipeline schedules, and starts the processes of a job.

mod memory;
mod plan;
mod run;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use clap::Parser;

/// Pipeline-parallel training for candle models.
#[derive(Parser)]
#[command(name = "girandole", version)]
enum Command {
    /// Verify, simulate and draw a schedule. With --model, also say what each rank holds, and what fits
    Plan(Box<plan::PlanArgs>),
    /// Start one process of a program for each rank
    Run(run::RunArgs),
}

fn main() -> ExitCode {
    let (message, code) = match Command::parse() {
        Command::Run(args) => return run::run(&args),
        Command::Plan(args) => match plan::plan(&args).map(|output| std::io::stdout().write_all(output.as_bytes())) {
            Ok(Err(error)) if error.kind() != ErrorKind::BrokenPipe => (format!("cannot write the plan: {error}"), 1),
            Ok(_) => return ExitCode::SUCCESS,
            Err(message) => (message, 2),
        },
    };
    let _ = writeln!(std::io::stderr(), "error: {message}");
    ExitCode::from(code)
}
