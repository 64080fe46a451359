//! The `cuda` build on the simulated driver. `tests/simulated-gpu.sh` runs these, one at a time.
//!
//! Those under `values` also run on a real GPU, through `tests/gpu.sh`. That holds the simulation to the hardware.
#![cfg(feature = "cuda")]

mod attention_costs;
#[path = "../pipeline/candle_cases.rs"]
mod candle_cases;
#[path = "../pipeline/candle_operations.rs"]
mod candle_operations;
mod cards;
mod copies;
mod costs;
mod counts;
mod driver;
mod errors;
#[path = "../pipeline/example_cases.rs"]
mod example_cases;
mod faults;
#[path = "../pipeline/forecast_cases.rs"]
mod forecast_cases;
mod forecasts;
mod gpu;
#[path = "../pipeline/kernel_cases.rs"]
mod kernel_cases;
mod offload;
mod overlap;
#[path = "../pipeline/schedule_files.rs"]
mod schedule_files;
mod streams;
mod training;
mod values;
mod weights;
