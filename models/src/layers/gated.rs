//! An output gate: some of the input's columns multiply what is made of the others.

use candle_core::Result;
use girandole_kernels::{Columns, Gate};
use girandole_runtime::Slicing;
use girandole_runtime::operation::{Backward, Call, Hidden, Kept, Operation, OperationCost, Origin, Sizes, Vectors};

use super::Sequence;

pub(crate) struct Gated {
    /// Those of the gates, which are as wide as the output.
    pub columns: Columns,
    pub gate: Gate,
    /// It takes the other columns.
    pub inner: Sequence,
}

impl Operation for Gated {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        let (kernels, columns, gate) = (call.kernels, self.columns, self.gate);
        let [gates, rest] = kernels.split(&input.into_values(call)?, &columns)?;
        let (values, inner) = self.inner.forward(Hidden::new(rest, Origin::Unsaved), call)?;
        values.expect_width(columns.width(), "a gate")?;
        let values = match values.origin.clone() {
            Origin::Saved(saved) => saved,
            _ => call.context.save(values.into_values(call)?),
        };
        let (output, gates) = (kernels.gate(values.buffer().clone(), &gates, gate)?, call.context.save(gates));
        let backward: Backward = Box::new(move |gradient, deferred| {
            let (values, gates) = (values.into_buffer(), gates.into_buffer());
            let [of_values, of_gates, output] = kernels.gate_backward(values, gates, gradient.values, gate)?;
            gradient.waiting.map_or(Ok(()), move |waiting| waiting(deferred.save(output), deferred))?;
            Ok(kernels.merge([&of_gates, &inner(of_values.into(), deferred)?.values], &columns)?.into())
        });
        Ok((Hidden::new(output, Origin::Rebuilt), backward))
    }

    fn cost(&self, input: Vectors, sizes: &Sizes) -> OperationCost {
        let (width, whole) = (self.columns.width(), sizes.vectors(input.width));
        let (inner, output) = (self.inner.cost(Vectors::unsaved(input.width - width), sizes), sizes.vectors(width));
        let values = inner.output.map_or(output, |values| values.to_save(sizes));
        let saved = inner.saved + values + output;
        OperationCost {
            output: Some(Vectors { width, kept: Kept::Rebuilt }),
            saved,
            forward_workspace: (inner.forward_workspace - values).max(output).max(2.0 * whole - saved),
            backward_workspace: (inner.backward_workspace - values)
                .max(output - values)
                .max(2.0 * whole - saved - output),
            split_workspace: None,
            needs_input: false,
            holds_gradient: false,
            ..inner
        }
    }

    fn is_trainable(&self) -> bool {
        self.inner.is_trainable()
    }

    fn slicing(&self) -> Slicing {
        Operation::slicing(&self.inner)
    }
}
