//! One rank's memory along its row of a schedule, and which of its parts to recompute.

use std::collections::BTreeMap;
use std::ops::Range;

use super::host::{HostMemory, Offloaded, Traffic};
use super::stage::{ActionMemory, Peak, Stage};
use super::{LayerMemory, Load, ModelMemory, RankMemory};
use crate::{Action, ActionKind, Cargo, HostCopy, Layout, Microbatch, Parts, Rank, Schedule, StageId};

/// The share that is added for small tensors, and for the allocator's rounding.
const UNCOUNTED: f64 = 0.02;

/// What a rank holds at one moment.
#[derive(Clone, Copy, Default)]
pub(super) struct Level {
    weights: f64,
    optimizer: f64,
    transfers: f64,
    gradients: f64,
    activations: f64,
    workspace: f64,
}

impl Level {
    pub fn total(&self) -> f64 {
        let fixed = self.weights + self.optimizer + self.transfers;
        (fixed + self.gradients + self.activations + self.workspace) * (1.0 + UNCOUNTED)
    }

    fn with(self, Peak { gradients, activations, workspace }: Peak) -> Self {
        let (gradients, activations) = (self.gradients + gradients, self.activations + activations);
        Self { gradients, activations, workspace: self.workspace + workspace, ..self }
    }

    pub fn in_bytes(&self) -> RankMemory {
        let Self { weights, optimizer, transfers, gradients, activations, workspace } = *self;
        let uncounted = self.total() * UNCOUNTED / (1.0 + UNCOUNTED);
        let [weights, gradients, optimizer, activations, transfers, workspace] =
            [weights, gradients, optimizer, activations, transfers, workspace + uncounted].map(|bytes| bytes as u64);
        RankMemory { weights, gradients, optimizer, activations, transfers, workspace }
    }
}

/// Of one stage and one shape of microbatch: its actions, what it keeps of a sliced row, and its recomputed inputs.
type Passes = ([ActionMemory; 4], [f64; 2], f64);

/// The parts that a rank recomputes, and what comes of that.
pub(super) struct Choice {
    pub recomputed: Vec<usize>,
    pub peak: u64,
    /// Of all its actions in a step.
    pub time: f64,
    /// What it spends after those, and on waiting for copies.
    pub update_time: f64,
}

pub(super) struct RankModel<'a> {
    actions: &'a [Action],
    stages: &'a [StageId],
    parts: &'a Parts,
    /// Those of each of its stages.
    chunks: Vec<Range<usize>>,
    load: &'a Load,
    /// For each of the load's shapes, whether it has the last slice of a row.
    ends_row: Vec<bool>,
    /// What it holds before its first action.
    base: Level,
    /// The bytes of the gradient sums that each part is the first on the rank to add to.
    gradients: Vec<f64>,
    /// For each chunk, the action from which its gradients are summed over replicas, and what that takes.
    sums: Vec<(usize, f64)>,
    update_workspace: f64,
    update_time: f64,
    speed: f64,
    offloaded: Offloaded,
    copy_time: f64,
}

impl<'a> RankModel<'a> {
    pub fn new(
        model: &ModelMemory,
        schedule: &'a Schedule,
        (layout, cuts): (&'a Layout, &[usize]),
        load: &'a Load,
        rank: Rank,
    ) -> Self {
        let placement = schedule.placement();
        let (stages, layer_count) = (placement.chunks_of(rank), cuts[cuts.len() - 1]);
        let chunks: Vec<_> = stages.iter().map(|stage| cuts[stage.0]..cuts[stage.0 + 1]).collect();
        let is_own = |layer: usize| chunks.iter().any(|chunk| chunk.contains(&layer));

        let own = || load.shapes.iter().flat_map(|(layers, _)| chunks.iter().flat_map(|chunk| &layers[chunk.clone()]));
        let most = |bytes: fn(&LayerMemory) -> f64| own().map(bytes).fold(0.0, f64::max);
        let workspace = most(|layer| layer.scratch) + most(|layer| layer.shared_table);
        let mut base = Level { workspace, ..Level::default() };
        let (mut gradients, mut update_workspace) = (vec![0.0; layer_count], 0f64);
        let (mut update_time, actions) = (0.0, schedule.actions(rank));
        let mut offloaded = Offloaded::new(layout.offload, actions, chunks.len());
        let last_action = |stage| actions.iter().rposition(|action| action.stage == stage).unwrap_or(0);
        let mut sums: Vec<_> = stages.iter().map(|&stage| (last_action(stage), 0f64)).collect();
        for tensors in &model.tensors {
            let Some(&last_user) = tensors.layers.iter().rfind(|&&layer| is_own(layer)) else { continue };
            let has_all = |chunk: &Range<usize>| tensors.layers.iter().all(|layer| chunk.contains(layer));
            let [weights_away, gradients_away, state_away] = offloaded.add(tensors, chunks.iter().position(has_all));
            base.weights += tensors.weights - weights_away;
            base.optimizer += tensors.optimizer - state_away;
            if load.has_gradients {
                base.gradients += tensors.gradients - gradients_away;
            } else {
                gradients[last_user] += tensors.gradients;
            }
            let tied = f64::from(!tensors.layers.iter().all(|&layer| is_own(layer)));
            let summing = tensors.sum_workspace.max(tied * tensors.tied_workspace);
            update_workspace = update_workspace.max(tensors.workspace).max(summing);
            // The first layer's gradients are final only when no action is left to run beside their sum.
            let first_user = tensors.layers[0];
            if let Some(chunk) = chunks.iter().position(|chunk| first_user > 0 && chunk.contains(&first_user)) {
                sums[chunk].1 = sums[chunk].1.max(tensors.sum_workspace);
            }
            update_time += tensors.update_time + tied * tensors.tied_time;
        }
        // The largest tensor that passes between the rank and each of its neighbours.
        let mut crossing = BTreeMap::new();
        for (chunk, stage) in chunks.iter().zip(stages) {
            let ends = [(chunk.start, stage.0.wrapping_sub(1)), (chunk.end, stage.0 + 1)];
            for (cut, beyond) in ends.into_iter().filter(|&(_, beyond)| beyond < placement.stages()) {
                let mean = load.shapes.iter().map(|(layers, _)| layers[cut - 1].output).sum::<f64>()
                    / load.shapes.len() as f64;
                let largest = crossing.entry(placement.rank_of(StageId(beyond))).or_insert(mean);
                *largest = mean.max(*largest);
            }
        }
        crossing.remove(&rank);
        base.transfers = 2.0 * crossing.values().sum::<f64>();
        let (parts, speed, copy_time) = (&layout.parts, layout.speeds[stages[0].0], model.copy_time);
        let mut ends_row = vec![false; load.shapes.len()];
        for (index, &shape) in load.shape_of.iter().enumerate() {
            ends_row[shape] |= load.slices.run_of(Microbatch(index)).end == index + 1;
        }
        Self {
            actions,
            stages,
            parts,
            chunks,
            load,
            ends_row,
            base,
            gradients,
            sums,
            update_workspace,
            update_time,
            speed,
            offloaded,
            copy_time,
        }
    }

    fn chunk_of(&self, stage: StageId) -> usize {
        self.stages.partition_point(|&own| own < stage)
    }

    /// The bytes of a chunk's gradients that a copy carries, once it has `allocated` these.
    fn gradients_that_move(&self, chunk: usize, allocated: [f64; 2]) -> f64 {
        let [_, movable] = self.offloaded.chunks[chunk];
        if self.load.has_gradients { movable } else { movable.min(allocated[0] + allocated[1]) }
    }

    /// Calls `visit` for each action, with the most that is held during it and with what is left after it.
    pub fn walk(&self, recomputed: &[bool], mut visit: impl FnMut(Level, Level)) -> Traffic {
        let of_chunk = |range: &Range<usize>| {
            let stage = |layers| Stage::new(self.parts, range.clone(), layers, (recomputed, &self.gradients));
            let stages = self.load.shapes.iter().map(|(layers, _)| stage(layers));
            stages
                .zip(&self.ends_row)
                .map(|(stage, &ends_row)| (stage.passes(ends_row), stage.row_state(), stage.inputs()))
                .collect()
        };
        let passes: Vec<Vec<Passes>> = self.chunks.iter().map(of_chunk).collect();
        // For each chunk, the gradient sums that its forward and its backward passes have allocated.
        let (mut level, mut allocated) = (self.base, vec![[0f64; 2]; self.chunks.len()]);
        let last_forward = self.actions.iter().rposition(|action| action.kind == ActionKind::Forward);
        let (mut copies, mut traffic, mut on_host) = (self.offloaded.copies.iter().peekable(), Traffic::default(), 0.0);
        for (index, action) in self.actions.iter().enumerate() {
            while let Some(&(_, copy)) = copies.next_if(|(at, _)| *at == index) {
                let (HostCopy::Fetch(cargo) | HostCopy::Store(cargo) | HostCopy::Free(cargo)) = copy;
                let [weights, gradients, inputs] = match cargo {
                    Cargo::Weights(stage) => {
                        let chunk = self.chunk_of(stage);
                        [self.offloaded.chunks[chunk][0], self.gradients_that_move(chunk, allocated[chunk]), 0.0]
                    }
                    Cargo::Activations(stage, microbatch) => {
                        [0.0, 0.0, passes[self.chunk_of(stage)][self.load.shape_of[microbatch.0]].2]
                    }
                };
                let [of_weights, of_others, to_host, copied] = match copy {
                    HostCopy::Fetch(_) => [1.0, 1.0, -inputs, weights + gradients + inputs],
                    HostCopy::Store(_) => [-1.0, 0.0, inputs, gradients + inputs],
                    HostCopy::Free(_) => [0.0, -1.0, 0.0, 0.0],
                };
                level.weights += of_weights * weights;
                level.gradients += of_others * gradients;
                level.activations += of_others * inputs;
                (on_host, traffic.copied) = (on_host + to_host, traffic.copied + copied);
                traffic.most_activations = traffic.most_activations.max(on_host);
            }
            let chunk = self.chunk_of(action.stage);
            let ([forward, backward, input_grad, weight_grad], [state, of_state], _) =
                &passes[chunk][self.load.shape_of[action.microbatch.0]];
            let (run, is_backward) = (self.load.slices.run_of(action.microbatch), action.kind.phase() == 1);
            let [is_first, is_last] = [run.start, run.end - 1].map(|slice| slice == action.microbatch.0);
            level.activations += if action.kind == ActionKind::Forward && is_first { *state } else { 0.0 };
            let (pass, held_before) = match action.kind {
                ActionKind::Forward => (forward, 0.0),
                ActionKind::Backward => (backward, forward.held),
                ActionKind::InputGrad => (input_grad, forward.held),
                ActionKind::WeightGrad => (weight_grad, input_grad.held),
            };
            let allocated = &mut allocated[chunk][usize::from(action.kind != ActionKind::Forward)];
            let new = (pass.gradients - *allocated).max(0.0);
            let peak =
                if new > 0.0 { Peak { gradients: pass.first.gradients.min(new), ..pass.first } } else { pass.later };
            level.activations -= held_before;
            let summing = self.sums.iter().filter(|&&(from, _)| from <= index).fold(0.0, |most, sum| sum.1.max(most));
            let during = level.with(Peak { workspace: peak.workspace + summing, ..peak });
            level.activations += if is_backward && is_last { *of_state } else { 0.0 };
            level.activations += pass.held - if is_backward && is_first { state + of_state } else { 0.0 };
            (level.gradients, *allocated) = (level.gradients + new, *allocated + new);
            if Some(index) == last_forward {
                // From here on only gradients travel.
                level.transfers /= 2.0;
            }
            visit(during, level);
        }
        traffic
    }

    pub fn on_host(&self, recomputed: &[bool]) -> HostMemory {
        let activations = self.walk(recomputed, |_, _| ()).most_activations as u64;
        HostMemory { parameters: self.offloaded.on_host as u64, activations }
    }

    pub fn peak(&self, recomputed: &[bool]) -> RankMemory {
        self.measure(recomputed).0
    }

    fn measure(&self, recomputed: &[bool]) -> (RankMemory, Traffic) {
        let away: f64 = self.offloaded.chunks.iter().map(|[_, gradients]| gradients).sum();
        let gradients = (self.gradients.iter().sum::<f64>() - away).max(0.0);
        let update =
            Peak { gradients, activations: 0.0, workspace: self.update_workspace + self.offloaded.update_workspace };
        let mut peak = self.base.with(update);
        let mut most = peak.total();
        let traffic = self.walk(recomputed, |during, _| {
            if during.total() > most {
                (peak, most) = (during, during.total());
            }
        });
        (peak.in_bytes(), traffic)
    }

    /// The fewest layers with which it fits `budget` or, if none do, those with which it takes least.
    pub fn choose(&self, budget: u64, fixed: Option<&[bool]>) -> Choice {
        if let Some(fixed) = fixed {
            return self.with_layers(&self.layers().filter(|&layer| fixed[layer]).collect::<Vec<_>>());
        }
        let none = self.with_layers(&[]);
        if none.peak <= budget {
            return none;
        }
        // The last in the order gains least, and may cost more in its own backward pass.
        let order = self.best_to_recompute();
        let ends = [order.len().saturating_sub(1), order.len()].map(|count| self.with_layers(&order[..count]));
        let mut best = ends.into_iter().fold(none, |best, other| if other.peak < best.peak { other } else { best });
        let mut too_few = 0;
        while best.peak <= budget && too_few + 1 < best.recomputed.len() {
            let fewer = self.with_layers(&order[..too_few.midpoint(best.recomputed.len())]);
            if fewer.peak <= budget { best = fewer } else { too_few = fewer.recomputed.len() }
        }
        best
    }

    fn layers(&self) -> impl Iterator<Item = usize> {
        self.chunks.iter().cloned().flatten()
    }

    fn with_layers(&self, layers: &[usize]) -> Choice {
        let mut recomputed = vec![false; self.gradients.len()];
        layers.iter().for_each(|&layer| recomputed[layer] = true);
        let each: f64 =
            self.chunks.iter().map(|chunk| self.load.profile.of_stage(chunk.clone(), &recomputed).total()).sum();
        let ((peak, traffic), time) = (self.measure(&recomputed), each * self.load.sizes.len() as f64 / self.speed);
        let update_time = self.update_time + self.offloaded.time(traffic, time, self.copy_time);
        Choice { recomputed: layers.to_vec(), peak: peak.total(), time, update_time }
    }

    /// The layers that recomputation shrinks, by the bytes that it frees for its time. Among equals the earlier is
    /// first, since the later ones have freed their activations by the time it is computed again.
    fn best_to_recompute(&self) -> Vec<usize> {
        let (mut held, mut most_held) = (vec![0; self.chunks.len()], vec![0; self.chunks.len()]);
        for action in self.actions {
            let chunk = self.chunk_of(action.stage);
            held[chunk] += [1, -1, 0, -1][action.kind as usize];
            most_held[chunk] = most_held[chunk].max(held[chunk]);
        }
        let mut gains = Vec::new();
        for (chunk, count) in self.chunks.iter().zip(most_held) {
            for layer in chunk.start..chunk.end.min(self.parts.shares().start) {
                let (memory, profile) = (&self.load.shapes[0].0[layer], &self.load.profile);
                let bytes =
                    (memory.graph - memory.output + memory.saved.max(memory.saved_for_weights)) * f64::from(count);
                let time = profile.cost(layer, true).total() - profile.cost(layer, false).total();
                let saves_any = memory.graph - memory.output + memory.saved > 0.0;
                gains.extend(saves_any.then_some((bytes / time.max(f64::MIN_POSITIVE), layer)));
            }
        }
        gains.sort_by(|a, b| b.0.total_cmp(&a.0));
        gains.into_iter().map(|(_, layer)| layer).collect()
    }
}
