//! What each rank holds along a schedule, in bytes, and the search for the fastest layout within a budget.
//!
//! Bytes are `f64`, so that no model's products of sizes overflow.

mod candidate;
mod host;
mod picture;
mod rank;
mod search;
mod stage;

use serde::{Deserialize, Serialize};

pub use self::host::HostMemory;
pub use self::picture::Usage;
use self::rank::RankModel;
pub use self::search::{Budget, Fit, SearchResult};
use crate::{Costs, Layout, Plan, Profile, Rank, Schedule, Slices};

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

/// What one layer, or one part of it, takes for one microbatch. No figure includes its input.
///
/// The n-th [share](crate::Parts::shares) has the figures of n shares together, but its own `output`.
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
    /// For a slice, what it keeps of the row from its first slice's forward pass to that slice's backward pass.
    pub row_state: f64,
    /// What it adds to that from the last slice's backward pass on.
    pub row_gradients: f64,
    /// Whether it takes its weight gradients in the forward pass.
    pub has_early_gradients: bool,
    /// Whether it is one node of the graph with a neighbour of this kind. The output between two such layers is freed by
    /// the second one's backward pass.
    pub shares_node: bool,
}

/// Tensors that the same layers use.
#[derive(Clone, Debug, Default)]
pub struct TensorMemory {
    /// The parts that use them, in ascending order.
    pub layers: Vec<usize>,
    /// As in [`RankMemory`].
    pub weights: f64,
    /// As in [`RankMemory`].
    pub gradients: f64,
    /// As in [`RankMemory`].
    pub optimizer: f64,
    /// What loading or updating them needs for a moment.
    pub workspace: f64,
    /// What summing their gradients over replicas needs, beside the rank's last actions.
    pub sum_workspace: f64,
    /// What summing their gradients needs if some of their layers are on another rank.
    pub tied_workspace: f64,
    /// The time that a rank spends on them after its last action, to update them and to exchange them with replicas.
    pub update_time: f64,
    /// What that grows by if some of their layers are on another rank.
    pub tied_time: f64,
    /// Those of its weights and of its gradients that can wait on the host, if one stage alone uses them.
    pub movable: [f64; 2],
    /// The bytes of its largest trained tensor: the weight and its gradient, and then the optimizer's.
    pub largest: [f64; 2],
}

/// What a model takes whatever the batch.
#[derive(Clone, Debug, Default)]
pub struct ModelMemory {
    /// All of its tensors.
    pub tensors: Vec<TensorMemory>,
    /// The time in which a byte is copied between a device and its host.
    pub copy_time: f64,
}

/// One way to cut a replica's share of a batch.
#[derive(Clone, Debug)]
pub struct Load {
    /// What plans take the microbatches' sizes to be.
    pub sizes: Vec<usize>,
    /// Those of them that hold slices of rows.
    pub slices: Slices,
    /// The costs of the mean one.
    pub profile: Profile,
    /// Each part's memory and time, for each different microbatch.
    pub shapes: Vec<(Vec<LayerMemory>, Profile)>,
    /// The index of each microbatch in `shapes`.
    pub shape_of: Vec<usize>,
    /// Whether earlier microbatches of the step have left their gradients.
    pub has_gradients: bool,
}

impl ModelMemory {
    /// Each rank's peak, with the layout's recomputed layers.
    pub fn peaks(&self, layout: &Layout, schedule: &Schedule, load: &Load) -> Vec<RankMemory> {
        let peak = |rank| RankModel::new(self, schedule, (layout, &layout.cuts), load, rank).peak(&layout.recomputed);
        layout.placement.each_rank().map(peak).collect()
    }

    /// What each rank keeps on its host.
    pub fn on_hosts(&self, layout: &Layout, schedule: &Schedule, load: &Load) -> Vec<HostMemory> {
        let model = |rank| RankModel::new(self, schedule, (layout, &layout.cuts), load, rank);
        layout.placement.each_rank().map(|rank| model(rank).on_host(&layout.recomputed)).collect()
    }

    /// Each rank's memory over the time of a step.
    pub fn usage(&self, layout: &Layout, plan: &Plan, load: &Load) -> Usage {
        let levels = |rank: Rank| {
            let mut levels = Vec::new();
            let model = RankModel::new(self, plan.schedule(), (layout, &layout.cuts), load, rank);
            model.walk(&layout.recomputed, |during, after| levels.push([during.in_bytes(), after.in_bytes()]));
            levels
        };
        Usage::new(&plan.simulate(), layout.placement.each_rank().map(levels))
    }

    /// The fewest parts to recompute so that each rank fits its budget, and the step's time with them. If the layout's
    /// own must stay, `is_open` is false. The error is the rank that is furthest over, and the least that it needs.
    pub fn fit(
        &self,
        layout: &Layout,
        schedule: &Schedule,
        load: &Load,
        budgets: &[u64],
        is_open: bool,
    ) -> Result<(Vec<bool>, f64), (Rank, u64)> {
        let fixed = (!is_open).then_some(&layout.recomputed[..]);
        let (mut recomputed, mut over) = (vec![false; layout.recomputed.len()], Vec::new());
        for (rank, &budget) in layout.placement.each_rank().zip(budgets) {
            let choice = RankModel::new(self, schedule, (layout, &layout.cuts), load, rank).choose(budget, fixed);
            choice.recomputed.iter().for_each(|&part| recomputed[part] = true);
            over.extend((choice.peak > budget).then_some((rank, choice.peak)));
        }
        let time = schedule.makespan(&load.costs(layout, &layout.cuts, &recomputed));
        over.into_iter().max_by_key(|&(rank, peak)| peak - budgets[rank.0]).map_or(Ok((recomputed, time)), Err)
    }
}

impl Load {
    /// The layout's plan for it, timed by each microbatch's own costs.
    pub fn plan(&self, layout: &Layout) -> crate::Result<Plan> {
        let costs = self.costs(layout, &layout.cuts, &layout.recomputed);
        Plan::new(layout.schedule(&self.sizes, &self.slices)?, costs, &layout.reductions, layout.offload)
    }

    fn costs(&self, layout: &Layout, cuts: &[usize], recomputed: &[bool]) -> Costs {
        let shapes = self.shapes.iter().map(|(_, profile)| profile.times(cuts, recomputed, &layout.speeds));
        Costs::of_each(shapes.collect(), self.shape_of.clone()).sizes(&self.sizes)
    }
}
