//! A rank's place in the job.

use girandole_schedules::Rank;

/// Ranks `0..depth` of the job are replica 0, the next `depth` are replica 1, and so on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Coordinates {
    /// Within its replica.
    pub rank: Rank,
    pub replica: usize,
    pub depth: usize,
    pub replicas: usize,
}

impl Coordinates {
    /// The job's number for a rank of this replica.
    pub fn peer(&self, rank: Rank) -> usize {
        self.replica * self.depth + rank.0
    }
}
