//! Tensors between ranks over threads, TCP and NCCL, with a deadline on every wait.
//!
//! ```
//! use candle_core::Tensor;
//! use girandole_comm::{Group, LaunchOptions, launch};
//!
//! let sums = launch(&LaunchOptions::new(3), |comm| {
//!     let mine = Tensor::new(comm.rank() as f32, comm.device())?;
//!     Ok(comm.all_reduce(&mine, &Group::world(3))?.to_scalar::<f32>()?)
//! })?;
//! assert_eq!(sums, [3.0; 3]);
//! # Ok::<(), girandole_comm::Error>(())
//! ```
//!
//! From the top down: [`launch()`] starts the ranks and gives each a [`Communicator`]. Its messages pass through the
//! rank's `endpoint`, which matches tags in an `inbox` and has a backend, `threads` or `tcp`, move the bytes. On GPUs
//! only headers go that way, and `nccl` moves the tensors. Every wait goes through the rank's `monitor`, so it has a
//! deadline, ends when any rank fails, and shows in the `report`.

mod bytes;
mod collectives;
mod communicator;
mod endpoint;
mod error;
mod gpu;
mod handle;
mod header;
mod in_place;
mod inbox;
mod launch;
mod message;
mod monitor;
#[cfg(feature = "cuda")]
mod nccl;
mod os;
mod report;
mod tcp;
mod threads;

pub use communicator::Communicator;
pub use error::{Error, Result};
pub use gpu::{GpuInfo, visible_gpus};
pub use handle::{Mark, RecvHandle, SendHandle};
pub use in_place::{CollectiveHandle, InPlace};
pub use launch::{LaunchOptions, Transport, Workers, launch};
pub use message::{Group, Message};
