//! What one microbatch takes on one stage, in each of its actions and between them.

use std::ops::Range;

use super::LayerMemory;
use crate::Parts;

/// The most that an action holds for its own microbatch.
#[derive(Clone, Copy, Default)]
pub(super) struct Peak {
    /// The gradient sums that it has allocated by then.
    pub gradients: f64,
    pub activations: f64,
    pub workspace: f64,
}

impl Peak {
    fn total(self) -> f64 {
        self.gradients + self.activations + self.workspace
    }
}

/// One kind of action. The stage's first one of a step also allocates gradient sums.
#[derive(Clone, Copy, Default)]
pub(super) struct ActionMemory {
    pub first: Peak,
    pub later: Peak,
    /// All the sums that it adds to.
    pub gradients: f64,
    /// The activations that it leaves.
    pub held: f64,
}

impl ActionMemory {
    /// Notes a moment at which it needs `workspace` beside these activations.
    fn reach(&mut self, activations: f64, workspace: f64) {
        for (peak, gradients) in [(&mut self.first, self.gradients), (&mut self.later, 0.0)] {
            let now = Peak { gradients, activations, workspace };
            if now.total() > peak.total() {
                *peak = now;
            }
        }
    }
}

/// A part of a stage, or all its shares of the last layer.
struct Entry<'a> {
    memory: &'a LayerMemory,
    /// The bytes of the gradient sums that it is the first on its rank to add to.
    gradients: f64,
    is_recomputed: bool,
    /// Neighbouring kept parts share a graph, and so do the recomputed parts of one layer.
    starts_graph: bool,
    /// The copy of its input that its graph starts from, if it is the first of that.
    input_copy: f64,
    /// What is held of its input, unless that is part of the graph before it.
    held_input: f64,
    /// The bytes of its input, if that lies within a node of the graph.
    inner_input: f64,
}

impl Entry<'_> {
    fn has_early_gradients(&self) -> bool {
        self.memory.has_early_gradients && !self.is_recomputed
    }
}

pub(super) struct Stage<'a>(Vec<Entry<'a>>);

impl<'a> Stage<'a> {
    /// Of the parts in `range`. The slices cover the whole model.
    pub fn new(
        parts: &Parts,
        range: Range<usize>,
        layers: &'a [LayerMemory],
        (recomputed, gradients): (&[bool], &[f64]),
    ) -> Self {
        let (shares, mut entries) = (parts.shares(), Vec::<Entry>::with_capacity(range.len()));
        for part in range.clone().take_while(|&part| part <= shares.start.max(range.start)) {
            let (is_share, is_recomputed) = (shares.contains(&part), recomputed[part]);
            let own = if is_share { part..range.end } else { part..part + 1 };
            let memory = &layers[if is_share { shares.start + own.len() - 1 } else { part }];
            let portion = if is_share { own.len() as f64 / shares.len() as f64 } else { 1.0 };
            let input = part.min(shares.start).checked_sub(1).map_or(0.0, |before| layers[before].output * portion);
            let before = entries.last();
            let starts_graph = before.is_none_or(|before| {
                let is_next_layer = || parts.layer_of(part - 1) < parts.layer_of(part);
                portion < 1.0 || before.is_recomputed != is_recomputed || (is_recomputed && is_next_layer())
            });
            let follows_graph = before.is_some_and(|before| !before.is_recomputed);
            let is_inner = !starts_graph && memory.shares_node && before.is_some_and(|it| it.memory.shares_node);
            let input_copy = if starts_graph { input } else { 0.0 };
            entries.push(Entry {
                memory,
                gradients: gradients[own].iter().sum(),
                is_recomputed,
                starts_graph,
                input_copy,
                held_input: if follows_graph && is_recomputed { 0.0 } else { input_copy },
                inner_input: if is_inner { input } else { 0.0 },
            });
        }
        Self(entries)
    }

    /// The forward, the whole backward, the input gradient and the weight gradient. The backward pass of a slice that
    /// ends its row makes room for the row's gradients as it goes, which counts in its peak but not in what it leaves.
    pub fn passes(&self, ends_row: bool) -> [ActionMemory; 4] {
        let mut forward = self.forward();
        let [backward, input_grad] = [false, true].map(|is_split| self.backward(forward.held, is_split, ends_row));
        forward.held += self.0[self.0.len() - 1].memory.early_gradient;
        let mut weight_grad = ActionMemory { gradients: backward.gradients, ..ActionMemory::default() };
        weight_grad.reach(input_grad.held, 0.0);
        [forward, backward, input_grad, weight_grad]
    }

    /// What it keeps of a sliced row, and what the gradients of that add.
    pub fn row_state(&self) -> [f64; 2] {
        let add = |[state, gradients]: [f64; 2], entry: &Entry| {
            [state + entry.memory.row_state, gradients + entry.memory.row_gradients]
        };
        self.0.iter().fold([0.0; 2], add)
    }

    /// The inputs of its recomputed layers, which can wait on the host.
    pub fn inputs(&self) -> f64 {
        self.0.iter().filter(|entry| entry.is_recomputed).map(|entry| entry.held_input).sum()
    }

    fn graphs(&self) -> impl DoubleEndedIterator<Item = &[Entry<'a>]> {
        self.0.chunk_by(|_, next| !next.starts_graph)
    }

    fn forward(&self) -> ActionMemory {
        let mut pass = ActionMemory::default();
        for entries in self.graphs() {
            pass.held += entries[0].held_input;
            let mut kept = 0.0;
            for entry in entries {
                pass.gradients += if entry.has_early_gradients() { entry.gradients } else { 0.0 };
                kept += entry.memory.graph + entry.memory.saved;
                let input_copy = if entry.is_recomputed { entries[0].input_copy } else { entry.input_copy };
                pass.reach(pass.held + kept, input_copy + entry.memory.forward_workspace);
            }
            pass.held += if entries[0].is_recomputed { 0.0 } else { kept };
        }
        pass
    }

    fn backward(&self, held: f64, is_split: bool, ends_row: bool) -> ActionMemory {
        let (mut pass, mut of_row) = (ActionMemory { held, ..ActionMemory::default() }, 0.0);
        for entries in self.graphs().rev() {
            let (is_recomputed, is_split) = (entries[0].is_recomputed, is_split && !entries[0].is_recomputed);
            if is_recomputed {
                pass.held += entries.iter().map(|entry| entry.memory.graph + entry.memory.saved).sum::<f64>();
            }
            // The graph's tensors so far, and the gradients that candle holds.
            let (mut graph, mut in_candle) = (0.0, None);
            for entry @ Entry { memory, inner_input, .. } in entries.iter().rev() {
                let puts_off = is_split && memory.saved_for_weights > 0.0;
                if !entry.has_early_gradients() && (!puts_off || memory.graph_gradients > 0.0) {
                    pass.gradients += entry.gradients;
                }
                // The gradient of the graph's output lives as long as the graph, and that of an inner layer's beside it.
                let (outer, inner) = in_candle.map_or((memory.output, 0.0), |outer| (outer, memory.output));
                let gradients = *in_candle.insert(outer + memory.graph_gradients) + inner;
                let workspace = match (is_recomputed, is_split) {
                    (true, _) => entries[0].input_copy + memory.forward_workspace.max(memory.backward_workspace),
                    (false, true) => memory.split_workspace,
                    (false, false) => memory.backward_workspace,
                };
                of_row += if ends_row { memory.row_gradients } else { 0.0 };
                pass.reach(pass.held + of_row, gradients + workspace);
                pass.held += if is_split { memory.saved_for_weights } else { 0.0 } - memory.saved - inner_input;
                graph += memory.graph - inner_input;
            }
            pass.held -= graph + entries[0].held_input;
        }
        pass
    }
}
