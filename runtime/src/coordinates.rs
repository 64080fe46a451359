//! A rank's place in the job.

use girandole_comm::Group;
use girandole_schedules::Rank;

use crate::Choices;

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
    /// Of the job's rank 0.
    pub fn first(depth: usize, choices: &Choices) -> Self {
        Self { rank: Rank(0), replica: 0, depth, replicas: choices.replicas }
    }

    /// The job's ranks that have this place in their replicas.
    pub fn replicas_of(&self, rank: Rank) -> Group {
        Group::new((0..self.replicas).map(|replica| Self { replica, ..*self }.peer(rank)))
    }

    /// The job's number for a rank of this replica.
    pub fn peer(&self, rank: Rank) -> usize {
        self.replica * self.depth + rank.0
    }
}
