#![doc = include_str!("../README.md")]

pub use candle_core;
pub use candle_nn;
pub use girandole_comm as comm;
pub use girandole_comm::{Communicator, LaunchOptions, Transport, launch};
pub use girandole_kernels as kernels;
pub use girandole_models as models;
pub use girandole_runtime::*;
pub use girandole_schedules as schedules;
pub use girandole_schedules::{MaxSlice, Microbatches, Offload, Partition, ScheduleKind};
