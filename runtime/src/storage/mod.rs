//! Tensors on disk: safetensors files, pretrained weights, checkpoints and exports.

mod checkpoint;
mod export;
mod files;
mod lock;
mod pretrained;
mod sharded;
mod snapshot;
mod tensor_file;

pub use self::checkpoint::Checkpoint;
pub(crate) use self::checkpoint::{CheckpointEntry, Checkpointer, RunState};
pub use self::export::Export;
pub use self::files::replace_file;
pub use self::lock::FolderLock;
pub use self::pretrained::Pretrained;
pub(crate) use self::sharded::{ShardedWriter, Stored};
use self::snapshot::Snapshot;
pub use self::tensor_file::TensorFile;
