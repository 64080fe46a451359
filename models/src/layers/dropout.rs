//! Dropout whose mask depends on the seed, the step, the layer, the row of the batch and the element's coordinates, and on
//! nothing else: not on the microbatch, its padding or the device.

use candle_core::{Result, bail};
use girandole_kernels::Mask;
use girandole_runtime::operation::{
    Backward, Call, Hidden, LayerCost, Operation, OperationCost, Origin, Sizes, Vectors, apply,
};
use girandole_runtime::{Activations, Context, Key, Layer, Slicing};

/// Zeroes each element with a probability while training, and scales up the others. It is also a `Layer`.
#[derive(Clone, Copy)]
pub struct Dropout {
    probability: f64,
    name: Key,
}

impl Dropout {
    /// `name` tells apart the dropouts of one layer: two with the same name draw the same mask.
    pub fn new(probability: f64, name: &str) -> Result<Self> {
        if !(0.0..1.0).contains(&probability) {
            bail!("a dropout probability must be at least 0 and below 1, but it is {probability}");
        }
        Ok(Self { probability, name: Key::new(0).with_text(name) })
    }

    /// `None` if nothing is to be dropped.
    pub(super) fn mask(&self, context: &Context) -> Option<Mask> {
        self.mask_with(context.key()).filter(|_| context.is_training())
    }

    pub(super) fn mask_with(&self, key: Key) -> Option<Mask> {
        (self.probability > 0.0).then(|| Mask::new(key.with(self.name.bits()), self.probability))
    }
}

impl Layer for Dropout {
    fn run(&self, input: Activations, context: &Context) -> Result<Activations> {
        Ok(apply(self, input.single()?, context)?.into())
    }

    fn layer_cost(&self, width: usize, sizes: &Sizes) -> Option<LayerCost> {
        Some(LayerCost::alone(self, width, sizes))
    }

    fn slicing(&self) -> Slicing {
        Slicing::PerToken
    }
}

impl Operation for Dropout {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        let Some(mask) = self.mask(call.context) else { return Ok((input, Box::new(|gradient, _| Ok(gradient)))) };
        let (kernels, rows) = (call.kernels, call.mask_rows());
        let output = kernels.dropout(input.into_values(call)?, mask, &rows)?;
        let backward: Backward = Box::new(move |gradient, _| Ok(kernels.dropout(gradient.values, mask, &rows)?.into()));
        Ok((Hidden::new(output, Origin::Unsaved), backward))
    }

    fn cost(&self, input: Vectors, sizes: &Sizes) -> OperationCost {
        // It works in place, unless something else holds its input.
        let copy = sizes.vectors(input.width);
        match self.probability > 0.0 {
            true => OperationCost {
                forward_workspace: copy,
                backward_workspace: copy,
                ..OperationCost::of(Vectors::unsaved(input.width))
            },
            false => OperationCost::of(None),
        }
    }

    fn slicing(&self) -> Slicing {
        Slicing::PerToken
    }
}
