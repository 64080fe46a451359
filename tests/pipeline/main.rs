//! The library and the two command lines, as users call them. It is one binary because linking is slow.

mod checkpoints;
mod commands;
mod data;
mod faults;
mod folders;
mod layers;
mod memory;
mod reference;
mod schedule_files;
mod support;
