//! Executes PTX, one warp at a time. It knows nothing of streams or devices, and has no unsafe code.
//!
//! ```text
//! text -> syntax::Module -> decode -> Kernel -> launch::run -> a Warp steps through it, on a Block's memory
//! ```
//!
//! To add an instruction, decode it in the file of its family, under `instructions`.
#![deny(unsafe_code)]

mod block;
mod decode;
mod instructions;
mod kernel;
mod launch;
mod operands;
mod shared;
mod symbols;
mod syntax;
mod tokens;
mod types;
mod warp;

pub use self::block::{Executed, Region};
pub use self::decode::decode;
pub use self::kernel::Kernel;
pub use self::launch::{Launch, run};
pub use self::syntax::Module;

/// The error is a sentence for the test's output.
pub type Result<T = ()> = std::result::Result<T, String>;
