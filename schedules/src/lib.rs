//! Pipeline schedules as data: generate, verify, simulate, search and draw.
//!
//! A [`Planner`] turns settings into a [`Layout`], which says where each layer lives. The layout gives a verified
//! [`Plan`] for each list of microbatch sizes: the steps that every rank runs, transfers included.
//!
//! ```
//! use girandole_schedules::{Planner, Rank, ScheduleKind, StageId};
//!
//! let layout = Planner::new(ScheduleKind::OneFOneB, 2, 10).layout(None, &[])?;
//! assert_eq!(layout.layers(StageId(1)), 5..10);
//!
//! let plan = layout.plan(&[3, 1, 3])?;
//! assert_eq!(plan.schedule().to_csv(), "0F0,0F1,0B0,0F2,0B1,0B2\n1F0,1B0,1F1,1B1,1F2,1B2\n");
//! assert_eq!(plan.steps(Rank(0)).len(), 12);
//! println!("{}", plan.simulate().to_text(80, false));
//! # Ok::<(), girandole_schedules::Error>(())
//! ```
//!
//! This crate knows nothing of tensors, threads or sockets, and all its results are deterministic.

mod action;
mod balance;
mod costs;
mod csv;
mod draw;
mod error;
mod generators;
mod handover;
mod kind;
mod layout;
mod limits;
pub mod memory;
mod microbatches;
mod offload;
mod partition;
mod parts;
mod placement;
mod plan;
mod planner;
mod reduction;
mod schedule;
mod search;
mod slices;
mod timeline;
mod verify;

pub use action::{Action, ActionKind, Microbatch, Rank, StageId, Step, Transfer};
pub use costs::{Cost, Costs, Profile};
pub use error::{Error, Result};
pub use kind::ScheduleKind;
pub use layout::Layout;
pub use memory::RankMemory;
pub use microbatches::{MaxSlice, Microbatches};
pub use offload::{Cargo, HostCopy, Offload};
pub use partition::Partition;
pub use parts::Parts;
pub use placement::Placement;
pub use plan::Plan;
pub use planner::Planner;
pub use schedule::Schedule;
pub use slices::Slices;
pub use timeline::Timeline;
