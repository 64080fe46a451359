//! `girandole train` under its older name. With no flags: a small byte-level GPT-2 on a bundled text, over 2 ranks.

use std::process::ExitCode;

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    girandole::trainer::main(girandole::trainer::Flags::parse())
}
