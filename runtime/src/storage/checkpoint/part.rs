//! One rank's file of a checkpoint, written at once or by a thread from a snapshot.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::thread::JoinHandle;

use super::manifest::{Weight, part_name, state_name};
use crate::error::{Error, Result};
use crate::storage::files::unshared;
use crate::storage::{ShardedWriter, Snapshot, Stored};

/// A weight or a buffer, and its optimizer state. The state's tensors are named by their keys.
pub(crate) struct CheckpointEntry {
    pub weight: Stored,
    pub state: Vec<Stored>,
    /// The replica that writes them.
    pub writer: usize,
}

impl CheckpointEntry {
    pub fn bytes(&self) -> u64 {
        self.state.iter().chain([&self.weight]).map(|stored| stored.form().bytes() as u64).sum()
    }
}

/// The manifest's entries for what a rank wrote.
type Written = Result<BTreeMap<String, Weight>>;

pub(super) enum Writing {
    Done(Written),
    Thread(JoinHandle<Written>, Snapshot),
}

impl Writing {
    pub fn start(
        folder: PathBuf,
        writer: &ShardedWriter,
        entries: Vec<CheckpointEntry>,
        in_background: bool,
    ) -> Result<Self> {
        let mut lists: Vec<_> = writer.replicas.ranks().iter().map(|_| Vec::new()).collect();
        let (mut weights, part) = (BTreeMap::new(), writer.comm.rank());
        for CheckpointEntry { weight, state, writer: replica } in entries {
            let name = weight.name.clone();
            if replica == writer.replica {
                let optimizer = state.iter().map(|tensor| (tensor.name.clone(), 0)).collect();
                let (dtype, shape) = (weight.dtype.as_str().into(), weight.form().shape.dims().into());
                weights.insert(name.clone(), Weight { part, dtype, shape, crc32: 0, optimizer });
            }
            lists[replica].push(weight);
            lists[replica].extend(state.into_iter().map(|own| Stored { name: state_name(&name, &own.name), ..own }));
        }
        let (lists, path) = (Vec::from_iter(lists.iter().map(Vec::as_slice)), folder.join(part_name(part)));
        let with_checksums = move |checksums: Result<BTreeMap<String, u32>>| {
            let checksums = checksums.map_err(unshared(&folder))?;
            for (name, weight) in &mut weights {
                weight.crc32 = checksums[name.as_str()];
                weight.optimizer.iter_mut().for_each(|(key, crc32)| *crc32 = checksums[state_name(name, key).as_str()]);
            }
            Ok(weights)
        };
        if !in_background {
            return Ok(Self::Done(with_checksums(writer.write(&path, &lists))));
        }
        let snapshot = writer.snapshot(&lists)?;
        let own = snapshot.clone();
        Ok(Self::Thread(std::thread::spawn(move || with_checksums(own.write(&path))), snapshot))
    }

    /// Lets the tensors change.
    pub fn preserve(&self) -> Result<()> {
        if let Self::Thread(_, snapshot) = self { snapshot.preserve() } else { Ok(()) }
    }

    pub fn is_done(&self) -> bool {
        !matches!(self, Self::Thread(thread, _) if !thread.is_finished())
    }

    pub fn wait(self) -> Written {
        match self {
            Self::Done(written) => written,
            Self::Thread(thread, _) => thread.join().map_err(|_| Error::Invalid("writing a part panicked".into()))?,
        }
    }
}
