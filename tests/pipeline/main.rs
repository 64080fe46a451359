//! The library and the two command lines, as users call them. It is one binary because linking is slow.

mod budgets;
mod checkpoints;
mod commands;
mod data;
mod exports;
mod faults;
mod folders;
mod forecast_cases;
mod forecasts;
#[allow(unsafe_code)]
#[path = "../../benches/pipeline/heap.rs"]
mod heap;
mod kernel_cases;
mod kernels;
mod layers;
mod lost_work;
mod memory;
mod processes;
mod programs;
mod ragged;
mod reference;
mod replicas;
mod schedule_files;
mod support;
mod wrong_tokens;
