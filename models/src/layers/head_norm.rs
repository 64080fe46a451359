//! RMS norms of each head.

use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};
use girandole_kernels::{Buffer, HeadNorm};
use girandole_runtime::Slicing;
use girandole_runtime::operation::{Backward, Call, Hidden, Operation, OperationCost, Origin, Sizes, Vectors};

use super::weights::with_sum;

/// Of runs of heads, from a vector's start on: attention's queries and then its keys, say. A run has one weight.
pub(crate) struct HeadNorms {
    /// Each weight, and how many heads it is for.
    runs: Vec<(Tensor, usize)>,
    /// Added to the weights.
    offset: f64,
    epsilon: f64,
}

impl HeadNorms {
    /// `runs` has each one's `VarBuilder` and heads.
    pub fn new(runs: &[(VarBuilder, usize)], head_width: usize, offset: f64, epsilon: f64) -> Result<Self> {
        let run = |(vb, heads): &(VarBuilder, usize)| {
            vb.get_with_hints(head_width, "weight", Init::Const(1.0 - offset)).map(|weight| (weight, *heads))
        };
        Ok(Self { runs: runs.iter().map(run).collect::<Result<_>>()?, offset, epsilon })
    }
}

impl Operation for HeadNorms {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        let (kernels, input) = (call.kernels, call.context.save(input.into_values(call)?));
        let (mut output, mut norms, mut start) = (input.buffer().clone(), Vec::new(), 0);
        for (weight, heads) in &self.runs {
            let columns = start..start + heads * weight.elem_count();
            start = columns.end;
            let norm = HeadNorm { weight: Buffer::of(weight)?, columns, offset: self.offset, epsilon: self.epsilon };
            output = kernels.norm_heads(output, &norm)?;
            norms.push((norm, call.context.gradient(weight)));
        }
        let backward: Backward = Box::new(move |gradient, _| {
            let through = |gradient, (norm, sum): &(HeadNorm, Option<_>)| {
                with_sum(sum.as_ref(), |sum| kernels.norm_heads_backward(input.buffer(), gradient, norm, sum))
            };
            Ok(norms.iter().try_fold(gradient.values, through)?.into())
        });
        Ok((Hidden::new(output, Origin::Unsaved), backward))
    }

    fn cost(&self, input: Vectors, sizes: &Sizes) -> OperationCost {
        let output = Vectors::unsaved(input.width);
        OperationCost {
            saved: input.to_save(sizes),
            forward_workspace: sizes.vectors(input.width),
            ..OperationCost::of(output)
        }
    }

    fn is_trainable(&self) -> bool {
        self.runs.iter().any(|(weight, _)| weight.is_variable())
    }

    fn slicing(&self) -> Slicing {
        Slicing::PerToken
    }
}
