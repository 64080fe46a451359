//! `girandole train` under its older name. With no flags: a small byte-level GPT-2 on a bundled text, over 2 ranks.

#[global_allocator]
static ALLOCATOR: girandole_cli::Allocator = girandole_cli::Allocator;

fn main() -> std::process::ExitCode {
    girandole_cli::train()
}
