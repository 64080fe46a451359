//! The library and the two command lines, as users call them. It is one binary because linking is slow.

mod adapters;
mod budgets;
mod candle_cases;
mod candle_layers;
mod candle_operations;
mod checkpoints;
mod checks;
mod commands;
mod coupled_losses;
mod data;
mod example_cases;
mod examples;
mod exports;
mod faults;
mod folders;
mod forecast_cases;
mod forecasts;
mod generation;
mod groups;
#[allow(unsafe_code)]
#[path = "../../benches/pipeline/heap.rs"]
mod heap;
mod kernel_cases;
mod kernels;
mod layers;
mod lost_work;
mod memory;
mod metrics;
mod operations;
mod own_layers;
mod planning;
mod processes;
mod programs;
mod ragged;
mod reference;
mod replicas;
mod reported;
mod run_faults;
mod run_folders;
mod saved_weights;
mod schedule_files;
mod slices;
mod support;
mod wrappers;
mod wrong_tokens;
