//! The library and the two command lines, as users call them. It is one binary because linking is slow.

mod checkpoints;
mod commands;
mod data;
mod exports;
mod faults;
mod folders;
mod kernel_cases;
mod kernels;
mod layers;
mod lost_work;
mod memory;
mod processes;
mod programs;
mod ragged;
mod reference;
mod schedule_files;
mod support;
mod wrong_tokens;
