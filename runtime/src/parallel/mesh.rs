//! A rank's place in the job.

use girandole_comm::{Communicator, Group};
use girandole_schedules::Rank;

/// Ranks `0..depth` of the job are replica 0, the next `depth` are replica 1, and so on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mesh {
    /// Within its replica.
    pub rank: Rank,
    pub replica: usize,
    pub depth: usize,
    pub replicas: usize,
}

impl Mesh {
    /// Of this rank. The replicas divide the job's ranks.
    pub fn of(comm: &Communicator, replicas: usize) -> Self {
        let depth = comm.world_size() / replicas;
        Self { rank: Rank(comm.rank() % depth), replica: comm.rank() / depth, depth, replicas }
    }

    /// Of the job's rank 0.
    pub fn first(depth: usize, replicas: usize) -> Self {
        Self { rank: Rank(0), replica: 0, depth, replicas }
    }

    /// The job's ranks that have this place in their replicas.
    pub fn replicas_of(&self, rank: Rank) -> Group {
        Group::new((0..self.replicas).map(|replica| Self { replica, ..*self }.peer(rank)))
    }

    /// This rank, and those that hold the same stages in the other replicas.
    pub fn own_replicas(&self) -> Group {
        self.replicas_of(self.rank)
    }

    /// The job's number for a rank of this replica.
    pub fn peer(&self, rank: Rank) -> usize {
        self.replica * self.depth + rank.0
    }
}
