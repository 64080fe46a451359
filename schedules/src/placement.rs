//! Which rank holds which stage.

use crate::{Rank, StageId};

/// The rank of each stage. Every rank has at least one stage; a rank's stages are its *chunks*.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    rank_of: Vec<Rank>,
    stages_of: Vec<Vec<StageId>>,
}

impl Placement {
    pub(crate) fn new(ranks: usize, rank_of: Vec<Rank>) -> Self {
        let mut stages_of = vec![Vec::new(); ranks];
        for (stage, rank) in rank_of.iter().enumerate() {
            stages_of[rank.0].push(StageId(stage));
        }
        Self { rank_of, stages_of }
    }

    /// Stages go round the ranks: 0 1 2 0 1 2.
    pub(crate) fn looped(ranks: usize, chunks: usize) -> Self {
        Self::new(ranks, (0..ranks * chunks).map(|stage| Rank(stage % ranks)).collect())
    }

    /// Stages go down the ranks and up again: 0 1 2 2 1 0.
    pub(crate) fn v(ranks: usize, chunks: usize) -> Self {
        let down_and_up = (0..ranks).chain((0..ranks).rev()).cycle();
        Self::new(ranks, down_and_up.take(ranks * chunks).map(Rank).collect())
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.stages_of.len()
    }

    /// The number of stages.
    pub fn stages(&self) -> usize {
        self.rank_of.len()
    }

    /// The rank that runs a stage. Panics if there is no such stage.
    pub fn rank_of(&self, stage: StageId) -> Rank {
        self.rank_of[stage.0]
    }

    /// A rank's stages in ascending order. Panics if there is no such rank.
    pub fn stages_of(&self, rank: Rank) -> impl Iterator<Item = StageId> {
        self.chunks_of(rank).iter().copied()
    }

    pub(crate) fn chunks_of(&self, rank: Rank) -> &[StageId] {
        &self.stages_of[rank.0]
    }

    /// The most chunks that one rank has.
    pub(crate) fn chunks(&self) -> usize {
        self.stages_of.iter().map(Vec::len).max().unwrap_or(0)
    }

    pub(crate) fn each_rank(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.ranks()).map(Rank)
    }

    /// Both directions between the ranks of neighbouring stages, sorted.
    pub(crate) fn links(&self) -> Vec<(Rank, Rank)> {
        let neighbours = self.rank_of.windows(2).filter(|pair| pair[0] != pair[1]);
        let mut links: Vec<_> = neighbours.flat_map(|pair| [(pair[0], pair[1]), (pair[1], pair[0])]).collect();
        links.sort_unstable();
        links.dedup();
        links
    }
}
