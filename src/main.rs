//! The `girandole` command.

#[global_allocator]
static ALLOCATOR: girandole_cli::Allocator = girandole_cli::Allocator;

fn main() -> std::process::ExitCode {
    girandole_cli::main()
}
