//! What each rank holds along a schedule, in bytes, and the search for the fastest layout within a budget.
//!
//! Bytes are `f64`, so that no model's products of sizes overflow.

mod picture;
mod rank;
mod search;
mod stage;

use serde::{Deserialize, Serialize};

pub use self::picture::Usage;
use self::rank::RankModel;
pub use self::search::{Budget, Fit, SearchResult};
use crate::{Layout, Plan, Profile, Rank, Schedule};

/// What one rank holds at its peak, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankMemory {
    /// What layers compute with.
    pub weights: u64,
    /// The sums of the weights' gradients.
    pub gradients: u64,
    /// The optimizer's state, and the f32 masters of bf16 weights.
    pub optimizer: u64,
    /// What is saved for backward passes.
    pub activations: u64,
    /// Activations and gradients on their way from or to other ranks.
    pub transfers: u64,
    /// What the running action needs for a moment, tables, and 2% for all that is not counted.
    pub workspace: u64,
}

impl RankMemory {
    /// The names of its [`parts`](Self::parts).
    pub const PARTS: [&str; 6] = ["weights", "gradients", "optimizer", "activations", "transfers", "workspace"];

    /// Its fields, in order.
    pub fn parts(&self) -> [u64; 6] {
        [self.weights, self.gradients, self.optimizer, self.activations, self.transfers, self.workspace]
    }

    /// All of it.
    pub fn total(&self) -> u64 {
        self.parts().into_iter().fold(0, u64::saturating_add)
    }
}

/// What one layer takes for one microbatch. No figure includes the layer's input.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct LayerMemory {
    /// What the next layer gets.
    pub output: f64,
    /// The tensors of candle's graph, with the output. They live until the graph's whole backward pass has ended.
    pub graph: f64,
    /// What else the forward pass saves. The layer's own backward pass frees it.
    pub saved: f64,
    /// What an input gradient leaves for the weight gradient.
    pub saved_for_weights: f64,
    /// The weight gradients that candle computes. They live as long as the graph.
    pub graph_gradients: f64,
    /// The most that the forward pass needs beyond `graph` and `saved`.
    pub forward_workspace: f64,
    /// The most that a whole backward pass needs beyond those, and beyond the output's gradient.
    pub backward_workspace: f64,
    /// The same for an input gradient.
    pub split_workspace: f64,
    /// If it ends a stage, what is kept free from the forward pass on, in case the output's gradient comes early.
    pub early_gradient: f64,
    /// What the kernels keep for its products. A rank has one such buffer, for the largest.
    pub scratch: f64,
    /// What it keeps between microbatches, if all the layers of a rank share that.
    pub shared_table: f64,
    /// Whether it takes its weight gradients in the forward pass.
    pub has_early_gradients: bool,
    /// Whether it is one node of the graph with a neighbour of this kind. The output between two such layers is freed by
    /// the second one's backward pass.
    pub shares_node: bool,
}

/// Tensors that the same layers use.
#[derive(Clone, Debug, Default)]
pub struct TensorMemory {
    /// They ascend.
    pub layers: Vec<usize>,
    /// As in [`RankMemory`].
    pub weights: f64,
    /// As in [`RankMemory`].
    pub gradients: f64,
    /// As in [`RankMemory`].
    pub optimizer: f64,
    /// What loading them, summing their gradients over replicas, or updating them needs for a moment.
    pub workspace: f64,
    /// What summing their gradients needs if some of their layers are on another rank.
    pub tied_workspace: f64,
}

/// What a model takes whatever the batch.
#[derive(Clone, Debug, Default)]
pub struct ModelMemory {
    /// All of its tensors.
    pub tensors: Vec<TensorMemory>,
}

/// One way to cut a replica's share of a batch.
#[derive(Clone, Debug)]
pub struct Load {
    /// What plans take the microbatches' sizes to be.
    pub sizes: Vec<usize>,
    /// Numbers in proportion to their times.
    pub work: Vec<usize>,
    /// The costs of the mean one.
    pub profile: Profile,
    /// Each layer's memory, for each different microbatch.
    pub shapes: Vec<Vec<LayerMemory>>,
    /// The index of each microbatch in `shapes`.
    pub shape_of: Vec<usize>,
    /// Whether earlier microbatches of the step have left their gradients.
    pub has_gradients: bool,
}

impl ModelMemory {
    /// Each rank's peak, with the layout's recomputed layers.
    pub fn peaks(&self, layout: &Layout, schedule: &Schedule, load: &Load) -> Vec<RankMemory> {
        let peak = |rank| RankModel::new(self, schedule, &layout.cuts, load, rank).peak(&layout.recomputed);
        layout.placement.each_rank().map(peak).collect()
    }

    /// Each rank's memory over the time of a step.
    pub fn usage(&self, layout: &Layout, plan: &Plan, load: &Load) -> Usage {
        let (schedule, costs) = (plan.schedule(), load.costs(&layout.cuts, &layout.recomputed));
        let levels = |rank: Rank| {
            let mut levels = Vec::new();
            let model = RankModel::new(self, schedule, &layout.cuts, load, rank);
            model.walk(&layout.recomputed, |during, after| levels.push([during.in_bytes(), after.in_bytes()]));
            levels
        };
        Usage::new(&schedule.timeline(&costs), layout.placement.each_rank().map(levels))
    }

    /// The fewest layers to recompute so that every rank fits `budget`, and the step's time with them. If the
    /// layout's own must stay, `is_open` is false. The error is the least budget that would do.
    pub fn fit(
        &self,
        layout: &Layout,
        schedule: &Schedule,
        load: &Load,
        budget: u64,
        is_open: bool,
    ) -> Result<(Vec<bool>, f64), u64> {
        let fixed = (!is_open).then_some(&layout.recomputed[..]);
        let (mut recomputed, mut least) = (vec![false; layout.recomputed.len()], 0);
        for rank in layout.placement.each_rank() {
            let choice = RankModel::new(self, schedule, &layout.cuts, load, rank).choose(budget, fixed);
            choice.recomputed.iter().for_each(|&layer| recomputed[layer] = true);
            least = least.max(choice.peak);
        }
        let time = schedule.makespan(&load.costs(&layout.cuts, &recomputed));
        if least <= budget { Ok((recomputed, time)) } else { Err(least) }
    }
}

impl Load {
    fn costs(&self, cuts: &[usize], recomputed: &[bool]) -> crate::Costs {
        self.profile.recomputing(recomputed).costs(cuts).sizes(&self.work)
    }
}
