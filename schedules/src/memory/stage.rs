//! What one microbatch takes on one stage, in each of its actions and between them.

use std::ops::Range;

use super::LayerMemory;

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

/// A stage's layers. The slices cover the whole model.
pub(super) struct Stage<'a> {
    pub range: Range<usize>,
    pub layers: &'a [LayerMemory],
    pub recomputed: &'a [bool],
    /// The bytes of the gradient sums that each layer is the first on its rank to add to.
    pub gradients: &'a [f64],
}

impl Stage<'_> {
    /// The forward, the whole backward, the input gradient and the weight gradient.
    pub fn passes(&self) -> [ActionMemory; 4] {
        let mut forward = self.forward();
        let [backward, input_grad] = [false, true].map(|is_split| self.backward(forward.held, is_split));
        forward.held += self.layers[self.range.end - 1].early_gradient;
        let mut weight_grad = ActionMemory { gradients: backward.gradients, ..ActionMemory::default() };
        weight_grad.reach(input_grad.held, 0.0);
        [forward, backward, input_grad, weight_grad]
    }

    /// A recomputed layer has a graph of its own, and neighbouring kept layers share one.
    fn starts_graph(&self, layer: usize) -> bool {
        layer == self.range.start || self.recomputed[layer] || self.recomputed[layer - 1]
    }

    /// A graph starts from a copy of its input.
    fn input_copy(&self, layer: usize) -> f64 {
        if layer > 0 && self.starts_graph(layer) { self.layers[layer - 1].output } else { 0.0 }
    }

    /// What is held of a layer's input, unless it is part of the graph before it.
    fn held_input(&self, layer: usize) -> f64 {
        let follows_graph = layer > self.range.start && !self.recomputed[layer - 1];
        if follows_graph && self.recomputed[layer] { 0.0 } else { self.input_copy(layer) }
    }

    /// The bytes of a layer's input, if that lies within a node of the graph.
    fn inner_input(&self, layer: usize) -> f64 {
        let is_inner = !self.starts_graph(layer) && self.layers[layer - 1..=layer].iter().all(|own| own.shares_node);
        if is_inner { self.layers[layer - 1].output } else { 0.0 }
    }

    fn has_early_gradients(&self, layer: usize) -> bool {
        self.layers[layer].has_early_gradients && !self.recomputed[layer]
    }

    fn forward(&self) -> ActionMemory {
        let mut pass = ActionMemory::default();
        for layer in self.range.clone() {
            let LayerMemory { graph, saved, forward_workspace, .. } = self.layers[layer];
            pass.held += self.held_input(layer);
            if self.has_early_gradients(layer) {
                pass.gradients += self.gradients[layer];
            }
            pass.reach(pass.held + graph + saved, self.input_copy(layer) + forward_workspace);
            if !self.recomputed[layer] {
                pass.held += graph + saved;
            }
        }
        pass
    }

    fn backward(&self, held: f64, is_split: bool) -> ActionMemory {
        let mut pass = ActionMemory { held, ..ActionMemory::default() };
        // Of the graph that the pass is in: its tensors so far, and the gradients that candle holds.
        let (mut graph, mut in_candle) = (0.0, None);
        for layer in self.range.clone().rev() {
            let memory = &self.layers[layer];
            let puts_off = is_split && !self.recomputed[layer] && memory.saved_for_weights > 0.0;
            if !self.has_early_gradients(layer) && (!puts_off || memory.graph_gradients > 0.0) {
                pass.gradients += self.gradients[layer];
            }
            // The gradient of the graph's output lives as long as the graph, and that of an inner layer's beside it.
            let (outer, inner) = in_candle.map_or((memory.output, 0.0), |outer| (outer, memory.output));
            let gradients = *in_candle.insert(outer + memory.graph_gradients) + inner;
            if self.recomputed[layer] {
                let workspace = memory.forward_workspace.max(memory.backward_workspace);
                pass.reach(pass.held + memory.graph + memory.saved, self.input_copy(layer) + gradients + workspace);
            } else {
                let workspace = if is_split { memory.split_workspace } else { memory.backward_workspace };
                pass.reach(pass.held, gradients + workspace);
                pass.held +=
                    if is_split { memory.saved_for_weights } else { 0.0 } - memory.saved - self.inner_input(layer);
                graph += memory.graph - self.inner_input(layer);
            }
            if self.starts_graph(layer) {
                pass.held -= graph + self.held_input(layer);
                (graph, in_candle) = (0.0, None);
            }
        }
        pass
    }
}
