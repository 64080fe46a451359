//! An operation's memory and time, and how those of a chain add up. Memory is in bytes.

use girandole_schedules::Cost;
use girandole_schedules::memory::LayerMemory;

use super::{Operation, Sizes};

/// What an [`Origin`](super::Origin) will be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kept {
    /// Whoever needs the vectors must save them.
    Unsaved,
    /// They are counted already.
    Saved,
    /// Their operation makes them again in its backward pass.
    Rebuilt,
}

/// What a [`Hidden`](super::Hidden) will be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vectors {
    /// The elements of each.
    pub width: usize,
    /// What keeps them for the backward pass.
    pub kept: Kept,
}

impl Vectors {
    /// New ones that nothing keeps.
    pub fn unsaved(width: usize) -> Self {
        Self { width, kept: Kept::Unsaved }
    }

    /// The bytes that saving them adds.
    pub fn to_save(self, sizes: &Sizes) -> f64 {
        if self.kept == Kept::Saved { 0.0 } else { sizes.vectors(self.width) }
    }
}

/// What one operation takes for one microbatch. Start from [`OperationCost::of`], which takes nothing.
#[derive(Clone, Copy, Debug)]
pub struct OperationCost {
    /// `None` if it hands on its input untouched.
    pub output: Option<Vectors>,
    /// What the forward pass saves, until the backward pass.
    pub saved: f64,
    /// The most that the forward pass holds beside that, with an input or an output that is not saved.
    pub forward_workspace: f64,
    /// The most that the backward pass holds beside what is saved and the output's gradient.
    pub backward_workspace: f64,
    /// The same if weight gradients are put off, where that differs.
    pub split_workspace: Option<f64>,
    /// What it adds to both if the next operation needs its output again.
    pub rebuilding_workspace: f64,
    /// Whether a weight gradient needs the input.
    pub needs_input: bool,
    /// Whether a weight gradient that is put off holds the output's gradient.
    pub holds_gradient: bool,
    /// All that weight gradients hold while they are put off.
    pub saved_for_weights: f64,
    /// As in [`LayerMemory`].
    pub scratch: f64,
    /// As in [`LayerMemory`].
    pub shared_table: f64,
    /// As in [`LayerMemory`].
    pub row_state: f64,
    /// As in [`LayerMemory`].
    pub row_gradients: f64,
    /// In billions of operations.
    pub time: Cost,
}

impl OperationCost {
    /// No memory and no time, for this output.
    pub fn of(output: impl Into<Option<Vectors>>) -> Self {
        Self {
            output: output.into(),
            saved: 0.0,
            forward_workspace: 0.0,
            backward_workspace: 0.0,
            split_workspace: None,
            rebuilding_workspace: 0.0,
            needs_input: false,
            holds_gradient: false,
            saved_for_weights: 0.0,
            scratch: 0.0,
            shared_table: 0.0,
            row_state: 0.0,
            row_gradients: 0.0,
            time: Cost::default(),
        }
    }

    fn split_workspace(&self) -> f64 {
        self.split_workspace.unwrap_or(self.backward_workspace)
    }

    /// Of operations that run one after another.
    pub fn of_chain<'a>(
        operations: impl IntoIterator<Item = &'a dyn Operation>,
        mut input: Vectors,
        sizes: &Sizes,
    ) -> Self {
        let with_output = |operation: &dyn Operation| {
            let cost = operation.cost(input, sizes);
            input = cost.output?;
            Some((cost, input))
        };
        let costs: Vec<_> = operations.into_iter().filter_map(with_output).collect();
        let Some(&(last, _)) = costs.last() else { return Self::of(None) };
        let mut total = Self { split_workspace: Some(last.split_workspace()), ..last };
        // What the operations after the one at hand have put off, beyond the chain's own output gradient.
        let mut put_off = last.saved_for_weights - if last.holds_gradient { sizes.vectors(input.width) } else { 0.0 };
        for (index, pair) in costs.windows(2).enumerate().rev() {
            let [(own, output), (next, of_next)] = [pair[0], pair[1]];
            let (gradient, is_awaited) =
                (sizes.vectors(output.width), next.needs_input && output.kept == Kept::Rebuilt);
            let beside = gradient + if is_awaited { own.rebuilding_workspace } else { 0.0 } - total.saved;
            let is_waiting = is_awaited && next.holds_gradient && index + 2 < costs.len();
            let waiting = if is_waiting { sizes.vectors(of_next.width) } else { 0.0 };
            // An output that this operation saves or rebuilds must not count twice.
            let is_shared = next.needs_input && next.holds_gradient && output.kept != Kept::Unsaved;
            let split = beside + own.split_workspace() + put_off - if is_shared { gradient } else { 0.0 };
            total = Self {
                saved: total.saved + own.saved,
                forward_workspace: total.forward_workspace.max(own.forward_workspace - total.saved),
                backward_workspace: total.backward_workspace.max(beside + own.backward_workspace + waiting),
                split_workspace: Some(total.split_workspace().max(split)),
                needs_input: own.needs_input,
                saved_for_weights: total.saved_for_weights + own.saved_for_weights,
                scratch: total.scratch.max(own.scratch),
                shared_table: total.shared_table.max(own.shared_table),
                row_state: total.row_state + own.row_state,
                row_gradients: total.row_gradients + own.row_gradients,
                time: Cost::sum(&[own.time, total.time]),
                ..total
            };
            put_off += own.saved_for_weights;
        }
        total
    }
}

/// What one layer takes for one microbatch.
#[derive(Clone, Copy, Debug, Default)]
pub struct LayerCost {
    /// Of its output's vectors.
    pub width: usize,
    /// Its bytes.
    pub memory: LayerMemory,
    /// In billions of operations.
    pub time: Cost,
    /// For a layer that takes gradients in its forward pass, the time of a pass that takes none.
    pub bare_forward: Option<f64>,
}

impl LayerCost {
    /// Of a layer that [applies](super::apply) an operation to vectors of this width.
    pub fn of(operation: &dyn Operation, width: usize, sizes: &Sizes) -> Self {
        let cost = operation.cost(Vectors { width, kept: Kept::Saved }, sizes);
        let output_width = cost.output.map_or(width, |output| output.width);
        let output = sizes.vectors(output_width);
        // candle adds the input's gradient to zeros.
        let at_end = 3.0 * sizes.vectors(width) - cost.saved;
        let put_off = cost.saved_for_weights - if cost.holds_gradient { output } else { 0.0 };
        let memory = LayerMemory {
            output,
            graph: if cost.output.is_some() { output } else { 0.0 },
            saved: cost.saved,
            saved_for_weights: cost.saved_for_weights,
            forward_workspace: (cost.forward_workspace - output).max(0.0),
            backward_workspace: cost.backward_workspace.max(at_end),
            split_workspace: cost.split_workspace().max(put_off + at_end),
            scratch: cost.scratch,
            shared_table: cost.shared_table,
            row_state: cost.row_state,
            row_gradients: cost.row_gradients,
            shares_node: true,
            ..LayerMemory::default()
        };
        Self { width: output_width, memory, time: cost.time, bare_forward: None }
    }

    /// The same for a layer that does not give it as its [operation](crate::Layer::as_operation).
    pub fn alone(operation: &dyn Operation, width: usize, sizes: &Sizes) -> Self {
        let cost = Self::of(operation, width, sizes);
        Self { memory: LayerMemory { shares_node: false, ..cost.memory }, ..cost }
    }
}
