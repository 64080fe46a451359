//! What only the simulated driver can see. `tests/simulated-gpu.sh` runs these, one at a time.
#![cfg(feature = "cuda")]

mod copies;
mod driver;
#[path = "../pipeline/schedule_files.rs"]
mod schedule_files;
mod streams;
mod training;
